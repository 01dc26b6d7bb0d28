"""Parse columns of dates and times to UTC microseconds."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from calibd.connectors.base import SourceError
from calibd.connectors.files.dates import TimeOfDay, parse_date, parse_time_of_day
from calibd.connectors.files.formats.table import (
    IntArray,
    Mask,
    TextArray,
    factorize,
    is_non_empty,
    match_pattern,
    try_cast,
)
from calibd.connectors.files.numbers import BLANK, normalize_text
from calibd.connectors.files.options import DateOrder, FileOptions, format_option_hint, quote_value
from calibd.connectors.plurals import format_count
from calibd.store.times import DAY, EARLIEST, LATEST, SECOND

NO_TIME = np.iinfo(np.int64).max  # sorts after every time
FROM_START_OF_DAY = ("forecast_at", "opened_at")
_ISO_DATE = r"\d{4}-\d\d-\d\d"
_ISO_TIME = _ISO_DATE + r"[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,6})?)?"
_ISO_ZONED = _ISO_TIME + r"(?:Z|[+-]\d\d(?::?\d\d)?)"
_DATE_AND_TIME = (
    r"(?is)^(?P<date>.*?)(?:(?:,? at |[, ]+|T)(?P<clock>\d\d?(?::\d| ?[ap]\.?m).*)|T(?P<packed>\d{4}.*))?$"
)
_UNIX = r"\d{9,10}(?:\.\d{1,9})?|\d{13}(?:\.0+)?|\d{16}|\d{19}"
_SERIAL = r"[2-7]\d{4}(?:[.,]\d{1,20})?"  # the years 1954 to 2119
_SERIAL_OF_1970 = 25569
_QUARTER_HOUR = 900 * SECOND  # every DST transition is on a quarter hour


@dataclass(frozen=True)
class ParsedTimes:
    values: IntArray  # NO_TIME where blank or unreadable
    unreadable: Mask
    is_date: Mask  # without a time of day
    ends_day: bool = False  # a date alone stands for the day's end

    @property
    def known(self) -> Mask:
        return np.asarray(self.values != NO_TIME)

    @property
    def earliest(self) -> IntArray:
        """The earliest time that each value can represent."""
        if not self.ends_day or not self.is_date.any():
            return self.values
        return np.where(self.is_date, self.values - (DAY - 1), self.values)


class _TimeColumn:
    """A time column, parsed as far as is possible without knowing the order of day and month."""

    def __init__(self, cells: TextArray) -> None:
        self.codes: IntArray | slice = slice(None)  # each row's index among the values
        self._cells = cells
        self._reset(cells)
        if self._try_parse_uniform_iso():
            return
        texts, self.codes = factorize(cells)
        self._reset(normalize_text(texts))
        # Each value, parsed day first and month first.
        self.dmy, self.mdy = np.full(len(texts), NO_TIME), np.full(len(texts), NO_TIME)
        self._unparsed = np.ones(len(texts), dtype=bool)
        self.zoned |= self._parse_iso(_ISO_ZONED, "UTC")
        self._parse_iso(_ISO_TIME, None)
        self.whole_day |= self._parse_iso(_ISO_DATE, None)
        self.blank = self._take_matching(BLANK)
        self._parse_unix(self._take_matching(_UNIX))
        self.serial = self._take_matching(_SERIAL)
        self._parse_spreadsheet_serials(self.serial)
        self._parse_free_form(self._unparsed)

    def _reset(self, texts: TextArray) -> None:
        self.texts = texts
        self.zoned, self.whole_day, self.dotted, self.serial = np.zeros((4, len(texts)), dtype=bool)

    def _try_parse_uniform_iso(self) -> bool:
        """Try the fast path, for ISO 8601 with a zone in all values or in none. Return whether it applied."""
        lengths = pc.binary_length(self.texts).to_numpy()
        self.blank = lengths == 0
        non_blank = self.texts.filter(~self.blank) if self.blank.any() else self.texts
        for zone in (None, "UTC"):
            if (values := _cast_iso(non_blank, zone)) is not None:
                self.dmy = self.mdy = np.full(len(lengths), NO_TIME)
                self.dmy[~self.blank] = values
                self.zoned[:], self.whole_day[:] = bool(zone), lengths == len("2000-01-01")
                return True
        return False

    def _take_matching(self, pattern: str) -> Mask:
        """Return a mask of the unparsed values that match `pattern`, and mark them as parsed."""
        matching = self._unparsed.copy()
        matching[self._unparsed] = match_pattern(self.texts.filter(self._unparsed), pattern)
        self._unparsed &= ~matching
        return matching

    def _parse_iso(self, pattern: str, zone: str | None) -> Mask:
        mask = self._take_matching(pattern)
        values = _cast_iso(self.texts.filter(mask), zone)
        if values is None:  # one is invalid, such as 30 February
            self._unparsed |= mask
            return np.zeros_like(mask)
        self.dmy[mask] = self.mdy[mask] = values
        return mask

    def _parse_unix(self, mask: Mask) -> None:
        """Parse Unix times. The digit count determines the unit: s, ms, µs or ns."""
        parts = (text.partition(".") for text in self.texts.filter(mask).to_pylist())
        values = [
            int((integer_part.zfill(10) + fraction).ljust(16, "0")[:16])
            for integer_part, _, fraction in parts
        ]
        self.dmy[mask] = self.mdy[mask] = values
        self.zoned |= mask

    def _parse_spreadsheet_serials(self, mask: Mask) -> None:
        days = [Decimal(text.replace(",", ".")) for text in self.texts.filter(mask).to_pylist()]
        self.dmy[mask] = self.mdy[mask] = [round((day - _SERIAL_OF_1970) * 86400) * SECOND for day in days]
        self.whole_day[mask] = [day % 1 == 0 for day in days]

    def _parse_free_form(self, mask: Mask) -> None:
        """Parse other formats.

        Dates and times of day repeat more than pairs do, so they are parsed separately.
        """
        if not mask.any():
            return
        parts = pc.extract_regex(self.texts.filter(mask), _DATE_AND_TIME)
        dates, date_codes = factorize(parts.field("date"))
        time_texts = pc.binary_join_element_wise(parts.field("clock"), parts.field("packed"), "")
        time_values, time_codes = factorize(time_texts)
        candidates = [parse_date(text) for text in dates.to_pylist()]
        times_of_day = [
            parse_time_of_day(text) if text else TimeOfDay(0, False) for text in time_values.to_pylist()
        ]
        is_valid = np.array([time_of_day is not None for time_of_day in times_of_day])[time_codes]
        time = np.array([time_of_day.since_midnight if time_of_day else 0 for time_of_day in times_of_day])[
            time_codes
        ]
        for values, days in (
            (self.dmy, [candidate.dmy for candidate in candidates]),
            (self.mdy, [candidate.mdy for candidate in candidates]),
        ):
            exists = np.array([day is not None for day in days])[date_codes]
            midnight = np.array([day or 0 for day in days])[date_codes] * DAY
            values[mask] = np.where(is_valid & exists, midnight + time, NO_TIME)
        self.zoned[mask] = np.array(
            [bool(time_of_day and time_of_day.zoned) for time_of_day in times_of_day]
        )[time_codes]
        self.dotted[mask] = np.array([candidate.conventional_order == "dmy" for candidate in candidates])[
            date_codes
        ]
        self.whole_day[mask] = ~is_non_empty(time_texts)

    def format_example(self, mask: Mask, lines: IntArray) -> str | None:
        if not mask.any():
            return None
        row = int(mask[self.codes].argmax())
        return f"{quote_value(self._cells[row].as_py())} on line {lines[row]}"


def _cast_iso(texts: TextArray, zone: str | None) -> IntArray | None:
    cast = try_cast(texts, pa.timestamp("us", zone))
    return None if cast is None else np.asarray(cast.cast(pa.int64()).to_numpy())


def parse_times(
    cells: Mapping[str, TextArray], lines: IntArray, options: FileOptions, notes: list[str]
) -> tuple[dict[str, ParsedTimes], DateOrder | None]:
    """Parse a file's time fields together, because a date in one may determine the date order of all.

    Also returns that order, if the options or a date determine it.
    """
    with ThreadPoolExecutor(2) as pool:  # Arrow releases the GIL while parsing
        columns = dict(zip(cells, pool.map(_TimeColumn, cells.values()), strict=True))
    order = options.date_order or _infer_order(
        [column for column in columns.values() if column.dmy is not column.mdy], lines
    )
    parsed = {}
    zones = {str(field): zone for field, zone in options.timezones.items()}
    for field, column in columns.items():
        values = column.mdy if order == "mdy" else column.dmy
        known = values != NO_TIME
        if field not in FROM_START_OF_DAY:
            values[known & column.whole_day] += DAY - 1
        local, ambiguous = known & ~column.zoned, np.zeros_like(known)
        if (zone := zones.get(field, options.timezone)) != "UTC":
            values[local], ambiguous[local] = _to_utc(values[local], ZoneInfo(zone))
        # A day's margin, so that "9999-12-31" can mean never in any time zone.
        known &= (values > EARLIEST - DAY) & (values < LATEST + DAY)
        values.clip(EARLIEST, LATEST, out=values)
        values[~known] = NO_TIME
        parsed[field] = ParsedTimes(
            values[column.codes],
            (~known & ~column.blank)[column.codes],
            (known & column.whole_day)[column.codes],
            field not in FROM_START_OF_DAY,
        )
        if example := column.format_example(ambiguous & ~column.whole_day, lines):
            notes.append(
                f"A change of the clocks repeats or skips {field} in "
                f"{format_count(ambiguous[column.codes].sum(), 'row')}, "
                f"such as {example}. The later of the two possible times was taken."
            )
        if example := column.format_example(column.serial, lines):
            notes.append(f"Numbers in {field}, such as {example}, were read as spreadsheet dates.")
    return parsed, order


def _infer_order(columns: Sequence[_TimeColumn], lines: IntArray) -> DateOrder | None:
    def find_first_example(masks: Sequence[Mask]) -> str | None:
        return next(
            filter(
                None,
                (column.format_example(mask, lines) for column, mask in zip(columns, masks, strict=True)),
            ),
            None,
        )

    only_dmy = find_first_example([(column.dmy != NO_TIME) & (column.mdy == NO_TIME) for column in columns])
    only_mdy = find_first_example([(column.mdy != NO_TIME) & (column.dmy == NO_TIME) for column in columns])
    ambiguous_date = find_first_example([(column.dmy != column.mdy) & ~column.dotted for column in columns])
    remedy = (
        f"Use {format_option_hint('date_order', 'dmy')} if the day comes first, or mdy if the month does."
    )
    if only_dmy and only_mdy:
        raise SourceError(f"{only_dmy} has the day first, but {only_mdy} has the month first. {remedy}")
    if ambiguous_date and not only_dmy and not only_mdy:
        raise SourceError(f"the date {ambiguous_date} is ambiguous. {remedy}")
    return "mdy" if only_mdy else "dmy" if only_dmy else None


def _to_utc(local: IntArray, zone: ZoneInfo) -> tuple[IntArray, Mask]:
    """Return UTC times, and a mask of those that a DST transition makes ambiguous.

    The later of two candidates is used, so that nothing counts as known too early.
    """
    codes, quarters = pd.factorize(local.clip(EARLIEST, LATEST) // _QUARTER_HOUR)
    epoch, microsecond = datetime(1970, 1, 1, tzinfo=zone), timedelta(microseconds=1)
    starts = [epoch + quarter * _QUARTER_HOUR * microsecond for quarter in quarters.tolist()]
    offsets = np.array(
        [
            [(start.replace(fold=fold).utcoffset() or 0 * microsecond) // microsecond for start in starts]
            for fold in (0, 1)
        ],
        dtype=np.int64,
    )
    return local - offsets.min(axis=0)[codes], (offsets[0] != offsets[1])[codes]
