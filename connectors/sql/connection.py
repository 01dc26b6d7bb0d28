"""A read-only connection to the user's database, with a timeout and with errors that hold no password."""

import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import ArgumentError, DBAPIError, NoSuchModuleError

from calibd.connectors.base import ShutdownRequested, SourceError
from calibd.store.times import SECOND

DEFAULT_TIMEOUT = 300 * SECOND
FETCH_ROWS = 10_000
_MAX_CONNECT_SECONDS = 30
_SQLITE_CHECK_INTERVAL = 100_000  # virtual machine instructions


class ReadOnlySession:
    """Runs statements. `timeout` limits the wait for each chunk of rows, not the time spent storing them."""

    def __init__(self, connection: sa.Connection, url: sa.URL, timeout: int, stop: threading.Event) -> None:
        self._connection, self._url, self._timeout, self._stop = connection, url, timeout, stop
        self._deadline = 0.0
        driver_connection = connection.connection.driver_connection
        if isinstance(driver_connection, sqlite3.Connection):
            driver_connection.set_progress_handler(self._should_interrupt, _SQLITE_CHECK_INTERVAL)
        elif connection.dialect.name == "postgresql":
            connection.execution_options(postgresql_readonly=True)
            connection.execute(sa.select(sa.func.set_config("statement_timeout", str(timeout // 1000), True)))

    def _should_interrupt(self) -> bool:
        return self._stop.is_set() or time.monotonic() > self._deadline

    @contextmanager
    def _guard_call(self) -> Iterator[None]:
        self._deadline = time.monotonic() + self._timeout / SECOND
        try:
            yield
        except DBAPIError as error:
            if self._stop.is_set():
                raise ShutdownRequested from None
            if self._should_interrupt():
                raise SourceError(
                    f"the query took over {self._timeout / SECOND:g} s. Add an index, or raise `timeout`."
                ) from None
            raise SourceError(f"the query failed: {_describe_error(error, self._url)}. Correct it.") from None
        if self._stop.is_set():
            raise ShutdownRequested

    def fetch_column_names(self, statement: sa.Select[*tuple[Any, ...]]) -> list[str]:
        with self._guard_call(), self._connection.execute(statement) as result:
            return list(result.keys())

    def fetch_rows(self, statement: sa.Select[*tuple[Any, ...]]) -> list[Sequence[Any]]:
        return [row for rows in self.iter_chunks(statement) for row in rows]

    def iter_chunks(self, statement: sa.Select[*tuple[Any, ...]]) -> Iterator[Sequence[Sequence[Any]]]:
        """Yield the rows in chunks, through a server-side cursor."""
        with self._guard_call():
            result = self._connection.execute(statement.execution_options(yield_per=FETCH_ROWS))
        while True:
            with self._guard_call():
                rows = result.fetchmany(FETCH_ROWS)
            if not rows:
                return
            yield rows


@contextmanager
def open_read_only(
    url: str, directory: Path, timeout: int, stop: threading.Event
) -> Iterator[ReadOnlySession]:
    """Connect to `url`. A SQLite path is relative to `directory`. Nothing is ever committed."""
    try:
        parsed = sa.make_url(url)
        engine = _create_engine(parsed, directory, timeout)
    except NoSuchModuleError, ImportError:
        raise SourceError(
            f"there is no driver for {parsed.drivername}. Install one, such as calibd's `postgres` extra."
        ) from None
    except ArgumentError, ValueError:
        raise SourceError(
            "the URL must be like sqlite:///PATH or postgresql://USER:PASSWORD@HOST:PORT/NAME, "
            "with special characters in the password percent-encoded."
        ) from None
    try:
        with engine.connect() as connection:
            yield ReadOnlySession(connection, parsed, timeout, stop)
    except DBAPIError as error:
        raise SourceError(
            f"the database is unavailable: {_describe_error(error, parsed)}. Check the URL."
        ) from None


def _create_engine(url: sa.URL, directory: Path, timeout: int) -> sa.Engine:
    if "@" in (url.host or "") + (url.database or "") and url.password:
        raise ValueError("part of the password was parsed as the host, which errors would show")
    arguments: dict[str, Any] = {}
    if url.get_backend_name() == "sqlite":
        path = (directory / Path(url.database or "").expanduser()).absolute()
        if not path.is_file():
            raise SourceError(
                f"there is no SQLite file {path}. Write sqlite:///RELATIVE or sqlite:////ABSOLUTE."
            )
        url = url.set(database=path.as_uri(), query={"mode": "ro", "uri": "true"})
    elif url.drivername in ("postgres", "postgresql", "postgresql+psycopg"):
        url = url.set(drivername="postgresql+psycopg")
        seconds = max(1, min(timeout // SECOND, _MAX_CONNECT_SECONDS))
        arguments = {"connect_timeout": seconds, "keepalives_idle": seconds}
    return sa.create_engine(url, poolclass=sa.NullPool, connect_args=arguments)


def _describe_error(error: DBAPIError, url: sa.URL) -> str:
    message = str(error.orig).partition("\n")[0].rstrip(".")
    for password in filter(None, [url.password, *url.normalized_query.get("password", ())]):
        message = message.replace(password, "***")
    return message
