"""Notification sinks. A sink only sends, and classifies its failures. Its URL is a secret."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import override
from urllib.parse import urlsplit

lazy import requests

from calibd.alerts.delivery.deadline import call_with_deadline
from calibd.alerts.delivery.messages import compose_message
from calibd.store.alerts import Event
lazy from calibd.alerts.delivery.apprise_sinks import make_apprise_sink

TIMEOUT_SECONDS = 15
# These statuses mean that the message is invalid. Others, such as 401, may be fixed at the destination.
REFUSAL_STATUSES = (400, 413, 414, 415, 422)
AMBIGUOUS_STATUS = 400  # PagerDuty and others also answer this to a wrong key
TRANSIENT_STATUSES = (408, 429, 502, 503, 504)  # never caused by the message


class SinkError(Exception):
    """A failed send: caused by the message if `is_permanent`, not if `is_transient`, otherwise unknown.

    If `is_ambiguous`, `is_permanent` holds only if the destination accepts other messages.
    """

    def __init__(
        self,
        message: str,
        *,
        is_permanent: bool = False,
        is_transient: bool = False,
        is_ambiguous: bool = False,
    ) -> None:
        super().__init__(message)
        self.is_permanent, self.is_transient, self.is_ambiguous = is_permanent, is_transient, is_ambiguous


class Sink:
    opens_incidents = False  # if true, each incident is sent as a separate message

    def accepts(self, event: Event) -> bool:
        """Return whether `send` makes a request for `event`, instead of dropping it."""
        return True

    def send(self, events: Sequence[Event]) -> None:
        """Send `events` as one message within `TIMEOUT_SECONDS`, or raise `SinkError`."""
        try:
            call_with_deadline(partial(self._send_blocking, events), TIMEOUT_SECONDS)
        except TimeoutError:
            raise SinkError(
                f"no complete reply came within {TIMEOUT_SECONDS:g} s", is_transient=True
            ) from None

    def _send_blocking(self, events: Sequence[Event]) -> None:
        raise NotImplementedError


class WebhookSink(Sink):
    def __init__(self, url: str) -> None:
        self._url = url

    @override
    def _send_blocking(self, events: Sequence[Event]) -> None:
        title, body = compose_message(events)
        post_json(self._url, {"title": title, "text": body, "alerts": list(events)}, "the webhook")


def make_sink(url: str) -> Sink:
    """Return an Apprise sink if Apprise handles `url`, and a webhook for any other http(s) URL."""
    if sink := make_apprise_sink(url):
        return sink
    if re.match(r"https?://[^/\s]+", url):
        return WebhookSink(url)
    raise SinkError("expected an Apprise URL, such as slack://... or mailto://..., or an http(s) webhook")


def post_json(url: str, payload: object, recipient: str, headers: Mapping[str, str] = frozendict()) -> None:
    """POST `payload`, or raise `SinkError`. Its message names `recipient`, and never the secret `url`."""
    try:
        # Without `auth`, an entry in .netrc would add or replace credentials.
        auth = requests.utils.get_auth_from_url(url) if urlsplit(url).username else lambda request: request
        hooks = {
            "response": lambda response, **_: response.close()
        }  # the body is never needed, and may be huge
        response = requests.post(
            url,
            json=payload,
            headers=dict(headers),
            auth=auth,
            hooks=hooks,
            timeout=TIMEOUT_SECONDS + 1,
            stream=True,
            allow_redirects=False,
        )
    except (requests.RequestException, ValueError) as error:
        raise SinkError(
            f"{recipient} could not be reached ({type(error).__name__})", is_transient=True
        ) from None
    if not 200 <= (status := response.status_code) < 300:
        raise SinkError(
            f"{recipient} answered {status}",
            is_permanent=status in REFUSAL_STATUSES,
            is_transient=status in TRANSIENT_STATUSES,
            is_ambiguous=status == AMBIGUOUS_STATUS,
        )
