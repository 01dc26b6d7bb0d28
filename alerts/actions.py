"""Determine which acknowledgements, silences and resets apply to an alert."""

from collections.abc import Iterable, Mapping
from typing import Any, Self, cast

from calibd.alerts.rule_result import Labels
from calibd.calibration.model.subject import Subject
from calibd.store.alert_actions import AlertAction, load_actions
from calibd.store.connection.sql import Sql
from calibd.store.reading.facts import View
from calibd.store.times import format_iso_time, parse_time

type AlertFields = Mapping[str, Any]  # an alert's `name` and labels; other keys are ignored

_ANNOTATION_KEYS = ("acknowledged", "silenced", "reset")


def matches_scope(scope: Mapping[str, str], alert: AlertFields) -> bool:
    """Return whether `alert` has each value of `scope`. A forecaster's name matches all its versions."""
    return all(
        alert.get(key) == value
        or (key == "forecaster" and (alert.get(key) or "").rpartition("@")[0] == value)
        for key, value in scope.items()
    )


class ActionLog:
    """The actions on one source up to `as_of`, oldest first."""

    def __init__(self, actions: Iterable[AlertAction] = (), as_of: int = 0) -> None:
        self.actions, self.as_of = list(actions), as_of
        self._early_ends = {
            action.silence_id: action.created_at for action in self.actions if action.silence_id is not None
        }

    @classmethod
    def load(cls, sql: Sql, source: str, view: View) -> Self:
        return cls(load_actions(sql, source, view), view.as_of)

    def get_end_time(self, silence: AlertAction) -> int:
        return self._early_ends.get(silence.id, silence.created_at + (silence.duration or 0))

    def list_active_silences(self) -> list[AlertAction]:
        return [
            action for action in self.actions if action.duration and self.as_of < self.get_end_time(action)
        ]

    def list_reset_times(self) -> list[int]:
        return [action.created_at for action in self.actions if action.action == "reset"]

    def get_reset_time(self, monitor: str, subject: Subject, as_of: int) -> int | None:
        """Return the time of the last reset of `subject` in `monitor` up to `as_of`, or None."""
        reset = self._find_last("reset", Labels(monitor, *subject)._asdict(), as_of)
        return reset.created_at if reset else None

    def was_reset(self, labels: AlertFields, start: int, end: int) -> bool:
        reset = self._find_last("reset", labels, end)
        return reset is not None and start <= reset.created_at

    def annotate[Alert: AlertFields](self, alert: Alert) -> Alert:
        """Return the JSON object `alert` with the keys `acknowledged`, `silenced` and `reset` that apply.

        A resolved alert has the last silence that overlapped it, and any other alert its active silence.
        """
        if not self.actions:
            return alert
        fired_at, resolved_at = (
            parse_time(alert[key]) if alert.get(key) else None for key in ("fired_at", "resolved_at")
        )
        start, end = (fired_at, resolved_at) if fired_at and resolved_at else (self.as_of, self.as_of)
        ack = self._find_last("ack", alert, end)
        silences = [
            action for action in self._select("silence", alert, end) if start < self.get_end_time(action)
        ]
        applied = (
            ack if ack and fired_at and fired_at <= ack.created_at else None,
            max(silences, key=self.get_end_time, default=None),
            self._find_last("reset", alert, end),
        )
        annotated = {key: value for key, value in alert.items() if key not in _ANNOTATION_KEYS}
        for key, action in zip(_ANNOTATION_KEYS, applied, strict=True):
            if action:
                annotated[key] = self.serialize(action)
        return cast("Alert", annotated)

    def serialize(self, action: AlertAction) -> dict[str, Any]:
        return {
            "id": action.id,
            "action": action.action,
            "source": action.source,
            "scope": action.scope,
            "at": format_iso_time(action.created_at),
            "until": format_iso_time(self.get_end_time(action)) if action.duration else None,
            "silence_id": action.silence_id,
            "comment": action.comment,
        }

    def serialize_all(self) -> list[dict[str, Any]]:
        return list(map(self.serialize, self.actions))

    def _select(self, kind: str, alert: AlertFields, until: int) -> list[AlertAction]:
        if kind == "reset" and not alert.get("monitor"):  # only a monitor's alerts have evidence
            return []
        return [
            action
            for action in self.actions
            if action.action == kind and action.created_at <= until and matches_scope(action.scope, alert)
        ]

    def _find_last(self, kind: str, alert: AlertFields, until: int) -> AlertAction | None:
        return next(reversed(self._select(kind, alert, until)), None)


NO_ACTIONS = ActionLog()
