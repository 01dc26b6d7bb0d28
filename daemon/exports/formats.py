"""Write tables as CSV or Parquet, and open an export's output file."""

import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.csv import CSVWriter
from pyarrow.parquet import ParquetWriter

from calibd.daemon.errors import UserError

_FORMULA = r"^('*(?:[\t\r]|\s*[=+\-@]))"  # also after apostrophes, so that an import can remove one
_NUMBER = r"^-\d+(\.\d+)?(e[+-]\d+)?$"
_CONTROL_CHARACTERS = r"[\x00-\x08\x0b-\x1f\x7f-\x9f]"


def write_parquet(file: BinaryIO, schema: pa.Schema, partitions: Iterable[pa.Table]) -> None:
    with ParquetWriter(file, schema, compression="zstd") as writer:
        for partition in partitions:
            writer.write_table(partition)


def write_csv(file: BinaryIO, schema: pa.Schema, partitions: Iterable[pa.Table]) -> None:
    def encode_column(cells: pa.ChunkedArray) -> pa.ChunkedArray:
        """Convert only the distinct values: most repeat, and Arrow formats zoned timestamps slowly."""
        if cells.type != pa.string() and not pa.types.is_timestamp(cells.type):
            return cells
        distinct = cells.combine_chunks().dictionary_encode()
        if cells.type == pa.string():
            return _escape_cells(distinct.dictionary, on_terminal=file.isatty()).take(distinct.indices)
        times = distinct.dictionary.cast(pa.timestamp("us")).cast(pa.string())
        return pc.binary_join_element_wise(times, "Z", "").take(distinct.indices)

    with CSVWriter(
        file, pa.table(list(map(encode_column, schema.empty_table().columns)), schema.names).schema
    ) as writer:
        for partition in partitions:
            writer.write_table(pa.table(list(map(encode_column, partition.columns)), schema.names))


def _escape_cells(texts: pa.Array, *, on_terminal: bool) -> pa.Array:
    """Prefix formulas with an apostrophe, so that a spreadsheet displays them instead of running them."""
    if on_terminal:
        texts = pc.replace_substring_regex(texts, _CONTROL_CHARACTERS, "\ufffd")
    escaped = pc.replace_substring_regex(texts, _FORMULA, r"'\1", max_replacements=1)
    return pc.if_else(pc.match_substring_regex(texts, _NUMBER), texts, escaped)


@contextmanager
def open_atomic_output(path: Path | None, *, replace: bool) -> Iterator[BinaryIO]:
    """Yield standard output if `path` is None, or else a temporary file that is renamed on success."""
    if path is None:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    try:
        if path.exists() and not (replace and path.is_file()):
            raise UserError(f"{path} exists. Name a new file, or replace a file with --force")
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".calibd-unfinished-") as directory:
            with Path(directory, path.name).open("wb") as file:
                yield file
            Path(directory, path.name).replace(path)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}") from None
