"""Push forecasts and outcomes to a running daemon. This module must not import pandas or NumPy."""

import json
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import requests

type Record = Mapping[str, Any]

MAX_BATCH_RECORDS = 1000
MAX_BATCH_BYTES = 1_000_000
_TRANSIENT_STATUSES = frozenset({408, 429, 500, 502, 503, 504})
_MAX_DELAY_SECONDS = 30
# Records that agree in these fields update one another, and a request may hold only one of them.
_IDENTITY_FIELDS = ("question_source", "question", "forecaster", "version", "location", "round", "horizon")


class PushError(Exception):
    """A push failed. The first `stored_count` records were stored; `status` is None without a response."""

    def __init__(self, message: str, status: int | None = None, stored_count: int = 0) -> None:
        super().__init__(message)
        self.status, self.stored_count = status, stored_count


@dataclass
class Receipt:
    """The totals of the daemon's replies. `added` counts new questions, forecasts and resolutions."""

    received: int = 0
    added: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)


class Client:
    """Pushes to the daemon at `url`, as the source that has `token`. Use one for each thread.

    A request that times out after `timeout` seconds, or meets an outage, is sent up to `retries` more times.
    That is safe: a repeated record adds nothing, and no later record is sent in between.
    """

    def __init__(
        self, url: str, token: str, *, timeout: float = 30, retries: int = 5, backoff: float = 0.5
    ) -> None:
        if not url.startswith(("http://", "https://")):
            raise ValueError('url must start with http:// or https://, as in "http://127.0.0.1:29417"')
        if not (token := token.strip()) or not token.isascii() or not token.isprintable():
            raise ValueError("token must be the push source's `token`, in printable ASCII")
        self._url, self._timeout, self._retries, self._backoff = url.rstrip("/"), timeout, retries, backoff
        self._session = requests.Session()
        self._session.headers["Content-Type"] = "application/json"
        self._authorization = f"Bearer {token}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._session.close()

    def push_forecast(self, question: str | int, **fields: Any) -> Receipt:
        """Push one forecast, such as `push_forecast("q1", probability=0.7, due_at="2027-03-01")`."""
        return self.push_forecasts([{"question": question, **fields}])

    def push_outcome(self, question: str | int, outcome: object, **fields: Any) -> Receipt:
        return self.push_outcomes([{"question": question, "outcome": outcome, **fields}])

    def push_forecasts(self, records: Iterable[Record]) -> Receipt:
        """Push any number of forecasts, in order and in as few requests as the limits allow."""
        return self._push("forecasts", records)

    def push_outcomes(self, records: Iterable[Record]) -> Receipt:
        return self._push("resolutions", records)

    def push_questions(self, records: Iterable[Record]) -> Receipt:
        return self._push("questions", records)

    def _push(self, route: str, records: Iterable[Record]) -> Receipt:
        receipt = Receipt()
        try:
            for batch in _iter_batches(records):
                reply = self._post(route, b"[" + b",".join(batch) + b"]")
                receipt.received += len(batch)
                receipt.added.update(reply["added"])
                receipt.notes += [note for note in reply["notes"] if note not in receipt.notes]
        except PushError as error:
            progress = f" The first {receipt.received:,} records were stored, and are not counted here."
            raise PushError(
                str(error) + progress * bool(receipt.received), error.status, receipt.received
            ) from None
        return receipt

    def _post(self, route: str, body: bytes) -> Any:
        for attempt in range(self._retries + 1):
            time.sleep(min(self._backoff * 2 ** (attempt - 1), _MAX_DELAY_SECONDS) if attempt else 0)
            try:
                response = self._session.post(
                    f"{self._url}/api/v1/{route}",
                    body,
                    auth=self._authorize,
                    timeout=self._timeout,
                    allow_redirects=False,
                )
            except requests.RequestException as cause:  # its text has the URL, which may hold a password
                error = PushError(
                    f"calibd did not answer ({type(cause).__name__}). Check url, and the daemon."
                )
                continue
            reply = _decode_reply(response)
            if response.ok and "added" in reply:
                return reply
            detail = reply.get("detail", "This is not calibd's reply. Check url.")
            error = PushError(f"HTTP {response.status_code}: {detail}", response.status_code)
            if response.status_code not in _TRANSIENT_STATUSES:
                break
        raise error

    def _authorize(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        """Passed as `auth=`, because requests would replace a plain header with credentials from .netrc."""
        request.headers["Authorization"] = self._authorization
        return request


def _decode_reply(response: requests.Response) -> Mapping[str, Any]:
    try:
        reply = response.json()
    except ValueError:
        return {}
    return reply if isinstance(reply, dict) else {}


def _iter_batches(records: Iterable[Record]) -> Iterator[list[bytes]]:
    batch: list[bytes] = []
    identities, size = set[tuple[str, ...]](), 0
    for record in records:
        if not isinstance(record, Mapping):
            raise PushError('each record must be a dict. For a DataFrame, pass frame.to_dict("records").')
        try:
            encoded = json.dumps(dict(record), default=_encode_value, allow_nan=False).encode()
        except (TypeError, ValueError) as error:
            raise PushError(
                f"the record for {record.get('question')!r} is not valid JSON: {error}."
            ) from None
        identity = tuple(str(record.get(name)) for name in _IDENTITY_FIELDS)
        is_full = len(batch) == MAX_BATCH_RECORDS or size + len(encoded) > MAX_BATCH_BYTES
        if batch and (is_full or identity in identities):
            yield batch
            batch, identities, size = [], set(), 0
        batch.append(encoded)
        identities.add(identity)
        size += len(encoded) + 1
    if batch:
        yield batch


def _encode_value(value: Any) -> Any:
    """Convert times and NumPy's values, without importing NumPy."""
    for method in ("isoformat", "tolist"):
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError(f"it has a value of type {type(value).__name__}")
