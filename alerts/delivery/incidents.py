"""Group alerts into incidents, and enqueue what each destination has not yet been told about them.

An alert's `notified` field has, by destination, its incident's key and the highest severity that was sent.
Comparing that with the present state covers every cause of a notification alike: a transition, the end of a
silence, and a change of a destination's filter.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from calibd.alerts.actions import ActionLog
from calibd.alerts.delivery.messages import get_incident_key
from calibd.alerts.delivery.outbox import build_alert_event
from calibd.alerts.settings import Destination
from calibd.alerts.transitions import get_alert_key, is_unmonitored
from calibd.store import alerts as alert_store
from calibd.store.alerts import AlertRecord, Event, Notice
from calibd.store.connection.sql import Sql


@dataclass
class _Member:
    """An alert that is firing, or whose resolution waits for the end of its incident."""

    record: AlertRecord
    event: Event
    notices: dict[str, Notice]  # by destination

    @property
    def is_firing(self) -> bool:
        return self.record.resolved_at is None


def enqueue_notifications(
    sql: Sql,
    records: Iterable[AlertRecord],
    destinations: Mapping[str, Destination],
    actions: ActionLog,
    build_link: Callable[[Event], str],
) -> None:
    """Enqueue a delivery for each changed incident and destination. `records` are a source's open alerts."""
    groups: defaultdict[object, list[_Member]] = defaultdict(list)
    for record in records:
        event = actions.annotate(build_alert_event(record))
        event["link"] = build_link(event)
        notices = record.notified
        if notices is None:  # stored before format 0003, when every alert was sent to every destination
            notices = dict.fromkeys(destinations, Notice(get_incident_key(event), record.severity))
        subject = event["monitor"], event["forecaster"]
        groups[subject if any(subject) else record.name].append(_Member(record, event, dict(notices)))
    for members in groups.values():
        # A removed destination is sent nothing, and its notices are deleted when their incident ends.
        for name in dict.fromkeys([*destinations, *(name for member in members for name in member.notices)]):
            deliveries = list(_end_incidents(members, name, destinations.get(name)))
            if name in destinations:
                deliveries.append(_update_incident(members, name, destinations[name]))
                for events in filter(None, deliveries):
                    alert_store.enqueue_deliveries(sql, [name], events, actions.as_of)
        for member in members:
            if member.notices != member.record.notified:
                alert_store.save_alert(sql, replace(member.record, notified=member.notices))


def _select_eligible(members: Sequence[_Member], destination: Destination) -> list[_Member]:
    return [
        member
        for member in members
        if member.is_firing and "silenced" not in member.event and destination.accepts(member.event)
    ]


def _end_incidents(
    members: Sequence[_Member], name: str, destination: Destination | None
) -> Iterator[list[Event]]:
    """Yield the events of each incident whose last alert has ended, whatever the filters and silences."""
    ended = {
        get_alert_key(member.record): member
        for member in members
        if not member.is_firing and name in member.notices
    }
    for member in members:
        # The destination was not told that the earlier occurrence ended, so a recurrence is no news.
        if member.is_firing and (earlier := ended.get(get_alert_key(member.record))):
            member.notices[name] = earlier.notices.pop(name)
    incidents: defaultdict[str, list[_Member]] = defaultdict(list)
    for member in members:
        if name in member.notices:
            incidents[member.notices[name].incident].append(member)
    has_successor = destination and any(
        name not in member.notices for member in _select_eligible(members, destination)
    )
    for index, (key, notified) in enumerate(incidents.items()):
        if any(member.is_firing for member in notified) or (has_successor and not index):
            continue
        last = max(
            notified, key=lambda member: (member.record.resolved_at or 0, is_unmonitored(member.record))
        )
        for member in notified:
            del member.notices[name]
        yield [
            _build_event(member, _get_end_status(member), key, _get_end_status(last)) for member in notified
        ]


def _update_incident(members: Sequence[_Member], name: str, destination: Destination) -> list[Event]:
    """Return the events of all alerts that agree if one is new or has become critical, and otherwise none."""
    eligible = _select_eligible(members, destination)
    notices = [member.notices[name] for member in members if name in member.notices]
    added = [member for member in eligible if name not in member.notices]
    escalated = [
        member
        for member in eligible
        if name in member.notices
        and (member.notices[name].severity, member.record.severity) == ("warning", "critical")
    ]
    if not (added or escalated):
        return []
    key = notices[0].incident if notices else get_incident_key(added[0].event)
    is_critical = any(member.record.severity == "critical" for member in eligible)
    if not notices:
        incident_status = "opened"
    elif is_critical and all(notice.severity != "critical" for notice in notices):
        incident_status = "escalated"
    else:
        incident_status = "updated"
    is_acknowledged = any("acknowledged" in member.event for member in members if name in member.notices)
    if incident_status == "updated" and is_acknowledged:
        return []
    for member in added:
        member.notices[name] = Notice(key, member.record.severity)
    for member in escalated:
        member.notices[name] = member.notices[name]._replace(severity="critical")
    return [
        _build_event(member, "escalated" if member in escalated else "firing", key, incident_status)
        for member in eligible
    ]


def _get_end_status(member: _Member) -> str:
    return "unmonitored" if is_unmonitored(member.record) else "resolved"


def _build_event(member: _Member, status: str, key: str, incident_status: str) -> Event:
    return {"status": status, **member.event, "incident": key, "incident_status": incident_status}
