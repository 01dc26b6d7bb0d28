"""The detectors and the interval coverage of one subject: everything that its alert rules read."""

from bisect import bisect_right
from dataclasses import replace
from functools import cached_property
from typing import cast

import numpy as np

from calibd.calibration.arrays.table import DAY, NEVER, Array, Table
from calibd.calibration.detectors.base import Detection, Detector
from calibd.calibration.detectors.bet_index import BetIndex
from calibd.calibration.detectors.coverage import Coverage, compute_recent_coverage, select_coverage_rows
from calibd.calibration.detectors.miscalibration import MiscalibrationDetector
from calibd.calibration.detectors.pooling import combine_member_bets
from calibd.calibration.detectors.registry import DETECTOR_FACTORIES
from calibd.calibration.detectors.reset import select_rows_since
from calibd.calibration.evaluation.aggregation import QuestionRows
from calibd.calibration.evaluation.results import Result
from calibd.calibration.model.monitor import Monitor
from calibd.calibration.model.subject import Subject
from calibd.calibration.scoring.registry import FORECAST_KINDS
from calibd.calibration.selection.corrections import is_awaiting_outcome

COVERAGE_WEEKS = 4
KINDS_WITH_INTERVALS = tuple(name for name, kind in FORECAST_KINDS.items() if kind.has_intervals)
_WEEK = 7 * DAY


class DetectorSuite:
    """One subject's detectors at the time `at`, which `advance` sets.

    Rows with `start` and `end` columns are valid only between those times. With such rows, successive calls
    of `advance` must have non-decreasing times.
    """

    def __init__(self, subject: Subject, rows: QuestionRows, monitor: Monitor) -> None:
        self.subject = subject
        self.monitor = monitor
        self.reset_at: int | None = None
        self.rows = rows
        self._base_false_alarm_years = monitor.false_alarm_years
        self.at = self.settled_until = -NEVER
        self._scores = scores = _add_default_spans(rows.scores)
        self._awaited_rows = scores.select_columns("due_at", "start", "end")[
            is_awaiting_outcome(scores)
        ].sorted_by("due_at")
        bets = _add_default_spans(rows.bets)
        if subject.forecaster is None:
            bets = combine_member_bets(bets)
        self._starts, self._ends = _Schedule(bets.start), _Schedule(bets.end)
        self._bet_index = BetIndex(bets, active=False)
        self._detectors: dict[str, Detector] = {}
        self._strict_detectors: dict[tuple[str, int], Detector] = {}
        self._awaited_due_times: list[int] = self._awaited_rows.due_at.tolist()
        self._detections: dict[Detector, Detection] = {}
        self._detection_inputs: tuple[int, ...] = ()  # all that `_detections` depend on

    def restart(self, reset_at: int | None) -> DetectorSuite:
        """Return a suite on only the forecasts made from `reset_at` on. None means no reset."""
        if reset_at is None or reset_at == self.reset_at:
            return self
        suite = DetectorSuite(self.subject, select_rows_since(self.rows, reset_at), self.monitor)
        suite.reset_at, suite._base_false_alarm_years = reset_at, self._base_false_alarm_years
        return suite.advance(self.at)

    def get_detector(self, name: str) -> Detector:
        """Return the detector with the key `name` in `DETECTOR_FACTORIES`.

        It is built on first use, because subjects beyond a monitor's limit use only `miscalibration`.
        """
        if name not in self._detectors:
            self._detectors[name] = DETECTOR_FACTORIES[name](self._bet_index, self.monitor, self.subject.kind)
        return self._detectors[name]

    def evaluate_detector(self, detector: Detector) -> Detection:
        """Return the conclusion of one of this suite's detectors, cached while its inputs are unchanged."""
        if detector not in self._detections:
            self._detections[detector] = detector.evaluate(self.settled_until)
        return self._detections[detector]

    @cached_property
    def miscalibration(self) -> MiscalibrationDetector:
        """The primary detector, which also supplies the history chart and tests subjects beyond the limit."""
        return cast(MiscalibrationDetector, self.get_detector("Miscalibrated"))

    def get_strict_detector(self, name: str, factor: int) -> Detector:
        """Return the detector `name` with `factor` times the monitor's threshold."""
        if (name, factor) not in self._strict_detectors:
            monitor = replace(self.monitor, false_alarm_years=factor * self.monitor.false_alarm_years)
            detector = DETECTOR_FACTORIES[name](self._bet_index, monitor, self.subject.kind)
            self._strict_detectors[name, factor] = detector
        return self._strict_detectors[name, factor]

    def set_budget_factor(self, factor: int) -> bool:
        """Use `factor` times the configured `false_alarm_years`. Return whether the threshold changed."""
        monitor = replace(self.monitor, false_alarm_years=factor * self._base_false_alarm_years)
        if monitor == self.monitor:
            return False
        self.monitor, self._detectors, self._strict_detectors = monitor, {}, {}
        self._detections = {}
        vars(self).pop("miscalibration", None)
        return True

    def count_due_bets(self) -> int:
        day_count = self._bet_index.count_elapsed_days()
        return len(self._bet_index.get_active_rows(np.arange(day_count)))

    def list_change_times(self) -> Array:
        """Return the only times at which a detector's state at the watermark can change."""
        bets, awaited_rows = self._bet_index.bets, self._awaited_rows
        day_ends = (self._bet_index.days + 1) * DAY - 1  # the watermark is at most just after `at`
        spans = bets.start, bets.end, awaited_rows.start, awaited_rows.end
        expiry = np.minimum(awaited_rows.due_at + self.monitor.grace, awaited_rows.end)
        return np.concatenate([day_ends, awaited_rows.due_at, expiry, *spans])

    def resume(self, previous: DetectorSuite, unchanged_until: int) -> None:
        """Reuse the state of `previous` for the due days that ended by `unchanged_until`."""
        if (previous.reset_at, previous.monitor) != (self.reset_at, self.monitor):
            return
        day_count = self._bet_index.count_days_ended_by(unchanged_until)
        for name, detector in previous._detectors.items():
            self.get_detector(name).resume(detector, day_count)

    def advance(self, as_of: int) -> DetectorSuite:
        """Activate the bets that are valid at `as_of`, update the watermark, and return this suite."""
        bet_index, expired_until = self._bet_index, as_of - self.monitor.grace
        if self._starts.next_time <= as_of or self._ends.next_time <= as_of:
            bet_index.revise(activate=self._starts.pop_elapsed(as_of), retire=self._ends.pop_elapsed(as_of))
        self.at, self.settled_until = as_of, self._find_watermark(expired_until, as_of)
        bet_index.as_of, bet_index.expired_until = as_of, expired_until
        inputs = (
            len(bet_index.changes),
            bet_index.count_days_ended_by(self.settled_until),
            bet_index.count_elapsed_days(),
            bet_index.count_expired_days() if self.has_intervals else 0,
        )
        if inputs != self._detection_inputs:
            self._detection_inputs, self._detections = inputs, {}
        return self

    def _find_watermark(self, expired_until: int, as_of: int) -> int:
        """Return the earliest due time after `expired_until` whose outcome is awaited, or `as_of` + 1."""
        rows, due_times = self._awaited_rows, self._awaited_due_times
        first, last = bisect_right(due_times, expired_until), bisect_right(due_times, as_of)
        if first == last:
            return as_of + 1
        is_valid = (rows.start[first:last] <= as_of) & (as_of < rows.end[first:last])
        index = int(is_valid.argmax())
        return due_times[first + index] if is_valid[index] else as_of + 1

    @cached_property
    def _coverage_rows(self) -> Table:
        return select_coverage_rows(self._scores, "start", "end").sorted_by("due_at")

    @property
    def has_intervals(self) -> bool:
        return self.subject.kind in KINDS_WITH_INTERVALS

    def compute_coverage(self) -> Coverage | None:
        """Return the coverage in the latest `COVERAGE_WEEKS` with outcomes, or None if none is recent."""
        rows = _select_due_between(self._coverage_rows, self.at - 2 * COVERAGE_WEEKS * _WEEK, self.at)
        coverage = compute_recent_coverage(rows, self.at, COVERAGE_WEEKS)
        return coverage if coverage and coverage.until > self.at - COVERAGE_WEEKS * _WEEK else None

    def list_missed_questions(self, coverage: Coverage, count: int) -> list[int]:
        """Return the latest `count` questions whose outcome was outside the interval."""
        rows = _select_due_between(self._coverage_rows, coverage.since - 1, self.at)
        return list(dict.fromkeys(rows.question[rows.covered == 0][::-1].tolist()))[:count]


