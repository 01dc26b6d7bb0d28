"""The data of a fan chart: a hub's quantile forecasts with the observed values."""

from dataclasses import dataclass, replace
from typing import override

import numpy as np

from calibd.calibration.arrays.table import NEVER, Table, unpack_vectors
from calibd.calibration.evaluation.aggregation import SUBJECT_COLUMNS, QuestionRows, sample_forecasts
from calibd.calibration.evaluation.aggregator import Aggregator, NamedTables
from calibd.calibration.evaluation.results import iter_subject_rows
from calibd.calibration.model.facts import STATUSES, Facts
from calibd.calibration.model.kinds import KINDS
from calibd.calibration.model.question_state import compute_question_states
from calibd.calibration.model.reasons import ExclusionReason
from calibd.calibration.model.subject import Subject
from calibd.calibration.scoring.vectors import iter_axis_blocks
from calibd.daemon.engine.engine import Engine
from calibd.daemon.engine.planner import Plan
from calibd.daemon.queries.models.response_types import FanChartJson
from calibd.daemon.queries.responses import QuestionDescriber, create_question_describer
from calibd.store.times import format_iso_time

QUANTILE_LEVELS = (0.025, 0.25, 0.5, 0.75, 0.975)


@dataclass(frozen=True)
class _FanChartAggregator(Aggregator):
    """Collects the on-time quantile forecasts, whether or not they have an outcome yet."""

    @override
    def build_tables(self, facts: Facts, as_of: int) -> NamedTables:
        states = compute_question_states(facts, self.monitor.truth)
        rows = sample_forecasts(facts, states, self.monitor)
        rows = rows[(rows.reason == ExclusionReason.COUNTED) & (rows.weight > 0) & (rows.due_at != NEVER)]
        rows = rows[(rows.kind == KINDS.index("quantile")) & (rows.target >= 0)]
        quantiles = np.full((len(rows), len(QUANTILE_LEVELS)), np.nan)
        for row_indices, block, axis in iter_axis_blocks(
            rows.select_columns("axis", "vector").assign(scale=facts.build_axis_array()[rows.axis])
        ):
            values_by_level = dict(zip(axis["levels"], unpack_vectors(block.vector).T, strict=True))
            for column, level in enumerate(QUANTILE_LEVELS):
                quantiles[row_indices, column] = values_by_level.get(level, np.nan)
        specs, spec_indices = (*facts.specs, {}), states.spec[rows.question]
        outcomes = np.where(states.status == STATUSES.index("resolved"), states.outcome, np.nan)
        forecasts = rows.select_columns("question", *SUBJECT_COLUMNS, "due_at").assign(
            location=np.array([str(spec.get("location") or "") for spec in specs])[spec_indices],
            location_name=np.array([spec.get("location_name") or "" for spec in specs])[spec_indices],
            date=np.array([spec.get("date") or "" for spec in specs])[spec_indices],
            horizon=facts.get_horizons()[spec_indices],
            truth=outcomes[rows.question],
            quantiles=quantiles,
        )
        return {"rows": QuestionRows(forecasts)}


def build_fan_charts(
    engine: Engine, plan: Plan, source: str, subjects: list[Subject]
) -> dict[Subject, FanChartJson]:
    """Return a chart for each of `subjects` that has quantile forecasts of a hub's target.

    Every location is read, so that a chart narrowed by `monitor.locations` still lists the others.
    """
    monitor = plan.monitors[source]
    forecasters = {
        subject.forecaster
        for subject in subjects
        if subject.forecaster and subject.target and subject.kind == "quantile"
    }
    if not forecasters:
        return {}
    aggregator = _FanChartAggregator(replace(monitor, forecasters=tuple(sorted(forecasters)), locations=()))
    tables = engine.load_tables(plan, source, aggregator)
    describer = create_question_describer(engine, plan.view)
    return {
        subject: _serialize_fan_chart(rows.scores, monitor.locations, describer)
        for subject, rows in iter_subject_rows(tables.rows("rows"), tables.names)
        if subject in subjects
        and (not monitor.locations or np.isin(rows.scores.location, monitor.locations).any())
    }


def _serialize_fan_chart(
    rows: Table, selected_locations: tuple[str, ...], describer: QuestionDescriber
) -> FanChartJson:
    """Return the chart of the selected location with the largest outcome: the nation, if it is selected."""
    candidates = rows[np.isin(rows.location, selected_locations)] if selected_locations else rows
    location = candidates.location[np.argmax(np.nan_to_num(candidates.truth, nan=-np.inf))]
    location_rows = rows[rows.location == location].sorted_by("horizon", "due_at")
    return {
        "location": str(location) or None,
        "locations": [code for code in np.unique(rows.location).tolist() if code],
        "location_names": {
            code: name
            for code, name in zip(rows.location.tolist(), rows.location_name.tolist(), strict=True)
            if name
        },
        "levels": QUANTILE_LEVELS,
        "forecasts": [
            {
                "question": labels["question"],
                "horizon": None
                if np.isnan(location_rows.horizon[index])
                else int(location_rows.horizon[index]),
                "date": str(location_rows.date[index])
                or format_iso_time(int(location_rows.due_at[index]))[:10],
                "quantiles": [
                    None if np.isnan(value) else value for value in location_rows.quantiles[index].tolist()
                ],
                "truth": float(location_rows.truth[index])
                if np.isfinite(location_rows.truth[index])
                else None,
            }
            for index, labels in enumerate(describer(location_rows.question.tolist()))
        ],
    }
