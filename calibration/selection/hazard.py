"""The `hazard` correction: score the probability of an event by a cutoff against whether it occurred.

Every question counts immediately, resolved or not, so selection does not depend on the outcome.
"""

import numpy as np

from calibd.calibration.arrays.table import DAY, Table, unpack_vectors
from calibd.calibration.model.facts import Facts
from calibd.calibration.model.kinds import KINDS
from calibd.calibration.model.reasons import ExclusionReason
from calibd.calibration.scoring import cdf

_SECOND = DAY // cdf.SECONDS_PER_DAY
_DATE_KINDS = (KINDS.index("cdf"), KINDS.index("sample"))


def truncate_forecasts(forecasts: Table, facts: Facts, states: Table, cutoff: int) -> Table:
    """Convert each forecast to a binary forecast of "the event occurs by `cutoff`".

    For a date forecast, `ends_by` is the cutoff in seconds, limited to the upper bound of its axis.
    """
    is_date_question = np.array([spec.get("unit") == "date" for spec in (*facts.specs, {})])[states.spec]
    is_date = np.isin(forecasts.kind, _DATE_KINDS) & is_date_question[forecasts.question]
    by_date = np.append(facts.versions.by_date, False)[forecasts.question_version]
    is_event = (forecasts.kind == KINDS.index("binary")) & by_date
    reason = forecasts.reason.copy()
    reason[(reason == ExclusionReason.COUNTED) & ~is_date & ~is_event] = ExclusionReason.NOT_BY_DATE

    # With a constant hazard rate, P(no event in a fraction f of the lifetime) = P(no event) ** f.
    made_at = forecasts.published_at
    lifetime = np.maximum(forecasts.due_at - made_at, 1)
    elapsed = (cutoff - made_at) / lifetime
    elapsed = np.minimum(elapsed, 1)
    value = 1 - (1 - np.nan_to_num(forecasts.value)) ** np.maximum(elapsed, 0)
    ends_by = np.full(len(forecasts), np.inf)
    for (axis_id,), part in Table(axis=forecasts.axis, row=np.arange(len(reason)))[is_date].split("axis"):
        axis = facts.axes[axis_id]
        if axis["kind"] == "sample":
            ends_by[part.row] = cutoff / _SECOND
            value[part.row] = (unpack_vectors(forecasts.vector[part.row]) <= cutoff / _SECOND).mean(axis=1)
            continue
        ends_by[part.row] = end = min(cutoff / _SECOND, axis["high"])
        if end < axis["low"]:
            reason[part.row] = np.where(
                reason[part.row] == ExclusionReason.COUNTED, ExclusionReason.NOT_YET_DUE, reason[part.row]
            )
        else:
            value[part.row] = cdf.interpolate_cdf(unpack_vectors(forecasts.vector[part.row]), axis, end)
    return forecasts.assign(value=value, reason=reason, ends_by=ends_by, kind=np.zeros_like(forecasts.kind))


def attach_event_outcomes(rows: Table, cutoff: int, grace: int) -> Table:
    """Set each row's outcome to whether its event occurred by `cutoff`. An unannounced event counts as No."""
    is_date = np.isfinite(rows.ends_by)
    has_date = is_date & ~np.isnan(rows.outcome)
    state = np.where(
        has_date, np.int8(ExclusionReason.COUNTED), np.where(is_date, rows.state, rows.own_state)
    )
    outcome = np.where(has_date, rows.outcome <= rows.ends_by, np.where(is_date, np.nan, rows.own_outcome))
    still_open = (state == ExclusionReason.UNRESOLVED) & (rows.due_at + grace > cutoff)
    return rows.assign(
        own_state=np.where(still_open, np.int8(ExclusionReason.COUNTED), state),
        own_outcome=np.where(still_open, 0, outcome),
    )
