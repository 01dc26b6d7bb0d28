"""The `recalibrate` query: adjusted probabilities for open questions, fitted on settled ones."""

from typing import cast

from calibd.calibration.analyses.recalibration import (
    Recalibration,
    RecalibrationAggregator,
    compute_recalibrations,
)
from calibd.calibration.analyses.vector_fits import MIN_GROUPS, VectorFit
from calibd.calibration.arrays.table import Table, unpack_vectors
from calibd.calibration.scoring.vectors import iter_axis_blocks
from calibd.calibration.stats.logistic import LogisticFit
from calibd.daemon.engine.engine import Engine, SourceTables
from calibd.daemon.errors import UserError
from calibd.daemon.queries.builder import ResponseBuilder
from calibd.daemon.queries.models.requests import RecalibrateRequest
from calibd.daemon.queries.models.response_types import (
    RecalibratedForecast,
    RecalibrateResponse,
    RecalibrateResult,
    Record,
)
from calibd.daemon.queries.responses import serialize_estimate, serialize_question_labels, serialize_subject


def run_recalibrate(engine: Engine, request: RecalibrateRequest, now: int) -> RecalibrateResponse:
    if request.include_late:
        raise UserError("--include-late has no use in recalibrate, which never fits on hindsight; remove it")
    if request.scale:
        raise UserError(
            "--scale has no use in recalibrate, which keeps the units of the forecasts; remove it"
        )
    builder = ResponseBuilder(engine, engine.plan(request, now))
    results = [
        _serialize_recalibration(recalibration, source, builder)
        for source in builder.iter_sources(RecalibrationAggregator)
        for recalibration in compute_recalibrations(source.tables, source.monitor, builder.as_of)
    ]
    return {**builder.build_header(), "results": results}


def _serialize_recalibration(
    recalibration: Recalibration, source: SourceTables, builder: ResponseBuilder
) -> RecalibrateResult:
    fit, open_forecasts = recalibration.fit, recalibration.open
    forecasts: list[RecalibratedForecast] = []
    if fit:
        columns = (
            builder.describer(open_forecasts.question.tolist()),
            source.tables.names.forecasters["key"].to_numpy()[open_forecasts.forecaster],
            _serialize_values(open_forecasts, fit),
        )
        forecasts = [
            cast(
                "RecalibratedForecast",
                {**serialize_question_labels(labels), "forecaster": forecaster, **values},
            )
            for labels, forecaster, values in zip(*columns, strict=True)
        ]
    return {
        "source": source.source,
        **serialize_subject(
            recalibration.subject, builder.get_version(source.source, recalibration.subject.forecaster)
        ),
        "ensemble": builder.get_ensemble(source.source, recalibration.subject.forecaster),
        "withheld": _explain_missing_fit(recalibration),
        "tested_questions": recalibration.tested,
        "gain": {name: serialize_estimate(gain) for name, gain in recalibration.gains.items()},
        "fit": _serialize_fit(fit) if fit else None,
        "open_forecasts": len(open_forecasts),
        "forecasts": forecasts,
    }


def _serialize_fit(fit: LogisticFit | VectorFit) -> Record:
    return (
        {"intercept": fit.intercept, "slope": fit.slope} if isinstance(fit, LogisticFit) else fit.describe()
    )


def _serialize_values(forecasts: Table, fit: LogisticFit | VectorFit) -> list[Record]:
    """Return each forecast's stated value, under the name that a push gives it, and its recalibrated one."""
    if isinstance(fit, LogisticFit):
        pairs = zip(forecasts.value.tolist(), fit(forecasts.value).tolist(), strict=True)
        return [{"probability": stated, "recalibrated": recalibrated} for stated, recalibrated in pairs]
    records: dict[int, Record] = {}
    for indices, block, axis in iter_axis_blocks(forecasts):
        field, keys = (
            ("options", axis["options"])
            if "options" in axis
            else ("quantiles", list(map(str, axis["levels"])))
        )
        vectors = unpack_vectors(block.vector)
        for index, stated, recalibrated in zip(
            indices.tolist(), vectors.tolist(), fit.apply(vectors, axis).tolist(), strict=True
        ):
            records[index] = {
                field: dict(zip(keys, stated, strict=True)),
                "recalibrated": dict(zip(keys, recalibrated, strict=True)),
            }
    return [records[index] for index in range(len(forecasts))]


def _explain_missing_fit(recalibration: Recalibration) -> str | None:
    if recalibration.fit:
        return None
    if recalibration.groups < MIN_GROUPS:
        return f"a fit takes {MIN_GROUPS} independent settled questions, and there are {recalibration.groups}"
    if not recalibration.gains:
        return f"no forecast has settled that was made after {MIN_GROUPS} others had, so nothing tests a fit"
    return "recalibrating would have brought no clear gain"
