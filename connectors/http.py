"""The shared HTTP client: rate limiting, retries, redirects, JSON limits and redacted errors."""

import json
import random
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any, NoReturn
from urllib.parse import urljoin, urlsplit

import requests

from calibd.connectors.base import RETRY_LISTENER, HttpSettings, ShapeError, ShutdownRequested, SourceError
from calibd.connectors.json_fields import exceeds_depth
from calibd.connectors.transport import HttpResponse, TransientConnectionError, Transport, redact_url
from calibd.store.times import SECOND

MAX_BYTES = 64 * 2**20  # after decompression
MAX_NESTING = 400
# Once parsed, the smallest JSON values take twenty times their size in memory.
MAX_VALUES, MAX_CONTAINERS = 6_000_000, 1_000_000
MAX_REDIRECTS = 5
MAX_ATTEMPTS = 6
MAX_DELAY_SECONDS = 120.0  # a longer Retry-After fails the poll
MAX_RETRY_AFTER = 3600.0
MAX_CLOCK_ERROR = 86_400

_STATUS_HINTS = frozendict(
    {
        400: "The API may have changed; check the source's settings.",
        401: "Check the source's token.",
        403: "Check the source's token and its permissions, and that the platform serves your region.",
        404: "Check the source's url.",
        410: "The platform has retired this address. Set the source's url to its successor, "
        "or upgrade calibd.",
        451: "The platform does not serve your region.",
        429: "Lower requests_per_minute if this keeps happening.",
    }
)
_TRANSIENT_HINT = "The next poll will try again."
_PERMANENT_HINT = "A retry will not help. Check the source's url and settings, or upgrade calibd."


