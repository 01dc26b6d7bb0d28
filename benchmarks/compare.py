"""False verdicts between equals, days to a verdict, and the interval's coverage, for `calibd compare`.

Run `python -m benchmarks.compare`. Each run has three questions a day for three years, open for 30 to 180
days, and is looked at every day. Days count from the start to the watermark's passing the deciding due day.
"""

import argparse
from functools import partial

import numpy as np
from scipy.special import expit, logit, ndtri
from scipy.stats import norm

from benchmarks.early_worlds import DAYS, DISTORTIONS, simulate_single_forecasts
from calibd.calibration.arrays.table import Table
from calibd.calibration.comparison.losses import compute_binary_losses, compute_vector_losses
from calibd.calibration.comparison.sequential import compare_sequentially
from calibd.calibration.model.monitor import Monitor

LEVELS = np.array([0.025, 0.1, 0.25, 0.5, 0.75, 0.9, 0.975])


def simulate_binary(first_fault, second_fault, rng, world):
    """Return the losses of two distortions of a calibrated forecaster, and their expected difference."""
    truth = world.forecasts.value
    first, second = (
        expit(DISTORTIONS[fault](logit(truth), 1, rng)) if fault else truth
        for fault in (first_fault, second_fault)
    )
    expected = (first - truth) ** 2 - (second - truth) ** 2
    return compute_binary_losses(first, second, world.questions.outcome), expected


def simulate_quantiles(first_options, second_options, rng, world, unit_spread=1.5):
    """The same for WIS. Outcomes are normal, and `unit_spread` is that of the questions' log units."""
    count = len(world.questions)
    units = rng.lognormal(0, unit_spread, count)
    scale = np.full(count, {"kind": "quantile", "levels": LEVELS.tolist()})
    sides, expected_losses = [], []
    observed = units * rng.normal(size=count)
    for options in (first_options, second_options):
        centres = options.get("shift", 0) + options.get("noise", 0) * rng.normal(size=(count, 1))
        standard = centres + options.get("width", 1) * ndtri(LEVELS)
        vectors = np.array([row.tobytes() for row in standard * units[:, None]], dtype=object)
        sides.append(Table(vector=vectors, scale=scale, observed=observed))
        pinball = norm.pdf(standard) + standard * (norm.cdf(standard) - LEVELS)
        expected_losses.append(2 * units * pinball.mean(axis=1))
    return compute_vector_losses(*sides, "quantile", "natural"), expected_losses[0] - expected_losses[1]


def measure_run(simulate, seed):
    """Return the days to a verdict for each side and to an interval without 0, and whether it ever missed."""
    rng = np.random.default_rng(seed)
    world = simulate_single_forecasts(rng)
    losses, expected = simulate(rng, world)
    differences = losses.first_loss - losses.second_loss
    groups = Table(
        day=world.questions.opened + world.questions.lifetime,
        published=world.questions.published,
        difference=differences,
        bound=losses.bound,
        normalized=differences / np.maximum(losses.normalizer, 1e-300),
        expected=expected,
    ).sorted_by("day")
    groups = groups[groups.day < DAYS]
    is_binary = simulate.func is simulate_binary
    test = compare_sequentially(groups, is_binary=is_binary, is_bounded=is_binary, day_cap=Monitor.day_cap)
    path, counts = test.path, groups.runs("day").ends
    seen_on = np.maximum.accumulate(np.clip(groups.published, groups.day, groups.day + 30))[counts - 1]
    target = groups.expected.cumsum()[counts - 1] / counts
    masks = (path.better == 0, path.better == 1, (path.low > 0) | (path.high < 0))
    days = [seen_on[mask][0] if mask.any() else np.inf for mask in masks]
    return *days, ((target < path.low) | (target > path.high)).any()


EQUALS = frozendict(
    {
        "Brier, equal noise": partial(simulate_binary, "noisy", "noisy"),
        "WIS, equal noise": partial(simulate_quantiles, {"noise": 0.5}, {"noise": 0.5}),
        "WIS, opposite shifts": partial(simulate_quantiles, {"shift": 0.5}, {"shift": -0.5}),
    }
)
FAULTS = frozendict(
    {
        **{
            f"Brier, B {fault}": partial(simulate_binary, None, fault)
            for fault in ("overconfident", "too_high", "noisy")
        },
        "WIS in one unit, B half as wide": partial(simulate_quantiles, {}, {"width": 0.5}, unit_spread=0),
        "WIS, B half as wide": partial(simulate_quantiles, {}, {"width": 0.5}),
        "WIS, B shifted by 0.5 sd": partial(simulate_quantiles, {}, {"shift": 0.5}),
    }
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000, help="for equals; faults get a fifth")
    run_count = parser.parse_args().runs
    print("| case | runs | A named | B named | median days to a verdict | to exclude 0 | interval missed |")
    print("| --- " * 7 + "|")
    for name, simulate in {**EQUALS, **FAULTS}.items():
        count = run_count if name in EQUALS else max(run_count // 5, 1)
        *days, has_missed = np.array([measure_run(simulate, seed) for seed in range(count)]).T
        shares = [f"{np.isfinite(side).mean():.1%}" for side in days[:2]]
        medians = [f"{median:.0f}" if (median := np.median(days[i])) < np.inf else "-" for i in (0, 2)]
        print(
            f"| {' | '.join([name, str(count), *shares, *medians])} | {has_missed.mean():.1%} |", flush=True
        )


if __name__ == "__main__":
    main()
