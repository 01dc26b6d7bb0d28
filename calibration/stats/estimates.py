"""Weighted means with cluster-robust 95% confidence intervals."""

from dataclasses import dataclass

import numpy as np
lazy from scipy.special import stdtrit

from calibd.calibration.arrays.table import Array, factorize_groups

MIN_GROUPS = 10

Interval = tuple[float, float]


@dataclass(frozen=True)
class Estimate:
    value: float
    error: float | None = None  # the standard error; None with too few groups
    degrees_of_freedom: float = 0

    def get_critical_value(self, level: float = 0.95) -> float:
        """Return the two-sided critical value of Student's t distribution at confidence `level`."""
        return float(stdtrit(self.degrees_of_freedom, (1 + level) / 2))

    def interval(self, low: float = -np.inf, high: float = np.inf) -> Interval | None:
        """Return the 95% interval clipped to [`low`, `high`].

        Return None if the standard error is unknown, or zero: identical groups say nothing about the error.
        """
        if self.error is None or self.error < 1e-12:
            return None
        margin = self.get_critical_value() * self.error
        return max(self.value - margin, low), min(self.value + margin, high)


class Clusters:
    """Rows in groups, with any dependence within a group. Uses the sandwich variance of a ratio of sums."""

    def __init__(self, groups: Array, weight: Array, *, is_factorized: bool = False) -> None:
        """Set `is_factorized` to skip hashing if `groups` are small non-negative integers, even sparse."""
        self._group = groups if is_factorized else factorize_groups(groups)
        self._weight = weight
        totals = np.bincount(self._group, weight)
        self.count = int(np.count_nonzero(totals))
        # Kish's effective sample size, which is below `count` if the groups have unequal weights.
        self.effective_count = float(totals.sum() ** 2 / (totals**2).sum())

    def mean(self, sums: Array) -> Estimate:
        """Return the weighted mean, given each row's value multiplied by its weight in `sums`."""
        return self._build_estimate(*self._compute_influence(sums, self._weight))

    def difference(self, sums: Array, weight: Array, other_sums: Array, other_weight: Array) -> Estimate:
        """Return the first weighted mean minus the second. The two may share rows."""
        value, influence = self._compute_influence(sums, weight)
        other_value, other_influence = self._compute_influence(other_sums, other_weight)
        return self._build_estimate(value - other_value, influence - other_influence)

    def _compute_influence(self, sums: Array, weight: Array) -> tuple[float, Array]:
        """Return the weighted mean, and each group's influence on it."""
        total = weight.sum()
        value = float(sums.sum() / total)
        return value, np.bincount(self._group, sums - value * weight) / total

    def _build_estimate(self, value: float, influence: Array) -> Estimate:
        if self.count < MIN_GROUPS:
            return Estimate(value)
        variance = (influence**2).sum() * self.count / (self.count - 1)
        return Estimate(value, float(np.sqrt(variance)), max(self.effective_count - 1, 1))

    def share_interval(self, share: Estimate) -> Interval | None:
        """Return Wilson's interval on the effective sample size, which stays wide if every outcome is No."""
        if share.error is None:
            return None
        p = min(max(share.value, 0), 1)
        sample_size = (
            p * (1 - p) / share.error**2 if share.error > 1e-12 and 0 < p < 1 else self.effective_count
        )
        shrinkage = share.get_critical_value() ** 2 / sample_size
        margin = np.sqrt(shrinkage * p * (1 - p) + shrinkage**2 / 4)
        low = (p + shrinkage / 2 - margin) / (1 + shrinkage)
        high = (p + shrinkage / 2 + margin) / (1 + shrinkage)
        return float(max(low, 0)), float(min(high, 1))
