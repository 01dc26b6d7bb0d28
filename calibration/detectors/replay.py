"""Replay the detectors at many as-of times, at about the cost of two evaluations.

A question's rows can change only when a fact about it is published. Rows are therefore built in rounds: round
k has every question as of its k-th change. Each row records the time span in which it is valid.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import override

import numpy as np

from calibd.calibration.arrays.table import NEVER, Array, Table, concatenate
from calibd.calibration.detectors.activity import compute_activity, list_active_days
from calibd.calibration.detectors.suite import DetectorSuite
from calibd.calibration.evaluation.aggregation import (
    SUBJECT_COLUMNS,
    AggregationOptions,
    QuestionRows,
    aggregate_by_question,
    merge_rows,
)
from calibd.calibration.evaluation.aggregator import Aggregator, NamedTables, TableSet
from calibd.calibration.evaluation.results import iter_subject_rows
from calibd.calibration.model.facts import Facts
from calibd.calibration.model.monitor import Monitor
from calibd.calibration.model.question_state import compute_question_states
from calibd.calibration.selection.eligibility import assess_eligibility
from calibd.calibration.selection.segments import drop_other_segments, list_segment_columns

_ALERT_COLUMNS = {
    "question",
    *SUBJECT_COLUMNS,
    "segment",
    "due_at",
    "published_at",
    "reason",
    "own_state",
    "own_outcome",
    "forecasts",
    "coverage_95",
    "start",
    "end",
}


@dataclass(frozen=True)
class ReplayAggregator(Aggregator):
    """Builds `rows` with time spans, the publication times of `outcomes`, all `dues`, and subjects'
    `entries`.

    The optional `rewrites` and `days` are the tables of `Activity` over time, for every forecaster of the
    source.
    """

    with_rewrites: bool = False
    with_days: bool = False
    reads_groups = True
    reads_crowds = True

    @property
    @override
    def forecasters(self) -> tuple[str, ...]:
        return () if self.with_rewrites or self.with_days else self.monitor.forecasters

    @override
    def build_tables(self, facts: Facts, as_of: int) -> NamedTables:
        rounds = [
            replace(
                rows, scores=rows.scores.select_columns(*sorted(rows.scores.columns.keys() & _ALERT_COLUMNS))
            )
            for rows in iter_row_versions(facts, self.monitor, AggregationOptions(bets=True))
        ]
        return {
            "rows": merge_rows(rounds),
            "outcomes": facts.resolutions.select_columns("question", "published_at"),
            "dues": _list_due_dates(facts).sorted_by("question"),
            "entries": _list_entries(facts, self.monitor),
            **({"rewrites": _list_rewrites(facts)} if self.with_rewrites else {}),
            **({"days": list_active_days(facts)} if self.with_days else {}),
        }


def build_replay_suites(table_set: TableSet, monitor: Monitor, until: int) -> list[DetectorSuite]:
    """Return one suite per subject. At any time up to `until`, it matches an evaluation at that time."""
    rows = table_set.rows("rows")
    started = QuestionRows(rows.scores[rows.scores.start <= until], rows.bets[rows.bets.start <= until])
    subjects = sorted(iter_subject_rows(started, table_set.names), key=lambda pair: pair[0].sort_key)
    return [DetectorSuite(subject, part, monitor) for subject, part in subjects]


def iter_row_versions(facts: Facts, monitor: Monitor, options: AggregationOptions) -> Iterator[QuestionRows]:
    """Yield at least one round of rows, each valid from `start` and before `end`. None starts before it is
    due.
    """
    monitor, due_dates = replace(monitor, include_late=False), _list_due_dates(facts)
    first_due = _find_earliest(facts, due_dates.question, due_dates.due_at)
    # Forecasts need no filtering by time: one counts only if it was published by its due date.
    for visible_facts, start, end in _iterate_rounds(facts, first_due, with_groups=options.bets):
        rows = aggregate_by_question(visible_facts, monitor, options)
        scores, bets = (
            table.assign(start=start[table.question], end=end[table.question])
            for table in (rows.scores, rows.bets)
        )
        yield replace(rows, scores=scores, bets=bets[bets.start < NEVER]).where(scores.start < NEVER)


def _list_entries(facts: Facts, monitor: Monitor) -> Table:
    """Return each forecaster's first forecast on each question, whether or not it counts."""
    forecasts = assess_eligibility(facts, compute_question_states(facts), monitor)
    keys = ("question", "forecaster", "target", "kind", *list_segment_columns(forecasts))
    forecasts = drop_other_segments(forecasts)
    forecasts = forecasts.select_columns(*keys, "published_at")[~forecasts.withdrawn]
    entries = forecasts[forecasts.runs(*keys).starts]
    return entries.assign(unit=np.full(len(entries), -1) if monitor.pool else entries.forecaster)


def _list_rewrites(facts: Facts) -> Table:
    """Return the rewrites with `start` and `end` times, because a later resolution can move the cutoff."""
    backdated = facts.forecasts[facts.forecasts.made_at < facts.forecasts.published_at]
    first_time = _find_earliest(facts, backdated.question, backdated.published_at)
    tables = []
    for visible_facts, start, end in _iterate_rounds(
        replace(facts, forecasts=backdated), first_time, with_groups=False
    ):
        rewrites = compute_activity(visible_facts).rewrites
        tables.append(rewrites.assign(start=start[rewrites.question], end=end[rewrites.question]))
    return concatenate(tables).sorted_by("question")


def _iterate_rounds(
    facts: Facts, first_time: Array, *, with_groups: bool
) -> Iterator[tuple[Facts, Array, Array]]:
    """Yield (facts, start, end) for at least one round. `start` and `end` have one entry per question.

    The facts have each question's versions and resolutions as of its `start`. Both times are NEVER for a
    question that is not in the round.
    """
    changes, group = _list_unchanged_spans(facts, first_time), compute_question_states(facts).group
    for _, part in changes.split("round") if len(changes) else [((), changes)]:
        start, end = np.full((2, len(facts.questions)), NEVER)
        start[part.question], end[part.question] = part.start, part.end
        # A bet depends on its group's due days. Each round's questions are a subset of the previous round's.
        facts = facts.select_questions(np.isin(group, group[part.question]) if with_groups else start < NEVER)
        versions, resolutions = (
            table[table.published_at <= start[table.question]]
            for table in (facts.versions, facts.resolutions)
        )
        yield replace(facts, versions=versions, resolutions=resolutions), start, end


def _find_earliest(facts: Facts, question: Array, time: Array) -> Array:
    earliest = np.full(len(facts.questions), NEVER)
    np.minimum.at(earliest, question, time)
    return earliest


def _list_due_dates(facts: Facts) -> Table:
    tables = (table.select_columns("question", "due_at") for table in (facts.forecasts, facts.versions))
    return concatenate([table[table.runs("question", "due_at").starts] for table in tables])


def _list_unchanged_spans(facts: Facts, first_time: Array) -> Table:
    """Return each question's time spans, from its `first_time` on, in which its facts do not change."""
    question = np.concatenate(
        [np.arange(len(first_time)), facts.versions.question, facts.resolutions.question]
    )
    time = np.concatenate([first_time, facts.versions.published_at, facts.resolutions.published_at])
    changes = Table(question=question, start=np.maximum(time, first_time[question])).sorted_by(
        "question", "start"
    )
    changes = changes[changes.runs("question", "start").is_start & (changes.start < NEVER)]
    runs = changes.runs("question")
    return changes.assign(
        end=runs.get_next_values(changes.start, NEVER),
        round=np.arange(len(changes)) - runs.repeat_per_row(runs.starts),
    )
