"""How each bet's forecast changed from week to week. `detectors/dependence.py` reads shared news from it."""

import numpy as np

from calibd.calibration.arrays.table import DAY, Array, Table
from calibd.calibration.model.reasons import ExclusionReason

WEEK = 7 * DAY
WEEK_COUNT = 26  # earlier changes are added to the earliest week


def get_step_columns(due_at: Array, changed_at: Array) -> Array:
    """Return the number of calendar weeks from `changed_at` to `due_at`, as a column of `steps`."""
    return np.asarray(np.clip(due_at // WEEK - changed_at // WEEK, 0, WEEK_COUNT - 1))


def compute_weekly_steps(bets: Table, forecasts: Table) -> dict[str, Array]:
    """Return the `steps` of each bet's probability from its first staked forecast on, and the `latest` one.

    Both tables are sorted by question and forecaster, and `forecasts` then by publication time.
    """
    steps = np.zeros(len(bets) * WEEK_COUNT, dtype=np.float16)
    latest = bets.value.copy()
    is_usable = np.isin(forecasts.reason, (ExclusionReason.COUNTED, ExclusionReason.NOT_SAMPLED))
    points = forecasts.select_columns("question", "forecaster", "published_at", "value")[is_usable]
    if len(bets) and len(points):
        points = points.assign(week=points.published_at // WEEK)
        points = points[points.runs("question", "forecaster", "week").ends - 1]
        bet_keys, keys = ((rows.question.astype(np.int64) << 32) + rows.forecaster for rows in (bets, points))
        row = np.minimum(bet_keys.searchsorted(keys), len(bets) - 1)
        is_kept = (bet_keys[row] == keys) & (points.published_at >= bets.published_at[row])
        points = points.assign(row=row)[is_kept & (points.published_at <= bets.due_at[row])]
        series = points.runs("row")
        previous = np.where(series.is_start, bets.value[points.row], np.roll(points.value, 1))
        cells = points.row * WEEK_COUNT + get_step_columns(bets.due_at[points.row], points.published_at)
        steps[:] = np.bincount(cells, points.value - previous, len(steps))
        latest[points.row[series.starts]] = points.value[series.ends - 1]
    return {"steps": steps.reshape(-1, WEEK_COUNT), "latest": latest}
