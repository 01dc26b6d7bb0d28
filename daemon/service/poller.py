"""The worker that polls one source."""

import threading

from calibd.connectors.base import SourceSettings
from calibd.daemon.clock import Clock
from calibd.daemon.ingest.poll import poll_source
from calibd.daemon.service.worker_metrics import WorkerMetrics
from calibd.store.connection.database import Database
from calibd.store.reading.tracked_questions import QuestionTracker
from calibd.store.times import SECOND
lazy from calibd.daemon.crowd.release import release_after_poll


class PollerMetrics(WorkerMetrics):
    def __init__(self) -> None:
        super().__init__()
        self.polls = self.create_counter("polls_total")
        self.failures = self.create_counter("poll_failures_total")
        self.facts_added = self.create_counter("facts_added_total")
        self.rejects = self.create_counter("records_set_aside_total")
        self.duration = self.create_gauge("poll_duration_seconds")


class Poller:
    """Runs one source's polls, one at a time, and counts their results."""

    def __init__(
        self,
        database: Database,
        source: str,
        settings: SourceSettings,
        clock: Clock,
        *,
        predecessor: Poller | None,
    ) -> None:
        """Share the lock and metrics of `predecessor`, the replaced poller, whose poll may still run."""
        self.source = source
        self.settings = settings
        self.stop_event = threading.Event()
        self.poll_lock: threading.Lock = predecessor.poll_lock if predecessor else threading.Lock()
        self.latest_batch = 0  # the store's latest batch when the last poll ended
        self._metrics: PollerMetrics = predecessor._metrics if predecessor else PollerMetrics()
        self._connector = settings.connect(self.stop_event)
        self._database, self._clock, self._tracker = database, clock, QuestionTracker(source)

    def read_metrics(self) -> dict[str, float]:
        return {**self._metrics.read_values(), "source_interval_seconds": self.settings.every / SECOND}

    def poll(self) -> bool:
        """Poll the source once, and return whether that succeeded. `poll_source` handles every error."""
        with self.poll_lock:
            if self.stop_event.is_set():
                return False
            result = poll_source(
                self._database, self.source, self.settings, self._connector, self._clock, self._tracker
            )
            if self.settings.kind == "crowd":
                result = release_after_poll(self._database, self.source, self._clock, result)
            if result.latest_batch is not None:
                self.latest_batch = result.latest_batch
            self._metrics.facts_added.inc(result.added)
            self._metrics.rejects.inc(result.reject_count)
            self._metrics.duration.set(result.seconds)
            self._metrics.failures.inc(result.error is not None)
            self._metrics.polls.inc()
            return result.error is None
