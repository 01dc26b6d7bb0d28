"""Stream the rows of a user's query to the file reader, in batches of whole questions."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import date, datetime
from pathlib import Path
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa
import sqlalchemy as sa

from calibd.connectors.base import SourceError, StoredFacts
from calibd.connectors.files.columns import ColumnMatcher
from calibd.connectors.files.formats.parquet_json import cast_to_text
from calibd.connectors.files.formats.table import TextArray, TextTable
from calibd.connectors.files.options import ROW_NUMBER, FileOptions
from calibd.connectors.files.pages import ParsedFile
from calibd.connectors.sql.connection import ReadOnlySession

type Condition = sa.ColumnElement[bool]

BATCH_ROWS = 200_000
_ARROW_TYPES = (int, float, str, bool, datetime, date)


class Query:
    """A query and the fields that its columns provide. `label` names it in messages."""

    def __init__(
        self, session: ReadOnlySession, text: str, label: str, options: FileOptions, *, is_shared: bool
    ) -> None:
        self.session, self.label = session, label
        # One batch may have too few rows to tell percentages from fractions.
        self.options = options.model_copy(update={"probabilities": options.probabilities or "fraction"})
        # A colon would start a bind parameter, and a final comment would hide the closing parenthesis.
        self._clause = sa.text(text.strip().rstrip(";").replace(":", "\\:") + "\n")
        with self._prefix_errors():
            probe = sa.select(sa.text("*")).select_from(self._clause.columns().subquery()).where(sa.false())
            names = session.fetch_column_names(probe)
            self.layout = ColumnMatcher(options, is_shared=is_shared).build_layout(names)
        self.rows = self.create_subquery()

    @property
    def headers_by_field(self) -> dict[str, str]:
        return {
            field: "+".join(self.layout.headers[index] for index in indices)
            for field, indices in self.layout.column_indices.items()
        }

    def create_subquery(self) -> sa.Subquery:
        names = (sa.quoted_name(name, quote=True) for name in dict.fromkeys(self.layout.headers))
        columns: list[sa.ColumnClause[Any]] = [sa.column(name) for name in names]
        return self._clause.columns(*columns).subquery()

    def get_column_name(self, field: str) -> str | None:
        """Return the name of the field's first column, or None if no column provides it."""
        indices = self.layout.column_indices.get(field)
        return self.layout.headers[indices[0]] if indices else None

    def iter_batches(
        self,
        source: str,
        now: Callable[[], int],
        conditions: Sequence[Condition] | None = None,
        *,
        stored: StoredFacts | None = None,
    ) -> Iterator[ParsedFile]:
        """Yield every row, or the rows that meet each of `conditions` in turn."""
        names = [self.layout.headers[index] for index in self.layout.used_indices]
        statement = sa.select(*(self.rows.c[name] for name in names))
        if question := self.get_column_name("question"):
            statement = statement.order_by(self.rows.c[question])
        first_row = 1
        with self._prefix_errors():
            if conditions is not None and ROW_NUMBER in self.options.set.values():
                raise SourceError(
                    f"{ROW_NUMBER} changes from one poll to the next. Select an id column instead."
                )
            for filtered in [statement] if conditions is None else map(statement.where, conditions):
                chunks = self.session.iter_chunks(filtered)
                for columns in _iter_text_batches(chunks, names.index(question) if question else None):
                    lines = np.arange(first_row, first_row := first_row + len(columns[0]))
                    table = TextTable(
                        self.layout, dict(zip(self.layout.used_indices, columns, strict=True)), lines
                    )
                    yield ParsedFile(Path(self.label), table, self.options, source, now(), stored=stored)

    @contextmanager
    def _prefix_errors(self) -> Iterator[None]:
        try:
            yield
        except SourceError as error:
            raise SourceError(f"{self.label}: {error}") from None


def _iter_text_batches(
    chunks: Iterator[Sequence[Sequence[Any]]], key_index: int | None
) -> Iterator[list[TextArray]]:
    """Yield columns of about `BATCH_ROWS` rows. Rows with the same key stay in one batch."""
    pending: list[list[TextArray]] = []

    def combine_pending() -> list[TextArray]:
        return [pa.chunked_array(arrays, pa.string()) for arrays in zip(*pending, strict=True)]

    row_count = 0
    for rows in chunks:
        columns = [_convert_to_text(values) for values in zip(*rows, strict=True)]
        row_count += len(rows)
        end = len(rows) if row_count >= BATCH_ROWS else 0
        while end and key_index is not None and rows[end - 1][key_index] == rows[-1][key_index]:
            end -= 1
        if end:
            pending.append([column[:end] for column in columns])
            yield combine_pending()
            pending, row_count = [], len(rows) - end
        pending.append([column[end:] for column in columns])
    if row_count:
        yield combine_pending()


def _convert_to_text(values: Sequence[Any]) -> TextArray:
    types = set(map(type, values)) - {NoneType}
    if len(types) != 1 or types.pop() not in _ARROW_TYPES:  # SQLite mixes types in one column
        values = [_format_value(value) for value in values]
    return cast_to_text(pa.array(values)).fill_null("")


def _format_value(value: object) -> str:
    if isinstance(value, dict):
        return json.dumps(value)
    if isinstance(value, list):
        return ",".join(map(str, value))
    return "" if value is None else str(value)
