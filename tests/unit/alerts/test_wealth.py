"""The upper bound that lets a detector skip the days after the watermark."""

import numpy as np

from calibd.calibration.detectors.wealth import NO_DAY, accumulate_wealth, can_reach


def test_bound_admits_every_mean_that_the_recursion_reaches():
    rng = np.random.default_rng(0)
    for _ in range(300):
        day_count = rng.integers(1, 30)
        days, wealth = rng.integers(1, 10, day_count).cumsum(), rng.exponential(rng.choice([0.001, 5]), 3)
        log_returns = rng.normal(rng.normal(), 1, (day_count, 3))
        peak = accumulate_wealth(wealth, NO_DAY, days, log_returns, np.inf).mean(axis=1).max()
        assert can_reach(wealth, log_returns, peak)


def test_bound_rejects_threshold_above_best_run():
    log_returns = np.log([[0.5], [2], [3], [0.1]])  # the bound is (1 + 28 / 365.25) * 2 * 3 = 6.46
    assert can_reach(np.ones(1), log_returns, 6.4)
    assert not can_reach(np.ones(1), log_returns, 6.5)
