"""The `status` query: the state of sources, monitors and alerts, in the present or in a past view."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import cast

from calibd.alerts.actions import ActionLog
from calibd.alerts.rules.budget import get_false_alarm_rate
from calibd.calibration.detectors.suite import KINDS_WITH_INTERVALS
from calibd.daemon import VERSION
from calibd.daemon.config.models import Config
from calibd.daemon.engine.engine import Engine
from calibd.daemon.engine.planner import get_present_view, require_known_name, resolve_view
from calibd.daemon.queries.alerts import load_alerts_firing_in_view
from calibd.daemon.queries.models.requests import StatusRequest
from calibd.daemon.queries.models.response_types import SourceHealthJson, SourceStatus, StatusResponse
from calibd.daemon.queries.monitors.evaluator import MonitorEvaluator
from calibd.daemon.queries.monitors.recognition import load_recognition
from calibd.daemon.queries.monitors.snapshot import SourceSnapshot, build_alert_states
from calibd.daemon.queries.responses import serialize_view
from calibd.daemon.queries.store_status import build_store_status
from calibd.store.alerts import count_pending_deliveries, get_last_evaluation, load_refused_deliveries
from calibd.store.connection.sql import Sql
from calibd.store.ids import list_source_names
from calibd.store.maintenance import get_database_size
from calibd.store.reading.facts import View
from calibd.store.reading.health import load_source_health
from calibd.store.times import format_iso_time

_HEALTH_TIME_FIELDS = ("last_poll", "last_success", "last_change", "failing_since")
_NO_SNAPSHOTS: Mapping[str, SourceSnapshot] = frozendict()


def run_status(
    engine: Engine, request: StatusRequest, now: int, snapshots: Mapping[str, SourceSnapshot] = _NO_SNAPSHOTS
) -> StatusResponse:
    """`snapshots` are a running daemon's last evaluations, which the present view reuses.

    A past view omits the health of polls, deliveries and the store, which is known only for the present.
    """
    query = request.to_query()
    if not query.is_present(now):
        plan = engine.plan(request, now)
        sources = [build_source_status(engine, name, plan.view, is_present=False) for name in plan.monitors]
        past_status = _build_response(plan.view, sources)
        past_status["notes"] = plan.notes
        return past_status
    with engine.database.read() as sql:
        view, (_, notes) = get_present_view(sql, now), resolve_view(sql, query, now)
        known_sources = sorted({*list_source_names(sql), *engine.config.sources})
        undelivered, refused_deliveries = count_pending_deliveries(sql), load_refused_deliveries(sql)
        store_status = build_store_status(sql, now, request.source)
    for name in request.source:
        require_known_name("source", name, known_sources)
    sources = [
        build_source_status(engine, name, view, is_present=True, snapshot=snapshots.get(name))
        for name in request.source or known_sources
    ]
    status = _build_response(view, sources)
    status["database"] = {"name": engine.database.name, "size_bytes": get_database_size(engine.database)}
    status["false_alarms_a_year"] = sum(_iter_false_alarm_rates(engine.config, sources))
    status["undelivered"] = {
        name: {"messages": count, "error": error} for name, (count, error) in undelivered.items()
    }
    status["refused_alerts"] = [
        {
            "destination": destination,
            "refused_at": format_iso_time(refused_at),
            "error": error,
            "alert": event,
        }
        for destination, refused_at, error, event in refused_deliveries
    ]
    status["clock_errors"], status["refused_pushes"] = (
        store_status["clock_errors"],
        store_status["refused_pushes"],
    )
    if notes:
        status["notes"] = notes
    return status


def _build_response(view: View, sources: list[SourceStatus]) -> StatusResponse:
    """Return the fields that a past and a present status share."""
    header = serialize_view(view)
    return {
        "version": VERSION,
        "as_of": header["as_of"],
        "recorded_by": header["recorded_by"],
        "sources": sources,
    }


def build_source_status(
    engine: Engine, source: str, view: View, *, is_present: bool, snapshot: SourceSnapshot | None = None
) -> SourceStatus:
    """Return the status of `source`, evaluating it unless `snapshot` holds an evaluation.

    Only a daemon makes an alert fire, so one whose condition is first seen here is pending.
    """
    with engine.database.read() as sql:
        health = _load_health(sql, source, view.as_of) if is_present else SourceHealthJson()
        firing = load_alerts_firing_in_view(sql, source, view, is_present=is_present)
        actions = ActionLog.load(sql, source, view)
    if snapshot is None or snapshot.view is None:
        evaluation = MonitorEvaluator(engine, source).evaluate(view)
        alerts = build_alert_states(source, evaluation.rule_results, firing)
        snapshot = SourceSnapshot(
            source, view, evaluation.serialize_results(), evaluation.unmonitored_count, alerts
        )
    settings = engine.config.sources.get(source)
    return {
        "source": source,
        "kind": settings.kind if settings else None,
        **health,
        "unmonitored": snapshot.unmonitored_count,
        "alerts": list(map(actions.annotate, [*snapshot.alerts, *snapshot.pipeline_alerts])),
        "actions": actions.serialize_all(),
        "monitors": snapshot.results,
    }


def _load_health(sql: Sql, source: str, now: int) -> SourceHealthJson:
    health = asdict(load_source_health(sql, source, now))
    recognition, evaluated_view = load_recognition(sql, source, now), get_last_evaluation(sql, source)
    health |= {field: health[field] and format_iso_time(health[field]) for field in _HEALTH_TIME_FIELDS}
    health["newest_records"] = {"read": recognition.record_count, "unknown": recognition.unknown_counts}
    health["last_evaluation"] = format_iso_time(evaluated_view.as_of) if evaluated_view else None
    return cast("SourceHealthJson", health)


def _iter_false_alarm_rates(config: Config, sources: list[SourceStatus]) -> Iterator[float]:
    """Yield, for each armed detector, the upper bound on its false alarms per year.

    The subjects beyond a monitor's limit count as one. A hub-wide alert replaces its models' own.
    """
    for source in sources:
        for name, settings in config.get_monitors(source["source"]).items():
            results = [result for result in source["monitors"] if result["monitor"] == name]
            subjects = {(result["forecaster"], result["target"], result["kind"]) for result in results}
            alerts = [alert for alert in source["alerts"] if alert["monitor"] == name]
            armed = dict.fromkeys(  # the segments of a subject share one budget
                (alert["name"], (alert["forecaster"], alert["target"], alert["kind"]))
                for alert in alerts
                if alert["armed"]
            )
            names = [alert_name for alert_name, subject in armed if subject in subjects]
            if source["unmonitored"] and 0 < settings.limit <= len(results) - (not settings.pool):
                has_intervals = any(result["kind"] in KINDS_WITH_INTERVALS for result in results)
                overflow_names = {"Miscalibrated", *["CoverageLow"] * has_intervals}
                names += sorted(overflow_names & {alert["name"] for alert in alerts})
            yield from (get_false_alarm_rate(alert_name, settings.monitor) for alert_name in names)
