"""`POST /api/v1/ack`, `/silence`, `/unsilence` and `/reset`, and the page `/act` with their forms.

A request carries `write_token` in its Bearer header or in a form field. A browser adds neither by itself, as
it would a cookie or a Basic password, so another site cannot forge a request.
"""

import asyncio
import hmac
import json
from collections.abc import Mapping
from typing import Annotated, Any
from urllib.parse import parse_qsl

import structlog
from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.requests import ClientDisconnect

from calibd.daemon.ingest.alert_actions import ActionReceipt, store_action
from calibd.daemon.queries.models.actions import ACTION_MODELS, AckRequest
from calibd.daemon.service.scheduler import Service
from calibd.daemon.web.routes.api import translate_errors
from calibd.daemon.web.routes.pages import render_page
from calibd.daemon.web.routes.push import BODY_TIMEOUT_SECONDS

log = structlog.get_logger()

MAX_BODY_BYTES = 1 << 15
FORM_PATH = "/act"
WRITE_PATHS = frozenset({FORM_PATH, *(f"/api/v1/{name}" for name in ACTION_MODELS)})

_SUMMARIES = frozendict(
    ack="Acknowledge firing alerts",
    silence="Send no notifications about alerts for a time",
    unsilence="End silences",
    reset="Restart the evidence with the forecasts made from now on",
)
_ERROR_DESCRIPTIONS = frozendict(
    {
        400: "A field is wrong, or names something that is not stored.",
        401: "The write token is missing or wrong.",
        403: "The config has no `write_token`.",
        408: f"The body did not arrive within {BODY_TIMEOUT_SECONDS} s.",
        413: f"The body needs a Content-Length of at most {MAX_BODY_BYTES} bytes.",
        503: "The database is unavailable. Send the request again.",
    }
)
_BEARER = HTTPBearer(scheme_name="WriteToken", description="The config's `write_token`.", auto_error=False)
_Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(_BEARER)]


def create_router(service: Service) -> APIRouter:
    router = APIRouter(tags=["act"])
    # Requests queue here rather than in the thread pool, which a locked database would exhaust.
    write_lock = asyncio.Lock()

    def authenticate(token: str) -> None:
        if not (expected := service.config.write_token):
            raise HTTPException(
                403, "Actions over HTTP need `write_token` in the config. Set it, or use the CLI."
            )
        if not hmac.compare_digest(token.encode(), expected.get_secret_value().encode()):
            message = "The write token is missing or wrong. The token for reading gives no write access."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})

    async def apply_action(name: str, fields: Mapping[str, object]) -> ActionReceipt:
        with translate_errors():
            async with write_lock:
                receipt = await run_in_threadpool(
                    store_action, service.database, service.config, name, fields, service.clock()
                )
        for action in receipt["actions"]:
            log.info("alert action", action=name, id=action["id"], source=action["source"], **action["scope"])
        return receipt

    def add_api_route(name: str) -> None:
        async def receive_action(request: Request, bearer: _Bearer) -> ActionReceipt:
            authenticate(bearer.credentials if bearer else "")
            try:
                fields = json.loads(await _receive_body(request))
            except ValueError, RecursionError:
                fields = None
            if not isinstance(fields, dict):
                raise HTTPException(400, 'The body must be a JSON object, such as {"comment": "..."}.')
            return await apply_action(name, fields)

        content = {"application/json": {"schema": ACTION_MODELS[name].model_json_schema()}}
        router.post(
            f"/api/v1/{name}",
            operation_id=name,
            summary=_SUMMARIES[name],
            responses={code: {"description": text} for code, text in _ERROR_DESCRIPTIONS.items()},
            openapi_extra={"requestBody": {"required": True, "content": content}},
        )(receive_action)

    for name in ACTION_MODELS:
        add_api_route(name)

    def render_forms(fields: Mapping[str, str], status: int = 200, error: str | None = None) -> Response:
        scope_names = [*(name for name in AckRequest.model_fields if name != "comment"), "id"]
        values: dict[str, Any] = {
            "scope": {name: fields[name] for name in scope_names if fields.get(name)},
            "submitted": fields if error else {},
            "has_write_token": service.config.write_token is not None,
        }
        return render_page("act", {}, status, error=error, **values)

    @router.api_route(FORM_PATH, methods=["GET", "HEAD"], include_in_schema=False)
    def show_forms(request: Request) -> Response:
        return render_forms(request.query_params)

    @router.post(FORM_PATH, include_in_schema=False)
    async def receive_form(request: Request) -> Response:
        fields: dict[str, str] = {}
        try:
            if request.headers.get("Sec-Fetch-Site", "none") not in ("same-origin", "none"):
                raise HTTPException(403, "This form was sent from another site, so nothing was changed.")
            fields = dict(parse_qsl((await _receive_body(request)).decode(errors="replace")))
            authenticate(fields.pop("write_token", ""))
            if (name := fields.get("action", "")) not in ACTION_MODELS:
                raise HTTPException(400, f"action: expected one of {', '.join(ACTION_MODELS)}")
            # A reset applies to every alert of the subject.
            omitted = ("action", "alert") if name == "reset" else ("action",)
            await apply_action(name, {key: value for key, value in fields.items() if key not in omitted})
        except HTTPException as error:
            # A 401 would make a browser forget the password for reading.
            status = 403 if error.status_code == 401 else error.status_code
            return await run_in_threadpool(render_forms, fields, status, error.detail)
        return RedirectResponse("./alerts", 303)

    return router


async def _receive_body(request: Request) -> bytes:
    if (
        "Transfer-Encoding" in request.headers
        or int(request.headers.get("Content-Length", 0)) > MAX_BODY_BYTES
    ):
        raise HTTPException(413, _ERROR_DESCRIPTIONS[413])
    try:
        async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
            return await request.body()
    except TimeoutError, ClientDisconnect:
        raise HTTPException(408, _ERROR_DESCRIPTIONS[408]) from None
