"""Sampling weights of eligible forecasts. A weight uses only what was known when the forecast was made."""

import numpy as np

from calibd.calibration.arrays.table import DAY, NEVER, Array, Table
from calibd.calibration.model.facts import Facts
from calibd.calibration.model.monitor import Monitor, Sample
from calibd.calibration.model.reasons import ExclusionReason

# Used if the schedule is lost, since dividing by the actual lifetime would favour early outcomes.
NOMINAL_LIFETIME = 30 * DAY


def assign_weights(forecasts: Table, facts: Facts, monitor: Monitor) -> Table:
    """Return `forecasts` with `weight` and `splits_stake` columns, and without withdrawals.

    `splits_stake` is whether a bet's stake is divided by the weights, or goes entirely to the first forecast.
    Withdrawals affect only the weights, so they are not needed afterwards.
    """
    samples = [monitor.get_sample(style) for style in facts.forecasters["style"]]
    is_price = facts.has_style("price")
    forecasts = forecasts.assign(carried=is_price[forecasts.forecaster] & (forecasts.step > 0))
    weight = np.zeros(len(forecasts))
    splits_stake = np.zeros(len(forecasts), dtype=bool)
    reason = forecasts.reason.copy()
    for sample in set(samples):
        uses_sample = np.array([forecaster_sample == sample for forecaster_sample in samples])[
            forecasts.forecaster
        ]
        sample_rows = forecasts[uses_sample]
        weight[uses_sample] = _compute_weights(sample_rows, facts, sample)
        splits_stake[uses_sample] = sample.rule not in ("every", "first")
        if sample.rule == "last":
            series = sample_rows.runs("question", "forecaster")
            is_withdrawn = series.repeat_marked_value(
                series.mark_last(sample_rows.reason == ExclusionReason.COUNTED), sample_rows.withdrawn, False
            )
            reason[uses_sample] = np.where(
                is_withdrawn & (sample_rows.reason == ExclusionReason.COUNTED),
                ExclusionReason.WITHDRAWN,
                sample_rows.reason,
            )

    # The provisional range uses the first forecast of each series whose schedule is lost.
    is_lost_history = (reason == ExclusionReason.SCHEDULE_LOST) & ~forecasts.withdrawn
    if is_lost_history.any():
        weight[forecasts.runs("question", "forecaster").mark_first(is_lost_history)] = 1
    reason[(reason == ExclusionReason.COUNTED) & (weight == 0)] = ExclusionReason.NOT_SAMPLED
    return forecasts.assign(weight=weight, splits_stake=splits_stake, reason=reason)[~forecasts.withdrawn]


def _compute_weights(forecasts: Table, facts: Facts, sample: Sample) -> Array:
    is_on_time = forecasts.reason == ExclusionReason.COUNTED
    eligible = is_on_time & ~forecasts.withdrawn
    series = forecasts.runs("question", "forecaster")
    match sample.rule:
        case "every":
            return np.asarray(eligible)
        case "first":
            return series.mark_first(eligible)
        case "last":
            return np.asarray(series.mark_last(is_on_time) & eligible)
        case "life":
            return np.where(eligible, _compute_lifetime_weights(forecasts, facts.sweeps), 0)
        case "lead":
            is_regular = facts.has_style("price")[forecasts.forecaster] | (forecasts.step > 0)
            is_selected = _mark_last_planned_at_lead(forecasts, facts.sweeps, sample.lead)
            if not is_regular.all():
                is_selected = np.where(is_regular, is_selected, _mark_active_at_lead(forecasts, sample.lead))
            return series.mark_first(eligible & ~forecasts.lost & is_selected)


def _mark_active_at_lead(forecasts: Table, lead: int) -> Array:
    """Return a mask of the stated forecasts that were active, and unresolved, `lead` before their due date.

    A forecast is active until its forecaster's next on-time forecast or withdrawal.
    """
    sample_time, published_at = forecasts.due_at - lead, forecasts.published_at
    # `ends_at` is earlier than the next row where a filter has removed the successor.
    is_truncated = forecasts.ends_at < forecasts.runs("question", "forecaster").get_next_values(
        published_at, NEVER
    )
    active_until = np.where(is_truncated, forecasts.ends_at, NEVER)
    on_time_rows = np.flatnonzero(forecasts.reason == ExclusionReason.COUNTED)
    series = forecasts.select_columns("question", "forecaster")[on_time_rows].runs("question", "forecaster")
    replaced_at = series.get_next_values(published_at[on_time_rows], NEVER)
    on_time_until = np.minimum(active_until[on_time_rows], replaced_at)
    active_until[on_time_rows] = on_time_until
    is_open = (sample_time < forecasts.cutoff) & (forecasts.due_at != NEVER)
    return np.asarray((published_at <= sample_time) & (sample_time < active_until) & is_open)


