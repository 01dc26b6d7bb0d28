"""Reduce forecasts of every kind to the few numbers that the early detectors read."""

import json
from collections.abc import Iterator, Mapping

import numpy as np
lazy from scipy.special import logit, ndtr, ndtri

from calibd.calibration.arrays.table import Array, Runs, Table, unpack_vectors
from calibd.calibration.scoring.cdf import denormalize_position
from calibd.calibration.scoring.forecast_kind import Axis
from calibd.calibration.scoring.vectors import iter_axis_blocks

MIN_PROBABILITY = 0.01  # log-odds are clipped to this distance from 0 and 1
EVENT_LEVELS = np.array([0.2, 0.8])  # off-centre, so that a change of width moves the event's probability
_MIN_WIDTH = 1e-12
_MAX_EXTRAPOLATION = 10  # in lengths of the outermost segment


def compute_log_odds(probability: Array) -> Array:
    return np.asarray(logit(np.clip(probability, MIN_PROBABILITY, 1 - MIN_PROBABILITY)))


def compute_features(forecasts: Table, axes: Mapping[int, Axis]) -> Table:
    """Return each forecast's `location`, `confidence` and `skew`, and the `scale` of its location.

    | kind | location | confidence | skew |
    | binary | log-odds | absolute log-odds | log-odds |
    | categorical | log-odds of the alphabetically first option | of the favourite | of the first listed |
    | quantile, CDF | median | minus the log of the interquartile range | quartile skewness |

    An option's log-odds are relative to those of a uniform forecast.
    """
    log_odds = compute_log_odds(forecasts.value)
    location, confidence, skew, scale = log_odds, np.abs(log_odds), log_odds.copy(), np.ones(len(forecasts))
    for rows, vectors, axis in _iter_vectors(forecasts, axes):
        if axis["kind"] == "categorical":
            options = axis["options"]
            relative = compute_log_odds(vectors) - compute_log_odds(np.array(1 / len(options)))
            location[rows], skew[rows] = relative[:, options.index(min(options))], relative[:, 0]
            confidence[rows] = relative.max(axis=1)
        else:
            low, median, high = (
                _compute_quantile(vectors, axis, np.full(len(rows), level)) for level in (0.25, 0.5, 0.75)
            )
            width = np.maximum(high - low, _MIN_WIDTH)
            location[rows], confidence[rows], scale[rows] = median, -np.log(width), width
            skew[rows] = (high + low - 2 * median) / width
    return Table(location=location, confidence=confidence, skew=skew, scale=scale)


def track_events(
    forecasts: Table, runs: Runs, series: Table, axes: Mapping[int, Axis]
) -> tuple[Array, Array]:
    """Return each forecast's probability of its series' event, and each event's outcome or NaN.

    A series is a run of `forecasts` on one axis, with a `seed`, an `outcome` and a `label` in `series`. Its
    first forecast fixes the event: that the favourite option wins, or that a quantile is not exceeded.
    """
    probability, outcome = forecasts.value.copy(), series.outcome.copy()
    first = forecasts.select_columns("axis", "vector")[runs.starts]
    if not first.axis.any():
        return probability, outcome
    event = np.zeros(len(series))  # an option's index, or a threshold
    for rows, vectors, axis in _iter_vectors(first, axes):
        if axis["kind"] == "categorical":
            event[rows] = favourites = vectors.argmax(axis=1)
            outcome[rows] = [
                _compute_option_share(label, index, axis)
                for label, index in zip(series.label[rows], favourites.tolist(), strict=True)
            ]
        elif axis["kind"] in ("mean", "median"):  # a point forecast gives no event a probability
            outcome[rows] = np.nan
        else:
            event[rows] = _compute_quantile(vectors, axis, EVENT_LEVELS[series.seed[rows] & 1])
            observed, threshold = outcome[rows], event[rows]
            is_unknown, is_below = np.isnan(observed), observed <= threshold
            outcome[rows] = np.where(is_unknown, np.nan, is_below)
    event = runs.repeat_per_row(event)
    for rows, vectors, axis in _iter_vectors(forecasts, axes):
        if axis["kind"] == "categorical":
            probability[rows] = vectors[np.arange(len(rows)), event[rows].astype(int)]
        else:
            probability[rows] = ndtr(_interpolate_rows(event[rows], *_get_knots(vectors, axis)))
    return probability, outcome


def _iter_vectors(forecasts: Table, axes: Mapping[int, Axis]) -> Iterator[tuple[Array, Array, Axis]]:
    """Yield (row indices, vectors, axis) for blocks of the vector forecasts that share an axis."""
    rows = np.flatnonzero(forecasts.axis)
    selected = forecasts.select_columns("axis", "vector")[rows]
    scale = np.array([axes[axis_id] for axis_id in selected.axis.tolist()], dtype=object)
    for indices, block, axis in iter_axis_blocks(selected.assign(scale=scale)):
        yield rows[indices], unpack_vectors(block.vector), axis


def _compute_option_share(label: str, index: int, axis: Axis) -> float:
    """Return the share of the option at `index` among the winners in `label`, or NaN if there is none."""
    options = axis["options"]
    winners = {winner if winner in options else axis["other"] for winner in json.loads(label or "[]")} - {
        None
    }
    return (options[index] in winners) / len(winners) if winners else np.nan


def _get_knots(vectors: Array, axis: Axis) -> tuple[Array, Array]:
    """Return values and the probits of the CDF at them. A normal distribution is linear in these."""
    if axis["kind"] == "quantile":
        return vectors, np.broadcast_to(ndtri(axis["levels"]), vectors.shape)
    if axis["kind"] != "cdf":  # sorted draws, or a single mean or median
        levels = np.arange(1, vectors.shape[1] + 1) / (vectors.shape[1] + 1)
        return vectors, np.broadcast_to(ndtri(levels), vectors.shape)
    grid = denormalize_position(np.linspace(0, 1, vectors.shape[1]), axis)
    return np.broadcast_to(grid, vectors.shape), ndtri(np.clip(vectors, 1e-6, 1 - 1e-6))


def _compute_quantile(vectors: Array, axis: Axis, levels: Array) -> Array:
    values, probits = _get_knots(vectors, axis)
    quantile = _interpolate_rows(ndtri(levels), probits, values)
    return np.clip(quantile, axis["low"], axis["high"]) if axis["kind"] == "cdf" else quantile


def _interpolate_rows(x: Array, knots_x: Array, knots_y: Array) -> Array:
    """Interpolate or extrapolate each row's knots linearly at that row's `x`."""
    rows = np.arange(len(x))
    right = np.clip(np.count_nonzero(knots_x <= x[:, None], axis=1), 1, knots_x.shape[1] - 1)
    offset, length = x - knots_x[rows, right - 1], knots_x[rows, right] - knots_x[rows, right - 1]
    fraction = np.divide(offset, length, out=(offset >= 0).astype(float), where=length > 0)
    fraction = np.clip(fraction, -_MAX_EXTRAPOLATION, 1 + _MAX_EXTRAPOLATION)
    low, high = knots_y[rows, right - 1], knots_y[rows, right]
    return np.asarray(low + fraction * (high - low))
