"""The table of routes. The handlers are imported at the first request to a crowd."""

from collections.abc import Callable
from functools import cache

from fastapi import Request, Response
from starlette.routing import Route

from calibd.daemon.service.scheduler import Service
from calibd.daemon.web.executor import QueryExecutor
lazy from calibd.daemon.web.crowd import organiser, participant, research
lazy from calibd.daemon.web.crowd.server import CrowdServer, Handler

CROWD_PATH_PREFIX = "/crowd/"
MAX_BODY_BYTES = 16 << 10

_ROUTES: tuple[tuple[str, str, Callable[[], Handler]], ...] = (
    ("GET", "", lambda: participant.redirect_to_directory),
    ("GET", "/", lambda: participant.show_entry),
    ("GET", "/static/{file_name}", lambda: participant.send_static_file),
    ("GET", "/round.json", lambda: participant.send_round),
    ("POST", "/forecast.json", lambda: participant.receive_forecast),
    ("GET", "/signup", lambda: participant.show_signup),
    ("POST", "/signup", lambda: participant.sign_up),
    ("GET", "/login", lambda: participant.show_login),
    ("POST", "/login", lambda: participant.log_in),
    ("POST", "/logout", lambda: participant.log_out),
    ("GET", "/account", lambda: participant.show_account),
    ("POST", "/account", lambda: participant.change_account),
    ("GET", "/feedback", lambda: participant.show_feedback),
    ("GET", "/board", lambda: participant.show_board),
    ("POST", "/organiser-login", lambda: organiser.log_in),
    ("GET", "/organiser", lambda: organiser.show_overview),
    ("POST", "/organiser", lambda: organiser.change_account),
    ("GET", "/research", lambda: research.show_research),
    ("GET", "/submission.csv", lambda: organiser.send_hub_file),
)


def create_crowd_routes(service: Service, executor: QueryExecutor) -> list[Route]:
    get_server = cache(lambda: CrowdServer(service, executor))

    def create_route(method: str, path: str, get_handler: Callable[[], Handler]) -> Route:
        async def handle_request(request: Request) -> Response:
            return await get_server().handle(get_handler(), request)

        return Route(
            f"{CROWD_PATH_PREFIX}{{name}}{path}",
            handle_request,
            methods=[method],
            max_body_size=MAX_BODY_BYTES,
        )

    # These paths need no token, so none may reach a later route.
    fallback = Route(
        CROWD_PATH_PREFIX + "{path:path}", Response("There is no such page.\n", 404, media_type="text/plain")
    )
    return [*(create_route(*route) for route in _ROUTES), fallback]
