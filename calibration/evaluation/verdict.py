"""A one-off calibration test on all counted data. Unlike a detector, it must not be repeated daily.

Each statistic that a report compares with an ideal value is tested. The significance levels sum to 5%.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from calibd.calibration.arrays.table import Array, Table, count_distinct
from calibd.calibration.evaluation.reliability import ReliabilityBin, get_probability_cells
from calibd.calibration.model.reasons import ExclusionReason
from calibd.calibration.scoring import binary, vectors
from calibd.calibration.scoring.e_values import Fault
from calibd.calibration.scoring.quantile import COVERAGES
from calibd.calibration.scoring.registry import get_forecast_kind
from calibd.calibration.stats.estimates import Clusters, Estimate
from calibd.calibration.stats.logistic import compute_clipped_logit
from calibd.calibration.stats.shares import ShareDeviation, measure_deviation

MEAN_ALPHA = 0.02  # for the gap, and again for the favoured side's gap
SPREAD_ALPHA = 0.005  # for the slope, or divided among the coverages
CURVE_ALPHA = 0.005  # divided among the points of the curve
DISPLAYED_ALPHA = 0.05  # of the intervals that a report shows
POWER_MARGIN = 0.84  # standard errors beyond the critical value at which the test has 80% power

VerdictName = Fault | Literal["miscalibrated", "borderline", "calibrated", "too_little_data", "not_testable"]
type _DetectedFault = tuple[VerdictName, Estimate]


@dataclass(frozen=True)
class Verdict:
    """`size` is observed minus forecast, for the statistic that decided the finding.

    The counts are set if the finding includes questions behind the watermark.
    """

    finding: VerdictName
    size: Estimate | None = None
    detectable_gap: float | None = None
    unsettled_count: int = 0
    awaited_count: int = 0


class SlopeDeviation(Estimate):
    """The favoured side's gap, with each forecast weighted by the magnitude of its log-odds."""


@dataclass(frozen=True)
class _MeanTest:
    """Tests a mean against 0.

    Twenty unlikely events that all fail to happen have no variance, yet prove nothing. The standard error is
    therefore at least `null_error`, that of independent outcomes under calibrated forecasts.
    """

    estimate: Estimate
    null_error: float

    @property
    def error(self) -> float:
        return max(self.estimate.error or 0, self.null_error, 1e-12)

    @property
    def score(self) -> float:
        return self.estimate.value / self.error

    def is_significant(self, alpha: float) -> bool:
        return self.estimate.error is not None and abs(self.score) >= self.estimate.get_critical_value(
            1 - alpha
        )


class _Tests:
    """The tests of one kind of forecast."""

    gap: _MeanTest
    outward: _MeanTest

    def __init__(self, rows: Table, bins: Table) -> None:
        self._rows, self._bins = rows, bins

    @cached_property
    def _cells(self) -> Table:
        return get_probability_cells(self._rows, self._bins)

    def confirms_slope(self, size: Estimate) -> bool:
        """Return whether a confidence fault with the sign of `size` remains after adjusting for the gap."""
        return True

    def detect_spread(self) -> _DetectedFault | None:
        return None

    def find_borderline(self) -> Estimate | None:
        """Return a headline statistic whose 95% interval excludes its ideal value, if there is one."""
        return None

    def measure_points(self, points: Sequence[ReliabilityBin]) -> Iterator[ShareDeviation | None]:
        for point in points:
            cells = self._cells[self._cells.bin == round(point.low * binary.BIN_COUNT)]
            template = f"what was given {point.forecast:.1%} on average happened {{share}} of the time"
            yield measure_deviation(cells, cells.outcome, cells.outcome, point.forecast, template)


