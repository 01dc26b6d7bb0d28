"""The organiser's research page, from published forecasts. The WIS is the leaderboard's."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from statistics import fmean, mode
from typing import Any, override

import numpy as np
import pandas as pd

from calibd.calibration.analyses import participants
from calibd.calibration.analyses.leaderboard import LeaderboardAggregator
from calibd.calibration.arrays.table import Table, unpack_vectors
from calibd.calibration.evaluation.aggregation import QuestionRows
from calibd.calibration.evaluation.aggregator import NamedTables
from calibd.calibration.evaluation.results import build_results
from calibd.calibration.model.facts import Facts
from calibd.calibration.model.question_state import compute_question_states
from calibd.calibration.scoring.quantile import compute_wis
from calibd.connectors.hub.tasks import Task
from calibd.connectors.median_width import HUB_LEVELS
from calibd.daemon.crowd.entry import select_latest
from calibd.daemon.engine.engine import Engine
from calibd.daemon.queries.models.requests import LeaderboardRequest
from calibd.daemon.render.html.labels import use_unicode_minus
from calibd.daemon.render.html.svg import AxisScale, Plot, build_linear_scale
from calibd.store import crowds
from calibd.store.crowds import Submission

_ANALYSES = frozendict(
    experts=participants.compare_experts,
    anchoring=participants.estimate_anchoring,
    consistency=participants.estimate_consistency,
    learning=participants.estimate_learning,
)

type Scores = Mapping[tuple[str, str], tuple[float, float]]  # (WIS, outcome) by (pseudonym, question key)


@dataclass(frozen=True)
class _KeyedAggregator(LeaderboardAggregator):
    """Adds each question's `key` and `truth`, to join the scores with the submissions."""

    @override
    def build_tables(self, facts: Facts, as_of: int) -> NamedTables:
        rows = super().build_tables(facts, as_of)["rows"]
        assert isinstance(rows, QuestionRows)
        outcomes = compute_question_states(facts, self.monitor.truth).outcome
        questions = Table(key=facts.questions["key"].to_numpy(dtype=object), truth=outcomes)
        return {"rows": QuestionRows(rows.scores.assign(**questions[rows.scores.question].columns))}


def _load_scores(engine: Engine, crowd: str, now: int) -> Scores:
    plan = engine.plan(LeaderboardRequest(source=(crowd,), scale="natural"), now)
    monitor = plan.monitors[crowd]
    tables = engine.load_tables(plan, crowd, _KeyedAggregator(monitor, None))
    scores = {}
    for result in build_results(tables.rows("rows"), tables.names, monitor, plan.view.as_of):
        if len(rows := result.counted):
            for key, wis, outcome in zip(rows.key, rows.wis, rows.truth, strict=True):
                scores[str(result.subject.forecaster), key] = wis, outcome
    return scores


def build_forecast_table(
    submissions: Sequence[Submission], pseudonyms: Mapping[int, str], scores: Scores
) -> Table:
    """Return the input of the analyses. A row's `participant` is its account id."""
    details = [json.loads(row.details) for row in submissions]
    # The reference must not change with the config's baselines, so rows that lack it have none.
    reference = mode(name for entry in details for name in sorted(entry["baseline_medians"]))
    codes, keys = pd.factorize(np.array([row.question for row in submissions], dtype=object))
    tasks = [task for key in keys if (task := Task.from_key(key))]
    unscored = (np.nan, np.nan)
    wis, outcomes = np.array(
        [scores.get((pseudonyms[row.account], row.question), unscored) for row in submissions]
    ).T
    quantiles = unpack_vectors(np.array([row.vector for row in submissions], dtype=object))
    medians = quantiles[:, HUB_LEVELS.index(0.5)]
    baselines = [entry["baseline_medians"] for entry in details]
    reference_medians = np.array([options.get(reference, np.nan) for options in baselines])
    return Table(
        participant=np.array([row.account for row in submissions]),
        question=codes,
        round=np.array([task.round for task in tasks])[codes],
        date=np.array([task.date for task in tasks])[codes],
        is_expert=np.array([entry["expert"] for entry in details], dtype=bool),
        median=medians,
        dispersion=compute_wis(quantiles - medians[:, None], np.array(HUB_LEVELS)),
        wis=wis,
        reference_error=np.abs(reference_medians - outcomes),
        shown_median=np.array([entry["baseline_medians"][entry["baseline"]] for entry in details]),
        expected_median=np.array([fmean(options.values()) for options in baselines]),
        baseline_range=np.array([max(options.values()) - min(options.values()) for options in baselines]),
    )


def compute_findings(engine: Engine, crowd: str, now: int) -> dict[str, Any]:
    """Return each analysis's finding as JSON, with the number of forecasts that are published and scored."""
    with engine.database.read() as sql:
        pseudonyms = {account.id: account.pseudonym for account in crowds.list_accounts(sql, crowd)}
        submissions = list(select_latest(crowds.list_submissions(sql, crowd, state="released")).values())
    findings, scored_count = dict.fromkeys(_ANALYSES, participants.Finding(0, 0)), 0
    if submissions:
        rows = build_forecast_table(submissions, pseudonyms, _load_scores(engine, crowd, now))
        findings = {name: analyse(rows) for name, analyse in _ANALYSES.items()}
        scored_count = int(np.isfinite(rows.wis).sum())
    return {
        "forecast_count": len(submissions),
        "scored_count": scored_count,
        "findings": {name: {**asdict(finding), "sign": finding.sign} for name, finding in findings.items()},
    }


def _format_number(value: float, pattern: str) -> str:
    return use_unicode_minus(format(value, pattern)) if value else "0"


def plot_interval(finding: Mapping[str, Any], pattern: str) -> Plot:
    """Return the estimate and its interval against 0. `pattern` is the format of the ticks."""
    low, high = finding["interval"]
    axis = build_linear_scale([low, high, -0.05, 0.05], partial(_format_number, pattern=pattern))
    plot = Plot(axis, AxisScale(0, 1), "The estimate and its 95% interval, against no effect", "interval")
    style = "first" if finding["sign"] else "quiet"
    plot.draw_vertical_line(0, "ideal foreground")
    plot.draw_segment((low, 0.5), (high, 0.5), f"error-bar {style}")
    plot.draw_point((finding["value"], 0.5), style, radius=6)
    return plot


def plot_halves(finding: Mapping[str, Any], names: Mapping[int, str]) -> Plot:
    """Return each participant's relative WIS in the later half against that in the earlier half."""
    points = finding["points"]
    axis = build_linear_scale([*point for point in points.values()], partial(_format_number, pattern="+.0%"))
    plot = Plot(axis, axis, "WIS against the others', in the earlier and the later rounds", "square")
    plot.label_axes("Earlier rounds", "Later rounds")
    plot.draw_segment((axis.low, axis.low), (axis.high, axis.high), "ideal")
    for account_id, point in points.items():
        plot.draw_point(point, "first", names[int(account_id)], 4.5)
    return plot
