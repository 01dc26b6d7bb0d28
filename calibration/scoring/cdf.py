"""Scores of a CDF on a grid, for numbers and dates. docs/scores.md has the formulas.

N + 1 points make N + 2 buckets: below the range, the N steps with their upper edges, and above it. The
points are evenly spaced on a question's scale, or are the `thresholds` of the axis.
"""

import json

import numpy as np

from calibd.calibration.arrays.table import Array, Table, unpack_vectors
from calibd.calibration.model.monitor import Monitor
from calibd.calibration.scoring import quantile
from calibd.calibration.scoring.binary_events import BinaryEvents
from calibd.calibration.scoring.categorical import MAX_LOG_SCORE, compute_log_score
from calibd.calibration.scoring.forecast_kind import Axis, ForecastKind, PeerLoss

LEVELS = np.round([0.01, 0.025, *np.arange(1, 20) / 20, 0.975, 0.99], 9)  # where the PIT is tested
OPEN_TAIL_PROBABILITY = (
    0.05  # the probability that Metaculus's baseline forecast assigns beyond an open bound
)
SECONDS_PER_DAY = 86_400


def compute_scores(forecasts: Table, axis: Axis, monitor: Monitor) -> dict[str, Array]:
    """Return the scores of `forecasts`, which share `axis`.

    The probability integral transform (PIT) of an outcome is known only to lie between the CDF's values at
    the edges of its bucket. If the outcome is an interval, its bounds replace those edges.
    """
    cdf, y = unpack_vectors(forecasts.vector), forecasts.observed
    step_count = cdf.shape[1] - 1
    has_thresholds = "thresholds" in axis
    is_below, is_above = y <= axis["low"] if has_thresholds else y < axis["low"], y > axis["high"]
    clipped_outcome = np.clip(np.nan_to_num(y), axis["low"], axis["high"])
    position = _normalize_value(clipped_outcome, axis)
    bucket = np.select(
        [is_below, is_above],
        [0, step_count + 1],
        np.clip(np.ceil(position * step_count - 1e-10), 1, step_count),
    )
    edges = np.pad(cdf, ((0, 0), (1, 1)), constant_values=(0, 1))
    low, high = (edges[np.arange(len(y)), bucket.astype(int) + side] for side in (0, 1))
    width = np.full(len(y), 1 / step_count)
    for detail in {detail for detail in forecasts.detail if '"bounds"' in detail}:
        if bounds := json.loads(detail).get("bounds"):
            mask, bounds = forecasts.detail == detail, np.clip(bounds, axis["low"], axis["high"])
            if bounds[0] < bounds[1]:  # else the question's range has changed since this forecast
                low[mask], high[mask] = (interpolate_cdf(cdf[mask], axis, bound) for bound in bounds)
                width[mask] = np.diff(_normalize_value(bounds, axis))

    score = compute_log_score(high - low)
    baseline_probability = np.where(
        is_below | is_above,
        OPEN_TAIL_PROBABILITY,
        (1 - OPEN_TAIL_PROBABILITY * (axis["open_low"] + axis["open_high"])) * width,
    )
    grid = np.linspace(0, 1, step_count + 1)
    unit = get_units(forecasts)
    crps = _compute_crps(cdf, denormalize_position(grid, axis), clipped_outcome) / unit
    if has_thresholds:  # the forecaster may choose the range, so no score may improve by narrowing it
        distance = np.abs(np.where(np.isfinite(y), y - clipped_outcome, np.nan))
        range_scores = {"crps_censored": crps + distance / unit}
    else:
        range_scores = {
            "crps": crps,
            "crps_scaled": _compute_crps(cdf, grid, position),
            "baseline": -50 * (score + np.log(baseline_probability)),
        }
    return {
        "fits": ~np.isnan(y) & (~is_below | axis["open_low"]) & (~is_above | axis["open_high"]),
        "probability": high - low,
        "pit_low": low,
        "pit_high": high,
        "log_score": score,
        **range_scores,
        "pit": (low + high) / 2,
        **compute_coverages(low, high),
    }


def get_units(forecasts: Table) -> Array:
    """Return the divisor of each forecast's errors, which converts those of dates to days."""
    return np.array([SECONDS_PER_DAY if spec.get("unit") == "date" else 1 for spec in forecasts.spec])


def compute_coverages(low: Array, high: Array) -> dict[str, Array]:
    """Return each coverage score for a PIT that is uniform from `low` to `high`."""
    return {
        name: np.diff(compute_pit_cdf(low, high, np.array([level, 1 - level])))[:, 0]
        for name, level in quantile.COVERAGES.items()
    }


def interpolate_cdf(cdf: Array, axis: Axis, value: float) -> Array:
    """Return each row of `cdf` interpolated at `value`, which must be within the range of `axis`."""
    grid_position = float(_normalize_value(np.array(value), axis)) * (cdf.shape[1] - 1)
    distances: Array = np.arange(cdf.shape[1]) - grid_position
    weights: Array = 1 - abs(distances)
    return np.asarray(cdf @ weights.clip(min=0))


