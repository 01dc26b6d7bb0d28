"""Split a page into valid records and rejects."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from calibd.store.records import (
    MAX_KEY_LENGTH,
    MAX_METADATA_LENGTH,
    MAX_TEXT_LENGTH,
    Kind,
    Page,
    Reject,
    Schedule,
    Status,
    Style,
    clean_text,
    pack_vector,
)
from calibd.store.segments import find_segments_error
from calibd.store.times import EARLIEST, LATEST

ROUNDING_TOLERANCE = 1e-6  # covers a few operations in single precision
SUM_TOLERANCE = 1e-4  # a sum this close to 1 is stored as given
MAX_SUM_ERROR = 0.05
_MONOTONIC_TOLERANCE = 1e-12  # relative
QUESTION_COLUMNS = {
    **dict.fromkeys(
        ["question", "kind", "title", "link", "group", "tags", "target", "spec", "schedule"], "str"
    ),
    **dict.fromkeys(["opened_at", "due_at", "closes_at", "published_at"], "Int64"),
    "segments": "str",
    "by_date": "boolean",
}
FORECAST_COLUMNS = {
    **dict.fromkeys(["question", "question_source", "forecaster", "style", "axis"], "str"),
    **dict.fromkeys(["made_at", "published_at", "due_at", "step", "traders"], "Int64"),
    **dict.fromkeys(["value", "bid", "ask", "volume"], "float64"),
    "vector": "object",
    "forecaster_version": "str",
    "metadata": "str",
}
RESOLUTION_COLUMNS = {
    **dict.fromkeys(["question", "status", "label", "detail"], "str"),
    **dict.fromkeys(["happened_at", "published_at"], "Int64"),
    "outcome": "float64",
}
_AXIS_TYPES: dict[str, dict[str, Any]] = {
    "categorical": {"options": list, "ordered": bool, "other": str | None},
    "quantile": {"levels": list},
    "cdf": {
        "points": int,
        "low": int | float,
        "high": int | float,
        "zero_point": int | float | None,
        "open_low": bool,
        "open_high": bool,
    },
}
_DEFAULTS: dict[str, Any] = {"kind": "binary", "schedule": "declared", "style": "stated"}
_CHOICES = {"kind": Kind, "schedule": Schedule, "status": Status, "style": Style}

type _Violations = Iterator[tuple[str, ArrayLike]]  # (reason, mask of the invalid rows)


@dataclass(frozen=True)
class ValidatedPage:
    """A page's rejects, and its valid records as frames.

    A frame has all columns unless its input was empty.
    """

    questions: pd.DataFrame
    forecasts: pd.DataFrame
    resolutions: pd.DataFrame
    rejects: list[Reject]


def validate_page(page: Page) -> ValidatedPage:
    rejects = list(page.rejects)
    questions = _filter_valid(page.questions, QUESTION_COLUMNS, _check_questions, rejects)
    for column in ("title", "link") if len(questions) else ():
        questions[column] = questions[column].str.slice(stop=MAX_TEXT_LENGTH)
    forecasts = _filter_valid(page.forecasts, FORECAST_COLUMNS, _check_forecasts, rejects)
    resolutions = _filter_valid(page.resolutions, RESOLUTION_COLUMNS, _check_resolutions, rejects)
    return ValidatedPage(questions, forecasts, resolutions, rejects)


def _filter_valid(
    records: Sequence[Mapping[str, object]] | pd.DataFrame,
    columns: dict[str, str],
    check_records: Callable[[pd.DataFrame], _Violations],
    rejects: list[Reject],
) -> pd.DataFrame:
    """Return the valid `records` as a frame, and append the others to `rejects`."""
    if not len(records):
        return pd.DataFrame()
    frame = _normalize_columns(
        records if isinstance(records, pd.DataFrame) else _build_frame(records, columns), columns
    )
    if columns is FORECAST_COLUMNS:
        frame = _correct_rounding(frame)
    valid = np.ones(len(frame), dtype=bool)
    for reason, invalid in (*_check_common_fields(frame), *check_records(frame)):
        newly_invalid = valid & np.asarray(invalid, dtype=bool)
        if newly_invalid.any():
            rejects += build_rejects(reason, frame[newly_invalid])
            valid &= ~newly_invalid
    return frame if valid.all() else frame[valid].reset_index(drop=True)


def _build_frame(records: Sequence[Mapping[str, Any]], columns: dict[str, str]) -> pd.DataFrame:
    table = {}
    for name in set().union(*records):
        values: list[Any] = [record.get(name) for record in records]
        if columns[name] == "str":
            values = [item and clean_text(item) for item in values]
        elif columns[name] == "Int64":  # clamp to 64 bits, but keep invalid times out of range
            values = [item and max(EARLIEST - 1, min(item, LATEST + 1)) for item in values]
        elif columns[name] == "float64":  # a NaN must be rejected, not mistaken for a withdrawal
            values = [item if item == item or name == "outcome" else np.inf for item in values]
        table[name] = pd.Series(values, dtype=columns[name])
    return pd.DataFrame(table)


def _normalize_columns(frame: pd.DataFrame, columns: dict[str, str]) -> pd.DataFrame:
    """Return `frame` with all `columns`, cast to their dtypes and with defaults applied."""
    frame = frame.reset_index(drop=True)
    table = {}
    for name, dtype in columns.items():
        if name not in frame:
            table[name] = repeat_value(_DEFAULTS.get(name), dtype, len(frame))
            continue
        column = frame[name].astype(pd.api.types.pandas_dtype(dtype))
        if dtype == "str" and _may_contain_nul(column):
            column = column.str.replace("\x00", "\ufffd", regex=False)
        table[name] = column.fillna(_DEFAULTS[name]) if name in _DEFAULTS and column.hasnans else column
    return pd.DataFrame(table, copy=False)


def repeat_value(value: str | None, dtype: str, length: int) -> pd.Series[Any]:
    """Return a series of `length` copies of `value`, without converting each copy."""
    if dtype == "str":
        return pd.Series(pa.repeat(pa.scalar(value, pa.large_string()), length), dtype=dtype)
    if dtype == "Int64":
        nulls = pd.arrays.IntegerArray(np.zeros(length, dtype=np.int64), np.ones(length, dtype=bool))
        return pd.Series(nulls, copy=False)
    return pd.Series(pd.Series([value], dtype=dtype).array.repeat(length), dtype=dtype, copy=False)


def _may_contain_nul(column: pd.Series[str]) -> bool:
    """Scan the text buffers, which is much faster than searching each value."""
    buffers = [chunk.buffers()[2] for chunk in pa.chunked_array(pa.array(column)).chunks]
    return not all(np.frombuffer(buffer, dtype=np.uint8).all() for buffer in buffers if buffer)


def clip_rounding_errors(probabilities: NDArray[np.float64]) -> NDArray[np.float64]:
    """Clip the values that are outside 0 to 1 by at most `ROUNDING_TOLERANCE`, and no others."""
    outside = (probabilities < 0) | (probabilities > 1)
    if not outside.any():
        return probabilities
    clipped = probabilities.clip(0, 1)
    return np.where(np.abs(probabilities - clipped) <= ROUNDING_TOLERANCE, clipped, probabilities)


def _correct_rounding(frame: pd.DataFrame) -> pd.DataFrame:
    frame = frame.assign(
        **{name: clip_rounding_errors(frame[name].to_numpy()) for name in ("value", "bid", "ask")}
    )
    has_vector = frame["vector"].notna()
    if not has_vector.any():
        return frame
    vectors = frame["vector"].to_numpy(copy=True)
    for axis, indices in _group_by_shape(frame["axis"].where(has_vector)):
        values, _ = _unpack_vectors(axis, vectors[indices])
        with np.errstate(invalid="ignore", over="ignore"):
            corrected = _correct_vector_rounding(axis["kind"], values)
        changed = (corrected != values).any(axis=1) & np.isfinite(values).all(axis=1)
        for index, vector in zip(indices[changed], corrected[changed], strict=True):
            vectors[index] = pack_vector(vector)
    return frame.assign(vector=pd.Series(vectors, dtype=object))


def _correct_vector_rounding(kind: str, values: NDArray[np.float64]) -> NDArray[np.float64]:
    if kind in ("categorical", "cdf"):
        values = clip_rounding_errors(values)
    if kind == "categorical":
        return _normalize_rounded_options(values)
    if (values[:, 1:] >= values[:, :-1]).all():
        return values
    monotonic = np.maximum.accumulate(values, axis=1)
    return np.where(monotonic - values <= _MONOTONIC_TOLERANCE * np.abs(monotonic), monotonic, values)


def _normalize_rounded_options(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Rescale the rows whose sum differs from 1 by no more than rounding to 2 or more decimals explains."""
    sums = values.sum(axis=1)
    errors = np.abs(sums - 1) - ROUNDING_TOLERANCE
    candidates = np.flatnonzero((np.abs(sums - 1) > SUM_TOLERANCE) & (errors <= MAX_SUM_ERROR))
    if not len(candidates):
        return values
    rows, normalized = values[candidates], values.copy()
    for decimals in range(2, 7):
        is_rounded = (np.abs(rows - rows.round(decimals)) < ROUNDING_TOLERANCE / 10).all(axis=1)
        is_explained = errors[candidates] <= values.shape[1] * 0.5 * 10.0**-decimals
        indices = candidates[is_rounded & is_explained & (rows <= 1).all(axis=1)]
        normalized[indices] = values[indices] / sums[indices, None]
    return normalized