class _BinaryTests(_Tests):
    def __init__(self, rows: Table, bins: Table) -> None:
        super().__init__(rows, bins)
        cells = self._cells
        probability = cells.p / cells.weight
        self._clusters = Clusters(cells.cluster, cells.weight)
        self._residual = cells.outcome * cells.weight - cells.p
        self._variance = cells.weight**2 * probability * (1 - probability)
        self._log_odds = np.round(compute_clipped_logit(probability), 12)
        self.outward = self._test_residuals(np.sign(self._log_odds))  # a forecast of 0.5 favours neither side
        self.gap = _MeanTest(
            Clusters(rows.cluster, rows.weight).mean(rows.outcome * rows.weight - rows.p),
            _compute_null_error(rows.p * (rows.weight - rows.p), rows),
        )

    def _test_residuals(self, factor: Array) -> _MeanTest:
        estimate = self._clusters.mean(factor * self._residual)
        return _MeanTest(estimate, _compute_null_error(factor**2 * self._variance, self._cells))

    def confirms_slope(self, size: Estimate) -> bool:
        """Run the score test of the logistic slope, with a free intercept."""
        centre = np.average(self._log_odds, weights=self._variance / self._cells.weight + 1e-12)
        slope = self._test_residuals(np.round(self._log_odds - centre, 9))
        return slope.score * size.value > 0 and slope.is_significant(DISPLAYED_ALPHA)

    def detect_spread(self) -> _DetectedFault | None:
        mean_magnitude = np.average(np.abs(self._log_odds), weights=self._cells.weight)
        test = self._test_residuals(self._log_odds / max(mean_magnitude, 1e-12))
        if test.is_significant(SPREAD_ALPHA) and self.confirms_slope(test.estimate):
            return _name_confidence_fault(test.estimate), SlopeDeviation(**vars(test.estimate))
        return None

    def find_borderline(self) -> Estimate | None:
        return self.gap.estimate if self.gap.is_significant(DISPLAYED_ALPHA) else None


class _VectorTests(_Tests):
    """The tests of vector forecasts, through the binary events that they imply."""

    def __init__(self, rows: Table, bins: Table) -> None:
        super().__init__(rows, bins)
        clusters, columns = Clusters(rows.cluster, rows.weight), np.empty((5, len(rows)))
        for indexes, events in vectors.iter_binary_events(rows):
            columns[:, indexes] = (
                *events.compute_gap_bounds(),
                *events.compute_outward_bounds(),
                events.compute_min_variance(),
            )

        def test_bounds(lower_bound: Array, upper_bound: Array) -> _MeanTest:
            """Test the bound that is nearest to 0. The bounds differ where outcomes tie with a quantile."""
            low, high = clusters.mean(rows.weight * lower_bound), clusters.mean(rows.weight * upper_bound)
            estimate = low if low.value > 0 else high if high.value < 0 else replace(high, value=0.0)
            return _MeanTest(estimate, _compute_null_error(rows.weight**2 * columns[4], rows))

        self.gap, self.outward = test_bounds(*columns[:2]), test_bounds(*columns[2:4])


class _QuantileTests(_VectorTests):
    """Adds tests of interval coverage, for quantile and CDF forecasts."""

    def _get_shares_below(self, levels: Sequence[float]) -> dict[float, Array]:
        """Return, by level, bounds on whether each outcome is below that quantile; NaN without the level."""
        shares = {level: np.full((2, len(self._rows)), np.nan) for level in levels}
        for indexes, events in vectors.iter_binary_events(self._rows):
            for column, level in enumerate(np.round(1 - events.p[0], 9).tolist()):
                if level in shares:
                    shares[level][:, indexes] = (
                        1 - events.max_outcome[:, column],
                        1 - events.min_outcome[:, column],
                    )
        return shares

    @cached_property
    def _coverages(self) -> list[ShareDeviation]:
        ends = [(level, round(1 - level, 9)) for level in COVERAGES.values()]
        shares, deviations = self._get_shares_below([level for pair in ends for level in pair]), []
        for lower, upper in ends:
            coverage_range = shares[upper] - shares[lower][::-1]
            lower_bound, upper_bound = np.maximum(coverage_range, 0)
            nominal = round(upper - lower, 9)
            template = f"{nominal:.0%} intervals held {{share}} of outcomes"
            deviations.append(measure_deviation(self._rows, lower_bound, upper_bound, nominal, template))
        return sorted(filter(None, deviations), key=lambda deviation: deviation.p_value)

    def detect_spread(self) -> _DetectedFault | None:
        if self._coverages and (worst := self._coverages[0]).p_value < SPREAD_ALPHA / len(COVERAGES):
            return _name_confidence_fault(worst), worst
        return None

    def find_borderline(self) -> Estimate | None:
        nominal = get_forecast_kind(self._rows).headline_coverage
        return next(
            (
                deviation
                for deviation in self._coverages
                if deviation.nominal == nominal and deviation.excludes_nominal
            ),
            None,
        )

    def measure_points(self, points: Sequence[ReliabilityBin]) -> Iterator[ShareDeviation | None]:
        shares = self._get_shares_below([round(point.forecast, 9) for point in points])
        for level, (lower_bound, upper_bound) in shares.items():
            template = f"{{share}} of outcomes fell below their {100 * level:g}% quantile"
            yield measure_deviation(self._rows, lower_bound, upper_bound, level, template)


