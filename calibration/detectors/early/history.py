"""One subject's series over complete UTC days, and the daily counts of their updates."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import pandas as pd

from calibd.calibration.arrays.hashing import hash_rows
from calibd.calibration.arrays.table import DAY, NEVER, Array, Runs, Table
from calibd.calibration.detectors.early.features import MIN_PROBABILITY, compute_log_odds
from calibd.calibration.detectors.early.series import hash_closings, hash_entries, unpack_points

MOVE_BIN_WIDTH, MOVE_BIN_COUNT = 0.05, 61  # in log-odds; the last bin has no upper edge
MIN_DAYS_BEFORE_DUE = 7  # later moves are large by nature
MAX_UPDATE_INTERVAL = 30  # days
MIN_LARGE_MOVE = 0.3  # in log-odds
_SUM_NAMES = ("unchanged", "rises", "falls", "count", "intervals", "move_count")
_POINT_COLUMNS = ("question", "entered_at", "due_day", "closed_day", "outcome", "point_count", "points")
_POINTS_PER_CHUNK = 1 << 17


class SeriesHistory:
    """The series from the time `start` on, over the days that ended by `until`.

    A day index counts from `first_day`. Daily arrays have `day_count` rows.
    """

    def __init__(self, series: Table, start: int | None, until: int) -> None:
        self.series = series
        self.start = -NEVER if start is None else start
        self.first_day = max(int(series.entered_at.min()), self.start) // DAY
        self.day_count = max(until // DAY - self.first_day, 0)
        self._update_sums = np.zeros((0, len(_SUM_NAMES) + MOVE_BIN_COUNT), dtype=np.int32)

    def resume(self, previous: SeriesHistory) -> int:
        """Reuse the sums of `previous` for the leading days whose facts are equal, and return their count."""
        if (self.start, self.first_day) != (previous.start, previous.first_day):
            return 0
        day_count = min(self.day_count, previous.day_count)
        old, new = previous.series, self.series
        if not np.array_equal(old.checksum, new.checksum):
            removed = old[~pd.Index(old.checksum).isin(new.checksum)]
            added = new[~pd.Index(new.checksum).isin(old.checksum)]
            differs = self._hash_days(removed, day_count) != self._hash_days(added, day_count)
            day_count = int(np.flatnonzero(differs).min(initial=day_count))
        self._update_sums = previous._update_sums[:day_count]
        return day_count

    def _hash_days(self, series: Table, day_count: int) -> Array:
        """Return a checksum of each day's points and outcomes. Day 0 includes all earlier days."""
        points = unpack_points(series)
        point_hashes = hash_rows(hash_entries(series)[points.row], points.probability.view(np.int32))
        checksums = np.zeros(day_count + 1, dtype=np.int64)
        for days, hashes in ((points.day, point_hashes), (series.closed_day, hash_closings(series))):
            np.add.at(checksums, np.clip(days - self.first_day, 0, day_count), hashes)
        return checksums[:day_count]

    @cached_property
    def leading_rows(self) -> Array:
        """The row of each group's first series, in order of entry. Its other series depend on that one."""
        series = self.series
        order = series.entered_at.argsort(kind="stable")
        entries = Runs(series.entered_at[order])
        if len(entries) < len(order):  # sorting only the ties by `seed` is several times faster
            is_tied = entries.repeat_per_row(entries.lengths > 1)
            tied = order[is_tied]
            order[is_tied] = tied[np.lexsort((series.seed[tied], series.entered_at[tied]))]
        groups = np.sort(series.group)
        if (groups[1:] != groups[:-1]).all():
            return order
        return order[~pd.Index(series.group[order]).duplicated()]

    def iter_points(self, from_index: int, rows: Array | None = None) -> Iterator[tuple[Table, Table]]:
        """Yield (series, points) in chunks, for the series in `rows` with a point from `from_index` on.

        `day` is a day index. Only points between `start` and the end of the last day are included.
        """
        is_active = self.series.last_day >= self.first_day + max(from_index, 0)
        rows = np.flatnonzero(is_active) if rows is None else rows[is_active[rows]]
        chunks = Runs(self.series.point_count[rows].cumsum() // _POINTS_PER_CHUNK)
        all_series = self.series.select_columns(*_POINT_COLUMNS)
        for begin, end in zip(*chunks.bounds, strict=True):
            series = all_series[rows[begin:end]]
            points = unpack_points(series)
            is_included = points.day < self.first_day + self.day_count
            if (is_earlier := series.entered_at < self.start).any():
                is_included &= ~is_earlier[points.row] | (points.day >= -(-self.start // DAY))
            yield series, points.assign(day=points.day - self.first_day)[is_included]

    def iter_updates(self, from_index: int) -> Iterator[Table]:
        """Yield the `question`, `day`, `interval` and `move` of each update from the day `from_index` on.

        `move` is the change in log-odds, or NaN if the forecast was near certain or nearly due.
        """
        for series, points in self.iter_points(from_index):
            is_first, intervals = points.runs("row").is_start, points.day.astype(np.int64)
            intervals[1:] -= points.day[:-1]
            intervals[is_first] = 1
            rows = (~is_first & (points.day >= from_index)).nonzero()[0]
            before, day, series_rows = points.probability[rows - 1], points.day[rows], points.row[rows]
            move = compute_log_odds(points.probability[rows]) - compute_log_odds(before)
            # News accumulates over a weekend or an outage, and its variance grows with the time.
            previous_rows = rows - 1
            interval, previous_interval = intervals[rows], intervals[previous_rows]
            stretch = np.maximum(interval / previous_interval, 1)
            move = move / np.sqrt(stretch)
            is_counted = (before > MIN_PROBABILITY) & (before < 1 - MIN_PROBABILITY)
            is_counted &= series.due_day[series_rows] - self.first_day - day > MIN_DAYS_BEFORE_DUE
            yield Table(
                question=series.question[series_rows],
                day=day,
                interval=intervals[rows],
                move=np.where(is_counted, move, np.nan),
            )

    @cached_property
    def updates(self) -> Table:
        """By day: the updates' `count` and total `intervals`, and a histogram of the sizes of their `moves`.

        `unchanged` counts the moves of 0, and `rises` and `falls` those of at least `MIN_LARGE_MOVE`.
        `move_count` is the histogram's total.
        """
        start = len(self._update_sums)
        sums = np.zeros((self.day_count, len(_SUM_NAMES) + MOVE_BIN_COUNT), dtype=np.int32)
        sums[:start] = self._update_sums
        for updates in self.iter_updates(start) if start < self.day_count else ():
            days, is_move = updates.day - start, ~np.isnan(updates.move)
            move_days, moves, new_count = days[is_move], updates.move[is_move], self.day_count - start
            bins = np.minimum(np.abs(moves) / MOVE_BIN_WIDTH, MOVE_BIN_COUNT - 1).astype(np.int64)
            cells = np.bincount(move_days * MOVE_BIN_COUNT + bins, minlength=new_count * MOVE_BIN_COUNT)
            masks = (moves == 0, moves >= MIN_LARGE_MOVE, moves <= -MIN_LARGE_MOVE)
            columns = [
                *(np.bincount(move_days[mask], minlength=new_count) for mask in masks),
                np.bincount(days, minlength=new_count),
                np.bincount(days, np.minimum(updates.interval, MAX_UPDATE_INTERVAL), new_count),
                np.bincount(move_days, minlength=new_count),
            ]
            sums[start:, : len(columns)] += np.array(columns, dtype=np.int32).T
            sums[start:, len(columns) :] += cells.reshape(-1, MOVE_BIN_COUNT)
        self._update_sums = sums
        return Table(moves=sums[:, len(_SUM_NAMES) :], **dict(zip(_SUM_NAMES, sums.T, strict=False)))

    @cached_property
    def has_updates(self) -> Array:
        """By day: whether any forecast has been updated so far."""
        if self.series.point_count.max() == 1:  # saves the daily histograms
            return np.zeros(self.day_count, dtype=bool)
        return np.asarray(self.updates.count.cumsum() > 0)

    def sum_by_day(self, days: Array, values: Array | None = None) -> Array:
        """Return the sum of `values`, or else the number of `days`, for each day index."""
        return np.bincount(days, values, minlength=self.day_count)

    def get_time(self, day_index: int) -> int:
        return (self.first_day + day_index) * DAY


def sum_window(values: Array, length: int, lag: int = 0) -> Array:
    """Return, for each day, the sum of `values` over the `length` days that end `lag` days before it."""
    padding = np.zeros((length + lag, *values.shape[1:]), dtype=np.int64)
    totals = np.concatenate([padding, values.cumsum(axis=0)])
    row_count = len(values)
    ends, starts = totals[length:][:row_count], totals[:row_count]
    return np.asarray(ends - starts)
