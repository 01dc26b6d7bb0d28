"""The `distributions` query: every forecast of one hub or crowd question, sorted by the skill known then."""

import json
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, override

import numpy as np
import pandas as pd

from calibd.calibration.analyses.leaderboard import LeaderboardAggregator
from calibd.calibration.analyses.shared_axis import (
    SUMMARY_LEVELS,
    Distribution,
    SharedAxis,
    build_shared_axis,
    is_numeric,
)
from calibd.calibration.analyses.skill_history import SkillHistory, collect_losses, compute_skill_history
from calibd.calibration.arrays.table import DAY, NEVER, Array, Table, unpack_vectors
from calibd.calibration.evaluation.aggregation import QuestionRows, sample_forecasts
from calibd.calibration.evaluation.aggregator import NamedTables
from calibd.calibration.evaluation.results import build_results
from calibd.calibration.model.facts import STATUSES, Facts
from calibd.calibration.model.kinds import KINDS
from calibd.calibration.model.monitor import Monitor
from calibd.calibration.model.question_state import compute_question_states
from calibd.calibration.model.reasons import ExclusionReason
from calibd.calibration.scoring.categorical import INVALID
from calibd.daemon.engine.engine import Engine
from calibd.daemon.engine.planner import Plan, require_known_name
from calibd.daemon.errors import UserError
from calibd.daemon.queries.models.requests import DistributionsRequest
from calibd.daemon.queries.models.response_types import Record
from calibd.daemon.queries.responses import create_question_describer, serialize_view
from calibd.store.reading.forecasters import list_round_sources
from calibd.store.times import format_iso_time

_PREFERRED_KINDS = ("categorical", "quantile", "cdf", "sample")  # if a forecaster gives several
_DIMENSIONS = ("target", "location", "horizon", "round")
_NATIONAL_LOCATIONS = ("US", "US National")


@dataclass(frozen=True)
class _RoundAggregator(LeaderboardAggregator):
    """Adds when each outcome was first published, and a table of the questions that have a distribution."""

    @override
    def build_tables(self, facts: Facts, as_of: int) -> NamedTables:
        rows = super().build_tables(facts, as_of)["rows"]
        assert isinstance(rows, QuestionRows)
        resolutions = facts.resolutions[facts.resolutions.status == STATUSES.index("resolved")]
        known_at = np.full(len(facts.questions), NEVER)
        np.minimum.at(known_at, resolutions.question, resolutions.published_at)
        latest = facts.versions[facts.versions.runs("question").ends - 1]
        specs = (*facts.specs, {})
        labels = {
            name: np.array([str(spec.get(name, "") if spec.get(name) is not None else "") for spec in specs])
            for name in ("location", "location_name", "horizon", "round")
        }
        questions = latest.select_columns("question", "target").assign(
            id=facts.questions.index.to_numpy()[latest.question],
            closes_at=np.where(latest.closes_at == NEVER, latest.due_at, latest.closes_at),
            known_at=known_at[latest.question],
            **{name: values[latest.spec] for name, values in labels.items()},
        )
        has_distribution = np.array(
            [axis is not None and axis["kind"] in _PREFERRED_KINDS for axis in facts.build_axis_array()]
        )
        is_shown = facts.mark_questions(facts.forecasts[has_distribution[facts.forecasts.axis]])[
            latest.question
        ]
        scores = rows.scores.assign(known_at=known_at[rows.scores.question])
        return {"rows": QuestionRows(scores), "questions": questions[is_shown & (questions.round != "")]}


def run_distributions(engine: Engine, request: DistributionsRequest, now: int) -> Record:
    with engine.database.read() as sql:
        sources = list_round_sources(sql)
    if not sources and not request.source:
        raise UserError("no hub or crowd has a forecast yet; import a hub, or add one to the config")
    source = request.source or sources[0]
    plan = engine.plan(request.model_copy(update={"source": source}), now)
    distributions = SourceDistributions(engine, plan, source)
    selected = distributions.select_question(request.model_dump(include={*_DIMENSIONS}))
    return {**serialize_view(plan.view), "sources": sources, **selected}


