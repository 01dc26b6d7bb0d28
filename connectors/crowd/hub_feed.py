"""A crowd's rounds, series and truth from a hub's files.

A round has the quantile tasks of the hub's newest submissions, shifted to its date. The questions have the
hub's keys and due dates, so a leaderboard of both sources compares the crowd with the models.
"""

import json
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count
from math import isfinite
from typing import TYPE_CHECKING

import numpy as np

from calibd.connectors import hub
from calibd.connectors.base import PollRequest, SourceError
from calibd.connectors.crowd.state import (
    DAILY_HISTORY_DAYS,
    HISTORY_WEEKS,
    CrowdState,
    HorizonTask,
    Observation,
    Round,
    Series,
)
from calibd.connectors.hub.config import TASKS_PATH, HubConfig
from calibd.connectors.hub.file_sources import FileChange, FileReader, FileSource
from calibd.connectors.hub.forecasts import ForecastBatch, build_forecast_batch
from calibd.connectors.hub.layout import Layout
from calibd.connectors.hub.layouts.covid import LegacyCovid
from calibd.connectors.hub.locations import read_location_names
from calibd.connectors.hub.observations import UNDATED
from calibd.connectors.hub.poll import Hub
from calibd.connectors.hub.submissions import SubmissionBatch
from calibd.connectors.hub.tables import (
    encode_column,
    format_day,
    pad_location,
    parse_day,
    parse_days,
    parse_iso_day,
    read_table,
    to_float_array,
)
from calibd.connectors.hub.tasks import Task
from calibd.connectors.hub.truth import build_resolutions, describe_missing_truth, plan_truth
from calibd.connectors.json_fields import InvalidRecord
from calibd.store.records import Page, Question, to_json
from calibd.store.times import DAY

if TYPE_CHECKING:
    from calibd.connectors.crowd import Source

TEMPLATE_FILE_COUNT = 40  # about a round of a large hub
_MODEL_LEVELS = (0.05, 0.5, 0.95)

type _SeriesKey = tuple[str, str, tuple[tuple[str, str], ...]]  # target, location, other task columns


def _get_series_key(task: Task) -> _SeriesKey:
    return task.target, task.location, task.extras


