"""Open a database, migrate its schema, and provide transactions."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from calibd.store.connection.database_url import parse_sqlite_path
from calibd.store.connection.sql import Sql
from calibd.store.connection.sqlite import SqliteConnections
from calibd.store.connection.write_lock import WriteLock
from calibd.store.errors import MissingStoreError, StoreError

# SQLAlchemy and Alembic are slow to import, and a SQLite store in the current format needs neither.
lazy from calibd.store.connection.postgres import PostgresConnections
lazy from calibd.store.migrations import open_connection, upgrade_schema

SCHEMA_VERSION = "0003"


class Database:
    """A store in a SQLite file or at a `postgresql://` URL. Thread-safe."""

    def __init__(self, location: str, *, create: bool = True) -> None:
        path = parse_sqlite_path(location)
        self.postgres = path is None
        self.path = path and path.resolve()
        self._connections: SqliteConnections | PostgresConnections
        if self.path:
            self._connections = SqliteConnections(self.path, create=create)
        else:
            self._connections = PostgresConnections(location)
        self.name = self._connections.name
        self.write_lock = WriteLock(self.name, self.path)
        try:
            self._migrate(create=create)
        except StoreError:
            self._connections.close(checkpoint=False)  # the file may be another program's
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close without blocking. The last SQLite connection checkpoints only if no writer is active."""
        if self.postgres:
            self._connections.close(checkpoint=False)
            return
        with self.write_lock.try_lock_file() as is_acquired:
            self._connections.close(checkpoint=is_acquired)

    @contextmanager
    def read(self) -> Iterator[Sql]:
        """Open a read transaction on one consistent snapshot.

        End it before any long computation, because an open reader blocks checkpoints.
        """
        begin = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY" if self.postgres else "BEGIN"
        with self.connect() as sql:
            sql.execute(begin)
            yield sql
            sql.execute("COMMIT")

    @contextmanager
    def write(self) -> Iterator[Sql]:
        """Open a write transaction. It excludes the writers of all processes, which orders the batches."""
        with self.write_lock.lock_file(), self.connect() as sql, self.write_lock.run_transaction(sql):
            yield sql

    @contextmanager
    def connect(self, *, reusable: bool = True) -> Iterator[Sql]:
        """Yield a connection in autocommit mode. A transaction left open on it is rolled back."""
        with self.translate_errors(), self._connections.acquire(reusable=reusable) as connection:
            yield Sql(connection, postgres=self.postgres)

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Re-raise driver errors as `StoreError`."""
        try:
            yield
        except self._connections.errors as error:
            cause = " ".join(str(getattr(error, "orig", error)).split())
            raise StoreError(f"cannot use the database {self.name}: {cause}") from error

    def _migrate(self, *, create: bool) -> None:
        with self.read() as sql:
            if self._read_schema_version(sql, create=create) == SCHEMA_VERSION:
                return

        if not self.postgres:
            with self.write_lock.lock_file(), self.connect() as sql:
                sql.execute("PRAGMA page_size = 8192")  # a 201-point CDF then needs no overflow page
                sql.fetch_rows("PRAGMA journal_mode = WAL")
        with (
            self.write_lock.lock_file(),
            self.translate_errors(),
            open_connection(self._connections.engine) as connection,
            self.write_lock.run_transaction(
                Sql(connection.connection.driver_connection, postgres=self.postgres)
            ),
        ):
            upgrade_schema(connection, self.name)

    def _read_schema_version(self, sql: Sql, *, create: bool) -> str | None:
        """Return the schema version, or None if calibd's tables are absent and may be created.

        Raises `StoreError` if they are absent and may not be created.
        """
        tables = sql.list_tables()
        if {"alembic_version", "batches", "question_versions"} <= tables:
            return str(sql.fetch_value("SELECT version_num FROM alembic_version"))
        # A PostgreSQL schema may be shared, but not Alembic's version table.
        if "alembic_version" in tables or (tables and not self.postgres):
            raise StoreError(
                f"{self.name} is another program's database, and was not changed. "
                "Name a calibd database or a new one with --db"
            )
        if not create:
            raise MissingStoreError(
                f"{self.name} has no calibd tables. Name another database with --db, "
                "or create them with `calibd import` or `calibd run`"
            )
        return None
