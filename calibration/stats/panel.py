"""A regression slope with fixed effects, whose rows are dependent within a participant and within a period.

The variance is the two-way cluster jackknife (MacKinnon, Nielsen and Webb, 2024), with Satterthwaite's
degrees of freedom.
"""

from collections.abc import Sequence

import numpy as np

from calibd.calibration.arrays.table import Array
from calibd.calibration.stats.estimates import Estimate

MIN_BLOCKS, MAX_BLOCKS = 4, 12
BLOCK_LENGTH = 4  # consecutive rounds share target dates, and so their errors
MIN_ERROR = 1e-9  # so that an exact fit has an interval
_MIN_VARIATION = 1e-6
_MAX_ITERATIONS = 200


def compute_group_means(values: Array, groups: Array) -> Array:
    """Return, for each row, the mean of `values` in its group. `groups` are non-negative integers."""
    means = np.bincount(groups, values) / np.maximum(np.bincount(groups), 1)
    return np.asarray(means[groups])


def _remove_effects(values: Array, effects: Sequence[Array]) -> Array:
    """Return the residuals of `values` on the indicators of each of `effects`, by alternating projections."""
    for _ in range(_MAX_ITERATIONS):
        for groups in effects:
            means = compute_group_means(values, groups)
            values = values - means
        if len(effects) == 1 or np.abs(means).max() < 1e-7:
            break
    return values


def _assign_blocks(rounds: Array) -> Array:
    distinct, index = np.unique(rounds, return_inverse=True)
    block_count = min(max(len(distinct) // BLOCK_LENGTH, MIN_BLOCKS), MAX_BLOCKS)
    return np.asarray(index * block_count // len(distinct))


def _compute_jackknife(slope: float, products: Array, squares: Array, groups: Array) -> tuple[float, float]:
    """Return the jackknife variance over `groups` and its degrees of freedom, from residualized rows."""
    weights = np.bincount(groups, squares)
    remainders = np.maximum(weights.sum() - weights, _MIN_VARIATION)
    changes = np.bincount(groups, products - slope * squares) / remainders
    effective_count = weights.sum() ** 2 / (weights @ weights)
    return float(changes @ changes), max(float(effective_count) - 1, 1)


def estimate_slope(
    x: Array, y: Array, effects: Sequence[Array], participants: Array, rounds: Array
) -> Estimate | None:
    """Return the slope of `y` on `x` within `effects`, or None if too few rounds identify it."""
    if len(np.unique(rounds)) < MIN_BLOCKS:
        return None
    blocks, slopes = _assign_blocks(rounds), []
    # Omitting a block changes the fixed effects, so each is a new fit. The last fit omits nothing.
    for omitted in (*range(blocks.max() + 1), -1):
        is_kept = blocks != omitted
        kept_effects = [groups[is_kept] for groups in effects]
        residual_x = _remove_effects(x[is_kept], kept_effects)
        if (variation := float(residual_x @ residual_x)) < _MIN_VARIATION:
            return None
        slopes.append(float(residual_x @ y[is_kept]) / variation)
    slope, block_count = slopes.pop(), len(slopes)
    block_variance = float(np.var(slopes)) * (block_count - 1)
    terms = slope, residual_x * _remove_effects(y, effects), residual_x**2
    participant_variance, participant_freedom = _compute_jackknife(*terms, participants)
    cell_variance, _ = _compute_jackknife(*terms, participants * block_count + blocks)
    # Both one-way variances include `cell_variance`, which is subtracted from the smaller.
    # A slope over time leaves the blocks two degrees of freedom fewer than their count.
    (smaller, smaller_freedom), (larger, larger_freedom) = sorted(
        [(participant_variance, participant_freedom), (block_variance, block_count - 2)]
    )
    smaller, larger = max(smaller - cell_variance, 0), max(larger, MIN_ERROR**2)
    freedom = (smaller + larger) ** 2 / (smaller**2 / smaller_freedom + larger**2 / larger_freedom)
    return Estimate(slope, (smaller + larger) ** 0.5, freedom)
