"""Anomalies in a source's history: late forecasts, moved deadlines, changed outcomes and publication lags."""

import numpy as np

from calibd.calibration.arrays.table import NEVER, Table
from calibd.calibration.model.facts import STATUSES, Facts
from calibd.calibration.model.monitor import Monitor
from calibd.calibration.model.question_state import compute_question_states
from calibd.calibration.selection.corrections import is_in_period
from calibd.calibration.selection.eligibility import assess_eligibility
from calibd.calibration.selection.segments import drop_other_segments

LAG_TABLE_NAMES = ("yes", "no", "other_outcomes", "forecasts")


def find_anomalies(facts: Facts, monitor: Monitor, as_of: int) -> dict[str, Table]:
    """Return the anomaly tables for the questions that the monitor has a forecast on in its period.

    The tables named in `LAG_TABLE_NAMES` have the columns `lag` and `count`.
    """
    states = compute_question_states(facts)
    forecasts = drop_other_segments(assess_eligibility(facts, states, monitor))
    forecasts = forecasts.select_columns(
        "question", "forecaster", "made_at", "published_at", "cutoff", "axis"
    )[~forecasts.withdrawn & is_in_period(forecasts, monitor, as_of)]
    facts = facts.select_questions(facts.mark_questions(forecasts))
    versions, resolutions = (
        facts.versions.select_columns("question", "published_at", "due_at"),
        facts.resolutions,
    )
    return {
        "after_outcome": forecasts[forecasts.published_at >= forecasts.cutoff],  # regardless of `made_at`
        "moved_deadlines": _list_changes(versions[versions.due_at != NEVER], "due_at"),
        "changed_outcomes": _list_changes(
            resolutions.assign(outcome=np.nan_to_num(resolutions.outcome)), "status", "outcome", "label"
        ),
        **{
            name: _count_lags(lags)
            for name, lags in zip(LAG_TABLE_NAMES, _compute_lags(facts, states, forecasts), strict=True)
        },
    }


def _compute_lags(facts: Facts, states: Table, forecasts: Table) -> tuple[Table, ...]:
    """Return a table for each of `LAG_TABLE_NAMES`.

    An outcome's lag runs from the event or the due date to the first resolution; an early outcome without an
    event time has none. A forecast's lag runs from `made_at` to `published_at`.
    """
    resolutions = facts.resolutions
    resolutions = resolutions[
        resolutions.runs("question").mark_first(resolutions.status == STATUSES.index("resolved"))
    ]
    since = np.minimum(resolutions.happened_at, states.due_at[resolutions.question])
    resolutions = resolutions.assign(lag=resolutions.published_at - since)[since <= resolutions.published_at]
    is_binary = facts.mark_questions(forecasts[forecasts.axis == 0])[resolutions.question]
    is_yes, is_no = is_binary & (resolutions.outcome == 1), is_binary & (resolutions.outcome == 0)
    return (
        resolutions[is_yes],
        resolutions[is_no],
        resolutions[~is_yes & ~is_no],
        forecasts.assign(lag=forecasts.published_at - forecasts.made_at),
    )


def _count_lags(lags: Table) -> Table:
    runs = lags.runs("question", "lag")
    return lags.select_columns("question", "lag")[runs.starts].assign(count=runs.lengths)


def _list_changes(versions: Table, *columns: str) -> Table:
    """Return the versions that differ from the previous one, with its `columns` prefixed by `was_`."""
    changed = np.flatnonzero(
        versions.runs("question", *columns).is_start & ~versions.runs("question").is_start
    )
    return versions[changed].assign(
        **{f"was_{name}": versions.columns[name][changed - 1] for name in columns}
    )
