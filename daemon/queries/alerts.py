"""The `alerts` query: the alerts that a daemon recorded, as they stood in a view."""

from dataclasses import replace
from typing import cast

from calibd.alerts.actions import ActionLog
from calibd.alerts.delivery.outbox import build_alert_event
from calibd.daemon.engine.engine import Engine
from calibd.daemon.queries.models.requests import AlertsRequest
from calibd.daemon.queries.models.response_types import AlertJson, AlertsResponse
from calibd.daemon.queries.responses import serialize_view
from calibd.store.alerts import AlertRecord, load_alert_history, load_firing_alerts
from calibd.store.connection.sql import Sql
from calibd.store.reading.facts import View


def run_alerts(engine: Engine, request: AlertsRequest, now: int) -> AlertsResponse:
    """List the firing alerts, critical ones first, then the resolved ones; within each, the latest first."""
    plan = engine.plan(request, now)
    with engine.database.read() as sql:
        records = [*load_alerts_in_view(sql, source, plan.view) for source in plan.monitors]
        logs = {source: ActionLog.load(sql, source, plan.view) for source in plan.monitors}
    records = [record for record in records if not request.firing or record.resolved_at is None]
    records.sort(key=_get_sort_key)
    page = [
        logs[record.source].annotate(serialize_recorded_alert(record))
        for record in records[request.offset :][: request.limit]
    ]
    actions = sorted([*log.serialize_all() for log in logs.values()], key=lambda action: -action["id"])
    return {
        **serialize_view(plan.view),
        "notes": plan.notes,
        "total": len(records),
        "alerts": page,
        "actions": actions,
    }


def _get_sort_key(record: AlertRecord) -> tuple[bool, bool, int]:
    is_resolved = record.resolved_at is not None
    return is_resolved, not is_resolved and record.severity != "critical", -record.fired_at


def serialize_recorded_alert(record: AlertRecord) -> AlertJson:
    """Return the same fields that a notification has."""
    return cast("AlertJson", build_alert_event(record))


def load_alerts_in_view(sql: Sql, source: str, view: View) -> list[AlertRecord]:
    """Return the alerts recorded by `view`. One that resolved after `view.as_of` is still firing."""
    return [
        replace(record, resolved_at=None) if (record.resolved_at or 0) > view.as_of else record
        for record in load_alert_history(sql, source, view.as_of)
        if record.batch <= view.batch
    ]


def load_alerts_firing_in_view(sql: Sql, source: str, view: View, *, is_present: bool) -> list[AlertRecord]:
    """Return the alerts that fire now if `is_present`, and otherwise those that fired in `view`."""
    if is_present:
        return load_firing_alerts(sql, source)
    return [record for record in load_alerts_in_view(sql, source, view) if record.resolved_at is None]
