"""A participant's routes."""

import json
from collections.abc import Hashable
from functools import partial
from typing import Any
from urllib.parse import quote

from fastapi import Response
from fastapi.responses import JSONResponse, RedirectResponse
from pydantic import ValidationError

from calibd.connectors.crowd.state import CrowdState
from calibd.connectors.push.models import format_validation_error
from calibd.daemon.crowd import accounts, entry, results
from calibd.daemon.crowd.context import CrowdError, load_state
from calibd.daemon.crowd.rendering import load_static_files
from calibd.daemon.queries.models.requests import LeaderboardRequest, ReportRequest
from calibd.daemon.web.crowd.server import NOT_LOGGED_IN, ORGANISER_COOKIE, SESSION_COOKIE, CrowdRequest
from calibd.store.crowds import Account, has_released_submissions


async def redirect_to_directory(request: CrowdRequest) -> Response:
    return RedirectResponse(f"./{quote(request.crowd.name)}/")


async def send_static_file(request: CrowdRequest) -> Response:
    if (file := load_static_files().get(request.http.path_params["file_name"])) is None:
        return Response(status_code=404)
    return Response(file[0], media_type=file[1], headers={"Cache-Control": "max-age=300"})


async def show_entry(request: CrowdRequest) -> Response:
    return request.render("entry") if await request.identify() else request.render("login", form={})


async def send_round(request: CrowdRequest) -> Response:
    account = await request.require_account()
    return await request.server.round_queue.run(
        lambda: JSONResponse(entry.load_entry_document(request.crowd, account))
    )


async def receive_forecast(request: CrowdRequest) -> Response:
    crowd = request.crowd

    def read_account_and_state() -> tuple[Account | None, CrowdState]:
        # The state is read on arrival, because the next round may open while the write is queued.
        with crowd.database.read() as sql:
            return accounts.find_session_account(sql, crowd, request.token), load_state(sql, crowd.name)

    account, state = await request.server.read_queue.run(read_account_and_state)
    if account is None:
        raise CrowdError(NOT_LOGGED_IN, 401)
    try:
        series_entry = entry.SeriesEntry.model_validate_json(request.body)
    except ValidationError as error:
        raise CrowdError("; ".join(map(format_validation_error, error.errors()[:5]))) from None
    submit = partial(entry.submit_forecast, crowd, account, series_entry, request.received_at, state)
    return JSONResponse(await request.server.write_queue.run(submit))


async def show_signup(request: CrowdRequest) -> Response:
    return request.render("signup", form={})


async def sign_up(request: CrowdRequest) -> Response:
    crowd, server, get_field = request.crowd, request.server, request.get_field
    limits: dict[Hashable, int] = {(crowd.name, request.address): crowd.settings.signup_limit}
    try:
        with request.limit_failures(None):
            accounts.check_invite_code(crowd, get_field("invite_code"))
        if get_field("expert") not in ("yes", "no"):
            raise CrowdError("Say whether you are an expert.")
        server.signups.check_limits(limits, crowd.clock())
        server.signups.record_attempt(limits, crowd.clock())
        credentials = get_field("username"), get_field("password")
        token = await server.password_queue.run(
            partial(accounts.sign_up, crowd, *credentials, is_expert=get_field("expert") == "yes")
        )
    except CrowdError as error:
        return request.render("signup", error.status, error=str(error), form=request.form)
    return request.redirect_with_session(token)


async def show_login(request: CrowdRequest) -> Response:
    return request.render("login", form={})


async def log_in(request: CrowdRequest) -> Response:
    username, password = request.get_field("username"), request.get_field("password")
    try:
        token = await request.run_password_check(
            username, partial(accounts.log_in, request.crowd, username, password)
        )
    except CrowdError as error:
        return request.render("login", error.status, error=str(error), form=request.form)
    return request.redirect_with_session(token)


async def log_out(request: CrowdRequest) -> Response:
    if await request.identify():
        await request.server.write_queue.run(partial(accounts.log_out, request.crowd, request.token))
    response = RedirectResponse("./", 303)
    for cookie_name in (SESSION_COOKIE, ORGANISER_COOKIE):
        request.set_cookie(response, cookie_name, "", 0)
    return response


async def show_account(request: CrowdRequest) -> Response:
    await request.require_account()
    return request.render(
        "account", notice="Your password is changed." if request.get_parameter("changed") else None
    )


async def change_account(request: CrowdRequest) -> Response:
    account = await request.require_account()
    arguments = request.crowd, account, request.get_field("password")
    try:
        if request.get_field("action") != "delete":
            change = partial(accounts.change_password, *arguments, request.get_field("new_password"))
            token = await request.run_password_check(account.username, change)
            return request.redirect_with_session(token, "./account?changed=1")
        await request.run_password_check(account.username, partial(accounts.delete_account, *arguments))
    except CrowdError as error:
        return request.render("account", error.status, error=str(error))
    request.account = None
    return request.render("login", form={}, notice="Your account is deleted. Thank you for taking part.")


async def has_results(request: CrowdRequest, account_id: int | None = None) -> bool:
    """Return whether there are facts to query: a query refuses an unknown source or forecaster."""

    def read_flag() -> bool:
        with request.crowd.database.read() as sql:
            return has_released_submissions(sql, request.crowd.name, account_id)

    return await request.server.executor.fast_queue.run(read_flag)


async def show_feedback(request: CrowdRequest) -> Response:
    account, executor = await request.require_account(), request.server.executor
    report: dict[str, Any] = {"results": []}
    if await has_results(request, account.id):
        query = ReportRequest(source=(request.crowd.name,), forecaster=(account.pseudonym,), pool=False)
        report = json.loads(await executor.execute(query))
    build = partial(results.build_feedback, request.crowd, account, report, request.get_parameter("horizon"))
    return await request.render_large("feedback", **await executor.fast_queue.run(build))


async def show_board(request: CrowdRequest) -> Response:
    account = await (request.identify() if request.is_organiser else request.require_account())
    executor = request.server.executor
    boards: list[dict[str, Any]] = []
    if await has_results(request):
        query = LeaderboardRequest(source=(request.crowd.name,), by=("round",), min_questions=1)
        leaderboard = json.loads(await executor.execute(query))
        boards = await executor.fast_queue.run(
            partial(results.build_boards, request.crowd, leaderboard, account)
        )
    is_open = (
        request.server.service.config.token is None
    )  # a participant's login does not open /distributions
    return await request.render_large("board", boards=boards, links_distributions=is_open)
