"""Sinks for Apprise's services: message types, size limits and incident keys."""

import logging
import re
from collections.abc import Sequence
from contextvars import ContextVar
from itertools import groupby
from typing import Any, override

from apprise import Apprise, NotifyFormat, NotifyType, OverflowMode
from apprise.conversion import convert_between
from apprise.plugins.jira import JIRA_API_LOOKUP
from apprise.plugins.opsgenie import OPSGENIE_API_LOOKUP

from calibd.alerts.delivery.messages import ENDED_STATUSES, Message, compose_message, get_incident_key
from calibd.alerts.delivery.sinks import (
    AMBIGUOUS_STATUS,
    REFUSAL_STATUSES,
    TRANSIENT_STATUSES,
    Sink,
    SinkError,
    post_json,
)
from calibd.store.alerts import Event

# By URL scheme, the plugin's attribute that identifies an incident.
INCIDENT_KEY_ATTRIBUTES = frozendict(
    dict.fromkeys(["firehydrant", "goalerts", "ilert", "incidentio", "opsimates"], "dedup")
    | dict.fromkeys(["pagerduty", "squadcast", "teampager"], "dedup")
    | dict.fromkeys(["amonit", "jira", "opsgenie"], "alias")
    | {"pagertree": "thirdparty", "signl4": "external_id", "splunk": "entity_id"}
)
# These services open an incident for every message, and Apprise cannot close it.
TRIGGER_ONLY_SCHEMES = ("betterstack", "spike", "xmatters")
# Apprise closes these by an id that it forgets on a restart, and then reports success without a request.
CLOSED_BY_ALIAS: frozendict[str, Any] = frozendict(jira=JIRA_API_LOOKUP, opsgenie=OPSGENIE_API_LOOKUP)
USABLE_LENGTH_FRACTION = 0.9  # of a service's limit, since its markup adds escape characters
SMTP_REFUSAL_CODES = (552, 554)

_HTTP_STATUS = re.compile(r"\berror=(\d{3})\b")
_SMTP_STATUS = re.compile(r"^Socket Exception: \((\d{3}), b")
_logged_statuses: ContextVar[list[int] | None] = ContextVar("logged_statuses", default=None)


def _collect_status(record: logging.LogRecord) -> bool:
    """Collect a failure's status code from `record`, then drop it, since Apprise's log contains secrets."""
    # A debug record may quote the message, and so a platform's text.
    pattern = _HTTP_STATUS if record.levelno >= logging.WARNING else _SMTP_STATUS
    if (statuses := _logged_statuses.get()) is not None and (match := pattern.search(record.getMessage())):
        statuses.append(int(match[1]))
    return False


logging.getLogger("apprise").addFilter(_collect_status)
logging.getLogger("apprise").setLevel(logging.DEBUG)


def make_apprise_sink(url: str) -> Sink | None:
    """Return the sink for `url`, or None if no Apprise plugin handles it."""
    plugin: Any = Apprise.instantiate(url)
    if plugin is None:
        return None
    schemes = plugin.secure_protocol
    scheme = schemes if isinstance(schemes, str | None) else schemes[0]
    is_log_mode = getattr(plugin, "mode", None) == "logs"  # Better Stack has a log mode and an incident mode
    if scheme in INCIDENT_KEY_ATTRIBUTES or (scheme in TRIGGER_ONLY_SCHEMES and not is_log_mode):
        return IncidentSink(url, scheme)
    return MessageSink(plugin)


class MessageSink(Sink):
    """For chat, email and push services: alerts that change together are sent as one message."""

    def __init__(self, plugin: Any) -> None:
        self._plugin = plugin

    @override
    def _send_blocking(self, events: Sequence[Event]) -> None:
        _notify_plugin(self._plugin, events)


class IncidentSink(Sink):
    """For paging services: the alerts of an incident are one message, and its updates have the same key."""

    opens_incidents = True

    def __init__(self, url: str, scheme: str) -> None:
        self._url, self._scheme = url, scheme

    @override
    def accepts(self, event: Event) -> bool:
        status = _get_incident_status(event)
        if status in ("updated", "resolved"):
            return self._scheme in INCIDENT_KEY_ATTRIBUTES
        # The fault behind an unmonitored alert may persist, so a person closes its incident.
        return status != "unmonitored"

    @override
    def _send_blocking(self, events: Sequence[Event]) -> None:
        key_attribute = INCIDENT_KEY_ATTRIBUTES.get(self._scheme)
        for (key, status), group in groupby(
            filter(self.accepts, events), lambda event: (get_incident_key(event), _get_incident_status(event))
        ):
            is_resolved = status == "resolved"
            # An alert that was unmonitored earlier must not change the type of the closing message.
            members = [event for event in group if event["status"] != "unmonitored"]
            plugin: Any = Apprise.instantiate(self._url)
            if is_resolved and self._scheme in CLOSED_BY_ALIAS:
                url = f"{CLOSED_BY_ALIAS[self._scheme][plugin.region_name]}/{key}/close?identifierType=alias"
                payload = {"source": "calibd", "note": compose_message(members).body}
                post_json(url, payload, "the service", {"Authorization": f"GenieKey {plugin.apikey}"})
                continue
            if key_attribute:
                setattr(plugin, key_attribute, key)
            if is_resolved:
                plugin.action = "map"  # several plugins default to opening an incident whatever the type
            _notify_plugin(plugin, members)


def _get_incident_status(event: Event) -> str:
    return str(event.get("incident_status", event["status"]))


def _select_notify_type(events: Sequence[Event]) -> NotifyType:
    severities = {event["severity"] for event in events if event["status"] not in ENDED_STATUSES}
    if severities:
        return NotifyType.FAILURE if "critical" in severities else NotifyType.WARNING
    return NotifyType.SUCCESS if all(event["status"] == "resolved" for event in events) else NotifyType.INFO


def _notify_plugin(plugin: Any, events: Sequence[Event]) -> None:
    def fits_limit(message: Message) -> bool:
        body_format = plugin.resolve_format(NotifyFormat.TEXT)
        text = convert_between(NotifyFormat.TEXT, body_format, "\n".join(message))  # type: ignore[no-untyped-call]
        size = len(text.encode()) if plugin.maxlen_in_bytes else len(text)
        return bool(size <= USABLE_LENGTH_FRACTION * plugin.body_maxlen or plugin.body_maxlen <= 0)

    if plugin.overflow_mode == OverflowMode.UPSTREAM:  # the default, which ignores the service's limit
        plugin.overflow_mode = OverflowMode.TRUNCATE
    title, body = compose_message(events, fits_limit)
    statuses: list[int] = []
    with _logged_statuses.set(statuses):
        if Apprise(plugin).notify(body, title, _select_notify_type(events), NotifyFormat.TEXT):
            return
    if not statuses:
        raise SinkError("the service did not take the message; try the URL with `apprise -vv`")
    is_permanent = set(statuses) <= {*REFUSAL_STATUSES, *SMTP_REFUSAL_CODES}
    raise SinkError(
        f"the service answered {statuses[-1]}",
        is_permanent=is_permanent,
        is_transient=statuses[-1] in TRANSIENT_STATUSES,
        is_ambiguous=AMBIGUOUS_STATUS in statuses,
    )
