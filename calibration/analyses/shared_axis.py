"""Put several forecasts of one question, of any kind, on one axis as probabilities of the same cells."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from calibd.calibration.arrays.table import Array
from calibd.calibration.scoring.categorical import INVALID
from calibd.calibration.scoring.cdf import denormalize_position
from calibd.calibration.scoring.forecast_kind import Axis

SUMMARY_LEVELS = (0.05, 0.25, 0.5, 0.75, 0.95)
_CELL_COUNT = 80


class Distribution(NamedTuple):
    axis: Axis
    vector: Array


class SharedAxis(NamedTuple):
    """If there are `options`, cell i is option i and spans i to i + 1."""

    edges: Array
    options: list[str]
    probabilities: list[Array]  # of each forecast, by cell
    quantiles: list[Array]  # of each forecast, at SUMMARY_LEVELS; NaN where unknown


def parse_bin_starts(options: Sequence[str]) -> Array | None:
    """Return the options as numbers, if they are the ascending lower bounds of bins."""
    try:
        starts = np.array(options, dtype=float)
    except ValueError:
        return None
    return starts if len(starts) > 1 and np.isfinite(starts).all() and (np.diff(starts) > 0).all() else None


def build_shared_axis(distributions: Sequence[Distribution], truth: float | None) -> SharedAxis:
    """`distributions` are either all over named options, or all numeric, which includes numeric bins."""
    axis = distributions[0].axis
    if not is_numeric(axis):
        return _share_options(distributions)
    curves = [_build_curve(distribution) for distribution in distributions]
    quantiles = [np.interp(SUMMARY_LEVELS, levels, values, np.nan, np.nan) for values, levels in curves]
    # A few very wide forecasts must not squeeze the others.
    ends = np.array([np.interp((0.025, 0.975), levels, values) for values, levels in curves])
    bounds = [
        np.quantile(ends[:, 0], 0.1),
        np.quantile(ends[:, 1], 0.75),
        *([] if truth is None else [truth]),
    ]
    low, high = float(min(bounds)), float(max(bounds))
    margin = (high - low) / 10 or max(abs(high) / 10, 0.5)
    low, high = max(low - margin, 0) if low >= 0 else low - margin, high + margin
    edges = np.linspace(low, high, _CELL_COUNT + 1)
    if all(distribution.axis["kind"] == "categorical" for distribution in distributions):
        bin_edges = curves[0][0]
        first = max(int(np.searchsorted(bin_edges, low, side="right")) - 1, 0)
        edges = bin_edges[first : int(np.searchsorted(bin_edges, high)) + 1]
    # A mass on an edge belongs to the cell that starts there.
    just_below = edges - 1e-9 * (high - low)
    probabilities = [np.diff(np.interp(just_below, values, levels)) for values, levels in curves]
    return SharedAxis(edges, [], probabilities, quantiles)


def is_numeric(axis: Axis) -> bool:
    return axis["kind"] != "categorical" or (
        axis["ordered"] and parse_bin_starts(axis["options"]) is not None
    )


def _share_options(distributions: Sequence[Distribution]) -> SharedAxis:
    longest_first = sorted(
        (distribution.axis["options"] for distribution in distributions), key=len, reverse=True
    )
    options = list(dict.fromkeys(option for names in longest_first for option in names if option != INVALID))
    probabilities = []
    for axis, vector in distributions:
        by_option = dict(zip(axis["options"], vector.tolist(), strict=True))
        probabilities.append(np.array([by_option.get(option, 0.0) for option in options]))
    unknown = [np.full(len(SUMMARY_LEVELS), np.nan)] * len(distributions)
    return SharedAxis(np.arange(len(options) + 1.0), options, probabilities, unknown)


def _build_curve(distribution: Distribution) -> tuple[Array, Array]:
    """Return the values and the levels of points on the CDF, which is linear between them."""
    axis, vector = distribution
    match axis["kind"]:
        case "quantile":
            return vector, np.array(axis["levels"])
        case "sample":
            return vector, np.linspace(0, 1, len(vector))
        case "mean" | "median":
            return np.repeat(vector, 2), np.array([0.0, 1.0])
        case "cdf":
            return denormalize_position(np.linspace(0, 1, len(vector)), axis), vector
    starts = np.array(axis["options"], dtype=float)
    last_end = 2 * starts[-1] - starts[-2]
    return np.append(starts, last_end), np.append(0, vector.cumsum())
