"""Scores of a forecast that is given as sorted random draws. docs/scores.md has the formulas."""

import numpy as np

from calibd.calibration.arrays.table import Array, Table, unpack_vectors
from calibd.calibration.model.monitor import Monitor
from calibd.calibration.scoring import cdf, point, quantile
from calibd.calibration.scoring.forecast_kind import Axis, ForecastKind


def compute_scores(forecasts: Table, axis: Axis, monitor: Monitor) -> dict[str, Array]:
    """Return the scores of `forecasts`, which share `axis`.

    A calibrated forecast's outcome has a uniform rank among its n draws, so the PIT is taken from that rank
    out of n + 1. A share of n would make a small sample look overconfident.
    """
    errors, fits = point.compute_errors(unpack_vectors(forecasts.vector), forecasts, monitor)
    count = errors.shape[1]
    levels = (np.arange(count) + 0.5) / count
    losses = ((errors >= 0) - levels) * errors
    below, at_most = (errors < 0).sum(axis=1), (errors <= 0).sum(axis=1)
    low, high = below / (count + 1), (at_most + 1) / (count + 1)
    return {
        "fits": fits,
        "pit_low": low,
        "pit_high": high,
        "crps": 2 * losses.mean(axis=1),
        "ae_median": np.abs(np.median(errors, axis=1)),
        "se_mean": errors.mean(axis=1) ** 2,
        "bias": 1 - (below + at_most) / count,
        "pit": (low + high) / 2,
        **cdf.compute_coverages(low, high),
    }


KIND = ForecastKind(
    score_ranges=frozendict(
        {
            **dict.fromkeys(["crps", "ae_median", "se_mean"], (0.0, np.inf)),
            "bias": (-1.0, 1.0),
            **dict.fromkeys(["pit", *quantile.COVERAGES], (0.0, 1.0)),
        }
    ),
    losses=("crps",),
    shift_score="bias",
    headline_scores=("coverage_95", "crps"),
    table_scores=("crps", "bias", "coverage_50", "coverage_95"),
    fault_templates=quantile.KIND.fault_templates,
    headline_coverage=0.95,
    compute_scores=compute_scores,
    build_binary_events=cdf.build_binary_events,
    evaluate_levels=cdf.evaluate_levels,
    list_caveats=point.list_caveats,
)
