"""The Shiryaev–Roberts recursion in calendar time, which every detector on outcomes uses.

See Shin, Ramdas and Rinaldo, "E-detectors". Each bet's wealth R increases by the elapsed years, and is
multiplied by each due day's return. If no return exceeds 1 on average, the expected mean of R is at most the
number of years monitored. False alarms at a threshold of N are therefore at least N years apart on average.
"""

import math
from bisect import bisect_left

import numpy as np

from calibd.calibration.arrays.table import Array

DAYS_PER_YEAR = 365.25
MAX_DAYS_CREDITED = 7  # a long pause must not raise the level to near the threshold
CLEAR_LEVEL = 0.1  # the level below which an alarm clears
MAX_LEVEL = 100  # caps the wealth, so that an alarm can clear after its fault is fixed
NO_DAY = -(10**7)
MIN_LOG_RETURN = -600


def temper_returns(log_returns: Array, inflation: Array, day_cap: float) -> Array:
    """Return each day's `log_returns`, divided by its variance `inflation` and capped at `day_cap`."""
    tempered = log_returns / inflation[:, None]
    floored, log_cap = np.maximum(tempered, MIN_LOG_RETURN), math.log(day_cap)
    capped: Array = np.minimum(floored, log_cap)
    return capped


def count_credited_days(days: Array, last_day: int) -> Array:
    """Return the days since the previous one of `days`, the first of which follows `last_day`."""
    previous_days = np.append(last_day, days[:-1])
    gaps = days - previous_days
    return np.asarray(np.minimum(gaps, MAX_DAYS_CREDITED))


def accumulate_wealth(wealth: Array, last_day: int, days: Array, log_returns: Array, cap: float) -> Array:
    """Return a row of wealth after each of `days`, starting from the `wealth` after `last_day`."""
    path = np.exp(log_returns)
    for row, day in zip(path, days.tolist(), strict=True):
        row *= wealth + min(day - last_day, MAX_DAYS_CREDITED) / DAYS_PER_YEAR
        wealth, last_day = np.minimum(row, cap, out=row), day
    return np.asarray(path)


def can_reach(wealth: Array, log_returns: Array, threshold: float) -> bool:
    """Return false if the mean of `wealth` stays below `threshold` throughout `log_returns`.

    This upper bound gives all the credited years the best run of returns, and needs no loop over the days.
    """
    totals = log_returns.cumsum(axis=0)
    troughs = np.minimum.accumulate(np.minimum(totals, 0))
    gains = np.minimum((totals - troughs).max(axis=0), -MIN_LOG_RETURN)
    capital = wealth + len(log_returns) * MAX_DAYS_CREDITED / DAYS_PER_YEAR
    return bool(capital @ np.exp(gains) >= 0.999 * threshold * len(wealth))  # with a margin for rounding


def is_firing_at(level: float, was_firing: bool) -> bool:
    return level >= (CLEAR_LEVEL if was_firing else 1)


def find_best_run(log_returns: Array) -> int:
    """Return the index from which one bet's `log_returns` have the largest sum."""
    return len(log_returns) - 1 - int(log_returns[::-1].cumsum().argmax())


class WealthPath:
    """The wealth after each due day with a bet."""

    def __init__(self, bet_count: int, threshold: float, max_level: float = MAX_LEVEL) -> None:
        self._threshold, self._cap = threshold, max_level * threshold
        self._days = [NO_DAY]
        self._states: list[tuple[Array, float, bool]] = [(np.zeros(bet_count), 0.0, False)]

    @property
    def level(self) -> float:
        return self._states[-1][1]

    @property
    def is_firing(self) -> bool:
        return self._states[-1][2]

    @property
    def last_day(self) -> int:
        """The last due day with a bet, or `NO_DAY`."""
        return self._days[-1]

    def resume(self, previous: WealthPath) -> None:
        self._days, self._states = previous._days.copy(), previous._states.copy()

    def truncate(self, day: int) -> None:
        """Discard the wealth of `day` and all later days."""
        count = max(bisect_left(self._days, day), 1)
        del self._days[count:], self._states[count:]

    def extend(self, days: Array, log_returns: Array) -> None:
        wealth, is_firing = self._accumulate(days, log_returns), self.is_firing
        self._days += days.tolist()
        for row, level in zip(wealth, self._compute_levels(wealth).tolist(), strict=True):
            is_firing = is_firing_at(level, is_firing)
            self._states.append((row, level, is_firing))

    def can_fire(self, log_returns: Array) -> bool:
        """Return false if no level reaches 1 on later days with `log_returns`."""
        return len(log_returns) > 0 and can_reach(self._states[-1][0], log_returns, self._threshold)

    def project_levels(self, days: Array, log_returns: Array) -> Array:
        """Return the level after each of the later `days`, without storing them."""
        return self._compute_levels(self._accumulate(days, log_returns))

    def _accumulate(self, days: Array, log_returns: Array) -> Array:
        return accumulate_wealth(self._states[-1][0], self.last_day, days, log_returns, self._cap)

    def _compute_levels(self, wealth: Array) -> Array:
        return np.asarray(wealth.sum(axis=1) / wealth.shape[1] / self._threshold)
