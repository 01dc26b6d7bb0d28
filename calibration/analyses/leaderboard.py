"""Rank forecasters on their shared questions, with a board per target, kind and part of a breakdown.

Forecasts keep their weights. A mean per question would weight a forecast by how many followed it, which
depends on the outcome. People and bots are ranked on their first forecasts, so that repeating an easy one
gains nothing.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, override

import numpy as np
import pandas as pd

from calibd.calibration.arrays.hashing import hash_rows, hash_texts
from calibd.calibration.arrays.table import DAY, NEVER, Array, Table, concatenate
from calibd.calibration.evaluation.aggregation import AggregationOptions, QuestionRows, aggregate_by_question
from calibd.calibration.evaluation.aggregator import Aggregator, NamedTables, TableSet
from calibd.calibration.evaluation.provenance import build_provenance_tables
from calibd.calibration.evaluation.results import build_results
from calibd.calibration.model.facts import Facts
from calibd.calibration.model.monitor import Monitor, Sample
from calibd.calibration.model.question_state import compute_question_states
from calibd.calibration.scoring.registry import FORECAST_KINDS, compute_score_sums, list_caveats
from calibd.calibration.selection.breakdowns import SEGMENT_PREFIX, SegmentBreakdown, split_tags
from calibd.calibration.selection.ensembles import HUB_MODEL_PATTERNS, match_names
from calibd.calibration.stats.relative_skill import (
    ParticipantEstimates,
    RelativeSkill,
    compute_peer_scores,
    compute_relative_skill,
)

BUILT_IN_BREAKDOWNS = ("horizon", "round", "month", "tag", "location")  # any other name is a segment's

MIN_QUESTIONS = 10
DEFAULT_COHORT = "others"  # the cohort of the forecasters that are in no other
_UNUSED_COLUMNS = {"scale", "vector", "shares", "observed", "horizon", "below", "at_most", "cutoff"}
_BASELINE_PATTERN = re.compile(r"(^|[-_ ])baseline", re.IGNORECASE)


class Participant(NamedTuple):
    source: str | None  # None for a cohort
    name: str


@dataclass(frozen=True)
class LeaderboardOptions:
    min_questions: int = MIN_QUESTIONS
    baseline: str | None = None  # None selects a forecaster with "baseline" in its name
    by: str | None = None
    cohorts: Mapping[str, Sequence[str]] = field(default_factory=dict)  # if any, these are ranked instead


@dataclass(frozen=True)
class Board:
    """One ranking. Its arrays have an entry for each participant.

    The participants with enough questions come first, and only they have `skills` and `peer`.
    """

    target: str | None
    kind: str
    part: str | int | None  # the value of the breakdown; None for the overall board
    participants: list[Participant]
    questions: Array
    forecasts: Array
    scores: dict[str, Array]
    skills: dict[str, RelativeSkill]
    peer: ParticipantEstimates | None
    baseline: Participant | None
    excluded: dict[Participant, dict[str, int]]  # on the whole board only
    notes: list[str]


@dataclass(frozen=True)
class LeaderboardAggregator(Aggregator):
    """Builds score rows with the question's `identity` across sources and, for a breakdown, its `parts`."""

    by: str | None

    @override
    def build_tables(self, facts: Facts, as_of: int) -> NamedTables:
        ranking = replace(self.monitor, pool=False, stated_sample=Sample("first"))
        breakdown = _get_segment_breakdown(self.by)
        options = AggregationOptions(parts=breakdown.compute_codes if breakdown else None)
        scores = aggregate_by_question(facts, ranking, options, as_of).scores
        scores = scores.select_columns(*(name for name in scores.columns if name not in _UNUSED_COLUMNS))
        return {
            **build_provenance_tables(facts),
            "rows": QuestionRows(
                scores.assign(**self._build_question_columns(facts)[scores.question].columns)
            ),
        }

    def _build_question_columns(self, facts: Facts) -> Table:
        """Return `identity` and `parts`. Uses the first tags, as later ones may reveal the outcome."""
        states = compute_question_states(facts)
        columns = Table(identity=hash_rows(hash_texts(facts.questions["key"]), states.due_at // DAY))
        if self.by == "tag":
            first = facts.versions[facts.versions.runs("question").starts]
            tags = np.full(len(states), -1)
            tags[first.question] = first.tags
            tag_lists = [*(sorted(split_tags(tag_set)) for tag_set in facts.tag_sets), []]
            return columns.assign(parts=pd.Series(tag_lists).to_numpy()[tags])
        if self.by in ("horizon", "round", "location"):
            values = [[] if spec.get(self.by) is None else [spec[self.by]] for spec in (*facts.specs, {})]
            return columns.assign(parts=pd.Series(values).to_numpy()[states.spec])
        return columns


def build_leaderboards(
    sources: Sequence[tuple[str, Monitor, TableSet]], as_of: int, options: LeaderboardOptions
) -> list[Board]:
    """Build the boards from the tables of `LeaderboardAggregator`.

    Sources share a question if its id and its due day are the same in both.
    """
    participants: list[Participant] = []
    is_ensemble: list[bool] = []
    tables: dict[tuple[str | None, str], list[Table]] = defaultdict(list)
    excluded: dict[tuple[str | None, str], dict[Participant, dict[str, int]]] = defaultdict(dict)
    for source, monitor, table_set in sources:
        forecasters = table_set.names.forecasters.sort_values("key")
        participant_index = forecasters.index.get_indexer(table_set.names.forecasters.index)
        participant_index += len(participants)
        for result in build_results(table_set.rows("rows"), table_set.names, monitor, as_of):
            name, target, kind, _ = result.subject
            rows = result.counted
            excluded[target, kind][Participant(source, str(name))] = result.excluded
            tables[target, kind].append(rows.assign(participant=participant_index[rows.forecaster]))
        participants += [Participant(source, name) for name in forecasters["key"]]
        is_ensemble += (forecasters.index < 0).tolist()
    boards = []
    is_hub = all((table_set.names.forecasters["style"] == "round").all() for *_, table_set in sources)
    cohorts = _match_cohorts(participants, np.array(is_ensemble), options.cohorts)
    for (target, kind), parts in sorted(tables.items(), key=lambda item: (item[0][0] or "", item[0][1])):
        rows = concatenate(parts)
        parts.clear()
        if len(sources) > 1:  # a shared question is in the group that the first source gives it
            _, first, question_index = np.unique(rows.identity, return_index=True, return_inverse=True)
            rows = rows.assign(question=question_index, cluster=rows.cluster[first][question_index])
        notes = list_caveats(rows, sources[0][1])
        is_ranked = None
        for part, part_rows in ((None, rows), *_split_by_breakdown(rows, options.by)):
            cells, names = _sum_by_participant(part_rows), participants
            if cohorts:
                cells, names = (
                    _sum_by_cohort(cells, list(cohorts.values()), is_hub=is_hub),
                    [Participant(None, cohort) for cohort in cohorts],
                )
            if is_ranked is None:  # whoever is ranked on the whole board is ranked in each part
                is_ranked = np.bincount(cells.participant, minlength=len(names)) >= options.min_questions
            board = _build_board(cells, names, is_ranked, kind, options.baseline)
            if part is None:
                board = replace(board, excluded=excluded[target, kind], notes=notes)
            boards.append(replace(board, target=target, part=part))
    return boards


def _get_segment_breakdown(by: str | None) -> SegmentBreakdown | None:
    return SegmentBreakdown(by.removeprefix(SEGMENT_PREFIX)) if by and by not in BUILT_IN_BREAKDOWNS else None


def _split_by_breakdown(rows: Table, by: str | None) -> Iterator[tuple[Any, Table]]:
    if breakdown := _get_segment_breakdown(by):
        yield from breakdown.split(rows)
    elif by == "month":
        rows = rows[rows.due_at != NEVER]
        month = rows.due_at.astype("datetime64[us]").astype("datetime64[M]").astype(np.int64)
        for (month_number,), part in rows.assign(month=month).split("month"):
            yield str(np.datetime64(month_number, "M")), part
    elif by:
        labels = pd.Series(rows.parts, dtype=object).explode().dropna()
        for label, members in labels.groupby(labels.to_numpy()):
            yield label.item() if isinstance(label, np.generic) else label, rows[members.index.to_numpy()]


def _sum_by_participant(rows: Table) -> Table:
    """Return one row per participant and question, with each score's weighted sum and total weight."""
    rows = rows.sorted_by("participant", "question")
    runs = rows.runs("participant", "question")
    cells = rows.select_columns("participant", "question", "cluster")[runs.starts].assign(
        forecasts=runs.sum(rows.forecasts)
    )
    for name, sums in compute_score_sums(rows).items() if len(rows) else ():
        has_score = ~np.isnan(sums)
        totals = sums, rows.weight
        known_sums, weight = (
            totals if has_score.all() else (np.where(has_score, column, 0) for column in totals)
        )
        columns = {name: known_sums, f"{name}_weight": weight}
        cells = cells.assign(**{column: runs.sum(values) for column, values in columns.items()})
    return cells


def _compute_mean(sums: Array, weight: Array) -> Array:
    divisor = np.where(weight > 0, weight, np.nan)
    return np.asarray(sums / divisor)


def _match_cohorts(
    participants: list[Participant], is_ensemble: Array, cohorts: Mapping[str, Sequence[str]]
) -> dict[str, Array]:
    """Return a mask of each cohort's members. An ensemble is a member only if a cohort names it."""
    members = {
        name: match_names([participant.name for participant in participants], cohorts[name])
        for name in sorted(cohorts)
    }
    return members and {DEFAULT_COHORT: ~np.any([is_ensemble, *members.values()], axis=0), **members}


def _sum_by_cohort(cells: Table, cohorts: list[Array], *, is_hub: bool) -> Table:
    """Pool the forecasts of each cohort's members, which keep their weights.

    The number of members that forecast a question depends on when it closed, and so on its outcome. Only in a
    hub, whose cut-off is fixed, is a question's score the mean of the members' scores.
    """
    parts = [cells[members[cells.participant]] for members in cohorts]
    cells = concatenate(
        [part.assign(participant=np.full(len(part), index)) for index, part in enumerate(parts)]
    )
    cells = cells.sorted_by("participant", "question")
    runs = cells.runs("participant", "question")
    merged = cells[runs.starts].assign(forecasts=runs.sum(cells.forecasts))
    for name in [name for name in cells.columns if f"{name}_weight" in cells.columns]:
        has_weight = cells.columns[f"{name}_weight"] > 0
        members = np.maximum(runs.sum(has_weight.astype(float)), 1) if is_hub else 1
        merged = merged.assign(
            **{column: runs.sum(cells.columns[column]) / members for column in (name, f"{name}_weight")}
        )
    return merged


def _build_board(
    cells: Table, all_participants: list[Participant], is_ranked: Array, kind: str, baseline_name: str | None
) -> Board:
    """Rank the participants in `cells`. The caller sets `target`, `part`, `excluded` and `notes`."""
    forecast_kind = FORECAST_KINDS[kind]
    questions = np.bincount(cells.participant, minlength=len(all_participants))
    order = sorted(
        np.flatnonzero(questions), key=lambda index: (not is_ranked[index], all_participants[index])
    )
    participants, ranked_count = [all_participants[index] for index in order], int(is_ranked[order].sum())
    board_index = np.zeros(len(all_participants), dtype=np.int64)
    board_index[order] = np.arange(len(order))
    cells = cells.assign(participant=board_index[cells.participant])
    columns = {
        name: (cells.columns[name], cells.columns[f"{name}_weight"])
        for name in forecast_kind.score_ranges
        if name in cells.columns
    }
    scores = {
        name: _compute_mean(*(np.bincount(cells.participant, column) for column in pair))
        for name, pair in columns.items()
    }
    scores |= {skill: np.exp(-scores[name]) for name, skill in forecast_kind.skills.items() if name in scores}

    baseline = _find_baseline(participants[:ranked_count], baseline_name)
    skills, peer = {}, None
    for name in (name for name in forecast_kind.losses if name in columns):
        loss, weight = columns[name]
        mask = (cells.participant < ranked_count) & (weight > 0)
        if mask.any():
            entries = cells.select_columns("participant", "question", "cluster").assign(weight=weight)[mask]
            skills[name] = compute_relative_skill(entries, np.maximum(loss[mask], 0), ranked_count, baseline)
            if (peer_loss := forecast_kind.peer_loss) and name == peer_loss.name:
                peer = compute_peer_scores(entries, loss[mask] * peer_loss.factor, ranked_count)
    forecasts = np.bincount(cells.participant, cells.forecasts).astype(np.int64)
    return Board(
        target=None,
        kind=kind,
        part=None,
        participants=participants,
        questions=questions[order],
        forecasts=forecasts,
        scores=scores,
        skills=skills,
        peer=peer,
        baseline=None if baseline is None else participants[baseline],
        excluded={},
        notes=[],
    )


def _find_baseline(participants: list[Participant], baseline_name: str | None) -> int | None:
    """Return the baseline's index. Of several matches, prefer the hub's own, and then the shortest name."""
    names = [participant.name for participant in participants]
    if baseline_name is not None:
        return names.index(baseline_name) if baseline_name in names else None
    candidates = [index for index, name in enumerate(names) if _BASELINE_PATTERN.search(name)]
    return min(
        candidates,
        key=lambda index: (not match_names([names[index]], HUB_MODEL_PATTERNS[:2])[0], len(names[index])),
        default=None,
    )
