"""The `sql` source: poll queries on the user's own database, and read their rows as a file's."""

import hashlib
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field, PrivateAttr, SecretStr

from calibd.connectors.base import Interval, PollRequest, SourceError, SourceSettings
from calibd.connectors.files.columns import describe_mapping
from calibd.connectors.files.options import FileOptions, quote_value, quote_values
from calibd.connectors.sql.changes import ChangeTracker
from calibd.connectors.sql.connection import DEFAULT_TIMEOUT, open_read_only
from calibd.connectors.sql.query import Query
from calibd.store.records import Page
from calibd.store.times import DAY


class Source(FileOptions, SourceSettings):
    example: ClassVar[str] = """\
url = "sqlite:///predictions.db"  # any SQLAlchemy URL, such as "postgresql://USER:${PASSWORD}@HOST/NAME"
query = "SELECT * FROM predictions"    # with a file's columns: question, probability, forecast_at, ...
# cursor_column = "updated_at"    # grows with each new row, so that a poll reads only what changed
"""

    url: SecretStr
    query: str = Field(min_length=1)
    outcome_query: str | None = Field(default=None, min_length=1)
    cursor_column: str | None = None
    rescan: Interval = DAY
    timeout: Interval = DEFAULT_TIMEOUT
    _name: str = PrivateAttr("sql")
    _config_directory: Path = PrivateAttr(Path())

    def model_post_init(self, context: Any, /) -> None:
        self._name = (context or {}).get("name", self._name)
        self._config_directory = (context or {}).get("config_directory", self._config_directory)

    def connect(self, stop: threading.Event) -> SqlConnector:
        return SqlConnector(self, self._name, self._config_directory, stop)


class SqlConnector:
    def __init__(self, settings: Source, name: str, config_directory: Path, stop: threading.Event) -> None:
        self._settings, self._name, self._config_directory, self._stop = (
            settings,
            name,
            config_directory,
            stop,
        )
        fields = {*FileOptions.model_fields, "url", "query", "outcome_query", "cursor_column"}
        identity = settings.model_dump_json(include=fields)  # the URL is masked in it
        self._digest = hashlib.sha256(identity.encode()).hexdigest()[:12]

    def check(self) -> str:
        return " ".join(
            f"Columns of the {query.label}: {describe_mapping(query.headers_by_field)}."
            for query in self._iter_queries()
        )

    def poll(self, request: PollRequest) -> Iterator[Page]:
        cursor, now = request.cursor, request.now()
        scanned_at = cursor.get("scanned_at")
        is_full_scan = (
            cursor.get("digest") != self._digest
            or not 0 <= now - cursor["scanned_at"] < self._settings.rescan
        )
        states: dict[str, Any] = {}
        for query in self._iter_queries():
            conditions = None
            if self._settings.cursor_column in query.layout.headers:
                tracker = ChangeTracker(query, str(self._settings.cursor_column))
                conditions, states[query.label] = tracker.find_changes(
                    None if is_full_scan else cursor["queries"].get(query.label)
                )
            # As with a file, only the first reading is dated by its own times.
            for contents in query.iter_batches(self._name, request.now, conditions, stored=request.stored):
                if scanned_at is None:
                    contents.require_usable_rows()
                yield from contents.iter_pages(attested=scanned_at is None)
        yield Page(
            cursor={
                "digest": self._digest,
                "scanned_at": now if is_full_scan else scanned_at,
                "queries": states,
            }
        )

    def _iter_queries(self) -> Iterator[Query]:
        settings = self._settings
        url = settings.url.get_secret_value()
        with open_read_only(url, self._config_directory, settings.timeout, self._stop) as session:
            is_shared = settings.outcome_query is not None
            query = Query(session, settings.query, "query", settings, is_shared=is_shared)
            if settings.cursor_column and settings.cursor_column not in query.layout.headers:
                raise SourceError(
                    f"cursor_column: the query has no column {quote_value(settings.cursor_column)}. "
                    f"The columns are {quote_values(query.layout.headers)}."
                )
            yield query
            if settings.outcome_query:
                yield Query(session, settings.outcome_query, "outcome_query", settings, is_shared=True)
