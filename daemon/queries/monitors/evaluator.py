"""Evaluate every monitor of one source in one view, without writing to the store."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, override

import numpy as np

from calibd.alerts.actions import ActionLog
from calibd.alerts.rule_result import RuleResult
from calibd.alerts.rules import activity as activity_rules
from calibd.alerts.rules.statistical import MIN_OVERFLOW_BETS, Overflow, evaluate_statistical_rules
from calibd.calibration.arrays.table import DAY, NEVER, Array, Table
from calibd.calibration.detectors.activity import compute_activity, get_recent_active_days
from calibd.calibration.detectors.early.series import build_series
from calibd.calibration.detectors.segment_budget import compute_budget_factors
from calibd.calibration.detectors.subject_ranking import SubjectRanking
from calibd.calibration.detectors.suite import KINDS_WITH_INTERVALS, DetectorSuite
from calibd.calibration.evaluation.aggregation import WITH_BETS, QuestionRows, aggregate_by_question
from calibd.calibration.evaluation.aggregator import Aggregator, NamedTables, TableSet
from calibd.calibration.evaluation.results import Result, build_results
from calibd.calibration.model.facts import Facts
from calibd.calibration.model.monitor import Monitor
from calibd.calibration.model.subject import Subject
from calibd.calibration.selection.segments import drop_other_segments
from calibd.connectors.base import SourceSettings
from calibd.daemon.config.monitors import MonitorSettings
from calibd.daemon.engine.engine import Engine
from calibd.daemon.queries.models.response_types import MonitoredResult
from calibd.daemon.queries.monitors.early import EarlyEvaluator, get_series_table_name
from calibd.daemon.queries.monitors.suite_reuse import build_reusable_suite, is_reusable
from calibd.daemon.queries.responses import QuestionDescriber, create_question_describer, serialize_result
from calibd.store.reading.facts import View
from calibd.store.times import HOUR


@dataclass(frozen=True)
class SourceEvaluation:
    """The results and the rule results of every monitor of one source in one view."""

    source: str
    view: View
    results: list[tuple[str, Result]]  # with the monitor's name
    unmonitored_count: int  # the number of results beyond the monitors' limits
    rule_results: list[RuleResult]
    describer: QuestionDescriber
    valid_until: int  # unless new facts are stored
    source_dependencies: frozenset[str]  # the sources whose batches can change it

    def serialize_results(self) -> list[MonitoredResult]:
        return [
            {"monitor": name, **serialize_result(result, self.source, self.describer)}
            for name, result in self.results
        ]


@dataclass(frozen=True)
class MonitorAggregator(Aggregator):
    """Builds the scores, bets and series of `monitor` and of `other_monitors`, and the activity tables."""

    other_monitors: tuple[Monitor, ...] = ()
    reads_all_forecasters: bool = True
    reads_groups = True
    reads_crowds = True

    @property
    @override
    def forecasters(self) -> tuple[str, ...]:
        return () if self.reads_all_forecasters else self.monitor.forecasters

    @override
    def build_tables(self, facts: Facts, as_of: int) -> NamedTables:
        monitors = (self.monitor, *self.other_monitors)
        rows = {
            repr(monitor): aggregate_by_question(facts, monitor, WITH_BETS, as_of) for monitor in monitors
        }
        series_monitors = {get_series_table_name(monitor): monitor for monitor in monitors}
        series = {name: build_series(facts, monitor) for name, monitor in series_monitors.items()}
        return {**rows, **series, **vars(compute_activity(facts))}


def get_monitor_rows(tables: TableSet, monitor: Monitor) -> QuestionRows:
    """Return the rows of `monitor` from the tables of a `MonitorAggregator`."""
    return tables.rows(repr(monitor.get_aggregation_settings()))


class MonitoredSubjects(NamedTuple):
    """Indices into the subjects of a `SubjectRanking`."""

    within_limit: list[int]
    beyond_limit: list[int]
    includes_pool: bool  # whether a pool of all forecasters is monitored too


def select_monitored_subjects(
    ranking: SubjectRanking, monitor: Monitor, limit: int, as_of: int
) -> MonitoredSubjects:
    """Apply a monitor's `limit` at `as_of`, in the same way for the daemon and for backtests."""
    within_limit, beyond_limit = ranking.partition(as_of, limit)
    subject_count = len(within_limit) + len(beyond_limit)
    return MonitoredSubjects(within_limit, beyond_limit, needs_pool(monitor, subject_count, limit))


