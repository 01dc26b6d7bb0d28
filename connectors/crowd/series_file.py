"""A crowd's series from a file with the columns date, location, target and value.

Forecasts are weekly. Daily values are aggregated to weeks that end on Saturday, as the hubs' do.
"""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import fsum, isinf, isnan
from statistics import median_low, mode
from typing import TYPE_CHECKING

from calibd.connectors.base import PollRequest, SourceError
from calibd.connectors.crowd.schedule import to_local_time
from calibd.connectors.crowd.state import (
    DAILY_HISTORY_DAYS,
    HISTORY_WEEKS,
    CrowdState,
    HorizonTask,
    Round,
    Series,
)
from calibd.connectors.hub.file_sources import MAX_FILE_BYTES
from calibd.connectors.hub.locations import extract_location_names
from calibd.connectors.hub.tables import (
    ArrowTable,
    InvalidFile,
    encode_column,
    format_day,
    parse_day,
    parse_iso_day,
    read_table,
    require_columns,
    to_float_array,
)
from calibd.connectors.hub.tasks import Task, get_day_end
from calibd.connectors.json_fields import InvalidRecord
from calibd.store.records import Page, Question, Reject, Resolution, to_json
from calibd.store.times import DAY

if TYPE_CHECKING:
    from calibd.connectors.crowd import Aggregation, Source

DEFAULT_HORIZONS = (1, 2, 3, 4)
_SATURDAY = 2  # a day's number modulo 7
_MAX_REJECTS = 100


@dataclass
class _FileSeries:
    values: dict[int, float]  # by day
    is_daily: bool
    weekday: int  # of the weekly values: a day's number modulo 7


class SeriesFileFeed:
    def __init__(self, settings: Source) -> None:
        assert settings.truth and settings.deadline
        self._settings, self._path, self._deadline = settings, settings.truth, settings.deadline
        self._schedule = f"{self._deadline.weekday} {self._deadline.time_of_day} {settings.timezone}"
        self._version = ""
        self._series: dict[tuple[str, str], _FileSeries] = {}
        self._location_names: dict[str, str] = {}
        self._rejects: list[Reject] = []

    def refresh(self, state: CrowdState, now: int | None) -> str:
        try:
            if self._path.stat().st_size > MAX_FILE_BYTES:
                raise InvalidRecord(f"it is larger than {MAX_FILE_BYTES // 10**6} MB")
            content = self._path.read_bytes()
            if (version := hashlib.blake2b(content).hexdigest()) != self._version:
                self._parse_table(read_table(self._path.name, content, ["value"]))
                self._version = version
        except OSError as error:
            raise SourceError(f"Cannot read {self._path}: {error.strerror}. Check truth.") from None
        except InvalidRecord as error:
            detail = f" ({error.detail})" if isinstance(error, InvalidFile) else ""
            raise SourceError(f"Cannot use {self._path}: {error}{detail}.") from None
        for target in {target for (target, _), series in self._series.items() if series.is_daily}:
            weekly = self._settings.weekly
            configured = weekly.get(target) if isinstance(weekly, dict) else weekly
            state.aggregations[target] = (
                configured or state.aggregations.get(target) or self._infer_aggregation(target)
            )
        return version

    def _infer_aggregation(self, target: str) -> Aggregation:
        """Counts are summed. Anything else, such as a reproduction number, is averaged."""
        values = [*series.values.values() for key, series in self._series.items() if key[0] == target]
        return "sum" if all(value.is_integer() for value in values) else "mean"

    def _parse_table(self, table: ArrowTable) -> None:
        require_columns(table, "date", "location", "target", "value")
        self._rejects, self._location_names = [], extract_location_names(table)
        values_by_key: dict[tuple[str, str], dict[int, float]] = defaultdict(dict)
        conflicts = set()
        for row_number, key, day, value in self._iter_valid_rows(table):
            if values_by_key[key].setdefault(day, value) != value:
                self._reject_row("truth has two values for one observation", row_number)
                conflicts.add((key, day))
        for key, day in conflicts:
            del values_by_key[key][day]
        self._series = {
            key: _classify_series(key, values) for key, values in sorted(values_by_key.items()) if values
        }

    def _iter_valid_rows(self, table: ArrowTable) -> Iterator[tuple[int, tuple[str, str], int, float]]:
        columns = []
        for name in ("date", "target", "location"):
            codes, texts = encode_column(table[name])
            columns.append([texts[code] for code in codes.tolist()])
        rows = zip(*columns, to_float_array(table["value"]).tolist(), strict=True)
        targets, locations = self._settings.targets, self._settings.locations
        for row_number, (date, target, location, value) in enumerate(rows, 1):
            if (
                isnan(value)
                or (targets and target not in targets)
                or (locations and location not in locations)
            ):
                continue
            try:
                if isinf(value):
                    raise InvalidRecord("truth has a value that is not a number")
                if not (target and location):
                    raise InvalidRecord("a row names no target or no location")
                yield row_number, (target, location), parse_day(date), value
            except InvalidRecord as error:
                self._reject_row(str(error), row_number)

    def _reject_row(self, reason: str, row_number: int) -> None:
        if len(self._rejects) < _MAX_REJECTS:
            self._rejects.append(Reject(reason, json.dumps({"file": self._path.name, "row": row_number})))

    def list_series_keys(self) -> list[tuple[str, str]]:
        return list(self._series)

    def find_next_round(self, state: CrowdState, now: int) -> Round:
        zone, deadline = self._settings.timezone, now
        while True:
            deadline = self._deadline.find_next(deadline, zone)
            if (round_id := to_local_time(deadline, zone).date().isoformat()) not in state.deadlines:
                return Round(id=round_id, opens_at=now, deadline=deadline, schedule=self._schedule)

    def reschedule_round(self, current: Round, now: int) -> Round:
        if current.schedule == self._schedule:
            return current
        deadline = self._deadline.find_next(now, self._settings.timezone)
        return current.model_copy(update={"deadline": deadline, "schedule": self._schedule})

    def build_series(
        self, current: Round, state: CrowdState, now: int
    ) -> tuple[list[Series], list[Question]]:
        """Horizon 1 is the first weekly date after the round's date."""
        round_day = parse_iso_day(current.id)
        all_series, questions = [], []
        for (target, location), series in self._series.items():
            first_day = round_day + 1 + (series.weekday - round_day - 1) % 7
            name, tasks = self._location_names.get(location, location), []
            for horizon in sorted(set(self._settings.horizons or DEFAULT_HORIZONS)):
                task = Task(target, location, round_day, horizon, first_day + 7 * (horizon - 1), "quantile")
                questions.append(_build_question(task, name, current))
                tasks.append(HorizonTask.from_task(task))
            aggregation = state.aggregations[target] if series.is_daily else None
            daily = sorted(item for item in series.values.items() if series.is_daily and item[0] * DAY <= now)
            all_series.append(
                Series(
                    id=f"{target}|{location}",
                    target=target,
                    location=location,
                    location_name=name,
                    aggregation=aggregation,
                    observations=sorted(_aggregate_weeks(series, aggregation, now).items())[-HISTORY_WEEKS:],
                    daily=daily[-DAILY_HISTORY_DAYS:],
                    tasks=tasks,
                )
            )
        return all_series, questions

    def build_outcome_page(
        self, tasks: Sequence[Task], request: PollRequest, state: CrowdState, now: int
    ) -> Page:
        weeks = {
            key: _aggregate_weeks(series, state.aggregations[key[0]] if series.is_daily else None, now)
            for key, series in self._series.items()
        }
        resolutions: list[Resolution] = []
        for task in tasks:
            values = weeks.get((task.target, task.location), {})
            if task.date in values:
                resolutions.append({"question": task.key, "status": "resolved", "outcome": values[task.date]})
        notes = [
            f'{target} is daily, and a week\'s value is its "{aggregation}". The setting weekly changes that.'
            for target, aggregation in state.aggregations.items()
            if not self._settings.weekly
        ]
        return Page(resolutions=resolutions, rejects=self._rejects, notes=notes)


