"""Distributions that are given by a median and a width, as the hubs' 23 quantiles.

The width is the standard deviation: of the natural logarithm, for those in `LOGARITHMIC_DISTRIBUTIONS`.
"""

from math import acos, copysign, cos, exp, sqrt
from statistics import NormalDist
from typing import Literal

Distribution = Literal["normal", "lognormal", "t", "log_t"]

HUB_LEVELS = (0.01, 0.025, *(step / 20 for step in range(1, 20)), 0.975, 0.99)
LOGARITHMIC_DISTRIBUTIONS = ("lognormal", "log_t")


def _compute_t_quantile(level: float) -> float:
    """Return a quantile of Student's t with 4 degrees of freedom (Shaw, 2006), scaled to variance 1."""
    root = sqrt(4 * level * (1 - level))
    return copysign(sqrt(2 * max(cos(acos(root) / 3) / root - 1, 0)), level - 0.5)


_NORMAL_QUANTILES = tuple(map(NormalDist().inv_cdf, HUB_LEVELS))
_T_QUANTILES = tuple(map(_compute_t_quantile, HUB_LEVELS))
# The offset from the median at each of `HUB_LEVELS`, for a width of 1.
STANDARD_QUANTILES = frozendict(
    normal=_NORMAL_QUANTILES, lognormal=_NORMAL_QUANTILES, t=_T_QUANTILES, log_t=_T_QUANTILES
)


def compute_hub_quantiles(distribution: Distribution, median: float, width: float) -> list[float]:
    """Return the quantiles at `HUB_LEVELS`, or raise `ValueError`."""
    offsets = [width * quantile for quantile in STANDARD_QUANTILES[distribution]]
    if distribution not in LOGARITHMIC_DISTRIBUTIONS:
        return [median + offset for offset in offsets]
    try:
        return [median * exp(offset) for offset in offsets]
    except OverflowError:
        raise ValueError("width is too large: a lognormal's is that of the logarithm, such as 0.2") from None
