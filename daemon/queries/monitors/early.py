"""Run the early detectors on a source's monitors: in one view, or at each UTC midnight of a backtest."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from calibd.alerts.actions import ActionLog
from calibd.alerts.rule_result import Labels, RuleResult
from calibd.alerts.rules.early import evaluate_early_rules
from calibd.calibration.arrays.table import DAY, Table
from calibd.calibration.detectors.early.series import SeriesAggregator, get_series_settings
from calibd.calibration.detectors.early.suite import EarlySuite
from calibd.calibration.evaluation.aggregator import TableSet
from calibd.calibration.evaluation.results import Result, split_by_subject
from calibd.calibration.model.monitor import Monitor
from calibd.calibration.model.subject import Subject
from calibd.connectors.base import SourceSettings
from calibd.daemon.queries.models.response_types import Record
from calibd.store.times import format_iso_time

# On a platform, the mix of questions changes too often for `ForecastsChanged` to be on by default.
OWN_SOURCE_KINDS = ("file", "push", "sql")


def get_series_table_name(monitor: Monitor) -> str:
    return f"series of {get_series_settings(monitor)!r}"


def _resolve_monitor(monitor: Monitor, settings: SourceSettings | None, reset_at: int | None) -> Monitor:
    """Apply the source's default and a subject's last reset. `settings` is None for an imported source."""
    if monitor.forecasts_changed is None and settings and settings.kind not in OWN_SOURCE_KINDS:
        monitor = replace(monitor, forecasts_changed=False)
    starts = [time for time in (monitor.baseline_from, reset_at) if time is not None]
    return replace(monitor, baseline_from=max(starts, default=None))


def build_early_suites(
    name: str,
    results: Sequence[Result],
    tables: TableSet,
    settings: SourceSettings | None,
    actions: ActionLog,
    factors: Mapping[Subject, int] = frozendict(),
) -> dict[Subject, EarlySuite]:
    """Return a suite for each of the `results` of the monitor `name` that has series in `tables`."""
    keys = [result.subject.forecaster for result in results]
    is_requested = np.append(tables.names.forecasters["key"].isin(keys), True)  # a pool's unit is -1
    series_by_subject: dict[Subject, Table] = {}
    for monitor in {result.monitor for result in results}:
        series = tables.table(get_series_table_name(monitor))
        series_by_subject |= split_by_subject(series[is_requested[series.unit]], tables.names)
    suites = {}
    for result in results:
        if (subject := result.subject) in series_by_subject:
            monitor = _resolve_monitor(
                result.monitor, settings, actions.get_reset_time(name, subject, result.at)
            )
            monitor = replace(monitor, segment_factor=factors.get(subject, 1))
            suites[subject] = EarlySuite(series_by_subject[subject], monitor, subject.kind, result.at)
    return suites


class EarlyEvaluator:
    """Evaluates the early rules of one source. Kept between views, it recomputes only the changed days."""

    def __init__(self, settings: SourceSettings | None) -> None:
        self._settings = settings
        self._suites: dict[str, dict[Subject, EarlySuite]] = {}  # of the last evaluation, by monitor name

    def evaluate(
        self,
        name: str,
        results: Sequence[Result],
        tables: TableSet,
        actions: ActionLog,
        factors: Mapping[Subject, int],
    ) -> list[RuleResult]:
        """Return the rule results for the monitor `name`, in the view of `results` and `actions`."""
        previous_suites = self._suites.pop(name, {})
        suites, rule_results = build_early_suites(name, results, tables, self._settings, actions, factors), []
        for subject, suite in suites.items():
            if previous := previous_suites.get(subject):
                suite.resume(previous)
            rule_results += evaluate_early_rules(suite, Labels(name, *subject), actions.as_of)
        self._suites[name] = suites
        return rule_results


def serialize_changes(suite: EarlySuite, as_of: int) -> list[Record]:
    """Return the forecasts before and after the change, for each alert whose condition holds at `as_of`."""
    changes = []
    for name, detector in suite.select_detectors(as_of).items():
        if detector.evaluate(as_of).is_triggered:
            comparison = detector.compare(as_of)
            changes.append({"name": name, **comparison._asdict(), "since": format_iso_time(comparison.since)})
    return changes


class EarlyReplay:
    """Replays the early rules of the monitor `name`, up to the time `end`."""

    def __init__(
        self,
        name: str,
        monitor: Monitor,
        settings: SourceSettings | None,
        load_tables: Callable[[SeriesAggregator], TableSet],
        actions: ActionLog,
        end: int,
    ) -> None:
        self._name, self._monitor, self._settings, self._end = name, monitor, settings, end
        self._load_tables, self._actions = load_tables, actions
        self._series = self._load_series(monitor)
        self._has_pool = monitor.pool
        # By subject, last reset and budget factor: a suite, and the days on which it fires.
        self._suites: dict[tuple[Subject, int | None, int], tuple[EarlySuite, set[int]]] = {}

    def evaluate(
        self, list_subjects: Callable[[int], Mapping[Subject, int]], start: int | None
    ) -> Iterator[tuple[int, list[RuleResult]]]:
        """Yield the results of the firing subjects at each time. Other subjects' alerts resolve.

        `list_subjects` returns the subjects that are monitored at a time, with their budget factors.
        """
        first = min((int(series.entered_at.min()) for series in self._series.values()), default=self._end)
        first = first if start is None else max(first, start)
        for time in [*range(-(-first // DAY) * DAY, self._end, DAY), self._end]:
            yield time, [*self._evaluate_subject(*item, time) for item in list_subjects(time).items()]

    def _evaluate_subject(self, subject: Subject, factor: int, as_of: int) -> list[RuleResult]:
        if subject.forecaster is None and not self._has_pool:  # it stands in for those beyond the limit
            self._series |= self._load_series(replace(self._monitor, pool=True, by=()))
            self._has_pool = True
        if subject not in self._series:
            return []
        reset_at = self._actions.get_reset_time(self._name, subject, as_of) if self._actions.actions else None
        if (subject, reset_at, factor) not in self._suites:
            monitor = replace(
                _resolve_monitor(self._monitor, self._settings, reset_at), segment_factor=factor
            )
            suite = EarlySuite(self._series[subject], monitor, subject.kind, self._end)
            self._suites[subject, reset_at, factor] = suite, suite.list_firing_days()
        suite, firing_days = self._suites[subject, reset_at, factor]
        if as_of // DAY not in firing_days:
            return []
        return evaluate_early_rules(suite, Labels(self._name, *subject), as_of)

    def _load_series(self, monitor: Monitor) -> dict[Subject, Table]:
        tables = self._load_tables(SeriesAggregator(monitor))
        return split_by_subject(tables.table("series"), tables.names)
