"""Scores of quantile forecasts (Bracher, Ray, Gneiting and Reich, 2021). docs/scores.md has the formulas."""

import numpy as np

from calibd.calibration.arrays.table import Array, Table, unpack_vectors
from calibd.calibration.model.monitor import Monitor
from calibd.calibration.scoring.binary_events import BinaryEvents
from calibd.calibration.scoring.forecast_kind import Axis, ForecastKind

# For each coverage score, the level of its interval's lower bound.
COVERAGES = frozendict(coverage_50=0.25, coverage_90=0.05, coverage_95=0.025)


def compute_scores(forecasts: Table, axis: Axis, monitor: Monitor) -> dict[str, Array]:
    """Return the scores that the levels of `axis` allow.

    `below` counts the quantiles less than the outcome, and `at_most` those less than or equal to it.
    """
    levels, quantiles, y = np.array(axis["levels"]), unpack_vectors(forecasts.vector), forecasts.observed
    fits = np.isfinite(y)
    if monitor.scale == "log":
        fits &= (y >= 0) & (quantiles[:, 0] >= 0)
        quantiles, y = np.log1p(np.maximum(quantiles, 0)), np.log1p(np.maximum(y, 0))
    excess = quantiles - np.where(fits, y, 0)[:, None]
    below, at_most = (excess < 0).sum(axis=1, dtype=np.int32), (excess <= 0).sum(axis=1, dtype=np.int32)
    scores = {"wis": compute_wis(excess, levels)}

    lower, upper = find_central_intervals(levels)
    median = np.flatnonzero(levels == 0.5)
    if 2 * len(lower) + len(median) == len(levels):
        term_count = len(levels) / 2
        over, under = np.maximum(excess, 0), np.maximum(-excess, 0)
        scores["dispersion"] = (levels[lower] * (quantiles[:, upper] - quantiles[:, lower])).sum(
            axis=1
        ) / term_count
        scores["overprediction"] = (over[:, lower].sum(axis=1) + over[:, median].sum(axis=1) / 2) / term_count
        scores["underprediction"] = (
            under[:, upper].sum(axis=1) + under[:, median].sum(axis=1) / 2
        ) / term_count
    if len(median):
        scores["ae_median"] = np.abs(excess[:, median[0]])
    if levels[0] <= 0.5 <= levels[-1]:
        scores["bias"] = _compute_bias(levels, excess, below, at_most)
    if len(lower):
        covered = (excess[:, lower] <= 0) & (excess[:, upper] >= 0)
        scores["coverage_deviation"] = (covered - (1 - 2 * levels[lower])).mean(axis=1)
        for name, level in COVERAGES.items():
            if level in levels[lower]:
                scores[name] = covered[:, np.searchsorted(levels[lower], level)].astype(float)
    return {"fits": fits, "below": below, "at_most": at_most, **scores}


def compute_wis(excess: Array, levels: Array) -> Array:
    """Return the weighted interval score of each row of `excess`: the quantiles minus the outcome."""
    return np.asarray(2 * (((excess >= 0) - levels) * excess).mean(axis=1))


def find_central_intervals(levels: Array) -> tuple[Array, Array]:
    """Return the indices in `levels` of each central interval's lower and upper bounds, widest first."""
    mirrored = np.round(1 - levels, 9)
    lower = np.flatnonzero((levels < 0.5) & np.isin(mirrored, levels))
    return lower, np.searchsorted(levels, mirrored[lower])


def _compute_bias(levels: Array, excess: Array, below: Array, at_most: Array) -> Array:
    median_position = np.interp(0.5, levels, np.arange(len(levels)))
    left, right = excess[:, int(np.floor(median_position))], excess[:, int(np.ceil(median_position))]
    median_excess = left + (right - left) * (median_position % 1)
    padded = np.concatenate([[0], levels, [1]])
    level = np.select([median_excess > 0, median_excess < 0], [padded[at_most], padded[below + 1]], 0.5)
    return np.asarray(1 - 2 * level)


def build_binary_events(rows: Table, axis: Axis) -> BinaryEvents:
    """Return one event per level: the outcome is above that quantile."""
    levels = np.array([axis["levels"]])
    level_indices = np.arange(levels.size)
    return BinaryEvents(
        1 - levels, level_indices < rows.below[:, None], level_indices < rows.at_most[:, None]
    )


def evaluate_levels(rows: Table, axis: Axis) -> tuple[Array, Array, Array]:
    """Return the levels, and two matrices with a column per level.

    The first is whether the outcome is at most the quantile. The second is whether it is in the central
    interval that ends at that level, or NaN if there is no such interval.
    """
    levels = np.array(axis["levels"])
    level_indices = np.arange(len(levels))
    not_above, not_below = level_indices >= rows.below[:, None], level_indices < rows.at_most[:, None]
    lower, upper = (np.append(ends, level_indices[levels == 0.5]) for ends in find_central_intervals(levels))
    covered = np.full(not_above.shape, np.nan)
    covered[:, lower] = covered[:, upper] = not_below[:, lower] & not_above[:, upper]
    return levels, not_above, covered


def may_mix_units(rows: Table) -> bool:
    """Return whether `rows` span several questions without a common target, whose units may differ."""
    return bool(rows.target[0] < 0 and (rows.question != rows.question[0]).any())


def list_caveats(rows: Table, monitor: Monitor) -> list[str]:
    caveats = []
    if monitor.scale == "natural" and may_mix_units(rows):
        caveats.append(
            "wis, its parts and ae_median mix the units of different questions; `--scale log` has none."
        )
    if (rows.axis != rows.axis[0]).any():
        caveats.append("The forecasts use different sets of levels, across which wis is not comparable.")
    return caveats


KIND = ForecastKind(
    score_ranges=frozendict(
        {
            **dict.fromkeys(
                ["wis", "dispersion", "overprediction", "underprediction", "ae_median"], (0.0, np.inf)
            ),
            "bias": (-1.0, 1.0),
            **dict.fromkeys(COVERAGES, (0.0, 1.0)),
            "coverage_deviation": (-1.0, 1.0),
        }
    ),
    losses=("wis",),
    shift_score="bias",
    headline_scores=("coverage_95", "wis"),
    table_scores=("wis", "bias", "coverage_50", "coverage_95"),
    fault_templates=frozendict(
        too_low="outcomes fell above their quantiles {size} too often",
        too_high="outcomes fell below their quantiles {size} too often",
        underconfident="outcomes fell in the tails {size} too seldom",
        overconfident="outcomes fell in the tails {size} too often",
    ),
    headline_coverage=0.95,
    compute_scores=compute_scores,
    build_binary_events=build_binary_events,
    evaluate_levels=evaluate_levels,
    list_caveats=list_caveats,
)
