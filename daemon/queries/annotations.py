"""What people are shown beside a report's scores: alerts, source failures and monitor selections.

These depend on a daemon's state, so they are not in the report's JSON, which its view alone determines.
"""

from collections.abc import Collection, Iterable

from calibd.alerts.actions import ActionLog
from calibd.calibration.model.segments import are_compatible, split_segment
from calibd.daemon.config.models import Config
from calibd.daemon.config.monitors import Selection
from calibd.daemon.engine.engine import Engine
from calibd.daemon.queries.alerts import load_alerts_firing_in_view
from calibd.daemon.queries.models.requests import ReportRequest
from calibd.daemon.queries.models.response_types import Record
from calibd.daemon.queries.monitors.evaluator import MonitorEvaluator
from calibd.daemon.queries.monitors.snapshot import build_alert_states
from calibd.daemon.queries.responses import Document, is_all_clear, serialize_ensemble
from calibd.daemon.text import format_brief_time
from calibd.store.connection.sql import Sql
from calibd.store.reading.facts import View
from calibd.store.reading.forecasters import list_forecaster_styles
from calibd.store.reading.health import load_source_health
from calibd.store.reading.rejects import count_rejects
from calibd.store.times import DAY, HOUR, format_iso_time, parse_time

_FILTER_NOUNS = frozendict(
    forecasters="forecaster", tags="tag", targets="target", locations="location", horizons="horizon"
)
_TIME_FIELDS = ("due_from", "due_to", "baseline_from", "baseline_to")
_DURATION_FIELDS = ("window", "grace")


def get_view(response: Document) -> View:
    return View(parse_time(response["as_of"]), response["recorded_by"])


def attach_alerts(
    engine: Engine,
    request: ReportRequest,
    report: Document,
    now: int,
    evaluated_sources: Collection[str] = (),
) -> Record:
    """Return `report` with its `source_names`, their `alerts` as of its view, and each result's `monitor`.

    A source with a result that shows no miscalibration is evaluated for pending alerts, unless it is in
    `evaluated_sources`, which a daemon has evaluated in this view.
    """
    view, is_present = get_view(report), request.to_query().is_present(now)
    alerts: list[Document] = []
    results = [{**result, "monitor": request.monitor or result["source"]} for result in report["results"]]
    unverified = {result["source"] for result in results if is_all_clear(result)}.difference(
        evaluated_sources
    )
    for source in dict.fromkeys(result["source"] for result in results):
        with engine.database.read() as sql:
            firing = load_alerts_firing_in_view(sql, source, view, is_present=is_present)
            actions = ActionLog.load(sql, source, view)
        rule_results = (
            MonitorEvaluator(engine, source).evaluate(view).rule_results if source in unverified else []
        )
        alerts += map(actions.annotate, build_alert_states(source, rule_results, firing))
    return {
        **report,
        "monitor": request.monitor,
        "source_names": _list_sources(engine.config, request, report),
        "results": results,
        "alerts": [
            alert for alert in alerts if are_compatible(request.where, split_segment(alert.get("segment")))
        ],
    }


def _list_sources(config: Config, request: ReportRequest, report: Document) -> list[str]:
    """Return the sources with a result, and those that `request` names, directly or through a monitor."""
    requested = list(request.source)
    if request.monitor:
        settings = config.monitors.get(request.monitor)
        requested.append((settings and settings.source) or request.monitor)
    return list(dict.fromkeys([*requested, *(result["source"] for result in report["results"])]))


def load_source_annotations(
    engine: Engine, sources: Iterable[str], view: View, is_present: bool
) -> dict[str, Document]:
    """Return each source's `failure` (only if `is_present`), `reject_count`, `selections` and `ensembles`."""
    annotations: dict[str, Document] = {}
    with engine.database.read() as sql:
        for source in sources:
            health, failure = load_source_health(sql, source, view.as_of), None
            if is_present and health.failing_since is not None:
                failure = {
                    "since": format_iso_time(health.failing_since),
                    "error": health.error,
                    "last_success": health.last_success and format_iso_time(health.last_success),
                }
            annotations[source] = {
                "failure": failure,
                "reject_count": sum(count_rejects(sql, [source], view).values()),
                "selections": describe_monitors(engine.config, source),
                "ensembles": _describe_ensembles(sql, engine.config, source),
            }
    return annotations


def _describe_ensembles(sql: Sql, config: Config, source: str) -> list[str]:
    return [
        serialize_ensemble(name, settings, is_hub="round" in list_forecaster_styles(sql, source))["text"]
        for name, settings in config.ensembles.items()
        if settings.source == source
    ]


def describe_monitors(config: Config, source: str) -> dict[str, str]:
    """Return a sentence on what each configured monitor of `source` selects, by monitor name."""
    return {
        name: f"The monitor {name} selects {_describe_selection(settings, source)}."
        for name, settings in config.get_monitors(source).items()
        if name in config.monitors
    }


def _describe_selection(selection: Selection, source: str) -> str:
    filters, settings = [], []
    for field in Selection.model_fields:
        value = getattr(selection, field)
        if field in _FILTER_NOUNS and value:
            filters.append(f"{_FILTER_NOUNS[field]} {' or '.join(map(str, value))}")
        elif field == "where":
            filters += value or ()
        elif field not in _FILTER_NOUNS and value is not None:
            settings.append(f"{field} = {_format_setting(field, value)}")
    scope = (
        f"the forecasts in {source} with {', and '.join(filters)}"
        if filters
        else f"all forecasts in {source}"
    )
    return f"{scope} ({', '.join(settings)})" if settings else scope


def _format_setting(field: str, value: object) -> str:
    if isinstance(value, int) and field in _TIME_FIELDS:
        return format_brief_time(format_iso_time(value)).removesuffix(" 00:00 UTC")
    if isinstance(value, int) and field in _DURATION_FIELDS:
        return f"{value / HOUR:g}h" if value % DAY else f"{value // DAY}d"
    return f"{value:g}" if isinstance(value, float) else str(value).lower()
