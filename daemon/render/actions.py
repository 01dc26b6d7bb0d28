"""Describe acknowledgements, silences and resets in words, for the terminal and the pages."""

from collections.abc import Iterable

from calibd.daemon.queries.responses import Document
from calibd.daemon.text import format_brief_time, sanitize_text
from calibd.store.times import parse_time

_VERBS = frozendict(ack="Acknowledged", silence="Silenced", unsilence="Ended the silence of", reset="Reset")
_SCOPE_LABELS = ("monitor", "forecaster", "target", "kind", "segment")


def format_action(action: Document) -> str:
    """Return a sentence with the scope, times and comment of `action`."""
    scope = action["scope"]
    subject = "the evidence" if action["action"] == "reset" else scope.get("name", "all alerts")
    labels = "".join(f", {label} {scope[label]}" for label in _SCOPE_LABELS if label in scope)
    period = f" until {format_brief_time(action['until'])} (id {action['id']})" if action["until"] else ""
    return sanitize_text(
        f"{_VERBS[action['action']]} {subject} on {action['source']}{labels}, "
        f"at {format_brief_time(action['at'])}{period}: {action['comment']}"
    )


def format_alert_actions(alert: Document) -> list[str]:
    """Return a line for each action that applies to `alert`."""
    return [
        sanitize_text(f"{prefix} {format_brief_time(action[time_key])}: {action['comment']}")
        for key, prefix, time_key in (
            ("acknowledged", "Acknowledged at", "at"),
            ("silenced", "Silenced until", "until"),
            ("reset", "Evidence reset at", "at"),
        )
        if (action := alert.get(key))
    ]


def is_active_silence(action: Document, as_of: str) -> bool:
    return bool(action["until"]) and parse_time(as_of) < parse_time(action["until"])


def select_effective_actions(actions: Iterable[Document], as_of: str) -> list[Document]:
    """Return the active silences, and the last reset of each scope."""
    effective = {
        repr(action["scope"]) if action["action"] == "reset" else action["id"]: action
        for action in actions
        if action["action"] == "reset" or is_active_silence(action, as_of)
    }
    return list(effective.values())


def get_scope_parameters(alert: Document) -> dict[str, str | None]:
    """Return the parameters of an action request that select `alert`."""
    return {
        "source": alert["source"],
        "alert": alert["name"],
        **{key: alert.get(key) for key in _SCOPE_LABELS},
    }
