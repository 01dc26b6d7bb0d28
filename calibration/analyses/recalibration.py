"""Recalibrate open forecasts, if a walk-forward test shows that this would have improved past scores."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import override

import numpy as np

from calibd.calibration.analyses.vector_fits import MIN_GROUPS, VECTOR_FITS, VectorFit
from calibd.calibration.arrays.table import Array, Table, concatenate, count_distinct, unpack_vectors
from calibd.calibration.detectors.replay import iter_row_versions
from calibd.calibration.evaluation.aggregation import (
    SCORES_ONLY,
    SUBJECT_COLUMNS,
    AggregationOptions,
    QuestionRows,
    aggregate_by_question,
    merge_rows,
)
from calibd.calibration.evaluation.aggregator import Aggregator, NamedTables, TableSet
from calibd.calibration.evaluation.diagnostics import ProbabilityGrid, iter_chunks_with_points
from calibd.calibration.evaluation.provenance import build_provenance_tables
from calibd.calibration.evaluation.results import Result, build_results
from calibd.calibration.evaluation.summary import estimate_difference, select_counted_rows
from calibd.calibration.model.facts import Facts
from calibd.calibration.model.kinds import KINDS
from calibd.calibration.model.monitor import Monitor
from calibd.calibration.model.reasons import ExclusionReason
from calibd.calibration.model.subject import Subject
from calibd.calibration.scoring import binary
from calibd.calibration.scoring.vectors import iter_axis_blocks
from calibd.calibration.selection.corrections import apply_correction, is_in_period
from calibd.calibration.selection.segments import drop_other_segments
from calibd.calibration.stats.estimates import Clusters, Estimate
from calibd.calibration.stats.logistic import LogisticFit

REFIT_GROWTH = 2**0.5  # the walk forward refits whenever the settled groups have grown by this factor
_VECTOR_COLUMNS = {"weight", "published_at", "axis", "scale", "vector", "observed", "shares"}
_SELECTION_COLUMNS = (
    "question",
    "forecaster",
    *SUBJECT_COLUMNS,
    "cluster",
    "due_at",
    "reason",
    "own_state",
    "own_outcome",
    "start",
    "end",
)


@dataclass(frozen=True)
class Recalibration:
    subject: Subject
    groups: int  # settled by now
    tested: int  # questions that were forecast after some fit, and have settled
    gains: dict[str, Estimate]  # the reduction of each loss on the tested questions
    fit: LogisticFit | VectorFit | None  # None if it is withheld
    open: Table  # the latest forecasts on open questions


@dataclass(frozen=True)
class RecalibrationAggregator(Aggregator):
    """Builds the current rows (`now`), the `past` rows with dated points, and the latest (`standing`)
    forecasts.
    """

    @override
    def build_tables(self, facts: Facts, as_of: int) -> NamedTables:
        monitor, forecasts = _exclude_hindsight(self.monitor), facts.forecasts
        past = [
            (_select_relevant_rows(rows), _select_vector_rows(rows.scores))
            for rows in iter_row_versions(facts, monitor, AggregationOptions(points=True, dated=True))
        ]
        latest = forecasts.select_columns("question", "forecaster", "value", "axis", "vector", "withdrawn")[
            forecasts.runs("question", "forecaster").ends - 1
        ]
        return {
            **build_provenance_tables(facts),
            "now": aggregate_by_question(facts, monitor, SCORES_ONLY),
            "past": merge_rows([rows for rows, _ in past]),
            "past vectors": merge_rows([rows for _, rows in past]),
            "standing": latest.assign(scale=facts.build_axis_array()[latest.axis])[~latest.withdrawn],
        }


def _exclude_hindsight(monitor: Monitor) -> Monitor:
    return replace(monitor, correction="settled", include_late=False)


def _select_relevant_rows(rows: QuestionRows) -> QuestionRows:
    """Keep the binary rows that may count or hold the watermark back. Only the former keep their points."""
    rows = rows.where(
        (rows.scores.reason == ExclusionReason.COUNTED) & (rows.scores.kind == KINDS.index("binary"))
    )
    scores = rows.scores
    has_outcome = ~np.isnan(scores.own_outcome)
    scores = scores.select_columns(*_SELECTION_COLUMNS).assign(points=scores.points * has_outcome)
    return QuestionRows(scores, points=rows.where(has_outcome).points)


def _select_vector_rows(scores: Table) -> QuestionRows:
    """Keep the rows of the kinds in `VECTOR_FITS` that may count or hold the watermark back."""
    has_fit = np.isin(scores.kind, [KINDS.index(kind) for kind in VECTOR_FITS])
    scores = scores.select_columns(*_SELECTION_COLUMNS, *sorted(scores.columns.keys() & _VECTOR_COLUMNS))
    return QuestionRows(scores[has_fit & (scores.reason == ExclusionReason.COUNTED)])


def compute_recalibrations(table_set: TableSet, monitor: Monitor, as_of: int) -> Iterator[Recalibration]:
    """Yield a recalibration per subject that can have one, from the tables of `RecalibrationAggregator`."""
    monitor, forecaster_count = _exclude_hindsight(monitor), len(table_set.names.forecasters)
    latest = table_set.table("standing")
    past = {
        result.subject: result
        for name in ("past", "past vectors")
        for result in build_results(table_set.rows(name), table_set.names, monitor, as_of)
    }
    series_keys = latest.question.astype(np.int64) * forecaster_count + latest.forecaster
    series_order = np.argsort(series_keys)
    for result in build_results(table_set.rows("now"), table_set.names, monitor, as_of):
        kind = result.subject.kind
        if kind != "binary" and kind not in VECTOR_FITS:
            continue
        rows = drop_other_segments(result.selection)
        rows = rows[(rows.state == ExclusionReason.UNRESOLVED) & (rows.due_at > as_of)]
        open_series = np.unique(rows.question.astype(np.int64) * forecaster_count + rows.forecaster)
        first, after = (
            series_keys.searchsorted(open_series, side, series_order) for side in ("left", "right")
        )
        first = first[after > first]
        row_indices = series_order[first]
        standing = latest[row_indices]
        has_kind = [(axis["kind"] if axis else "binary") == kind for axis in standing.scale]
        standing = standing[np.array(has_kind, dtype=bool)]
        recalibration = Recalibration(result.subject, result.figures.groups, 0, {}, None, standing)
        if recalibration.groups >= MIN_GROUPS:
            walk_forward = _walk_forward if kind == "binary" else _walk_forward_vectors
            recalibration = walk_forward(
                recalibration, past[result.subject], _find_step_starts(past[result.subject])
            )
        yield recalibration


def _find_step_starts(past: Result) -> Array:
    """Return the times at which the number of resolved and due groups reaches each threshold.

    Each time depends only on earlier facts. The watermark may hold those groups back for up to the grace
    period, so another step starts after that.
    """
    spans = past.rows.scores
    spans = spans[
        ~np.isnan(spans.own_outcome) & is_in_period(spans, replace(past.monitor, window=None), past.at)
    ]
    groups = Table(cluster=spans.cluster, time=np.maximum(spans.start, spans.due_at))
    groups = groups.sorted_by("cluster", "time")
    times = np.sort(groups.time[groups.runs("cluster").starts])
    growth = REFIT_GROWTH ** np.arange(64)
    counts = np.rint(MIN_GROUPS * growth).astype(np.int64)
    reached = times[counts[counts <= len(times)] - 1] + 1
    starts = np.union1d(reached, reached + past.monitor.grace)
    is_past = starts <= past.at
    return np.asarray(starts[is_past])


def _select_counted(past: Result, time: int) -> Table:
    """Return the rows that were settled at `time`, with the outcomes known then."""
    spans = past.rows.scores
    valid = spans[(spans.start <= time) & (time < spans.end)]
    return select_counted_rows(apply_correction(valid, "settled", time, past.monitor))


def _walk_forward_vectors(recalibration: Recalibration, past: Result, starts: Array) -> Recalibration:
    """Do for categorical or quantile forecasts what `_walk_forward` does for binary ones."""
    fit_type, current_rows = VECTOR_FITS[past.subject.kind], _select_counted(past, past.at)
    steps = starts.searchsorted(current_rows.published_at, "right") - 1
    parts = []
    for (step,), rows in current_rows.assign(step=steps)[steps >= 0].split("step"):
        settled = _select_counted(past, int(starts[step]) - 1)
        if count_distinct(settled.cluster) < MIN_GROUPS:
            continue
        fit = fit_type.fit(settled)
        for _, block, axis in iter_axis_blocks(rows):
            stated = unpack_vectors(block.vector)
            before, after = (
                fit.compute_losses(side, block, axis) for side in (stated, fit.apply(stated, axis))
            )
            reductions = {name: block.weight * (before[name] - after[name]) for name in before}
            parts.append(block.select_columns("question", "cluster", "weight").assign(**reductions))
    if not parts:
        return recalibration
    tested = concatenate(parts)
    clusters = Clusters(tested.cluster, tested.weight)
    gains = {name: clusters.mean(tested.columns[name]) for name in reductions}
    low, _ = next(iter(gains.values())).interval() or (0, 0)
    return replace(
        recalibration,
        tested=count_distinct(tested.question),
        gains=gains,
        fit=fit_type.fit(current_rows) if low > 0 else None,
    )


def _walk_forward(recalibration: Recalibration, past: Result, starts: Array) -> Recalibration:
    """Recalibrate each step's forecasts with the fit available at its start, and measure the gain."""
    points = past.rows.points

    def fit_rows(rows: Table) -> LogisticFit | None:
        return ProbabilityGrid(rows, points).fit() if count_distinct(rows.cluster) >= MIN_GROUPS else None

    probabilities = np.arange(binary.GRID_RESOLUTION + 1) / binary.GRID_RESOLUTION
    fits = [None, *(fit_rows(_select_counted(past, start - 1)) for start in starts.tolist())]
    recalibrated = np.array([fit(probabilities) if fit else np.nan * probabilities for fit in fits])
    current_rows, sides = _select_counted(past, past.at), []
    for rows, chunk_points in iter_chunks_with_points(current_rows, points):
        chunk_points = chunk_points.assign(row=np.repeat(np.arange(len(rows)), rows.points))
        values = (
            probabilities[chunk_points.grid],
            recalibrated[starts.searchsorted(chunk_points.published_at, "right"), chunk_points.grid],
        )
        tested = ~np.isnan(values[1])
        keys = rows.select_columns("question", "cluster", "outcome", "kind")
        sums = (
            binary.sum_statistics_by_row(
                chunk_points.assign(value=side)[tested], len(rows), past.monitor.clip
            )
            for side in values
        )
        sides.append([keys.assign(**side)[side["weight"] > 0] for side in sums])
    before, after = map(concatenate, zip(*sides, strict=True))
    if not len(before):
        return recalibration
    gains = {name: gain for name in binary.KIND.losses if (gain := estimate_difference(before, after, name))}
    low, _ = gains["log_loss"].interval() or (0, 0)
    return replace(
        recalibration,
        tested=count_distinct(before.question),
        gains=gains,
        fit=fit_rows(current_rows) if low > 0 else None,
    )
