"""What the early detectors share: a state for each day, hysteresis, and the wealth of their bets."""

import math
from abc import ABC, abstractmethod
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Self, override

import numpy as np

from calibd.calibration.arrays.table import DAY, Array, Table
from calibd.calibration.detectors.base import TOP_QUESTION_COUNT, Detection, Explanation
from calibd.calibration.detectors.early.history import SeriesHistory, sum_window
from calibd.calibration.model.monitor import Monitor

HOLD_DAYS = 14  # an alert clears once its weaker condition has failed for this long
MAX_IDLE_DAYS = 60  # or once there has been no observation for this long
BEFORE_DAYS = 90  # the period before a change that it is compared with
THRESHOLD_YEARS = 200  # the least mean time between one family of bets' false alarms
CLEAR_LEVEL = 0.01
MAX_LEVEL = 100  # caps the wealth, so that an alert can clear after its fault is fixed
MAX_DAYS_CREDITED = 7
DAYS_PER_YEAR = 365.25
_HISTOGRAM_BIN_COUNT = 12


class Comparison(NamedTuple):
    """A `measure` in bins of a `quantity`, before the time `since` and from it on."""

    since: int
    quantity: str
    measure: str
    edges: list[float]
    before: list[float | None]  # None where there is no observation
    after: list[float | None]
    before_count: int
    after_count: int


def compare_histograms(since: int, quantity: str, before: Array, after: Array) -> Comparison:
    """Return the shares of `before` and of `after` in equal bins. The outer bins include outliers."""
    bounds = np.concatenate([np.quantile(values, [0.01, 0.99]) for values in (before, after) if len(values)])
    edges = np.histogram_bin_edges(bounds, _HISTOGRAM_BIN_COUNT)

    def compute_shares(values: Array) -> list[float | None]:
        counts, _ = np.histogram(np.clip(values, edges[0], edges[-1]), edges)
        return [count / len(values) if len(values) else None for count in counts.tolist()]

    shares = compute_shares(before), compute_shares(after)
    return Comparison(since, quantity, "share", edges.tolist(), *shares, len(before), len(after))


def list_top_questions(questions: Array, scores: Array) -> list[int]:
    """Return the distinct `questions` with the highest `scores`."""
    ordered = questions[np.lexsort((questions, -scores))]
    return list(dict.fromkeys(ordered.tolist()))[:TOP_QUESTION_COUNT]


def apply_hysteresis(triggers: Array, holds: Array) -> Array:
    """Return a mask of the rows from each of `triggers` on, for as long as `holds` is true."""
    trigger_counts = np.cumsum(triggers & holds, axis=0)
    return np.asarray(trigger_counts > np.maximum.accumulate(np.where(holds, 0, trigger_counts), axis=0))


class EarlyDetector(ABC):
    """A `Detector` on the days of a `SeriesHistory`. A day's state depends on no later fact.

    `until` is the view's time, since these detectors have no watermark.
    """

    unarmed_reason: str

    def __init__(self, history: SeriesHistory, monitor: Monitor, kind: str) -> None:
        self._history, self._monitor, self._kind = history, monitor, kind
        self._explanations: dict[int, Explanation] = {}  # by the day index on which the alert started

    @abstractmethod
    def _mark_applicable_days(self) -> Array:
        """Return a mask of the days on which the subject has the kind of data that this detector reads."""

    @abstractmethod
    def _compute_conditions(self) -> Table:
        """Return each day's `triggers`, `holds`, `is_armed`, `observations` and `level` (NaN for none)."""

    @abstractmethod
    def _explain_onset(self, onset: int) -> Explanation:
        """Describe the evidence on the day index `onset`, on which an alert started."""

    @abstractmethod
    def _compare_periods(self, onset: int, last: int) -> Comparison:
        """Return the comparison, up to the day index `last`, for the alert that started on `onset`."""

    def resume(self, previous: Self, day_count: int) -> None:
        """Reuse the state of `previous`, whose facts on the first `day_count` days are identical."""
        self._explanations = {day: text for day, text in previous._explanations.items() if day < day_count}
        if day_count == self._history.day_count == previous._history.day_count:
            self.states = previous.states

    @cached_property
    def states(self) -> Table:
        """By day: `applies`, `firing` and, unless it never applies, `onset`, `is_armed` and `level`."""
        applies = self._mark_applicable_days()
        if not applies.any():
            return Table(applies=applies, firing=applies)
        conditions, days = self._compute_conditions(), np.arange(len(applies))
        states = conditions.select_columns("is_armed", "level").assign(applies=applies)
        if not conditions.triggers.any():
            return states.assign(firing=conditions.triggers, onset=days + 1)
        holds = applies & (sum_window(conditions.holds | conditions.triggers, HOLD_DAYS) > 0)
        holds &= sum_window(conditions.observations, MAX_IDLE_DAYS) > 0
        firing = apply_hysteresis(conditions.triggers, holds)
        onset = np.maximum.accumulate(np.where(firing, 0, days + 1))
        return states.assign(firing=firing, onset=onset)

    def applies_at(self, until: int) -> bool:
        """Return whether the subject has this alert at `until`. The other methods require it."""
        return (day := self._get_day_index(until)) >= 0 and bool(self.states.applies[day])

    def evaluate(self, until: int) -> Detection:
        states, day = self.states, self._get_day_index(until)
        is_firing, level = bool(states.firing[day]), float(states.level[day])
        return Detection(
            is_triggered=is_firing,
            holds=is_firing,
            unarmed_reason=None if is_firing or states.is_armed[day] else self.unarmed_reason,
            level=None if math.isnan(level) else level,
        )

    def explain(self, until: int) -> Explanation:
        onset = int(self.states.onset[self._get_day_index(until)])
        if onset not in self._explanations:
            self._explanations[onset] = self._explain_onset(onset)
        return self._explanations[onset]

    def compare(self, until: int) -> Comparison:
        """Return the forecasts before and after the change. The alert must be firing at `until`."""
        day = self._get_day_index(until)
        return self._compare_periods(int(self.states.onset[day]), day)

    def _get_day_index(self, until: int) -> int:
        return until // DAY - self._history.first_day - 1


