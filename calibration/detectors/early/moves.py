"""Detect that most open forecasts changed at once, or stopped changing. These are rules with no guarantee."""

from typing import Self, override

import numpy as np

from calibd.calibration.arrays.table import Array, Table, concatenate
from calibd.calibration.detectors.base import Explanation
from calibd.calibration.detectors.early.base import (
    Comparison,
    EarlyDetector,
    compare_histograms,
    list_top_questions,
)
from calibd.calibration.detectors.early.history import (
    MIN_LARGE_MOVE,
    MOVE_BIN_COUNT,
    MOVE_BIN_WIDTH,
    sum_window,
)
from calibd.calibration.evaluation.messages import format_day

MIN_DAILY_MOVES, MIN_REFERENCE_MOVES = 30, 100

JUMP_REFERENCE_DAYS = 14
JUMP_SHARE = 1 / 3  # of a day's moves must be large
LARGE_MOVE_SHARE = 0.05  # of the reference days' moves are large, at most
SHIFT_SHARE, SHIFT_Z_SCORE = 2 / 3, 6  # of a day's moves are rises, or falls; far more than is usual

FROZEN_DAYS, FROZEN_REFERENCE_DAYS = 3, 28
FROZEN_SHARE, FROZEN_HOLD_SHARE, MAX_REFERENCE_SHARE = 0.95, 0.8, 0.5  # of moves that are exactly 0


class _MoveDetector(EarlyDetector):
    @override
    def _mark_applicable_days(self) -> Array:
        return self._history.has_updates

    def _split_moves(self, since: int, last: int, reference_days: int) -> tuple[Table, Table]:
        """Return the moves of the `reference_days` before `since`, and those from `since` to `last`."""
        moves = concatenate(
            [
                updates[(updates.day <= last) & ~np.isnan(updates.move)]
                for updates in self._history.iter_updates(since - reference_days)
            ]
        )
        return moves[moves.day < since], moves[moves.day >= since]

    def _compare_moves(self, since: int, last: int, reference_days: int) -> Comparison:
        before, after = self._split_moves(since, last, reference_days)
        time = self._history.get_time(since)
        return compare_histograms(time, "change in log-odds at an update", before.move, after.move)


class JumpDetector(_MoveDetector):
    """Triggers on a day on which many moves are unusually large, or most go far in one direction."""

    unarmed_reason = (
        f"needs {MIN_DAILY_MOVES} updates on one day, "
        f"after {MIN_REFERENCE_MOVES} in {JUMP_REFERENCE_DAYS} days"
    )

    _known_triggers: Array = np.zeros(0, dtype=bool)  # of the leading days

    @override
    def resume(self, previous: Self, day_count: int) -> None:
        super().resume(previous, day_count)
        self._known_triggers = previous._known_triggers[:day_count]

    def _count_large_moves(self, first: int, last: int) -> dict[str, Table]:
        """Return each day's `large` moves of at least `size`, and whether they are unusual, by direction.

        The rows are the day indices `first` to `last`.
        """
        reference_start = max(first - JUMP_REFERENCE_DAYS, 0)
        updates = self._history.updates[reference_start : last + 1]
        at_least = updates.moves[:, ::-1].cumsum(axis=1)[:, ::-1]
        reference = sum_window(at_least, JUMP_REFERENCE_DAYS, lag=1)
        first_bin = np.count_nonzero(reference > LARGE_MOVE_SHARE * reference[:, :1], axis=1)
        first_bin = np.clip(first_bin, round(MIN_LARGE_MOVE / MOVE_BIN_WIDTH), MOVE_BIN_COUNT - 1)
        days, total, reference_total = (
            np.arange(len(at_least)),
            at_least[:, 0],
            np.maximum(reference[:, 0], 1),
        )
        large, share = at_least[days, first_bin], reference[days, first_bin] / reference_total
        # If even the last bin is usual, as for a forecaster that alternates, no move is unusual.
        is_unusual = (large >= JUMP_SHARE * total) & (share <= LARGE_MOVE_SHARE)
        size = first_bin * MOVE_BIN_WIDTH
        counts = {"moved": Table(size=size, large=large, reference_share=share, is_unusual=is_unusual)}
        for verb, large in (("rose", updates.rises), ("fell", updates.falls)):
            share = sum_window(large, JUMP_REFERENCE_DAYS, lag=1) / reference_total
            deviation = np.sqrt(total * share * (1 - share))
            is_unusual = (large >= SHIFT_SHARE * total) & (large > total * share + SHIFT_Z_SCORE * deviation)
            size = np.full(len(large), MIN_LARGE_MOVE)
            counts[verb] = Table(size=size, large=large, reference_share=share, is_unusual=is_unusual)
        return {verb: table[first - reference_start :] for verb, table in counts.items()}

    @override
    def _compute_conditions(self) -> Table:
        total = self._history.updates.move_count
        is_testable = total >= MIN_DAILY_MOVES
        is_testable &= sum_window(total, JUMP_REFERENCE_DAYS, lag=1) >= MIN_REFERENCE_MOVES
        triggers = np.concatenate([self._known_triggers, is_testable[len(self._known_triggers) :]])
        if is_testable[(start := len(self._known_triggers)) :].any():
            counts = self._count_large_moves(start, len(total) - 1).values()
            triggers[start:] &= np.any([table.is_unusual for table in counts], axis=0)
        self._known_triggers = triggers
        return Table(
            triggers=triggers,
            holds=triggers,
            is_armed=sum_window(is_testable, JUMP_REFERENCE_DAYS) > 0,
            observations=total,
            level=np.full(len(total), np.nan),
        )

    @override
    def _explain_onset(self, onset: int) -> Explanation:
        *_, (verb, counts) = (
            pair for pair in self._count_large_moves(onset, onset).items() if pair[1].is_unusual[0]
        )
        _, moves = self._split_moves(onset, onset, 0)
        text = (
            f"Forecasts changed abruptly on {format_day(self._history.get_time(onset))}: "
            f"{counts.large[0] / len(moves):.0%} of {len(moves):,} updates {verb} by "
            f"{counts.size[0]:.2f} or more in log-odds, against "
            f"{counts.reference_share[0]:.0%} in the {JUMP_REFERENCE_DAYS} days before. "
            "Look for a deployment, or for major news."
        )
        return Explanation(text, list_top_questions(moves.question, np.abs(moves.move)))

    @override
    def _compare_periods(self, onset: int, last: int) -> Comparison:
        return self._compare_moves(onset, onset, JUMP_REFERENCE_DAYS)


