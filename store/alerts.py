"""Store alert states, the evaluations that produced them, and the delivery outbox."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from calibd.store.connection.sql import Sql
from calibd.store.ids import ensure_source_id, find_source_id
from calibd.store.reading.facts import View
from calibd.store.records import clean_text, to_json

type Event = dict[str, Any]


class Notice(NamedTuple):
    """What one destination was sent about an alert."""

    incident: str  # the incident's key
    severity: str  # the highest


@dataclass(frozen=True)
class AlertRecord:
    """One alert, from firing to resolution. `id` is 0 until the record is stored."""

    source: str
    name: str
    labels: dict[str, str | None]
    severity: str
    fired_at: int
    resolved_at: int | None
    batch: int
    message: str
    questions: list[dict[str, Any]]
    id: int = 0
    held_at: int | None = None  # the last evaluation at which its condition held
    # By destination, until the incident ends. None if the alert was stored before format 0003.
    notified: dict[str, Notice] | None = field(default_factory=dict)


def _load_alerts(sql: Sql, clause: str, *parameters: object) -> list[AlertRecord]:
    rows = sql.fetch_rows(
        f"""SELECT s.name, a.name, subject, severity, fired_at, resolved_at, batch, message, questions,
            a.id, held_at, notified
        FROM alerts a JOIN sources s ON s.id = a.source WHERE {clause}""",
        *parameters,
    )
    return list(map(_parse_alert_row, rows))


def _parse_alert_row(row: Sequence[Any]) -> AlertRecord:
    values = dict(zip(AlertRecord.__match_args__, row, strict=True))
    values |= {name: json.loads(values[name] or "null") for name in ("labels", "questions", "notified")}
    if values["notified"]:
        values["notified"] = {name: Notice(*notice) for name, notice in values["notified"].items()}
    return AlertRecord(**values)


def load_open_alerts(sql: Sql, source: str) -> list[AlertRecord]:
    """Return the alerts that are firing, or whose resolution some destination has not been sent."""
    return _load_alerts(sql, "s.name = ? AND (resolved_at IS NULL OR notified <> '{}') ORDER BY a.id", source)


def load_firing_alerts(sql: Sql, source: str) -> list[AlertRecord]:
    return _load_alerts(sql, "s.name = ? AND resolved_at IS NULL ORDER BY a.id", source)


def load_alert_history(sql: Sql, source: str, until: int) -> list[AlertRecord]:
    return _load_alerts(sql, "s.name = ? AND fired_at <= ? ORDER BY a.id", source, until)


def find_last_resolution(sql: Sql, alert: AlertRecord) -> int | None:
    """Return when the last resolved alert with the name and labels of `alert` resolved, or None."""
    statement = "SELECT MAX(resolved_at) FROM alerts WHERE source = ? AND name = ? AND subject = ?"
    source = find_source_id(sql, alert.source)
    resolved_at: int | None = sql.fetch_value(statement, source, alert.name, to_json(alert.labels))
    return resolved_at


def save_alert(sql: Sql, alert: AlertRecord) -> None:
    """Insert `alert`, replacing the stored record that has its id."""
    sql.execute("DELETE FROM alerts WHERE id = ?", alert.id)
    sql.insert(
        "alerts",
        id=alert.id or sql.next_id("alerts"),
        source=ensure_source_id(sql, alert.source),
        subject=to_json(alert.labels),
        message=clean_text(alert.message),
        questions=to_json(alert.questions),
        held_at=alert.held_at,
        notified=None if alert.notified is None else to_json(alert.notified),
        **{name: getattr(alert, name) for name in ("name", "severity", "fired_at", "resolved_at", "batch")},
    )


def get_last_evaluation(sql: Sql, source: str) -> View | None:
    statement = "SELECT as_of, batch FROM evaluations WHERE source = ? ORDER BY as_of DESC LIMIT 1"
    return next((View(*row) for row in sql.fetch_rows(statement, find_source_id(sql, source))), None)


def record_evaluation(sql: Sql, source: str, view: View) -> None:
    """Record `view`, and delete evaluations at or after its time, which a wrong clock produced."""
    source_number = ensure_source_id(sql, source)
    sql.execute("DELETE FROM evaluations WHERE source = ? AND as_of >= ?", source_number, view.as_of)
    sql.insert("evaluations", source=source_number, as_of=view.as_of, batch=view.batch)


def load_recorded_evaluations(sql: Sql, source: str) -> list[View]:
    statement = "SELECT as_of, batch FROM evaluations WHERE source = ? ORDER BY as_of"
    return [View(*row) for row in sql.fetch_rows(statement, find_source_id(sql, source))]


def enqueue_deliveries(sql: Sql, destinations: Iterable[str], events: Sequence[Event], now: int) -> None:
    """Add one outbox message with all `events` for each destination."""
    for destination in destinations:
        values = {"destination": destination, "created_at": now, "events": to_json(events), "attempts": 0}
        sql.insert("deliveries", id=sql.next_id("deliveries"), **values)


class PendingDelivery(NamedTuple):
    id: int
    events: list[Event]
    attempts: int


def load_pending_deliveries(sql: Sql, destination: str, limit: int) -> list[PendingDelivery]:
    """Return up to `limit` undelivered messages for `destination`, oldest first."""
    statement = """SELECT id, events, attempts FROM deliveries
        WHERE destination = ? AND delivered_at IS NULL ORDER BY id LIMIT ?"""
    rows = sql.fetch_rows(statement, destination, limit)
    return [
        PendingDelivery(delivery_id, json.loads(events), attempts) for delivery_id, events, attempts in rows
    ]


def record_attempt(sql: Sql, delivery_ids: Sequence[int], error: str | None, ended_at: int | None) -> None:
    """Count one delivery attempt.

    If `ended_at` is None, the deliveries stay pending. If both `ended_at` and `error` are set, they count as
    refused and are never sent again.
    """
    statement = "UPDATE deliveries SET attempts = attempts + 1, error = ?, delivered_at = ? WHERE id IN ?"
    sql.execute(statement, error, ended_at, list(delivery_ids))


def load_refused_deliveries(sql: Sql) -> list[tuple[str, int, str, Event]]:
    """Return the destination, time, error and event of each retained refused alert, newest first."""
    statement = """SELECT destination, delivered_at, error, events FROM deliveries
        WHERE delivered_at IS NOT NULL AND error IS NOT NULL ORDER BY id DESC"""
    return [
        (destination, refused_at, error, event)
        for destination, refused_at, error, events in sql.fetch_rows(statement)
        for event in json.loads(events)
    ]


def count_pending_deliveries(sql: Sql) -> dict[str, tuple[int, str | None]]:
    """Return the pending message count and an error, for each destination that has pending messages."""
    statement = (
        "SELECT destination, COUNT(*), MAX(error) FROM deliveries WHERE delivered_at IS NULL GROUP BY 1"
    )
    return {destination: (count, error) for destination, count, error in sql.fetch_rows(statement)}
