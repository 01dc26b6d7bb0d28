"""Detect a rise in the Brier score, which a forecaster can suffer while it stays calibrated.

Each test has a bounded score s per group and a limit m that is fixed by earlier due days. It bets
1 + λ(s − m), which is fair or worse as long as the expected score is at most m.
"""

from abc import ABC, abstractmethod
from typing import ClassVar, Self, override

import numpy as np

from calibd.calibration.arrays.table import DAY, NEVER, Array
from calibd.calibration.detectors.base import TOP_QUESTION_COUNT, Detection, Explanation
from calibd.calibration.detectors.bet_index import BetIndex, ChangeReader, DailyValues
from calibd.calibration.detectors.dependence import get_shared_dependence
from calibd.calibration.detectors.wealth import CLEAR_LEVEL, NO_DAY, WealthPath, find_best_run, temper_returns
from calibd.calibration.evaluation.messages import format_count, format_day
from calibd.calibration.model.monitor import Monitor

THRESHOLD_MULTIPLIER = 5  # of `false_alarm_years`, for all the tests together
STAKE_FRACTIONS = np.array([0.3, 0.6, 0.9])  # of the largest λ that keeps a return positive
MIN_BASELINE_GROUPS, MAX_BASELINE_GROUPS = 50, 800
BASELINE_Z_SCORE = 2.5
TOLERANCE = 0.015  # a smaller rise of the Brier score yields no evidence
MAX_CROWD_DIFFERENCE = 0.25  # differences are clipped, since a narrower range allows larger stakes
RECENT_GROUPS, HARDER_MARGIN = 50, 0.02  # questions are harder if the crowd's implied score rose by this much