class HttpError(SourceError):
    """The platform responded with an error status. `detail` is the redacted start of the body."""

    def __init__(self, message: str, status: int, detail: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.detail = detail

    @property
    def rejects_argument(self) -> bool:
        """Whether the status can mean that one id or name in the request is invalid."""
        return self.status in (400, 404, 414, 422)


def is_transient_status(status: int) -> bool:
    return status in (408, 425, 429) or (status >= 500 and status not in (501, 505))


class HttpClient:
    """Reads JSON from one origin. Not thread-safe.

    `auth` holds secret headers, such as `{"Authorization": "Token ..."}`, and `secret_params` secret query
    parameters. `url` overrides `settings.url`, for a platform's second host. `settings.timeout` bounds the
    total duration of each attempt. `status_hints` overrides the advice in the error message for a status.
    """

    def __init__(
        self,
        settings: HttpSettings,
        stop: threading.Event,
        *,
        auth: Mapping[str, str] | None = None,
        secret_params: Mapping[str, str] = frozendict(),
        url: str | None = None,
        max_bytes: int = MAX_BYTES,
        status_hints: Mapping[int, str] = frozendict(),
    ) -> None:
        self._status_hints = {**_STATUS_HINTS, **status_hints}
        self._url = (url or settings.url).rstrip("/")
        self._stop = stop
        self._auth, self._secret_params = dict(auth or {}), secret_params
        self._request_interval = 60 / settings.requests_per_minute
        # A 2 s exponential backoff outlasts a per-minute rate limit. Scale it for faster and slower rates.
        self._initial_backoff = max(min(2.0, 100 * self._request_interval), 2.5 * self._request_interval)
        self._next_request_at = 0.0
        self._transport = Transport(stop, settings.timeout / SECOND, max_bytes)

    def get(self, path: str, params: Mapping[str, Any] | None = None, *, retry: bool = True) -> Any:
        """Return the JSON at `path`, which may be a same-origin URL.

        In `params`, a list repeats its parameter and None omits it.
        """
        return self._request("GET", path, params, None, retry)

    def post(self, path: str, body: object, *, retry: bool = True) -> Any:
        """Return the JSON response to a read-only POST, which is retried like a GET."""
        return self._request("POST", path, None, body, retry)

    def _request(
        self, method: str, path: str, params: Mapping[str, Any] | None, body: object, retry: bool
    ) -> Any:
        url = path if path.startswith(("http://", "https://")) else self._url + path
        params = {**(params or {}), **self._secret_params}
        request = requests.Request(method, url, params=params, json=body, auth=self._add_auth_headers)
        for retry_count in range(MAX_ATTEMPTS):
            try:
                response = self._send_following_redirects(request)
            except TransientConnectionError as connection_error:
                failure: SourceError = connection_error
                retry_after_seconds = None
            else:
                if 200 <= response.status < 300:
                    if retry_count:
                        RETRY_LISTENER.get()(None)
                    _check_clock(response.headers.get("Date"), redact_url(url))
                    return _decode_json(response.body, redact_url(url))
                failure = self._build_http_error(url, response)
                if not is_transient_status(response.status):
                    break
                retry_after_seconds = parse_retry_after(response.headers.get("Retry-After"), time.time())
            if retry_after_seconds:
                self._delay_next_request(retry_after_seconds)
            if not retry or retry_count == MAX_ATTEMPTS - 1 or (retry_after_seconds or 0) > MAX_DELAY_SECONDS:
                break
            RETRY_LISTENER.get()(str(failure))
            self._delay_next_request(
                retry_after_seconds
                or min(self._initial_backoff * 2**retry_count * random.uniform(1, 1.25), MAX_DELAY_SECONDS)
            )
        raise failure

    def _add_auth_headers(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        """Add the secret headers. Always pass this as `auth=`, or requests sends credentials from .netrc."""
        if not all(value.isascii() and value.isprintable() for value in self._auth.values()):
            raise SourceError("The token holds a line break or a non-ASCII character. Copy it again.")
        request.headers.update(self._auth)
        return request

    def _send_following_redirects(self, request: requests.Request) -> HttpResponse:
        try:
            prepared = self._transport.prepare(request)
            origin = _get_origin(self._transport.prepare(requests.Request("GET", self._url)).url or "")
            for _ in range(MAX_REDIRECTS + 1):
                url = prepared.url or ""
                if _get_origin(url) != origin:
                    raise SourceError(
                        f"{redact_url(self._url)} pointed to another site, {redact_url(url)}, which "
                        "calibd does not follow. If the platform has moved, change the source's url."
                    )
                self._wait_for_rate_limit()
                response = self._transport.send(prepared)
                if not (300 <= response.status < 400 and "Location" in response.headers):
                    return response
                prepared.prepare_url(urljoin(url, response.headers["Location"]), None)
        except ValueError:
            raise SourceError("The source's url, or one it pointed to, is not valid. Check url.") from None
        raise SourceError(f"{redact_url(request.url)} redirects in circles. Check the source's url.")

    def _delay_next_request(self, seconds: float) -> None:
        self._next_request_at = max(self._next_request_at, time.monotonic() + seconds)

    def _wait_for_rate_limit(self) -> None:
        delay = self._next_request_at - time.monotonic()
        if delay > max(MAX_DELAY_SECONDS, self._request_interval):
            message = f"{redact_url(self._url)} asked for a pause that lasts another {delay:.0f} s."
            raise HttpError(f"{message} {_STATUS_HINTS[429]}", 429)
        if self._stop.wait(max(delay, 0)):
            raise ShutdownRequested
        self._delay_next_request(self._request_interval)

    def _build_http_error(self, url: str, response: HttpResponse) -> HttpError:
        text = response.body[:4096].decode(errors="replace")
        for value in (*self._auth.values(), *self._secret_params.values()):
            for secret in value.split()[-1:]:
                text = text.replace(secret, "[redacted]")
        is_html = text.lstrip().startswith("<")
        detail = "" if is_html else "".join(filter(str.isprintable, " ".join(text.split())))[:300]
        detail_suffix = f" ({detail})" if detail else ""
        hint = self._status_hints.get(
            response.status, _TRANSIENT_HINT if is_transient_status(response.status) else _PERMANENT_HINT
        )
        return HttpError(
            f"{redact_url(url)} answered {response.status}{detail_suffix}. {hint}", response.status, detail
        )


def _check_clock(date: str | None, display_url: str) -> None:
    """Raise `SourceError` if the local clock is far from `date`: live prices would get wrong times."""
    with suppress(ValueError, OverflowError):
        if (server_date := parsedate_tz(date)) and abs(
            clock_error := time.time() - mktime_tz(server_date)
        ) > MAX_CLOCK_ERROR:
            raise SourceError(
                f"This machine's clock is {clock_error / 86_400:+,.1f} days off that of "
                f"{display_url}. Set the clock."
            )


def parse_retry_after(header: str | None, now: float) -> float | None:
    """Return the seconds in a `Retry-After` header (a number or a date), or None if it is invalid."""
    try:
        date = parsedate_tz(header)
        seconds = mktime_tz(date) - now if date else float(header or "")
    except ValueError, OverflowError:
        return None
    return min(seconds, MAX_RETRY_AFTER) if seconds >= 0 else None


def _get_origin(url: str) -> tuple[str, str | None, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


def _reject_constant(name: str) -> NoReturn:
    raise ValueError(f"it holds {name}")


def _decode_json(body: bytes, display_url: str) -> Any:
    if body.count(b",") > MAX_VALUES or body.count(b"[") + body.count(b"{") > MAX_CONTAINERS:
        raise ShapeError(f"{display_url} sent JSON with millions of values. Check the source's url.")
    nesting_error = ShapeError(
        f"{display_url} sent JSON nested over {MAX_NESTING} deep. Check the source's url."
    )
    try:
        value = json.loads(body, parse_constant=_reject_constant)
    except RecursionError:
        raise nesting_error from None
    except ValueError as error:
        reason = "it is a web page" if body.lstrip().startswith(b"<") else error
        raise ShapeError(
            f"The reply from {display_url} is not JSON: {reason}. Check the source's url and any proxy."
        ) from None
    if exceeds_depth(value, MAX_NESTING):
        raise nesting_error
    return value
