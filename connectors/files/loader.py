"""Load a file as a table: decompress it, decode it, and detect its format."""

import codecs
import gzip
import io
import os
import re
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

import numpy as np
lazy import chardet

from calibd.connectors.base import SourceError
from calibd.connectors.files.columns import ColumnMatcher
from calibd.connectors.files.formats.delimited import read_delimited
from calibd.connectors.files.formats.parquet_json import read_json, read_parquet
from calibd.connectors.files.formats.table import MAX_ROWS, IncompleteFileError, TextTable
from calibd.connectors.files.formats.workbook import WORKBOOK_MAGICS, read_workbook
from calibd.connectors.files.options import FileOptions, format_option_hint

MAX_BYTES = 1 << 30
WRITER_WAIT_SECONDS = 0.25  # seconds
_BLOCK_SIZE = 1 << 16
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx", ".xls", ".ods", *JSON_SUFFIXES)
_GZIP_MAGIC, _PARQUET_MAGIC = b"\x1f\x8b", b"PAR1"
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_JSON_ARRAY_START = re.compile(rb"[\s\x00\xef\xbb\xbf\xfe\xff]*\[")  # after any byte order mark
_TOO_LARGE_MESSAGE = f"it holds over {MAX_BYTES >> 30} GiB. Split it into several files."


@contextmanager
def prefix_errors(path: Path) -> Iterator[None]:
    """Re-raise errors as `SourceError`, prefixed with `path`."""
    try:
        yield
    except SourceError as error:
        raise SourceError(f"{path}: {error}") from None
    except MemoryError:
        raise SourceError(
            f"{path}: there is too little memory to read it. Split it into several files."
        ) from None
    except OSError as error:
        raise SourceError(f"{path}: {error.strerror}. Check the path and its permissions.") from None


def load_bytes(path: Path) -> bytes:
    """Return the file's bytes, decompressed if it is gzipped."""
    if path.stat().st_size > MAX_BYTES:
        raise SourceError(_TOO_LARGE_MESSAGE)
    try:
        with path.open("rb") as file:
            stream = file if path.is_file() else io.BytesIO(b"".join(_iter_checked_blocks(file)))
            is_gzip = stream.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
            stream.seek(0)
            with gzip.GzipFile(fileobj=stream) if is_gzip else stream as content:
                size = sum(
                    map(len, _iter_checked_blocks(content))
                )  # check the limits before buffering anything
                content.seek(0)
                return content.read(size)
    except EOFError, gzip.BadGzipFile, zlib.error:
        raise IncompleteFileError("the gzip file is cut short or damaged. Write or copy it again.") from None


def format_signature(status: os.stat_result) -> str:
    """Return the file's size and timestamps as text, for detecting changes without reading it."""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def has_changed(path: Path, status: os.stat_result, *, wait_for_writer: bool) -> bool:
    """Return whether the file has changed since `status` was taken.

    If `wait_for_writer`, first wait until its last write is `WRITER_WAIT_SECONDS` old.
    """
    if wait_for_writer and 0 <= (age := time.time() - status.st_mtime) < WRITER_WAIT_SECONDS:
        time.sleep(WRITER_WAIT_SECONDS - age)
    return path.is_file() and format_signature(path.stat()) != format_signature(status)


def _iter_checked_blocks(file: io.BufferedIOBase) -> Iterator[bytes]:
    """Yield the blocks of `file`, raising `SourceError` once it exceeds a size or row limit."""
    size = line_feeds = carriage_returns = object_count = 0
    is_json_array = False
    while block := file.read(_BLOCK_SIZE):
        codes = np.frombuffer(block, np.uint8)
        is_json_array |= not size and bool(_JSON_ARRAY_START.match(block))
        object_count += block.count(b"{") if is_json_array else 0
        size += len(block)
        line_feeds += int(np.count_nonzero(codes == ord("\n")))
        carriage_returns += int(np.count_nonzero(codes == ord("\r")))
        if size > MAX_BYTES:
            raise SourceError(_TOO_LARGE_MESSAGE)
        if max(line_feeds, carriage_returns) > MAX_ROWS:
            raise SourceError(f"it has more than {MAX_ROWS:,} lines. Split it into several files.")
        if object_count > MAX_ROWS:
            raise SourceError(f"it has more than {MAX_ROWS:,} JSON objects. Split it into several files.")
        yield block


def get_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def filter_visible_files(paths: Iterable[Path]) -> list[Path]:
    """Return the sorted files among `paths`, without hidden files and spreadsheet lock files."""
    return sorted(path for path in paths if path.is_file() and not path.name.startswith((".", "~$")))


def list_data_files(directory: Path) -> list[Path]:
    """Return the data files in `directory`, and the Parquet files in its `COLUMN=VALUE` subdirectories."""
    paths = [path for path in directory.glob("*") if get_suffix(path) in SUFFIXES]
    return filter_visible_files([*paths, *directory.glob("*=*/**/*.parquet")])


def _parse_partitions(path: Path) -> dict[str, str]:
    """Return the columns that Hive partitioning stores in the names of the file's directories."""
    names = takewhile(lambda name: "=" in name, reversed(path.absolute().parent.parts))
    pairs = (name.split("=", 1) for name in names)
    return {unquote(column): "" if value == _NULL_PARTITION else unquote(value) for column, value in pairs}


def read_table(
    path: Path, data: bytes, matcher: ColumnMatcher, options: FileOptions, *, finished: bool
) -> TextTable:
    if data.startswith(_PARQUET_MAGIC):
        return read_parquet(data, matcher, _parse_partitions(path))
    if data.startswith(WORKBOOK_MAGICS):
        return read_workbook(data, matcher, options.sheet)
    detected = (
        options.encoding
        or chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)["encoding"]
    )
    encoding = detected or "utf-8"
    data = _transcode_to_utf8(data, encoding, finished=finished)
    if not data or data.isspace():
        raise IncompleteFileError("the file is empty. Write or export it again.")
    is_json = get_suffix(path) in JSON_SUFFIXES or re.match(rb'\s*(\[\s*)?\{\s*"', data)
    table = (read_json if is_json else read_delimited)(data, matcher, finished=finished)
    if options.encoding or encoding != "Windows-1252" or data.isascii():
        return table
    note = f"It was read as {encoding}. If letters look wrong, give {format_option_hint('encoding', 'NAME')}."
    return replace(table, notes=[*table.notes, note])


def _transcode_to_utf8(data: bytes, encoding: str, *, finished: bool) -> bytes:
    """Return `data` as UTF-8 with LF line ends and no BOM. Decoding in blocks avoids a full copy."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    content = io.BytesIO()
    try:
        for start in range(0, len(data), _BLOCK_SIZE):
            text = decoder.decode(
                data[start : start + _BLOCK_SIZE], finished and start + _BLOCK_SIZE >= len(data)
            )
            content.write((text if start else text.removeprefix("\ufeff")).encode())
    except UnicodeError as error:
        line = data.count(b"\n", 0, start + getattr(error, "start", 0)) + 1
        raise SourceError(
            f"line {line} is not {encoding} text. Save the file as UTF-8, or name its encoding: "
            f"{format_option_hint('encoding', 'NAME')}."
        ) from None
    return content.getvalue()
