"""The worker that evaluates one source's monitors and updates its alerts."""

import time
from collections.abc import Collection
from dataclasses import dataclass, replace

import structlog

from calibd.alerts.actions import ActionLog
from calibd.alerts.delivery.incidents import enqueue_notifications
from calibd.alerts.rule_result import RuleResult
from calibd.alerts.rules import pipeline
from calibd.alerts.transitions import QuestionDescriber, compute_transitions, get_alert_key, mark_unmonitored
from calibd.connectors.base import HttpSettings, SourceSettings
from calibd.daemon.clock import Clock
from calibd.daemon.config.models import Config
from calibd.daemon.engine.engine import Engine
from calibd.daemon.engine.planner import get_present_view
from calibd.daemon.logs import log_failure
from calibd.daemon.queries.models.response_types import AlertStateJson
from calibd.daemon.queries.monitors.evaluator import MonitorEvaluator
from calibd.daemon.queries.monitors.recognition import load_recognition
from calibd.daemon.queries.monitors.snapshot import SourceSnapshot, build_alert_states, build_page_path
from calibd.daemon.service.worker_metrics import WorkerMetrics
from calibd.store import alerts as alert_store
from calibd.store.alerts import AlertRecord
from calibd.store.connection.database import Database
from calibd.store.connection.sql import Sql
from calibd.store.reading.facts import View
from calibd.store.reading.health import load_source_health
from calibd.store.times import DAY, SECOND

log = structlog.get_logger()

# The cooldown after an evaluation, as a multiple of its duration, so that an import's many batches
# do not each trigger one.
COOLDOWN_FACTOR = 2
MAX_CLOCK_ROLLBACK = DAY  # after a smaller backward step of the clock, `as_of` continues to increase
PIPELINE_CHECK_SECONDS = 60  # between pipeline checks of a source that has not been polled meanwhile
RETRY_SECONDS = 10


@dataclass(frozen=True)
class _Validity:
    """The conditions under which the last evaluation is still current."""

    evaluated_at: int
    expires_at: int
    input_sources: frozenset[str]
    config: Config
    cooldown_ends_at: float  # on the monotonic clock


class EvaluatorMetrics(WorkerMetrics):
    def __init__(self) -> None:
        super().__init__()
        self.create_gauge("source_held", 1)
        self.evaluations = self.create_counter("evaluations_total")
        self.failures = self.create_counter("evaluation_failures_total")
        self.duration = self.create_gauge("evaluation_duration_seconds")


