"""Detect a change in first forecasts, or in their relation to a crowd's, with conformal test martingales.

While the scores of successive questions are exchangeable, each one's rank among those so far is uniform, and
independent of the earlier ranks (Vovk, "Testing randomness online"). The bets are on its normal score.
"""

from abc import abstractmethod
from functools import cached_property
from typing import NamedTuple, override

import numpy as np
lazy from scipy.special import expit, ndtri

from calibd.calibration.arrays.hashing import hash_rows
from calibd.calibration.arrays.table import DAY, Array, Table
from calibd.calibration.detectors.base import Explanation
from calibd.calibration.detectors.early.base import (
    BEFORE_DAYS,
    BettingDetector,
    Comparison,
    compare_histograms,
    list_top_questions,
)
from calibd.calibration.evaluation.messages import format_count, format_day

SHIFTS = (0.4, 0.8, 1.6, -0.4, -0.8, -1.6)  # of the normal score, a bet each
LEVEL_STAKE, LEVEL_TOLERANCE = 0.95, 0.03  # of the bets on the mean difference from the crowd's probability
MIN_QUESTIONS = 30  # ranks among fewer can hardly reach the threshold
MIN_BEFORE_QUESTIONS = 100  # the period before a change is extended to this many
_FEATURE_COLUMNS = ("location", "confidence", "skew", "location_gap", "confidence_gap")
_ENTRY_COLUMNS = ("question", "seed", "entered_at", *_FEATURE_COLUMNS)
_DECIMALS = 9  # scores that differ only by rounding error are tied


class _Score(NamedTuple):
    """A value for each first forecast. `shown` is a monotonic function of `values`, named `quantity`."""

    quantity: str
    values: Array
    shown: Array
    shifts: tuple[float, ...] = SHIFTS


def count_earlier_smaller(ranks: Array) -> Array:
    """Return the number of smaller elements before each one in `ranks`, a permutation, in O(n log n).

    This is a radix sort from the highest bit: an element passes the earlier ones that share its higher bits
    and have a 0 where it has a 1.
    """
    positions = np.arange(len(ranks))
    order, counts = positions.copy(), np.zeros(len(ranks), dtype=np.int64)
    for bit in reversed(range(max(len(ranks) - 1, 0).bit_length())):
        values = ranks[order]
        bucket_start, is_set = values >> (bit + 1) << (bit + 1), values >> bit & 1
        zeros_before = positions - is_set.cumsum() + is_set
        zeros_before -= zeros_before[bucket_start]
        counts[order] += is_set * zeros_before
        destination = np.where(is_set, positions - zeros_before + (1 << bit), bucket_start + zeros_before)
        order[destination] = order.copy()
    return counts


def compute_normal_scores(values: Array, earlier_values: Array, seeds: Array) -> Array:
    """Return the normal score of each value's rank among itself and all before it. `seeds` break ties."""
    earlier, values = np.sort(earlier_values.round(_DECIMALS)), values.round(_DECIMALS)
    order, ranks = np.argsort(values, kind="stable"), np.empty(len(values), dtype=np.int64)
    ranks[order] = np.arange(len(values))
    tied_count = ranks - values[order].searchsorted(values)  # of the earlier elements of `values`
    below, at_most = (earlier.searchsorted(values, side) for side in ("left", "right"))
    lower = below + count_earlier_smaller(ranks) - tied_count
    equal = at_most - below + tied_count + 1
    uniform = (hash_rows(seeds) % 2**32 + 0.5) / 2**32
    counts = len(earlier) + np.arange(1, len(values) + 1)
    ranks = (lower + uniform * equal) / counts
    return np.asarray(ndtri(ranks))


