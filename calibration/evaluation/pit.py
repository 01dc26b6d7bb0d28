"""The histogram of the probability integral transform (PIT): the outcome's level in its own forecast."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from calibd.calibration.arrays.table import Array, Table
from calibd.calibration.scoring import cdf, vectors
from calibd.calibration.scoring.registry import get_kind_name
from calibd.calibration.stats.estimates import Clusters, Interval

_EDGES = np.arange(11) / 10


@dataclass(frozen=True)
class PitBin:
    low: float
    high: float
    share: float  # `high` − `low` if the forecasts are calibrated
    interval: Interval | None


def compute_pit_histogram(rows: Table) -> list[PitBin]:
    """Return the histogram of counted quantile, CDF or sample `rows`, and an empty list for other kinds.

    A PIT that is known only within a range is spread evenly over it (Czado, Gneiting and Held, 2009).
    """
    kind = get_kind_name(rows) if len(rows) else None
    if kind not in ("quantile", "cdf", "sample"):
        return []
    low, high = _bound_quantile_pit(rows) if kind == "quantile" else (rows.pit_low, rows.pit_high)
    below = cdf.compute_pit_cdf(low, high, _EDGES[1:-1])
    shares = np.diff(below, axis=1, prepend=0, append=1)
    clusters = Clusters(rows.cluster, rows.weight)
    estimates = [clusters.mean(rows.weight * column) for column in shares.T]
    return [
        PitBin(start, end, estimate.value, clusters.share_interval(estimate))
        for (start, end), estimate in zip(pairwise(_EDGES.tolist()), estimates, strict=True)
    ]


def _bound_quantile_pit(rows: Table) -> tuple[Array, Array]:
    """Return the levels of the nearest quantiles that are strictly below and above each outcome."""
    low, high = np.empty((2, len(rows)))
    for indices, block, axis in vectors.iter_axis_blocks(
        rows.select_columns("axis", "scale", "below", "at_most")
    ):
        levels = np.array([0, *axis["levels"], 1])
        low[indices], high[indices] = levels[block.below], levels[block.at_most + 1]
    return low, high