def _compute_log_range(axis: Axis) -> float:
    """Return the logarithm of the ratio of the bounds of a log-scale `axis`, measured from its zero point."""
    return float(np.log((axis["high"] - axis["zero_point"]) / (axis["low"] - axis["zero_point"])))


def _normalize_value(value: Array, axis: Axis) -> Array:
    """Return the position of `value` on `axis`, from 0 at the lower bound to 1 at the upper."""
    if "thresholds" in axis:
        return np.asarray(np.interp(value, axis["thresholds"], np.linspace(0, 1, axis["points"])))
    fraction = (value - axis["low"]) / (axis["high"] - axis["low"])
    if axis["zero_point"] is not None:
        fraction = np.log1p(fraction * np.expm1(_compute_log_range(axis))) / _compute_log_range(axis)
    return np.asarray(fraction)


def denormalize_position(position: Array, axis: Axis) -> Array:
    """Return the value at `position` on `axis`. This is the inverse of `_normalize_value`."""
    if "thresholds" in axis:
        return np.asarray(np.interp(position, np.linspace(0, 1, axis["points"]), axis["thresholds"]))
    if axis["zero_point"] is not None:
        position = np.expm1(position * _compute_log_range(axis)) / np.expm1(_compute_log_range(axis))
    return np.asarray(axis["low"] + position * (axis["high"] - axis["low"]))


def _compute_crps(cdf: Array, grid: Array, outcome: Array) -> Array:
    """Return the exact ∫ (F(x) − 1[outcome ≤ x])² dx over `grid`, for F linear between grid points."""

    def compute_mean_square(start: Array, end: Array) -> Array:
        return np.asarray((start**2 + start * end + end**2) / 3)

    widths, left, right = np.diff(grid), cdf[:, :-1], cdf[:, 1:]
    fraction_below = np.clip((outcome[:, None] - grid[:-1]) / widths, 0, 1)
    middle = left + fraction_below * (right - left)
    step_means = fraction_below * compute_mean_square(left, middle) + (
        1 - fraction_below
    ) * compute_mean_square(1 - middle, 1 - right)
    return np.asarray((step_means * widths).sum(axis=1))


def compute_pit_cdf(low: Array, high: Array, levels: Array) -> Array:
    """Return P(PIT ≤ level) for a PIT that is uniform from `low` to `high` (Czado et al., 2009)."""
    width = np.maximum(high - low, 1e-15)
    shares = (levels - low[:, None]) / width[:, None]
    return np.asarray(shares.clip(0, 1))


def build_binary_events(rows: Table, axis: Axis) -> BinaryEvents:
    """Return one event per level in `LEVELS`: the PIT is above that level."""
    above = 1 - compute_pit_cdf(rows.pit_low, rows.pit_high, LEVELS)
    return BinaryEvents(1 - LEVELS[None], above, above)


def evaluate_levels(rows: Table, axis: Axis) -> tuple[Array, Array, Array]:
    """Return the same arrays as `quantile.evaluate_levels`, with probabilities in place of booleans."""
    below = compute_pit_cdf(rows.pit_low, rows.pit_high, LEVELS)
    return LEVELS, below, np.abs(below - below[:, ::-1])


def list_caveats(rows: Table, monitor: Monitor) -> list[str]:
    if not np.isnan(rows.columns.get("crps_censored", np.nan)).all():
        caveats = ["crps_censored mixes the units of different questions."] * quantile.may_mix_units(rows)
        has_several_axes = bool((rows.axis != rows.axis[0]).any())
        return caveats + ["log_score is not comparable across different thresholds."] * has_several_axes
    if quantile.may_mix_units(rows):
        return ["crps mixes the units of different questions; crps_scaled has none."]
    return []


KIND = ForecastKind(
    score_ranges=frozendict(
        {
            "log_score": (0.0, float(MAX_LOG_SCORE)),
            "crps": (0.0, np.inf),
            "crps_scaled": (0.0, 1.0),
            "crps_censored": (0.0, np.inf),
            "baseline": (-np.inf, np.inf),
            "pit": (0.0, 1.0),
            **dict.fromkeys(quantile.COVERAGES, (0.0, 1.0)),
        }
    ),
    losses=("crps_scaled", "crps_censored", "log_score"),
    shift_score="pit",
    headline_scores=("coverage_90", "crps_scaled"),
    table_scores=("log_score", "crps_scaled", "crps_censored", "coverage_90"),
    fault_templates=quantile.KIND.fault_templates,
    peer_loss=PeerLoss("log_score", 0.5),
    headline_coverage=0.9,
    has_outcome_probability=True,
    compute_scores=compute_scores,
    build_binary_events=build_binary_events,
    evaluate_levels=evaluate_levels,
    list_caveats=list_caveats,
)
