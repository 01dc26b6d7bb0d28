"""Export a view's forecasts, questions or outcomes as a table, one partition of questions at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import override

import numpy as np
import pyarrow as pa

from calibd.calibration.arrays.table import Array, Table
from calibd.calibration.evaluation.aggregation import (
    SCORES_ONLY,
    SUBJECT_COLUMNS,
    QuestionRows,
    aggregate_by_question,
    attach_forecast_outcomes,
    sample_forecasts,
)
from calibd.calibration.evaluation.aggregator import Aggregator, NamedTables
from calibd.calibration.evaluation.provenance import build_provenance_tables
from calibd.calibration.evaluation.results import build_results, iter_subject_rows
from calibd.calibration.model.facts import Facts
from calibd.calibration.model.kinds import KINDS
from calibd.calibration.model.monitor import Monitor
from calibd.calibration.model.question_state import compute_question_states
from calibd.calibration.model.reasons import ExclusionReason
from calibd.calibration.model.subject import Subject
from calibd.calibration.selection import corrections
from calibd.calibration.selection.segments import drop_other_segments
from calibd.daemon.engine.engine import Engine
from calibd.daemon.engine.planner import Plan
from calibd.daemon.errors import UserError
from calibd.daemon.exports.columns import (
    Columns,
    build_forecast_columns,
    build_outcome_columns,
    build_question_columns,
    build_resolution_columns,
    get_export_schema,
)
from calibd.daemon.exports.reimport import attach_withdrawals, format_metadata
from calibd.daemon.queries.builder import ResponseBuilder
from calibd.store.connection.database import Database
from calibd.store.reading.facts import View


@dataclass(frozen=True)
class _WatermarkAggregator(Aggregator):
    """Collects the rows that can delay a watermark, which every partition needs to classify forecasts."""

    @override
    def build_tables(self, facts: Facts, at: int) -> NamedTables:
        rows = aggregate_by_question(facts, self.monitor, SCORES_ONLY)
        return {
            **build_provenance_tables(facts),
            "rows": rows.where(corrections.is_awaiting_outcome(rows.scores)),
        }


def iter_table_partitions(
    table_name: str, engine: Engine, plan: Plan, warn: Callable[[str], None]
) -> Iterator[pa.Table]:
    """Yield the table `table_name` in partitions, for the questions on which the monitor has a forecast."""
    if any(monitor.correction == "hazard" for monitor in plan.monitors.values()):
        raise UserError("the hazard correction changes the probabilities, so only reports take it")
    builder = ResponseBuilder(engine, plan)
    for source, monitor, tables in builder.iter_sources(_WatermarkAggregator):
        results = build_results(tables.rows("rows"), tables.names, monitor, builder.as_of)
        watermarks = {result.subject: result.settled_until for result in results}
        exporter = _SourceExporter(table_name, engine.database, source, monitor, plan.view, watermarks)
        yield from engine.iter_facts(plan, source, exporter.build_partition)
    for note in dict.fromkeys(builder.notes):
        warn(note)


@dataclass(frozen=True)
class _SourceExporter:
    table_name: str
    database: Database
    source: str
    monitor: Monitor
    view: View
    watermarks: dict[Subject, int]  # only of the subjects with unresolved questions

    def build_partition(self, facts: Facts) -> pa.Table:
        states, schema = (
            compute_question_states(facts, self.monitor.truth),
            get_export_schema(self.table_name),
        )
        forecasts = drop_other_segments(sample_forecasts(attach_withdrawals(facts), states, self.monitor))
        row_columns: Columns = {}
        # The forecasts table keeps those outside the period, with the reason `outside_period`.
        if self.table_name != "forecasts":
            forecasts = forecasts[corrections.is_in_period(forecasts, self.monitor, self.view.as_of)]
        if self.table_name == "questions":
            question_indices = np.unique(forecasts.question)
        elif self.table_name == "outcomes":
            resolutions = facts.resolutions[facts.mark_questions(forecasts)[facts.resolutions.question]]
            question_indices, row_columns = resolutions.question, build_resolution_columns(resolutions)
        else:
            forecasts = _attach_scoring_columns(
                forecasts.assign(settled_until=self._get_row_watermarks(facts, forecasts)),
                facts,
                states,
                self.monitor,
                self.view.as_of,
            )
            question_indices, row_columns = forecasts.question, build_forecast_columns(facts, forecasts)
            row_columns["metadata"] = format_metadata(self.database, self.source, facts, forecasts, self.view)
        question_columns = build_question_columns(self.database, self.source, facts, self.view)
        question_columns |= build_outcome_columns(facts, states)
        repeated_names = [name for name in schema.names if name not in row_columns]
        repeated = pa.table({name: question_columns[name] for name in repeated_names}).take(question_indices)
        columns = [row_columns[name] if name in row_columns else repeated[name] for name in schema.names]
        return pa.table(columns, schema=schema)

    def _get_row_watermarks(self, facts: Facts, forecasts: Table) -> Array:
        """Return the watermark of each forecast's subject."""
        watermarks = np.full(len(forecasts), self.view.as_of + 1)
        indexed_rows = QuestionRows(
            forecasts.select_columns(*SUBJECT_COLUMNS).assign(forecast_index=np.arange(len(forecasts)))
        )
        for subject, rows in iter_subject_rows(indexed_rows, facts) if self.watermarks else ():
            watermarks[rows.scores.forecast_index] = self.watermarks.get(subject, self.view.as_of + 1)
        return watermarks


def _attach_scoring_columns(
    forecasts: Table, facts: Facts, states: Table, monitor: Monitor, as_of: int
) -> Table:
    """Return `forecasts` with the exclusion reason and outcome that a report gives each one's row."""
    forecasts = forecasts.assign(forecast_index=np.arange(len(forecasts)))
    is_binary = forecasts.kind == KINDS.index("binary")
    reason, outcome = forecasts.reason.copy(), np.full(len(forecasts), np.nan)
    for kind_forecasts in attach_forecast_outcomes(forecasts, facts, states, monitor):
        selected = corrections.apply_correction(kind_forecasts, monitor.correction, as_of, monitor)
        reason[kind_forecasts.forecast_index], outcome[kind_forecasts.forecast_index] = (
            selected.reason,
            selected.outcome,
        )
    return forecasts.assign(
        reason=reason,
        tags=np.append(facts.versions.tags, -1)[forecasts.question_version],
        outcome=np.where(is_binary & (reason == ExclusionReason.COUNTED), outcome, np.nan),
    )
