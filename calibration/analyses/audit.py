"""Common biased methods of measuring calibration, each compared with the unbiased method that it replaces."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from calibd.calibration.arrays.table import DAY, NEVER, Table
from calibd.calibration.evaluation import summary
from calibd.calibration.evaluation.aggregation import (
    SCORES_ONLY,
    SUBJECT_COLUMNS,
    QuestionRows,
    aggregate_by_question,
    attach_outcomes,
    sample_forecasts,
)
from calibd.calibration.evaluation.aggregator import TableSet
from calibd.calibration.evaluation.results import Result, build_results, iter_subject_rows
from calibd.calibration.model.facts import Facts
from calibd.calibration.model.monitor import Monitor, Sample
from calibd.calibration.model.question_state import compute_question_states
from calibd.calibration.model.reasons import ExclusionReason
from calibd.calibration.model.subject import Subject
from calibd.calibration.scoring import binary
from calibd.calibration.selection import corrections
from calibd.calibration.stats.estimates import Estimate

RECENT_PERIOD = 30 * DAY
_ACTUAL_LIFE_METHODS = ("midpoint", "actual_life", "eve_of_close")
_SCORE_COLUMNS = (
    "question",
    "cluster",
    "kind",
    "outcome",
    "forecasts",
    "weight",
    "p",
    "p_squared",
    "loss_if_yes",
    "loss_if_no",
)
# Each method's description, and the reference method that it is compared with.
AUDIT_METHODS = {
    "report": ("calibd's report", None),
    "settled_first": ("calibd: settled questions, opening forecast", None),
    "all_resolved": ("every resolved question", "settled_first"),
    "overwritten_due": ("due questions, by a due date that resolving overwrote", "settled_first"),
    "due": ("due questions, by the original date", "settled_first"),
    "due_lately": ("the same, over the latest 30 days", "settled_first"),
    "after_grace": ("due questions, after the grace period", "settled_first"),
    "after_grace_lately": ("the same, over the latest 30 days", "settled_first"),
    "marked": ("open questions marked at their latest forecast", "settled_first"),
    "hazard": ("the hazard correction", "settled_first"),
    "settled_life": ("calibd: settled questions, weighted over the scheduled life", None),
    "midpoint": ("the forecast at the midpoint of the actual life", "settled_life"),
    "actual_life": ("forecasts averaged over the actual life", "settled_life"),
    "eve_of_close": ("the forecast a day before the actual close", "settled_life"),
    "week_before_due": ("the forecast 7 days before the due date, if still open", "settled_life"),
}


@dataclass(frozen=True)
class MethodResult:
    """The scores that one method gives one subject."""

    name: str
    figures: summary.ScoreSummary
    shift: Estimate | None  # the gap minus the reference method's gap


def _build_method_monitors(monitor: Monitor) -> dict[str, Monitor]:
    """Return a monitor for each method that needs its own aggregation."""
    first = replace(monitor, correction="settled", sample=Sample("first"))
    return {
        "settled_first": first,
        "report": monitor,
        "hazard": replace(first, correction="hazard"),
        "settled_life": replace(first, sample=Sample("life")),
        "week_before_due": replace(first, sample=Sample("lead", 7 * DAY)),
    }


def aggregate_audit_methods(facts: Facts, monitor: Monitor, as_of: int) -> dict[str, QuestionRows]:
    """Aggregate the binary forecasts for each method.

    Rows that cannot count are dropped, except that `settled_first` keeps enough to identify every subject.
    """
    facts, rows_by_method = replace(facts, forecasts=facts.forecasts[facts.forecasts.axis == 0]), {}
    for name, method_monitor in _build_method_monitors(monitor).items():
        scores = aggregate_by_question(facts, method_monitor, SCORES_ONLY, as_of).scores
        mask = scores.reason == ExclusionReason.COUNTED
        if name == "settled_first":
            mask |= scores.runs("question", *SUBJECT_COLUMNS).is_start
        rows_by_method[name] = QuestionRows(scores[mask & scores.columns.get("truncated", True)])
    return rows_by_method | dict(
        _weight_by_actual_life(facts, replace(monitor, correction="settled", sample=Sample("every")), as_of)
    )


def compare_audit_methods(
    table_set: TableSet, monitor: Monitor, as_of: int
) -> dict[Subject, list[MethodResult]]:
    """Score each subject by each method that selects any rows. `table_set` must have the methods' rows."""
    rows_by_subject: dict[Subject, dict[str, Table]] = defaultdict(dict)
    for name, method_monitor in _build_method_monitors(monitor).items():
        for result in build_results(table_set.rows(name), table_set.names, method_monitor, as_of):
            selections = _select_by_question(result) if name == "settled_first" else [(name, result.counted)]
            rows_by_subject[result.subject].update(
                (method, rows.select_columns(*_SCORE_COLUMNS)) for method, rows in selections
            )
    for name in _ACTUAL_LIFE_METHODS:
        for subject, part in iter_subject_rows(table_set.rows(name), table_set.names):
            rows_by_subject[subject][name] = part.scores
    return {
        subject: [
            MethodResult(
                name,
                summary.summarize_scores(rows[name]),
                summary.estimate_shift(rows[name], rows[reference]) if reference in rows else None,
            )
            for name, (_, reference) in AUDIT_METHODS.items()
            if len(rows.get(name, ()))
        ]
        for subject, rows in rows_by_subject.items()
    }


