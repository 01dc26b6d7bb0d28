"""The sequential comparison, and the bounds on loss differences that its validity rests on."""

import numpy as np
import pytest
from scipy.optimize import brentq

from calibd.calibration.arrays.table import Table
from calibd.calibration.comparison.losses import compute_vector_losses
from calibd.calibration.comparison.sequential import compare_sequentially


def compare_differences(differences, bounds, *, is_bounded):
    days = np.arange(len(differences))
    groups = Table(day=days, difference=differences, bound=bounds, normalized=differences / bounds)
    return compare_sequentially(groups, is_binary=is_bounded, is_bounded=is_bounded, day_cap=20)


def test_interval_matches_the_mixture_of_choe_and_ramdas():
    differences = np.random.default_rng(0).uniform(-0.3, 0.4, 500)
    rates = np.array([0.05, 0.1, 0.2, 0.4, 0.7])
    penalties = (rates + np.log1p(-rates)) * (differences**2).sum()
    margin = brentq(lambda x: np.exp(rates * 500 * x + penalties).mean() - 40, 0, 1)
    low, high = compare_differences(differences, np.ones(500), is_bounded=True).interval
    assert (high + low) / 2 == pytest.approx(differences.mean())
    assert (high - low) / 2 == pytest.approx(margin, rel=0.01)


def test_unbounded_interval_covers_at_every_look_despite_rare_large_losses():
    """Each difference has mean 0, but is positive 9 times in 10, so a normal interval soon excludes 0."""
    rng, failure_count = np.random.default_rng(1), 0
    for _ in range(100):
        bounds = rng.lognormal(5, 2, 200)
        differences = bounds * np.where(rng.random(200) < 0.1, -1, 1 / 9)
        path = compare_differences(differences, bounds, is_bounded=False).path
        failure_count += ((path.low > 0) | (path.high < 0) | (path.better >= 0)).any()
    assert failure_count <= 5


def test_wis_bound_is_the_largest_difference_over_outcomes():
    axis = {"kind": "quantile", "levels": [0.1, 0.5, 0.8]}
    for quantiles in np.sort(np.random.default_rng(2).normal(size=(20, 2, 3)), axis=2):
        outcomes = np.array([*quantiles.ravel(), -1e3, 1e3, 0])
        sides = [
            Table(
                vector=np.array([side.tobytes()] * 9, dtype=object), scale=np.full(9, axis), observed=outcomes
            )
            for side in quantiles
        ]
        losses = compute_vector_losses(*sides, "quantile", "natural")
        assert losses.bound == pytest.approx(np.abs(losses.first_loss - losses.second_loss).max())


def test_crps_bound_is_the_largest_difference_over_outcomes():
    rng = np.random.default_rng(3)
    samples = [np.sort(rng.normal(size=size)) for size in (3, 5)]
    outcomes, sides = np.concatenate([*samples, [-50, 50]]), []
    for draws in samples:
        crps = np.abs(draws - outcomes[:, None]).mean(axis=1) - np.abs(draws - draws[:, None]).mean() / 2
        sides.append(
            Table(vector=np.array([draws.tobytes()] * 10, dtype=object), crps=crps, unit=np.ones(10))
        )
    losses = compute_vector_losses(*sides, "sample", "natural")
    assert losses.bound == pytest.approx(np.abs(sides[0].crps - sides[1].crps).max())
