"""The base class for hub layouts. The defaults suit quantile forecasts."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import numpy as np
import pandas as pd

from calibd.connectors.base import SourceError
from calibd.connectors.distributions import build_vectors
from calibd.connectors.hub import Source
from calibd.connectors.hub.horizons import HorizonOffset
from calibd.connectors.hub.observations import Observations, Series
from calibd.connectors.hub.tables import ArrowTable, FloatArray, format_day
from calibd.connectors.hub.tasks import SubmissionWindow, Task, format_season, get_day_end
from calibd.connectors.json_fields import InvalidRecord
from calibd.store.records import Kind, Question, to_json

# An axis, one vector per selected forecast, and the mask or slice that selects them.
type Vectors = tuple[str, FloatArray, Any]


@dataclass(frozen=True)
class TruthFiles:
    """The files that together hold one series of observations. `name` identifies their format."""

    name: str
    paths: Sequence[str]


class Layout:
    name: ClassVar[str]
    expected_truth: ClassVar[str]
    has_truth_settings: ClassVar[bool] = False  # whether it reads `truth_files` and `truth_columns`
    truth_overlaps: ClassVar[bool] = False  # whether several series may give one outcome

    def __init__(self, settings: Source) -> None:
        self.settings = settings
        self.notes: list[str] = []
        if (settings.truth_files or settings.truth_columns) and not self.has_truth_settings:
            raise SourceError(
                f"truth_files and truth_columns apply to hubverse hubs, and this is a {self.name} hub. "
                "Remove them."
            )

    def is_forecast(self, path: str) -> bool:
        raise NotImplementedError

    def select_forecast_rows(self, path: str, table: ArrowTable) -> tuple[ArrowTable, str]:
        """Return the task columns with `output_type_id` and `value`, and the `context` for `parse_task`."""
        raise NotImplementedError

    def parse_task(self, cells: Mapping[str, str], context: str) -> Task:
        """Return the task of a row, or raise `SkipRecord` or `InvalidRecord`."""
        raise NotImplementedError

    def get_window(self, task: Task) -> SubmissionWindow:
        raise NotImplementedError

    def get_season_end(self, task: Task) -> int:
        """Return the day on which a task without a date is due."""
        raise NotImplementedError

    def get_target_date(self, task: Task) -> int | None:
        return task.date

    def get_offset(self, task: Task) -> HorizonOffset | None:
        """Return None unless `task` has both a horizon and a target date, which could conflict."""
        return None

    def is_unreadable_forecast(self, path: str) -> bool:
        """Return whether `path` is named like a submission, but has an unsupported file type."""
        return False

    def build_option_vectors(self, task: Task, names: Sequence[str], values: FloatArray) -> Iterator[Vectors]:
        """Yield the vectors of categorical forecasts. `values` has a column for each of `names`."""
        raise NotImplementedError

    def find_truth_files(self, paths: Collection[str], versions: Mapping[str, int]) -> list[TruthFiles]:
        """Return the series of truth, the most trusted first. `versions` counts each path's commits."""
        raise NotImplementedError

    def rename_columns(self, name: str, table: ArrowTable) -> ArrowTable:
        """Rename the columns of a file in the series `name` to those that `parse_observations` reads."""
        return table

    def parse_observations(self, name: str, path: str, table: ArrowTable) -> Observations:
        raise NotImplementedError

    def align_tasks(self, series: Series, tasks: Sequence[Task]) -> Sequence[Task]:
        """Return `tasks` with the dates under which `series` has their observations."""
        return tasks

    def overrides(self, name: str, other: str) -> bool:
        """Return whether a value in the series `name` replaces that of the more trusted series `other`."""
        return False

    def build_outcomes(self, series: Series, tasks: Sequence[Task], now: int) -> pd.DataFrame:
        """Return the outcomes of `tasks`, in the format of `Series.get_history`."""
        return series.get_history(tasks)

    def get_scoring_rules(self, task: Task) -> dict[str, Any]:
        """Return the fields that scoring needs in the question's `spec`, besides the task's."""
        return {}

    def build_vectors(self, task: Task, names: Sequence[str], values: FloatArray) -> Iterator[Vectors]:
        if task.output == "pmf":
            yield from self.build_option_vectors(task, names, values)
            return
        try:
            axis, vectors = build_vectors(_get_kind(task), names, values)
        except ValueError as error:
            raise InvalidRecord(str(error)) from None
        yield axis, vectors, slice(None)

    def build_question(self, task: Task, location_name: str | None) -> Question:
        key, task = task.key, task._replace(date=self.get_target_date(task))
        opens_at, deadline, extended_deadline = self.get_window(task)
        closes_at = (extended_deadline or deadline) + self.settings.grace
        ends_at = get_day_end(self.get_season_end(task) if task.date is None else task.date)
        date = None if task.date is None else format_day(task.date)
        spec = {"horizon": task.horizon, "location": task.location, "round": format_day(task.round)}
        spec |= {"location_name": location_name} if location_name else {}
        return {
            "question": key,
            "kind": _get_kind(task),
            "title": task.format_title(location_name),
            "group": date or format_season(task.round),
            "target": task.target,
            "spec": to_json(
                {**spec, "date": date, "task": dict(task.extras), **self.get_scoring_rules(task)}
            ),
            "opened_at": opens_at,
            "due_at": max(deadline if extended_deadline else closes_at, ends_at),
            "closes_at": closes_at,
            "schedule": "declared",
        }


def _get_kind(task: Task) -> Kind:
    return "categorical" if task.output == "pmf" else cast("Kind", task.output)


def expand_to_options(names: Sequence[str], values: FloatArray, options: Sequence[str]) -> FloatArray:
    """Return `values` with a column for each of `options`. One that is not in `names` has probability 0."""
    expanded = np.zeros((len(values), len(options)))
    expanded[:, [options.index(name) for name in names]] = values
    return expanded