def _build_tests(rows: Table, bins: Table) -> _Tests:
    kind = get_forecast_kind(rows)
    if kind is binary.KIND:
        return _BinaryTests(rows, bins)
    return _QuantileTests(rows, bins) if kind.has_intervals else _VectorTests(rows, bins)


def compute_verdict(rows: Table, bins: Table, curve: Sequence[ReliabilityBin]) -> Verdict:
    """Test the counted `rows`, given the `Rows.bins` that they refer to and their reliability curve."""
    if not len(rows):
        return Verdict("too_little_data")
    if get_forecast_kind(rows).is_point:
        return Verdict("not_testable")
    tests = _build_tests(rows, bins)
    gap = tests.gap
    if gap.estimate.error is None:
        return Verdict("too_little_data")
    detectable_gap = _get_detectable_gap(gap)
    if detection := _detect_mean(tests) or tests.detect_spread() or _detect_curve(tests, curve):
        return Verdict(*detection, detectable_gap)
    if borderline := tests.find_borderline():
        return Verdict("borderline", borderline, detectable_gap)
    return Verdict("calibrated", gap.estimate, detectable_gap)


def extend_verdict(verdict: Verdict, selection: Table, bins: Table) -> Verdict:
    """Return the fault that the rows behind the watermark show for any awaited outcomes, or `verdict`."""
    is_unsettled = selection.reason == ExclusionReason.BEHIND_WATERMARK
    if verdict.finding not in ("calibrated", "borderline", "too_little_data") or not is_unsettled.any():
        return verdict
    is_awaited = np.isin(selection.reason, (ExclusionReason.UNRESOLVED, ExclusionReason.NO_TRUTH))
    awaited = selection[is_awaited & (selection.due_at <= selection.due_at[is_unsettled].max())]
    rows = selection[is_unsettled | (selection.reason == ExclusionReason.COUNTED)]
    tests = _build_tests(rows, bins)
    if not (detection := _detect_mean(tests)):
        return verdict
    finding, size = detection
    test = tests.gap if finding in ("too_low", "too_high") else tests.outward
    # An awaited forecast's residual is at most its weight, in either direction.
    awaited_share = float(awaited.weight.sum() / rows.weight.sum())
    lowest = replace(size, value=max(abs(size.value) - awaited_share, 0))
    if not replace(test, estimate=lowest).is_significant(MEAN_ALPHA):
        return verdict
    counts = count_distinct(selection.question[is_unsettled]), count_distinct(awaited.question)
    return Verdict(finding, size, _get_detectable_gap(tests.gap), *counts)


def _get_detectable_gap(gap: _MeanTest) -> float:
    return (gap.estimate.get_critical_value(1 - MEAN_ALPHA) + POWER_MARGIN) * gap.error


def _detect_mean(tests: _Tests) -> _DetectedFault | None:
    gap, outward = tests.gap, tests.outward
    has_gap = gap.is_significant(MEAN_ALPHA)
    gap_dominates = has_gap and abs(gap.score) >= abs(outward.score) * (1 - 1e-9)
    if not gap_dominates and outward.is_significant(MEAN_ALPHA) and tests.confirms_slope(outward.estimate):
        return _name_confidence_fault(outward.estimate), outward.estimate
    if has_gap:
        return "too_low" if gap.score > 0 else "too_high", gap.estimate
    return None


def _detect_curve(tests: _Tests, curve: Sequence[ReliabilityBin]) -> _DetectedFault | None:
    # The exact test is stricter than the displayed interval, so other points cannot fail it.
    outliers = [
        point
        for point in curve
        if point.interval and not point.interval[0] <= point.forecast <= point.interval[1]
    ]
    deviations = filter(None, tests.measure_points(outliers) if outliers else ())
    worst = min(deviations, key=lambda deviation: deviation.p_value, default=None)
    return ("miscalibrated", worst) if worst and worst.p_value < CURVE_ALPHA / len(curve) else None


def _name_confidence_fault(size: Estimate) -> Fault:
    return "underconfident" if size.value > 0 else "overconfident"


def _compute_null_error(variances: Array, rows: Table) -> float:
    return float(np.sqrt(max(variances.sum(), 1e-12)) / rows.weight.sum())
