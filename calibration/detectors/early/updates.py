"""Detect that later forecasts and early outcomes contradict earlier forecasts.

The bets of `e_values.py` are placed at a series' first forecast, and valued at each later one. A step runs
from a forecast to the next, or to the outcome, and returns the ratio of the two values. Each step is settled
on a day that is fixed when it starts: settling on arrival would favour the events that happen early.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Self, override

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from calibd.calibration.arrays.table import DAY, Array, Table, concatenate
from calibd.calibration.detectors.base import Explanation
from calibd.calibration.detectors.early.base import (
    BEFORE_DAYS,
    BettingDetector,
    Comparison,
    list_top_questions,
)
from calibd.calibration.detectors.early.history import sum_window
from calibd.calibration.evaluation.messages import format_count, format_day
from calibd.calibration.scoring.e_values import SHIFTS, compute_payoffs

INTERVAL_WINDOW_DAYS, MIN_UPDATES = 60, 30  # from which the usual interval between updates is estimated
TIMEOUT_DAYS = 6  # beyond the usual interval; a step that is still open then gets its worse outcome
DEPENDENCE_WINDOW_DAYS, WARM_UP_DAYS = 180, 30
_FIXED_POINT = 2**20  # sums of integers are exact, so they do not depend on how the series are chunked
_BET_COUNT = len(SHIFTS)
_CELLS_PER_BLOCK = 1 << 15  # the returns of this many steps and bets fit in the CPU cache
_PROBABILITY_BIN_COUNT = 5


def estimate_dependence(changes: Array, squares: Array, intervals: Array, start: int = 0) -> Array:
    """Return, for each day from `start` on, how much more earlier `changes` varied than independent steps.

    `changes` and `squares` are daily sums. The largest day is left out, since it may be the fault itself.
    Steps that start within `intervals` days of each other share news, so those days are summed first.
    """
    lengths, ends = np.maximum(2 * intervals - 1, 1), np.arange(1, len(changes) + 1)
    totals = np.append(0, changes.cumsum())
    overlapping = (totals[ends] - totals[np.maximum(ends - lengths, 0)]) ** 2 / lengths
    padding = np.zeros(DEPENDENCE_WINDOW_DAYS)
    observed, expected = (
        sliding_window_view(np.concatenate([padding, values[:-1]]), DEPENDENCE_WINDOW_DAYS)[start:]
        for values in (overlapping, squares)
    )
    largest = np.arange(len(observed)), observed.argmax(axis=1)
    expected_sums = expected.sum(axis=1) - expected[largest]
    variance = np.maximum(expected_sums, 1e-09)
    return np.asarray(np.maximum((observed.sum(axis=1) - observed[largest]) / variance, 1))


class UpdateDetector(BettingDetector):
    """Names no direction, because a jump upward wins the bet that the earlier forecasts were too low."""

    unarmed_reason = (
        f"needs {MIN_UPDATES} updates in {INTERVAL_WINDOW_DAYS} days, then {WARM_UP_DAYS} days of them"
    )

    _known_dependence: Array = np.zeros(0)  # of the leading days

    @override
    def resume(self, previous: Self, day_count: int) -> None:
        super().resume(previous, day_count)
        self._known_dependence = previous._known_dependence[:day_count]

    @override
    def _mark_applicable_days(self) -> Array:
        return self._history.has_updates

    @cached_property
    def _intervals(self) -> Array:
        """The usual number of days between updates, as known on each day, or 0 if it is unknown."""
        updates = self._history.updates
        counts = sum_window(updates.count, INTERVAL_WINDOW_DAYS, lag=1)
        means = sum_window(updates.intervals, INTERVAL_WINDOW_DAYS, lag=1) / np.maximum(counts, 1)
        intervals: Array = np.where(counts >= MIN_UPDATES, means.round(), 0).astype(np.int32)
        return intervals

    def _iter_steps(self, first: int, last: int) -> Iterator[tuple[Table, Table]]:
        """Yield (bets, steps) in chunks, for the steps that are settled on the day indices `first` to `last`.

        A step's `bet` is a row of `bets`. Its `end` is NaN if it timed out.
        """
        history, grace_days = self._history, -(-self._monitor.grace // DAY)
        if not self._intervals.any():
            return
        max_delay = 2 * int(self._intervals.max()) + grace_days + TIMEOUT_DAYS
        for series, points in history.iter_points(first - max_delay, history.leading_rows):
            runs, interval = points.runs("row"), self._intervals[points.day]
            series = series[points.row[runs.starts]]
            end, end_day = (
                np.concatenate([values[1:], values[:1]]) for values in (points.probability, points.day)
            )
            end[runs.ends - 1], end_day[runs.ends - 1] = series.outcome, series.closed_day - history.first_day
            due_day = runs.repeat_per_row(series.due_day - history.first_day)
            is_final = points.day >= due_day - interval  # no further update is expected before the outcome
            day = np.where(is_final, due_day + grace_days, points.day) + interval + TIMEOUT_DAYS
            is_open = end_day > day
            # A final step without an outcome, or a step on a void question, returns 1.
            is_settled = np.where(is_open, ~is_final, ~np.isnan(end))
            steps = Table(
                bet=runs.repeat_per_row(np.arange(len(runs))),
                day=day,
                is_first=runs.is_start,
                start=points.probability,
                end=np.where(is_open, np.float32(np.nan), end),
            )
            bets = Table(question=series.question, probability=points.probability[runs.starts].astype(float))
            yield bets, steps[is_settled & (interval > 0) & (day >= first) & (day <= last)]

    @staticmethod
    def _iter_log_returns(bets: Table, steps: Table) -> Iterator[Array]:
        """Yield each bet's log return on `steps`."""
        if_yes, if_no = (payoffs.T.astype(np.float32) for payoffs in compute_payoffs(bets.probability))
        open_rows, first_rows = np.flatnonzero(np.isnan(steps.end)), np.flatnonzero(steps.is_first)
        counts = np.bincount(steps.bet, minlength=len(bets))
        start_complement, end_complement = 1 - steps.start, 1 - steps.end
        block_size = max(_CELLS_PER_BLOCK // max(len(steps), 1), 1)
        for index in range(0, _BET_COUNT, block_size):
            yes, no = (
                payoffs[index : index + block_size].repeat(counts, axis=1) for payoffs in (if_yes, if_no)
            )
            before, after = yes * steps.start + no * start_complement, yes * steps.end + no * end_complement
            before[:, first_rows] = 1
            after[:, open_rows] = np.minimum(yes[:, open_rows], no[:, open_rows])
            yield from np.log(after / before)

    @override
    def _compute_sums(self, from_index: int) -> Array:
        """Sum each bet's log return, the steps' changes and their squares in fixed point, and count steps."""
        history = self._history
        sums = np.zeros((history.day_count - from_index, _BET_COUNT + 3))
        for bets, steps in self._iter_steps(from_index, history.day_count - 1):
            if not len(steps):
                continue
            change, days = steps.end - steps.start, steps.day.astype(np.intp) - from_index
            change[np.isnan(change)] = 0
            for index, values in enumerate([*self._iter_log_returns(bets, steps), change, change**2]):
                sums[:, index] += np.bincount(days, np.rint(values * _FIXED_POINT), len(sums))
            sums[:, -1] += np.bincount(days, minlength=len(sums))
        return sums

    @override
    def _compute_daily_returns(self, sums: Array) -> Table:
        changes, squares = sums[:, -3] / _FIXED_POINT, sums[:, -2] / _FIXED_POINT
        added = estimate_dependence(changes, squares, self._intervals, len(self._known_dependence))
        self._known_dependence = dependence = np.concatenate([self._known_dependence, added])
        is_armed = np.cumsum(sums[:, -1].cumsum() > 0) > WARM_UP_DAYS
        exponent = is_armed / (dependence * _FIXED_POINT)
        log_returns = sums[:, :_BET_COUNT] * exponent[:, None]
        return Table(
            log_returns=log_returns,
            hold_log_returns=log_returns / 2,  # so that a run of bad luck takes twice as long to clear it
            observations=sums[:, -1].astype(np.int64) * is_armed,
            is_armed=is_armed,
        )

    def _get_start_day(self, settled_day: int) -> int:
        """Return the day index on which the steps that are settled on `settled_day` usually started."""
        return settled_day - int(self._intervals[settled_day]) - TIMEOUT_DAYS

    @override
    def _explain_onset(self, onset: int) -> Explanation:
        bet, since = self._find_best_run(onset)
        parts = []
        for bets, steps in self._iter_steps(since, onset):
            gains = np.bincount(steps.bet, list(self._iter_log_returns(bets, steps))[bet], len(bets))
            parts.append(bets.assign(gain=gains)[np.unique(steps.bet)])
        questions = concatenate(parts)
        text = (
            "Later forecasts and early outcomes disagree with earlier forecasts since about "
            f"{format_day(self._history.get_time(self._get_start_day(since)))}, "
            f"over {format_count(len(questions), 'question')}. "
            "Either the forecaster has changed, or its first forecasts are biased."
        )
        return Explanation(text, list_top_questions(questions.question, questions.gain))

    @override
    def _compare_periods(self, onset: int, last: int) -> Comparison:
        _, since = self._find_best_run(onset)
        changes, counts = np.zeros((2, 2 * _PROBABILITY_BIN_COUNT))
        for bets, steps in self._iter_steps(since - BEFORE_DAYS, last):
            closed = steps[~np.isnan(steps.end)]
            bins = np.minimum(bets.probability * _PROBABILITY_BIN_COUNT, _PROBABILITY_BIN_COUNT - 1).astype(
                int
            )
            cells = bins[closed.bet] + _PROBABILITY_BIN_COUNT * (closed.day >= since)
            changes += np.bincount(cells, closed.end - closed.start, len(changes))
            counts += np.bincount(cells, minlength=len(counts))
        means = [
            change / count if count else None
            for change, count in zip(changes.tolist(), counts.tolist(), strict=True)
        ]
        before, after = slice(_PROBABILITY_BIN_COUNT), slice(_PROBABILITY_BIN_COUNT, None)
        return Comparison(
            self._history.get_time(self._get_start_day(since)),
            "first forecast's probability",
            "mean change at an update",
            np.linspace(0, 1, _PROBABILITY_BIN_COUNT + 1).tolist(),
            means[before],
            means[after],
            int(counts[before].sum()),
            int(counts[after].sum()),
        )
