"""The `audit` query: what common evaluation shortcuts would show, and the anomalies in a source's history."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import override

import numpy as np

from calibd.calibration.analyses.anomalies import LAG_TABLE_NAMES, find_anomalies
from calibd.calibration.analyses.audit import (
    AUDIT_METHODS,
    MethodResult,
    aggregate_audit_methods,
    compare_audit_methods,
)
from calibd.calibration.arrays.table import DAY, Table
from calibd.calibration.evaluation.aggregator import Aggregator, NamedTables, TableSet
from calibd.calibration.evaluation.provenance import build_provenance_tables
from calibd.calibration.model.facts import STATUSES, Facts
from calibd.daemon.engine.engine import Engine
from calibd.daemon.errors import UserError
from calibd.daemon.queries.builder import ResponseBuilder
from calibd.daemon.queries.models.requests import AuditRequest
from calibd.daemon.queries.models.response_types import (
    AnomalyList,
    AuditRecipeJson,
    AuditResponse,
    AuditResult,
    AuditSource,
    Record,
)
from calibd.daemon.queries.responses import (
    QuestionDescriber,
    serialize_estimate,
    serialize_scores,
    serialize_subject,
)
from calibd.store.times import format_iso_time


@dataclass(frozen=True)
class AuditAggregator(Aggregator):
    reads_time = True

    @override
    def __post_init__(self) -> None:
        """Keep the monitor's period, since some tables are final and never pass through `build_results`."""

    @override
    def build_tables(self, facts: Facts, as_of: int) -> NamedTables:
        return {
            **build_provenance_tables(facts),
            **find_anomalies(facts, self.monitor, as_of),
            **aggregate_audit_methods(facts, self.monitor, as_of),
        }


def run_audit(engine: Engine, request: AuditRequest, now: int) -> AuditResponse:
    if request.scale:
        raise UserError("--scale has no use in audit, which scores binary forecasts; remove it")
    builder = ResponseBuilder(engine, engine.plan(request, now))
    results: list[AuditResult] = []
    sources: list[AuditSource] = []
    for source, monitor, tables in builder.iter_sources(AuditAggregator):
        sources.append(_serialize_anomalies(source, tables, builder.describer, request.limit))
        for subject, subject_shortcuts in compare_audit_methods(tables, monitor, builder.as_of).items():
            results.append(
                {
                    "source": source,
                    **serialize_subject(subject, builder.get_version(source, subject.forecaster)),
                    "ensemble": builder.get_ensemble(source, subject.forecaster),
                    "recipes": list(map(_serialize_shortcut, subject_shortcuts)),
                }
            )
    return {**builder.build_header(), "results": results, "sources": sources}


def _serialize_shortcut(shortcut: MethodResult) -> AuditRecipeJson:
    return {
        "name": shortcut.name,
        "against": AUDIT_METHODS[shortcut.name][1],
        **serialize_scores(shortcut.figures),
        "shift": serialize_estimate(shortcut.shift),
    }


def _serialize_anomalies(
    source: str, tables: TableSet, describer: QuestionDescriber, limit: int
) -> AuditSource:
    """Return the count and the `limit` latest examples of each kind of anomaly, and the publication lags."""
    forecasters = tables.names.forecasters["key"].tolist()

    def list_latest(table_name: str, serialize_details: Callable[[Record], Record]) -> AnomalyList:
        table = tables.table(table_name)
        latest = table[np.argsort(-table.published_at, kind="stable")[:limit]]
        rows = [
            {name: column[index] for name, column in latest.columns.items()} for index in range(len(latest))
        ]
        return {
            "count": len(table),
            "latest": [
                {**labels, **_format_times(row, published_at="published_at"), **serialize_details(row)}
                for labels, row in zip(describer(latest.question.tolist()), rows, strict=True)
            ],
        }

    return {
        "source": source,
        "after_outcome": list_latest(
            "after_outcome",
            lambda row: {
                "forecaster": forecasters[row["forecaster"]],
                **_format_times(row, dated="made_at", outcome_at="cutoff"),
            },
        ),
        "moved_deadlines": list_latest(
            "moved_deadlines", lambda row: _format_times(row, was="was_due_at", became="due_at")
        ),
        "changed_outcomes": list_latest(
            "changed_outcomes",
            lambda row: {"was": _format_outcome(row, "was_"), "became": _format_outcome(row, "")},
        ),
        "lag_days": {
            name: _summarize_lags(tables.table(name)) for name in LAG_TABLE_NAMES if len(tables.table(name))
        },
    }


def _format_times(row: Record, **columns_by_field: str) -> Record:
    return {field: format_iso_time(int(row[column])) for field, column in columns_by_field.items()}


def _summarize_lags(lags: Table) -> dict[str, float]:
    days = np.repeat(lags.lag / DAY, lags.count)
    median, p90, maximum = np.quantile(days, (0.5, 0.9, 1), overwrite_input=True).tolist()
    return {"count": len(days), "median": median, "p90": p90, "max": maximum}


def _format_outcome(row: Record, prefix: str) -> str:
    status = STATUSES[row[f"{prefix}status"]]
    return str(row[f"{prefix}label"] or f"{row[f'{prefix}outcome']:.12g}") if status == "resolved" else status
