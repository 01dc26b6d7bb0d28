"""Read delimited text: find the header, and split the rows below it."""

import csv
import io
import re
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from calibd.connectors.base import SourceError
from calibd.connectors.files.columns import ColumnLayout, ColumnMatcher
from calibd.connectors.files.formats.aligned import convert_aligned_text
from calibd.connectors.files.formats.quotes import count_data_rows, split_line, split_with_literal_quote
from calibd.connectors.files.formats.table import (
    CHUNK_ROWS,
    IncompleteFileError,
    MalformedLine,
    TextArray,
    TextTable,
    add_malformed_line,
)
from calibd.connectors.files.shapes import SAMPLE_ROWS

MAX_HEADER_SEARCH_LINES = 50
_HEAD_LENGTH = 1 << 18
_SEPARATORS = ",;\t|"
_OPEN_CELL = re.compile(rb'(?:[^"]++|"")*+')  # the rest of a quoted cell that has no closing quote yet
UNCLOSED_QUOTE = "quote never closed"
TOO_MANY_CELLS = "more cells than headers"
TRUNCATED_ROW = "last row cut short"


class _Header(NamedTuple):
    separator: str
    cells: list[str]
    start: int  # the index of its first line
    end: int  # the index of the line after it


class _Row(NamedTuple):
    line_index: int
    offset: int  # in bytes
    text: str  # its first line
    cells: list[str] | None  # None if a quote makes it unreadable
    is_misquoted: bool


def read_delimited(
    data: bytes, matcher: ColumnMatcher, *, finished: bool, allow_spaces: bool = True
) -> TextTable:
    """Read UTF-8 text with LF line ends. Unless `finished`, an unterminated last row is left unread."""
    if not finished and b"\n" not in data:
        raise IncompleteFileError("it ends within its first line. Write or export it again.")
    head = io.StringIO(data[:_HEAD_LENGTH].decode(errors="ignore"))
    lines = list(islice(head, MAX_HEADER_SEARCH_LINES + SAMPLE_ROWS))
    header = _find_header(lines, matcher)
    try:
        layout = _match_header(header, lines, matcher)
    except SourceError:
        header_index = _find_space_separated_header(header, lines, matcher) if allow_spaces else None
        if header_index is None:
            raise
        end = len(data) if finished else data.rfind(b"\n") + 1
        converted = convert_aligned_text(data[:end], header_index, matcher)
        return read_delimited(converted + data[end:], matcher, finished=finished, allow_spaces=False)
    start, end = len("".join(lines[: header.end]).encode()), len(data) if finished else data.rfind(b"\n") + 1
    has_unread_tail = bool(data[end:].strip())
    arguments = (data[:end], start, header.separator, layout, header.end + 1, has_unread_tail)
    return _split_regular(*arguments) or _split_irregular(*arguments, finished=finished)


def _find_header(lines: Sequence[str], matcher: ColumnMatcher) -> _Header:
    """Return the row and separator that match the most fields."""
    best_rank, best_header = (-1, 0), _Header(",", [""], 0, 0)
    for start in range(min(len(lines), MAX_HEADER_SEARCH_LINES)):
        for separator in _SEPARATORS:
            reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True)
            try:
                headers = next(reader)
            except csv.Error:
                continue
            rank = (matcher.count_fields(headers), sum(bool(header.strip()) for header in headers))
            if rank[0] > best_rank[0] or (rank[0] == best_rank[0] == 0 and rank > best_rank):
                best_rank, best_header = rank, _Header(separator, headers, start, start + reader.line_num)
    return best_header


def _match_header(header: _Header, lines: Sequence[str], matcher: ColumnMatcher) -> ColumnLayout:
    sample = [split_line(text, header.separator) for text in lines[header.end :][:SAMPLE_ROWS]]
    layout = matcher.build_layout(header.cells, sample)
    if count_data_rows(lines[header.start + 1 : header.end], header.separator, layout):
        raise SourceError(
            f"the header on line {header.start + 1} has a stray quote, which makes the rows below it part of "
            "the header. Remove the quote."
        )
    return layout


def _find_space_separated_header(header: _Header, lines: Sequence[str], matcher: ColumnMatcher) -> int | None:
    """Return the index of the header's line, if the columns seem to be separated by spaces."""
    texts = [text for text in lines if text.strip()]
    undelimited = [text for text in texts if len(text.split()) > 1 and not set(text) & set(_SEPARATORS)]
    if not undelimited:
        return None
    best = max(undelimited, key=lambda text: matcher.count_fields(text.split()))
    has_more_fields = matcher.count_fields(best.split()) > matcher.count_fields(header.cells) + 1
    word_count = len(best.split())
    is_aligned = len(texts) > 1 and all(len(text.split()) >= word_count for text in texts)
    is_separated = has_more_fields or 2 * len(undelimited) > len(texts) or (is_aligned and header.start > 0)
    return lines.index(best) if is_separated else None


