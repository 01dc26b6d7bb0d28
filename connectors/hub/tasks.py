"""A hub's task, which is one question, and the records that describe it.

Question: the key is `target|location|round|horizon|date|output type`, then `|column=value` for any other
task column. `spec` has horizon, location, round and date, "location_name" if the hub gives one, and the
other columns under "task". Legacy FluSight adds "window" and "none"; its round is the Saturday that ends
the last week of data, whose number is "forecast_week" under "task". `due_at` is the end (UTC) of the target
date or the season, or `closes_at` if that is later, as it is for horizon -1 and legacy FluSight's "1 wk
ahead". Where the submission window stays open long after the round, `closes_at` is its end and does not move
`due_at`. A monthly task whose file has no date has none in its key, and the month's last day in `spec`.

Forecast: `published_at` is when the version was merged. `made_at` is the question's `opened_at` (or
`published_at`, if earlier), the same for every version, so a rewritten file adds only changed forecasts.

Resolution: one version for each change. A count that is revised to NA is withdrawn.
"""

import re
from datetime import datetime, time
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import unquote
from zoneinfo import ZoneInfo

from calibd.connectors.hub.tables import format_day, parse_iso_day
from calibd.store.times import DAY, SECOND

DEADLINE_HOUR = 23  # hubs give the hour only in prose; this is the CDC's
NUMERIC_OUTPUTS = ("quantile", "sample", "mean", "median", "cdf")  # output types that a number resolves
_RESERVED = re.compile(r"[%|=\x00]")


class Task(NamedTuple):
    target: str
    location: str
    round: int  # days since 1970, like the date
    horizon: int | None
    date: int | None
    output: str  # pmf, or one of `NUMERIC_OUTPUTS`
    extras: tuple[tuple[str, str], ...] = ()

    @property
    def key(self) -> str:
        cells = (
            *(_escape(self.target), _escape(self.location), format_day(self.round)),
            "" if self.horizon is None else str(self.horizon),
            "" if self.date is None else format_day(self.date),
            self.output,
            *(f"{_escape(name)}={_escape(value)}" for name, value in self.extras),
        )
        return "|".join(cells)

    @classmethod
    def from_key(cls, key: str) -> Task | None:
        """Parse a question's key, or return None if the question did not come from a hub."""
        if not (match := re.fullmatch(r"(.*?)\|(.*?)\|([\d-]{10})\|(-?\d*)\|([\d-]*)\|(\w+)(.*)", key, re.S)):
            return None
        target, location, round_, horizon, date, output, rest = match.groups()
        pairs = (extra.partition("=") for extra in rest.split("|")[1:])
        return cls(
            *(unquote(target), unquote(location), parse_iso_day(round_)),
            *(int(horizon) if horizon else None, parse_iso_day(date) if date else None, output),
            tuple((unquote(name), unquote(value)) for name, _, value in pairs),
        )

    def shift_to_round(self, round_: int) -> Task:
        """Return the corresponding task of the round `round_`."""
        date = None if self.date is None else self.date - self.round + round_
        return Task(self.target, self.location, round_, self.horizon, date, self.output, self.extras)

    def format_title(self, location_name: str | None) -> str:
        is_named = location_name not in (None, self.location)
        location = f"{location_name} ({self.location})" if is_named else self.location
        period = f"season {format_season(self.round)}" if self.date is None else format_day(self.date)
        parts = (self.target, location, *(value for _, value in self.extras), period)
        return f"{', '.join(filter(None, parts))} (round of {format_day(self.round)})"


class SubmissionWindow(NamedTuple):
    opens_at: int
    deadline: int
    extended_deadline: int | None = None  # the end of a window that stays open long after the round's date


def build_key_prefix(*cells: str) -> str:
    """Return the start of the keys whose first cells are `cells`: a target, and optionally a location."""
    return "".join(f"{_escape(cell)}|" for cell in cells)


@lru_cache(maxsize=16384)
def _escape(text: str) -> str:
    return _RESERVED.sub(lambda match: f"%{ord(match[0]):02X}", text)


@lru_cache(maxsize=4096)
def build_window(first_day: int, last_day: int, zone: str) -> SubmissionWindow:
    def to_timestamp(day: int, hour: int) -> int:
        local = datetime.combine(datetime.fromisoformat(format_day(day)), time(hour), ZoneInfo(zone))
        return int(local.timestamp()) * SECOND

    return SubmissionWindow(to_timestamp(first_day, 0), to_timestamp(last_day, DEADLINE_HOUR))


def get_day_end(day: int) -> int:
    return (day + 1) * DAY - 1


def get_season_year(day: int) -> int:
    """The year in which the season began. Seasons run from August to July."""
    text = format_day(day)
    return int(text[:4]) - (text[5:7] < "08")


def format_season(day: int) -> str:
    return f"{get_season_year(day)}-{get_season_year(day) + 1}"
