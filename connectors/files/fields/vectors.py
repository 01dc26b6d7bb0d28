"""Read the forecasts that are not one probability: from long tables, wide columns or JSON cells."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from calibd.connectors.base import SourceError
from calibd.connectors.distributions import Distributions, build_distributions
from calibd.connectors.files import numbers
from calibd.connectors.files.fields.json_cells import mark_json_forecasts, read_json_forecasts
from calibd.connectors.files.formats.table import IntArray, Mask, TextArray, factorize, match_pattern
from calibd.connectors.files.numbers import BLANK, FloatArray, Probabilities
from calibd.connectors.files.options import quote_value
from calibd.connectors.files.rows import NO_TEXT, ParsedRows
from calibd.connectors.files.times import parse_times
from calibd.store.records import Kind
from calibd.store.times import SECOND
from calibd.store.validation import find_vector_errors

_KINDS: frozendict[str, Kind] = frozendict(
    option="categorical", quantile="quantile", sample="sample", cdf="cdf"
)
_DATE = r"(?i).*(?:\d[-/.]\d\d?[-/.]\d|\d[- ][a-z]{3}|[a-z]{3}\.? \d).*"


@dataclass
class Vectors:
    """One element per row. A forecast of several rows has its `axis` and `vector` on the first."""

    is_vector: Mask
    is_valid: Mask
    is_deferred: Mask  # more rows of its forecast may be appended
    is_date: Mask
    axis: NDArray[np.object_]
    vector: NDArray[np.object_]
    first_rows: IntArray | None = None  # in a long table: the first row of each row's forecast

    @property
    def is_long(self) -> bool:
        return self.first_rows is not None


def read_vectors(
    rows: ParsedRows, probabilities: Probabilities, violations: Sequence[tuple[str, Mask]], *, may_grow: bool
) -> Vectors:
    """Read and validate them. A row with one of `violations` is rejected, with its whole forecast."""
    masks = [rows.create_empty_mask() for _ in range(4)]
    is_json = mark_json_forecasts(rows) & rows.has_question & probabilities.blank
    field = _find_point_field(rows, may_grow=may_grow)
    if not (field or rows.wide_points or is_json.any()):
        nothing = np.broadcast_to(np.array(None), len(rows))
        return Vectors(masks[0], masks[1], masks[2], masks[3], nothing, nothing)
    axis, vector, errors = np.full((3, len(rows)), None, dtype=object)
    vectors = Vectors(is_json, masks[1], masks[2], masks[3], axis, vector)
    if is_json.any():
        indices = np.flatnonzero(is_json)
        (axis[indices], vector[indices], errors[indices]), vectors.is_date[indices] = read_json_forecasts(
            rows, indices
        )
    if rows.wide_points:
        _read_wide(rows, vectors, errors)
    elif field:
        _read_long(rows, field, probabilities, vectors, errors, may_grow=may_grow)
    indices = np.flatnonzero(pd.notna(axis) & pd.isna(errors))
    errors[indices] = find_vector_errors(pd.Series(axis[indices], dtype="str"), vector[indices])
    valid = rows.filter_valid(vectors.is_vector & ~vectors.is_deferred, *violations)
    if vectors.first_rows is not None:
        errors[vectors.first_rows[vectors.is_vector & ~valid]] = "another row of its forecast is unusable"
        errors = errors[vectors.first_rows]
    vectors.is_valid = rows.reject_errors(valid, errors)
    return vectors


def _find_point_field(rows: ParsedRows, *, may_grow: bool) -> str | None:
    fields = [
        field for field in ("quantile", "sample", "cdf") if field in rows.cells and "value" in rows.cells
    ]
    if len(fields) > 1:
        raise SourceError(
            f"value may belong to {' or to '.join(fields)}. Leave one unread with --column {fields[-1]}=."
        )
    if fields or not {"option", "probability"} <= rows.cells.keys():
        return next(iter(fields), None)
    options = rows.texts["option"].codes
    has_option = options != NO_TEXT
    forecasts = _number_forecasts(rows, np.flatnonzero(has_option))
    has_several = (np.bincount(forecasts) > 1).any() and len(rows.texts["option"].values) > 1
    if has_several or "option" in rows.options.columns or (may_grow and has_option.sum() == 1):
        return "option"
    if has_option.any():
        rows.notes.append(
            f"The column {quote_value(rows.headers['option'])} was not read, since no forecast has two "
            "options: each row is the probability of Yes. One forecast's rows need the same forecast_at."
        )
    rows.drop_field("option")
    return None


def _number_forecasts(rows: ParsedRows, indices: IntArray) -> IntArray:
    """Number the distinct combinations of question, forecaster and time, in order of first appearance."""
    texts = (rows.texts["question"], rows.texts["forecaster"], rows.texts["version"], rows.question_source)
    codes = pd.factorize(rows.times["forecast_at"].values[indices])[0]
    for text in texts:
        if len(text.values) > 1 or (text is not rows.texts["question"] and len(text.values)):
            codes = pd.factorize(codes * (len(text.values) + 1) + text.codes[indices] + 1)[0]
    return codes.astype(np.int64)


def _read_long(
    rows: ParsedRows,
    field: str,
    probabilities: Probabilities,
    vectors: Vectors,
    errors: NDArray[np.object_],
    *,
    may_grow: bool,
) -> None:
    points: NDArray[Any] | None = None
    if field == "option":
        options = rows.texts["option"]
        has_point, values = options.codes != NO_TEXT, probabilities.values
        points = np.array([*options.values.to_pylist(), None], dtype=object)[options.codes]
        is_unreadable, is_date = np.isnan(values), rows.create_empty_mask()
    else:
        # R writes NA as the level of a point estimate, which is no part of the distribution.
        has_point = ~match_pattern(rows.cells[field], BLANK)
        values, is_date = parse_quantities(rows, rows.cells["value"], rows.lines)
        is_unreadable = np.isnan(values)
        if field != "sample":
            points = numbers.parse_probabilities(
                rows.cells[field],
                rows.lines,
                rows.has_question,
                rows.options.probabilities if field == "cdf" else _infer_level_scale(rows.cells[field]),
                rows.headers[field],
            ).values
        if field == "cdf" and points is not None:
            points, values = values, points
    indices = np.flatnonzero(has_point & rows.has_question & ~vectors.is_vector)
    vectors.first_rows = np.arange(len(rows))
    if not len(indices):
        return
    forecasts = _number_forecasts(rows, indices)
    first_rows = indices[np.unique(forecasts, return_index=True)[1]]
    vectors.is_vector[indices], vectors.first_rows[indices] = True, first_rows[forecasts]
    # A forecast is read again whole if any of its rows is new.
    rows.is_new[indices] = np.bincount(forecasts, rows.is_new[indices])[forecasts] > 0
    if may_grow and rows.lines[indices[-1]] == rows.lines[-1]:
        lines, last_line = rows.lines[indices], int(rows.lines[-1])
        last_forecasts = forecasts[lines == last_line]
        is_unfinished = np.isin(forecasts, last_forecasts)
        vectors.is_deferred[indices] = is_unfinished
    is_kept = np.ones(len(indices), dtype=bool)
    if points is not None:  # a row that is repeated exactly counts once
        point_keys = rows.texts["option"].codes if field == "option" else points
        keys = {"forecast": forecasts, "point": point_keys[indices], "value": values[indices]}
        is_kept = ~pd.DataFrame(keys).duplicated().to_numpy()
    kept = indices[is_kept]
    _store(
        vectors,
        errors,
        first_rows,
        _KINDS[field],
        forecasts[is_kept],
        values[kept],
        None if points is None else points[kept],
        is_date[kept],
    )
    has_error = is_unreadable[indices]
    error_indices = indices[has_error]
    error_rows = vectors.first_rows[error_indices]
    errors[error_rows] = "unreadable probability" if field == "option" else "unreadable value"


def _read_wide(rows: ParsedRows, vectors: Vectors, errors: NDArray[np.object_]) -> None:
    assert rows.wide_points
    field, headers, names, columns = rows.wide_points
    cells = pa.chunked_array([*column.chunks for column in columns], pa.string())
    lines, is_date = np.tile(rows.lines, len(columns)), np.zeros(len(cells), dtype=bool)
    points: NDArray[Any] = np.array(names, dtype=object)
    if field == "option":
        is_dated = np.tile(rows.has_question & rows.times["forecast_at"].known, len(columns))
        parsed = numbers.parse_probabilities(cells, lines, is_dated, rows.options.probabilities, headers[0])
        values, is_blank = parsed.values, parsed.blank
        rows.notes += parsed.notes
    else:
        values, is_date = parse_quantities(rows, cells, lines)
        is_blank = np.isnan(values)
        is_blank[is_blank] = match_pattern(cells.filter(is_blank), BLANK)
    if field == "quantile":
        points = _parse_header_levels(headers, names)
    is_filled = ~is_blank.reshape(len(columns), -1) & rows.has_question
    column_indices, row_indices = np.nonzero(is_filled)
    vectors.is_vector |= (has_forecast := is_filled.any(axis=0))
    forecasts, kept = (np.cumsum(has_forecast) - 1)[row_indices], is_filled.ravel()
    _store(
        vectors,
        errors,
        np.flatnonzero(has_forecast),
        _KINDS[field],
        forecasts,
        values[kept],
        None if field == "sample" else points[column_indices],
        is_date[kept],
    )
    is_nan = np.isnan(values[kept])
    nan_rows = row_indices[is_nan]
    errors[nan_rows] = "unreadable probability" if field == "option" else "unreadable value"


def _store(
    vectors: Vectors,
    errors: NDArray[np.object_],
    first_rows: IntArray,
    kind: Kind,
    forecasts: IntArray,
    values: FloatArray,
    points: NDArray[Any] | None,
    is_date: Mask,
) -> None:
    """Convert points to the vectors of `first_rows`. `forecasts` has each point's index into `first_rows`."""
    date_counts = np.bincount(forecasts, is_date, minlength=len(first_rows))
    has_dates = date_counts > 0
    for are_dates in (False, True):
        if (is_selected := has_dates == are_dates).any():
            mask = is_selected[forecasts]
            numbered = (np.cumsum(is_selected) - 1)[forecasts[mask]]
            built: Distributions = build_distributions(
                kind, numbered, values[mask], None if points is None else points[mask], is_date=are_dates
            )
            targets = first_rows[is_selected]
            vectors.axis[targets], vectors.vector[targets], errors[targets] = built
    vectors.is_date[first_rows] = has_dates
    errors[first_rows[has_dates & (date_counts < np.bincount(forecasts))]] = (
        "a forecast has both dates and numbers"
    )