def _classify_series(key: tuple[str, str], values: dict[int, float]) -> _FileSeries:
    days = sorted(values)
    weekday_counts = Counter(day % 7 for day in days)
    if len(weekday_counts) > 1 and median_low(later - day for day, later in pairwise(days)) == 1:
        return _FileSeries(values, is_daily=True, weekday=_SATURDAY)
    weekday = mode(day % 7 for day in days)
    if stray_days := [day for day in days if day % 7 != weekday]:
        raise InvalidFile(
            "a series is neither daily nor weekly",
            f"{', '.join(key)} has {format_day(stray_days[0])}, on another weekday than its other dates",
        )
    return _FileSeries(values, is_daily=False, weekday=weekday)


def _aggregate_weeks(series: _FileSeries, aggregation: Aggregation | None, now: int) -> dict[int, float]:
    """Return the weekly values whose date has come. A sum or a mean needs all seven days."""
    values = series.values
    week_ends = [day for day in values if day % 7 == series.weekday and day * DAY <= now]
    if aggregation in (None, "last"):
        return {day: values[day] for day in week_ends}
    return {
        end: fsum(values[end - offset] for offset in range(7)) / (7 if aggregation == "mean" else 1)
        for end in week_ends
        if all(end - offset in values for offset in range(7))
    }


def _build_question(task: Task, location_name: str, current: Round) -> Question:
    """Return a question that is described as a hub's is, so that the same options select it."""
    assert task.date is not None
    date = format_day(task.date)
    spec: dict[str, object] = {
        "horizon": task.horizon,
        "location": task.location,
        "round": current.id,
        "date": date,
        "task": {},
    }
    return {
        "question": task.key,
        "kind": "quantile",
        "title": task.format_title(location_name),
        "group": date,
        "target": task.target,
        "spec": to_json(spec | ({"location_name": location_name} if location_name != task.location else {})),
        "opened_at": current.opens_at,
        "due_at": max(current.deadline, get_day_end(task.date)),
        "closes_at": current.deadline,
        "schedule": "declared",
    }
