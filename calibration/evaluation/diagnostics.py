"""Diagnostics that explain binary and categorical scores. docs/diagnostics.md has the formulas."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from calibd.calibration.arrays.table import Array, Table, count_distinct, take_ranges
from calibd.calibration.evaluation.events import iter_events
from calibd.calibration.evaluation.ranking import Auc, RankedEvents
from calibd.calibration.evaluation.reliability import ReliabilityBin
from calibd.calibration.scoring import binary
from calibd.calibration.scoring.binary import GRID_RESOLUTION
from calibd.calibration.scoring.registry import compute_score_sums, get_kind_name
from calibd.calibration.stats.estimates import MIN_GROUPS, Estimate, Interval
from calibd.calibration.stats.logistic import LogisticFit, compute_clipped_logit, fit_logistic

# Whole groups are assigned to this many independent blocks, so resampling costs the same at any size.
BOOTSTRAP_BLOCK_COUNT = 200
RESAMPLE_COUNT = 400
_ROWS_PER_CHUNK = 20_000
_SEPARATION_LIMIT = 15  # a larger coefficient means that the outcomes are perfectly separated


@dataclass(frozen=True)
class IsotonicStep:
    """One point of the isotonic fit."""

    forecast: float
    observed: float
    interval: Interval | None


@dataclass(frozen=True)
class Diagnostics:
    isotonic: list[IsotonicStep]
    decomposition: dict[str, float]  # of the Brier score
    intercept: Estimate | None
    slope: Estimate | None
    squared_error: Estimate | None  # unbiased, so it can be negative
    auc: Auc | None
    adaptive_curve: list[ReliabilityBin]


def iter_chunks_with_points(rows: Table, points: Table) -> Iterator[tuple[Table, Table]]:
    """Yield chunks of `rows`, each with the points that belong to it."""
    for first in range(0, len(rows), _ROWS_PER_CHUNK):
        chunk = rows[first : first + _ROWS_PER_CHUNK]
        yield chunk, take_ranges(points, chunk.first_point, chunk.points)


class ProbabilityGrid:
    """The `weight` of counted forecasts and the `event_weight` of their Yes outcomes, by block and
    `probability`.
    """

    def __init__(self, rows: Table, points: Table) -> None:
        block = np.unique(rows.cluster, return_inverse=True)[1] % BOOTSTRAP_BLOCK_COUNT
        self.block_count = int(block.max()) + 1
        sums = np.zeros((2, self.block_count * (GRID_RESOLUTION + 1)))
        for events in iter_events(rows, points):
            cell = block[events.row] * (GRID_RESOLUTION + 1) + events.grid
            np.add.at(sums[0], cell, events.weight)
            np.add.at(sums[1], cell, events.weight * events.outcome)
        weight, event_weight = sums.reshape(2, self.block_count, GRID_RESOLUTION + 1)
        self.grid_indices = np.flatnonzero(weight.any(axis=0))
        self.probability = self.grid_indices / GRID_RESOLUTION
        self.weight, self.event_weight = weight[:, self.grid_indices], event_weight[:, self.grid_indices]

    def fit(self, **options: float) -> LogisticFit:
        weight = self.weight.sum(axis=0)
        return fit_logistic(self.probability, self.event_weight.sum(axis=0) / weight, weight, **options)


def compute_diagnostics(rows: Table, points: Table, *, with_bands: bool = True) -> Diagnostics:
    """Compute the diagnostics of a non-empty table of counted binary or categorical rows."""
    ranked = RankedEvents(rows, points)
    adaptive_curve = ranked.compute_adaptive_curve()
    grid = ProbabilityGrid(rows, points)
    weight, event_weight = grid.weight.sum(axis=0), grid.event_weight.sum(axis=0)
    [fitted] = _fit_isotonic(weight[None], event_weight[None])
    base_rate = float(event_weight.sum() / weight.sum())
    brier = float(compute_score_sums(rows)["brier"].sum() / rows.weight.sum())
    recalibrated = float((weight * fitted**2 + event_weight * (1 - 2 * fitted)).sum() / weight.sum())
    events_per_forecast = float(weight.sum() / rows.weight.sum()) if get_kind_name(rows) != "binary" else 1
    has_enough_blocks = grid.block_count >= MIN_GROUPS
    # One point per whole percentage is enough for the plot.
    plotted_indices = np.union1d(
        np.unique(grid.grid_indices * 100 // GRID_RESOLUTION, return_index=True)[1], [len(fitted) - 1]
    )
    if adaptive_curve:  # it is then plotted on log-odds axes, which spread out the extremes
        is_extreme = np.abs(grid.probability - 0.5) > 0.48
        plotted_indices = np.union1d(plotted_indices, np.flatnonzero(is_extreme))
    bands = (
        _compute_bands(grid, plotted_indices, count_distinct(rows.cluster))
        if has_enough_blocks and with_bands
        else [None] * len(plotted_indices)
    )
    intercept, slope = (
        _fit_calibration_line(grid)
        if has_enough_blocks and len(grid.grid_indices) > 1 and 0 < base_rate < 1
        else (None, None)
    )
    return Diagnostics(
        isotonic=list(
            map(
                IsotonicStep,
                grid.probability[plotted_indices].tolist(),
                fitted[plotted_indices].tolist(),
                bands,
                strict=True,
            )
        ),
        decomposition={
            "miscalibration": brier - events_per_forecast * recalibrated,
            "discrimination": events_per_forecast * max(base_rate * (1 - base_rate) - recalibrated, 0),
            "uncertainty": events_per_forecast * base_rate * (1 - base_rate),
        },
        intercept=intercept,
        slope=slope,
        squared_error=_estimate_squared_error(grid) if has_enough_blocks else None,
        auc=ranked.compute_auc(),
        adaptive_curve=adaptive_curve,
    )


def _fit_isotonic(weight: Array, event_weight: Array) -> Array:
    """Fit an isotonic regression to each row by pooling adjacent violators.

    SciPy has this function, but importing it takes several times as long as these few iterations.
    """
    weights, event_weights = weight.ravel(), event_weight.ravel()
    starts = np.arange(len(weights))
    is_row_start = starts % weight.shape[1] == 0
    while True:
        means = event_weights / weights
        boundaries = np.flatnonzero(is_row_start | (means > np.roll(means, 1)))
        if len(boundaries) == len(means):
            lengths = np.diff(starts, append=weight.size)
            fitted: Array = np.repeat(means, lengths)
            return np.asarray(fitted.clip(0, 1).reshape(weight.shape))
        weights, event_weights = (
            np.add.reduceat(weights, boundaries),
            np.add.reduceat(event_weights, boundaries),
        )
        starts, is_row_start = starts[boundaries], is_row_start[boundaries]


def _compute_bands(grid: ProbabilityGrid, plotted_indices: Array, group_count: int) -> list[Interval | None]:
    """Return confidence bands from a Bayesian bootstrap of the blocks.

    The bootstrap has zero width where all outcomes are equal. The upper edge is therefore at least the
    Clopper–Pearson bound for no event at or above that forecast, and the lower edge is bounded likewise.
    """
    draws = np.random.default_rng(0).standard_exponential((RESAMPLE_COUNT, grid.block_count))
    low, high = np.quantile(
        _fit_isotonic(draws @ grid.weight, draws @ grid.event_weight)[:, plotted_indices],
        [0.025, 0.975],
        axis=0,
    )
    counts = grid.weight.sum(axis=0) * group_count / grid.weight.sum()
    low = np.minimum(low, 0.025 ** (1 / counts.cumsum()[plotted_indices]))
    high = np.maximum(high, 1 - 0.025 ** (1 / counts[::-1].cumsum()[::-1][plotted_indices]))
    return list(zip(low.tolist(), high.tolist(), strict=True))


def _fit_calibration_line(grid: ProbabilityGrid) -> tuple[Estimate | None, Estimate | None]:
    """Return the logistic fit's intercept and slope, with sandwich standard errors."""
    fit = grid.fit(prior=1e-9)
    if max(abs(fit.intercept), abs(fit.slope)) > _SEPARATION_LIMIT:
        return None, None
    design = np.column_stack([np.ones(len(grid.grid_indices)), compute_clipped_logit(grid.probability)])
    influence = (grid.event_weight - grid.weight * fit(grid.probability)) @ design @ fit.covariance
    intercept_error, slope_error = np.sqrt(
        (influence**2).sum(axis=0) * grid.block_count / (grid.block_count - 1)
    ).tolist()
    return Estimate(fit.intercept, intercept_error, grid.block_count - 1), Estimate(
        fit.slope, slope_error, grid.block_count - 1
    )


def _estimate_squared_error(grid: ProbabilityGrid) -> Estimate | None:
    """Return the weighted mean of the bins' squared gaps, with a jackknife standard error.

    A bin's square is estimated from products of different blocks' gaps, which noise does not bias.
    """
    in_bin = binary.get_bin_index(grid.probability)[:, None] == np.arange(binary.BIN_COUNT)
    weight, gap = grid.weight @ in_bin, (grid.event_weight - grid.weight * grid.probability) @ in_bin
    # The first subset has every block, and each later one omits one block.
    subsets = np.vstack([np.ones(grid.block_count), 1 - np.eye(grid.block_count)])
    comparable = subsets @ (weight > 0) > 1
    if not comparable.any(axis=1).all():
        return None
    products, pairs = ((subsets @ values) ** 2 - subsets @ values**2 for values in (gap, weight))
    shares = (subsets @ weight) * comparable
    value, *jackknife_values = (shares * products / np.where(comparable, pairs, 1)).sum(axis=1) / shares.sum(
        axis=1
    )
    return Estimate(
        float(value), float(np.sqrt(np.var(jackknife_values) * (grid.block_count - 1))), grid.block_count - 1
    )