class SourceDistributions:
    """One source's questions and scores, loaded once for any number of selections."""

    def __init__(self, engine: Engine, plan: Plan, source: str) -> None:
        self._engine, self._plan, self._source = engine, plan, source
        filters: dict[str, Any] = dict.fromkeys(("forecasters", "targets", "locations", "horizons"), ())
        self._monitor = replace(plan.monitors[source], pool=False, include_late=False, **filters)
        ranking = replace(self._monitor, truth="first", window=None, due_from=None, due_to=None)
        tables = engine.load_tables(plan, source, _RoundAggregator(ranking, None))
        self._forecasters = pd.Index(tables.names.forecasters["key"])
        self._results = build_results(tables.rows("rows"), tables.names, ranking, plan.view.as_of)
        questions = tables.table("questions")
        targets = np.array([*tables.names.targets, ""])[questions.target]
        self.questions = pd.DataFrame(questions.assign(target=targets).columns)

    def select_latest(self, target: str, monitor: Monitor) -> Record | None:
        """Describe the target's latest question within the monitor's locations and horizons, if any."""
        candidates = self.questions[self.questions["target"] == target]
        requested: dict[str, Any] = {"target": target}
        for dimension, values in (("location", monitor.locations), ("horizon", monitor.horizons)):
            if values:
                candidates = candidates[candidates[dimension].isin(map(str, values))]
                requested[dimension] = next(iter(candidates[dimension]), None)
        return None if candidates.empty else self.select_question(requested)

    def select_question(self, requested: dict[str, Any]) -> Record:
        """Describe the question with the `requested` dimensions. Those that are None get a default."""
        if self.questions.empty:
            raise UserError(f"{self._source} has no distributions by round at this time; try a later date")
        candidates, choices, notes = self.questions, {}, []
        for dimension in _DIMENSIONS:
            choices[dimension] = options = _sort_labels(candidates[dimension])
            value = None if requested.get(dimension) is None else str(requested[dimension])
            if value not in options:
                if value is not None:
                    require_known_name(dimension, value, _sort_labels(self.questions[dimension]))
                    notes += (
                        [f"There is no {dimension} {value} for this selection."] if options != [""] else []
                    )
                value = _choose_default(dimension, options, candidates)
            series, candidates = candidates, candidates[candidates[dimension] == value]
        question = candidates.iloc[0].to_dict()
        deadlines = series.groupby("round")["closes_at"].min().loc[: question["round"]].cummax()
        history, basis = self._compute_skill(question["target"], deadlines.to_numpy())
        if self.questions["closes_at"].max() + 30 * DAY < self.questions["known_at"].min() < NEVER:
            notes.append(
                "Every outcome is dated long after the last round, as undated truth is, so no skill was "
                "known at any round. To date outcomes by their target dates, read the hub as a new source "
                'with undated_truth_lag = "7d".'
            )
        names = self.questions[self.questions["location_name"] != ""]
        return {
            "source": self._source,
            **{dimension: question[dimension] or None for dimension in _DIMENSIONS},
            **create_question_describer(self._engine, self._plan.view)([question["id"]])[0],
            "choices": {name: [*filter(None, options)] for name, options in choices.items()},
            "location_names": dict(zip(names["location"], names["location_name"], strict=True)),
            "closes_at": format_iso_time(int(deadlines.iloc[-1])),
            "skill_basis": basis,
            "skill_rounds": deadlines.index.tolist(),
            **self._describe_forecasts(question["id"], history),
            "notes": [*self._plan.notes, *notes],
        }

    def _compute_skill(self, target: str, deadlines: Array) -> tuple[SkillHistory, str]:
        """Return the skill on `target`, or on all targets while it has none, as a season's peak does."""
        times = np.minimum(deadlines, self._plan.view.as_of)
        own_results = [result for result in self._results if (result.subject.target or "") == target]
        history = compute_skill_history(collect_losses(own_results), times, len(self._forecasters))
        if np.isfinite(history.skill[-1]).any() or len(own_results) == len(self._results):
            return history, "target"
        return compute_skill_history(
            collect_losses(self._results), times, len(self._forecasters)
        ), "all_targets"

    def _describe_forecasts(self, question_id: int, history: SkillHistory) -> Record:
        facts = self._engine.load_facts(self._plan, self._source, questions=[question_id])
        states = compute_question_states(facts, self._monitor.truth)
        distributions, excluded = _select_distributions(
            facts, sample_forecasts(facts, states, replace(self._monitor, horizons=_list_horizons(facts)))
        )
        is_resolved = states.status[0] == STATUSES.index("resolved")
        winners = json.loads(states.label[0] or "[]") if is_resolved else []
        outcome = float(states.outcome[0]) if is_resolved and np.isfinite(states.outcome[0]) else None
        shared = SharedAxis(np.array([0.0, 1.0]), [], [], [])
        if distributions:
            if winners and is_numeric(next(iter(distributions.values())).axis):
                outcome = _parse_number(winners[0])
            shared = build_shared_axis(list(distributions.values()), outcome)
        indices = self._forecasters.get_indexer(pd.Index(list(distributions), dtype="str"))
        rows: list[Record] = [
            {
                "forecaster": name,
                "kind": distribution.axis["kind"],
                "skill": _to_json_numbers(history.skill[:, index])[-1],
                "skill_questions": int(history.question_counts[-1, index]),
                "skill_history": _to_json_numbers(history.skill[:, index]),
                "probabilities": probabilities.round(6).tolist(),
                "quantiles": _to_json_numbers(quantiles),
            }
            for (name, distribution), index, probabilities, quantiles in zip(
                distributions.items(), indices, shared.probabilities, shared.quantiles, strict=True
            )
        ]
        return {
            "edges": shared.edges.tolist(),
            "options": shared.options,
            "levels": SUMMARY_LEVELS,
            "truth": {"value": outcome, "options": winners} if is_resolved else None,
            "forecasts": sorted(rows, key=lambda row: (row["skill"] or np.inf, row["forecaster"].casefold())),
            "excluded": excluded,
        }


