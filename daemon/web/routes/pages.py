"""The routes of the HTML pages. Each page is rendered from the same responses as the JSON API."""

import json
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any, override

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import HTMLResponse
from fastapi.routing import APIRoute
from starlette.routing import Match
from starlette.types import Scope

from calibd.daemon.engine.planner import get_present_view
from calibd.daemon.queries.annotations import attach_alerts, get_view, load_source_annotations
from calibd.daemon.queries.compare.sides import suggest_names
from calibd.daemon.queries.models.requests import CompareRequest, ReportRequest
from calibd.daemon.queries.registry import QUERIES
from calibd.daemon.queries.report import run_report
from calibd.daemon.queries.responses import Document, serialize_view
from calibd.daemon.render.annotated_report import add_report_headlines
from calibd.daemon.render.formatting import MAX_DETAILED_RESULTS
from calibd.daemon.web.executor import QueryContext, QueryExecutor, QueryFunction, run_query
from calibd.daemon.web.routes.api import HEADERS, translate_errors
from calibd.daemon.web.validation import QueryParams, collect_params, parse_request
from calibd.store.reading.locations import find_location_names
from calibd.store.times import format_iso_time, parse_time

# Lazy, so that a daemon whose pages are never requested does not load Jinja.
lazy from calibd.daemon.render.html.rendering import CONTENT_SECURITY_POLICY, render_template

type TemplateValues = dict[str, Any]
type PageLoader = Callable[[QueryExecutor, QueryParams], Awaitable[TemplateValues]]


def _omit_param(params: QueryParams, name: str) -> QueryParams:
    return {key: values for key, values in params.items() if key != name}


async def _fetch_response(
    executor: QueryExecutor, query_name: str, params: QueryParams, function: QueryFunction = run_query
) -> Document:
    body = await executor.execute(parse_request(QUERIES[query_name].request_model, params), function)
    return await executor.fast_queue.run(lambda: dict(json.loads(body)))


async def _describe_sources(
    executor: QueryExecutor, params: QueryParams, response: Document, names: Iterable[str]
) -> dict[str, Document]:
    """Return each source's annotations, uncached: a failed poll stores no batch, yet must show at once."""
    view, is_present = get_view(response), not params.keys() & {"as_of", "recorded_by"}
    return await executor.run_uncached(
        lambda context: load_source_annotations(context.engine, names, view, is_present)
    )


async def _find_location_names(
    executor: QueryExecutor, params: QueryParams, sources: Collection[str]
) -> dict[str, str]:
    """Return the display name of each location in the `location` parameter."""

    def read_names(context: QueryContext) -> dict[str, str]:
        with context.engine.database.read() as sql:
            return find_location_names(sql, list(sources), params["location"])

    return await executor.run_uncached(read_names) if "location" in params else {}


async def _load_query_page(query_name: str, executor: QueryExecutor, params: QueryParams) -> TemplateValues:
    api_params = _omit_param(params, "overlay" if query_name == "distributions" else "sort")
    response = await _fetch_response(executor, query_name, api_params)
    return {"document": response, "endpoint": query_name, "asked": api_params}


async def _load_overview_page(executor: QueryExecutor, params: QueryParams) -> TemplateValues:
    values = await _load_query_page("status", executor, params)
    names = [source["source"] for source in values["document"]["sources"]]
    return {**values, "sources": await _describe_sources(executor, params, values["document"], names)}


async def _load_leaderboard_page(executor: QueryExecutor, params: QueryParams) -> TemplateValues:
    values = await _load_query_page("leaderboard", executor, params)
    ranked_sources = [*board["sources"] for board in values["document"]["boards"]]
    names = dict.fromkeys([*params.get("source", ()), *ranked_sources])
    return {
        **values,
        "sources": await _describe_sources(executor, params, values["document"], names),
        "location_names": await _find_location_names(executor, params, names),
    }


async def _load_compare_page(executor: QueryExecutor, params: QueryParams) -> TemplateValues:
    """Run the comparison only once both sides are chosen."""
    names = await executor.run_uncached(
        lambda context: suggest_names(context.engine, params.get("source", ()))
    )
    if params.keys() >= {"a", "b"}:
        values = await _load_query_page("compare", executor, params)
    else:
        request = parse_request(CompareRequest, params | {"a": [""], "b": [""]})
        plan = await executor.run_uncached(lambda context: context.engine.plan(request, context.now))
        values = {"document": serialize_view(plan.view)}
    return {**values, "names": names, "location_names": {}}


