"""Attach the schedule in effect when each forecast was made, and exclude late forecasts."""

import numpy as np

from calibd.calibration.arrays.table import NEVER, Array, Table, concatenate
from calibd.calibration.model.facts import SCHEDULES, Facts
from calibd.calibration.model.forecasters import mark_later_versions
from calibd.calibration.model.kinds import KINDS
from calibd.calibration.model.monitor import Monitor
from calibd.calibration.model.reasons import ExclusionReason
from calibd.calibration.selection.breakdowns import split_tags
from calibd.calibration.selection.segments import label_segments


def assess_eligibility(facts: Facts, states: Table, monitor: Monitor) -> Table:
    """Return the monitor's forecasts, including withdrawals, each with its `due_at` and a `reason`.

    Each version of a forecast is a separate forecast, made when it was published. If an edit replaced the
    original, whether the original counts would depend on what its author learned later.
    """
    forecasts = (facts.select_forecasters(monitor.forecasters) if monitor.forecasters else facts).forecasts
    is_ensemble = facts.forecasters.index.to_numpy() < 0
    if monitor.pool and not monitor.forecasters and is_ensemble.any():  # its members are in the pool already
        forecasts = forecasts[~is_ensemble[forecasts.forecaster]]
    versions = _append_placeholder(facts.versions)
    version = _find_effective_versions(facts.versions, forecasts, len(states))
    segment_set = versions.segments[version]  # before a hub's corrections, which must not relabel
    has_rounds = states.scheduled.any()
    if has_rounds:
        # calibd derives a hub's schedule, so a later version is a correction and not an edit by the source.
        latest = np.full(len(states), -1)
        ends = facts.versions.runs("question").ends - 1
        latest[facts.versions.question[ends]] = ends
        version = np.where(states.scheduled[forecasts.question], latest[forecasts.question], version)

    due_at = np.where(forecasts.due_at == NEVER, versions.due_at[version], forecasts.due_at)
    schedule = versions.schedule[version]
    predates_first_poll = (schedule == SCHEDULES.index("observed")) & (
        forecasts.made_at < versions.published_at[version]
    )
    lost = (forecasts.due_at == NEVER) & ((schedule == SCHEDULES.index("lost")) | predates_first_poll)
    closes_at, cutoff = versions.closes_at[version], states.cutoff[forecasts.question]
    if has_rounds:
        # A hub may accept files after the target date. Such a forecast is due when it is published.
        is_accepted = (closes_at != NEVER) & (forecasts.published_at <= np.minimum(closes_at, cutoff - 1))
        is_accepted &= states.scheduled[forecasts.question]
        due_at = np.where(is_accepted, np.maximum(due_at, forecasts.published_at), due_at)
    deadline = np.minimum(due_at, closes_at)
    is_late = (forecasts.published_at > deadline) | (forecasts.published_at >= cutoff)
    rejects_late = facts.has_style("price") | (not monitor.include_late)
    rejects_late = rejects_late[forecasts.forecaster]
    is_corrected = monitor.correction != "none"
    exclusions = {
        ExclusionReason.NEGATIVE_HORIZON: ((facts.get_horizons() < 0) & (not monitor.horizons))[
            versions.spec
        ][version],
        ExclusionReason.AFTER_OUTCOME: (forecasts.made_at >= cutoff) & rejects_late,
        ExclusionReason.AFTER_DUE: (forecasts.made_at > due_at) & rejects_late,
        ExclusionReason.PUBLISHED_LATE: is_late & rejects_late,
        ExclusionReason.SCHEDULE_LOST: lost & is_corrected,
        ExclusionReason.NO_DUE_DATE: (due_at == NEVER) & is_corrected,
    }
    if monitor.pool:  # a forecaster is one member, however many versions it has
        exclusions[ExclusionReason.OTHER_VERSION] = mark_later_versions(forecasts, facts.forecasters)
    forecasts = forecasts.assign(
        due_at=due_at,
        opened_at=versions.opened_at[version],
        cutoff=cutoff,
        lost=lost,
        question_version=version,
        segment_set=segment_set,
        reason=np.select(
            list(exclusions.values()),
            [np.int8(reason) for reason in exclusions],
            np.int8(ExclusionReason.COUNTED),
        ),
        target=versions.target[version],
        kind=_get_kinds_by_axis(facts)[forecasts.axis],
        # Computed before filtering: a price is valid until the next row, regardless of that row's tags.
        ends_at=forecasts.runs("question", "forecaster").get_next_values(forecasts.published_at, NEVER),
    )
    return label_segments(forecasts[_match_filters(facts, versions, monitor)[version]], facts, monitor)


def _append_placeholder(versions: Table) -> Table:
    """Append a placeholder row, so that index −1 serves questions that have no version."""
    defaults = {"published_at": NEVER, "opened_at": NEVER, "due_at": NEVER, "closes_at": NEVER, "schedule": 0}
    row = {
        name: np.array([defaults.get(name, -1)], dtype=column.dtype)
        for name, column in versions.columns.items()
    }
    return concatenate([versions, Table(**row)])


def _find_effective_versions(versions: Table, forecasts: Table, question_count: int) -> Array:
    """Return the index of the last version published by each forecast's `made_at`, or else of the first."""
    runs = versions.runs("question")
    first_versions = np.full(question_count, -1)
    first_versions[versions.question[runs.starts]] = runs.starts
    replaced_at = np.append(runs.get_next_values(versions.published_at, NEVER), NEVER)
    version = first_versions[forecasts.question]
    pending_rows = np.flatnonzero(replaced_at[version] <= forecasts.made_at)
    while len(pending_rows):
        version[pending_rows] += 1
        pending_rows = pending_rows[replaced_at[version[pending_rows]] <= forecasts.made_at[pending_rows]]
    return np.asarray(version)


def _match_filters(facts: Facts, versions: Table, monitor: Monitor) -> Array:
    """Return a mask of the `versions` that match the monitor's tag, target, horizon and location filters."""
    mask = np.ones(len(versions), dtype=bool)
    if monitor.tags:
        requested_tags = {tag.casefold() for tag in monitor.tags}
        has_tag = [bool(requested_tags & split_tags(tags)) for tags in facts.tag_sets]
        mask &= np.array([*has_tag, False])[versions.tags]
    if monitor.targets:
        mask &= np.array([target in monitor.targets for target in (*facts.targets, None)])[versions.target]
    for name, requested_values in (("horizon", monitor.horizons), ("location", monitor.locations)):
        if requested_values:
            mask &= np.array([spec.get(name) in requested_values for spec in (*facts.specs, {})])[
                versions.spec
            ]
    return mask


def _get_kinds_by_axis(facts: Facts) -> Array:
    """Return the index in `KINDS` for each axis id. Id 0 means no axis, which is binary."""
    kinds = np.zeros(max(facts.axes, default=0) + 1, dtype=np.int8)
    for axis_id, axis in facts.axes.items():
        kinds[axis_id] = KINDS.index(axis["kind"])
    return kinds
