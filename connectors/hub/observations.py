"""One series of observed values with every revision, built from the versions of its files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from calibd.connectors.hub.file_sources import FileChange
from calibd.connectors.hub.tables import (
    FloatArray,
    IntArray,
    InvalidFile,
    find_differences,
    find_run_starts,
    format_day,
)
from calibd.connectors.hub.tasks import NUMERIC_OUTPUTS, Task, format_season, get_day_end
from calibd.connectors.json_fields import InvalidRecord
from calibd.store.times import DAY, LATEST

NO_DAY = -(2**19)
UNDATED = LATEST  # the time of a value with no known publication time
_KEY_STRIDE = 2**20  # key = subject index * stride + day
_EXAMPLE_COUNT = 5  # of the invalid observations in one snapshot
_MAX_AS_OF_LAG_DAYS = 60  # the most by which one target's `as_of` may lag another's

# The task's cells, except the date, that identify an observation: ("target", "inc case"), ("location", "GM").
type ObservationSubject = tuple[tuple[str, str], ...]


@dataclass
class Observations:
    """One version of a file. Row i is about `subjects[subject[i]]`."""

    subjects: Sequence[ObservationSubject]
    subject: IntArray
    day: IntArray
    value: FloatArray  # NaN if missing
    rate: FloatArray | None = None
    labels: Sequence[str | None] | None = None  # each row's winning options, in place of its value
    as_of: IntArray | None = None
    is_complete: bool = False  # whether a row that this version lacks has been removed
    errors: list[InvalidRecord] = field(default_factory=list)  # of rejected rows


class Series:
    def __init__(self, name: str, as_of_lag: int = 0, undated_lag: int | None = None) -> None:
        self.name = name
        self.newest_time = 0  # the time of the last dated snapshot
        self.is_undated = False  # whether some snapshot has neither a commit nor an `as_of`
        # rejected in the latest snapshot that has them
        self._invalid_keys = np.zeros(0, dtype=np.int64)
        self._as_of_lag = as_of_lag
        self._undated_lag = undated_lag
        self._subjects: dict[ObservationSubject, int] = {}
        self._labels: dict[str, int] = {}
        self._first_change_at: int | None = None
        # The current state, sorted by key, and every change to it.
        self._keys = self._as_of = np.zeros(0, dtype=np.int64)
        self._values = np.zeros((0, 4))  # outcome, rate, label, and 1 if the row has been removed
        self._keys_by_path: dict[str, IntArray] = {}  # of complete files
        self._changes: list[tuple[IntArray, IntArray, FloatArray]] = []
        self._table: pd.DataFrame | None = None

    @property
    def columns(self) -> set[tuple[str, ...]]:
        return {tuple(name for name, _ in subject) for subject in self._subjects}

    def add(self, change: FileChange, observations: Observations) -> Iterator[InvalidRecord]:
        """Add a version of a file, and yield the errors of its rejected observations."""
        yield from observations.errors
        if not self._changes:
            self._first_change_at = change.time
        is_backfill = not change.is_exact_time or change.time == self._first_change_at
        subject_indices = [
            self._subjects.setdefault(subject, len(self._subjects)) for subject in observations.subjects
        ]
        keys = np.array(subject_indices, dtype=np.int64)[observations.subject] * _KEY_STRIDE + (
            observations.day - NO_DAY
        )
        as_of = np.full(len(keys), NO_DAY) if observations.as_of is None else observations.as_of
        values = np.full((len(keys), 4), np.nan)
        values[:, 0] = observations.value
        if observations.rate is not None:
            values[:, 1] = observations.rate
        if observations.labels:
            codes, labels = pd.factorize(np.array(observations.labels, dtype=object))
            label_codes = [self._labels.setdefault(label, len(self._labels)) for label in labels]
            values[codes >= 0, 0] = np.nan
            values[:, 2] = np.array([*label_codes, np.nan])[codes]
        oldest = NO_DAY if is_backfill else self._as_of.max(initial=NO_DAY) - _MAX_AS_OF_LAG_DAYS
        rows = np.flatnonzero((as_of >= oldest) | (as_of == NO_DAY))
        rows = rows[np.lexsort((keys[rows], as_of[rows]))]
        for part in np.split(rows, np.flatnonzero(find_run_starts(as_of[rows])))[1:]:
            day = int(as_of[part[0]])
            part = part[find_run_starts(keys[part], values[part, 0], values[part, 2])]
            is_invalid = np.zeros(len(part), dtype=bool)
            for reason, has_error in find_invalid_rows(values[part, 0], keys[part]).items():
                yield self._build_error(reason, np.unique(keys[part[has_error]]), day)
                is_invalid |= has_error
            if len(self._invalid_keys) or is_invalid.any():
                absent_keys = np.setdiff1d(self._invalid_keys, keys[part])
                self._invalid_keys = np.union1d(absent_keys, keys[part[is_invalid]])
            if len(part := part[~is_invalid]):
                self._apply_snapshot(
                    keys[part], values[part], day, self._get_publication_time(change, day, is_backfill)
                )
        if observations.is_complete:
            self._mark_removed(change, np.unique(keys))

    def _mark_removed(self, change: FileChange, keys: IntArray) -> None:
        """Flag the rows that the file's previous version had and no file has now. They keep their values."""
        removed = np.intersect1d(self._keys_by_path.get(change.path, keys[:0]), self._keys)
        self._keys_by_path[change.path] = keys
        if len(removed := np.setdiff1d(removed, np.concatenate([*self._keys_by_path.values()]))):
            values = self._values[self._keys.searchsorted(removed)]
            values[:, 3] = 1
            self._apply_snapshot(
                removed, values, NO_DAY, self._get_publication_time(change, NO_DAY, is_backfill=False)
            )

    def _get_publication_time(self, change: FileChange, as_of: int, is_backfill: bool) -> int:
        """Return the snapshot's commit time. Only `as_of` can date snapshots from before the first commit."""
        committed_at = UNDATED if change.time is None else change.time
        if as_of == NO_DAY:
            return committed_at
        stated_at = get_day_end(as_of) + self._as_of_lag
        if (as_of - 1) * DAY > committed_at:
            return stated_at
        return min(stated_at, committed_at) if is_backfill else committed_at

    def _build_error(self, reason: str, keys: IntArray, as_of: int) -> InvalidFile:
        subjects, examples = list(self._subjects), []
        for key in keys[:_EXAMPLE_COUNT].tolist():
            subject_index, day = divmod(key, _KEY_STRIDE)
            cells = [value for _, value in subjects[subject_index]]
            examples.append(", ".join([*cells, format_day(day + NO_DAY)] if day else cells))
        examples += [f"and {len(keys) - _EXAMPLE_COUNT:,} more"] if len(keys) > _EXAMPLE_COUNT else []
        examples += [f"as_of {format_day(as_of)}"] if as_of != NO_DAY else []
        return InvalidFile(reason, "; ".join(examples))

    def _apply_snapshot(self, keys: IntArray, values: FloatArray, as_of: int, time: int) -> None:
        """Update the current values. Rows that the snapshot omits are unchanged."""
        if len(new_keys := keys[~np.isin(keys, self._keys, assume_unique=True)]):
            indices = np.searchsorted(self._keys, new_keys)
            self._keys = np.insert(self._keys, indices, new_keys)
            self._as_of = np.insert(self._as_of, indices, NO_DAY)
            self._values = np.insert(self._values, indices, np.nan, axis=0)
        indices = np.searchsorted(self._keys, keys)
        is_current = (self._as_of[indices] <= as_of) | (as_of == NO_DAY)
        is_changed = is_current & find_differences(self._values[indices], values).any(axis=1)
        self._as_of[indices[is_current]] = as_of
        self._values[indices[is_changed]] = values[is_changed]
        times = np.full(is_changed.sum(), time)
        if time == UNDATED and self._undated_lag is not None:
            day = keys[is_changed] % _KEY_STRIDE + NO_DAY
            times = np.where(day == NO_DAY, UNDATED, (day + 1) * DAY - 1 + self._undated_lag)
        self.is_undated |= time == UNDATED
        self.newest_time = max(self.newest_time, time if time != UNDATED else 0)
        self._changes.append((keys[is_changed], times, values[is_changed]))
        self._table = None

    def get_history(self, tasks: Sequence[Task]) -> pd.DataFrame:
        """Return ordered revisions: `task` (an index), `time`, `outcome`, `rate`, `label`, `is_removed`."""
        if self._table is None:
            empty = (self._keys[:0], self._keys[:0], self._values[:0])
            keys, times, values = map(np.concatenate, zip(empty, *self._changes, strict=True))
            codes = np.nan_to_num(values[:, 2], nan=-1).astype(np.int64)
            labels = pd.array([*self._labels, None], dtype="str")[codes]
            cells = {"time": times, "outcome": values[:, 0], "rate": values[:, 1], "label": labels}
            cells["is_removed"] = values[:, 3] == 1
            self._table = pd.DataFrame({"key": keys, **cells}).sort_values("key", kind="stable")
        task_keys = self._find_keys(tasks)
        first, last = (np.searchsorted(self._table["key"], task_keys, side) for side in ("left", "right"))
        task_indices = np.repeat(np.arange(len(tasks)), last - first)
        rows = (
            first[task_indices] + np.arange(len(task_indices)) - np.searchsorted(task_indices, task_indices)
        )
        return self._table.iloc[rows].drop(columns="key").assign(task=task_indices).reset_index(drop=True)

    def find_invalid_tasks(self, tasks: Sequence[Task]) -> NDArray[np.bool_]:
        """Return a mask of the tasks whose latest observation is invalid."""
        if not len(self._invalid_keys):
            return np.zeros(len(tasks), dtype=bool)
        return np.isin(self._find_keys(tasks), self._invalid_keys)

    def find_days(self, tasks: Sequence[Task], day_counts: Sequence[int]) -> list[list[int]]:
        """Return, for each task, the observed days among the `day_counts` days that start on its date."""
        keys, starts = np.union1d(self._keys, self._invalid_keys), self._find_keys(tasks)
        firsts, ends = (
            keys.searchsorted(starts),
            keys.searchsorted(starts + np.where(starts < 0, 0, day_counts)),
        )
        return [
            [day + NO_DAY for day in (keys[first:end] % _KEY_STRIDE).tolist() if day]
            for first, end in zip(firsts, ends, strict=True)
        ]

    def _find_keys(self, tasks: Sequence[Task]) -> IntArray:
        """Return each task's key, or -1 if its subject is not in the series."""
        column_sets = sorted(self.columns, key=len, reverse=True)
        has_dates = bool((self._keys % _KEY_STRIDE).any())
        return np.array([self._find_key(task, column_sets, has_dates) for task in tasks], dtype=np.int64)

    def _find_key(self, task: Task, column_sets: Sequence[tuple[str, ...]], has_dates: bool) -> int:
        cells = get_subject_cells(task)
        outputs = dict.fromkeys([task.output, *NUMERIC_OUTPUTS * (task.output != "pmf")])
        for output, names in product(outputs, column_sets):
            cells["output"] = output
            subject_index = self._subjects.get(tuple((name, cells.get(name, "")) for name in names))
            if subject_index is not None:
                is_implied = not has_dates and "round" in names and "horizon" in names
                return subject_index * _KEY_STRIDE + (
                    0 if task.date is None or is_implied else task.date - NO_DAY
                )
        return -1


def find_invalid_rows(values: FloatArray, *keys: IntArray) -> dict[str, NDArray[np.bool_]]:
    """Return a row mask for each error that occurs. Rows must be distinct, and sorted by `keys`."""
    is_repeat = ~find_run_starts(*keys)
    errors = {
        "truth has two values for one observation": is_repeat | np.roll(is_repeat, -1),
        "truth has a value that is not a number": np.isinf(values),
    }
    return {reason: has_error for reason, has_error in errors.items() if has_error.any()}


def get_subject_cells(task: Task) -> dict[str, str]:
    return {
        **dict(task.extras),
        "target": task.target,
        "location": task.location,
        "round": format_day(task.round),
        "horizon": "" if task.horizon is None else str(task.horizon),
        "output": task.output,
        "season": format_season(task.round),
    }