def build_rejects(reason: str, records: pd.DataFrame) -> list[Reject]:
    return [Reject(reason, _format_payload(row)) for row in records.to_dict("records")]


def _format_payload(row: Mapping[Any, Any]) -> str:
    values = {name: item for name, item in row.items() if not pd.isna(item)}
    return json.dumps(values, default=lambda vector: np.frombuffer(vector).tolist())


def _check_key(frame: pd.DataFrame, column: str) -> _Violations:
    length = frame[column].str.len().to_numpy()
    yield f"no {column}", ~(length > 0)
    yield f"{column} longer than {MAX_KEY_LENGTH} characters", length > MAX_KEY_LENGTH


def _check_common_fields(frame: pd.DataFrame) -> _Violations:
    yield from _check_key(frame, "question")
    for column in frame.columns:
        if column.endswith("_at"):
            times = frame[column].to_numpy(dtype=np.int64, na_value=0)
            yield f"{column} outside the years 1 to 9999", (times < EARLIEST) | (times > LATEST)
        elif column in _CHOICES:
            yield f"unknown {column}", ~frame[column].isin(get_args(_CHOICES[column]))


def _check_questions(frame: pd.DataFrame) -> _Violations:
    yield f"group longer than {MAX_KEY_LENGTH} characters", frame["group"].str.len() > MAX_KEY_LENGTH
    codes, texts = pd.factorize(frame["segments"])
    errors = np.array([*map(find_segments_error, texts), None], dtype=object)
    for reason in sorted(set(errors) - {None}):
        yield reason, (errors == reason)[codes]


