"""Deliver the enqueued notifications at least once."""

from collections.abc import Callable, Sequence

from calibd.alerts.delivery.sinks import Sink, SinkError
from calibd.alerts.rule_result import Labels
from calibd.store import alerts as alert_store
from calibd.store.alerts import AlertRecord, Event, PendingDelivery
from calibd.store.connection.database import Database
from calibd.store.times import format_iso_time

MAX_BATCH_SIZE = 1000  # alerts in one message
ATTEMPTS_BEFORE_PROBE = 3


def build_alert_event(record: AlertRecord) -> Event:
    return {
        "name": record.name,
        "source": record.source,
        **record.labels,
        "severity": record.severity,
        "fired_at": format_iso_time(record.fired_at),
        "resolved_at": None if record.resolved_at is None else format_iso_time(record.resolved_at),
        "message": record.message,
        "questions": record.questions,
    }


class Outbox:
    """One destination's pending alerts, oldest first.

    Success is recorded only after the send, so a crash may repeat a message but never loses one.
    """

    def __init__(self, database: Database, destination: str, sink: Sink, clock: Callable[[], int]) -> None:
        self._database, self._destination, self._sink, self._clock = database, destination, sink, clock
        self.delivered_count = self.refused_count = 0
        self._has_accepted = False  # whether the destination has accepted a request

    def flush(self) -> None:
        """Send until nothing is pending. Raise `SinkError` on a retryable failure."""
        batch_size, is_reachable = MAX_BATCH_SIZE, False
        while pending := self._load_pending():
            # A repeatedly failing alert is first sent alone, in case it causes the failure.
            is_suspect = pending[0].attempts >= ATTEMPTS_BEFORE_PROBE
            is_sent_alone = self._sink.opens_incidents or (is_suspect and not is_reachable)
            batch = pending[: 1 if is_sent_alone else batch_size]
            try:
                self._send_or_refuse(batch)
            except SinkError as error:
                if error.is_transient or not is_suspect:
                    raise
                if len(batch) > 1:
                    batch_size = len(batch) // 2
                    continue
                if (probe := self._select_probe(pending)) is None:
                    raise
                # If the destination accepts another alert and still fails on this one, this is not an outage.
                self._send_or_refuse([probe])
                self._send_or_refuse(batch, is_last_attempt=True)
            batch_size, is_reachable = MAX_BATCH_SIZE, True

    def _load_pending(self) -> list[PendingDelivery]:
        with self._database.read() as sql:
            return alert_store.load_pending_deliveries(sql, self._destination, MAX_BATCH_SIZE)

    def _send_or_refuse(self, batch: Sequence[PendingDelivery], *, is_last_attempt: bool = False) -> None:
        """Send `batch`. If it is refused, bisect it, so that only the offending alerts are dropped."""
        # An update of an incident repeats its earlier alerts.
        events_by_key = {
            (*_get_alert_key(event), event["fired_at"], event["status"]): event
            for delivery in batch
            for event in delivery.events
        }
        events = list(events_by_key.values())
        try:
            self._sink.send(events)
        except SinkError as error:
            if error.is_permanent and len(batch) > 1:
                self._send_or_refuse(batch[: len(batch) // 2])
                self._send_or_refuse(batch[len(batch) // 2 :])
                return
            is_refused = error.is_permanent and (self._has_accepted or not error.is_ambiguous)
            is_refused |= is_last_attempt and not error.is_transient
            self._record_attempt(batch, str(error), is_final=is_refused)
            if not is_refused:
                raise
            self.refused_count += len(events)
        else:
            self._record_attempt(batch, None, is_final=True)
            self.delivered_count += len(events)
            self._has_accepted |= any(map(self._sink.accepts, events))

    def _select_probe(self, pending: Sequence[PendingDelivery]) -> PendingDelivery | None:
        """Return a delivery with which to test the destination, or None.

        It has the fewest attempts of those that cause a request and follow no pending event of their alert.
        """
        earlier_keys: set[tuple[object, ...]] = set()
        candidates = []
        for delivery in pending:
            keys = set(map(_get_alert_key, delivery.events))
            if (
                earlier_keys
                and earlier_keys.isdisjoint(keys)
                and all(map(self._sink.accepts, delivery.events))
            ):
                candidates.append(delivery)
            earlier_keys |= keys
        return min(candidates, key=lambda delivery: delivery.attempts, default=None)

    def _record_attempt(self, batch: Sequence[PendingDelivery], error: str | None, *, is_final: bool) -> None:
        with self._database.write() as sql:
            alert_store.record_attempt(
                sql, [delivery.id for delivery in batch], error, self._clock() if is_final else None
            )


def _get_alert_key(event: Event) -> tuple[object, ...]:
    return tuple(event.get(name) for name in ("name", "source", *Labels._fields))
