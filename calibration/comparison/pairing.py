"""Choose one pair of forecasts on each question that two forecasters share, without reading its outcome."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pandas as pd

from calibd.calibration.arrays.table import DAY, Array, Table, concatenate
from calibd.calibration.comparison.losses import COMPARED_SCORES
from calibd.calibration.evaluation.aggregation import (
    DUE_DATE_TOLERANCE,
    attach_forecast_outcomes,
    sample_forecasts,
)
from calibd.calibration.model.facts import Facts
from calibd.calibration.model.forecasters import merge_versions
from calibd.calibration.model.monitor import Monitor, Sample
from calibd.calibration.model.question_state import compute_question_states
from calibd.calibration.model.reasons import ExclusionReason
from calibd.calibration.scoring.cdf import get_units

# A forecast is stale once it is older than both limits: the other side would win by its later information.
MAX_AGE = 7 * DAY
MAX_AGE_FRACTION = 0.1  # of the time from the forecast to its due date

_COLUMNS = (
    *("published_at", "due_at", "cutoff", "reason", "kind", "value", "axis"),
    *("state", "outcome", "own_state", "own_outcome", "cluster"),
)
_VECTOR_SCORES = sorted(set(COMPARED_SCORES.values()))


def build_candidates(facts: Facts, keys: Collection[str], monitor: Monitor) -> Table:
    """Return the forecasts of `keys`, as one series with its outcomes and the store's question ids.

    A forecast can be paired with one that is published from its `published_at` to before `valid_until`.
    """
    is_selected = facts.forecasters["key"].isin(keys).to_numpy()
    selected = facts.forecasts[is_selected[facts.forecasts.forecaster]]
    facts = replace(facts, forecasts=merge_versions(selected, facts.forecasters))
    sample = Sample("last") if facts.has_style("round")[is_selected].any() else Sample("every")
    if monitor.sample and monitor.sample.rule == "lead":
        sample = monitor.sample
    monitor = replace(monitor, forecasters=(), pool=False, sample=sample)
    states = compute_question_states(facts, monitor.truth)
    sampled = sample_forecasts(facts, states, monitor)
    sampled = sampled.assign(original_vector=sampled.vector)  # scoring keeps `vector` only for options
    rows = concatenate(attach_forecast_outcomes(sampled, facts, states, monitor))

    is_price = facts.has_style("price")[rows.forecaster]
    valid_until = np.full(len(rows), np.iinfo(np.int64).max)
    if sample.rule == "every":
        max_age = np.maximum(MAX_AGE, MAX_AGE_FRACTION * (rows.due_at - rows.published_at)).astype(np.int64)
        expires_at = rows.published_at + max_age
        stated_until = np.minimum(rows.ends_at, expires_at)
        valid_until = np.where(is_price, rows.ends_at, stated_until)
    return rows.select_columns(*_COLUMNS).assign(
        question=facts.questions.index.to_numpy()[rows.question],
        identity=facts.identities[rows.question],
        group=states.group[rows.question],
        target=np.array([*facts.targets, ""], dtype=object)[rows.target],
        scale=facts.build_axis_array()[rows.axis],
        observed=states.outcome[rows.question],
        vector=rows.original_vector,
        unit=get_units(Table(spec=np.array([*facts.specs, {}], dtype=object)))[states.spec[rows.question]],
        is_price=is_price,
        valid_until=valid_until,
        **{name: rows.columns.get(name, np.full(len(rows), np.nan)) for name in _VECTOR_SCORES},
    )


def find_pairs(first: Table, second: Table) -> tuple[Array, Array]:
    """Return the row indices of the pair at the first time that both sides have a current forecast.

    For forecasters that run side by side these are their first forecasts, and for a crowd its price then.
    """
    later_first, earlier_second = _find_current_forecasts(first, second)
    later_second, earlier_first = _find_current_forecasts(second, first)
    pairs = Table(
        first=np.append(later_first, earlier_first),
        second=np.append(earlier_second, later_second),
        question=np.append(first.question[later_first], second.question[later_second]),
        time=np.append(first.published_at[later_first], second.published_at[later_second]),
    )
    # Forecasts for different deadlines answer different questions.
    has_same_due_date = np.abs(first.due_at[pairs.first] - second.due_at[pairs.second]) <= DUE_DATE_TOLERANCE
    pairs = pairs[has_same_due_date | first.is_price[pairs.first] | second.is_price[pairs.second]]
    pairs = pairs.sorted_by("question", "time")
    pairs = pairs[pairs.runs("question").starts]
    return pairs.first, pairs.second


def _find_current_forecasts(later: Table, earlier: Table) -> tuple[Array, Array]:
    """Return the indices of the rows of `later` at which `earlier` has a current forecast, and of those."""

    def build_frame(rows: Table, index_name: str) -> pd.DataFrame:
        is_eligible = (rows.reason == ExclusionReason.COUNTED) & (rows.valid_until > rows.published_at)
        indices = np.flatnonzero(is_eligible)
        columns = {
            "question": rows.question[indices],
            "time": rows.published_at[indices],
            index_name: indices,
        }
        return pd.DataFrame(columns).sort_values("time", kind="stable")

    frames = build_frame(later, "later"), build_frame(earlier, "earlier")
    matches = pd.merge_asof(*frames, on="time", by="question").dropna()
    later_rows, earlier_rows = (matches[name].to_numpy(dtype=np.int64) for name in ("later", "earlier"))
    is_current = later.published_at[later_rows] < earlier.valid_until[earlier_rows]
    return later_rows[is_current], earlier_rows[is_current]