def _split_regular(
    data: bytes, start: int, separator: str, layout: ColumnLayout, first_line: int, has_unread_tail: bool
) -> TextTable | None:
    """Split with Arrow: the fast path. Return None unless each line is one row with a cell per header."""
    has_quotes = data.find(b'"', start) >= 0
    last_line = data[data.rfind(b"\n", 0, -1) + 1 :]
    if last_line.count(b'"') % 2 or (has_quotes and f'{separator} "'.encode() in data):
        return None
    names = [str(column_index) for column_index in range(len(layout.headers))]
    used_columns = [names[column_index] for column_index in layout.used_indices]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(pa.py_buffer(data)[start:]),
            pyarrow.csv.ReadOptions(column_names=names),
            pyarrow.csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(used_columns, pa.string()),
                include_columns=used_columns,
                check_utf8=False,
            ),
        )
    except pa.ArrowInvalid:
        return None
    terminated_row_count = len(table) - (not data.endswith(b"\n"))
    if has_quotes and terminated_row_count != data.count(b"\n", start):
        return None
    columns = {int(name): table[name] for name in used_columns}
    lines = np.arange(first_line, first_line + len(table))
    return TextTable(
        layout,
        columns,
        lines,
        has_unread_tail=has_unread_tail,
        complete_line_count=first_line - 1 + terminated_row_count,
    )


def _split_irregular(
    data: bytes,
    start: int,
    separator: str,
    layout: ColumnLayout,
    first_line: int,
    has_unread_tail: bool,
    *,
    finished: bool,
) -> TextTable:
    """Split in Python, allowing line breaks in cells, spaces before quotes, and ragged rows."""
    width, complete_count, used_columns = len(layout.headers), data.count(b"\n", start), layout.used_indices
    chunks: list[TextArray] = []
    cells: list[str] = []
    line_indexes, misquoted_lines = array("q"), []
    malformed: list[MalformedLine] = []
    short_rows_seen = False
    for index, offset, text, row, is_misquoted in _iterate_rows(data, start, separator, layout):
        if is_misquoted and text.count('"') % 2:
            complete_count = min(complete_count, index)  # the closing quote may not be written yet
            if not finished and _OPEN_CELL.fullmatch(data, offset + len(text.encode())):
                has_unread_tail = True
                break
            misquoted_lines += [first_line + index] * (row is not None)
        if row is None:
            add_malformed_line(malformed, first_line + index, UNCLOSED_QUOTE, text)
            continue
        if len(row) != width:
            if not "".join(row).strip():
                continue
            if reason := _check_row_length(
                row, width, is_unterminated=not text.endswith("\n") and not short_rows_seen
            ):
                add_malformed_line(malformed, first_line + index, reason, text)
                continue
            short_rows_seen |= len(row) < width
        cells += [row[column_index] if column_index < len(row) else "" for column_index in used_columns]
        line_indexes.append(index)
        if len(line_indexes) % CHUNK_ROWS == 0:
            chunks.append(
                [
                    pa.array(cells[column :: len(used_columns)], pa.string())
                    for column in range(len(used_columns))
                ]
            )
            cells = []
    chunks.append(
        [pa.array(cells[column :: len(used_columns)], pa.string()) for column in range(len(used_columns))]
    )
    columns = dict(zip(used_columns, map(pa.chunked_array, zip(*chunks, strict=True)), strict=True))
    lines = np.array(line_indexes, dtype=np.int64) + first_line
    notes = [
        f"Unmatched quotes were read as text (lines: {len(misquoted_lines):,}, first on line {line})."
        for line in misquoted_lines[:1]
    ]
    return TextTable(
        layout, columns, lines, malformed, has_unread_tail, first_line - 1 + complete_count, notes
    )


def _check_row_length(row: Sequence[str], width: int, *, is_unterminated: bool) -> str | None:
    """Return why a row of the wrong length is rejected, or None.

    Users omit trailing blank cells, but an interrupted writer leaves a short row too.
    """
    if "".join(row[width:]).strip():
        return TOO_MANY_CELLS
    return TRUNCATED_ROW if len(row) < width and is_unterminated else None


def _iterate_rows(data: bytes, offset: int, separator: str, layout: ColumnLayout) -> Iterator[_Row]:
    """Yield the rows from the byte `offset` on. A stray quote affects only its own line."""
    stream, line_index = io.BytesIO(data), 0
    texts: list[str] = []  # the lines of the current row

    def read_lines() -> Iterator[str]:
        for line in stream:
            texts.append(line.decode())
            yield texts[-1]

    while offset < len(data):
        stream.seek(offset)
        texts.clear()
        with suppress(csv.Error):
            for cells in csv.reader(read_lines(), delimiter=separator, skipinitialspace=True, strict=True):
                if len(texts) > 1 and count_data_rows(texts, separator, layout) > 1:
                    break
                yield _Row(line_index, offset, texts[0], cells, False)
                line_index, offset = line_index + len(texts), stream.tell()
                texts.clear()
        if texts:
            yield _Row(
                line_index, offset, texts[0], split_with_literal_quote(texts[0], separator, layout), True
            )
            line_index, offset = line_index + 1, offset + len(texts[0].encode())
