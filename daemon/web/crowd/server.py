"""What every crowd request passes through: the body's limits, the CSRF check, cookies and error pages."""

import asyncio
import hashlib
import hmac
import secrets
from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any
from urllib.parse import parse_qsl

from fastapi import HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse, JSONResponse, RedirectResponse
from starlette.requests import ClientDisconnect

from calibd.connectors.crowd import Source
from calibd.daemon.crowd import accounts
from calibd.daemon.crowd.context import Crowd, CrowdError
from calibd.daemon.crowd.rate_limit import RateLimiter
from calibd.daemon.crowd.rendering import CONTENT_SECURITY_POLICY, render_page
from calibd.daemon.service.scheduler import Service
from calibd.daemon.web.executor import BoundedQueue, QueryExecutor
from calibd.daemon.web.routes.api import translate_errors
from calibd.daemon.web.routes.push import BODY_TIMEOUT_SECONDS
from calibd.store.crowds import Account
from calibd.store.times import HOUR, SECOND

SESSION_COOKIE, ORGANISER_COOKIE = "calibd_crowd", "calibd_organiser"
ORGANISER_SESSION_LIFETIME = 12 * HOUR
FAILURE_WINDOW = HOUR // 4
# One address cannot lock a participant out, and many addresses together still get few guesses.
MAX_FAILURES_PER_USERNAME_AND_ADDRESS, MAX_FAILURES_PER_USERNAME, MAX_FAILURES_PER_ADDRESS = 10, 50, 100
NOT_LOGGED_IN = "You are not logged in, or your login has expired."

_HEADERS = frozendict(
    {
        "Cache-Control": "no-store",
        "Content-Security-Policy": CONTENT_SECURITY_POLICY,
        "Referrer-Policy": "same-origin",
        "X-Content-Type-Options": "nosniff",
    }
)

type Handler = Callable[[CrowdRequest], Awaitable[Response]]


class CrowdServer:
    """The queues and limits that all crowds share."""

    def __init__(self, service: Service, executor: QueryExecutor) -> None:
        self.service, self.executor = service, executor
        # One hash at a time bounds Argon2's memory and leaves the other cores to submissions.
        self.password_queue = BoundedQueue(max_running=1, max_waiting=250)
        # Writers queue here rather than in the thread pool, which a locked database would exhaust.
        self.write_queue = BoundedQueue(max_running=1, max_waiting=2000)
        self.read_queue = BoundedQueue(max_running=2, max_waiting=2000)
        self.round_queue = BoundedQueue(max_running=1, max_waiting=2000)  # a whole crowd may come at once
        self.failures, self.signups = RateLimiter(FAILURE_WINDOW), RateLimiter(HOUR)

    async def handle(self, handler: Handler, http: Request) -> Response:
        name, service = http.path_params["name"], self.service
        settings = service.config.sources.get(name)
        if not isinstance(settings, Source):
            raise HTTPException(404, "There is no crowd of that name.")
        request = CrowdRequest(self, http, Crowd(name, settings, service.database, service.clock))
        try:
            with translate_errors():
                if http.method == "POST":
                    await request.receive_body()
                response = await handler(request)
        except CrowdError as error:
            response = request.render_error(str(error), error.status)
        except HTTPException as error:
            response = request.render_error(error.detail, error.status_code)
            response.headers.update(error.headers or {})
        for header, value in _HEADERS.items():
            response.headers.setdefault(header, value)
        return response