def parse_quantities(rows: ParsedRows, cells: TextArray, lines: IntArray) -> tuple[FloatArray, Mask]:
    """Return numbers or dates (seconds since 1970, at a day's end by default), and a mask of the dates."""
    other_columns = [rows.cells[field] for field in ("quantile", "cdf", "value") if field in rows.cells]
    values = numbers.parse_values(cells, rows.wide_points.columns if rows.wide_points else other_columns)
    is_date = np.isnan(values)
    is_date[is_date] = match_pattern(cells.filter(is_date), _DATE)
    if is_date.any():
        options = rows.options.model_copy(update={"timezones": {}, "date_order": rows.date_order})
        times = parse_times({"due_at": cells.filter(is_date)}, lines[is_date], options, [])[0]["due_at"]
        values[is_date] = np.where(times.known, times.values // SECOND, np.nan)
    return values, is_date


def _infer_level_scale(cells: TextArray) -> Any:
    """Levels are percentages if most distinct ones are above 1: 0.5 may then be the 0.5th percentile."""
    levels = numbers.parse_values(factorize(cells)[0])
    return "percent" if (levels > 1).sum() > (levels <= 1).sum() else "fraction"


def _parse_header_levels(headers: Sequence[str], names: Sequence[str]) -> FloatArray:
    texts = pc.utf8_ltrim(pa.array(names, pa.string()), "_- ")
    levels = numbers.parse_values(pc.replace_substring(texts, "_", "."))
    if np.isnan(levels).any():
        raise SourceError(
            f"the header {quote_value(headers[int(np.isnan(levels).argmax())])} gives no quantile level. The "
            "wildcard must match only the level, as 'q*' does in q0.05 or q5."
        )
    return levels / 100 if levels.max() > 1 else levels