def build_detector_suite(result: Result) -> DetectorSuite:
    """Return a new suite on the bets of `result`, advanced to its as-of time. Keep it to reuse its state."""
    return DetectorSuite(result.subject, result.rows, result.monitor).advance(result.at)


class _Schedule:
    """A queue of row indices, ordered by each row's time."""

    def __init__(self, times: Array) -> None:
        self._order = np.argsort(times, kind="stable")
        self._times = np.append(times[self._order], NEVER)
        self._elapsed_count, self.next_time = 0, int(self._times[0])

    def pop_elapsed(self, as_of: int) -> Array:
        """Return the rows with a time up to `as_of` that no earlier call has returned."""
        start, self._elapsed_count = self._elapsed_count, int(self._times.searchsorted(as_of, side="right"))
        self.next_time = int(self._times[self._elapsed_count])
        return self._order[start : self._elapsed_count]


def _add_default_spans(rows: Table) -> Table:
    if "start" in rows.columns:
        return rows
    return rows.assign(start=np.broadcast_to(-NEVER, len(rows)), end=np.broadcast_to(NEVER, len(rows)))


def _select_due_between(rows: Table, after: int, as_of: int) -> Table:
    """Return the rows due in (`after`, `as_of`] and valid at `as_of`. `rows` is sorted by `due_at`."""
    first, last = rows.due_at.searchsorted([after, as_of], side="right")
    part = rows[first:last]
    return part[(part.start <= as_of) & (as_of < part.end)] if last > first else part
