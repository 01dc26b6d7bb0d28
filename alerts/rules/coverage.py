"""The `CoverageLow` rule on 95% intervals: an e-detector pages, and a fixed threshold warns.

Low coverage across a hub raises one alert.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from statistics import median

from calibd.alerts.rule_result import Labels, RuleResult
from calibd.calibration.detectors.base import TOP_QUESTION_COUNT, Detection, Explanation
from calibd.calibration.detectors.coverage import Coverage
from calibd.calibration.detectors.suite import COVERAGE_WEEKS, DetectorSuite
from calibd.store.times import format_iso_date

MIN_FORECASTS = 50
MIN_PEERS = 3
CLEAR_MARGIN = 0.2  # an alert clears this far above the threshold
PEER_MARGIN = 0.25  # during a hub-wide alert, a subject fires only this far below the median

type _CoverageBySuite = dict[DetectorSuite, Coverage]


def evaluate_coverage_rules(
    monitor: str,
    monitored: Sequence[DetectorSuite],
    peers: Sequence[DetectorSuite],
    threshold: float,
    threshold_factors: Mapping[DetectorSuite, int],
) -> Iterator[RuleResult]:
    """Evaluate `CoverageLow` for the hub that `peers` form, and for each `monitored` subject.

    A subject in `threshold_factors` is beyond the limit, and pages only at that multiple of the evidence.
    """
    recent = {
        suite: suite.compute_coverage()
        for suite in dict.fromkeys([*monitored, *peers])
        if suite.has_intervals
    }
    sufficient = {
        suite: coverage
        for suite, coverage in recent.items()
        if coverage and coverage.forecasts >= MIN_FORECASTS
    }
    peer_coverages = {suite: sufficient[suite] for suite in peers if suite in sufficient}
    is_hub = len({suite.subject.forecaster for suite in peer_coverages}) >= MIN_PEERS
    median_share = median(coverage.share for coverage in peer_coverages.values()) if is_hub else 1
    # Without recent outcomes, as in a hub's off-season, there is nothing to detect.
    detections = {
        suite: suite.get_detector("CoverageLow").evaluate(suite.settled_until)
        for suite, coverage in recent.items()
        if coverage
    }
    active_peers = [suite for suite in peers if suite in detections]
    triggered_peers = [suite for suite in active_peers if detections[suite].is_triggered]
    has_quorum = len({suite.subject.forecaster for suite in active_peers}) >= MIN_PEERS
    is_hub_triggered = has_quorum and 2 * len(triggered_peers) > len(active_peers)
    holding_count = sum(detections[suite].holds for suite in active_peers)
    is_hub_low = median_share < threshold or is_hub_triggered
    if len({suite.subject.forecaster for suite in peers if suite.has_intervals}) >= MIN_PEERS:
        yield RuleResult(
            "CoverageLow",
            Labels(monitor),
            starts=is_hub_low,
            holds=median_share < threshold + CLEAR_MARGIN
            or (has_quorum and 2 * holding_count > len(active_peers)),
            severity="critical" if is_hub_triggered else "warning",
            explain=partial(_explain_hub_detections, triggered_peers, len(active_peers))
            if is_hub_triggered
            else partial(_explain_hub, peer_coverages, median_share, threshold),
            unarmed_reason=None
            if is_hub or has_quorum
            else f"needs {MIN_PEERS} forecasters with recent outcomes",
        )
    for suite in monitored:
        if not suite.has_intervals:
            continue
        share, detection = (
            sufficient[suite].share if suite in sufficient else 1,
            detections.get(suite, Detection()),
        )
        if detection.is_triggered and suite in threshold_factors:
            strict = suite.get_strict_detector("CoverageLow", threshold_factors[suite])
            detection = detection._replace(is_triggered=strict.evaluate(suite.settled_until).is_triggered)
        # A hub-wide alert replaces a subject's own, but a hub-wide warning does not replace a page.
        is_replaced = is_hub_triggered if detection.is_triggered else is_hub_low
        is_distinct = not is_replaced or (is_hub and share < median_share - PEER_MARGIN)
        is_distinct &= not (has_quorum and suite.subject.forecaster is None)
        is_armed = suite in sufficient or (suite in detections and not detection.unarmed_reason)
        yield RuleResult(
            "CoverageLow",
            Labels(monitor, *suite.subject),
            starts=is_distinct and (share < threshold or detection.is_triggered),
            holds=share < threshold + CLEAR_MARGIN or detection.holds,
            severity="critical" if detection.is_triggered else "warning",
            explain=partial(_explain_detection, suite)
            if detection.is_triggered or suite not in sufficient
            else partial(_explain_subject, suite, sufficient, median_share if is_hub else None),
            unarmed_reason=None if is_armed else f"needs outcomes within the last {COVERAGE_WEEKS} weeks",
            level=detection.level,
        )


def _explain_detection(suite: DetectorSuite) -> Explanation:
    return suite.get_detector("CoverageLow").explain(suite.settled_until)


def _explain_hub_detections(triggered: Sequence[DetectorSuite], peer_count: int) -> Explanation:
    example = triggered[0]
    text, questions = _explain_detection(example)
    return Explanation(
        f"Most of the hub is missing together: {len(triggered)} of {peer_count} models and targets. "
        f"For example, for {example.subject.forecaster or 'the pool'}, {text}",
        questions,
    )


def _explain_subject(
    suite: DetectorSuite, sufficient: _CoverageBySuite, median_share: float | None
) -> Explanation:
    coverage = sufficient[suite]
    text = (
        f"95% intervals held only {coverage.share:.0%} of {coverage.forecasts:,} outcomes due since "
        f"{format_iso_date(coverage.since)} "
        f"(week by week, {coverage.worst_week:.0%} to {coverage.best_week:.0%})."
    )
    if median_share is not None:
        text += f" For the median forecaster they held {median_share:.0%}."
    return Explanation(text, suite.list_missed_questions(coverage, TOP_QUESTION_COUNT))


def _explain_hub(peer_coverages: _CoverageBySuite, median_share: float, threshold: float) -> Explanation:
    shares = [coverage.share for coverage in peer_coverages.values()]
    median_suite = min(peer_coverages, key=lambda suite: abs(peer_coverages[suite].share - median_share))
    median_coverage = peer_coverages[median_suite]
    low_count = sum(share < threshold for share in shares)
    forecast_count = sum(coverage.forecasts for coverage in peer_coverages.values())
    text = (
        f"Most of the hub is missing together: for {low_count} of {len(shares)} models and targets, "
        f"95% intervals held under {threshold:.0%} of outcomes. The median is {median_share:.0%} "
        f"(from {min(shares):.0%} to {max(shares):.0%}), over {forecast_count:,} forecasts due since "
        f"{format_iso_date(median_coverage.since)}."
    )
    return Explanation(text, median_suite.list_missed_questions(median_coverage, TOP_QUESTION_COUNT))