def _get_planned_steps(forecasts: Table) -> Array:
    """Return each forecast's planned polling interval.

    If none was recorded, use the time since the previous forecast: the time to the next depends on the
    outcome.
    """
    series = forecasts.runs("question", "forecaster")
    previous_gap = np.where(series.is_start, DAY, np.diff(forecasts.published_at, prepend=0))
    return np.where(forecasts.step > 0, forecasts.step, previous_gap)


def _find_confirming_sweeps(forecasts: Table, sweeps: Table) -> tuple[Array, Array]:
    """Return the index range of the sweeps that found each price unchanged while its question was open."""
    until = np.minimum(np.minimum(forecasts.ends_at, forecasts.cutoff), forecasts.due_at)
    start = np.searchsorted(sweeps.started_at, forecasts.published_at, side="right")
    end = np.searchsorted(sweeps.published_at, until)
    return start, np.where(forecasts.carried, np.maximum(start, end), start)


def compute_covered_times(forecasts: Table, sweeps: Table) -> Array:
    """Return the sum over each forecast's observations of min(planned step, time to due)."""
    published_at, due_at = forecasts.published_at, forecasts.due_at
    unscheduled = forecasts.lost | (due_at == NEVER)
    horizon = np.where(unscheduled, NEVER, due_at)
    covered = np.minimum(_get_planned_steps(forecasts), horizon - published_at)
    if len(sweeps):
        start, end = _find_confirming_sweeps(forecasts, sweeps)
        steps = np.append(0, np.cumsum(sweeps.step))
        covered += steps[end] - steps[start]
        # Only the last few sweeps can have a step that runs past the due date.
        rows = np.flatnonzero(end > start)
        sweep = end[rows] - 1
        while len(rows):
            time_left = horizon[rows] - sweeps.published_at[sweep]
            covered[rows] -= np.maximum(sweeps.step[sweep] - time_left, 0)
            has_earlier_sweep = (sweep > start[rows]) & (time_left < sweeps.step.max())
            rows, sweep = rows[has_earlier_sweep], sweep[has_earlier_sweep] - 1
    return np.asarray(covered)


def _compute_lifetime_weights(forecasts: Table, sweeps: Table) -> Array:
    """Return the share of its question's scheduled lifetime that each forecast's observations cover."""
    published_at, due_at = forecasts.published_at, forecasts.due_at
    unscheduled = forecasts.lost | (due_at == NEVER)
    series = forecasts.runs("question", "forecaster")
    opened_at = np.minimum(forecasts.opened_at, series.repeat_per_row(published_at[series.starts]))
    scheduled_lifetime = np.maximum(due_at - opened_at, 1)
    lifetime = np.where(unscheduled, NOMINAL_LIFETIME, scheduled_lifetime)
    return np.asarray(compute_covered_times(forecasts, sweeps) / lifetime)


def _mark_last_planned_at_lead(forecasts: Table, sweeps: Table, lead: int) -> Array:
    """Return a mask of the polled observations that were the last ones planned before the lead time.

    Using the last actual observation would, for a question that resolved early, select the one just before
    its outcome.
    """
    sample_time = forecasts.due_at - lead
    observed_at = forecasts.published_at
    next_planned = observed_at + _get_planned_steps(forecasts)
    if len(sweeps):
        start, end = _find_confirming_sweeps(forecasts, sweeps)
        end = np.minimum(end, np.searchsorted(sweeps.published_at, sample_time, side="right"))
        next_planned = np.where(end > start, (sweeps.published_at + sweeps.step)[end - 1], next_planned)
    return np.asarray((observed_at <= sample_time) & (sample_time < next_planned))
