"""Alert rules on forecast quality: one for each entry of `DETECTORS`, and the coverage rule."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

from calibd.alerts.rule_result import Labels, RuleResult
from calibd.alerts.rules.coverage import evaluate_coverage_rules
from calibd.alerts.settings import AlertName, AlertSettings
from calibd.calibration.arrays.table import DAY
from calibd.calibration.detectors.base import Detector
from calibd.calibration.detectors.registry import list_detector_names
from calibd.calibration.detectors.suite import DetectorSuite
from calibd.calibration.stats.estimates import MIN_GROUPS

MAX_EVIDENCE_AGE = 30 * DAY  # after the grace period; older evidence, as from a backfill, starts no alert
MIN_OVERFLOW_BETS = MIN_GROUPS  # a subject beyond the limit with fewer bets is tested only in the pool


class Overflow(NamedTuple):
    """The subjects beyond a monitor's limit. `candidates` may omit those that cannot raise an alert."""

    candidates: Sequence[DetectorSuite] = ()
    subject_count: int = 0

    @property
    def threshold_factor(self) -> int:
        """Makes these subjects share one false-alarm rate. It is a power of two, so it seldom changes."""
        return 1 << (self.subject_count - 1).bit_length()


_NO_OVERFLOW = Overflow()


def evaluate_statistical_rules(
    monitor: str,
    monitored: Sequence[DetectorSuite],
    peers: Sequence[DetectorSuite],
    settings: AlertSettings,
    overflow: Overflow = _NO_OVERFLOW,
) -> list[RuleResult]:
    """Evaluate the enabled rules. `peers` has every subject with intervals, monitored or not.

    A subject in `overflow` has a result only while it could fire, so a calibrated one adds no metric series.
    """
    factors = dict.fromkeys(overflow.candidates, overflow.threshold_factor)
    coverage = evaluate_coverage_rules(monitor, [*monitored, *factors], peers, settings.min_coverage, factors)
    overflow_labels = {Labels(monitor, *suite.subject) for suite in overflow.candidates}
    results = [result for result in coverage if result.holds or result.labels not in overflow_labels]
    for suite in monitored:
        labels = Labels(monitor, *suite.subject)
        results += [
            _evaluate_detector(name, suite.get_detector(name), suite, labels)
            for name in list_detector_names(suite.subject.kind)
        ]
    for suite in filter(exceeds_normal_threshold, overflow.candidates):
        results.append(
            _evaluate_overflow_subject(suite, Labels(monitor, *suite.subject), overflow.threshold_factor)
        )
    return [result for result in results if result.name not in settings.disabled]


def exceeds_normal_threshold(suite: DetectorSuite) -> bool:
    """Return whether a subject beyond the limit would fire `Miscalibrated` if it were within the limit."""
    detection = suite.evaluate_detector(suite.miscalibration)
    return detection.is_triggered and suite.count_due_bets() >= MIN_OVERFLOW_BETS


def _evaluate_overflow_subject(suite: DetectorSuite, labels: Labels, factor: int) -> RuleResult:
    """Test a subject beyond the limit, at `factor` times the usual threshold.

    The alert clears at the normal level, so one that fired within the limit keeps firing beyond it.
    """
    detector = suite.get_strict_detector("Miscalibrated", factor)
    reason = f"is beyond the monitor's limit, and needs {factor:,} times the usual evidence"
    return replace(
        _evaluate_detector("Miscalibrated", detector, suite, labels),
        holds=True,
        unarmed_reason=None if suite.evaluate_detector(detector).is_triggered else reason,
    )


def _evaluate_detector(name: str, detector: Detector, suite: DetectorSuite, labels: Labels) -> RuleResult:
    detection = suite.evaluate_detector(detector)
    is_recent = detection.last_due_at > suite.at - suite.monitor.grace - MAX_EVIDENCE_AGE
    return RuleResult(
        cast(AlertName, name),
        labels,
        starts=detection.is_triggered and is_recent,
        holds=detection.holds,
        severity="critical" if detection.is_critical else "warning",
        explain=partial(detector.explain, suite.settled_until),
        unarmed_reason=detection.unarmed_reason,
        level=detection.level,
    )