def _check_resolutions(frame: pd.DataFrame) -> _Violations:
    missing = frame["outcome"].isna() & frame["label"].isna()
    yield "resolved without an outcome", missing & (frame["status"] == "resolved")


def _check_forecasts(frame: pd.DataFrame) -> _Violations:
    yield from _check_key(frame, "forecaster")
    if frame["forecaster_version"].notna().any():
        length = frame["forecaster_version"].str.len()
        yield "empty version", length == 0
        key_length = frame["forecaster"].str.len() + 1 + length
        yield f"forecaster@version longer than {MAX_KEY_LENGTH} characters", key_length > MAX_KEY_LENGTH
    for column, name in (("value", "probability"), ("bid", "bid"), ("ask", "ask")):
        yield f"{name} outside 0 to 1", (frame[column] < 0) | (frame[column] > 1)
    yield "step not positive", frame["step"].fillna(1) <= 0
    if (metadata := frame["metadata"]).notna().any():
        is_too_long = metadata.str.len() > MAX_METADATA_LENGTH
        yield f"metadata longer than {MAX_METADATA_LENGTH} characters", is_too_long
        yield "metadata is not a JSON object", metadata.notna() & ~metadata.str.startswith("{")
    has_vector = frame["vector"].notna()
    yield "vector without an axis", has_vector & frame["axis"].isna()
    yield "both a probability and a vector", frame["axis"].notna() & frame["value"].notna()
    if has_vector.any():
        codes, reasons = pd.factorize(
            find_vector_errors(frame["axis"].where(has_vector), frame["vector"].to_numpy())
        )
        yield from ((reason, codes == code) for code, reason in enumerate(reasons))


