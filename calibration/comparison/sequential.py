"""A verdict and an interval on paired score differences, both valid however often they are read.

docs/versions.md has the formulas. The interval is that of Choe and Ramdas (2023), "Comparing sequential
forecasters", extended to differences whose bound varies by question, so that it serves unbounded scores.
"""

from dataclasses import dataclass

import numpy as np
lazy from scipy.special import logsumexp

from calibd.calibration.arrays.table import Array, Table
from calibd.calibration.stats.estimates import Interval

LOG_THRESHOLD = float(np.log(40))  # the interval's: 2.5% for each sign
_BET_BUDGET = 0.8  # the bets get 2% for each sign, because the interval can give a verdict too

# For binary forecasts, a stake of 1 is the likelihood ratio of one forecast against the mean of both.
_BINARY_STAKES = np.array([0.25, 0.5, 1])
_VECTOR_STAKES = np.array([0.05, 0.15, 0.4, 0.9])
_BOUNDED_RATES = np.array([0.7, 0.4, 0.2, 0.1, *0.05 / 2 ** np.arange(9)])
_BOUNDED_PRIOR = np.array([0.192] * 5 + [0.005] * 8)  # the small rates matter only for long histories
_UNBOUNDED_RATES = 2.0 ** np.arange(-24, 8)  # in units of 1 / the first bound
_MAX_SCALED_RATE = 0.75  # of rate × bound; the empirical Bernstein penalty diverges at 1


@dataclass(frozen=True)
class SequentialComparison:
    """`better` is 0 for the first forecaster, 1 for the second, and None without a verdict."""

    difference: float  # the first's loss minus the second's
    interval: Interval
    better: int | None
    decided_day: int | None
    evidence: float  # the larger of the two sides' e-values, as a multiple of the threshold
    groups_needed: float | None  # if the differences go on as so far; None if they favour neither side
    path: Table  # `day`, `difference`, `low`, `high` and `better` (−1 for none) at the end of each day


def compare_sequentially(
    groups: Table, *, is_binary: bool, is_bounded: bool, day_cap: float
) -> SequentialComparison:
    """Compare two forecasters on independent `groups`, which are sorted by `day` and not empty.

    A group has a `difference` in loss, a `bound` on its magnitude that does not depend on the outcome, and
    the difference `normalized` to [−1, 1] by a factor that does not either.
    """
    days = groups.runs("day")
    counts = days.ends
    means = groups.difference.cumsum()[counts - 1] / counts
    rates, log_prior = _choose_rates(groups.bound, is_bounded)
    penalties = np.stack([_compute_penalties(groups, rate).cumsum()[counts - 1] for rate in rates], axis=1)
    margins = _solve_margins(rates, log_prior - penalties) / counts
    mean_bounds = groups.bound.cumsum()[counts - 1] / counts
    low, high = np.maximum(means - margins, -mean_bounds), np.minimum(means + margins, mean_bounds)

    stakes = _BINARY_STAKES if is_binary else _VECTOR_STAKES
    stake_prior = np.log(_BET_BUDGET / len(stakes))
    log_wealth = []
    for sign in (-1, 1):
        returns = np.maximum(1 + sign * stakes * groups.normalized[:, None], 1e-300)
        log_wealth.append(np.minimum(days.sum(np.log(returns)), np.log(day_cap)).cumsum(axis=0))
    log_evidence = [logsumexp(wealth + stake_prior, axis=1) - LOG_THRESHOLD for wealth in log_wealth]

    # The bets weight questions unequally, so a verdict also needs the plain mean on its side.
    better = np.full(len(days), -1)
    for side, (excludes_zero, leads) in enumerate([(high < 0, means < 0), (low > 0, means > 0)]):
        has_crossed = np.logical_or.accumulate((log_evidence[side] >= 0) | excludes_zero)
        better[has_crossed & leads] = side
    path = Table(day=groups.day[days.starts], difference=means, low=low, high=high, better=better)
    difference, has_verdict = float(means[-1]), bool(better[-1] >= 0)
    leader = int(difference > 0)
    count = len(groups)
    log_e_values = np.append(log_wealth[leader][-1], rates * abs(difference) * count - penalties[-1])
    log_priors = np.append(np.full(len(stakes), stake_prior), log_prior)
    return SequentialComparison(
        difference=difference,
        interval=(float(low[-1]), float(high[-1])),
        better=leader if has_verdict else None,
        decided_day=int(path.day[np.argmax(better == leader)]) if has_verdict else None,
        evidence=float(np.exp(min(max(side[-1] for side in log_evidence), 700))),
        groups_needed=0 if has_verdict else _extrapolate_group_count(log_e_values, log_priors, count),
        path=path,
    )


def _choose_rates(bounds: Array, is_bounded: bool) -> tuple[Array, Array]:
    """Return the rates λ of the mixture and their log weights. Neither depends on an outcome."""
    if is_bounded:
        return _BOUNDED_RATES, np.log(_BOUNDED_PRIOR)
    first_bound = bounds[np.argmax(bounds > 0)] or 1
    return _UNBOUNDED_RATES / first_bound, np.full(len(_UNBOUNDED_RATES), -np.log(len(_UNBOUNDED_RATES)))


def _compute_penalties(groups: Table, rate: float) -> Array:
    """Return ψ for each group, such that exp(±rate × (difference − its expectation) − ψ) averages ≤ 1.

    It is the empirical Bernstein penalty (Fan, Grama and Liu, 2015), or Hoeffding's for a large bound.
    """
    scaled_rates = np.minimum(rate * groups.bound, 1e100)
    clipped = np.minimum(scaled_rates, _MAX_SCALED_RATE)
    ratios = groups.difference / np.where(groups.bound > 0, groups.bound, 1)
    bernstein = -(clipped + np.log1p(-clipped)) * ratios**2
    penalties: Array = np.where(scaled_rates <= _MAX_SCALED_RATE, bernstein, scaled_rates**2 / 2)
    return penalties


def _solve_margins(rates: Array, offsets: Array) -> Array:
    """Return, for each row of `offsets`, the x at which Σ exp(rates × x + offsets) reaches the threshold."""
    margins: Array = ((LOG_THRESHOLD - offsets) / rates).min(axis=1)
    for _ in range(6):  # Newton's method descends a convex function from above, so each step is conservative
        terms = np.exp(rates * margins[:, None] + offsets)
        total = terms.sum(axis=1)
        margins = margins - (np.log(total) - LOG_THRESHOLD) * total / (terms @ rates)
    return margins


def _extrapolate_group_count(log_e_values: Array, log_priors: Array, count: int) -> float | None:
    """Return how many more groups the fastest e-value needs to reach the threshold at its mean growth."""
    is_growing = log_e_values > 0
    if not is_growing.any():
        return None
    totals = count * (LOG_THRESHOLD - log_priors[is_growing]) / log_e_values[is_growing]
    return max(float(totals.min()) - count, 1)
