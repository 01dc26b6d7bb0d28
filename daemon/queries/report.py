"""The `report` query: every selected result, with the diagnostics that are too costly for the daemon."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from typing import override

import numpy as np

from calibd.calibration.analyses.crowd import (
    CrowdComparison,
    aggregate_crowd_pairs,
    compare_with_crowd,
    compute_crowd_checksums,
)
from calibd.calibration.analyses.platform_scores import (
    ScoresByQuestion,
    compute_mean_scores,
    parse_platform_scores,
    select_latest_details,
)
from calibd.calibration.evaluation.aggregation import AggregationOptions, aggregate_by_question
from calibd.calibration.evaluation.aggregator import Aggregator, NamedTables, TableSet
from calibd.calibration.evaluation.diagnostics import Diagnostics
from calibd.calibration.evaluation.pit import compute_pit_histogram
from calibd.calibration.evaluation.provenance import build_provenance_tables
from calibd.calibration.evaluation.results import Result, SelectedRows, build_results
from calibd.calibration.model.facts import Facts, NameTables
from calibd.calibration.selection.breakdowns import BREAKDOWNS, get_breakdown
from calibd.calibration.stats.estimates import Estimate
from calibd.daemon.engine.engine import Engine
from calibd.daemon.queries.builder import ResponseBuilder
from calibd.daemon.queries.models.requests import ReportRequest
from calibd.daemon.queries.models.response_types import (
    CalibrationErrorJson,
    DiagnosticsJson,
    Record,
    ReportPart,
    ReportResponse,
    ReportResult,
    ResultJson,
)
from calibd.daemon.queries.responses import serialize_estimate, serialize_result, serialize_summary
from calibd.daemon.queries.segments import check_breakdown
from calibd.daemon.queries.versions import VersionDescriber
from calibd.store.ids import list_source_names
from calibd.store.reading.facts import find_crowd_forecaster

MAX_PARTS_WITH_BANDS = 12  # the bootstrap of an isotonic band costs the same for a part of any size
_MIN_CONCURRENT_ROWS = 100_000  # below this, NumPy holds the GIL most of the time
_PAIRED_TABLE_NAMES = ("paired forecaster", "paired crowd")


@dataclass(frozen=True)
class _ReportAggregator(Aggregator):
    breakdown: str | None
    reads_crowds = True

    @override
    def build_tables(self, facts: Facts, as_of: int) -> NamedTables:
        options = AggregationOptions(
            bins=True,
            points=True,
            parts=get_breakdown(self.breakdown).compute_codes if self.breakdown else None,
        )
        return {
            **build_provenance_tables(facts),
            "rows": aggregate_by_question(facts, self.monitor, options, as_of),
            "details": select_latest_details(facts),
            **{
                f"crowd of {owner}": compute_crowd_checksums(facts, owner)
                for owner in facts.questions["source"].unique()
            },
            **(
                dict(zip(_PAIRED_TABLE_NAMES, aggregate_crowd_pairs(facts, self.monitor, as_of), strict=True))
                if facts.crowds
                else {}
            ),
        }


def run_report(engine: Engine, request: ReportRequest, now: int) -> ReportResponse:
    builder = ResponseBuilder(engine, engine.plan(request, now))
    check_breakdown(engine, request.by, BREAKDOWNS, ". The built-in breakdowns are tag and lead")
    results: list[ReportResult] = []
    for source, monitor, tables in builder.iter_sources(partial(_ReportAggregator, breakdown=request.by)):
        _add_crowd_checksums(engine, builder, source, tables)
        paired = [tables.rows(name) for name in _PAIRED_TABLE_NAMES if name in tables]
        comparisons = compare_with_crowd(paired, tables.names, monitor, builder.as_of) if paired else {}
        scores_by_question = parse_platform_scores(tables.table("details"))
        versions = VersionDescriber(engine, builder.plan, source, tables.names.forecasters["key"])
        for result in build_results(tables.rows("rows"), tables.names, monitor, builder.as_of):
            parts, diagnostics, summary = _serialize_concurrently(
                result, source, builder, request.by, tables.names
            )
            results.append(
                {
                    **summary,
                    "version_change": versions.describe_change(result.subject),
                    "ensemble": builder.get_ensemble(source, result.subject.forecaster),
                    "diagnostics": diagnostics,
                    "pit_histogram": _serialize_pit_histogram(result),
                    "by": request.by,
                    "parts": parts,
                    "crowd": _serialize_comparison(comparisons.get(result.subject)),
                    "platform_scores": _serialize_platform_scores(scores_by_question, result),
                }
            )
    builder.note_unused_scale(request.scale, (result["kind"] for result in results))
    return {**builder.build_header(), "results": results}


def _serialize_concurrently(
    result: Result, source: str, builder: ResponseBuilder, breakdown: str | None, names: NameTables
) -> tuple[list[ReportPart], DiagnosticsJson | None, ResultJson]:
    """Return the parts, diagnostics and summary of `result`. A large result's parts get a thread."""

    def serialize_parts() -> list[ReportPart]:
        return _serialize_parts(result, breakdown, names) if breakdown else []

    with ThreadPoolExecutor(1) as executor:  # it starts no thread until a task is submitted
        is_large = len(result.selection) >= _MIN_CONCURRENT_ROWS
        get_parts = executor.submit(serialize_parts).result if is_large else serialize_parts
        summary = serialize_result(result, source, builder.describer)
        diagnostics = _serialize_diagnostics(result.diagnostics)
        return get_parts(), diagnostics, summary


