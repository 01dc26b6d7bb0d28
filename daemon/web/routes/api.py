"""`GET /api/v1/NAME` for each registered query, and the error handling that pages share."""

from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Annotated, Any, NamedTuple, override
from urllib.parse import urlencode

import structlog
from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute

from calibd.daemon.errors import UserError
from calibd.daemon.queries.questions import QuestionNotFoundError
from calibd.daemon.queries.registry import QUERIES
from calibd.daemon.web.executor import OverloadedError, QueryExecutor
from calibd.daemon.web.validation import check_param_names, collect_params, format_validation_error
from calibd.store.errors import StoreError
from calibd.store.records import MAX_KEY_LENGTH

log = structlog.get_logger()


class RouteDescription(NamedTuple):
    """What the OpenAPI schema says about a query."""

    main_list: str  # the response field that holds the main list
    summary: str


ROUTE_DESCRIPTIONS = frozendict(
    status=RouteDescription(
        "sources", "Each source's monitors, alert states and health, as `calibd status --json`"
    ),
    report=RouteDescription("results", "Calibration, as `calibd report --json`"),
    history=RouteDescription(
        "results", "For each result of a report: scores by due date, evidence and alarms"
    ),
    leaderboard=RouteDescription("boards", "Forecasters by skill, as `calibd leaderboard --json`"),
    distributions=RouteDescription("forecasts", "Every forecast of one hub or crowd question, by skill"),
    compare=RouteDescription("results", "Which of two forecasters is better, as `calibd compare --json`"),
    audit=RouteDescription("results", "What the usual shortcuts would show, as `calibd audit --json`"),
    recalibrate=RouteDescription(
        "results", "Recalibrated probabilities for open questions, as `calibd recalibrate --json`"
    ),
    alerts=RouteDescription(
        "alerts", "The alerts that were raised: those still firing, critical ones first, then the latest"
    ),
    rejects=RouteDescription(
        "rejects", "The records that were set aside, the latest first, with their files and lines"
    ),
    backtest=RouteDescription(
        "alerts", "The alerts that history would have raised, as `calibd backtest --json`"
    ),
    questions=RouteDescription("questions", "Search the questions"),
    question=RouteDescription(
        "forecasts", "One question's versions, outcomes and latest forecasts, as they were published"
    ),
)
HEADERS = frozendict({"Cache-Control": "no-cache, private", "X-Content-Type-Options": "nosniff"})
SECURITY_SCHEMES = {
    "Token": {"type": "http", "scheme": "bearer", "description": "The config's `token`, if it has one."},
    "Password": {"type": "http", "scheme": "basic", "description": "The same token, with any user name."},
}

_RETRY_HEADERS = frozendict({"Retry-After": "5"})
_ERROR_DESCRIPTIONS = frozendict(
    {
        400: "A parameter is wrong, or names something that is not stored.",
        401: "The token is missing or wrong.",
        403: "The Host header is not localhost, and there is no token.",
        404: "There is no such question in this view.",
        503: "The daemon is busy, or cannot reach its database. Ask again after Retry-After.",
    }
)


@contextmanager
def translate_errors() -> Iterator[None]:
    """Re-raise the errors of a query as `HTTPException` with status 400, 404 or 503."""
    try:
        yield
    except UserError as error:
        raise HTTPException(404 if isinstance(error, QuestionNotFoundError) else 400, str(error)) from None
    except OverloadedError:
        message = "calibd is busy with other requests; ask again shortly"
        raise HTTPException(503, message, _RETRY_HEADERS) from None
    except StoreError as error:
        log.error("request failed", error=str(error))
        raise HTTPException(503, "calibd cannot use its database; its log says why", _RETRY_HEADERS) from None


class _QueryRoute(APIRoute):
    """Checks and sanitizes the query string before FastAPI parses it, and returns 400 in place of 422."""

    @override
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        default_handler, model = super().get_route_handler(), QUERIES[self.name].request_model

        async def handle_request(request: Request) -> Response:
            with translate_errors():
                params = collect_params(request.query_params.multi_items())
                check_param_names(model, params)
                scope = {**request.scope, "query_string": urlencode(params, doseq=True).encode()}
                try:
                    return await default_handler(Request(scope, request.receive))
                except RequestValidationError as error:
                    raise UserError(format_validation_error(model, error.errors())) from None

        return handle_request


def create_router(executor: QueryExecutor) -> APIRouter:
    router = APIRouter(prefix="/api/v1", tags=["read"], route_class=_QueryRoute)
    for name, query in QUERIES.items():

        async def get_response(request: Any) -> Response:
            return Response(await executor.execute(request), headers=HEADERS, media_type="application/json")

        # The model is known only at run time, so it cannot be written in the signature.
        get_response.__annotations__["request"] = Annotated[query.request_model, Query()]
        description = ROUTE_DESCRIPTIONS[name]
        router.add_api_route(
            f"/{name}",
            get_response,
            name=name,
            operation_id=name,
            summary=description.summary,
            openapi_extra=_build_openapi_extra(description.main_list),
        )
    return router


def _build_openapi_extra(main_list: str) -> dict[str, Any]:
    def describe_response(description: str, **properties: object) -> dict[str, Any]:
        schema = {"type": "object", "properties": properties, "required": list(properties)}
        return {"description": description, "content": {"application/json": {"schema": schema}}}

    success = describe_response(
        "The document, with the view that it was made in.",
        as_of={"type": "string", "format": "date-time"},
        recorded_by={"type": "integer"},
        **{main_list: {"type": "array", "items": {"type": "object"}}},
    )
    errors = {
        str(status): describe_response(description, detail={"type": "string"})
        for status, description in _ERROR_DESCRIPTIONS.items()
    }
    return {
        "security": [{}, *({name: []} for name in SECURITY_SCHEMES)],
        "responses": {"200": success, **errors},
    }


def correct_openapi_operation(operation: dict[str, Any]) -> None:
    """Edit the schema that FastAPI generated for a query: it never returns 422, and limits text length."""
    operation["responses"].pop("422", None)
    for parameter in operation["parameters"]:
        schema = parameter["schema"]
        schema = schema["anyOf"][0] if "anyOf" in schema else schema  # a query string has no null
        schema = {key: value for key, value in schema.items() if key not in ("title", "description")}
        if schema["type"] == "array":
            schema.pop("default", None)
        value_schema = schema.get("items", schema)
        if value_schema["type"] == "string" and "enum" not in value_schema:
            value_schema["maxLength"] = MAX_KEY_LENGTH
        parameter["schema"] = schema
