"""An e-detector on the share of each target week's 95% intervals that missed.

The null hypothesis is that the expected share, given the past, is at most `MAX_MISS_RATE`. The intervals of
one week, such as a hub's locations, may be dependent in any way.
"""

from typing import Self

import numpy as np

from calibd.calibration.arrays.table import DAY, Array
from calibd.calibration.detectors.base import TOP_QUESTION_COUNT, Detection, Explanation
from calibd.calibration.detectors.bet_index import BetIndex, DailyValues
from calibd.calibration.detectors.wealth import (
    CLEAR_LEVEL,
    MAX_DAYS_CREDITED,
    NO_DAY,
    WealthPath,
    count_credited_days,
    find_best_run,
)
from calibd.calibration.evaluation.messages import format_count, format_day
from calibd.calibration.model.monitor import Monitor

MAX_MISS_RATE = 0.1
MAX_COUNTED_SHARE = 0.5  # so that one surprise, which lasts a few weeks in every location, does not page
STAKES = np.array([0.3, 0.6, 0.9])
THRESHOLD_MULTIPLIER = 0.5  # of `false_alarm_years`; the margin above 5% misses already makes it cautious
MAX_LEVEL = 6  # a week loses little, so a higher cap would keep the alert firing for a year


class IntervalMissDetector:
    """Bets on the forecasts that `Miscalibrated` bets on: in a hub, those at the shortest horizon."""

    def __init__(self, bet_index: BetIndex, monitor: Monitor, kind: str) -> None:
        self._bet_index = bet_index
        self._daily = DailyValues(bet_index, 3, self._count_misses)
        self._path = WealthPath(len(STAKES), THRESHOLD_MULTIPLIER * monitor.false_alarm_years, MAX_LEVEL)
        self._path_inputs = np.zeros((0, 1 + len(STAKES)))  # each day of the path, and its log returns

    def resume(self, previous: Self, day_count: int) -> None:
        self._daily.resume(previous._daily, day_count)
        self._path.resume(previous._path)
        self._path_inputs = previous._path_inputs

    def evaluate(self, until: int) -> Detection:
        day_indices, log_returns = self._compute_log_returns()
        days = self._bet_index.days[day_indices]
        settled_count = int(days.searchsorted(until // DAY))
        self._update_path(days[:settled_count], log_returns[:settled_count])
        level = self._path.project_levels(days[settled_count:], log_returns[settled_count:]).max(
            initial=self._path.level
        )
        return Detection(
            is_triggered=self._path.is_firing or bool(level >= 1),
            holds=bool(level >= CLEAR_LEVEL),
            is_critical=True,
            last_due_at=int(days[-1]) * DAY if len(days) else 0,
            unarmed_reason=None if settled_count or level >= 1 else "needs outcomes of 95% intervals",
            level=float(level),
        )

    def explain(self, until: int) -> Explanation:
        day_indices, log_returns = self._compute_log_returns()
        day_indices = day_indices[find_best_run(log_returns[:, 0]) :]
        missed_count, scored_count, _ = self._daily.values[day_indices].sum(axis=0).tolist()
        outcomes = format_count(round(scored_count), "outcome")
        since = format_day(int(self._bet_index.days[day_indices[0]]) * DAY)
        text = (
            f"95% intervals held only {1 - missed_count / max(scored_count, 1):.0%} of {outcomes} on "
            f"{format_count(len(day_indices), 'target date')} since {since}, which is too few for chance."
        )
        bets, rows = self._bet_index.bets, self._bet_index.get_active_rows(day_indices)
        is_missed = bets.covered[rows] < 1
        missed_rows = rows[is_missed]
        return Explanation(text, bets.question[missed_rows][::-1][:TOP_QUESTION_COUNT].tolist())

    def _update_path(self, days: Array, log_returns: Array) -> None:
        """Recompute the path from the first day that differs from the last call's."""
        previous, inputs = self._path_inputs, np.column_stack([days, log_returns])
        common_count = min(len(previous), len(inputs))
        differing_rows, _ = (previous[:common_count] != inputs[:common_count]).nonzero()
        start = int(differing_rows[0]) if len(differing_rows) else common_count
        if start < len(previous):
            self._path.truncate(int(previous[start, 0]))
        if start < len(inputs):
            self._path.extend(days[start:], log_returns[start:])
        self._path_inputs = inputs

    def _count_misses(self, rows: Array) -> tuple[Array, Array]:
        """Return each day's numbers of missed, scored and awaited intervals."""
        bets = self._bet_index.bets
        is_scored = ~np.isnan(bets.covered[rows] * bets.own_outcome[rows])
        counts = [np.where(is_scored, 1 - bets.covered[rows], 0), is_scored, self._bet_index.is_awaited[rows]]
        groups, days, day_indices = self._bet_index.group_by_day(rows)
        return day_indices, days.sum(groups.sum(np.column_stack(counts)))

    def _compute_log_returns(self) -> tuple[Array, Array]:
        """Return the ended days that have an interval, and their returns if every awaited interval holds."""
        day_count = self._bet_index.count_elapsed_days()
        self._daily.refresh(day_count)
        missed, scored, awaited = self._daily.values[:day_count].T
        totals = scored + awaited * (np.arange(day_count) >= self._bet_index.count_expired_days())
        day_indices = np.flatnonzero(totals)
        miss_counts, counts = missed[day_indices], totals[day_indices]
        shares = np.minimum(miss_counts / counts, MAX_COUNTED_SHARE)
        # By Hölder's inequality, these exponents make the due days of one week count as one dependent bet.
        exponents = count_credited_days(self._bet_index.days[day_indices], NO_DAY) / MAX_DAYS_CREDITED
        returns = 1 + np.outer(shares / MAX_MISS_RATE - 1, STAKES)
        return day_indices, exponents[:, None] * np.log(returns)
