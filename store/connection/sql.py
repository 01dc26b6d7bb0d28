"""Execute statements in the same way on SQLite and PostgreSQL. Bulk data bypasses ORM objects."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

lazy import numpy as np
lazy import pandas as pd
lazy import pyarrow as pa
lazy from pyarrow import csv

_ARROW_TYPES = frozendict({int: "int64", float: "float64", str: "string", bytes: "binary", bool: "int8"})
_PYTHON_TYPES = frozendict[str, type](
    double=float, text=str, blob=bytes, bytea=bytes, boolean=bool
)  # default: int
_FETCH_ROWS = 50_000
_ROWS_PER_STATEMENT = 500  # twice as fast in SQLite as one row per statement


def to_python_values(column: Any) -> list[Any]:
    """Return a series as a list of Python values, with None for missing values."""
    return list((column.to_numpy(dtype=object, na_value=None) if column.hasnans else column).tolist())


class ColumnInfo(NamedTuple):
    kind: type
    nullable: bool


_COLUMN_CACHE: dict[str, dict[str, ColumnInfo]] = {}  # by table; every open store has the same schema


def _format_id_array(parameter: object) -> object:
    """Format a list of integers as an array literal, and return other parameters unchanged.

    PostgreSQL gives a literal the column's type. It compares an array of another type in quadratic time.
    """
    if isinstance(parameter, list) and parameter and isinstance(parameter[0], int):
        return f"{{{json.dumps(parameter)[1:-1]}}}"
    return parameter


class Sql:
    """A connection wrapper. Statements use `?` for parameters; `IN ?` takes a list of any length."""

    def __init__(self, connection: Any, *, postgres: bool, prefix: str = "") -> None:
        self._connection = connection
        self.postgres = postgres
        self.prefix = prefix

    def with_prefix(self, prefix: str) -> Sql:
        """Return a wrapper of the same transaction that prepends `prefix`, a WITH clause, to statements."""
        return Sql(self._connection, postgres=self.postgres, prefix=prefix)

    def execute(self, statement: str, *parameters: object) -> Any:
        cursor, statement = self._connection.cursor(), self.prefix + statement
        if self.postgres:
            statement = statement.replace("IN ?", "= ANY(?)").replace("?", "%s")
            return cursor.execute(statement, list(map(_format_id_array, parameters)), binary=True)
        statement = statement.replace("IN ?", "IN (SELECT value FROM json_each(?))")
        return cursor.execute(
            statement,
            [json.dumps(parameter) if isinstance(parameter, list) else parameter for parameter in parameters],
        )

    def execute_script(self, statements: str) -> None:
        """Execute several statements without parameters in one round trip. PostgreSQL only."""
        self._connection.execute(statements)

    def fetch_rows(self, statement: str, *parameters: object) -> list[Any]:
        return list(self.execute(statement, *parameters).fetchall())

    def fetch_value(self, statement: str, *parameters: object) -> Any:
        """Return the first column of the first row, or None if there is no row."""
        rows = self.fetch_rows(statement, *parameters)
        return rows[0][0] if rows else None

    def next_id(self, table: str) -> int:
        return int(self.fetch_value(f"SELECT COALESCE(MAX(id), 0) + 1 FROM {table}"))

    def list_tables(self) -> set[str]:
        """Return the names of the tables and views, except internal ones and Litestream's."""
        statement = "SELECT name FROM sqlite_master WHERE type IN ('table', 'view')"
        if self.postgres:
            statement = """SELECT CAST(relname AS TEXT)
                FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
                WHERE relkind IN ('r', 'p', 'v') AND nspname = ANY(current_schemas(false))"""
        return {
            name for (name,) in self.fetch_rows(statement) if not name.startswith(("sqlite_", "_litestream"))
        }

    def get_columns(self, table: str) -> dict[str, ColumnInfo]:
        """Return the columns of `table`, if it exists. Querying the database avoids importing SQLModel."""
        statement = """SELECT name, type, "notnull" FROM pragma_table_info(?)"""
        if self.postgres:
            statement = """SELECT attname, format_type(atttypid, NULL), attnotnull FROM pg_attribute
                WHERE attrelid = to_regclass(?) AND attnum > 0"""
        return {
            name: ColumnInfo(_PYTHON_TYPES.get(kind.split()[0].lower(), int), not required)
            for name, kind, required in self.fetch_rows(statement, table)
        }

    def get_column_types(self, table: str, columns: Sequence[str]) -> dict[str, type]:
        if table not in _COLUMN_CACHE:
            _COLUMN_CACHE[table] = self.get_columns(table)
        return {name: _COLUMN_CACHE[table][name].kind for name in columns}

    def select(self, table: str, columns: Sequence[str], clause: str, *parameters: object) -> pd.DataFrame:
        """Read `columns` of `table`, whose alias in `clause` is `t`. Nullable integers become `Int64`."""
        types, definitions = self.get_column_types(table, columns), _COLUMN_CACHE[table]
        row_type = pa.struct([(name, _ARROW_TYPES[types[name]]) for name in columns])
        expressions = [
            f'CAST(t."{name}" AS INTEGER)' if types[name] is bool else f't."{name}"' for name in columns
        ]
        cursor = self.execute(f"SELECT {', '.join(expressions)} FROM {table} t {clause}", *parameters)
        chunks = [pa.array(rows, row_type) for rows in iter(lambda: cursor.fetchmany(_FETCH_ROWS), [])]
        result = pa.chunked_array(chunks, row_type).combine_chunks()
        return pd.DataFrame(
            {name: _to_pandas_column(result.field(name), definitions[name]) for name in columns}, copy=False
        )

    def insert(self, table: str, **values: object) -> None:
        self.execute(
            f"INSERT INTO {_format_insert_target(table, values)} VALUES ({','.join('?' * len(values))})",
            *values.values(),
        )

    def insert_frame(self, table: str, frame: pd.DataFrame) -> None:
        """Insert the rows of `frame`, omitting the columns that are entirely null."""
        non_null_columns = {str(name): values for name, values in frame.items() if values.notna().any()}
        if non_null_columns:
            (self._copy_columns if self.postgres else self._insert_columns)(
                _format_insert_target(table, non_null_columns), list(non_null_columns.values())
            )

    def _copy_columns(self, target: str, columns: Sequence[Any]) -> None:
        numeric = all(values.dtype.kind in "if" for values in columns)
        with self._connection.cursor().copy(f"COPY {target} FROM STDIN {'CSV' * numeric}") as copy:
            if numeric:
                text, table = (
                    pa.BufferOutputStream(),
                    pa.table(list(map(pa.array, columns)), [""] * len(columns)),
                )
                csv.write_csv(table, text, csv.WriteOptions(include_header=False))
                copy.write(memoryview(text.getvalue()))
            else:
                for row in zip(*map(to_python_values, columns), strict=True):
                    copy.write_row(row)

    def _insert_columns(self, target: str, columns: Sequence[Any]) -> None:
        """Insert rows in bulk. A constant integer column is inlined in the statement instead of bound."""
        constant_flags = [values.dtype == np.int64 and values.min() == values.max() for values in columns]
        constant_flags[-1] = constant_flags[-1] and not all(constant_flags)
        placeholders = [
            str(values.iloc[0]) if is_constant else "?"
            for values, is_constant in zip(columns, constant_flags, strict=True)
        ]
        row_template = f"({','.join(placeholders)})"
        bound = [
            to_python_values(values)
            for values, is_constant in zip(columns, constant_flags, strict=True)
            if not is_constant
        ]
        parameters: list[Any] = [None] * (len(bound) * len(bound[0]))
        for index, values in enumerate(bound):
            parameters[index :: len(bound)] = values
        cursor, step = self._connection.cursor(), _ROWS_PER_STATEMENT * len(bound)
        bulk_statement = f"INSERT INTO {target} VALUES {','.join([row_template] * _ROWS_PER_STATEMENT)}"
        cursor.executemany(
            bulk_statement,
            (parameters[start : start + step] for start in range(0, len(parameters) - step + 1, step)),
        )
        remaining_starts = range(len(parameters) - len(parameters) % step, len(parameters), len(bound))
        cursor.executemany(
            f"INSERT INTO {target} VALUES {row_template}",
            (parameters[start : start + len(bound)] for start in remaining_starts),
        )


def _to_pandas_column(values: Any, column: ColumnInfo) -> Any:
    if column.kind is str:
        return pd.array(values, dtype="str")
    if column.kind is bytes:
        return pd.Series(values.to_numpy(zero_copy_only=False), dtype=object, copy=False)
    if column.kind is float or (column.kind is int and not column.nullable):
        return values.to_numpy(zero_copy_only=False, writable=True)
    numbers, missing = (
        array.to_numpy(zero_copy_only=False, writable=True)
        for array in (values.fill_null(0), values.is_null())
    )
    return (
        pd.arrays.IntegerArray(numbers, missing)
        if column.kind is int
        else pd.arrays.BooleanArray(numbers > 0, missing)
    )


def _format_insert_target(table: str, columns: Iterable[str]) -> str:
    return f"{table} (" + ", ".join(f'"{name}"' for name in columns) + ")"
