"""The `backtest` query: replay the alerts day by day, or through the evaluations that a daemon recorded."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from calibd.alerts.actions import ActionLog
from calibd.alerts.rule_result import AlertKey, Labels, RuleResult
from calibd.alerts.transitions import compute_transitions, get_alert_key
from calibd.calibration.detectors.replay import ReplayAggregator, build_replay_suites
from calibd.calibration.evaluation.aggregator import Aggregator, TableSet
from calibd.calibration.model.monitor import Monitor
from calibd.calibration.model.segments import are_compatible
from calibd.daemon.config.monitors import Selection
from calibd.daemon.engine.engine import Engine
from calibd.daemon.engine.planner import Plan, Query
from calibd.daemon.errors import UserError
from calibd.daemon.queries.alerts import serialize_recorded_alert
from calibd.daemon.queries.models.requests import BacktestRequest
from calibd.daemon.queries.models.response_types import BacktestResponse
from calibd.daemon.queries.monitors.early import EarlyReplay
from calibd.daemon.queries.monitors.evaluator import MonitorEvaluator
from calibd.daemon.queries.monitors.replay import (
    MonitorReplay,
    TimedRuleResults,
    replay_overdue,
    replay_rewrites,
    replay_silences,
)
from calibd.daemon.queries.responses import create_question_describer, serialize_view
from calibd.store.alerts import AlertRecord, load_recorded_evaluations
from calibd.store.reading.facts import View
from calibd.store.reading.forecasters import expand_forecaster_selectors
from calibd.store.times import parse_time

_FILTERS = ("forecasters", "where", "tags", "targets", "locations", "horizons")
_LABEL_FILTERS = ("forecasters", "targets")  # only these can be applied to an alert's labels

type _EvaluationSeries = Iterator[tuple[View, list[RuleResult]]]  # successive evaluations of the same rules


def run_backtest(engine: Engine, request: BacktestRequest, now: int) -> BacktestResponse:
    if request.include_late:
        raise UserError("--include-late has no effect, since alerts never count late forecasts; remove it")
    (start, _), query = request.parse_period(), request.to_query()
    if request.recorded:
        _reject_overrides(query.selection)
    plan = engine.plan(request, now)
    if start is not None and start > plan.view.as_of:
        raise UserError("--from is later than --to; swap them")
    alerts, actions, notes = [], [], list(plan.notes)
    for source in plan.monitors:
        backtest = _SourceBacktest(engine, query, plan, source, start)
        for series in [backtest.replay_recorded()] if request.recorded else backtest.replay_daily():
            alerts += [
                backtest.actions.annotate(serialize_recorded_alert(record))
                for record in backtest.collect_alerts(series)
            ]
        actions += backtest.actions.serialize_all()
        notes += backtest.notes
    alerts.sort(key=lambda alert: parse_time(alert["fired_at"]))
    return {
        **serialize_view(plan.view),
        "notes": notes,
        "alerts": alerts,
        "actions": actions,
    }


def _reject_overrides(selection: Selection) -> None:
    """Raise `UserError` if `selection` would change the recorded evaluations rather than filter them."""
    for field in Selection.model_fields:
        if field not in _LABEL_FILTERS and getattr(selection, field) is not None:
            option = (field.removesuffix("s") if field in _FILTERS else field).replace("_", "-")
            raise UserError(
                f"--{option} would change the evaluations that --recorded replays; remove one of the two"
            )


class _SourceBacktest:
    def __init__(self, engine: Engine, query: Query, plan: Plan, source: str, start: int | None) -> None:
        self._engine, self._query, self._plan, self._source = engine, query, plan, source
        self._config, self._view, self._start = engine.config, plan.view, start
        self.notes: list[str] = []
        with engine.database.read() as sql:
            self.actions = ActionLog.load(sql, source, plan.view)
        requested = query.selection.forecasters
        self._selection = query.selection.model_copy(
            update={"forecasters": requested and self._add_versions(requested)}
        )

    def _add_versions(self, selectors: tuple[str, ...]) -> tuple[str, ...]:
        with self._engine.database.read() as sql:
            return expand_forecaster_selectors(sql, self._source, selectors)

    def collect_alerts(self, series: _EvaluationSeries) -> list[AlertRecord]:
        """Return every alert that fires during `series`, resolved or not."""
        firing: dict[AlertKey, AlertRecord] = {}
        resolved, resolution_times = [], dict[AlertKey, int | None]()
        for view, rule_results in series:
            enabled = [
                result
                for result in rule_results
                if self._config.is_alert_enabled(result.name, self._source, result.labels.monitor)
            ]
            describer = create_question_describer(self._engine, view)
            transitions = compute_transitions(
                firing,
                enabled,
                self._source,
                view,
                describer,
                lambda record: resolution_times.get(get_alert_key(record)),
                self.actions,
            )
            for status, record in list(transitions):
                firing[get_alert_key(record)] = record
                if status == "resolved":
                    resolution_times[get_alert_key(record)] = record.resolved_at
                    resolved.append(firing.pop(get_alert_key(record)))
        return [*resolved, *firing.values()]

    def replay_recorded(self) -> _EvaluationSeries:
        with self._engine.database.read() as sql:
            views = [
                view
                for view in load_recorded_evaluations(sql, self._source)
                if view.batch <= self._view.batch
                and view.as_of <= self._view.as_of
                and (self._start is None or self._start <= view.as_of)
            ]
        evaluator, has_matches = MonitorEvaluator(self._engine, self._source), False
        for view in views:
            rule_results = [
                rule_result
                for rule_result in evaluator.evaluate(view).rule_results
                if self._matches_filters(rule_result.labels)
            ]
            has_matches |= bool(rule_results)
            yield view, rule_results
        if not views:
            self.notes.append(
                f"No evaluation of {self._source} is recorded in this period; remove --recorded."
            )
        elif not has_matches:
            self.notes.append(f"The filters match nothing that was monitored in {self._source}.")

    def _matches_filters(self, labels: Labels) -> bool:
        selection = self._selection
        return (
            self._query.monitor in (None, labels.monitor)
            and (not selection.forecasters or labels.forecaster in selection.forecasters)
            and (not selection.targets or labels.target in selection.targets)
        )

    def replay_daily(self) -> Iterator[_EvaluationSeries]:
        """Consume each series before the next, so that only one monitor's rows are in memory at a time."""
        start, end, settings = self._start, self._view.as_of, self._config.sources.get(self._source)
        is_whole_source = not self._query.monitor and not any(
            getattr(self._query.selection, field) for field in _FILTERS
        )
        replays, activity_tables = [], None
        for name, monitor in self._select_monitors().items():
            has_activity = name == self._source and not self._query.monitor
            # An imported archive is expected to be silent.
            has_days = has_activity and settings is not None
            tables = self._load_tables(
                ReplayAggregator(monitor, with_rewrites=has_activity and is_whole_source, with_days=has_days)
            )
            limit = self._config.get_monitors(self._source)[name].limit
            replays.append(MonitorReplay(monitor, limit, tables, start, end))
            if not replays[-1].subjects:
                self.notes.append(f"The monitor {name} selects no forecasts.")
            if has_days:
                activity_tables = TableSet({("days", ""): tables.table("days")}, tables.names)
            if has_activity and is_whole_source:
                yield self._add_views(replay_rewrites(tables, settings, start, end))
                yield self._add_views(replay_overdue(tables, monitor.grace, start, end))
            evaluations = replays[-1].evaluate(
                name,
                build_replay_suites(tables, monitor, end),
                self._load_tables,
                self._config.alerts,
                self.actions,
            )
            del tables
            yield self._add_views(evaluations)
            early_replay = EarlyReplay(name, monitor, settings, self._load_tables, self.actions, end)
            yield self._add_views(early_replay.evaluate(replays[-1].list_monitored_subjects, start))
        if activity_tables:
            yield self._add_views(replay_silences(activity_tables, replays, start, end))

    def _load_tables(self, aggregator: Aggregator) -> TableSet:
        return self._engine.load_tables(self._plan, self._source, aggregator)

    def _add_views(self, evaluations: TimedRuleResults) -> _EvaluationSeries:
        return ((View(time, self._view.batch), rule_results) for time, rule_results in evaluations)

    def _select_monitors(self) -> dict[str, Monitor]:
        """Return the monitor that the query names, or else all of the source's monitors, by name."""
        name = self._query.monitor or self._source
        by = self._config.get_monitors(self._source)[name].monitor.by
        monitors = {name: replace(self._plan.monitors[self._source], by=by)}
        for name, settings in self._config.get_monitors(self._source).items():
            if self._query.monitor or name in monitors:
                continue
            configured = replace(
                settings.monitor, forecasters=self._add_versions(settings.monitor.forecasters)
            )
            if monitor := _narrow_monitor(configured, self._selection):
                monitors[name] = monitor
            else:
                self.notes.append(f"The monitor {name} is left out, since its filters exclude those given.")
        return monitors


def _narrow_monitor(monitor: Monitor, selection: Selection) -> Monitor | None:
    """Apply `selection`, intersecting the filters that both have. Return None if one becomes empty."""
    intersections: dict[str, Any] = {}
    if not are_compatible(monitor.where, selection.where or ()):
        return None
    for field in _FILTERS:
        if (
            field != "where"
            and (configured := getattr(monitor, field))
            and (requested := getattr(selection, field))
        ):
            normalize = str.casefold if field == "tags" else str
            intersections[field] = tuple(
                value for value in configured if normalize(value) in map(normalize, requested)
            )
    return replace(selection.apply_to(monitor), **intersections) if all(intersections.values()) else None
