"""Convert the points of distributions to a forecast's `axis` and `vector`, without a loop over rows.

Dates are numbers of seconds since 1970, and their question has the spec `DATE_SPEC`. The store validates the
values: that quantiles do not cross, that a CDF does not decrease, and that options sum to 1.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from calibd.store.records import Kind, build_options_axis, build_quantile_axis, to_json

DATE_SPEC = to_json({"unit": "date"})
MAX_POINTS = 10_000  # samples, thresholds, levels or options in one forecast

_POINT_NAMES = frozendict(quantile="quantile level", cdf="threshold", categorical="option")

type FloatArray = NDArray[np.float64]
type IntArray = NDArray[np.intp]


class Distributions(NamedTuple):
    """One element per forecast: its `axis` and `vector`, or else the `error` for which it is rejected."""

    axis: NDArray[np.object_]
    vector: NDArray[np.object_]
    error: NDArray[np.object_]


def build_distributions(
    kind: Kind,
    forecast_indices: ArrayLike,
    values: ArrayLike,
    points: ArrayLike | None = None,
    *,
    is_date: bool = False,
) -> Distributions:
    """Convert a long table. Row i, in any order, belongs to the forecast `forecast_indices[i]`, from 0 up.

    | kind | `points` | `values` |
    | categorical | option | its probability |
    | quantile | level | the quantile |
    | cdf | threshold | P(outcome ≤ threshold) |
    | sample | None | one draw |
    | mean, median | None | the estimate |
    """
    indices, numbers = np.asarray(forecast_indices, dtype=np.intp), np.asarray(values, dtype=np.float64)
    widths = np.bincount(indices)
    result = Distributions(*np.full((3, len(widths)), None, dtype=object))
    result.error[widths == 0] = "a forecast has no values"
    labels: Any = np.zeros(len(indices)) if points is None else np.asarray(points)
    codes, unique_points = pd.factorize(labels, sort=True, use_na_sentinel=False)
    order = np.lexsort((codes, indices))
    starts = np.cumsum(widths) - widths
    for width in np.unique(widths[widths > 0]):
        forecasts = np.flatnonzero(widths == width)
        rows = order[starts[forecasts, None] + np.arange(width)]
        for group in _group_equal_rows(codes[rows]):
            group_points = unique_points[codes[rows[group[0]]]]
            try:
                axis, vectors = build_vectors(kind, group_points, numbers[rows[group]], is_date=is_date)
            except ValueError as error:
                result.error[forecasts[group]] = str(error)
            else:
                result.axis[forecasts[group]], result.vector[forecasts[group]] = axis, pack_rows(vectors)
    return result


def build_vectors(
    kind: Kind, points: ArrayLike, values: FloatArray, *, is_date: bool = False
) -> tuple[str, FloatArray]:
    """Return the axis and vectors of forecasts that share `points`, or raise `ValueError`.

    `values` has a row for each forecast and a column for each point. Only the kinds in `_POINT_NAMES` read
    `points`.
    """
    width = values.shape[1]
    if width > MAX_POINTS:
        raise ValueError(f"a forecast has more than {MAX_POINTS:,} values")
    if kind not in _POINT_NAMES:
        if kind != "sample" and width > 1:
            raise ValueError(f"a forecast has more than one {kind}")
        return _add_unit({"kind": kind, "points": width}, is_date), np.sort(values, axis=1)
    labels = _parse_points(kind, points)
    order = np.argsort(labels)
    labels, values = labels[order], values[:, order]
    if (labels[1:] == labels[:-1]).any():
        raise ValueError(f"the same {_POINT_NAMES[kind]} has two values")
    if kind == "categorical":
        return build_options_axis(labels.tolist()), values
    if kind == "quantile":
        return build_quantile_axis(labels.tolist()), values
    if width < 2:
        raise ValueError("a CDF needs at least 2 thresholds")
    thresholds = labels.tolist()
    bounds = {"low": thresholds[0], "high": thresholds[-1], "open_low": True, "open_high": True}
    axis = {"kind": "cdf", "points": width, "zero_point": None, "thresholds": thresholds, **bounds}
    return _add_unit(axis, is_date), values


def pack_rows(matrix: NDArray[Any]) -> NDArray[np.object_]:
    """Return each row of `matrix` as the bytes of `pack_vector`."""
    rows = np.ascontiguousarray(matrix, dtype="<f8")
    return rows.view(f"V{8 * matrix.shape[1]}")[:, 0].astype(object)


def _parse_points(kind: Kind, points: ArrayLike) -> NDArray[Any]:
    if kind == "categorical":
        if np.any(pd.isna(np.asarray(points))):
            raise ValueError("an option has no name")
        return np.asarray(points, dtype=str)
    try:
        numbers = np.asarray(points, dtype=np.float64)
    except ValueError:
        numbers = np.array([np.nan])
    if not np.isfinite(numbers).all():
        raise ValueError(f"a {_POINT_NAMES[kind]} is not a number")
    return numbers


def _add_unit(axis: dict[str, Any], is_date: bool) -> str:
    return to_json(axis | {"unit": "date"} if is_date else axis)


def _group_equal_rows(matrix: IntArray) -> Iterator[IntArray]:
    """Yield the indices of each set of equal rows."""
    codes = pd.factorize(pack_rows(matrix))[0]
    yield from np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