class BettingDetector(EarlyDetector):
    """A Shiryaev–Roberts e-detector, as in `miscalibration.py`, on bets that are settled each day."""

    def __init__(self, history: SeriesHistory, monitor: Monitor, kind: str) -> None:
        super().__init__(history, monitor, kind)
        self._threshold = THRESHOLD_YEARS * monitor.segment_factor
        self._known_sums = np.zeros((0, 0))  # of the leading days
        self._wealth = np.zeros((0, 0))  # after each day with observations
        self._bet_days = np.zeros(0, dtype=np.int64)

    @abstractmethod
    def _compute_sums(self, from_index: int) -> Array:
        """Return the sums that the returns derive from: a row for each day from `from_index` on."""

    @abstractmethod
    def _compute_daily_returns(self, sums: Array) -> Table:
        """Return each day's `log_returns`, with a column per bet, its `observations`, and `is_armed`.

        `hold_log_returns` are the same bets, more lenient. They keep an alert firing but never start one.
        """

    def _get_family_starts(self) -> list[int]:
        """Return the indices at which the bets split into families, each with its own threshold."""
        return []

    @override
    def resume(self, previous: Self, day_count: int) -> None:
        super().resume(previous, day_count)
        self._known_sums = previous._known_sums[:day_count]
        count = previous._bet_days.searchsorted(day_count)
        self._wealth, self._bet_days = previous._wealth[:count], previous._bet_days[:count]

    @cached_property
    def _daily(self) -> Table:
        if (start := len(self._known_sums)) < self._history.day_count:
            new_sums = self._compute_sums(start)
            self._known_sums = np.vstack([self._known_sums, new_sums]) if start else new_sums
        daily, cap = self._compute_daily_returns(self._known_sums), math.log(self._monitor.day_cap)
        names = ("log_returns", "hold_log_returns")
        return daily.assign(**{name: np.clip(daily.columns[name], -600, cap) for name in names})

    @override
    def _compute_conditions(self) -> Table:
        daily = self._daily
        all_wealth, bet_count = self._accumulate_wealth(), daily.log_returns.shape[1]
        wealth, hold_wealth = all_wealth[:, :bet_count], all_wealth[:, bet_count:]
        bounds = pairwise([0, *self._get_family_starts(), bet_count])
        means = [wealth[:, start:end].sum(axis=1) / (end - start) for start, end in bounds]
        rows = (daily.observations > 0).cumsum()
        level = np.maximum.reduce(means)[rows] / self._threshold
        # Only a bet that has won may hold: once a fault is fixed, the opposite bets gain for a long time.
        is_held, has_won = np.zeros(len(wealth), dtype=bool), wealth >= self._threshold
        if has_won.any():
            clear_wealth = CLEAR_LEVEL * self._threshold * bet_count
            is_held = apply_hysteresis(has_won, hold_wealth >= clear_wealth).any(axis=1)
        return daily.select_columns("is_armed", "observations").assign(
            triggers=level >= 1, holds=(level >= CLEAR_LEVEL) | is_held[rows], level=level
        )

    def _accumulate_wealth(self) -> Array:
        """Return zeros, and then the wealth of both sets of bets after each day with observations."""
        days, start = np.flatnonzero(self._daily.observations), len(self._bet_days)
        pauses = days[start:] - np.concatenate([[-MAX_DAYS_CREDITED], days])[start:-1]
        pending = self._daily.select_columns("log_returns", "hold_log_returns")[days[start:]]
        returns = np.exp(np.hstack([pending.log_returns, pending.hold_log_returns]))
        wealth = np.zeros((len(days) + 1, returns.shape[1]))
        if start:
            wealth[1 : start + 1] = self._wealth
        for index, pause in enumerate(pauses.tolist(), start):
            carried = wealth[index] if pause <= MAX_IDLE_DAYS else 0  # stale evidence must not start an alert
            grown = (carried + min(pause, MAX_DAYS_CREDITED) / DAYS_PER_YEAR) * returns[index - start]
            wealth[index + 1] = np.minimum(grown, MAX_LEVEL * self._threshold)
        self._wealth, self._bet_days = wealth[1:], days
        return wealth

    def _find_best_run(self, onset: int) -> tuple[int, int]:
        """Return the bet that gained most over the days up to `onset`, and the day on which its run began."""
        level = self.states.level[: onset + 1]
        last_clear_day = np.flatnonzero(level < CLEAR_LEVEL).max(initial=0)
        first = np.flatnonzero(level[:last_clear_day] >= 1).max(initial=-1) + 1  # after an earlier alert
        gains = self._daily.log_returns[first : onset + 1][::-1].cumsum(axis=0)
        length, bet = np.unravel_index(gains.argmax(), gains.shape)
        return int(bet), onset - int(length)
