"""The losses of paired forecasts, and bounds on their difference that hold for every outcome."""

import numpy as np

from calibd.calibration.arrays.table import Array, Table, unpack_vectors
from calibd.calibration.model.monitor import Scale
from calibd.calibration.scoring.cdf import LEVELS, denormalize_position
from calibd.calibration.scoring.forecast_kind import Axis

# Logarithmic scores are not used: one confident miss would outweigh any number of questions.
COMPARED_SCORES = frozendict(
    binary="brier",
    categorical="brier",
    quantile="wis",
    cdf="crps_scaled",
    sample="crps",
    mean="ae_mean",  # nothing bounds a difference in squared error, so no test of it is valid
    median="ae_median",
)
UNBOUNDED_SCORES = frozenset({"wis", "crps", "ae_mean", "ae_median"})


def compute_binary_losses(first: Array, second: Array, outcome: Array) -> Table:
    """Return both Brier scores, the `bound` on their difference, and the `normalizer` 4m(1 − m)."""
    mean = (first + second) / 2
    return Table(
        first_loss=(first - outcome) ** 2,
        second_loss=(second - outcome) ** 2,
        bound=2 * np.abs(first - second) * np.maximum(mean, 1 - mean),
        normalizer=4 * mean * (1 - mean),
    )


def find_common_kind(first: Axis | None, second: Axis | None) -> str | None:
    """Return the kind as which forecasts on two axes are compared, or None if they cannot be."""
    if first is None or second is None:
        return "binary" if first is second else None
    kinds = {first["kind"], second["kind"]}
    if kinds == {"quantile"}:
        return "quantile" if set(first["levels"]) & set(second["levels"]) else None
    if kinds == {"cdf"}:
        if "thresholds" in first or "thresholds" in second:  # these have no crps_scaled
            return "quantile"
        return "cdf" if all(first[name] == second[name] for name in ("low", "high", "zero_point")) else None
    if len(kinds) == 1:
        return str(first["kind"])
    return "quantile" if kinds <= {"quantile", "cdf", "sample"} else None


def compute_vector_losses(first: Table, second: Table, kind: str, scale: Scale) -> Table:
    """Return the columns of `compute_binary_losses` for scored vectors. Each side has a single axis."""
    if kind == "quantile":
        first_loss, second_loss, bound = _compare_quantiles(first, second, scale)
    elif kind in ("sample", "mean", "median"):
        first_loss, second_loss = (side.columns[COMPARED_SCORES[kind]] for side in (first, second))
        bound = _compute_sample_bounds(first, second, scale)
    else:
        first_loss, second_loss = (side.columns[COMPARED_SCORES[kind]] for side in (first, second))
        compute_bounds = _compute_cdf_bounds if kind == "cdf" else _compute_option_bounds
        bound = compute_bounds(first, second)
    return Table(first_loss=first_loss, second_loss=second_loss, bound=bound, normalizer=bound)


def _compute_option_bounds(first: Table, second: Table) -> Array:
    if first.scale[0] != second.scale[0]:
        return np.full(len(first), 2.0)
    a, b = unpack_vectors(first.vector), unpack_vectors(second.vector)
    differences = (a**2 - b**2).sum(axis=1, keepdims=True) - 2 * (a - b)  # if each option wins
    return np.asarray(np.abs(differences).max(axis=1))


def _compute_cdf_bounds(first: Table, second: Table) -> Array:
    """Return upper bounds on 2 ∫ |F − G|, which bounds the difference in scaled CRPS."""
    if first.scale[0]["points"] != second.scale[0]["points"]:
        return np.ones(len(first))
    gaps = np.abs(unpack_vectors(first.vector) - unpack_vectors(second.vector))
    bounds: Array = np.minimum((gaps[:, 1:] + gaps[:, :-1]).mean(axis=1), 1)
    return bounds


def _compute_sample_bounds(first: Table, second: Table, scale: Scale) -> Array:
    """Return the largest difference in CRPS that any outcome could give. A point is a sample of one draw."""
    a, b = unpack_vectors(first.vector), unpack_vectors(second.vector)
    knots = np.hstack([a, b]) / first.unit[:, None]
    knots = np.log1p(np.maximum(knots, 0)) if scale == "log" else knots
    is_first = np.argsort(knots, axis=1) < a.shape[1]
    first_cdf = is_first.cumsum(axis=1)[:, :-1] / a.shape[1]
    second_cdf = (~is_first).cumsum(axis=1)[:, :-1] / b.shape[1]
    areas = (first_cdf - second_cdf) * np.diff(np.sort(knots, axis=1), axis=1)
    below_all = (areas * (first_cdf + second_cdf - 2)).sum(axis=1, keepdims=True)
    at_knots = np.hstack([below_all, below_all + 2 * areas.cumsum(axis=1)])
    return np.asarray(np.abs(at_knots).max(axis=1))


def _compare_quantiles(first: Table, second: Table, scale: Scale) -> tuple[Array, Array, Array]:
    """Return both WIS on the common levels, and the largest difference that any outcome could give."""
    axes = (first.scale[0], second.scale[0])
    level_sets = [set(axis["levels"]) for axis in axes if axis["kind"] == "quantile"]
    levels = np.array(sorted(set.intersection(*level_sets))) if level_sets else LEVELS
    arrays = [_get_quantiles(first, levels), _get_quantiles(second, levels), first.observed[:, None]]
    for axis in axes:
        # A CDF says nothing beyond the question's range. A range that the forecaster chose excuses nothing.
        if axis["kind"] == "cdf" and "thresholds" not in axis:
            arrays = [values.clip(axis["low"], axis["high"]) for values in arrays]
    a, b, outcome = (np.log1p(np.maximum(values, 0)) if scale == "log" else values for values in arrays)
    first_loss, second_loss = (2 * (((q >= outcome) - levels) * (q - outcome)).mean(axis=1) for q in (a, b))
    # The difference is linear in the outcome between quantiles, and constant beyond them.
    knots = np.hstack([a, b])
    order = np.argsort(-knots, axis=1)
    slopes = np.where(order < len(levels), 1, -1).cumsum(axis=1)[:, :-1]
    gaps = -np.diff(np.take_along_axis(knots, order, axis=1), axis=1)
    changes = np.pad((slopes * gaps).cumsum(axis=1), ((0, 0), (1, 0)))
    at_knots = changes - ((a - b) @ levels)[:, None]
    return first_loss, second_loss, 2 * np.abs(at_knots).max(axis=1) / len(levels)


def _get_quantiles(forecasts: Table, levels: Array) -> Array:
    axis, vectors = forecasts.scale[0], unpack_vectors(forecasts.vector)
    if axis["kind"] == "quantile":
        return vectors[:, np.searchsorted(axis["levels"], levels)]
    if axis["kind"] == "sample":
        return np.asarray(np.quantile(vectors, levels, axis=1).T)
    grid = np.linspace(0, 1, vectors.shape[1])
    return denormalize_position(np.array([np.interp(levels, cdf, grid) for cdf in vectors]), axis)
