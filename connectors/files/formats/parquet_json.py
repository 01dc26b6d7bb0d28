"""Read the typed formats, Parquet and JSON. Cells are converted to text, so all formats share one parser."""

import io
import json
import re
from array import array
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from json.encoder import encode_basestring
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calibd.connectors.base import SourceError
from calibd.connectors.files.columns import ColumnLayout, ColumnMatcher
from calibd.connectors.files.formats.table import (
    CHUNK_ROWS,
    MAX_ROWS,
    IncompleteFileError,
    MalformedLine,
    TextArray,
    TextTable,
    add_malformed_line,
)
from calibd.connectors.files.options import quote_value
from calibd.connectors.files.shapes import SAMPLE_ROWS
from calibd.connectors.parquet import ParquetTooLargeError, read_parquet_column_names, read_parquet_table
from calibd.store.records import clean_text


class _Number(str):
    """A JSON number as written, so that a long id keeps its digits."""

    __slots__ = ()


_DECODER = json.JSONDecoder(parse_float=_Number, parse_int=_Number, parse_constant=_Number)
_MAX_CELL_DEPTH = 50
_ARRAY_START = re.compile(r"\s*\[\s*")
_ARRAY_END = re.compile(r"\s*\]\s*")
_ITEM_SEPARATOR = re.compile(r"\s*,\s*")


def read_parquet(data: bytes, matcher: ColumnMatcher, partitions: Mapping[str, str]) -> TextTable:
    """Read a Parquet file. `partitions` has the columns that are constant, and stored outside it."""
    try:
        names = read_parquet_column_names(data)
        constants = {name: value for name, value in partitions.items() if name not in names}
        layout = matcher.build_layout([*names, *constants])
        used_names = [names[index] for index in layout.used_indices if index < len(names)]
        table = read_parquet_table(data, used_names, MAX_ROWS)
        for name, value in constants.items():
            table = table.append_column(name, pa.repeat(value, len(table)))
    except ParquetTooLargeError as error:
        raise SourceError(f"it has {error}. Split it into several files.") from None
    except pa.ArrowException, OSError, UnicodeDecodeError:
        raise IncompleteFileError(
            "the Parquet file is cut short or damaged. Write or copy it again."
        ) from None
    return convert_arrow_table(table, layout)


def convert_arrow_table(table: Any, layout: ColumnLayout) -> TextTable:
    names = [layout.headers[index] for index in layout.used_indices]
    with ThreadPoolExecutor(2) as pool:  # Arrow releases the GIL while casting
        texts = pool.map(partial(_read_column_as_text, table), names)
        columns = dict(zip(layout.used_indices, texts, strict=True))
    return TextTable(layout, columns, np.arange(1, len(table) + 1))


def _read_column_as_text(table: Any, name: str) -> TextArray:
    try:
        return pa.chunked_array(
            [cast_to_text(chunk).fill_null("") for chunk in table[name].chunks], pa.string()
        )
    except pa.ArrowException:
        raise SourceError(f"column {quote_value(name)} holds {table[name].type}. Save it as text.") from None


def cast_to_text(column: Any) -> TextArray:
    arrow_type = column.type
    if pa.types.is_dictionary(arrow_type):
        return cast_to_text(column.dictionary_decode())
    if pa.types.is_struct(arrow_type) or pa.types.is_map(arrow_type):
        # A struct has every row's keys, with nulls for those that a row lacks.
        objects = (
            cell and {key: item for key, item in dict(cell).items() if item is not None}
            for cell in column.to_pylist()
        )
        return pa.array([json.dumps(cell, default=str) if cell else None for cell in objects], pa.string())
    if pa.types.is_list(arrow_type) or pa.types.is_large_list(arrow_type):
        return pc.binary_join(column.cast(pa.list_(pa.string())), ",")
    if pa.types.is_timestamp(arrow_type):
        text = column.cast(pa.timestamp("us"), safe=False).cast(pa.string())
        return pc.binary_join_element_wise(text, "Z", "") if arrow_type.tz else text
    if pa.types.is_floating(arrow_type):
        column = pc.if_else(pc.is_nan(column), None, column)
        with suppress(pa.ArrowInvalid):  # pandas stores integer columns with nulls as floats
            column = column.cast(pa.int64())
    return column.cast(pa.string())