class FreezeDetector(_MoveDetector):
    """Triggers when nearly all updates repeat the previous forecast, and most did not before."""

    unarmed_reason = (
        f"needs {FROZEN_DAYS * MIN_DAILY_MOVES} updates in {FROZEN_DAYS} days, "
        f"after {FROZEN_REFERENCE_DAYS} days in which most changed the forecast"
    )

    def _count_unchanged_moves(self) -> Table:
        updates = self._history.updates
        daily = updates.move_count
        return Table(
            daily=daily,
            total=sum_window(daily, FROZEN_DAYS),
            unchanged=sum_window(updates.unchanged, FROZEN_DAYS),
            reference_total=sum_window(daily, FROZEN_REFERENCE_DAYS, lag=FROZEN_DAYS),
            reference_unchanged=sum_window(updates.unchanged, FROZEN_REFERENCE_DAYS, lag=FROZEN_DAYS),
        )

    @override
    def _compute_conditions(self) -> Table:
        counts = self._count_unchanged_moves()
        is_armed = counts.total >= FROZEN_DAYS * MIN_DAILY_MOVES
        is_armed &= counts.reference_total >= MIN_REFERENCE_MOVES
        is_armed &= counts.reference_unchanged <= MAX_REFERENCE_SHARE * counts.reference_total
        return Table(
            triggers=is_armed & (counts.unchanged >= FROZEN_SHARE * counts.total),
            holds=(counts.total > 0) & (counts.unchanged >= FROZEN_HOLD_SHARE * counts.total),
            is_armed=is_armed,
            observations=counts.daily,
            level=np.full(len(counts), np.nan),
        )

    @override
    def _explain_onset(self, onset: int) -> Explanation:
        counts, since = self._count_unchanged_moves(), onset - FROZEN_DAYS + 1
        _, moves = self._split_moves(since, onset, 0)
        text = (
            f"Forecasts have stopped changing since {format_day(self._history.get_time(since))}: "
            f"{counts.unchanged[onset] / counts.total[onset]:.0%} of {counts.total[onset]:,} updates "
            "repeated the previous forecast, against "
            f"{counts.reference_unchanged[onset] / counts.reference_total[onset]:.0%} in the "
            f"{FROZEN_REFERENCE_DAYS} days before. Look for a stale input or cache."
        )
        return Explanation(text, list_top_questions(moves.question, -np.abs(moves.move)))

    @override
    def _compare_periods(self, onset: int, last: int) -> Comparison:
        return self._compare_moves(onset - FROZEN_DAYS + 1, last, FROZEN_REFERENCE_DAYS)
