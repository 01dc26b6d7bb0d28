"""Reliability curves: forecast probabilities against observed frequencies."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from calibd.calibration.arrays.table import (
    Array,
    Table,
    concatenate,
    expand_ranges,
    factorize_groups,
    unpack_vectors,
)
from calibd.calibration.scoring import binary, vectors
from calibd.calibration.scoring.forecast_kind import ForecastKind
from calibd.calibration.scoring.registry import get_forecast_kind
from calibd.calibration.stats.estimates import Clusters, Interval

_SHARED_COLUMNS = ("question", "cluster", "forecasts", "weight")
_LEVEL_COLUMNS = {"axis", "scale", "below", "at_most", "pit_low", "pit_high"}


@dataclass(frozen=True)
class ReliabilityBin:
    """A range of probabilities, or one level of quantile or CDF forecasts.

    For a level, `low`, `high` and `forecast` all equal the level, and `coverage` is the share of outcomes in
    the central interval that ends there.
    """

    low: float
    high: float
    questions: int
    forecasts: int
    forecast: float
    observed: float
    interval: Interval | None
    coverage: float | None = None


def compute_reliability_curve(rows: Table, bins: Table) -> list[ReliabilityBin]:
    """Return the non-empty bins of the counted `rows`. `bins` is the `Rows.bins` table they refer to."""
    if not len(rows) or get_forecast_kind(rows).is_point:
        return []
    kind, rows = get_forecast_kind(rows), rows.assign(cluster=factorize_groups(rows.cluster))
    if kind.has_intervals:
        return [summarize_bin(part, level, level) for level, part in _split_by_level(rows, kind)]
    cells = get_probability_cells(rows, bins).select_columns("bin", *_SHARED_COLUMNS, "p", "outcome")
    return [
        summarize_bin(part, index / binary.BIN_COUNT, (index + 1) / binary.BIN_COUNT)
        for (index,), part in cells[np.argsort(cells.bin, kind="stable")].split("bin")
    ]


def get_probability_cells(rows: Table, bins: Table) -> Table:
    """Return the probabilities of counted binary or categorical rows, summed by row and bin."""
    if get_forecast_kind(rows) is not binary.KIND:
        return _sum_options_by_bin(rows)
    shared = rows.select_columns("cluster", "outcome").take_shared(np.repeat(np.arange(len(rows)), rows.bins))
    return bins.take_shared(expand_ranges(rows.first_bin, rows.bins)).assign(**shared.columns)


def summarize_bin(rows: Table, low: float, high: float) -> ReliabilityBin:
    clusters = Clusters(rows.cluster, rows.weight, is_factorized=True)
    observed = clusters.mean(rows.outcome * rows.weight)
    is_level = "covered" in rows.columns
    paired = rows[~np.isnan(rows.covered)] if is_level else rows[:0]
    return ReliabilityBin(
        low=low,
        high=high,
        questions=len(rows.sorted_by("question").runs("question")),
        forecasts=int(rows.forecasts.sum()),
        forecast=low if is_level else float(rows.p.sum() / rows.weight.sum()),
        observed=observed.value,
        interval=clusters.share_interval(observed),
        coverage=float(np.average(paired.covered, weights=paired.weight)) if len(paired) else None,
    )


def _split_by_level(rows: Table, kind: ForecastKind) -> Iterator[tuple[float, Table]]:
    """Yield each level in ascending order, with the rows that have it."""
    assert kind.evaluate_levels is not None
    parts = defaultdict(list)
    for _, block, axis in vectors.iter_axis_blocks(
        rows.select_columns(*_SHARED_COLUMNS, *rows.columns.keys() & _LEVEL_COLUMNS)
    ):
        levels, below, covered = kind.evaluate_levels(block, axis)
        for level, outcome, is_covered in zip(levels.tolist(), below.T, covered.T, strict=True):
            parts[level].append(
                block.select_columns(*_SHARED_COLUMNS).assign(outcome=outcome, covered=is_covered)
            )
    return ((level, concatenate(parts[level])) for level in sorted(parts))


def _sum_options_by_bin(rows: Table) -> Table:
    """Treat each option as a binary forecast, and sum these by row and bin."""
    parts = []
    for _, block, _ in vectors.iter_axis_blocks(rows):
        p = unpack_vectors(block.vector)
        cell: Array = (np.arange(len(block))[:, None] * binary.BIN_COUNT + binary.get_bin_index(p)).ravel()
        counts = np.bincount(cell)
        used_cells = np.flatnonzero(counts)
        cell_rows = block.select_columns(*_SHARED_COLUMNS)[used_cells // binary.BIN_COUNT]
        parts.append(
            cell_rows.assign(
                bin=used_cells % binary.BIN_COUNT,
                forecasts=counts[used_cells],
                weight=cell_rows.weight * counts[used_cells],
                p=cell_rows.weight * np.bincount(cell, p.ravel())[used_cells],
                outcome=np.bincount(cell, unpack_vectors(block.shares).ravel())[used_cells]
                / counts[used_cells],
            )
        )
    return concatenate(parts)
