"""Detect drift: miscalibration of forecasts that were recalibrated to the monitor's own baseline.

A constant bias is part of the baseline, so it does not trigger this detector.
"""

from dataclasses import replace
from typing import Self, override

import numpy as np

from calibd.calibration.arrays.table import DAY, NEVER, Array, Table
from calibd.calibration.detectors.bet_index import BetIndex, DailyValues
from calibd.calibration.detectors.miscalibration import DetectorState, MiscalibrationDetector
from calibd.calibration.evaluation.messages import format_count
from calibd.calibration.model.monitor import Monitor
from calibd.calibration.scoring.e_values import TOLERANCE, compute_payoffs
from calibd.calibration.stats.logistic import LogisticFit, fit_logistic

# The group counts at which the baseline is fitted. A fit applies only to later days, and the last is final.
FIT_GROUP_COUNTS = (100, 200, 400, 800)
# Multiplies `false_alarm_years`: this is a second test of the same outcomes, and must add few false alarms.
THRESHOLD_MULTIPLIER = 3
MIN_EXPLICIT_BASELINE_GROUPS = 20  # for a baseline period with `baseline_to`
REFIT_GROWTH = 1.25  # such a baseline is fitted again when its settled groups have grown by this factor


class DriftDetector(MiscalibrationDetector):
    """Bets on one claim per question, because the fit is unknown when forecasts are aggregated.

    The baseline period selects claims by `made_at`. Claims before it are neither fitted nor tested.
    """

    _message_prefix = "Against their own baseline, forecasts have become"
    _max_untempered_inflation = 1

    def __init__(self, bet_index: BetIndex, monitor: Monitor, kind: str) -> None:
        threshold = THRESHOLD_MULTIPLIER * monitor.false_alarm_years
        super().__init__(bet_index, replace(monitor, false_alarm_years=threshold), kind)
        start = -NEVER if monitor.baseline_from is None else monitor.baseline_from
        self._baseline_end = None if monitor.baseline_to is None else (monitor.baseline_to // DAY + 1) * DAY
        made_at = bet_index.bets.made_at
        if self._baseline_end is not None and self._baseline_end <= made_at.min(initial=NEVER) < NEVER:
            self._baseline_end = None  # a version that began after the period learns its own baseline
        end = NEVER if self._baseline_end is None else self._baseline_end
        self._is_baseline = (start <= made_at) & (made_at < end)
        self._is_tested = made_at >= (start if self._baseline_end is None else self._baseline_end)
        self._group_counts = DailyValues(bet_index, 1, self._count_groups)
        self._fits: list[tuple[int, LogisticFit]] = []  # (index of the first day it applies to, fit)
        self._prepared_day_count = -1  # the days whose groups have been counted

    @override
    def resume(self, previous: Self, day_count: int) -> None:
        day_count = day_count if self._baseline_end == previous._baseline_end else 0
        super().resume(previous, day_count)
        self._group_counts.resume(previous._group_counts, day_count)
        self._fits = [(start, fit) for start, fit in previous._fits if start < day_count]

    @override
    def _get_unarmed_reason(self, state: DetectorState, until: int) -> str | None:
        day_count = self._bet_index.count_days_ended_by(until)
        if self._fits and self._fits[0][0] <= day_count:
            return None
        required_count = FIT_GROUP_COUNTS[0] if self._baseline_end is None else MIN_EXPLICIT_BASELINE_GROUPS
        missing_count = max(required_count - int(self._group_counts.values[:day_count].sum()), 1)
        return f"needs about {format_count(missing_count, 'more independent question')} for its baseline"

    def _select_baseline(self, rows: Array) -> Array:
        outcomes = self._bet_index.bets.claim_outcome[rows]
        is_selected = self._is_baseline[rows] & ~np.isnan(outcomes)
        return np.asarray(rows[is_selected])

    def _count_groups(self, rows: Array) -> tuple[Array, Array]:
        _, days, day_indices = self._bet_index.group_by_day(self._select_baseline(rows))
        return day_indices, np.minimum(days.lengths, self._monitor.day_cap)[:, None]

    @override
    def _prepare(self, day_count: int) -> None:
        first_changed = self._group_counts.refresh(day_count)
        if first_changed == day_count and day_count == self._prepared_day_count:
            return
        self._prepared_day_count = day_count
        is_final = self._baseline_end is None and len(self._fits) == len(FIT_GROUP_COUNTS)
        if is_final and self._fits[-1][0] <= first_changed:
            return
        valid_fits = [(start, fit) for start, fit in self._fits if start <= first_changed]
        starts = self._list_fit_starts(day_count)
        if len(valid_fits) < len(self._fits) or len(valid_fits) < len(starts):
            outdated = [start for start, _ in self._fits[len(valid_fits) :]] + starts[len(valid_fits) :]
            self._daily.invalidate_from(min(outdated))
            self._row_returns.clear()
            self._fits = valid_fits + [
                (start, self._fit_baseline(start)) for start in starts[len(valid_fits) :]
            ]

    def _list_fit_starts(self, day_count: int) -> list[int]:
        totals = self._group_counts.values[:day_count, 0].cumsum()
        if self._baseline_end is None:
            return [
                index + 1 for index in totals.searchsorted(FIT_GROUP_COUNTS).tolist() if index < day_count
            ]
        # Forecasts of the period may come due long after it, so the fit cannot wait for them all.
        starts = []
        start = max(
            self._bet_index.count_days_ended_by(self._baseline_end),
            int(totals.searchsorted(MIN_EXPLICIT_BASELINE_GROUPS)) + 1,
        )
        while start <= day_count:
            starts.append(start)
            start = int(totals.searchsorted(REFIT_GROWTH * totals[start - 1])) + 1
        return starts

    def _fit_baseline(self, end: int) -> LogisticFit:
        bets = self._bet_index.bets
        rows = self._select_baseline(self._bet_index.get_active_rows(np.arange(end)))
        weights = self._bet_index.compute_weights(rows, self._monitor.day_cap)
        return fit_logistic(bets.claim[rows], bets.claim_outcome[rows], weights)

    def _recalibrate_claims(self, rows: Array) -> tuple[Array, Array]:
        """Return each recalibrated claim and its error in log-odds, or NaN if it is untested."""
        claim, day_index = self._bet_index.bets.claim[rows], self._bet_index.bets.day_index[rows]
        expected, error = np.full((2, len(rows)), np.nan)
        fit_indices = np.searchsorted([start for start, _ in self._fits], day_index, side="right") - 1
        fit_indices[~self._is_tested[rows]] = -1
        for fit_index in set(fit_indices.tolist()) - {-1}:
            fit, mask = self._fits[fit_index][1], fit_indices == fit_index
            expected[mask], error[mask] = fit(claim[mask]), fit.error(claim[mask])
        return expected, error

    @override
    def _select_tested(self, rows: Array) -> Array:
        start = self._fits[0][0] if self._fits else len(self._bet_index.days)
        day_indices = self._bet_index.bets.day_index[rows]
        is_selected = (day_indices >= start) & self._is_tested[rows]
        return np.asarray(rows[is_selected])

    @override
    def _get_stakes(self, rows: Array) -> Table:
        expected, error = self._recalibrate_claims(rows)
        is_untested = np.isnan(expected)
        expected[is_untested] = error[np.isnan(error)] = 0
        if_yes, if_no = compute_payoffs(expected, TOLERANCE + error[:, None])
        if_yes[is_untested] = if_no[is_untested] = 1
        outcome = np.where(is_untested, np.nan, self._bet_index.bets.claim_outcome[rows])
        return Table(if_yes=if_yes, if_no=if_no, own_outcome=outcome)

    @override
    def _compute_residuals(self, rows: Array) -> Table:
        expected, _ = self._recalibrate_claims(rows)
        gap = self._bet_index.bets.claim_outcome[rows] - expected
        return Table(weight=np.ones(len(rows)), gap=gap, outward=np.sign(expected - 0.5) * gap)