def read_json(data: bytes, matcher: ColumnMatcher, *, finished: bool) -> TextTable:
    """Read JSON Lines, or one JSON array of objects."""
    builder = _TableBuilder(matcher)
    if re.match(rb"\s*\[", data):
        for number, record in enumerate(_iterate_array(data.decode()), start=1):
            builder.add_record(number, record)
        return builder.build_table([], has_unread_tail=False, complete_line_count=0)
    malformed: list[MalformedLine] = []
    has_unread_tail = False
    for line, encoded in enumerate(io.BytesIO(data), start=1):
        if not (text := encoded.decode().strip()):
            continue
        if isinstance(decoded := _try_decode(text.removesuffix(",")), dict):
            builder.add_record(line, decoded)
        elif not encoded.endswith(b"\n") and not finished:
            has_unread_tail = True
        else:
            add_malformed_line(malformed, line, "not a JSON object", text)
    if not builder.lines:
        raise IncompleteFileError(
            "no line is a whole JSON object. Write one object a line, or one array of objects."
        )
    return builder.build_table(
        malformed, has_unread_tail=has_unread_tail, complete_line_count=data.count(b"\n")
    )


def _iterate_array(text: str) -> Iterator[dict[str, Any]]:
    """Yield one object at a time, because a decoded array takes ten times the memory of its text."""
    match = _ARRAY_START.match(text)
    if match and _ARRAY_END.fullmatch(text, match.end()):
        return
    end = 0
    with suppress(ValueError, RecursionError):
        while match and text.startswith("{", end := match.end()):
            record, end = _DECODER.raw_decode(text, end)
            yield record
            if not (match := _ITEM_SEPARATOR.match(text, end)) and _ARRAY_END.fullmatch(text, end):
                return
    line = text.count("\n", 0, end) + 1
    raise IncompleteFileError(
        f"it is not a whole JSON array of objects from line {line} on. Write one object a line, or one array."
    )


def _try_decode(text: str) -> object:
    try:
        return _DECODER.decode(text)
    except ValueError, RecursionError:
        return None


class _TableBuilder:
    """Converts JSON objects to Arrow in chunks, keeping only the keys that may provide a field."""

    def __init__(self, matcher: ColumnMatcher) -> None:
        self.lines = array("q")
        self._matcher = matcher
        self._keys: set[str] = set()
        self._chunks: dict[str, list[TextArray]] = {}
        self._pending: list[dict[str, Any]] = []
        self._sample: list[dict[str, Any]] = []

    def add_record(self, line: int, record: dict[str, Any]) -> None:
        self.lines.append(line)
        self._pending.append(record)
        if len(self._pending) == CHUNK_ROWS:
            self._convert_pending()

    def _convert_pending(self) -> None:
        records, self._pending = self._pending, []
        self._sample = self._sample or records[:SAMPLE_ROWS]
        for key in set().union(*records) - self._keys:
            self._keys.add(key)
            if self._matcher.may_read(key):
                self._chunks[key] = [pa.repeat("", len(self.lines) - len(records))]
        for key, chunks in self._chunks.items():
            chunks.append(pa.array([_format_cell(record.get(key)) for record in records], pa.string()))

    def build_table(
        self, malformed: list[MalformedLine], *, has_unread_tail: bool, complete_line_count: int
    ) -> TextTable:
        self._convert_pending()
        keys = sorted(self._keys)
        sample = [[_format_cell(record.get(key)) for key in keys] for record in self._sample]
        layout = self._matcher.build_layout(keys, sample)
        columns = {
            index: pa.chunked_array(self._chunks[keys[index]], pa.string()) for index in layout.used_indices
        }
        return TextTable(
            layout,
            columns,
            np.array(self.lines, dtype=np.int64),
            malformed,
            has_unread_tail,
            complete_line_count,
        )


def _format_cell(cell: object) -> str:
    if isinstance(cell, str):
        return cell if cell.isascii() else clean_text(cell.strip("\x00"))
    return "" if cell is None or cell == [] else clean_text(_format_json(cell))


def _format_json(value: object, depth: int = 0) -> str:
    if isinstance(value, _Number):
        return value
    if isinstance(value, dict | list) and depth > _MAX_CELL_DEPTH:
        return "..."  # not JSON, so that the cell is unreadable
    if isinstance(value, dict):
        pairs = (f"{encode_basestring(key)}:{_format_json(item, depth + 1)}" for key, item in value.items())
        return "{" + ",".join(pairs) + "}"
    if isinstance(value, list):
        return "[" + ",".join([_format_json(item, depth + 1) for item in value]) + "]"
    return json.dumps(value, ensure_ascii=False)
