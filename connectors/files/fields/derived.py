"""Derive times from other times, and question ids from row numbers."""

import re
from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calibd.connectors.base import SourceError, parse_duration
from calibd.connectors.files.formats.table import IntArray, TextArray, factorize, is_non_empty
from calibd.connectors.files.options import (
    ROW_NUMBER,
    FileOptions,
    format_column_hint,
    parse_relative_time,
    quote_value,
)
from calibd.connectors.files.times import FROM_START_OF_DAY, NO_TIME, ParsedTimes
from calibd.store.times import DAY, EARLIEST, LATEST, SECOND

_MINUTE = 60 * SECOND
_NUMBER = re.compile(r"\d{1,5}(?:\.\d+)?")
_UNIT = re.compile(r"(?<![a-z])(?:(m)in(?:ute)?s?|(h)(?:ours?|rs?)?|(d)(?:ays?)?|(w)(?:eeks?|ks?)?)(?![a-z])")
_INEXACT_UNIT = re.compile(r"month|year|quarter|\d ?[mys](?![a-z])|\d ?(?:mo|yr|sec)")


def derive_times(
    times: dict[str, ParsedTimes], cells: dict[str, TextArray], lines: IntArray, options: FileOptions
) -> None:
    """Fill the blanks in `times` that `lead` or the `set` option define by another time."""
    for field in options.set.keys() & times.keys() & cells.keys():
        if pc.any(pc.equal(cells[field].filter(times[field].unreadable), options.set[field])).as_py():
            raise SourceError(
                f"{field} is set to {quote_value(options.set[field])}, which is not a time. Write a date "
                "such as 2026-03-14, or another time and a duration, such as forecast_at+30d."
            )
    offsets: dict[str, tuple[str, IntArray | int]] = {
        field: relative
        for field, value in options.set.items()
        if field in cells and (relative := parse_relative_time(value))
    }
    if "lead" in cells:
        if "forecast_at" in cells or "due_at" not in cells:
            raise SourceError(
                "a lead is the time from forecast_at to due_at, so it needs a due_at and no forecast_at. "
                f"Name the time that is forecast with {format_column_hint('due_at')}."
            )
        offsets["forecast_at"] = "due_at", -_parse_leads(cells["lead"], lines)
        cells["forecast_at"] = cells["lead"]
    try:
        order = list(
            TopologicalSorter({field: [base] for field, (base, _) in offsets.items()}).static_order()
        )
    except CycleError as error:
        raise SourceError(
            f"{' and '.join(error.args[1][1:])} cannot be set from each other. Set one to a date."
        ) from None
    for field in filter(offsets.__contains__, order):
        base, offset = offsets[field]
        if base not in cells:
            raise SourceError(
                f"{field} is set from {base}, which has no column. Name it with {format_column_hint(base)}."
            )
        stated = times[field]
        is_stated = (stated.known | stated.unreadable) & is_non_empty(cells[field])
        derived = _shift_times(times[base], offset, ends_day=field not in FROM_START_OF_DAY)
        if not is_stated.any():
            times[field], cells[field] = derived, cells[base]
            continue
        times[field] = ParsedTimes(
            np.where(is_stated, stated.values, derived.values),
            np.where(is_stated, stated.unreadable, derived.unreadable),
            np.where(is_stated, stated.is_date, derived.is_date),
            derived.ends_day,
        )
        cells[field] = pc.if_else(is_stated, cells[field], cells[base])  # for messages


def _shift_times(base: ParsedTimes, offset: IntArray | int, *, ends_day: bool) -> ParsedTimes:
    """Add `offset`. A date plus whole days is a date, and so means its start or its end."""
    is_date = base.is_date & (np.asarray(offset) % DAY == 0)
    starts = np.where(base.known, base.earliest, 0)
    values = (starts + offset + (is_date & ends_day) * (DAY - 1)).clip(EARLIEST, LATEST)
    return ParsedTimes(np.where(base.known, values, NO_TIME), base.unreadable, is_date, ends_day)


def _parse_leads(cells: TextArray, lines: IntArray) -> IntArray:
    """Parse leads such as "lead3", "24h" or "2_weeks_out". The default unit is a day."""
    texts, codes = factorize(cells)
    leads = []
    for code, text in enumerate(pc.utf8_lower(texts).to_pylist()):
        numbers, unit = _NUMBER.findall(text), _UNIT.search(text)
        if text and (len(numbers) != 1 or _INEXACT_UNIT.search(text) or text.startswith("-")):
            raise SourceError(
                f"the lead {quote_value(texts[code].as_py())} for line {lines[(codes == code).argmax()]} is "
                "not a duration. Write one number of days, or a number and a unit: 30min, 12h, 3d or 2w."
            )
        leads.append(parse_duration(numbers[0] + ("".join(unit.groups("")) if unit else "d")) if text else 0)
    return np.array(leads, dtype=np.int64)[codes]


def number_questions(cells: Mapping[str, TextArray], times: Mapping[str, ParsedTimes]) -> TextArray:
    """Return ids such as "7 (2026-03-05 09:00)". The time keeps them apart from another file's row 7."""
    if "forecast_at" not in cells:
        raise SourceError(
            f"it has no forecasts, so question={ROW_NUMBER} cannot match its rows to any. Put the outcomes "
            "in the file of forecasts, or give both files an id column."
        )
    row_times = times["due_at" if "lead" in cells else "forecast_at"]
    minutes, codes = np.unique(
        np.where(row_times.known, row_times.earliest, 0) // _MINUTE, return_inverse=True
    )
    texts = pa.array(minutes * 60, pa.timestamp("s")).cast(pa.string())
    suffixes = pc.utf8_replace_slice(texts, 16, 19, ")").take(codes)
    ids = pc.binary_join_element_wise(cells["question"], suffixes, " (")
    return pc.if_else(is_non_empty(cells["question"]), ids, "")
