"""The state of one source after its last evaluation: all that metrics, `status` and pages need."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import cast
from urllib.parse import urlencode

from calibd.alerts.rule_result import RuleResult
from calibd.alerts.transitions import get_alert_key
from calibd.calibration.model.segments import split_segment
from calibd.daemon.queries.alerts import serialize_recorded_alert
from calibd.daemon.queries.models.response_types import AlertStateJson, MonitoredResult, Record
from calibd.daemon.queries.responses import Document
from calibd.store.alerts import AlertRecord
from calibd.store.reading.facts import View
from calibd.store.reading.health import SourceHealth


@dataclass(frozen=True)
class SourceSnapshot:
    source: str
    view: View | None = None  # None before the first evaluation
    results: list[MonitoredResult] = field(default_factory=list)
    unmonitored_count: int = 0  # the number of results beyond the monitors' limits
    alerts: list[AlertStateJson] = field(default_factory=list)
    health: SourceHealth = field(default_factory=SourceHealth)
    pipeline_alerts: list[AlertStateJson] = field(default_factory=list)


def build_alert_states(
    source: str, rule_results: Iterable[RuleResult], firing: Iterable[AlertRecord]
) -> list[AlertStateJson]:
    """Return every alert's state. A firing one has its record's fields too, with an updated `message`."""
    firing_by_key = {
        get_alert_key(record): {
            **serialize_recorded_alert(record),
            "firing": True,
            "notified_message": record.message,
        }
        for record in firing
    }
    states: list[Record] = []
    for rule_result in rule_results:
        firing_fields = firing_by_key.pop(rule_result.key, {})
        states.append(
            {
                "name": rule_result.name,
                "source": source,
                **rule_result.labels.to_dict(),
                "severity": rule_result.severity,
                "firing": False,
                "pending": rule_result.starts and not firing_fields,
                "armed": rule_result.unarmed_reason is None,
                "lacking": rule_result.unarmed_reason,
                "evidence": rule_result.level,
                **firing_fields,
                **({"message": rule_result.explain().text} if rule_result.starts else {}),
            }
        )
    for firing_fields in firing_by_key.values():  # firing, but without a rule result
        states.append({**firing_fields, "pending": False, "armed": True, "lacking": None, "evidence": None})
    return cast("list[AlertStateJson]", states)


def build_report_parameters(labels: Document) -> dict[str, str | list[str]]:
    """Return the URL parameters of the report page for a monitor's result, or for an alert's subject."""
    is_pool = labels["forecaster"] is None and labels["kind"] is not None
    parameters = {
        "source": labels["source"],
        "monitor": None if labels.get("monitor") == labels["source"] else labels.get("monitor"),
        **{name: labels[name] for name in ("forecaster", "target", "kind")},
        "pool": "true" if is_pool else None,
        "where": split_segment(labels.get("segment")) or None,
    }
    return {name: value for name, value in parameters.items() if value is not None}


def build_page_path(alert: Document) -> str:
    """Return the path of the alert's report page, or of the overview for an alert about a whole source."""
    if not (alert["monitor"] or alert["forecaster"]):
        return "/"
    return f"/report?{urlencode(build_report_parameters(alert), doseq=True)}"
