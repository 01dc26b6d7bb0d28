"""Test an observed share, such as a coverage or one point of a curve, against its nominal value."""

from dataclasses import dataclass

import numpy as np
lazy from scipy.special import betainc, ndtri

from calibd.calibration.arrays.table import Array, Table
from calibd.calibration.stats.estimates import Clusters, Estimate, Interval


@dataclass(frozen=True, kw_only=True)
class ShareDeviation(Estimate):
    """`value` is the observed share minus `nominal`. `template` is a phrase with a `{share}` field."""

    nominal: float
    share_interval: Interval
    p_value: float
    template: str

    def interval(self, low: float = -np.inf, high: float = np.inf) -> Interval:
        return self.share_interval[0] - self.nominal, self.share_interval[1] - self.nominal

    @property
    def excludes_nominal(self) -> bool:
        return not self.share_interval[0] <= self.nominal <= self.share_interval[1]


def measure_deviation(
    rows: Table, min_outcome: Array, max_outcome: Array, nominal: float, template: str
) -> ShareDeviation | None:
    """Test the weighted mean outcome of `rows` against `nominal`.

    `min_outcome` and `max_outcome` bound each row's outcome and differ on a tie; the bound nearer to
    `nominal` is tested. Rows with NaN are ignored. Return None if too few groups remain, or if the bounds
    enclose `nominal`.
    """
    is_known = ~np.isnan(min_outcome)
    rows = rows.select_columns("question", "cluster", "weight")[is_known]
    if not len(rows):
        return None
    clusters = Clusters(rows.cluster, rows.weight)
    lower, upper = (clusters.mean(rows.weight * bound[is_known]) for bound in (min_outcome, max_outcome))
    share = lower if lower.value > nominal else upper
    interval = clusters.share_interval(share)
    if interval is None or lower.value <= nominal <= upper.value:
        return None
    return ShareDeviation(
        share.value - nominal,
        share.error,
        share.degrees_of_freedom,
        nominal=nominal,
        share_interval=interval,
        p_value=_compute_p_value(share, nominal, clusters, Clusters(rows.question, rows.weight)),
        template=template,
    )


def _compute_p_value(share: Estimate, nominal: float, groups: Clusters, questions: Clusters) -> float:
    """Return the two-sided exact binomial p-value at the effective sample size (Korn and Graubard, 1998)."""
    observed = min(max(share.value, 0), 1)
    variance = observed * (1 - observed)
    if variance <= nominal * (1 - nominal) / 2:
        # Too few events to estimate the correlation within groups, so assume that it is 1.
        sample_size = groups.effective_count
    else:
        independent_size = variance / max(share.error or 0, 1e-12) ** 2
        sample_size = min(
            independent_size * (ndtri(0.975) / share.get_critical_value()) ** 2, questions.effective_count
        )
    if observed < nominal:
        observed, nominal = 1 - observed, 1 - nominal
    event_count = observed * sample_size
    return min(2 * float(betainc(event_count, sample_size - event_count + 1, nominal)), 1)
