"""One subject's bets indexed by due day, and a cache of values that are computed per due day."""

from bisect import bisect_left
from collections.abc import Callable
from weakref import WeakMethod

import numpy as np

from calibd.calibration.arrays.table import DAY, NEVER, Array, Runs, Table
from calibd.calibration.model.reasons import ExclusionReason

_RETURN_COLUMNS = ("if_yes", "if_no")
_UNSORTED_COLUMNS = {*_RETURN_COLUMNS, "steps", "unit", "target", "kind", "entered_at", "state", "outcome"}
_ROWS_PER_BLOCK = 8192
_WINDOW_MARGIN = 768  # the rows that a `RowWindow` holds on each side of the requested one


class ChangeReader:
    """Reads a growing list that has the first affected day index of each change."""

    def __init__(self, changes: list[int]) -> None:
        self._changes, self._read_count = changes, len(changes)

    def pop_first_index(self) -> int:
        """Return the lowest day index that changed since the last call, or `NEVER`."""
        if (start := self._read_count) == len(self._changes):
            return NEVER
        self._read_count = len(self._changes)
        return min(self._changes[start:])


class BetIndex:
    """Bets sorted by due day. A day index is a position in `days`, and a row is a position in `bets`.

    A replay holds every version of each bet, and selects the current versions with `revise`.
    """

    def __init__(self, bets: Table, *, active: bool = True) -> None:
        self._returns = bets.select_columns(*_RETURN_COLUMNS)  # unsorted: they are wide, and few may be read
        self._steps = bets.steps
        bets = bets.select_columns(*bets.columns.keys() - _UNSORTED_COLUMNS).assign(
            day=bets.due_at // DAY, row=np.arange(len(bets))
        )
        bets = bets.sorted_by("day", "group", "question")
        self._day_runs = bets.runs("day")
        self.days = bets.day[self._day_runs.starts]
        self._day_list: list[int] = self.days.tolist()  # `bisect` is faster than NumPy on one value
        self.bets = bets.assign(day_index=self._day_runs.repeat_per_row(np.arange(len(self.days))))
        self.active = np.full(len(bets), active)
        self.is_awaited = bets.own_state == ExclusionReason.UNRESOLVED
        self.as_of = self.expired_until = -NEVER  # the suite's time, and that time less the grace period
        self.revisions = np.zeros(len(self.days), dtype=np.int64)
        self.changes: list[int] = []  # the first day index of each revision
        self._last_grouping: tuple[bytes, tuple[Runs, Runs, Array]] | None = None
        self._sorted_index = np.empty(len(bets), dtype=np.int64)
        self._sorted_index[bets.row] = np.arange(len(bets))

    def get_returns(self, rows: Array) -> Table:
        """Return the `if_yes` and `if_no` columns of `rows`."""
        return self._returns[self.bets.row[rows]]

    def get_steps(self, rows: Array) -> Array:
        return np.asarray(self._steps[self.bets.row[rows]])

    def revise(self, *, retire: Array, activate: Array) -> None:
        """Deactivate and activate bets. Both arrays index the table that the constructor received."""
        for rows, active in ((activate, True), (retire, False)):
            if len(rows):
                sorted_rows = self._sorted_index[rows]
                day_indices = self.bets.day_index[sorted_rows]
                self.active[sorted_rows] = active
                self.revisions[day_indices] += 1
                self.changes.append(int(day_indices.min()))

    def split_into_blocks(self, day_indices: Array) -> list[Array]:
        """Split the ascending `day_indices` into blocks whose returns fit in the CPU cache."""
        if self._day_runs.ends[day_indices[-1]] - self._day_runs.starts[day_indices[0]] < _ROWS_PER_BLOCK:
            return [day_indices]
        block = self._day_runs.lengths[day_indices].cumsum() // _ROWS_PER_BLOCK
        return np.split(day_indices, Runs(block).starts[1:])

    def count_days_ended_by(self, until: int) -> int:
        """Return the number of due days that ended by `until`."""
        return bisect_left(self._day_list, until // DAY)

    def count_elapsed_days(self) -> int:
        """Return the number of due days that have ended, whether or not the watermark has passed them."""
        return self.count_days_ended_by(self.as_of + 1)

    def count_expired_days(self) -> int:
        """Return the number of due days whose outcomes are no longer awaited."""
        return self.count_days_ended_by(self.expired_until + 1)

    def get_active_rows(self, day_indices: Array) -> Array:
        """Return the active rows of the ascending `day_indices`."""
        if len(day_indices) and day_indices[-1] - day_indices[0] == len(day_indices) - 1:
            start = self._day_runs.starts[day_indices[0]]
            last_day_index = day_indices[-1]
            end_row = self._day_runs.ends[last_day_index]
            is_active = self.active[start:end_row]
            return np.asarray(is_active.nonzero()[0] + start)
        lengths = self._day_runs.lengths[day_indices]
        offsets = (self._day_runs.ends[day_indices] - lengths.cumsum()).repeat(lengths)
        rows = offsets + np.arange(len(offsets))
        return np.asarray(rows[self.active[rows]])

    def group_by_day(self, rows: Array) -> tuple[Runs, Runs, Array]:
        """Return the runs of `rows` by group, the runs of those groups by day, and each day's index."""
        # Successive detectors mostly group the same rows.
        if self._last_grouping and self._last_grouping[0] == rows.tobytes():
            return self._last_grouping[1]
        day_index = self.bets.day_index[rows]
        groups = Runs(day_index, self.bets.group[rows])
        day_index = day_index[groups.starts]
        days = Runs(day_index)
        grouping = groups, days, day_index[days.starts]
        self._last_grouping = (rows.tobytes(), grouping) if len(rows) < _ROWS_PER_BLOCK else None
        return grouping

    def compute_weights(self, rows: Array, day_cap: float) -> Array:
        """Return weights under which a group counts once, and a day as at most `day_cap` groups."""
        groups, days, _ = self.group_by_day(rows)
        return groups.repeat_per_row(
            days.repeat_per_row(np.minimum(day_cap / days.lengths, 1)) / groups.lengths
        )


class DailyValues:
    """A row of `width` values per due day, computed on first use and again after a revision.

    `compute` is a bound method that maps the active rows of some days to their day indices and values.
    """

    def __init__(
        self, bet_index: BetIndex, width: int, compute: Callable[[Array], tuple[Array, Array]]
    ) -> None:
        self._bet_index = bet_index
        # The owner of `compute` references this object, and a cycle would keep old bets in memory.
        self._compute = WeakMethod(compute)
        self._computed_revisions = np.full(len(bet_index.days), -1)
        self._changes = ChangeReader(bet_index.changes)
        self._valid_count = 0  # of the leading days, apart from unread changes
        self.values = np.zeros((len(bet_index.days), width))
        self.filled = np.zeros(len(bet_index.days), dtype=bool)

    def resume(self, previous: DailyValues, day_count: int) -> None:
        """Copy the first `day_count` days from `previous`, whose bets on those days are identical."""
        self._valid_count = 0
        current = previous._computed_revisions[:day_count] == previous._bet_index.revisions[:day_count]
        self._computed_revisions[:day_count] = np.where(current, self._bet_index.revisions[:day_count], -1)
        self.values[:day_count], self.filled[:day_count] = (
            previous.values[:day_count],
            previous.filled[:day_count],
        )

    def invalidate_from(self, start: int) -> None:
        self._computed_revisions[start:] = -1
        self._valid_count = min(self._valid_count, start)

    def refresh(self, day_count: int) -> int:
        """Update the first `day_count` days. Return the first stale index, or `day_count`."""
        self._valid_count = start = min(self._valid_count, self._changes.pop_first_index())
        if start >= day_count:
            return day_count
        self._valid_count = day_count
        is_stale = self._computed_revisions[start:day_count] != self._bet_index.revisions[start:day_count]
        stale = start + is_stale.nonzero()[0]
        if not len(stale):
            return day_count
        self._computed_revisions[stale] = self._bet_index.revisions[stale]
        self.values[stale], self.filled[stale] = 0, False
        compute = self._compute()
        assert compute
        for block in self._bet_index.split_into_blocks(stale):
            if len(rows := self._bet_index.get_active_rows(block)):
                day_indices, values = compute(rows)
                self.values[day_indices], self.filled[day_indices] = values, True
        return int(stale[0])


class RowWindow:
    """Caches values per row around the rows last requested, since a replay requests a few at a time.

    `compute` is a bound method that maps rows, active or not, to their values.
    """

    def __init__(self, bet_index: BetIndex, compute: Callable[[Array], Array]) -> None:
        self._bet_index, self._compute = bet_index, WeakMethod(compute)
        self.clear()

    def clear(self) -> None:
        self._start, self._values = 0, np.zeros(0)

    def get_values(self, rows: Array) -> Array:
        """Return the values of `rows`, which are ascending and not empty."""
        compute, first, last = self._compute(), int(rows[0]), int(rows[-1])
        assert compute
        is_replay = len(self._bet_index.changes) > 1
        if is_replay and last >= self._start + len(self._values) and last - first < _WINDOW_MARGIN:
            self._start = max(last - _WINDOW_MARGIN, 0)
            end = min(last + _WINDOW_MARGIN, len(self._bet_index.active))
            self._values = compute(np.arange(self._start, end))
        if self._start <= first and last < self._start + len(self._values):
            return np.asarray(self._values[rows - self._start])
        return compute(rows)