def _list_horizons(facts: Facts) -> tuple[int, ...]:
    """Name the question's own horizon, since a negative one is otherwise excluded."""
    return tuple(spec["horizon"] for spec in facts.specs[:1] if spec.get("horizon") is not None)


def _select_distributions(facts: Facts, rows: Table) -> tuple[dict[str, Distribution], dict[str, str]]:
    """Return each forecaster's last counted forecast, and the reason for each forecaster that has none."""
    axes, names = facts.build_axis_array(), facts.forecasters["key"].to_numpy()
    distributions: dict[str, Distribution] = {}
    reasons = {}
    for kind in reversed(_PREFERRED_KINDS):
        for index in np.flatnonzero(np.array(KINDS)[rows.kind] == kind):
            name, axis = names[rows.forecaster[index]], axes[rows.axis[index]]
            if rows.reason[index] != ExclusionReason.COUNTED:
                reasons[name] = ExclusionReason(rows.reason[index]).name.lower()
            elif INVALID in axis.get("options", ()) and axis["ordered"]:
                reasons[name] = "invalid"
            elif rows.weight[index] > 0:
                distributions[name] = Distribution(axis, unpack_vectors(rows.vector[index : index + 1])[0])
    scales = Counter(is_numeric(distribution.axis) for distribution in distributions.values())
    for name, distribution in list(distributions.items()):
        if is_numeric(distribution.axis) != scales.most_common(1)[0][0]:
            reasons[name] = "other_scale"
            del distributions[name]
    return distributions, {name: reason for name, reason in reasons.items() if name not in distributions}


def _sort_labels(labels: pd.Series[Any]) -> list[str]:
    return sorted(labels.unique(), key=lambda label: (_parse_number(label) or 0, label))


def _parse_number(text: str) -> float | None:
    number = pd.to_numeric(text, errors="coerce")
    return float(number) if np.isfinite(number) else None


def _choose_default(dimension: str, options: list[str], candidates: pd.DataFrame) -> str:
    if dimension == "round":
        return options[-1]
    preferred = {"location": _NATIONAL_LOCATIONS, "horizon": ("1", "0")}.get(dimension, ())
    most_frequent = str(candidates[dimension].mode().iloc[0])
    return next((option for option in preferred if option in options), most_frequent)


def _to_json_numbers(values: Array) -> list[float | None]:
    return [value if np.isfinite(value) else None for value in values.tolist()]
