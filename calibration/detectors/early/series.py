"""The input of the early detectors: a row for each series of one forecaster's forecasts on one question.

A series has one point a UTC day, its first forecast of that day, packed into 8 bytes. No later fact changes
a point or a series' end. The table of a late view, cut at an earlier day, is therefore the table of that
day's view, and a backtest needs only one. For that reason a series ends at the first resolution's
publication, whatever time it names for the event, and corrected outcomes are ignored.
"""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import override

import numpy as np

from calibd.calibration.arrays.hashing import hash_rows, hash_texts
from calibd.calibration.arrays.table import DAY, NEVER, Array, Runs, Table
from calibd.calibration.detectors.early.features import compute_features, track_events
from calibd.calibration.evaluation.aggregation import DUE_DATE_TOLERANCE
from calibd.calibration.evaluation.aggregator import Aggregator, NamedTables
from calibd.calibration.model.facts import STATUSES, Facts
from calibd.calibration.model.monitor import Monitor
from calibd.calibration.model.question_state import compute_question_states
from calibd.calibration.model.reasons import ExclusionReason
from calibd.calibration.selection.eligibility import assess_eligibility
from calibd.calibration.selection.segments import drop_other_segments, list_segment_columns

_POINT = np.dtype([("day", "<i4"), ("probability", "<f4")])
_FORECAST_COLUMNS = ("question", "forecaster", "target", "kind", "axis", "due_at")  # constant in a series


@dataclass(frozen=True)
class SeriesAggregator(Aggregator):
    """Builds only the table `series`."""

    reads_crowds = True

    @override
    def build_tables(self, facts: Facts, as_of: int) -> NamedTables:
        return {"series": build_series(facts, self.monitor)}


def get_series_settings(monitor: Monitor) -> Monitor:
    """Return the settings that select a series. Monitors for which they are equal share their table."""
    return replace(monitor.get_aggregation_settings(), correction="none", include_late=False, sample=None)


