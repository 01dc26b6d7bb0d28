"""Authentication. The config is read on each request, so a reload takes effect immediately."""

import base64
import hmac
import re
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from calibd.daemon.config.models import Config, is_loopback
from calibd.daemon.web.crowd.routes import CROWD_PATH_PREFIX
from calibd.daemon.web.routes import actions, push

HEALTH_PATHS = ("/-/healthy", "/-/ready")

_PUSH_PATHS = {f"/api/v1/{name}" for name in push.MODELS}  # authenticated by each push source's token
_HOST_PATTERN = re.compile(r"(?:\[(?P<v6>[^]]*)\]|(?P<name>[^:]*))(?::\d*)?")
_CHALLENGE_HEADERS = {"WWW-Authenticate": 'Basic realm="calibd", charset="UTF-8"'}
_INVALID_TOKEN_MESSAGE = (
    "Send the config's token as `Authorization: Bearer TOKEN`, or as the password in a browser."
)
_FOREIGN_HOST_MESSAGE = (
    "Without a token, calibd answers only to localhost. To serve another host name, as behind a proxy, "
    "set `token`, or `public = true`."
)


class AuthMiddleware:
    def __init__(self, app: ASGIApp, get_config: Callable[[], Config]) -> None:
        self._app = app
        self._get_config = get_config

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error_response = None if scope["type"] == "lifespan" else _check_access(self._get_config(), scope)
        await (error_response or self._app)(scope, receive, send)


def _check_access(config: Config, scope: Scope) -> JSONResponse | None:
    """Return the 401 or 403 response for a request, or None if the request is allowed."""
    path, headers = scope["path"], Headers(scope=scope)
    if path in HEALTH_PATHS or (path in _PUSH_PATHS | actions.WRITE_PATHS and scope.get("method") == "POST"):
        return None
    if config.token and path.startswith(CROWD_PATH_PREFIX):
        return None  # a crowd has its own logins, which open nothing else
    if config.token:
        is_valid = hmac.compare_digest(_extract_token(headers), config.token.get_secret_value().encode())
        return None if is_valid else JSONResponse({"detail": _INVALID_TOKEN_MESSAGE}, 401, _CHALLENGE_HEADERS)
    # DNS rebinding can resolve a foreign name to 127.0.0.1, but the Host header still has that name.
    if config.public or (
        is_loopback(config.listen.host) and (path == "/metrics" or _has_local_host_header(headers))
    ):
        return None
    return JSONResponse({"detail": _FOREIGN_HOST_MESSAGE}, 403)


def _has_local_host_header(headers: Headers) -> bool:
    host = _HOST_PATTERN.fullmatch(headers.get("host", "localhost"))
    return host is not None and is_loopback(host["v6"] or host["name"] or "")


def _extract_token(headers: Headers) -> bytes:
    scheme, _, credentials = headers.get("authorization", "").encode("latin-1").partition(b" ")
    if scheme.lower() == b"basic":
        try:
            return base64.b64decode(credentials).partition(b":")[2]
        except ValueError:
            return b""
    return credentials.strip() if scheme.lower() == b"bearer" else b""