def _run_report_with_alerts(context: QueryContext, request: ReportRequest) -> Mapping[str, Any]:
    evaluated_sources = context.evaluated_sources if request.to_query().is_present(context.now) else []
    report = run_report(context.engine, request, context.now)
    return attach_alerts(context.engine, request, report, context.now, evaluated_sources)


async def _load_report_page(executor: QueryExecutor, params: QueryParams) -> TemplateValues:
    api_params = _omit_param(params, "kind")
    report = await _fetch_response(executor, "report", api_params, _run_report_with_alerts)
    if "kind" in params:
        results = [result for result in report["results"] if result["kind"] in params["kind"]]
        report = {**report, "results": results}
    histories = []
    if 0 < len(report["results"]) <= MAX_DETAILED_RESULTS:
        same_view = {"as_of": [report["as_of"]], "recorded_by": [str(report["recorded_by"])]}
        history = await _fetch_response(executor, "history", _omit_param(params, "by") | same_view)
        histories = history["results"]
    sources = await _describe_sources(executor, params, report, report["source_names"])
    return {
        "document": await executor.fast_queue.run(lambda: add_report_headlines(report, sources)),
        "sources": sources,
        "location_names": await _find_location_names(executor, params, sources),
        "histories": histories,
        "endpoint": "report",
        "asked": api_params,
    }


# URL path -> (template name, the function that loads its values)
PAGES: Mapping[str, tuple[str, PageLoader]] = frozendict(
    {
        "/": ("overview", _load_overview_page),
        "/report": ("report", _load_report_page),
        "/compare": ("compare", _load_compare_page),
        "/leaderboard": ("leaderboard", _load_leaderboard_page),
        **{
            f"/{name}": (name, partial(_load_query_page, name))
            for name in ("alerts", "distributions", "questions", "question", "rejects", "recalibrate")
        },
    }
)


def render_page(template: str, params: QueryParams, status: int = 200, **values: Any) -> Response:
    headers = {**HEADERS, "Content-Security-Policy": f"{CONTENT_SECURITY_POLICY}; frame-ancestors 'none'"}
    return HTMLResponse(render_template(template, params, **values), status, headers)


def _read_present_time(context: QueryContext) -> int:
    with context.engine.database.read() as sql:
        return get_present_view(sql, context.now).as_of


async def _drop_future_time(
    executor: QueryExecutor, params: QueryParams
) -> tuple[QueryParams, TemplateValues]:
    """Return `params` without an `as_of` that is in the future, and that time as `future_time`."""
    try:
        [as_of] = map(parse_time, params.get("as_of", ()))
    except ValueError:  # absent, or invalid, which the query reports
        return params, {}
    if "recorded_by" in params or as_of <= await executor.run_uncached(_read_present_time):
        return params, {}
    return _omit_param(params, "as_of"), {"future_time": format_iso_time(as_of)}


class _FallbackRoute(APIRoute):
    """Matches only GET and HEAD outside /api/ and /-/, so that other 404 and 405 responses stay JSON."""

    @override
    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        match, child_scope = super().matches(scope)
        is_page = match is Match.FULL and scope["path"].split("/")[1] not in ("api", "-")
        return (match, child_scope) if is_page else (Match.NONE, {})


async def _show_not_found(request: Request) -> Response:
    error = HTTPException(404, f"There is no page at {request.scope['path'][:200]}")
    depth = request.scope["raw_path"].count(b"/") - 1  # a browser does not split a path at %2F
    return render_page("refusal", {}, 404, root="../" * depth or "./", refusal=error)


def create_router(executor: QueryExecutor) -> APIRouter:
    def create_handler(template: str, load_values: PageLoader) -> Callable[[Request], Awaitable[Response]]:
        async def show_page(request: Request) -> Response:
            params: QueryParams = {}
            try:
                with translate_errors():
                    # An HTML form also submits its empty fields.
                    params = collect_params(pair for pair in request.query_params.multi_items() if pair[1])
                    params, note = await _drop_future_time(executor, params)
                    values = await load_values(executor, params) | note
                    return await executor.fast_queue.run(lambda: render_page(template, params, **values))
            except HTTPException as error:
                page = render_page("refusal", params, error.status_code, refusal=error)
                page.headers.update(error.headers or {})
                return page

        return show_page

    router = APIRouter(include_in_schema=False)
    for path, (template, load_values) in PAGES.items():
        router.add_api_route(path, create_handler(template, load_values), methods=["GET", "HEAD"])
    router.add_api_route(
        "/{path:path}", _show_not_found, methods=["GET", "HEAD"], route_class_override=_FallbackRoute
    )
    return router
