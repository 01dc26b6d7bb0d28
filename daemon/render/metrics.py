"""Prometheus metrics. Results are rendered once per evaluation, so a scrape only concatenates text."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.exposition import generate_latest

from calibd.alerts.rules import pipeline
from calibd.daemon import VERSION
from calibd.daemon.queries.monitors.snapshot import SourceSnapshot, build_page_path
from calibd.daemon.queries.responses import Document
from calibd.store.times import SECOND, parse_time

_SUBJECT_LABELS = ("source", "monitor", "forecaster", "target", "kind", "segment")

# Every metric, without its prefix. "*" stands for a score, such as brier, gap or wis.
METRIC_HELP = frozendict(
    {
        "score_*": "Corrected * at the last evaluation.",
        "score_*_lower": "Lower end of the 95% interval of the corrected *.",
        "score_*_upper": "Upper end of the 95% interval of the corrected *.",
        "uncorrected_*": "* over everything resolved, for comparison only.",
        "marked_gap": "Provisional gap, with open questions marked at their latest forecast.",
        "history_gap_lower": "Least gap of the history whose schedule is lost; provisional.",
        "history_gap_upper": "Greatest gap of the history whose schedule is lost; provisional.",
        "early_resolution_bias": "Uncorrected gap minus corrected gap.",
        "early_resolution_bias_lower": "Lower end of the 95% interval of the early-resolution bias.",
        "early_resolution_bias_upper": "Upper end of the 95% interval of the early-resolution bias.",
        "scored_questions": "Questions behind the corrected scores.",
        "scored_forecasts": "Forecasts behind the corrected scores.",
        "waiting_questions": "Questions that may yet count.",
        "overdue_questions": "Questions without an outcome after the grace period.",
        "excluded_forecasts": "Forecasts left out, by reason.",
        "watermark_timestamp_seconds": "Questions due before this time are settled.",
        "bin_forecast": "Mean forecast in a bin of the reliability curve.",
        "bin_observed": "Share that happened in a bin of the reliability curve.",
        "bin_questions": "Questions in a bin of the reliability curve.",
        "alert_firing": "1 while an alert fires.",
        "alert_info": "1 while an alert fires, with its message and the path of its page.",
        "alert_silenced": "For a firing alert, 1 while it is silenced.",
        "alert_acknowledged": "For a firing alert, 1 if it was acknowledged.",
        "alert_reset_timestamp_seconds": "Last reset of the evidence for an alert.",
        "alert_armed": "1 if an alert has enough data to fire.",
        "alert_evidence": "Evidence for an alert; it fires at 1 and clears below 0.1 (early warnings: 0.01).",
        "unmonitored_results": "Forecasters and targets beyond the monitors' limits.",
        "evaluation_as_of_timestamp_seconds": "As-of time of the last evaluation.",
        "evaluation_batch": "Last batch that the last evaluation saw.",
        "source_last_success_timestamp_seconds": "End of the last successful poll or import.",
        "source_held": "1 on the daemon that evaluates and exports the source.",
        "source_interval_seconds": "Planned time between polls.",
        "polls_total": "Polls that ended.",
        "poll_failures_total": "Polls that failed.",
        "poll_duration_seconds": "Duration of the last poll.",
        "facts_added_total": "Versions of questions, forecasts and outcomes that polls and pushes stored.",
        "push_requests_total": "Pushes with the source's token.",
        "push_refusals_total": "Pushes with the source's token that were refused.",
        "unauthorized_pushes_total": "Pushes refused because their token selected no source.",
        "records_set_aside_total": "Records that failed validation.",
        "evaluations_total": "Evaluations that ended.",
        "evaluation_failures_total": "Evaluations that failed.",
        "evaluation_duration_seconds": "Duration of the last evaluation.",
        "evaluation_pending": "1 while the figures lag the facts or the clock.",
        "notified_alerts_total": "Alerts delivered.",
        "notification_failures_total": "Sends that failed.",
        "notifications_pending": "Alerts in the outbox.",
        "refused_alerts_total": "Alerts that a destination refused permanently.",
        "web_info": "Always 1; `url` is the address of the daemon's pages.",
        "database_up": "1 if the database answered when last asked.",
        "database_write_blocked": "1 while another writer keeps this daemon from the write lock.",
        "database_size_bytes": "Size of the database; on SQLite, with its log.",
        "config_last_reload_successful": "1 if the config was accepted when last read.",
        "config_last_reload_success_timestamp_seconds": "When the config was last accepted.",
        "build_info": "Always 1.",
    }
)


class MetricSample(NamedTuple):
    key: str  # a key of `METRIC_HELP`
    score: str
    labels: dict[str, str]
    value: float


def build_samples(
    values: Mapping[str, float | None], score: str = "", /, **labels: str
) -> list[MetricSample]:
    """Return a sample with `labels` for each of `values` that is not None."""
    return [MetricSample(key, score, labels, value) for key, value in values.items() if value is not None]


def _get_interval_values(key: str, interval: list[float] | None) -> dict[str, float]:
    return {f"{key}_lower": interval[0], f"{key}_upper": interval[1]} if interval else {}


def _get_subject_labels(document: Document) -> dict[str, str]:
    return {name: document[name] for name in _SUBJECT_LABELS if document.get(name)}


def iter_result_samples(result: Document) -> Iterator[MetricSample]:
    def get_scores(summary: Document | None) -> Document:
        return summary["scores"] if summary else {}

    labels, provisional, shift = _get_subject_labels(result), result["provisional"], result["shift"] or {}
    for score, value in result["scores"].items():
        yield from build_samples(
            {"score_*": value, **_get_interval_values("score_*", result["intervals"].get(score))},
            score,
            **labels,
        )
    for score, value in get_scores(result["uncorrected"]).items():
        yield from build_samples({"uncorrected_*": value}, score, **labels)
    values = {
        "early_resolution_bias": shift.get("value"),
        **_get_interval_values("early_resolution_bias", shift.get("interval")),
        "marked_gap": get_scores(provisional["marked"]).get("gap"),
        **_get_interval_values("history_gap", get_scores(provisional["history"]).get("gap")),
        "scored_questions": result["questions"],
        "scored_forecasts": result["forecasts"],
        "waiting_questions": provisional["waiting"],
        "overdue_questions": result["overdue"]["questions"] if result["overdue"] else 0,
        "watermark_timestamp_seconds": parse_time(provisional["watermark"]) / SECOND,
    }
    yield from build_samples(values, **labels)
    for reason, count in result["excluded"].items():
        yield from build_samples({"excluded_forecasts": count}, **labels, reason=reason)
    for curve_bin in result["curve"]:
        values = {f"bin_{field}": curve_bin[field] for field in ("forecast", "observed", "questions")}
        yield from build_samples(values, **labels, bin=f"{curve_bin['low']:g}")


def _iter_alert_samples(alerts: Iterable[Document]) -> Iterator[MetricSample]:
    for alert in alerts:
        labels = {"alert": alert["name"], **_get_subject_labels(alert)}
        yield from build_samples({"alert_firing": alert["firing"]}, **labels, severity=alert["severity"])
        yield from build_samples(
            {"alert_armed": alert["armed"], "alert_evidence": alert["evidence"]}, **labels
        )
        if reset := alert.get("reset"):
            yield from build_samples(
                {"alert_reset_timestamp_seconds": parse_time(reset["at"]) / SECOND}, **labels
            )
        if alert["firing"]:
            yield from build_samples(
                {f"alert_{key}": key in alert for key in ("silenced", "acknowledged")}, **labels
            )
            # The stored message changes only with the severity, so it adds one series for each alert.
            message = alert["notified_message"]
            if alert["name"] in pipeline.PIPELINE_ALERT_NAMES:  # what follows the colon is a platform's text
                message = message.partition(": ")[0] + "."
            yield from build_samples(
                {"alert_info": 1}, **labels, message=message, path=build_page_path(alert)
            )


def _iter_evaluation_samples(snapshot: SourceSnapshot) -> Iterator[MetricSample]:
    for result in snapshot.results:
        yield from iter_result_samples(result)
    yield from _iter_alert_samples(snapshot.alerts)
    if view := snapshot.view:
        values = {
            "unmonitored_results": snapshot.unmonitored_count,
            "evaluation_as_of_timestamp_seconds": view.as_of / SECOND,
            "evaluation_batch": view.batch,
        }
        yield from build_samples(values, source=snapshot.source)


def _iter_health_samples(snapshot: SourceSnapshot) -> Iterator[MetricSample]:
    yield from _iter_alert_samples(snapshot.pipeline_alerts)
    if (time := snapshot.health.last_success) is not None:
        yield from build_samples(
            {"source_last_success_timestamp_seconds": time / SECOND}, source=snapshot.source
        )


class SampleCollector:
    """A Prometheus collector of fixed samples, with optional timestamps for the history export."""

    def __init__(self) -> None:
        self._families: dict[str, Metric] = {}

    def add(self, new_samples: Iterable[MetricSample], seconds: float | None = None) -> None:
        for key, score, labels, value in new_samples:
            name = f"calibd_{key.replace('*', score)}"
            if name not in self._families:
                family_name = name.removesuffix("_total")
                metric_type = "gauge" if family_name == name else "counter"
                self._families[name] = Metric(family_name, METRIC_HELP[key].replace("*", score), metric_type)
            self._families[name].add_sample(name, labels, float(value), seconds)

    def collect(self) -> Iterable[Metric]:
        return self._families.values()


type _RenderedMetrics = dict[bytes, bytes]  # each metric's sample lines, by its HELP and TYPE lines


def _render_samples(new_samples: Iterable[MetricSample]) -> _RenderedMetrics:
    collector = SampleCollector()
    collector.add(new_samples)
    blocks = (
        block.split(b"\n", 2) for block in (b"\n" + generate_latest(collector))[:-1].split(b"\n# HELP ")[1:]
    )
    return {
        b"# HELP %b\n%b\n" % (help_line, type_line): lines + b"\n" for help_line, type_line, lines in blocks
    }


class MetricsExporter:
    """Serves the last published snapshots, and the samples that `collect_activity` returns at a scrape."""

    def __init__(self, collect_activity: Callable[[], Iterable[MetricSample]]) -> None:
        self._collect_activity = collect_activity
        self._process_registry = CollectorRegistry()
        ProcessCollector(registry=self._process_registry)
        self._rendered_evaluations: dict[object, _RenderedMetrics] = {}
        self._snapshot_text = b""

    def publish(self, snapshots: Mapping[str, SourceSnapshot]) -> None:
        """Replace the exposed results. A source's text is rendered again only if its view has changed."""
        self._rendered_evaluations = {
            (name, snapshot.view): self._rendered_evaluations.get((name, snapshot.view))
            or _render_samples(_iter_evaluation_samples(snapshot))
            for name, snapshot in snapshots.items()
        }
        merged: dict[bytes, list[bytes]] = {}
        for text in (
            *self._rendered_evaluations.values(),
            *(_render_samples(_iter_health_samples(snapshot)) for snapshot in snapshots.values()),
        ):
            for header, lines in text.items():
                merged.setdefault(header, [header]).append(lines)
        self._snapshot_text = b"".join(part for parts in merged.values() for part in parts)

    def render_exposition(self) -> bytes:
        collector = SampleCollector()
        collector.add([*build_samples({"build_info": 1}, version=VERSION), *self._collect_activity()])
        return b"".join(
            [generate_latest(self._process_registry), generate_latest(collector), self._snapshot_text]
        )
