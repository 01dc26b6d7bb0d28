"""The `history` query: each result's scores by due date, detector statistic, alerts and fan chart."""

from collections.abc import Container, Iterator
from dataclasses import asdict

import numpy as np

from calibd.alerts.actions import ActionLog
from calibd.calibration.arrays.table import DAY, NEVER, Array, Table
from calibd.calibration.detectors.early.suite import EarlySuite
from calibd.calibration.detectors.suite import KINDS_WITH_INTERVALS, build_detector_suite
from calibd.calibration.detectors.wealth import CLEAR_LEVEL
from calibd.calibration.evaluation import summary
from calibd.calibration.evaluation.results import Result, build_results
from calibd.calibration.model.segments import are_compatible, split_segment
from calibd.daemon.engine.engine import Engine
from calibd.daemon.queries.alerts import load_alerts_in_view, serialize_recorded_alert
from calibd.daemon.queries.fan_chart import build_fan_charts
from calibd.daemon.queries.models.requests import HistoryRequest
from calibd.daemon.queries.models.response_types import (
    AlertJson,
    FanChartJson,
    HistoryResponse,
    HistoryResult,
    Record,
)
from calibd.daemon.queries.monitors.early import build_early_suites, serialize_changes
from calibd.daemon.queries.monitors.evaluator import MonitorAggregator, get_monitor_rows
from calibd.daemon.queries.responses import serialize_scores, serialize_subject, serialize_view
from calibd.daemon.queries.versions import VersionDescriber
from calibd.daemon.text import format_count
from calibd.store.times import format_iso_time

MAX_RESULTS = 24
MAX_PERIODS = 40

_MONTHS_PER_PERIOD = frozendict(month=1, quarter=3, year=12, decade=120)
_FIRST_SUNDAY = 3 * DAY  # after the Unix epoch


def run_history(
    engine: Engine,
    request: HistoryRequest,
    now: int,
    subjects: Container[tuple[str | None, ...]] | None = None,
) -> HistoryResponse:
    """Return the histories of the first `MAX_RESULTS` results that `run_report` would return.

    `subjects` limits the results to these tuples of source, forecaster, target and kind.
    """
    plan = engine.plan(request, now)
    histories: list[HistoryResult] = []
    omitted_count = 0
    for source, monitor in plan.monitors.items():
        with engine.database.read() as sql:
            actions = ActionLog.load(sql, source, plan.view)
            alerts = [
                actions.annotate(serialize_recorded_alert(record))
                for record in load_alerts_in_view(sql, source, plan.view)
            ]
        alerts = [alert for alert in alerts if alert["monitor"] in (None, request.monitor or source)]
        aggregator = MonitorAggregator(monitor, reads_all_forecasters=not monitor.forecasters)
        tables = engine.load_tables(plan, source, aggregator)
        results = [
            result
            for result in build_results(
                get_monitor_rows(tables, monitor), tables.names, monitor, plan.view.as_of
            )
            if request.kind in (None, result.subject.kind)
            and (subjects is None or (source, *result.subject) in subjects)
        ]
        included = results[: MAX_RESULTS - len(histories)]
        omitted_count += len(results) - len(included)
        fan_charts = build_fan_charts(engine, plan, source, [result.subject for result in included])
        versions = VersionDescriber(engine, plan, source, [result.subject.forecaster for result in included])
        early_suites = build_early_suites(
            request.monitor or source, included, tables, engine.config.sources.get(source), actions
        )
        histories += [
            _serialize_history(
                result,
                source,
                alerts,
                fan_charts.get(result.subject),
                versions,
                actions.get_reset_time(request.monitor or source, result.subject, result.at),
                early_suites.get(result.subject),
            )
            for result in included
        ]
    notes = list(plan.notes)
    if omitted_count:
        notes.append(
            f"Left out: {format_count(omitted_count, 'more result')}. Name a forecaster or a target."
        )
    return {**serialize_view(plan.view), "notes": notes, "results": histories}


def _serialize_history(
    result: Result,
    source: str,
    alerts: list[AlertJson],
    fan_chart: FanChartJson | None,
    versions: VersionDescriber,
    reset_at: int | None,
    early_suite: EarlySuite | None,
) -> HistoryResult:
    is_corrected = result.monitor.correction != "none"
    uncorrected_curve = result.with_correction("none").curve if is_corrected else []
    levels = (
        build_detector_suite(result).restart(reset_at).miscalibration.list_levels(result.settled_until)
        if is_corrected
        else []
    )
    period_name, periods = _summarize_by_due_date(result.counted)
    return {
        "source": source,
        **serialize_subject(result.subject, result.version),
        "versions": versions.list_starts(result.subject.forecaster),
        "uncorrected_curve": [asdict(curve_bin) for curve_bin in uncorrected_curve],
        "period": period_name,
        "periods": periods,
        "evidence": [{"at": format_iso_time(time), "level": level} for time, level in levels],
        "clears_at": CLEAR_LEVEL,
        "alarms": [alert for alert in alerts if _applies_to_result(alert, result)],
        "changes": serialize_changes(early_suite, result.at) if early_suite else [],
        "against_truth": fan_chart,
    }


def _applies_to_result(alert: AlertJson, result: Result) -> bool:
    """Return whether `alert` is on `result` itself, on its forecaster, or on a whole hub's intervals."""
    if alert["kind"]:
        is_in_segment = are_compatible(result.monitor.where, split_segment(alert.get("segment")))
        return is_in_segment and (alert["forecaster"], alert["target"], alert["kind"]) == result.subject[:3]
    if alert["forecaster"]:
        return alert["forecaster"] == result.subject.forecaster
    return alert["name"] == "CoverageLow" and result.subject.kind in KINDS_WITH_INTERVALS


def _summarize_by_due_date(rows: Table) -> tuple[str, list[Record]]:
    """Return the name of the shortest period that gives at most `MAX_PERIODS`, and the scores in each."""
    rows = rows[rows.due_at != NEVER]
    for period_name, starts, ends in _iter_period_bounds(rows.due_at):  # noqa: B007  (the last one is used)
        if len(np.unique(starts)) <= MAX_PERIODS:
            break
    return period_name, [
        {
            "from": format_iso_time(start),
            "to": format_iso_time(end),
            **serialize_scores(summary.summarize_scores(period_rows)),
        }
        for (start, end), period_rows in rows.assign(start=starts, end=ends).split("start", "end")
    ]


def _iter_period_bounds(times: Array) -> Iterator[tuple[str, Array, Array]]:
    """Yield each period's name, from week to decade, with the start and end of the period of each time."""
    week_starts = times - (times - _FIRST_SUNDAY) % (7 * DAY)  # epidemiological weeks start on Sunday
    yield "week", week_starts, week_starts + 7 * DAY
    months = times.astype("datetime64[us]").astype("datetime64[M]").astype(np.int64)
    for name, month_count in _MONTHS_PER_PERIOD.items():
        bounds = np.add.outer([0, month_count], months // month_count * month_count)
        starts, ends = bounds.astype("datetime64[M]").astype("datetime64[us]").astype(np.int64)
        yield name, starts, ends
