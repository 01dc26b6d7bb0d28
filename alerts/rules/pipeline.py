"""Alert rules on the health of a polled source."""

from collections.abc import Iterator

from calibd.alerts.rule_result import Labels, RuleResult
from calibd.alerts.settings import AlertName, Severity
from calibd.calibration.detectors.base import Explanation
from calibd.calibration.evaluation.messages import format_count
from calibd.store.reading.health import SourceHealth
from calibd.store.times import DAY, HOUR, format_iso_date

PIPELINE_ALERT_NAMES: tuple[AlertName, ...] = (
    "SourceFailing",
    "SourceStale",
    "ReplyShapeChanged",
    "RecordsSetAside",
    "UnknownRecords",
)

MIN_CONSECUTIVE_FAILURES = 3
MIN_BAD_SHAPE_FAILURES = 2
CRITICAL_AFTER = 6 * HOUR
MIN_STALL = HOUR // 2
FROZEN_AFTER = 2 * DAY
REJECTED_SHARE = 0.05
CRITICAL_UNKNOWN_SHARE, CLEARING_UNKNOWN_SHARE = 0.5, 0.02


def evaluate_pipeline_rules(
    health: SourceHealth, now: int, *, every: int, idle_for: int, quoted: bool
) -> Iterator[RuleResult]:
    """Evaluate the rules on polling and rejected records. `every` is the polling interval.

    `idle_for` is the time since a poll last ended or stored a page. A `quoted` source has live prices.
    """

    def build_result(name: AlertName, starts: bool, holds: bool, severity: Severity, text: str) -> RuleResult:
        return RuleResult(name, Labels(), starts, holds, severity, lambda: Explanation(text))

    since = now if health.failing_since is None else health.failing_since
    failed_polls = format_count(health.failures, "poll")
    failure_text = f"{failed_polls} in a row failed, since {format_iso_date(since)}: {health.error}"
    has_bad_shape = health.outcome == "bad_shape" and health.failures >= MIN_BAD_SHAPE_FAILURES
    severity: Severity = "critical" if now - since >= CRITICAL_AFTER else "warning"
    failing = health.failures > 0
    yield build_result(
        "SourceFailing",
        health.failures >= MIN_CONSECUTIVE_FAILURES and not has_bad_shape,
        failing,
        severity,
        failure_text,
    )
    yield build_result(
        "ReplyShapeChanged",
        has_bad_shape,
        failing,
        "critical",
        f"The platform's replies have changed. {failure_text}",
    )

    stalled = idle_for > max(3 * every, MIN_STALL)
    last_change = now if health.last_change is None else health.last_change
    frozen = quoted and (health.last_success or last_change) - last_change > FROZEN_AFTER
    text = (
        f"No poll has finished for {idle_for / HOUR:.1f} hours."
        if stalled
        else f"Polls succeed, but no price or question has changed since {format_iso_date(last_change)}."
    )
    yield build_result("SourceStale", stalled or (frozen and not failing), frozen, "warning", text)

    rejected_count = sum(health.set_aside_in_a_day.values())
    share = rejected_count / max(rejected_count + health.added_in_a_day, 1)
    reasons = "; ".join(
        f"{reason} ({count:,})" for reason, count in list(health.set_aside_in_a_day.items())[:3]
    )
    text = (
        f"{format_count(rejected_count, 'record')} in the last day ({share:.0%}) could not be stored: "
        f"{reasons}. `calibd status --rejects` shows them."
    )
    yield build_result(
        "RecordsSetAside", share >= REJECTED_SHARE, share >= REJECTED_SHARE / 5, "warning", text
    )


def evaluate_unknown_records(message: str, share: float, *, exceeds_threshold: bool) -> RuleResult:
    """Evaluate `UnknownRecords`. `share` is the share of a source's newest records that were skipped as
    unknown.
    """
    severity: Severity = "critical" if share >= CRITICAL_UNKNOWN_SHARE else "warning"
    holds = share >= CLEARING_UNKNOWN_SHARE
    return RuleResult(
        "UnknownRecords", Labels(), exceeds_threshold, holds, severity, lambda: Explanation(message)
    )