class SourceEvaluator:
    """Keeps one leased source's results and alerts current.

    One thread calls `refresh`. `snapshot` is replaced atomically, so other threads may read it.
    """

    def __init__(self, database: Database, source: str, clock: Clock) -> None:
        self.snapshot = SourceSnapshot(source)
        self.has_failed = False
        self._database = database
        self._source = source
        self._clock = clock
        self._monitor_evaluator: MonitorEvaluator | None = None
        self._metrics = EvaluatorMetrics()
        self._validity: _Validity | None = None
        self._has_new_facts = True
        self._is_pipeline_dirty = True
        # Idle time starts now, since another daemon may have just polled the source.
        self._last_activity_at = self._pipeline_checked_at = time.monotonic()
        self._retry_at = 0.0

    def read_metrics(self) -> dict[str, float]:
        return self._metrics.read_values()

    def mark_dirty(self) -> None:
        """Request a pipeline check: a poll has ended or stored a page, or the config has changed."""
        self._last_activity_at, self._is_pipeline_dirty = time.monotonic(), True

    def record_changes(self, changed_sources: Collection[str]) -> None:
        """Invalidate the state that depends on `changed_sources`, the sources with new batches."""
        if self._validity is None or not self._validity.input_sources.isdisjoint(changed_sources):
            self._has_new_facts = True
        if self._source in changed_sources:
            self.mark_dirty()

    def is_outdated(self, config: Config) -> bool:
        """Return whether new facts, a new `config` or the current time invalidate the last evaluation."""
        validity = self._validity
        if validity is None or self._has_new_facts or config is not validity.config:
            return True
        return not validity.evaluated_at - MAX_CLOCK_ROLLBACK < self._clock() < validity.expires_at

    def refresh(self, config: Config) -> None:
        """Run the pipeline check and the evaluation if they are due. Failures are logged, not raised."""
        started_at = time.monotonic()
        if started_at < self._retry_at:
            return
        try:
            if self._is_pipeline_dirty or started_at > self._pipeline_checked_at + PIPELINE_CHECK_SECONDS:
                self._is_pipeline_dirty, self._pipeline_checked_at = False, started_at
                self._check_pipeline(config, int((started_at - self._last_activity_at) * SECOND))
            if not self.is_outdated(config) or self._is_in_cooldown():
                return
            self.evaluate(config)
            self.has_failed = False
        except Exception as error:
            self.has_failed = self._is_pipeline_dirty = True
            self._retry_at = time.monotonic() + RETRY_SECONDS
            log_failure("evaluation failed", error, source=self._source)
        self._metrics.duration.set(time.monotonic() - started_at)
        self._metrics.failures.inc(self.has_failed)
        self._metrics.evaluations.inc()

    def _is_in_cooldown(self) -> bool:
        return self._validity is not None and time.monotonic() < self._validity.cooldown_ends_at

    def evaluate(self, config: Config) -> None:
        """Evaluate all monitors as of now, commit the alert transitions and replace `snapshot`."""
        started_at, now = time.monotonic(), self._clock()
        with self._database.read() as sql:
            view, previous_view = (
                get_present_view(sql, now),
                alert_store.get_last_evaluation(sql, self._source),
            )
        if previous_view and 0 <= previous_view.as_of - view.as_of < MAX_CLOCK_ROLLBACK:
            view = View(previous_view.as_of + 1, view.batch)
        if self._monitor_evaluator is None or self._monitor_evaluator.engine.config is not config:
            self._monitor_evaluator = MonitorEvaluator(Engine(self._database, config), self._source)
        evaluation = self._monitor_evaluator.evaluate(view)
        results = evaluation.serialize_results()
        with self._database.write() as sql:
            if alert_store.get_last_evaluation(sql, self._source) != previous_view:
                return  # another daemon has taken over meanwhile
            alert_store.record_evaluation(sql, self._source, view)
            alerts = self._update_alerts(
                sql, config, evaluation.rule_results, view, evaluation.describer, is_pipeline=False
            )
            actions = ActionLog.load(sql, self._source, view)
        seconds = time.monotonic() - started_at
        self._has_new_facts = False
        self._validity = _Validity(
            now,
            min([evaluation.valid_until, *map(actions.get_end_time, actions.list_active_silences())]),
            evaluation.source_dependencies,
            config,
            time.monotonic() + COOLDOWN_FACTOR * seconds,
        )
        self.snapshot = replace(
            self.snapshot,
            view=view,
            results=results,
            unmonitored_count=evaluation.unmonitored_count,
            alerts=alerts,
        )
        log.info(
            "evaluated",
            source=self._source,
            batch=view.batch,
            monitors=len(results),
            seconds=round(seconds, 3),
        )

    def _check_pipeline(self, config: Config, idle_for: int) -> None:
        """Evaluate the rules on ingestion health. `idle_for` is the microseconds since the last activity."""
        with self._database.write() as sql:
            view = get_present_view(sql, self._clock())
            health = load_source_health(sql, self._source, view.as_of)
            recognition = load_recognition(sql, self._source, view.as_of)
            rule_results: list[RuleResult] = []
            if settings := config.sources.get(self._source):
                rule_results += pipeline.evaluate_pipeline_rules(
                    health, view.as_of, every=settings.every, idle_for=idle_for, quoted=_has_prices(settings)
                )
                if isinstance(settings, HttpSettings):
                    message, share = recognition.format_message(), recognition.unknown_share
                    rule_results.append(
                        pipeline.evaluate_unknown_records(
                            message, share, exceeds_threshold=recognition.exceeds_threshold
                        )
                    )
            enabled_results = [
                result for result in rule_results if config.is_alert_enabled(result.name, self._source, None)
            ]
            alerts = self._update_alerts(sql, config, enabled_results, view, lambda _: [], is_pipeline=True)
        self.snapshot = replace(self.snapshot, health=health, pipeline_alerts=alerts)

    def _update_alerts(
        self,
        sql: Sql,
        config: Config,
        rule_results: list[RuleResult],
        view: View,
        describe: QuestionDescriber,
        *,
        is_pipeline: bool,
    ) -> list[AlertStateJson]:
        """Store and log the transitions that `rule_results` cause, and return all alert states.

        `is_pipeline` selects which firing alerts they cover: the pipeline's or the monitors'.
        """

        def load_open_records() -> list[AlertRecord]:
            records = alert_store.load_open_alerts(sql, self._source)
            return [
                record for record in records if (record.name in pipeline.PIPELINE_ALERT_NAMES) == is_pipeline
            ]

        def notify_destinations() -> list[AlertRecord]:
            enqueue_notifications(
                sql,
                load_open_records(),
                config.notify,
                actions,
                lambda event: config.base_url + build_page_path(event),
            )
            return [record for record in load_open_records() if record.resolved_at is None]

        actions = ActionLog.load(sql, self._source, view)
        records = load_open_records()
        if any(record.notified is None for record in records):
            records = notify_destinations()  # records what an earlier release sent, before the alerts change
        monitored_keys = {result.key for result in rule_results}
        transitions = [
            change if get_alert_key(change.record) in monitored_keys else mark_unmonitored(change)
            for change in compute_transitions(
                {get_alert_key(record): record for record in records if record.resolved_at is None},
                rule_results,
                self._source,
                view,
                describe,
                lambda record: alert_store.find_last_resolution(sql, record),
                actions,
            )
        ]
        for status, record in transitions:
            alert_store.save_alert(sql, record)
            if status == "held":
                continue
            labels = {name: label for name, label in record.labels.items() if label}
            write_log = log.info if status == "resolved" else log.warning
            write_log(
                f"alert {status}", alert=record.name, source=self._source, **labels, message=record.message
            )
        return list(
            map(actions.annotate, build_alert_states(self._source, rule_results, notify_destinations()))
        )


def _has_prices(settings: SourceSettings) -> bool:
    return settings.price_step is not None
