"""The connector interface: settings, the poll request and errors."""

import hashlib
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Protocol

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo

from calibd.store.records import Cursor, Page
from calibd.store.times import DAY, HOUR, SECOND

_MICROSECONDS_PER_UNIT = frozendict(s=SECOND, m=60 * SECOND, h=HOUR, d=DAY, w=7 * DAY)


# Called with the error of an attempt that will be retried, and with None once a retry succeeds.
RETRY_LISTENER = ContextVar[Callable[[str | None], None]]("retry_listener", default=lambda _: None)


class SourceError(Exception):
    """A source could not be read. The message names the cause and the remedy, and holds no secret."""


class ShapeError(SourceError):
    """A response does not have the structure that the platform is known to send."""


class ShutdownRequested(Exception):
    """The daemon is shutting down."""


def parse_duration(text: object) -> int:
    """Return the microseconds in a duration such as "90s", "5m", "1.5h", "30d" or "2w"."""
    match = re.fullmatch(r"(\d{1,5}(?:\.\d+)?) ?([smhdw])", text) if isinstance(text, str) else None
    if not match:
        raise ValueError('expected a duration such as "30s", "5m", "12h", "30d" or "2w"')
    return round(float(match[1]) * _MICROSECONDS_PER_UNIT[match[2]])


def resolve_config_path(path: Path, info: ValidationInfo) -> Path:
    """Resolve `path` against the config file's directory, which the validation context holds."""
    directory: Path = (info.context or {}).get("config_directory", Path())
    if "\0" in str(path):
        raise ValueError("a path cannot hold a NUL")
    try:
        return directory / path.expanduser()
    except RuntimeError:
        raise ValueError("~ names no home directory here; write the path in full") from None


Duration = Annotated[int, BeforeValidator(parse_duration)]
Interval = Annotated[Duration, Field(gt=0)]
ConfigPath = Annotated[Path, AfterValidator(resolve_config_path)]


class StoredFacts(Protocol):
    """What the reader of a table needs to know of its source's stored facts."""

    def load_axes(self, questions: Sequence[str]) -> list[tuple[str, dict[str, Any], bool]]:
        """Return each question and axis that have a forecast, and whether the question asks for a date."""

    def load_forecasts(self, questions: Sequence[str]) -> list[tuple[str, str, int, float | None]]:
        """Return the question, forecaster key, time and probability of each forecast on `questions`."""


@dataclass(frozen=True)
class PollRequest:
    """The inputs of one poll. Ids are the `question` keys that this source has stored."""

    now: Callable[[], int]
    cursor: Cursor = field(default_factory=dict)
    known_ids: Set[str] = frozenset()
    open_ids: Sequence[str] = ()  # unresolved questions
    # resolved questions: the latest, and a rotating share of the rest
    recheck_ids: Sequence[str] = ()
    # In a sweep, the connector quotes every open question or withdraws its quote, because a finished sweep
    # counts as an observation of every current price. Between sweeps it quotes only new questions.
    sweep: bool = True
    # once it returns False, a backfill pauses until the next poll
    has_time: Callable[[], bool] = lambda: True
    stored: StoredFacts | None = None


class Connector(Protocol):
    def poll(self, request: PollRequest) -> Iterator[Page]:
        """Yield pages of new records. The caller commits each page before it requests the next."""

    def check(self) -> str:
        """Query the source once and return a summary, or raise `SourceError`."""


def get_cache_directory() -> Path:
    """Return calibd's cache directory. systemd sets a service's in CACHE_DIRECTORY."""
    if systemd_directories := os.environ.get("CACHE_DIRECTORY"):
        return Path(systemd_directories.split(":")[0])
    return Path(os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser()) / "calibd"


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)


class SourceSettings(Settings):
    """A `[sources.NAME]` table. Each connector module has a subclass named `Source`."""

    example: ClassVar[str] = ""  # the table's commented body, for `calibd init`

    kind: str
    every: Interval = 300 * SECOND
    publication_lag: Duration = 0

    @property
    def price_step(self) -> int | None:
        """The scheduled interval between sweeps, or None if the source has no live quotes."""
        return None

    def link_sources(self, sources: Mapping[str, SourceSettings]) -> None:
        """Resolve the references to the other `sources`, or raise `ValueError`."""

    def connect(self, stop: threading.Event) -> Connector:
        """Create the connector without any I/O. Setting `stop` interrupts it promptly."""
        raise NotImplementedError


class HttpSettings(SourceSettings):
    url: str = Field(pattern=r"^https?://[^/\s]+")
    requests_per_minute: float = Field(gt=0)
    timeout: Interval = 60 * SECOND


class MarketSettings(HttpSettings):
    since: Duration = 90 * DAY
    tags: tuple[str, ...] = ()
    watchlist: tuple[str, ...] = ()
    max_questions: int = Field(default=2000, ge=0)
    price_every: Interval = HOUR

    @property
    def price_step(self) -> int:
        return max(self.every, self.price_every)

    def hash_fields(self, fields: set[str]) -> str:
        """Return a hash of `fields`, which a cursor stores to detect a change in them."""
        return hashlib.sha256(self.model_dump_json(include=fields).encode()).hexdigest()[:12]