class _SkillTest(ABC):
    """One score, its limit for each due day, and the wealth of the bets that it exceeds the limit."""

    min_score: ClassVar[float] = 0
    tolerance: ClassVar[float] = TOLERANCE
    is_critical: ClassVar[bool] = True
    has_final_limit: ClassVar[bool] = True  # whether the limit is constant once the baseline is complete

    def __init__(self, bet_index: BetIndex, monitor: Monitor, is_selected: Array, threshold: float) -> None:
        self._bet_index, self._monitor = bet_index, monitor
        made_at = bet_index.bets.made_at
        self._is_selected = is_selected & (made_at >= (monitor.baseline_from or -NEVER))
        baseline_end = NEVER if monitor.baseline_to is None else (monitor.baseline_to // DAY + 1) * DAY
        self._is_baseline = self._is_selected & (made_at < baseline_end)
        self._sums = DailyValues(bet_index, 6, self._sum_scores)
        self._returns = DailyValues(bet_index, len(STAKE_FRACTIONS), self._compute_log_returns)
        self._limits = np.full(len(bet_index.days) + 1, np.nan)
        self._day_count = -1  # of the settled days in the last evaluation
        self._path_count = 0  # of the leading days for which `path` is current
        self._baseline_end = NEVER  # the number of days after which the baseline is complete
        self.path = WealthPath(len(STAKE_FRACTIONS), threshold)
        self.level, self.is_firing, self.last_day = 0.0, False, 0

    @abstractmethod
    def _compute_scores(self, rows: Array, outcome: Array | float) -> Array: ...

    @abstractmethod
    def describe(self, rows: Array) -> str:
        """Return what the Brier score of `rows` is compared with."""

    @property
    def is_armed(self) -> bool:
        return not np.isnan(self._limits[self._day_count])

    @property
    def baseline_group_count(self) -> int:
        return int(self._sums.values[: self._day_count, 0].sum())

    def resume(self, previous: _SkillTest, day_count: int) -> None:
        self._sums.resume(previous._sums, day_count)
        self._returns.resume(previous._returns, day_count)
        self._limits[:day_count] = previous._limits[:day_count]
        self.path.resume(previous.path)
        self._path_count = min(previous._path_count, day_count)

    def invalidate_path(self, day_index: int) -> None:
        self._path_count = min(self._path_count, day_index)

    def update(self, day_count: int, inflation: Array) -> None:
        """Test the first `day_count` days, and the later ones that have ended at their worst outcomes."""
        if (first_stale := self._sums.refresh(day_count)) < day_count or day_count != self._day_count:
            self._update_limits(min(first_stale, self._day_count), day_count)
        if not self.is_armed:
            self.level, self.is_firing, self.last_day = 0.0, False, 0
            return
        days, day_cap = self._bet_index.days, self._monitor.day_cap
        start = min(self._path_count, self._returns.refresh(day_count))
        self.path.truncate(int(days[start - 1]) + 1 if start else NO_DAY)
        if len(indices := start + self._returns.filled[start:day_count].nonzero()[0]):
            self.path.extend(
                days[indices], temper_returns(self._returns.values[indices], inflation[indices], day_cap)
            )
        self._path_count, self.level, self.is_firing = day_count, self.path.level, self.path.is_firing
        self.last_day = 0 if self.path.last_day == NO_DAY else self.path.last_day
        elapsed_count = self._bet_index.count_elapsed_days()
        if elapsed_count > day_count and not self.is_firing:
            rows = self._bet_index.get_active_rows(np.arange(day_count, elapsed_count))
            indices, log_returns = self._compute_log_returns(rows)
            log_returns = temper_returns(log_returns, inflation[indices], day_cap)
            if self.path.can_fire(log_returns):
                level = float(self.path.project_levels(days[indices], log_returns).max())
                if level >= 1:
                    self.level, self.is_firing, self.last_day = level, True, int(days[indices[-1]])

    def _update_limits(self, unchanged_count: int, day_count: int) -> None:
        """`unchanged_count` leading days have the sums from which the current limits were computed."""
        self._day_count, sums = day_count, self._sums.values[:day_count]
        if self.has_final_limit and self._baseline_end <= unchanged_count:
            start = unchanged_count
            limits = np.full(day_count + 1 - start, self._limits[start])
        else:
            start, limits = 0, self._compute_limits(sums)
            baseline_end = int(sums[:, 0].cumsum().searchsorted(MAX_BASELINE_GROUPS)) + 1
            self._baseline_end = baseline_end if baseline_end <= day_count else NEVER
        differs = np.fmax(limits, -1) != np.fmax(self._limits[start : day_count + 1], -1)  # NaN becomes -1
        if differs.any():
            self._returns.invalidate_from(start + int(differs.argmax()))
        self._limits[start : day_count + 1] = limits

    def list_evidence_rows(self) -> Array:
        """Return the rows with an outcome, from the start of the best run of returns."""
        end = self._day_count if self.path.is_firing else self._bet_index.count_elapsed_days()
        rows = self._bet_index.get_active_rows(np.arange(end))
        day_indices, log_returns = self._compute_log_returns(rows)
        first_index = day_indices[find_best_run(log_returns[:, 1])]
        bets = self._bet_index.bets
        rows = rows[self._is_selected[rows] & (bets.day_index[rows] >= first_index)]
        outcomes = bets.claim_outcome[rows]
        has_outcome = ~np.isnan(outcomes)
        return np.asarray(rows[has_outcome])

    def _compute_limits(self, sums: Array) -> Array:
        """Return the limit before each day of `sums`, and after the last; NaN until there is a baseline.

        It is the lowest upper confidence bound so far, so a fault never raises its own limit.
        """
        totals = np.zeros((len(sums) + 1, 3))
        sums[:, :3].cumsum(axis=0, out=totals[1:])
        count, total, squares = totals.T
        if count[-1] < MIN_BASELINE_GROUPS:
            return np.full(len(count), np.nan)
        is_usable = count >= MIN_BASELINE_GROUPS
        is_usable[1:] &= count[:-1] < MAX_BASELINE_GROUPS
        count = np.where(is_usable, count, np.nan)
        mean = total / count
        # The last term stands for a rare large score that the baseline has not had yet.
        variance = np.maximum(squares / count - mean**2, 0) + 0.25 / count
        error = np.sqrt(variance / count)
        upper_bounds = mean + BASELINE_Z_SCORE * error
        lowest_bounds: Array = np.fmin.accumulate(upper_bounds)
        return np.asarray(lowest_bounds + self.tolerance)

    def _get_baseline_mean(self, before_index: int) -> float:
        sums = self._sums.values[: min(before_index, self._day_count), :2].cumsum(axis=0)
        last_row = int(sums[:, 0].searchsorted(MAX_BASELINE_GROUPS))
        count, total = sums[min(last_row, len(sums) - 1)].tolist()
        return float(total / count)

    def _sum_scores(self, rows: Array) -> tuple[Array, Array]:
        """Return each day's weighted sums of 1, s, s² and the crowd's implied score over the baseline's
        questions, and of 1 and that implied score over all.
        """
        bets = self._bet_index.bets
        outcomes = bets.claim_outcome[rows]
        is_scored = self._is_selected[rows] & ~np.isnan(outcomes)
        rows = rows[is_scored]
        scores, crowd = self._compute_scores(rows, bets.claim_outcome[rows]), bets.crowd_claim[rows]
        ones, implied = np.ones(len(rows)), np.fmax(crowd * (1 - crowd), 0)  # NaN becomes 0
        terms = np.array([ones, scores, scores**2, implied, ones, implied]).T.copy()
        terms[~self._is_baseline[rows], :4] = 0
        terms *= self._bet_index.compute_weights(rows, self._monitor.day_cap)[:, None]
        groups, days, day_indices = self._bet_index.group_by_day(rows)
        return day_indices, days.sum(groups.sum(terms))

    def _compute_log_returns(self, rows: Array) -> tuple[Array, Array]:
        """Return each day's log returns. After the watermark, an awaited outcome is the least favourable."""
        bets = self._bet_index.bets
        limits = self._limits[np.minimum(bets.day_index[rows], self._day_count)]
        is_tested = self._is_selected[rows] & ~np.isnan(limits)
        rows, limits = rows[is_tested], limits[is_tested]
        excess = self._compute_scores(rows, bets.claim_outcome[rows]) - limits
        excess[np.isnan(excess)] = 0
        is_awaited = self._bet_index.is_awaited[rows] & (bets.day_index[rows] >= self._day_count)
        if is_awaited.any():
            lowest = np.minimum(self._compute_scores(rows, 0), self._compute_scores(rows, 1))
            excess = np.where(is_awaited, np.minimum(lowest - limits, 0), excess)
        groups, days, day_indices = self._bet_index.group_by_day(rows)
        gains = groups.sum(excess / (limits - self.min_score)) / groups.lengths
        return day_indices, days.sum(np.log1p(gains[:, None] * STAKE_FRACTIONS))


class _BaselineTest(_SkillTest):
    """The Brier score on questions without a crowd. Harder questions raise it too, so it only warns."""

    is_critical = False

    @override
    def _compute_scores(self, rows: Array, outcome: Array | float) -> Array:
        return np.asarray((self._bet_index.bets.claim[rows] - outcome) ** 2)

    @override
    def describe(self, rows: Array) -> str:
        baseline = self._get_baseline_mean(int(self._bet_index.bets.day_index[rows[0]]))
        return f"against {baseline:.3f} in the baseline. The forecaster got worse, or the questions harder"


class _CeilingTest(_BaselineTest):
    is_critical = True

    @override
    def _compute_limits(self, sums: Array) -> Array:
        return np.full(len(sums) + 1, self._monitor.max_brier)

    @override
    def describe(self, rows: Array) -> str:
        return f"above the monitor's max_brier of {self._monitor.max_brier:g}"


class _CrowdTest(_SkillTest):
    """The Brier score minus the crowd's, whose forecast is the one that stood at the same time."""

    min_score = -MAX_CROWD_DIFFERENCE
    has_final_limit = False
    tolerance = TOLERANCE / 3  # a paired difference depends less on the mix of questions

    @override
    def _compute_scores(self, rows: Array, outcome: Array | float) -> Array:
        bets = self._bet_index.bets
        difference = (bets.claim[rows] - outcome) ** 2 - (bets.crowd_claim[rows] - outcome) ** 2
        return np.asarray(np.clip(difference, -MAX_CROWD_DIFFERENCE, MAX_CROWD_DIFFERENCE))

    @override
    def _compute_limits(self, sums: Array) -> Array:
        """Harder questions shrink a lead over the crowd, so on those it is enough to match the crowd."""
        limits = super()._compute_limits(sums)
        baseline_count, _, _, baseline_implied, count, implied = (
            np.vstack([np.zeros(6), sums]).cumsum(axis=0).T
        )
        start = np.maximum(count.searchsorted(count - RECENT_GROUPS, "right") - 1, 0)
        recent = (implied - implied[start]) / np.maximum(count - count[start], 1)
        baseline = np.where(np.isnan(limits), np.nan, baseline_implied / np.maximum(baseline_count, 1))
        is_harder = recent > np.fmin.accumulate(baseline) + HARDER_MARGIN
        return np.where(is_harder, np.maximum(limits, TOLERANCE), limits)

    @override
    def describe(self, rows: Array) -> str:
        bets = self._bet_index.bets
        crowd = np.mean((bets.crowd_claim[rows] - bets.claim_outcome[rows]) ** 2)
        baseline = self._get_baseline_mean(int(bets.day_index[rows[0]]))
        return f"against the crowd's {crowd:.3f}. In the baseline the difference was about {baseline:+.3f}"


class SkillDetector:
    """Tests each binary question's first staked forecast against the crowd, the baseline and `max_brier`."""

    def __init__(self, bet_index: BetIndex, monitor: Monitor, kind: str) -> None:
        self._bet_index = bet_index
        self._dependence = get_shared_dependence(bet_index, monitor.grace)
        self._inflation_changes = ChangeReader(self._dependence.changes)
        has_claim, has_crowd = ~np.isnan(bet_index.bets.claim), ~np.isnan(bet_index.bets.crowd_claim)
        selections: dict[type[_SkillTest], Array] = {_CeilingTest: has_claim} if monitor.max_brier else {}
        selections |= {_CrowdTest: has_claim & has_crowd, _BaselineTest: has_claim & ~has_crowd}
        threshold = len(selections) * THRESHOLD_MULTIPLIER * monitor.false_alarm_years
        self._tests = {
            test_type: test_type(bet_index, monitor, is_selected, threshold)
            for test_type, is_selected in selections.items()
            if is_selected.any()
        }

    def resume(self, previous: Self, day_count: int) -> None:
        previous._invalidate_paths()
        self._dependence.resume(previous._dependence, day_count)
        for test_type in self._tests.keys() & previous._tests.keys():
            self._tests[test_type].resume(previous._tests[test_type], day_count)

    def evaluate(self, until: int) -> Detection:
        day_count, tests = self._bet_index.count_days_ended_by(until), self._tests.values()
        self._dependence.refresh(max(day_count, self._bet_index.count_elapsed_days()))
        self._invalidate_paths()
        for test in tests:
            test.update(day_count, self._dependence.inflation)
        if not any(test.is_armed for test in tests):
            missing_count = MIN_BASELINE_GROUPS - max(
                (test.baseline_group_count for test in tests), default=0
            )
            missing = format_count(max(missing_count, 1), "more independent question")
            return Detection(unarmed_reason=f"needs about {missing} for its baseline")
        firing, level = [test for test in tests if test.is_firing], max(test.level for test in tests)
        return Detection(
            is_triggered=bool(firing),
            holds=level >= CLEAR_LEVEL,
            is_critical=any(test.is_critical for test in firing),
            last_due_at=max(test.last_day for test in firing or tests) * DAY,
            level=level,
        )

    def _invalidate_paths(self) -> None:
        first_changed = self._inflation_changes.pop_first_index()
        for test in self._tests.values():
            test.invalidate_path(first_changed)

    def explain(self, until: int) -> Explanation:
        test = max(
            self._tests.values(),
            key=lambda test: (test.is_firing, test.is_firing and test.is_critical, test.level),
        )
        bets, rows = self._bet_index.bets, test.list_evidence_rows()
        if not len(rows):
            return Explanation("The Brier score rose, but the latest questions have no outcomes.")
        scores = (bets.claim[rows] - bets.claim_outcome[rows]) ** 2
        text = (
            f"The Brier score is {scores.mean():.3f} over {format_count(len(rows), 'question')} due since "
            f"about {format_day(int(bets.due_at[rows[0]]))}, {test.describe(rows)}."
        )
        worst_rows = rows[np.argsort(-scores, kind="stable")[:TOP_QUESTION_COUNT]]
        return Explanation(text, bets.question[worst_rows].tolist())
