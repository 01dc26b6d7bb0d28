"""Compute the rule results that the daemon would have had at each UTC midnight, in a few passes."""

from bisect import insort
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from calibd.alerts.actions import ActionLog
from calibd.alerts.damping import MAX_RESOLVE_DELAY
from calibd.alerts.rule_result import RuleResult
from calibd.alerts.rules import activity as activity_rules
from calibd.alerts.rules.statistical import Overflow, evaluate_statistical_rules, exceeds_normal_threshold
from calibd.alerts.settings import AlertSettings
from calibd.calibration.arrays.table import DAY, Array, Table
from calibd.calibration.detectors.activity import ACTIVITY_WINDOW_DAYS
from calibd.calibration.detectors.replay import ReplayAggregator, build_replay_suites
from calibd.calibration.detectors.segment_budget import compute_budget_factors
from calibd.calibration.detectors.subject_ranking import SubjectRanking
from calibd.calibration.detectors.suite import DetectorSuite
from calibd.calibration.evaluation.aggregator import TableSet
from calibd.calibration.evaluation.results import split_by_subject
from calibd.calibration.model.monitor import Monitor
from calibd.calibration.model.reasons import ExclusionReason
from calibd.calibration.model.subject import Subject
from calibd.connectors.base import SourceSettings
from calibd.daemon.errors import UserError
from calibd.daemon.queries.monitors.evaluator import needs_pool, select_monitored_subjects

MAX_DAYS = 200 * 366
# No alert changes later than this after a fact, or after its grace period.
MAX_ALERT_LAG_DAYS = 100 + MAX_RESOLVE_DELAY // DAY

type TimedRuleResults = Iterator[tuple[int, list[RuleResult]]]  # in ascending order of time


