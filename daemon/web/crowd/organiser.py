"""The organiser's routes. An organiser is whoever has the config's `write_token`."""

import json
from collections.abc import Mapping
from functools import partial, wraps
from typing import Any
from urllib.parse import quote

import structlog
from fastapi import Response
from fastapi.responses import RedirectResponse

from calibd.daemon.crowd import accounts, organiser
from calibd.daemon.crowd.context import CrowdError
from calibd.daemon.queries.models.requests import LeaderboardRequest
from calibd.daemon.web.crowd.participant import has_results
from calibd.daemon.web.crowd.server import ORGANISER_COOKIE, ORGANISER_SESSION_LIFETIME, CrowdRequest, Handler
from calibd.daemon.web.executor import QueryContext

log = structlog.get_logger()


def _render_login(request: CrowdRequest, status: int, error: str | None = None) -> Response:
    has_write_token = request.server.service.config.write_token is not None
    return request.render("organiser_login", status, error=error, has_write_token=has_write_token)


def _check_write_token(request: CrowdRequest, token: str) -> None:
    with request.limit_failures(None):
        if not request.is_write_token(token):
            raise CrowdError("That is not the config's write_token.", 403)


def require_organiser(handler: Handler) -> Handler:
    """Admit the organiser's session, or a script that sends `write_token` as a Bearer token."""

    @wraps(handler)
    async def check_and_handle(request: CrowdRequest) -> Response:
        await request.identify()
        scheme, _, token = request.http.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            _check_write_token(request, token.strip())
        elif not request.is_organiser:
            return _render_login(request, 401)
        return await handler(request)

    return check_and_handle


async def log_in(request: CrowdRequest) -> Response:
    try:
        _check_write_token(request, request.get_field("token"))
    except CrowdError as error:
        return _render_login(request, error.status, str(error))
    cookie = request.sign_organiser_session(str(request.crowd.clock() + ORGANISER_SESSION_LIFETIME))
    response = RedirectResponse("./organiser", 303)
    return request.set_cookie(response, ORGANISER_COOKIE, cookie or "", ORGANISER_SESSION_LIFETIME)


def _rank_ensembles(context: QueryContext, query: LeaderboardRequest) -> Mapping[str, Any]:
    return organiser.rank_ensembles(context.engine, query, context.now)


async def _render_overview(request: CrowdRequest, **values: Any) -> Response:
    executor = request.server.executor
    boards: list[dict[str, Any]] = []
    if await has_results(request):
        query = LeaderboardRequest(source=(request.crowd.name,), min_questions=1)
        boards = json.loads(await executor.execute(query, _rank_ensembles))["boards"]
    selection = request.get_parameter("round"), request.get_parameter("series")
    overview = await executor.fast_queue.run(partial(organiser.build_overview, request.crowd, *selection))
    boards = [board for board in boards if board["entries"]]
    return await request.render_large("organiser", **{"reset": None, "boards": boards, **overview, **values})


@require_organiser
async def show_overview(request: CrowdRequest) -> Response:
    return await _render_overview(request)


@require_organiser
async def change_account(request: CrowdRequest) -> Response:
    crowd, server = request.crowd, request.server
    action, username = request.get_field("action"), request.get_field("username")
    password = None
    match action:
        case "reset":
            password = await server.password_queue.run(partial(accounts.reset_password, crowd, username))
        case "disable" | "enable":
            await server.write_queue.run(partial(accounts.set_disabled, crowd, username, action == "disable"))
        case "delete":
            await server.write_queue.run(partial(accounts.erase_account, crowd, username))
        case _:
            raise CrowdError("action: expected reset, disable, enable or delete.", 400)
    log.info("crowd account changed", source=crowd.name, action=action)  # a log outlives a deleted username
    if password is None:
        return RedirectResponse("./organiser#participants", 303)
    return await _render_overview(request, reset={"username": username, "password": password})


@require_organiser
async def send_hub_file(request: CrowdRequest) -> Response:
    selection = request.get_parameter("round"), request.get_parameter("method") or "median"
    build = partial(organiser.build_hub_file, request.crowd, *selection)
    file_name, content, warnings = await request.server.executor.fast_queue.run(build)
    for warning in warnings:
        log.warning("hub file adjusted", source=request.crowd.name, note=warning)
    headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(file_name)}"}
    return Response(content, media_type="text/csv", headers=headers)