def _add_crowd_checksums(engine: Engine, builder: ResponseBuilder, source: str, tables: TableSet) -> None:
    """Add to the digest the other sources' crowd forecasts that `source` is compared with."""
    with engine.database.read() as sql:
        owners = [
            owner for owner in list_source_names(sql) if owner != source and find_crowd_forecaster(sql, owner)
        ]
    for owner in owners:
        if (name := f"crowd of {owner}") in tables and len(tables.table(name)):
            builder.add_checksums(f"{source}/{owner}", owner, tables.table(name))


def _serialize_parts(result: Result, breakdown: str, names: NameTables) -> list[ReportPart]:
    parts = result.parts(get_breakdown(breakdown), names)
    with_bands = len(parts) <= MAX_PARTS_WITH_BANDS
    return [
        {
            "part": name,
            **serialize_summary(part, result.subject),
            "diagnostics": _serialize_diagnostics(part.compute_diagnostics(with_bands=with_bands)),
            "pit_histogram": _serialize_pit_histogram(part),
        }
        for name, part in parts
    ]


def _serialize_pit_histogram(selected: SelectedRows) -> list[Record]:
    return [asdict(pit_bin) for pit_bin in compute_pit_histogram(selected.counted)]


def _serialize_diagnostics(diagnostics: Diagnostics | None) -> DiagnosticsJson | None:
    if not diagnostics:
        return None
    auc = diagnostics.auc
    return {
        "auc": {"value": auc.value, "interval": auc.interval} if auc else None,
        "adaptive_curve": [vars(curve_bin) for curve_bin in diagnostics.adaptive_curve],
        "isotonic": [vars(step) for step in diagnostics.isotonic],
        "decomposition": diagnostics.decomposition,
        "intercept": serialize_estimate(diagnostics.intercept),
        "slope": serialize_estimate(diagnostics.slope),
        "calibration_error": _serialize_calibration_error(diagnostics.squared_error),
    }


def _serialize_calibration_error(squared_error: Estimate | None) -> CalibrationErrorJson | None:
    """Return the square root of `squared_error`, whose unbiased estimate may be negative."""
    if not squared_error:
        return None
    interval = squared_error.interval()
    return {
        "value": max(squared_error.value, 0) ** 0.5,
        "interval": [max(bound, 0) ** 0.5 for bound in interval] if interval else None,
        "squared": squared_error.value,
    }


def _serialize_comparison(comparison: CrowdComparison | None) -> Record | None:
    if comparison is None:
        return None
    return {
        "questions": comparison.questions,
        "forecasts": comparison.forecasts,
        "scores": {
            name: {"own": score.own, "crowd": score.crowd, "difference": serialize_estimate(score.difference)}
            for name, score in comparison.scores.items()
        },
    }


def _serialize_platform_scores(scores_by_question: ScoresByQuestion, result: Result) -> dict[str, Record]:
    """Return uncorrected means over every question that the platform scored, as its own pages show them."""
    if not scores_by_question or result.subject.forecaster is None:
        return {}
    means = compute_mean_scores(
        scores_by_question, np.unique(result.rows.scores.question), result.subject.forecaster
    )
    return {name: {"mean": mean, "questions": count} for name, (mean, count) in means.items()}
