"""Estimate how much news the groups share, so that bets can be tempered by it.

A question's error is the sum of its steps: the changes of its forecast, and last the step to its outcome.
If groups are independent, the square of a week's summed steps averages their sum of squares. The ratio of
the two is the variance inflation φ. Raising a day's return to 1/φ restores a mean of about 1.
"""

from weakref import WeakValueDictionary

import numpy as np

from calibd.calibration.arrays.table import DAY, Array
from calibd.calibration.detectors.bet_index import BetIndex, DailyValues
from calibd.calibration.scoring.weekly_steps import WEEK_COUNT, get_step_columns

PERIOD_DAYS = 28  # φ is constant within each period of this length
WINDOW_DAYS = 730
MIN_WEEKS = 10
MIN_GROUPS = 100
MIN_Z_SCORE = 2.5  # φ is 1 unless its estimate exceeds 1 by this many standard errors
_LAG_WEEKS = 2  # adjacent weeks share the news of forecasts that are updated weekly
_WINSOR_QUANTILE, _WINSORIZED_MEAN = 0.9, 0.832  # the mean of χ²(1), capped at that quantile


def estimate_inflation(sums: Array, squares: Array) -> float:
    """Return φ from the `sums` of each week's steps, and the sums of their `squares`.

    A fault must not temper its own evidence. Differences between weeks remove a steady bias, and
    winsorizing removes the jump of a deployment.
    """
    differences, weights = (
        sums[_LAG_WEEKS:] - sums[:-_LAG_WEEKS],
        squares[_LAG_WEEKS:] + squares[:-_LAG_WEEKS],
    )
    has_steps = weights > 1e-6
    differences, weights = differences[has_steps], weights[has_steps]
    week_count = weights.sum() ** 2 / max(weights @ weights, 1e-12)
    if week_count < MIN_WEEKS:
        return 1
    ratios = differences**2 / weights
    order = ratios.argsort()
    cumulative = weights[order].cumsum()
    cap_position = cumulative.searchsorted(_WINSOR_QUANTILE * cumulative[-1])
    cap_index = order[cap_position]
    cap = ratios[cap_index]
    inflation = float(np.minimum(ratios, cap) @ weights / cumulative[-1]) / _WINSORIZED_MEAN
    return inflation if inflation > 1 + MIN_Z_SCORE * (3 / week_count) ** 0.5 else 1


class Dependence:
    """The φ of each due day, from the questions that were due over `grace` before its period began.

    Those are always settled, so a day's φ does not depend on any outcome that is still awaited.
    """

    def __init__(self, bet_index: BetIndex, grace: int) -> None:
        self._bet_index = bet_index
        self._daily = DailyValues(bet_index, 2 * WEEK_COUNT + 1, self._sum_steps)
        periods = bet_index.days // PERIOD_DAYS * PERIOD_DAYS
        self._window_end_days = periods - grace // DAY - 1
        self._window_ends = bet_index.days.searchsorted(self._window_end_days)
        self._valid_count = 0
        self.changes: list[int] = []  # the first day index of each change of `inflation`
        self.inflation = np.ones(len(periods))

    def resume(self, previous: Dependence, day_count: int) -> None:
        if len(self._bet_index.bets) < MIN_GROUPS:
            if (previous.inflation[:day_count] != 1).any():
                self.changes.append(0)
            return
        self._daily.resume(previous._daily, day_count)
        self.inflation[:day_count] = previous.inflation[:day_count]
        if previous._valid_count < day_count:
            self._valid_count = previous._valid_count
        elif day_count:  # the rest of the last period has the same window
            self._valid_count = self._find_period_end(day_count - 1)
            self.inflation[day_count : self._valid_count] = self.inflation[day_count - 1]

    def refresh(self, day_count: int) -> None:
        """Update the first `day_count` days."""
        if not day_count or len(self._bet_index.bets) < MIN_GROUPS:
            return
        required_count = int(self._window_ends[day_count - 1])
        if (stale := self._daily.refresh(required_count)) < required_count:
            self._valid_count = min(self._valid_count, int(self._window_ends.searchsorted(stale, "right")))
        while (start := self._valid_count) < day_count:
            end = self._find_period_end(start)
            inflation = self._estimate_for_day(start)
            if (self.inflation[start:end] != inflation).any():
                self.changes.append(start)
            self.inflation[start:end], self._valid_count = inflation, end

    def _find_period_end(self, day_index: int) -> int:
        return int(self._window_end_days.searchsorted(self._window_end_days[day_index], "right"))

    def _estimate_for_day(self, day_index: int) -> float:
        days = self._bet_index.days
        window = slice(
            days.searchsorted(self._window_end_days[day_index] - WINDOW_DAYS), self._window_ends[day_index]
        )
        values = self._daily.values[window]
        if values[:, -1].sum() < MIN_GROUPS:
            return 1
        due_weeks = days[window][self._daily.filled[window]] // 7
        values = values[self._daily.filled[window]]
        weeks = (due_weeks - due_weeks[0])[:, None] + np.arange(WEEK_COUNT)[::-1]
        sums, squares = (np.bincount(weeks.ravel(), part.ravel()) for part in np.hsplit(values[:, :-1], 2))
        return estimate_inflation(sums, squares)

    def _sum_steps(self, rows: Array) -> tuple[Array, Array]:
        """Return each day's sums of its groups' mean steps by week, of their squares, and its group count."""
        bets = self._bet_index.bets
        rows = rows[~np.isnan(bets.own_outcome[rows])]
        steps = self._bet_index.get_steps(rows).astype(np.float64)
        columns = get_step_columns(bets.due_at[rows], bets.cutoff[rows])
        steps[np.arange(len(rows)), columns] += bets.own_outcome[rows] - bets.latest[rows]
        groups, days, day_indices = self._bet_index.group_by_day(rows)
        means = groups.sum(steps) / groups.lengths[:, None]
        return day_indices, np.column_stack([days.sum(means), days.sum(means**2), days.lengths])


# An entry references its `BetIndex`, so the id cannot be reused while the entry exists.
_shared_dependences = WeakValueDictionary[tuple[int, int], Dependence]()


def get_shared_dependence(bet_index: BetIndex, grace: int) -> Dependence:
    """Return the one `Dependence` of all the detectors on `bet_index`."""
    key = id(bet_index), grace
    if (dependence := _shared_dependences.get(key)) is None:
        dependence = _shared_dependences[key] = Dependence(bet_index, grace)
    return dependence