def _select_by_question(result: Result) -> Iterator[tuple[str, Table]]:
    """Yield the methods that differ only in which questions they select, with their counted rows."""
    resolved, due = result.with_correction("none").counted, result.with_correction("scheduled").counted
    grace_cutoff = result.at - result.monitor.grace
    yield "settled_first", result.counted
    yield "all_resolved", resolved
    yield "overwritten_due", resolved[np.minimum(resolved.due_at, resolved.cutoff) <= result.at]
    yield "due", due
    yield "due_lately", due[due.due_at > result.at - RECENT_PERIOD]
    yield "after_grace", due[due.due_at <= grace_cutoff]
    yield (
        "after_grace_lately",
        due[(due.due_at <= grace_cutoff) & (due.due_at > grace_cutoff - RECENT_PERIOD)],
    )
    yield "marked", result.with_correction("marked").counted


def _weight_by_actual_life(facts: Facts, monitor: Monitor, as_of: int) -> Iterator[tuple[str, QuestionRows]]:
    """Yield counted rows whose weights depend on when a question closed, and therefore on its outcome."""
    states = compute_question_states(facts, monitor.truth)
    forecasts = sample_forecasts(facts, states, monitor)
    forecasts = forecasts.select_columns(
        "question", "forecaster", *SUBJECT_COLUMNS, "published_at", "due_at", "reason", "value"
    )
    selected = corrections.apply_correction(
        attach_outcomes(forecasts, states, monitor), "scheduled", as_of, monitor
    )
    forecasts = summary.select_counted_rows(selected).sorted_by("question", "forecaster", "target")
    series, published_at = forecasts.runs("question", "forecaster", "target"), forecasts.published_at
    opened, closed = (
        series.repeat_per_row(published_at[series.starts]),
        np.minimum(forecasts.cutoff, forecasts.due_at),
    )
    until = np.minimum(series.get_next_values(published_at, NEVER), closed)
    weights = (
        series.mark_last(published_at <= (opened + closed) // 2),
        np.maximum(until - published_at, 0) / np.maximum(closed - opened, 1),
        series.mark_last(published_at <= np.maximum(closed - DAY, opened)),
    )
    keys = ("question", *SUBJECT_COLUMNS, "cluster", "outcome")
    for name, weight in zip(_ACTUAL_LIFE_METHODS, weights, strict=True):
        weighted = forecasts.select_columns(*keys, "value").assign(weight=weight * 1.0)[weight > 0]
        rows = weighted.runs(*keys)
        sums = {
            measure: rows.sum(values)
            for measure, values in binary.compute_statistics(weighted, monitor.clip).items()
            if measure in _SCORE_COLUMNS
        }
        yield (
            name,
            QuestionRows(weighted.select_columns(*keys)[rows.starts].assign(forecasts=rows.lengths, **sums)),
        )