def find_vector_errors(axes: pd.Series[Any], vectors: NDArray[np.object_]) -> NDArray[np.object_]:
    """Return why each of `vectors` that has an axis is invalid once its rounding is corrected, or None."""
    errors = np.full(len(vectors), None, dtype=object)
    for axis, indices in _group_by_shape(axes):
        values, fits = _unpack_vectors(axis, vectors[indices])
        with np.errstate(invalid="ignore", over="ignore"):
            corrected = _correct_vector_rounding(axis["kind"], values)
        values = np.where(np.isfinite(values).all(axis=1, keepdims=True), corrected, values)
        for reason, invalid in reversed([*_check_vectors(axis, values, fits)]):
            errors[indices[np.asarray(invalid)]] = reason
    return errors


def is_valid_axis(axis: object) -> bool:
    """Return whether the decoded JSON `axis` has a known kind and the keys of that kind."""
    if not isinstance(axis, dict) or axis.get("kind") not in get_args(Kind)[1:]:
        return False
    types = _AXIS_TYPES.get(axis["kind"], {"points": int})
    return all(isinstance(axis.get(name, ...), expected) for name, expected in types.items())


def _group_by_shape(axes: pd.Series[Any]) -> Iterator[tuple[dict[str, Any], NDArray[np.intp]]]:
    """Yield each set of rows that the same checks apply to, with one of their axes."""
    codes, texts = pd.factorize(axes)
    decoded = [json.loads(text) for text in texts]
    shapes = pd.Series(
        [(axis["kind"], _get_width(axis), *axis.get("levels", ())) for axis in decoded], dtype=object
    )
    shape_codes = np.append(pd.factorize(shapes)[0], -1)[codes]
    order = np.argsort(shape_codes, kind="stable")
    for indices in np.split(order, np.flatnonzero(np.diff(shape_codes[order])) + 1):
        if len(indices) and codes[indices[0]] >= 0:
            yield decoded[codes[indices[0]]], indices


def _get_width(axis: dict[str, Any]) -> int:
    return int(axis.get("points") or len(axis.get("levels") or axis.get("options") or ()))


def _unpack_vectors(
    axis: dict[str, Any], vectors: NDArray[np.object_]
) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """Return the vectors as a matrix, and a mask of those whose length fits `axis`. Other rows are zero."""
    width = _get_width(axis)
    fits = np.array([width > 0 and len(vector) == 8 * width for vector in vectors])
    values = np.zeros((len(vectors), width))
    values[fits] = np.frombuffer(b"".join(vectors[fits]), dtype="<f8").reshape(fits.sum(), width)
    return values, fits


def _check_vectors(axis: dict[str, Any], values: NDArray[np.float64], fits: NDArray[np.bool_]) -> _Violations:
    yield "vector does not fit its axis", ~fits
    yield "value missing or infinite", ~np.isfinite(values).all(axis=1)
    values = np.nan_to_num(values, posinf=0, neginf=0)
    decreasing = (np.diff(values, axis=1) < 0).any(axis=1)
    if axis["kind"] == "quantile":
        levels = np.array(axis["levels"])
        are_levels_valid = (np.diff(levels) > 0).all() and ((levels >= 0) & (levels <= 1)).all()
        yield "quantile levels repeated or outside 0 to 1", np.full(len(values), not are_levels_valid)
        yield "crossing quantiles", decreasing
        return
    if axis["kind"] in ("sample", "mean", "median"):
        yield "samples not sorted", decreasing
        return
    yield "probability outside 0 to 1", ((values < 0) | (values > 1)).any(axis=1)
    if axis["kind"] == "cdf":
        yield "CDF decreases", decreasing
    else:
        yield "probabilities do not sum to 1", np.abs(values.sum(axis=1) - 1) > SUM_TOLERANCE