def needs_pool(monitor: Monitor, subject_count: int, limit: int) -> bool:
    """Return whether a pool has to stand in for the subjects beyond `limit`."""
    return subject_count > limit > 0 and not monitor.pool


class MonitorEvaluator:
    """Evaluates one source under one config. Kept between views, it recomputes only what has changed."""

    def __init__(self, engine: Engine, source: str) -> None:
        self.engine, self._source = engine, source
        self._settings = engine.config.get_monitors(source)
        self._suites: dict[tuple[str, Subject], DetectorSuite] = {}  # of the last evaluation, by monitor name
        self._early_evaluator = EarlyEvaluator(engine.config.sources.get(source))
        self._create_loader([settings.monitor for settings in self._settings.values()])

    def evaluate(self, view: View) -> SourceEvaluation:
        source, config = self._source, self.engine.config
        previous_suites, self._suites = self._suites, {}
        unchanged_until, changed_questions = self._load_view(view)
        results_by_monitor = {
            name: self._build_results(settings.monitor, view) for name, settings in self._settings.items()
        }
        pools = [
            _get_pooled_monitor(settings).get_aggregation_settings()
            for name, settings in self._settings.items()
            if needs_pool(settings.monitor, len(results_by_monitor[name]), settings.limit)
        ]
        if not set(pools) <= set(self._loaded_monitors):
            del results_by_monitor, previous_suites  # or the rows would be in memory twice
            self._create_loader([*self._loaded_monitors, *pools])
            return self.evaluate(view)
        tables = self._loader.table_set
        with self.engine.database.read() as sql:
            actions = ActionLog.load(sql, source, view)
        results, rule_results, unmonitored_count = [], [], 0
        for name, settings in self._settings.items():
            monitored, beyond_limit = self._apply_limit(results_by_monitor[name], settings, view)
            candidates = [
                result for result in beyond_limit if settings.limit and _can_alert_beyond_limit(result)
            ]
            peers = [
                result for result in results_by_monitor[name] if result.subject.kind in KINDS_WITH_INTERVALS
            ]
            suites: dict[Result, DetectorSuite] = {}
            tested_results = self._map_on_time_results([*monitored, *candidates, *peers], view)
            for result, on_time in tested_results.items():
                reset_at = actions.get_reset_time(name, result.subject, view.as_of)
                suite = previous_suites.get((name, result.subject))
                if suite and suite.reset_at == reset_at and is_reusable(suite, on_time, changed_questions):
                    suites[result] = previous_suites.pop((name, result.subject)).advance(view.as_of)
                else:
                    suites[result] = build_reusable_suite(
                        on_time, is_shared=len(results_by_monitor[name]) > 1
                    ).restart(reset_at)
            factors = compute_budget_factors([result.subject for result in results_by_monitor[name]])
            for result, suite in suites.items():
                suite.set_budget_factor(factors.get(result.subject, 1))
            for result in monitored + candidates:
                if previous_suite := previous_suites.pop((name, result.subject), None):
                    suites[result].resume(previous_suite, unchanged_until)
                self._suites[name, result.subject] = suites[result]
            unmonitored_count += len(beyond_limit)
            results += [(name, result) for result in monitored]
            rule_results += evaluate_statistical_rules(
                name,
                [suites[result] for result in monitored],
                [suites[result] for result in peers],
                config.alerts,
                Overflow([suites[result] for result in candidates], len(beyond_limit)),
            )
            rule_results += self._early_evaluator.evaluate(name, monitored, tables, actions, factors)
            if name == source:
                scores = get_monitor_rows(tables, _exclude_late(settings.monitor)).scores
                rule_results.append(
                    activity_rules.evaluate_overdue_questions([scores], view.as_of, settings.monitor.grace)
                )
        forecasters = {result.subject.forecaster for _, result in results}
        rule_results += _evaluate_activity_rules(tables, config.sources.get(source), forecasters, view.as_of)
        next_hour = (view.as_of // HOUR + 1) * HOUR
        return SourceEvaluation(
            source,
            view,
            results,
            unmonitored_count,
            [
                result
                for result in rule_results
                if config.is_alert_enabled(result.name, source, result.labels.monitor)
            ],
            create_question_describer(self.engine, view),
            min([next_hour, *(_get_next_change_time(result) for _, result in results)]),
            frozenset(self._loader.source_dependencies),
        )

    def _create_loader(self, monitors: list[Monitor]) -> None:
        monitors = [*monitors, *map(_exclude_late, monitors)]
        self._loaded_monitors = list(
            dict.fromkeys(monitor.get_aggregation_settings() for monitor in monitors)
        )
        aggregator = MonitorAggregator(self._loaded_monitors[0], tuple(self._loaded_monitors[1:]))
        self._loader = self.engine.create_loader(self._source, aggregator)

    def _load_view(self, view: View) -> tuple[int, Array | None]:
        """Update the tables. Return the earliest due date of a changed bet, and the changed questions."""
        previous_bets = self._list_bet_tables()
        recomputed_questions = self._loader.load_view(view)
        if recomputed_questions is None:
            return -NEVER, None
        unchanged_until = min(
            int(bets.due_at[np.isin(bets.question, recomputed_questions)].min(initial=NEVER))
            for bets in previous_bets + self._list_bet_tables()
        )
        return unchanged_until, np.sort(recomputed_questions)

    def _list_bet_tables(self) -> list[Table]:
        tables = self._loader.table_set.tables.items()
        return [table.select_columns("question", "due_at") for (_, field), table in tables if field == "bets"]

    def _build_results(self, monitor: Monitor, view: View) -> list[Result]:
        tables = self._loader.table_set
        results = build_results(get_monitor_rows(tables, monitor), tables.names, monitor, view.as_of)
        return [
            result for result in results if not monitor.where or len(drop_other_segments(result.rows.scores))
        ]

    def _map_on_time_results(self, results: list[Result], view: View) -> dict[Result, Result]:
        """Map each distinct result to the one without late forecasts, which may use hindsight."""
        on_time_results = {
            (monitor, result.subject): result
            for monitor in {result.monitor for result in results if result.monitor.include_late}
            for result in self._build_results(_exclude_late(monitor), view)
        }
        return {
            result: on_time_results.get((result.monitor, result.subject), result)
            for result in dict.fromkeys(results)
        }

    def _apply_limit(
        self, results: list[Result], settings: MonitorSettings, view: View
    ) -> tuple[list[Result], list[Result]]:
        """Return the monitored results, a pool included if one is needed, and those beyond the limit."""
        if len(results) <= settings.limit:
            return results, []
        ranking = SubjectRanking([drop_other_segments(result.rows.scores) for result in results])
        selection = select_monitored_subjects(ranking, settings.monitor, settings.limit, view.as_of)
        monitored = [results[index] for index in selection.within_limit]
        if selection.includes_pool:
            monitored += self._build_results(_get_pooled_monitor(settings), view)[: settings.limit]
        return monitored, [results[index] for index in selection.beyond_limit]


def _can_alert_beyond_limit(result: Result) -> bool:
    return result.subject.kind in KINDS_WITH_INTERVALS or len(result.rows.bets) >= MIN_OVERFLOW_BETS


def _exclude_late(monitor: Monitor) -> Monitor:
    return replace(monitor, include_late=False)


def _get_pooled_monitor(settings: MonitorSettings) -> Monitor:
    return replace(settings.monitor, pool=True, by=())


def _evaluate_activity_rules(
    tables: TableSet, settings: SourceSettings | None, monitored_forecasters: set[str | None], as_of: int
) -> Iterator[RuleResult]:
    publication_lag = settings.publication_lag if settings else 0
    yield activity_rules.evaluate_history_rewritten(tables.table("rewrites"), as_of, publication_lag)
    if settings:  # an imported archive is expected to be silent
        forecasters = tables.names.forecasters
        keys = forecasters["key"].tolist()
        days_by_forecaster = {
            keys[index]: days for index, days in get_recent_active_days(tables.table("days")).items()
        }
        round_forecasters = set(forecasters["key"][forecasters["style"] == "round"])
        yield from activity_rules.evaluate_silent_forecasters(
            days_by_forecaster,
            round_forecasters,
            monitored_forecasters,
            as_of,
            dict(zip(keys, forecasters["name"], strict=True)),
        )


def _get_next_change_time(result: Result) -> int:
    """Return the next time at which a due date passes or a grace period ends."""
    due_times = result.rows.scores.due_at
    times = np.concatenate([due_times, due_times + result.monitor.grace])
    return int(times[times > result.at].min(initial=result.at + DAY))
