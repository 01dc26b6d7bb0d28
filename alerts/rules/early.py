"""Alert rules on the early detectors. They are warnings, because no outcome has confirmed a fault."""

from functools import partial
from typing import cast

from calibd.alerts.rule_result import Labels, RuleResult
from calibd.alerts.settings import AlertName
from calibd.calibration.detectors.early.suite import EarlySuite


def evaluate_early_rules(suite: EarlySuite, labels: Labels, as_of: int) -> list[RuleResult]:
    """Return a result for each detector that applies to the subject at `as_of`."""
    results = []
    for name, detector in suite.select_detectors(as_of).items():
        detection = detector.evaluate(as_of)
        results.append(
            RuleResult(
                cast(AlertName, name),
                labels,
                starts=detection.is_triggered,
                holds=detection.holds,
                severity="warning",
                explain=partial(detector.explain, as_of),
                unarmed_reason=detection.unarmed_reason,
                level=detection.level,
            )
        )
    return results