class MonitorReplay:
    """Replays one monitor's statistical rules from `start` to `end`, on its replay aggregator's `tables`."""

    def __init__(self, monitor: Monitor, limit: int, tables: TableSet, start: int | None, end: int) -> None:
        self._monitor, self._limit, self._end = monitor, limit, end
        self._times = _list_midnights(tables, monitor, start, end)
        entries = split_by_subject(tables.table("entries"), tables.names)
        self.subjects = sorted(entries, key=lambda subject: subject.sort_key)
        pools = {subject._replace(forecaster=None, segment=None) for subject in self.subjects}
        self._pools = sorted(pools, key=lambda subject: subject.sort_key)[:limit]
        self._ranking = SubjectRanking([entries[subject] for subject in self.subjects])

    def get_monitored_forecasters(self, as_of: int) -> set[str | None]:
        """Return the forecasters that are within the limit at `as_of`."""
        selection = select_monitored_subjects(self._ranking, self._monitor, self._limit, as_of)
        return {self.subjects[index].forecaster for index in selection.within_limit}

    def list_monitored_subjects(self, as_of: int) -> dict[Subject, int]:
        """Return the budget factor of each subject within the limit at `as_of`, and of the others' pools."""
        selection = select_monitored_subjects(self._ranking, self._monitor, self._limit, as_of)
        subjects = [self.subjects[index] for index in selection.within_limit]
        others = [self.subjects[index] for index in selection.beyond_limit if self._monitor.by]
        factors = compute_budget_factors(subjects + others) if self._monitor.by else {}
        return {
            subject: factors.get(subject, 1) for subject in subjects + self._pools * selection.includes_pool
        }

    def evaluate(
        self,
        name: str,
        suites: Sequence[DetectorSuite],
        load_tables: Callable[[ReplayAggregator], TableSet],
        settings: AlertSettings,
        actions: ActionLog,
    ) -> TimedRuleResults:
        """`suites` are the monitor's detector suites. A subject without a due question has none."""
        pools = []
        if needs_pool(self._monitor, len(self.subjects), self._limit):
            pool = replace(self._monitor, pool=True, by=())
            pools = build_replay_suites(load_tables(ReplayAggregator(pool)), pool, self._end)[: self._limit]
        indices = {subject: index for index, subject in enumerate(self.subjects)}
        suites_by_index = {indices[suite.subject]: suite for suite in suites if suite.subject in indices}
        peers = [suite for suite in suites if suite.has_intervals]
        changed_by_step = (
            _index_subject_changes(suites_by_index, self._times)
            if len(self.subjects) > self._limit > 0
            else {}
        )
        suspect_indices: set[int] = set()
        active_count = 0
        reset_steps = set(self._times.searchsorted(actions.list_reset_times()).tolist())
        for step, time in enumerate(self._times.tolist()):
            if step in reset_steps:
                restarted = {
                    suite: suite.restart(actions.get_reset_time(name, suite.subject, time))
                    for suite in [*suites, *pools]
                }
                suites, pools, peers = (
                    [restarted[suite] for suite in part] for part in (suites, pools, peers)
                )
                suites_by_index = {index: restarted[suite] for index, suite in suites_by_index.items()}
                changed_by_step[step] = [*changed_by_step.get(step, ()), *suspect_indices]
            changed_indices = list(changed_by_step.get(step, ()))
            active = self._ranking.partition(time, len(self.subjects)).monitored if self._monitor.by else []
            if len(active) != active_count:
                active_count = len(active)
                changed_indices += self._divide_budget(active, suites_by_index)
            for index in changed_indices:
                if exceeds_normal_threshold(suites_by_index[index].advance(time)):
                    suspect_indices.add(index)
                else:
                    suspect_indices.discard(index)
            within_limit, beyond_limit, includes_pool = select_monitored_subjects(
                self._ranking, self._monitor, self._limit, time
            )
            monitored = [suites_by_index[index] for index in within_limit if index in suites_by_index]
            if includes_pool:
                monitored += pools
            candidates = [
                suites_by_index[index]
                for index in (beyond_limit if peers or suspect_indices else ())
                if index in suspect_indices
                or (index in suites_by_index and suites_by_index[index].has_intervals)
            ]
            for suite in dict.fromkeys([*monitored, *candidates, *peers]):
                suite.advance(time)
            overflow = Overflow(candidates if self._limit else [], len(beyond_limit))
            yield time, evaluate_statistical_rules(name, monitored, peers, settings, overflow)

    def _divide_budget(self, active: list[int], suites: dict[int, DetectorSuite]) -> list[int]:
        """Divide the false-alarm budget among the `active` subjects. Return those whose threshold changed."""
        factors = compute_budget_factors([self.subjects[index] for index in active])
        return [
            index
            for index in active
            if index in suites and suites[index].set_budget_factor(factors[self.subjects[index]])
        ]


def _index_subject_changes(suites: dict[int, DetectorSuite], times: Array) -> dict[int, list[int]]:
    """Return, for each index of `times`, the subjects whose detector may have changed since the last time."""
    changed_by_step = defaultdict(list)
    for index, suite in suites.items():
        for step in np.unique(times.searchsorted(suite.list_change_times())).tolist():
            changed_by_step[step].append(index)
    return changed_by_step