def build_series(facts: Facts, monitor: Monitor) -> Table:
    """Return the series of the forecasts that `monitor` selects, sorted by question.

    A new due date or axis starts a new series. `closed_day` is the day on which `outcome` was published.
    """
    states = _compute_first_states(facts)
    forecasts = _select_daily_forecasts(facts, states, get_series_settings(monitor))
    runs = forecasts.runs(*_FORECAST_COLUMNS)
    first = forecasts[runs.starts]
    question = states[first.question]
    seed = hash_rows(facts.identities[first.question], hash_texts(facts.forecasters["key"])[first.forecaster])
    probability, outcome = track_events(forecasts, runs, question.assign(seed=seed), facts.axes)
    # The outcome of a question that has changed does not answer the earlier forecasts.
    is_superseded = ~np.roll(first.runs("question", "forecaster").is_start, -1)
    is_superseded |= (question.due_at != NEVER) & (question.due_at > first.due_at + DUE_DATE_TOLERANCE)
    is_scorable = (outcome >= 0) & (outcome <= 1) & ~is_superseded

    points = np.empty(len(forecasts), dtype=_POINT)
    points["day"], points["probability"] = forecasts.published_at // DAY, probability
    packed, offsets = points.tobytes(), np.append(runs.starts, len(points)) * _POINT.itemsize
    features = compute_features(first, facts.axes)
    series = first.select_columns("question", "target", "kind", *list_segment_columns(first)).assign(
        unit=np.full(len(first), -1) if monitor.pool else first.forecaster,
        group=question.group,
        seed=seed,
        entered_at=first.published_at,
        last_day=points["day"][runs.ends - 1],
        due_day=(first.due_at // DAY).astype(np.int32),
        closed_day=(np.where(is_superseded, NEVER, question.cutoff) // DAY).astype(np.int32),
        outcome=np.where(is_scorable, outcome, np.nan).astype(np.float32),
        point_count=runs.lengths.astype(np.int32),
        points=np.array([packed[start:end] for start, end in pairwise(offsets.tolist())], dtype=object),
        **features.select_columns("location", "confidence", "skew").columns,
        **_compare_with_crowd(first, features, facts).columns,
    )
    point_hashes = runs.sum(hash_rows(points.view(np.int64)))
    return series.assign(checksum=hash_rows(hash_entries(series), point_hashes, hash_closings(series)))


def unpack_points(series: Table) -> Table:
    """Return the `day` and `probability` of each point, and the `row` of its series."""
    points = np.frombuffer(b"".join(series.points.tolist()), dtype=_POINT)
    return Table(
        row=np.repeat(np.arange(len(series)), series.point_count),
        day=points["day"].copy(),
        probability=points["probability"].copy(),
    )


def hash_entries(series: Table) -> Array:
    """Hash the columns that are known from a series' first forecast on."""
    names = ("location", "confidence", "skew", "location_gap", "confidence_gap")
    features = (np.nan_to_num(series.columns[name], nan=-1).view(np.int64) for name in names)
    return hash_rows(series.seed, series.group, series.entered_at, series.due_day, *features)


def hash_closings(series: Table) -> Array:
    """Hash the columns that are known from a series' `closed_day` on."""
    return hash_rows(series.seed, series.closed_day, np.nan_to_num(series.outcome, nan=-1).view(np.int32))


def _compute_first_states(facts: Facts) -> Table:
    """Return each question's state when its first resolution was published, which is its `cutoff`.

    `known_at` is the publication time of the question's first version.
    """
    resolutions = facts.resolutions[facts.resolutions.status != STATUSES.index("withdrawn")]
    resolutions = resolutions[resolutions.runs("question").starts]
    cutoff, known_at = np.full((2, len(facts.questions)), NEVER)
    cutoff[resolutions.question] = resolutions.published_at
    versions, is_first = facts.versions, facts.versions.runs("question").is_start
    known_at[versions.question[is_first]] = versions.published_at[is_first]
    versions = versions[is_first | (versions.published_at <= cutoff[versions.question])]
    states = compute_question_states(replace(facts, versions=versions, resolutions=resolutions))
    is_resolved = states.status == STATUSES.index("resolved")
    return states.assign(
        cutoff=cutoff,
        known_at=known_at,
        outcome=np.where(is_resolved, states.outcome, np.nan),
        label=np.where(is_resolved, states.label, ""),
    )


def _select_daily_forecasts(facts: Facts, states: Table, monitor: Monitor) -> Table:
    """Return each day's first forecast by each forecaster on each open question that `monitor` selects."""
    forecasts = facts.forecasts
    is_candidate = ~forecasts.withdrawn
    if not monitor.forecasts_changed:  # a hub's forecasts are never updated, and have no crowd
        is_candidate &= ~facts.has_style("round")[forecasts.forecaster]
    if point_axes := [axis_id for axis_id, axis in facts.axes.items() if len(axis.get("levels", ())) == 1]:
        is_candidate &= ~np.isin(forecasts.axis, point_axes)  # a single quantile is no distribution
    forecasts = forecasts[is_candidate]
    days = forecasts.published_at // DAY
    is_selected = Runs(forecasts.question, forecasts.forecaster, days).is_start
    is_selected &= days >= (states.known_at // DAY)[forecasts.question]
    forecasts = assess_eligibility(replace(facts, forecasts=forecasts[is_selected]), states, monitor)
    forecasts = drop_other_segments(forecasts)
    is_eligible = (forecasts.reason == ExclusionReason.COUNTED) & ~forecasts.lost
    return forecasts.select_columns(
        *_FORECAST_COLUMNS, "published_at", "value", "vector", *list_segment_columns(forecasts)
    )[is_eligible]


def _compare_with_crowd(forecasts: Table, features: Table, facts: Facts) -> Table:
    """Return the features minus those of the crowd's latest forecast at that time, or NaN without one."""
    location_gap, confidence_gap = np.full((2, len(forecasts)), np.nan)
    for crowd in facts.crowds.values():
        prices = crowd.forecasts
        question = crowd.questions.index.get_indexer(facts.questions.index)[forecasts.question]
        # Complex numbers sort by their real part, and then by their imaginary part.
        price_keys = prices.question + 1j * prices.published_at
        latest = price_keys.searchsorted(question + 1j * forecasts.published_at, side="right") - 1
        rows = np.flatnonzero((latest >= 0) & ~facts.has_style("price")[forecasts.forecaster])
        prices = prices[latest[rows]]
        is_paired = (prices.question == question[rows]) & ~prices.withdrawn
        is_paired &= _get_families(prices, crowd) == _get_families(forecasts[rows], facts)
        rows, crowd_features = rows[is_paired], compute_features(prices[is_paired], crowd.axes)
        location_gap[rows] = (features.location[rows] - crowd_features.location) / crowd_features.scale
        confidence_gap[rows] = features.confidence[rows] - crowd_features.confidence
    return Table(location_gap=location_gap, confidence_gap=confidence_gap)


def _get_families(forecasts: Table, facts: Facts) -> Array:
    """Return 0 for a binary forecast, 1 for a categorical one, and 2 for quantiles or a CDF."""
    categorical_axes = [axis_id for axis_id, axis in facts.axes.items() if axis["kind"] == "categorical"]
    return np.where(np.isin(forecasts.axis, categorical_axes), 1, 2 * (forecasts.axis > 0))
