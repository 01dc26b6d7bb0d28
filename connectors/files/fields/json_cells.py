"""Read forecasts that fit in one row: with a push's fields, or with an export's `axis` and `values`."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import ValidationError
from pydantic_core import from_json

from calibd.connectors.distributions import Distributions
from calibd.connectors.files.formats.table import IntArray, Mask, is_non_empty, match_pattern
from calibd.connectors.files.numbers import BLANK, parse_outcomes
from calibd.connectors.files.options import JSON_FIELDS, PARAMETER_FIELDS, RANGE_FIELDS
from calibd.connectors.files.rows import ParsedRows
from calibd.connectors.push.models import PushedForecast
from calibd.connectors.push.pages import build_forecast
from calibd.store.records import build_cdf_axis, pack_vector, to_json
from calibd.store.validation import is_valid_axis

_FIELDS = (*JSON_FIELDS, *PARAMETER_FIELDS, "values", "ordered", "other", "axis", *RANGE_FIELDS)
_FLAG_FIELDS = ("ordered", "open_lower_bound", "open_upper_bound")
_FORMS = frozendict(
    options='{"a": 0.7, "b": 0.3}',
    quantiles='{"0.1": 80, "0.5": 100, "0.9": 140}',
    cdf='{"80": 0.1, "100": 0.5, "140": 0.9}',
    samples="[80, 100, 140]",
)


def mark_json_forecasts(rows: ParsedRows) -> Mask:
    mask = rows.create_empty_mask()
    if "forecast_at" not in rows.cells:
        return mask
    for field in ("values", "distribution", *JSON_FIELDS):
        if field not in rows.cells or (field == "cdf" and "value" in rows.cells):
            continue
        if field in ("values", "samples", "cdf", "distribution"):  # Parquet's lists have no brackets
            mask |= ~match_pattern(rows.cells[field], BLANK)
        else:
            mask |= match_pattern(rows.cells[field], r"(?s)\{.*")
    return mask


def read_json_forecasts(rows: ParsedRows, indices: IntArray) -> tuple[Distributions, Mask]:
    """Return the forecasts of the rows `indices`, and a mask of those that are over dates."""
    columns = {field: rows.cells[field].take(indices) for field in _FIELDS if field in rows.cells}
    for field in columns.keys() & _FLAG_FIELDS:
        flags = parse_outcomes(columns[field], {})
        columns[field] = pa.array(np.select([flags == 1, flags == 0], ["true", "false"], ""))
    result = Distributions(*np.full((3, len(indices)), None, dtype=object))
    is_date = np.zeros(len(indices), dtype=bool)
    names = [field for field, cells in columns.items() if is_non_empty(cells).any()]
    explained: set[str] = set()
    for position, texts in enumerate(zip(*(columns[field].to_pylist() for field in names), strict=True)):
        cells = {field: text for field, text in zip(names, texts, strict=True) if text}
        try:
            if rows.is_export:
                result.axis[position] = _parse_axis(cells.get("axis", ""))
                result.vector[position] = pack_vector(_parse_list(cells["values"]))
            elif not cells.get("cdf", "{").startswith("{"):
                result.axis[position], result.vector[position] = _build_ranged_cdf(cells)
            else:
                result.axis[position], result.vector[position], is_date[position] = _build_pushed(cells)
        except (ValueError, TypeError, OverflowError) as error:
            field = "values" if "values" in cells else "cdf" if "cdf" in cells else next(iter(cells))
            result.error[position] = f"unreadable {field}"
            if field not in explained and rows.is_new[indices[position]]:
                explained.add(field)
                rows.notes.append(_explain_error(error, field, int(rows.lines[indices[position]])))
    return result, is_date


def _explain_error(error: Exception, field: str, line: int) -> str:
    cause = (
        error.errors()[0]["msg"].removeprefix("Value error, ")
        if isinstance(error, ValidationError)
        else error
    )
    form = f" Write it as in a push, such as {_FORMS[field]}." if field in _FORMS else ""
    return f"Line {line} has unreadable {field}: {cause}.{form}"


def _build_pushed(cells: Mapping[str, str]) -> tuple[str | None, bytes | None, bool]:
    fields: dict[str, Any] = {}
    for field, text in cells.items():
        if field in RANGE_FIELDS:
            continue
        if field in ("samples", "values"):
            fields[field] = _parse_list(text)
        else:
            fields[field] = text if field in ("distribution", "other") else _parse_json(text)
    if "values" in fields:
        options, values = fields.get("options"), fields.pop("values")
        if not isinstance(options, list) or not len(values) == len(options) == len({*map(str, options)}):
            raise ValueError("options must be a list of distinct names, as long as the list of values")
        fields["options"] = dict(zip(map(str, options), values, strict=True))
    record = PushedForecast.model_validate({"question": "-", **fields}, strict=False)
    _, forecast = build_forecast(record, "-")
    return forecast.get("axis"), forecast.get("vector"), record.is_date


def _build_ranged_cdf(cells: Mapping[str, str]) -> tuple[str, bytes]:
    """Read a list of cumulative probabilities, as Metaculus takes them. A bound is open by default."""
    if not cells.keys() >= {"range_min", "range_max"}:
        raise ValueError("a list needs range_min and range_max")
    values, low, high = _parse_list(cells["cdf"]), float(cells["range_min"]), float(cells["range_max"])
    zero_point = None if re.fullmatch(BLANK, text := cells.get("zero_point", "")) else float(text)
    if len(values) < 2 or not low < high or (zero_point is not None and low <= zero_point <= high):
        raise ValueError("expected 2 or more values, range_min below range_max, and zero_point outside them")
    open_low, open_high = (cells.get(field) != "false" for field in _FLAG_FIELDS[1:])
    axis = build_cdf_axis(
        len(values), low, high, zero_point=zero_point, open_low=open_low, open_high=open_high
    )
    return axis, pack_vector(values)


def _parse_json(text: str) -> Any:
    with suppress(ValueError):
        return from_json(text, allow_inf_nan=False)
    return from_json(text.replace("'", '"'), allow_inf_nan=False)  # as pandas writes a dict to CSV


def _parse_list(text: str) -> Any:
    return _parse_json(text if text.startswith("[") else f"[{text}]")


@lru_cache(maxsize=1024)
def _parse_axis(text: str) -> str:
    if not is_valid_axis(axis := from_json(text)):
        raise ValueError("its axis is not as it was exported")
    return to_json(axis)