class _RankDetector(BettingDetector):
    _tolerance: float  # a shift of the normal score that yields no evidence: real questions vary this much

    @abstractmethod
    def _list_scores(self) -> list[_Score]:
        """Return the scores of `_entries`."""

    @abstractmethod
    def _format_message(self, score: _Score, since: str, evidence: str) -> str: ...

    @cached_property
    def _first_forecasts(self) -> Table:
        """Each group's first forecast, in order, with its `day` index."""
        history = self._history
        series = history.series.select_columns(*_ENTRY_COLUMNS)[history.leading_rows]
        series = series.assign(day=series.entered_at // DAY - history.first_day)
        return series[(series.entered_at >= history.start) & (series.day < history.day_count)]

    @cached_property
    def _entries(self) -> Table:
        """The first forecasts that are tested."""
        return self._first_forecasts

    def _compute_log_returns(self, start: int) -> list[Array]:
        """Return each bet's log return on each of `_entries` from the row `start` on."""
        returns = []
        for index, score in enumerate(self._list_scores()):
            seeds = self._entries.seed[start:] + index
            normal_scores = compute_normal_scores(score.values[start:], score.values[:start], seeds)
            returns += [
                shift * normal_scores - shift**2 / 2 - self._tolerance * abs(shift) for shift in score.shifts
            ]
        return returns

    @override
    def _compute_sums(self, from_index: int) -> Array:
        """Sum each bet's log return, and count the entries."""
        start = int(self._entries.day.searchsorted(from_index))
        days = self._entries.day[start:]
        if from_index and not len(days):
            return np.zeros((self._history.day_count - from_index, self._known_sums.shape[1]))
        columns = [
            self._history.sum_by_day(days, values) for values in (*self._compute_log_returns(start), None)
        ]
        return np.column_stack(columns)[from_index:]

    @override
    def _compute_daily_returns(self, sums: Array) -> Table:
        log_returns, counts = sums[:, :-1], sums[:, -1]
        # Ranks adapt to a lasting change, so its evidence fades. Without the tolerance it fades much later,
        # when the alert can no longer start again.
        tolerances = [self._tolerance * abs(shift) for score in self._list_scores() for shift in score.shifts]
        tolerances += [0] * (log_returns.shape[1] - len(tolerances))  # for the bets that are not on ranks
        return Table(
            log_returns=log_returns,
            hold_log_returns=log_returns + np.outer(counts, tolerances),
            observations=counts,
            is_armed=counts.cumsum() >= MIN_QUESTIONS,
        )

    def _list_bets(self) -> list[tuple[_Score, float]]:
        """Return the score and the direction of each bet."""
        return [(score, shift) for score in self._list_scores() for shift in score.shifts]

    def _split_entries(self, onset: int, last: int) -> tuple[_Score, float, int, slice, slice]:
        """Return the leading bet's score and direction, its first day, and the entries before and after."""
        bet, since = self._find_best_run(onset)
        start, middle, end = self._entries.day.searchsorted([since - BEFORE_DAYS, since, last + 1]).tolist()
        start = max(min(start, middle - MIN_BEFORE_QUESTIONS), 0)
        return *self._list_bets()[bet], since, slice(start, middle), slice(middle, end)

    @override
    def _explain_onset(self, onset: int) -> Explanation:
        score, direction, since, before, after = self._split_entries(onset, onset)
        values, earlier_values = score.shown[after], score.shown[before]
        evidence = (
            f"the median {score.quantity} is {np.median(values):z.3g} "
            f"over {format_count(len(values), 'question')}"
        )
        if len(earlier_values):
            evidence += f", against {np.median(earlier_values):z.3g} over the {len(earlier_values):,} before"
        text = self._format_message(score, format_day(self._history.get_time(since)), evidence)
        questions = list_top_questions(self._entries.question[after], direction * score.values[after])
        return Explanation(text, questions)

    @override
    def _compare_periods(self, onset: int, last: int) -> Comparison:
        score, _, since, before, after = self._split_entries(onset, last)
        time = self._history.get_time(since)
        return compare_histograms(time, score.quantity, score.shown[before], score.shown[after])


class ShapeDetector(_RankDetector):
    """Tests whether first forecasts are distributed as they were. It cannot tell why they are not."""

    unarmed_reason = f"needs first forecasts on {MIN_QUESTIONS} independent questions"
    _tolerance = 0.25

    @override
    def _mark_applicable_days(self) -> Array:
        if self._monitor.forecasts_changed is not None:
            return np.full(self._history.day_count, self._monitor.forecasts_changed)
        # With a crowd, `CrowdDetector` tells a change of the forecaster from one of the questions.
        entries = self._first_forecasts
        votes = np.where(np.isnan(entries.location_gap), 1, -1)
        return np.asarray(self._history.sum_by_day(entries.day, votes).cumsum() > 0)

    @override
    def _list_scores(self) -> list[_Score]:
        skew, confidence, location = self._entries.skew, self._entries.confidence, self._entries.location
        # Output that is stuck on a typical value has typical ranks, but the least distances.
        distance = np.abs(np.diff(location, prepend=np.inf))
        shown_distance = np.where(np.isinf(distance), 0, distance)
        repetition = _Score(
            "distance from the previous question's forecast", distance, shown_distance, SHIFTS[-1:]
        )
        match self._kind:
            case "binary":
                return [
                    _Score("probability", skew, expit(skew)),
                    _Score("probability of the favoured side", confidence, expit(confidence)),
                    repetition,
                ]
            case "categorical":
                return [
                    _Score("log-odds of the first option above uniform", skew, skew),
                    _Score("log-odds of the favourite above uniform", confidence, confidence),
                    repetition,
                ]
        return [
            _Score("skewness", skew, skew),
            _Score("interquartile range", confidence, np.exp(-confidence)),
            repetition,
        ]

    @override
    def _format_message(self, score: _Score, since: str, evidence: str) -> str:
        return (
            f"First forecasts have changed since about {since}: {evidence}. "
            "Either the forecaster or its questions are different."
        )


class CrowdDetector(_RankDetector):
    """Tests whether the gap to the crowd has changed and, for binary forecasts, whether its mean is 0.

    Neither test assumes that the crowd knows more: two calibrated forecasts have the same expected value.
    """

    unarmed_reason = f"needs a crowd's forecast on {MIN_QUESTIONS} independent questions"
    _tolerance = 0.2  # the crowd follows much of the variation between questions
    _LEVEL_QUANTITY = "probability minus the crowd's"

    @cached_property
    @override
    def _entries(self) -> Table:
        return self._first_forecasts[~np.isnan(self._first_forecasts.location_gap)]

    @override
    def _get_family_starts(self) -> list[int]:
        return [3 * len(SHIFTS)] if self._kind == "binary" else []

    @override
    def _mark_applicable_days(self) -> Array:
        if np.isnan(self._history.series.location_gap).all():  # saves sorting the series
            return np.zeros(self._history.day_count, dtype=bool)
        return np.asarray(self._history.sum_by_day(self._entries.day).cumsum() > 0)

    @override
    def _list_scores(self) -> list[_Score]:
        gap, confidence = self._entries.location_gap, self._entries.confidence_gap
        has_options = self._kind in ("binary", "categorical")
        unit = "in log-odds" if has_options else "in its interquartile ranges"
        return [
            _Score(f"difference from the crowd {unit}", gap, gap),
            _Score("confidence above the crowd's in log-odds", confidence, confidence)
            if has_options
            else _Score("width relative to the crowd's", confidence, np.exp(-confidence)),
            _Score(f"distance from the crowd {unit}", np.abs(gap), np.abs(gap)),
        ]

    def _list_level_bets(self) -> list[tuple[_Score, float]]:
        if self._kind != "binary":
            return []
        location = self._entries.location
        difference = expit(location) - expit(location - self._entries.location_gap)
        return [(_Score(self._LEVEL_QUANTITY, difference, difference), sign) for sign in (1, -1)]

    @override
    def _list_bets(self) -> list[tuple[_Score, float]]:
        return super()._list_bets() + self._list_level_bets()

    @override
    def _compute_log_returns(self, start: int) -> list[Array]:
        return super()._compute_log_returns(start) + [
            np.log1p(LEVEL_STAKE * (sign * score.values[start:] - LEVEL_TOLERANCE))
            for score, sign in self._list_level_bets()
        ]

    @override
    def _format_message(self, score: _Score, since: str, evidence: str) -> str:
        if score.quantity == self._LEVEL_QUANTITY:
            return (
                f"The forecaster disagrees with the crowd since about {since}: {evidence}. "
                "One of them is biased."
            )
        return (
            f"The forecaster's relation to the crowd has changed since about {since}: {evidence}. "
            "Only outcomes can show which of them is right."
        )
