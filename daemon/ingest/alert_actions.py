"""Validate and store an acknowledgement, a silence, the end of a silence, or a reset."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypedDict

from pydantic import ValidationError

from calibd.alerts.actions import ActionLog, matches_scope
from calibd.alerts.delivery.outbox import build_alert_event
from calibd.alerts.settings import ALERT_NAMES
from calibd.connectors.base import parse_duration
from calibd.daemon.config.loader import format_validation_error
from calibd.daemon.config.models import Config
from calibd.daemon.engine.planner import get_present_view, require_known_name
from calibd.daemon.errors import UserError
from calibd.daemon.queries.models.actions import (
    ACTION_MODELS,
    ActionRequest,
    SilenceRequest,
    UnsilenceRequest,
)
from calibd.store.alert_actions import AlertAction, get_next_action_id, insert_action
from calibd.store.alerts import load_firing_alerts
from calibd.store.batches import get_next_batch, record_batch
from calibd.store.connection.database import Database
from calibd.store.connection.sql import Sql
from calibd.store.ids import ensure_source_id, list_source_names
from calibd.store.reading.forecasters import list_forecaster_selectors
from calibd.store.records import clean_text
from calibd.store.times import DAY
from calibd.store.writing.clock_errors import correct_misdated_batches

MAX_SILENCE = 366 * DAY


class ActionReceipt(TypedDict):
    actions: list[dict[str, Any]]  # those stored: one, or one for each silence that ended
    alerts: list[dict[str, Any]]  # the firing alerts in the request's scope


def store_action(
    database: Database, config: Config, action_name: str, fields: Mapping[str, object], now: int
) -> ActionReceipt:
    """Store the action whose request has `fields`, or raise `UserError` and store nothing."""
    model = ACTION_MODELS[action_name]
    try:
        request = model.model_validate(
            {key: clean_text(value) if isinstance(value, str) else value for key, value in fields.items()}
        )
    except ValidationError as error:
        raise UserError(format_validation_error(error, model=model)) from None
    duration = _parse_silence_duration(request.duration) if isinstance(request, SilenceRequest) else None
    with database.write() as sql:
        correct_misdated_batches(sql, now)
        source, scope = _resolve_scope(sql, config, request)
        firing = [
            record
            for record in load_firing_alerts(sql, source)
            if matches_scope(scope, {"name": record.name, **record.labels})
        ]
        if action_name == "ack" and not firing:
            raise UserError(f"no firing alert on {source!r} matches; `calibd status` lists those that fire")
        batch = get_next_batch(sql, max([now, *(record.fired_at for record in firing)]))
        action = AlertAction(
            get_next_action_id(sql), source, action_name, scope, batch.time, request.comment, duration
        )
        actions = [action]
        if isinstance(request, UnsilenceRequest):
            silences = _select_silences(
                ActionLog.load(sql, source, get_present_view(sql, now)), scope, request.id
            )
            actions = [
                replace(action, id=action.id + index, scope=silence.scope, silence_id=silence.id)
                for index, silence in enumerate(silences)
            ]
        record_batch(sql, batch, ensure_source_id(sql, source))
        for action in actions:
            insert_action(sql, action, batch.number)
        log = ActionLog.load(sql, source, get_present_view(sql, batch.time))
    return {
        "actions": list(map(log.serialize, actions)),
        "alerts": [log.annotate(build_alert_event(record)) for record in firing],
    }


def _parse_silence_duration(text: str) -> int:
    try:
        duration = parse_duration(text)
    except ValueError as error:
        raise UserError(f"for: {error}") from None
    if not 0 < duration <= MAX_SILENCE:
        raise UserError(
            f"for: expected more than 0 and at most {MAX_SILENCE // DAY}d. "
            "To turn an alert off, list it in the monitor's `disabled`"
        )
    return duration


def _resolve_scope(sql: Sql, config: Config, request: ActionRequest) -> tuple[str, dict[str, str]]:
    """Return the source and the scope of `request`. Raise `UserError` for an unknown name."""
    sources, source = sorted({*list_source_names(sql), *config.sources}), request.source
    if source is None and request.monitor:
        settings = config.monitors.get(request.monitor)
        require_known_name("monitor", request.monitor, [*config.monitors, *sources])
        source = (settings and settings.source) or request.monitor
    if source is None:
        if len(sources) != 1:
            raise UserError(f"source: required; the sources are: {', '.join(sources) or 'none yet'}")
        source = sources[0]
    require_known_name("source", source, sources)
    scope: dict[str, str] = request.model_dump(
        exclude={"source", "comment", "duration", "id"}, exclude_none=True
    )
    if "alert" in scope:
        scope["name"] = scope.pop("alert")
        require_known_name("alert", scope["name"], list(ALERT_NAMES))
    if request.monitor:
        require_known_name("monitor", request.monitor, list(config.get_monitors(source)))
    if request.forecaster:
        keys = list_forecaster_selectors(sql, [source])
        keys += [name for name, ensemble in config.ensembles.items() if ensemble.source == source]
        require_known_name("forecaster", request.forecaster, keys)
    return source, scope


def _select_silences(log: ActionLog, scope: Mapping[str, str], silence_id: int | None) -> list[AlertAction]:
    """Return the active silences within `scope`. A broader one is not ended, since it covers other alerts."""
    active = log.list_active_silences()
    selected = [
        silence
        for silence in active
        if silence_id in (None, silence.id) and matches_scope(scope, silence.scope)
    ]
    if not selected:
        ids = ", ".join(str(silence.id) for silence in active)
        raise UserError(
            f"no active silence matches; {f'give only the id of one: {ids}' if ids else 'there is none'}"
        )
    return selected
