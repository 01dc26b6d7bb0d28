"""A weekly deadline, such as "Tue 13:00"."""

import re
from datetime import datetime, time, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo

from calibd.store.times import SECOND

_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")


class WeeklyTime(NamedTuple):
    weekday: int  # 0 is Monday
    time_of_day: time

    def find_next(self, after: int, zone: str) -> int:
        """Return the first occurrence in `zone` that is later than `after`."""
        return min(time for time in self._list_nearby(after, zone) if time > after)

    def find_previous(self, until: int, zone: str) -> int:
        """Return the last occurrence in `zone` that is not later than `until`."""
        return max(time for time in self._list_nearby(until, zone) if time <= until)

    def _list_nearby(self, timestamp: int, zone: str) -> list[int]:
        today = to_local_time(timestamp, zone).date()
        days = [today + timedelta(self.weekday - today.weekday() + offset) for offset in (-7, 0, 7)]
        return [
            int(datetime.combine(day, self.time_of_day, ZoneInfo(zone)).timestamp()) * SECOND for day in days
        ]


def to_local_time(timestamp: int, zone: str) -> datetime:
    return datetime.fromtimestamp(timestamp // SECOND, ZoneInfo(zone))


def parse_weekly_time(text: object) -> WeeklyTime:
    if match := re.fullmatch(r"([a-z]{3,9}) +([01]?\d|2[0-3]):([0-5]\d)", str(text).lower()):
        for weekday, name in enumerate(_WEEKDAYS):
            if name.startswith(match[1]):
                return WeeklyTime(weekday, time(int(match[2]), int(match[3])))
    raise ValueError('expected a weekday and a 24-hour time, such as "Tue 13:00"')