@dataclass
class CrowdRequest:
    server: CrowdServer
    http: Request
    crowd: Crowd
    account: Account | None = None  # set by `identify`
    body: bytes = b""
    received_at: int = 0

    @cached_property
    def token(self) -> str:
        """The session's token. A visitor gets one too, which opens no session but keys the CSRF token."""
        return self.http.cookies.get(SESSION_COOKIE) or secrets.token_urlsafe(32)

    @property
    def csrf_token(self) -> str:
        return hashlib.sha256(f"csrf {self.token}".encode()).hexdigest()

    @property
    def address(self) -> str:
        return self.http.client.host if self.http.client else ""

    @property
    def is_api(self) -> bool:
        return self.http.url.path.rpartition("/")[2].endswith(".json")

    @cached_property
    def form(self) -> dict[str, str]:
        return dict(parse_qsl(self.body.decode(errors="replace")))

    def get_field(self, name: str) -> str:
        return self.form.get(name, "")

    def get_parameter(self, name: str) -> str:
        return self.http.query_params.get(name, "")

    async def receive_body(self) -> None:
        """Read the body, which the route limits in size, and refuse a request that another site made."""
        try:
            async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
                self.body = await self.http.body()
        except TimeoutError, ClientDisconnect:
            raise CrowdError(f"The request did not arrive within {BODY_TIMEOUT_SECONDS} s.", 408) from None
        self.received_at = self.crowd.clock()  # after the last byte, so that a slow client cannot backdate
        headers = self.http.headers
        sent_token = headers.get("x-csrf-token") or self.get_field("csrf_token")
        is_same_origin = headers.get("sec-fetch-site", "same-origin") == "same-origin"
        if not (is_same_origin and hmac.compare_digest(sent_token.encode(), self.csrf_token.encode())):
            raise CrowdError("This page has expired, and nothing was changed. Reload it, and try again.", 403)

    async def identify(self) -> Account | None:
        def find_account() -> Account | None:
            with self.crowd.database.read() as sql:
                return accounts.find_session_account(sql, self.crowd, self.token)

        self.account = await self.server.read_queue.run(find_account)
        return self.account

    async def require_account(self) -> Account:
        if (account := await self.identify()) is None:
            raise CrowdError(NOT_LOGGED_IN, 401)
        return account

    @contextmanager
    def limit_failures(self, username: str | None) -> Iterator[None]:
        """Refuse after too many failed guesses, and count one if the block raises a 401 or 403."""
        limits: dict[Hashable, int] = {(self.crowd.name, self.address): MAX_FAILURES_PER_ADDRESS}
        if username is not None:
            key = hash(accounts.normalize_username(username))
            limits[self.crowd.name, key, self.address] = MAX_FAILURES_PER_USERNAME_AND_ADDRESS
            limits[self.crowd.name, key] = MAX_FAILURES_PER_USERNAME
        self.server.failures.check_limits(limits, self.crowd.clock())
        try:
            yield
        except CrowdError as error:
            if error.status in (401, 403):
                self.server.failures.record_attempt(limits, self.crowd.clock())
            raise

    async def run_password_check[T](self, username: str | None, function: Callable[[], T]) -> T:
        """Run `function` under `limit_failures`. The queue is serial, so concurrent guesses count too."""

        def run_limited() -> T:
            with self.limit_failures(username):
                return function()

        return await self.server.password_queue.run(run_limited)

    def is_write_token(self, token: str) -> bool:
        expected = self.server.service.config.write_token
        return expected is not None and hmac.compare_digest(
            token.encode(), expected.get_secret_value().encode()
        )

    def sign_organiser_session(self, expires_at: str) -> str | None:
        """Return the organiser's cookie. It is keyed by `write_token`, so a new token ends every session."""
        if (key := self.server.service.config.write_token) is None:
            return None
        message = f"organiser {self.crowd.name} {expires_at}".encode()
        return f"{expires_at}.{hmac.new(key.get_secret_value().encode(), message, 'sha256').hexdigest()}"

    @property
    def is_organiser(self) -> bool:
        cookie = self.http.cookies.get(ORGANISER_COOKIE, "")
        expires_at = cookie.partition(".")[0]
        expected = self.sign_organiser_session(expires_at)
        is_signed = expected is not None and hmac.compare_digest(cookie.encode(), expected.encode())
        return is_signed and int(expires_at) > self.crowd.clock()

    def set_cookie(self, response: Response, name: str, value: str, lifetime: int) -> Response:
        """Without a path, a cookie is sent only to this crowd's directory, under any proxy prefix."""
        is_secure = self.http.url.scheme == "https" or self.server.service.config.base_url.startswith(
            "https:"
        )
        response.set_cookie(
            name, value, lifetime // SECOND, path=None, secure=is_secure, httponly=True, samesite="lax"
        )
        return response

    def redirect_with_session(self, token: str, location: str = "./") -> Response:
        return self.set_cookie(
            RedirectResponse(location, 303), SESSION_COOKIE, token, accounts.SESSION_LIFETIME
        )

    def render(self, template: str, status: int = 200, **values: Any) -> Response:
        common = {"crowd": self.crowd, "account": self.account, "is_organiser": self.is_organiser}
        values = {"error": None, "notice": None, "csrf_token": self.csrf_token, **common, **values}
        response = HTMLResponse(render_page(template, **values), status)
        if SESSION_COOKIE not in self.http.cookies:
            self.set_cookie(response, SESSION_COOKIE, self.token, accounts.SESSION_LIFETIME)
        return response

    async def render_large(self, template: str, **values: Any) -> Response:
        """Render off the event loop."""
        return await run_in_threadpool(partial(self.render, template, **values))

    def render_error(self, message: str, status: int) -> Response:
        if self.is_api:
            return JSONResponse({"detail": message}, status)
        return self.render("login" if status == 401 else "refusal", status, error=message, form={})