def _list_midnights(tables: TableSet, monitor: Monitor, start: int | None, end: int) -> Array:
    """Return the midnights from the first outcome until no alert can change any more, and `end`."""
    outcome_times, due_times = tables.table("outcomes").published_at, tables.table("dues").due_at
    if not len(outcome_times):
        return outcome_times
    last_fact_time = max(outcome_times.max(), due_times[due_times <= end].max(initial=outcome_times.max()))
    last = min(end, last_fact_time + monitor.grace + MAX_ALERT_LAG_DAYS * DAY)
    first = outcome_times.min() if start is None else max(start, outcome_times.min())
    if last - first > MAX_DAYS * DAY:
        raise UserError("the history spans over 200 years; narrow it with --from and --to")
    return np.unique(np.append(np.arange(-(-first // DAY) * DAY, last + 1, DAY), end))


def replay_rewrites(
    tables: TableSet, settings: SourceSettings | None, start: int | None, end: int
) -> TimedRuleResults:
    """Yield the results of the `HistoryRewritten` rule."""
    lag = settings.publication_lag if settings else 0
    rewrites = activity_rules.exclude_publication_lag(tables.table("rewrites"), lag).sorted_by("published_at")
    for time in _list_midnights_after(np.maximum(rewrites.published_at, rewrites.start), start, end):
        recent = _select_valid_rows(
            rewrites, "published_at", time - activity_rules.REWRITE_WINDOW, time, time
        )
        yield time, [activity_rules.evaluate_history_rewritten(recent.sorted_by("question"), time, lag)]


def replay_overdue(tables: TableSet, grace: int, start: int | None, end: int) -> TimedRuleResults:
    scores = tables.rows("rows").scores
    scores = scores.select_columns("question", "due_at", "reason", "own_state", "own_outcome", "start", "end")
    scores = scores[scores.reason == ExclusionReason.COUNTED]
    scores = scores[scores.runs("question", "due_at", "own_state", "start").starts].sorted_by("due_at")
    grace_end = scores.due_at + grace
    is_overdue = (scores.own_state == ExclusionReason.UNRESOLVED) & (grace_end < scores.end)
    for time in _list_midnights_after(grace_end[is_overdue], start, end):
        recent = _select_valid_rows(
            scores, "due_at", time - grace - activity_rules.OVERDUE_WINDOW, time - grace, time
        )
        yield time, [activity_rules.evaluate_overdue_questions([recent], time, grace)]


def replay_silences(
    tables: TableSet, monitors: Sequence[MonitorReplay], start: int | None, end: int
) -> TimedRuleResults:
    activity_rows = tables.table("days").sorted_by("forecaster", "day", "published_at")
    activity_rows = activity_rows[activity_rows.runs("forecaster", "day").starts].sorted_by("published_at")
    forecasters = tables.names.forecasters
    keys, round_forecasters = (
        forecasters["key"].tolist(),
        set(forecasters["key"][forecasters["style"] == "round"]),
    )
    names = dict(zip(keys, forecasters["name"], strict=True))
    days_by_forecaster: dict[str, list[int]] = {}
    applied_count = 0
    for time in _list_midnights_after(
        np.append(activity_rows.published_at, activity_rows.day * DAY), start, end
    ):
        added = activity_rows[applied_count : activity_rows.published_at.searchsorted(time, side="right")]
        applied_count += len(added)
        for forecaster, day in zip(added.forecaster.tolist(), added.day.tolist(), strict=True):
            insort(days := days_by_forecaster.setdefault(keys[forecaster], []), day)
            while days[0] <= days[-1] - ACTIVITY_WINDOW_DAYS:
                del days[0]
        monitored = {name for monitor in monitors for name in monitor.get_monitored_forecasters(time)}
        yield (
            time,
            list(
                activity_rules.evaluate_silent_forecasters(
                    days_by_forecaster, round_forecasters, monitored, time, names
                )
            ),
        )


def _select_valid_rows(rows: Table, column: str, after: int, until: int, as_of: int) -> Table:
    """Return the rows with `column` in (`after`, `until`] that are valid at `as_of`. `column` is sorted."""
    first, last = rows.columns[column].searchsorted([after, until], side="right")
    rows = rows[first:last]
    return rows[(rows.start <= as_of) & (as_of < rows.end)]


def _list_midnights_after(events: Array, start: int | None, end: int) -> list[int]:
    """Return the midnights from `start` on that are within `MAX_ALERT_LAG_DAYS` after an event, and `end`."""
    days = np.unique(-(-events[events <= end] // DAY))
    times = np.unique(days[:, None] + np.arange(MAX_ALERT_LAG_DAYS)) * DAY
    return [*(time for time in times.tolist() if time < end and (start is None or start <= time)), end]
