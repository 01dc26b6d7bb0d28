"""The text of a notification, shortened to fit a service's limit."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from calibd.store.alerts import Event
from calibd.store.records import to_json
from calibd.store.times import parse_time

MAX_LISTED_ALERTS = 10
ENDED_STATUSES = ("resolved", "unmonitored")

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


class Message(NamedTuple):
    title: str  # contains no untrusted text
    body: str


def get_incident_key(event: Event) -> str:
    """Return the key of the incident of `event`, or else the key of an incident that its alert would open."""
    fields = (
        "name",
        "source",
        "monitor",
        "forecaster",
        "target",
        "kind",
        "fired_at",
        *event.keys() & {"segment"},
    )
    digest = hashlib.sha256(to_json([event[name] for name in fields]).encode()).hexdigest()
    return str(event.get("incident", f"calibd-{digest[:24]}"))


def compose_message(
    events: Sequence[Event], fits_limit: Callable[[Message], bool] = lambda _: True
) -> Message:
    """Return the longest message for which `fits_limit` is true, or else the shortest one."""
    counts = Counter(
        (event["name"], event["status"] if event["status"] in ENDED_STATUSES else "firing")
        for event in events
    )
    summary = ", ".join(
        f"{name} {status}{f' ({count})' if count > 1 else ''}" for (name, status), count in counts.items()
    )
    for body in _generate_bodies(events):
        if fits_limit(message := Message(f"calibd: {summary}", body)):
            break
    return message


def _generate_bodies(events: Sequence[Event]) -> Iterator[str]:
    """Yield ever shorter bodies, critical alerts first: fewer questions, headlines only, fewer alerts."""
    sorted_events = sorted(
        events, key=lambda event: (event["status"] in ENDED_STATUSES, event["severity"] != "critical")
    )
    paragraphs = [
        [_sanitize_line(line) for line in _format_lines(event)] for event in sorted_events[:MAX_LISTED_ALERTS]
    ]

    def join_paragraphs(alert_count: int, line_count: int) -> str:
        texts = ["\n".join(lines[:line_count]) for lines in paragraphs[:alert_count]]
        if len(events) > alert_count:
            texts.append(f"And {len(events) - alert_count:,} more: see `calibd status`.")
        return "\n\n".join(texts)

    # A single alert keeps its explanation: a truncated one says more than none.
    min_line_count = 2 if len(events) == 1 else 1
    for line_count in range(max(2, *map(len, paragraphs)), min_line_count - 1, -1):
        yield join_paragraphs(len(paragraphs), line_count)
    for alert_count in range(len(paragraphs) - 1, 0, -1):
        yield join_paragraphs(alert_count, 1)


def format_alert_subject(event: Mapping[str, Any]) -> str:
    """Return the alert's source, monitor, forecaster, target and segment, joined by " / "."""
    monitor = event["monitor"] if event["monitor"] != event["source"] else None
    return " / ".join(
        part
        for part in (event["source"], monitor, event["forecaster"], event["target"], event.get("segment"))
        if part
    )


def _format_lines(event: Event) -> list[str]:
    alert = f"{event['name']} on {format_alert_subject(event)}"
    if event["status"] == "resolved":
        reset = event.get("reset")
        cause = (
            f" Its evidence was reset: {reset['comment']}"
            if reset and parse_time(reset["at"]) >= parse_time(event["fired_at"])
            else ""
        )
        return [f"Resolved: {alert}, which fired on {event['fired_at'][:10]}.{cause}"]
    if event["status"] == "unmonitored":
        return [
            f"No longer monitored: {alert}, which fired on {event['fired_at'][:10]}. The fault may persist."
        ]
    return [
        f"{event['severity'].capitalize()}: {alert}",
        event["message"],
        *filter(None, [event.get("link")]),
        *(
            f"- {(question['title'] or question['question'])[:100]} {question['link'] or ''}".rstrip()
            for question in event["questions"]
        ),
    ]


def _sanitize_line(line: str) -> str:
    """Neutralize mentions and control characters, so that a question's title cannot inject either."""
    return re.sub(r"(@|<(?=[!#@]))", "\\1\u200b", _CONTROL_CHARACTERS.sub(" ", line))
