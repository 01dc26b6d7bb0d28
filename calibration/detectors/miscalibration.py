"""Detect miscalibration with an e-detector on the twelve bets of `scoring/e_values.py`.

`wealth.py` has the recursion. Due days after the watermark count too, with each awaited outcome at its
worst for each bet. That is a lower bound on the later wealth, so it only brings an alarm forward.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from calibd.calibration.arrays.table import DAY, Array, Table
from calibd.calibration.detectors.base import TOP_QUESTION_COUNT, Detection, Explanation
from calibd.calibration.detectors.bet_index import BetIndex, ChangeReader, DailyValues, RowWindow
from calibd.calibration.detectors.dependence import get_shared_dependence
from calibd.calibration.detectors.wealth import (
    CLEAR_LEVEL,
    MAX_LEVEL,
    NO_DAY,
    accumulate_wealth,
    can_reach,
    is_firing_at,
    temper_returns,
)
from calibd.calibration.evaluation.messages import format_count, format_day, format_fault
from calibd.calibration.model.monitor import Monitor
from calibd.calibration.model.reasons import ExclusionReason
from calibd.calibration.scoring.e_values import FAULTS, Fault
from calibd.calibration.stats.estimates import Clusters, Estimate

MIN_DUE_DAYS = 3

_BET_COUNT = len(FAULTS)
# The columns of a day's log returns: the actual and the pessimistic ones, and then their lower bounds.
_SETTLED, _BOUNDS = slice(2 * _BET_COUNT), slice(2 * _BET_COUNT, None)


class DetectorState(NamedTuple):
    """The detector's state after a due day. `level` is 1 at the threshold.

    `robust` is true if the alarm would also fire with every long-overdue question resolved as No.
    """

    level: float = 0
    firing: bool = False
    robust_level: float = 0
    robust: bool = False
    day: int = NO_DAY  # the last due day with a bet
    day_count: int = 0  # the number of due days with bets


@dataclass(frozen=True)
class Diagnosis:
    """The fault of the most successful bet.

    `size` is the gap, or the favoured side's gap for overconfidence and underconfidence.
    """

    fault: Fault
    since: int
    size: Estimate
    question_count: int
    missing_count: int  # long-overdue questions in the same period
    awaited_count: int  # questions after the watermark whose outcomes are still awaited
    top_questions: list[int]  # those on which the bet gained most


class MiscalibrationDetector:
    """Accumulates wealth by due day. A revision recomputes only the days from the revised one on."""

    _message_prefix = "Forecasts are"
    # The part of a variance inflation that is left untempered, at most. Tempering all of it would delay
    # alarms in a world with shared news by over a half.
    _max_untempered_inflation = 1.7

    def __init__(self, bet_index: BetIndex, monitor: Monitor, kind: str) -> None:
        self._kind = kind
        self._bet_index = bet_index
        self._monitor = monitor
        bets = bet_index.bets
        # An evaluated day is before the watermark, so a question still open on it is long overdue.
        self._is_missing = bet_index.is_awaited | (bets.own_state == ExclusionReason.DEADLINE_EXTENDED)
        self._is_missing &= bets.own_outcome != 0
        self._is_open = self._is_missing | bet_index.is_awaited
        self._daily = DailyValues(bet_index, 3 * _BET_COUNT, self._compute_daily_returns)
        self._row_returns = RowWindow(bet_index, self._compute_returns)
        self._dependence = get_shared_dependence(bet_index, monitor.grace)
        self._inflation_changes = ChangeReader(self._dependence.changes)
        self._wealth = np.zeros((len(bet_index.days) + 1, 2 * _BET_COUNT))
        self._states = [DetectorState()]

    def resume(self, previous: Self, day_count: int) -> None:
        self._daily.resume(previous._daily, day_count)
        previous._discard_states(previous._inflation_changes.pop_first_index())
        self._dependence.resume(previous._dependence, day_count)
        self._wealth[: day_count + 1], self._states = (
            previous._wealth[: day_count + 1],
            previous._states[: day_count + 1],
        )

    def evaluate(self, until: int) -> Detection:
        state = self.get_bounded_state(until)
        return Detection(
            is_triggered=state.firing,
            holds=state.level >= CLEAR_LEVEL,
            is_critical=state.robust or not state.firing,
            last_due_at=state.day * DAY,
            unarmed_reason=None if state.firing else self._get_unarmed_reason(state, until),
            level=state.level,
        )

    def explain(self, until: int) -> Explanation:
        diagnosis = self.diagnose_fault(until)
        if diagnosis is None:
            return Explanation("Forecasts were miscalibrated, but the latest questions have no outcomes.")
        text = (
            f"{self._message_prefix} {format_fault(self._kind, diagnosis.fault, diagnosis.size)}, "
            f"over {format_count(diagnosis.question_count, 'question')} "
            f"due since about {format_day(diagnosis.since)}."
        )
        if diagnosis.awaited_count:
            awaited = format_count(diagnosis.awaited_count, "overdue question")
            text += f" This holds for any outcome of {awaited}."
        if not self.evaluate(until).is_critical:
            text += (
                f" This is only a warning: {format_count(diagnosis.missing_count, 'more question')} "
                "never resolved, and there would be no alarm if those were all No."
            )
        return Explanation(text, diagnosis.top_questions)

    def _get_unarmed_reason(self, state: DetectorState, until: int) -> str | None:
        if state.day_count >= MIN_DUE_DAYS:
            return None
        missing_days = format_count(MIN_DUE_DAYS - state.day_count, "more due day")
        return f"needs outcomes on {missing_days}, and some 250 questions to see a plain fault"

    def _get_stakes(self, rows: Array) -> Table:
        """Return the `if_yes`, `if_no` and `own_outcome` columns of `rows`."""
        return self._bet_index.get_returns(rows).assign(own_outcome=self._bet_index.bets.own_outcome[rows])

    def _compute_residuals(self, rows: Array) -> Table:
        """Return the `weight` of `rows`, and their weighted `gap` and `outward` gap."""
        bets = self._bet_index.bets.select_columns("own_outcome", "weight", "p", "side", "side_p")[rows]
        gap, outward = bets.own_outcome * bets.weight - bets.p, bets.own_outcome * bets.side - bets.side_p
        return Table(weight=bets.weight, gap=gap, outward=outward)

    def _prepare(self, day_count: int) -> None:
        """Update a subclass's state before the first `day_count` days are evaluated."""

    def _compute_returns(self, rows: Array) -> Array:
        """Return each bet's actual return, its return with missing outcomes set to No, and the lowest one.

        The lowest is over all that the open questions allow. A void question returns 1.
        """
        stakes = self._get_stakes(rows)
        actual = stakes.if_no + stakes.own_outcome[:, None] * (stakes.if_yes - stakes.if_no)
        actual[np.isnan(stakes.own_outcome)] = 1
        if not (is_open := self._is_open[rows, None]).any():
            return np.concatenate([actual] * 3, axis=1)
        pessimistic = np.where(self._is_missing[rows, None], stakes.if_no, actual)
        # A vector forecast's returns are computed only for its actual outcome.
        lowest = np.minimum(np.minimum(stakes.if_yes, stakes.if_no), int(self._kind == "binary"))
        return np.concatenate([actual, pessimistic, np.where(is_open, lowest, actual)], axis=1)

    def _select_tested(self, rows: Array) -> Array:
        return rows

    def _compute_daily_returns(self, rows: Array) -> tuple[Array, Array]:
        """Average within a group, which is valid under any dependence, and multiply across groups."""
        if not len(rows := self._select_tested(rows)):
            return rows, np.zeros((0, 3 * _BET_COUNT))
        groups, days, day_indices = self._bet_index.group_by_day(rows)
        means = groups.sum(self._row_returns.get_values(rows)) / groups.lengths[:, None]
        return day_indices, days.sum(np.log(np.maximum(means, 1e-300)))

    def _temper_returns(self, columns: slice, day_indices: Array) -> Array:
        inflation = self._dependence.inflation[day_indices]
        inflation = inflation / np.minimum(np.sqrt(inflation), self._max_untempered_inflation)
        return temper_returns(self._daily.values[day_indices, columns], inflation, self._monitor.day_cap)

    def get_state(self, until: int) -> DetectorState:
        """Return the state after the last due day that ended by `until`."""
        day_count = self._bet_index.count_days_ended_by(until)
        self._prepare(day_count)
        self._refresh_days(max(day_count, self._bet_index.count_elapsed_days()))
        if len(self._states) <= day_count:
            self._accumulate_wealth(len(self._states) - 1, day_count)
        return self._states[day_count]

    def get_bounded_state(self, until: int) -> DetectorState:
        """Return the state at `until`, or a firing one if the later due days fire it whatever is awaited."""
        state = self.get_state(until)
        if state.robust or not len(day_indices := self._list_unsettled_days(until)):
            return state
        days, log_returns = self._bet_index.days[day_indices], self._temper_returns(_BOUNDS, day_indices)
        wealth = self._wealth[self._bet_index.count_days_ended_by(until)]
        if not can_reach(wealth[:_BET_COUNT], log_returns, self._monitor.false_alarm_years):
            return state
        levels = self._compute_levels(self._extend_wealth(wealth, state.day, days, np.tile(log_returns, 2)))
        level, robust_level = (float(values.max()) for values in levels)
        if level < 1:
            return state
        return DetectorState(level, True, robust_level, robust_level >= 1, int(days[-1]), state.day_count)

    def _list_unsettled_days(self, until: int) -> Array:
        """Return the indices of the due days with bets that ended after `until`."""
        start, end = self._bet_index.count_days_ended_by(until), self._bet_index.count_elapsed_days()
        return start + self._daily.filled[start:end].nonzero()[0]

    def _refresh_days(self, day_count: int) -> None:
        self._dependence.refresh(day_count)
        self._discard_states(self._inflation_changes.pop_first_index())
        if (first_stale := self._daily.refresh(day_count)) < day_count:
            self._discard_states(first_stale)

    def _discard_states(self, day_index: int) -> None:
        del self._states[day_index + 1 :]

    def _extend_wealth(self, wealth: Array, last_day: int, days: Array, log_returns: Array) -> Array:
        return accumulate_wealth(
            wealth, last_day, days, log_returns, MAX_LEVEL * self._monitor.false_alarm_years
        )

    def _compute_levels(self, wealth: Array) -> list[Array]:
        """Return the level of each row of `wealth`, and the level that holds with missing outcomes as No."""
        actual, pessimistic = wealth[:, :_BET_COUNT], wealth[:, _BET_COUNT:]
        total = _BET_COUNT * self._monitor.false_alarm_years
        return [capital.sum(axis=1) / total for capital in (actual, np.minimum(actual, pessimistic))]

    def _accumulate_wealth(self, start: int, end: int) -> None:
        """Compute the wealth and the state for the day indices from `start` up to `end`."""
        state, days, filled = self._states[-1], self._bet_index.days, self._daily.filled[start:end]
        day_indices = start + filled.nonzero()[0]
        log_returns = self._temper_returns(_SETTLED, day_indices)
        path = self._extend_wealth(self._wealth[start], state.day, days[day_indices], log_returns)
        if len(path) < end - start:
            path = np.concatenate([self._wealth[start : start + 1], path])[filled.cumsum()]
        self._wealth[start + 1 : end + 1] = path
        columns = days[start:end], filled, *self._compute_levels(path)
        for day, has_bets, level, robust_level in zip(*(column.tolist() for column in columns), strict=True):
            if has_bets:
                firing, robust = is_firing_at(level, state.firing), is_firing_at(robust_level, state.robust)
                state = DetectorState(level, firing, robust_level, robust, day, state.day_count + 1)
            self._states.append(state)

    def list_states(self, until: int) -> list[DetectorState]:
        """Return the state after each due day that has bets and ended by `until`."""
        self.get_state(until)
        return [self._states[day_index + 1] for day_index in self._list_bet_days(until)]

    def list_levels(self, until: int) -> list[tuple[int, float]]:
        """Return the end time and the level of each due day that has bets."""
        return [((state.day + 1) * DAY, state.level) for state in self.list_states(until)]

    def _list_bet_days(self, until: int) -> Array:
        return np.flatnonzero(self._daily.filled[: self._bet_index.count_days_ended_by(until)])

    def diagnose_fault(self, until: int) -> Diagnosis | None:
        """Return the most likely fault, or None if no bet has an outcome."""
        state = self.get_bounded_state(until)
        day_indices = self._list_bet_days(until)
        log_returns = self._temper_returns(_SETTLED, day_indices)[:, :_BET_COUNT]
        wealth = self._wealth[self._bet_index.count_days_ended_by(until), :_BET_COUNT]
        if state.day * DAY + DAY > until:
            unsettled = self._list_unsettled_days(until)
            bounds, days = self._temper_returns(_BOUNDS, unsettled), self._bet_index.days[unsettled]
            wealth = self._extend_wealth(wealth, self.get_state(until).day, days, bounds).max(axis=0)
            day_indices, log_returns = np.append(day_indices, unsettled), np.vstack([log_returns, bounds])
        if not len(day_indices):
            return None
        # Bets at `MAX_LEVEL` tie on wealth, so compare each one's best run up to the present.
        gains = np.cumsum(log_returns[::-1], axis=0)[::-1]
        leader = int(np.argmax(np.where(wealth >= wealth.max() / 2, gains.max(axis=0), -np.inf)))
        first = len(day_indices) - 1 - int(np.argmax(gains[::-1, leader]))
        rows = self._bet_index.get_active_rows(day_indices[first:])
        scored = rows[~np.isnan(self._get_stakes(rows).own_outcome)]
        if not len(scored):
            return None
        bets, residuals = self._bet_index.bets, self._compute_residuals(scored)
        sums = residuals.gap if FAULTS[leader] in ("too_low", "too_high") else residuals.outward
        top_rows = np.argsort(-self._compute_returns(scored)[:, leader], kind="stable")[:TOP_QUESTION_COUNT]
        is_unsettled = bets.day_index[rows] >= self._bet_index.count_days_ended_by(until)
        return Diagnosis(
            fault=FAULTS[leader],
            since=int(self._bet_index.days[day_indices[first]]) * DAY,
            size=Clusters(bets.cluster[scored], residuals.weight).mean(sums),
            question_count=len(scored),
            missing_count=int(self._is_missing[rows[~is_unsettled]].sum()),
            awaited_count=int(self._bet_index.is_awaited[rows[is_unsettled]].sum()),
            top_questions=bets.question[scored[top_rows]].tolist(),
        )