class HubFeed(Hub):
    def __init__(self, crowd: Source, settings: hub.Source, stop: threading.Event) -> None:
        super().__init__(settings, stop)
        self._crowd = crowd
        self._version = ""
        self._fetched_at: int | None = None
        self._layout: Layout
        self._templates: dict[_SeriesKey, list[Task]] = {}  # one task for each horizon
        self._tasks_json: str | None = None
        self._listed_rounds: list[int] = []
        self._location_names: dict[str, str] = {}
        self._daily: dict[tuple[str, str], list[Observation]] = {}
        # by model and series: (day, 5% quantile, median, 95% quantile)
        self._models: dict[str, dict[_SeriesKey, list[tuple[int, float, float, float]]]] = {}

    def refresh(self, state: CrowdState, now: int | None) -> str:
        is_recent = now and self._fetched_at and 0 <= now - self._fetched_at < self._settings.every
        if not (self._mirror and is_recent):
            self._read_changes(format_day(now // DAY + 6) if now else "9999")
            self._fetched_at = now
        state.hub_tasks = self._tasks_json
        return self._version

    def _read_changes(self, last_date: str) -> None:
        with self._convert_os_errors():
            file_source = self._open_file_source()
            version = str((last_date, file_source.head or sorted(file_source.files.items())))
            if version != self._version:
                with file_source.open_reader() as read:
                    self._read_hub(file_source, read, last_date)
        self._version = version

    def _read_hub(self, file_source: FileSource, read: FileReader, last_date: str) -> None:
        """Read the hub. A baseline model's files count only if their names are dated by `last_date`."""
        layout = self._layout = self._detect_layout(file_source, read)
        files, plan = file_source.files, plan_truth(layout, file_source)
        if not plan:
            raise SourceError(f"The hub has no truth to show: {describe_missing_truth(layout, file_source)}")
        self._truth.update(layout, plan, read)
        self._location_names = self._truth.location_names | read_location_names(file_source, read)
        paths = sorted(filter(layout.is_forecast, files), key=lambda path: path.rpartition("/")[2])
        changes = [FileChange(path, files[path]) for path in paths]
        self._templates = self._select_templates(self._read_forecasts(changes[-TEMPLATE_FILE_COUNT:], read))
        self._models = {}
        for model in self._crowd.model_baselines:
            if not (model_changes := [change for change in changes if change.path.split("/")[-2] == model]):
                raise SourceError(f'baselines: the hub has no model {model!r}. Name one, "flat" or "trend".')
            model_changes = [row for row in model_changes if row.path.split("/")[-1][:10] <= last_date]
            # A legacy hub has a file for each country and measure.
            self._models[model] = _extract_intervals(self._read_forecasts(model_changes[-4:], read))
        self._listed_rounds, self._tasks_json = [], None
        if TASKS_PATH in files:
            content = read(FileChange(TASKS_PATH, files[TASKS_PATH]))
            config, self._tasks_json = HubConfig({TASKS_PATH: content}), to_json(json.loads(content))
            for round_id in sorted(config.submission_days):
                with suppress(InvalidRecord):  # a round with a name instead of a date
                    self._listed_rounds.append(parse_day(round_id))
        self._daily = {}
        for path, versions in plan.items() if isinstance(layout, LegacyCovid) else ():
            with suppress(InvalidRecord, KeyError):  # the hub's own source reports an invalid file
                self._daily |= _read_daily_counts(path, read(versions[-1]))

    def _read_forecasts(self, changes: Sequence[FileChange], read: FileReader) -> ForecastBatch:
        batch = SubmissionBatch(self._layout, read)
        for change in changes:
            batch.add(change)
        return build_forecast_batch(self._layout, batch.files)

    def _select_templates(self, batch: ForecastBatch) -> dict[_SeriesKey, list[Task]]:
        """Return the most common form of each task, in case one model's target dates are wrong."""
        crowd = self._crowd
        frequencies = np.bincount(batch.subject, minlength=len(batch.subjects))
        selected: dict[_SeriesKey, dict[int, Task]] = defaultdict(dict)
        for index in np.argsort(frequencies, kind="stable").tolist():
            task = batch.subjects[index].task
            if task.output != "quantile" or task.horizon is None or task.date is None:
                continue
            is_selected = task.horizon in crowd.horizons if crowd.horizons else task.horizon >= 0
            is_selected &= task.target in (crowd.targets or [task.target])
            if is_selected and task.location in (crowd.locations or [task.location]):
                selected[_get_series_key(task)][task.horizon] = task
        return {key: [tasks[horizon] for horizon in sorted(tasks)] for key, tasks in sorted(selected.items())}

    def list_series_keys(self) -> list[tuple[str, str]]:
        return [key[:2] for key in self._templates]

    def find_next_round(self, state: CrowdState, now: int) -> Round | None:
        first_day = self._get_any_template().round % 7 + 7 * (now // DAY // 7 - 8)
        for day in self._listed_rounds or count(first_day, 7):
            candidate = self._build_round(day, now)
            if candidate.deadline > now and candidate.id not in state.deadlines:
                return candidate
        return None

    def reschedule_round(self, current: Round, now: int) -> Round:
        deadline = self._build_round(parse_iso_day(current.id), now).deadline
        return current.model_copy(update={"deadline": deadline})

    def _get_any_template(self) -> Task:
        return max((tasks[0] for tasks in self._templates.values()), key=lambda task: task.round)

    def _build_round(self, day: int, now: int) -> Round:
        """A round opens with the hub's window, or a week before its deadline if that is earlier."""
        opens_at, deadline, _ = self._layout.get_window(self._get_any_template().shift_to_round(day))
        if self._crowd.deadline:
            deadline = self._crowd.deadline.find_previous(deadline, self._crowd.timezone)
        return Round(id=format_day(day), opens_at=min(opens_at, deadline - 7 * DAY), deadline=deadline)

    def build_series(
        self, current: Round, state: CrowdState, now: int
    ) -> tuple[list[Series], list[Question]]:
        round_day = parse_iso_day(current.id)
        observations = self._load_observations(round_day, now)
        all_series, questions = [], []
        for key, templates in self._templates.items():
            target, location, extras = key
            tasks = [template.shift_to_round(round_day) for template in templates]
            name = self._location_names.get(location)
            questions += [self._layout.build_question(task, name) for task in tasks]
            daily = [item for item in self._daily.get((target, location), ()) if item[0] * DAY <= now]
            all_series.append(
                Series(
                    id="|".join([target, location, *(value for _, value in extras)]),
                    target=", ".join([target, *(value for _, value in extras)]),
                    location=location,
                    location_name=name or location,
                    aggregation="sum" if daily else None,
                    observations=observations[key],
                    daily=daily[-DAILY_HISTORY_DAYS:],
                    tasks=[HorizonTask.from_task(task) for task in tasks],
                    models={model: series[key] for model, series in self._models.items() if key in series},
                )
            )
        return all_series, questions

    def _load_observations(self, round_day: int, now: int) -> dict[_SeriesKey, list[Observation]]:
        """Return each series' values as published by `now`: the outcomes of one task in earlier rounds."""
        tasks = [*self._iter_past_tasks(templates, round_day) for templates in self._templates.values()]
        history = self._truth.get_history(self._layout, tasks, now)
        history = history[(history["time"] <= now) | (history["time"] == UNDATED)]
        latest = history.drop_duplicates("task", keep="last")
        observations: dict[_SeriesKey, list[Observation]] = defaultdict(list)
        for index, value in zip(latest["task"].tolist(), latest["outcome"].tolist(), strict=True):
            task = tasks[index]
            if isfinite(value) and task.date is not None and task.date * DAY <= now:
                observations[_get_series_key(task)].append((task.date, value))
        return observations

    @staticmethod
    def _iter_past_tasks(templates: Sequence[Task], round_day: int) -> Iterator[Task]:
        days = [template.shift_to_round(round_day).date or 0 for template in templates[:2]]
        step = 1 if days[-1] - days[0] in range(1, 7) else 7
        return (templates[0].shift_to_round(round_day + step * index) for index in range(-HISTORY_WEEKS, 8))

    def build_outcome_page(
        self, tasks: Sequence[Task], request: PollRequest, state: CrowdState, now: int
    ) -> Page:
        """Return the revisions since the last poll, and each latest value: the store keeps only changes."""
        tasks = [task for task in tasks if (task.date or 0) * DAY <= now]  # an earlier value is a placeholder
        history = self._truth.get_history(self._layout, tasks, now)
        history = history[(history["time"] <= now) | (history["time"] == UNDATED)]
        keys = [task.key for task in tasks]
        is_new = history["task"].isin(
            [index for index, key in enumerate(keys) if key not in request.known_ids]
        )
        is_new |= history["time"] > state.truth_time
        rows = history[is_new | ~history["task"].duplicated(keep="last")]
        return Page(resolutions=build_resolutions(rows, keys))


def _extract_intervals(batch: ForecastBatch) -> dict[_SeriesKey, list[tuple[int, float, float, float]]]:
    """Return the median and 90% interval for each series and day. A later file takes precedence."""
    intervals: dict[_SeriesKey, dict[int, tuple[int, float, float, float]]] = defaultdict(dict)
    for subject, axis, vector in zip(batch.subject, batch.axis, batch.vector, strict=True):
        task = batch.subjects[subject].task
        levels = json.loads(axis).get("levels", ()) if axis else ()
        if task.date is not None and set(_MODEL_LEVELS) <= set(levels):
            values = np.frombuffer(vector, "<f8")
            low, median, high = (float(values[levels.index(level)]) for level in _MODEL_LEVELS)
            intervals[_get_series_key(task)][task.date] = (task.date, low, median, high)
    return {key: sorted(by_day.values()) for key, by_day in intervals.items()}


def _read_daily_counts(path: str, content: bytes) -> dict[tuple[str, str], list[Observation]]:
    """Return the daily values in a legacy COVID hub's file of incident cases or deaths."""
    target = next((f"inc {name.lower()}" for name in ("Case", "Death") if f"Incident {name}" in path), None)
    if target is None:
        return {}
    table = read_table(path, content, ["value"])
    codes, locations = encode_column(table["location"], pad_location)
    (days, is_valid), values = parse_days(table["date"], 0, []), to_float_array(table["value"])
    daily: dict[tuple[str, str], dict[int, float]] = defaultdict(dict)
    for row in np.flatnonzero(is_valid & (days > 0) & np.isfinite(values)).tolist():
        daily[target, locations[codes[row]]][int(days[row])] = float(values[row])
    return {key: sorted(by_day.items()) for key, by_day in daily.items()}
