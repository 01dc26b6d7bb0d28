"""The `compare` query: which of two forecasters, or versions, is better on the questions they share."""

from collections.abc import Iterator

from calibd.calibration.comparison.losses import UNBOUNDED_SCORES
from calibd.calibration.comparison.results import compare_candidates
from calibd.calibration.model.monitor import Monitor
from calibd.daemon.engine.engine import Engine
from calibd.daemon.errors import UserError
from calibd.daemon.queries.builder import ResponseBuilder
from calibd.daemon.queries.compare.serialization import (
    serialize_paired_result,
    serialize_unpaired_result,
    summarize_results,
)
from calibd.daemon.queries.compare.sides import load_candidates, resolve_sides
from calibd.daemon.queries.models.comparison_types import ComparedResultJson, CompareResponse, SideJson
from calibd.daemon.queries.models.requests import CompareRequest


def run_compare(engine: Engine, request: CompareRequest, now: int) -> CompareResponse:
    plan, names = engine.plan(request, now), (request.a, request.b)
    builder = ResponseBuilder(engine, plan)
    sides = resolve_sides(engine, plan, names)
    # A crowd has far more questions than a forecaster, so it is read second, on the shared ones only.
    is_swapped = sides[0].is_crowd and not sides[1].is_crowd
    leading, trailing = reversed(sides) if is_swapped else sides
    sources = [*leading.keys_by_source, *trailing.keys_by_source]
    monitor = next(plan.monitors[source] for source in sources if source in plan.monitors)
    _check_options(request, monitor)
    tables = [load_candidates(engine, builder, plan, leading, monitor)]
    questions = tables[0].question if trailing.is_crowd and not leading.is_crowd else None
    tables.append(load_candidates(engine, builder, plan, trailing, monitor, questions))
    first, second = reversed(tables) if is_swapped else tables

    comparison = compare_candidates(first, second, monitor, builder.as_of)
    results = [serialize_paired_result(result, names) for result in comparison.paired]
    results += [serialize_unpaired_result(result, names) for result in comparison.unpaired]
    builder.note_unused_scale(
        request.scale, ("quantile" for row in results if row["score"] in UNBOUNDED_SCORES)
    )
    builder.notes += [
        f"{side.name} has no forecast that matches this view and these filters."
        for side, table in zip(sides, (first, second), strict=True)
        if not len(table) and (side is leading or questions is None)
    ]
    builder.notes += _iter_caveats(monitor, results)
    if any("no_due_date" in excluded for excluded in comparison.excluded):
        builder.notes.append("Forecasts without a due date count only with `--correction none`.")
    a, b = (
        SideJson(
            name=side.name,
            sources=list(side.keys_by_source),
            forecasters=sorted({key for keys in side.keys_by_source.values() for key in keys}),
            excluded=excluded,
        )
        for side, excluded in zip(sides, comparison.excluded, strict=True)
    )
    better, questions_needed, text = summarize_results(results, names, has_crowd=trailing.is_crowd)
    return {
        **builder.build_header(),
        "a": a,
        "b": b,
        "correction": monitor.correction,
        "paired": bool(comparison.paired),
        "better": better,
        "questions_needed": questions_needed,
        "text": text,
        "results": results,
    }


def _check_options(request: CompareRequest, monitor: Monitor) -> None:
    if request.forecaster or request.pool:
        raise UserError(
            "--forecaster and --pool have no use in compare, whose sides are A and B; remove them"
        )
    if request.sample in ("every", "life"):
        raise UserError("compare takes one pair of forecasts a question; use --sample first or lead:7d")
    if monitor.correction in ("marked", "hazard"):
        raise UserError(
            f"compare needs outcomes, which the {monitor.correction} correction imputes; use settled"
        )


def _iter_caveats(monitor: Monitor, results: list[ComparedResultJson]) -> Iterator[str]:
    if monitor.correction != "settled" or monitor.include_late:
        yield "The error rate holds only for the settled correction, without late forecasts."
    if monitor.window is not None:
        yield "A moving window starts a new test at each look, so false verdicts add up; --due-from does not."
    if monitor.scale == "natural" and any(
        row["score"] in UNBOUNDED_SCORES and not row["target"] for row in results
    ):
        yield "The score mixes the units of different questions; `--scale log` has none."
