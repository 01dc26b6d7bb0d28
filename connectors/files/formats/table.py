"""A file's cells as text, independent of its format, and operations on text columns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from calibd.connectors.base import SourceError
from calibd.connectors.files.columns import ColumnLayout
from calibd.connectors.files.options import TIME_FIELDS

type TextArray = Any  # a pyarrow array of strings, perhaps chunked, without nulls
type Mask = NDArray[np.bool_]
type IntArray = NDArray[np.int64]

MAX_ROWS = 20_000_000
MAX_REJECTS = 1_000_000
MAX_REJECT_CELL_LENGTH = 300
CHUNK_ROWS = 50_000  # parsed in Python, then converted to Arrow
_PREFIX_LENGTH = 10_000
_PADDING = " \t\r\n\x00\u00a0\u2007\u202f\u200b\u3000\ufeff"
_JOINERS = {"tags": ",", "title": " ", "link": ""} | dict.fromkeys(TIME_FIELDS, " ")


class IncompleteFileError(SourceError):
    """A file cannot be read, possibly because it is still being written."""


class MalformedLine(NamedTuple):
    line: int
    reason: str
    text: str


def check_unusable_count(count: int, line: int, reason: str) -> None:
    """Raise `SourceError` if `count` exceeds the limit. `line` and `reason` describe one unusable row."""
    if count > MAX_REJECTS:
        raise SourceError(
            f"over {MAX_REJECTS:,} rows are unusable, such as line {line}: {reason}. "
            "Fix the rows, or check which columns are read."
        )


def add_malformed_line(malformed: list[MalformedLine], line: int, reason: str, text: str) -> None:
    malformed.append(MalformedLine(line, reason, text[:MAX_REJECT_CELL_LENGTH]))
    check_unusable_count(len(malformed), malformed[0].line, malformed[0].reason)


@dataclass(frozen=True)
class TextTable:
    layout: ColumnLayout
    columns: Mapping[int, TextArray]  # by column index; only the columns that the layout uses
    lines: IntArray  # each row's first line number; in Parquet and in a JSON array, its row number
    malformed_lines: Sequence[MalformedLine] = ()
    has_unread_tail: bool = False  # the end may be partly written
    complete_line_count: int = 0  # the lines that no append to the file can change
    notes: Sequence[str] = ()

    def get_column(self, index: int) -> TextArray:
        return _trim(self.columns[index])

    def get_field(self, name: str) -> TextArray:
        """Return the trimmed cells of the field `name`, joined if it has several columns."""
        parts = [_trim(self.columns[index]) for index in self.layout.column_indices[name]]
        if len(parts) == 1:
            return parts[0]
        if name in _JOINERS:
            return _trim(pc.binary_join_element_wise(*parts, _JOINERS[name]))
        # Escaping distinguishes ("a+b", "c") from ("a", "b+c").
        escaped = [
            pc.replace_substring(pc.replace_substring(part, "\\", "\\\\"), "+", "\\+") for part in parts
        ]
        joined = pc.binary_join_element_wise(*escaped, "+")
        return pc.if_else(pc.equal(joined, "+" * (len(parts) - 1)), "", joined)


def _trim(texts: TextArray) -> TextArray:
    return pa.chunked_array([_trim_chunk(chunk) for chunk in texts.chunks], pa.string())


def _trim_chunk(texts: TextArray) -> TextArray:
    """Trim padding. Most columns have none, so check each cell's outer bytes first to avoid a copy."""
    _, offsets, data = texts.buffers()
    if data is None or not data.size:
        return texts
    bounds = np.frombuffer(offsets, np.int32, len(texts) + 1, 4 * texts.offset)
    signed = np.frombuffer(data, np.int8)  # bytes beyond ASCII are negative
    outer = min(
        signed.take(positions, mode="clip").min(initial=127) for positions in (bounds[:-1], bounds[1:] - 1)
    )
    return texts if outer > ord(" ") else pc.utf8_trim(texts, _PADDING)


def to_mask(mask: Any) -> Mask:
    return np.asarray(mask.to_numpy(zero_copy_only=False), dtype=bool)


def match_pattern(texts: TextArray, pattern: str) -> Mask:
    return to_mask(pc.match_substring_regex(texts, f"^(?:{pattern})$"))


def may_contain(texts: TextArray, characters: bytes) -> bool:
    """Return False only if no cell of the unchunked `texts` has one of `characters`. It is one byte scan."""
    data = bytes(texts.buffers()[2] or b"")
    return any(character in data for character in characters)


def is_non_empty(texts: TextArray) -> Mask:
    return to_mask(pc.not_equal(texts, ""))


def factorize(texts: TextArray) -> tuple[TextArray, IntArray]:
    """Return the unique values in order of first appearance, and each cell's index among them."""
    if len(texts) > _PREFIX_LENGTH and _are_distinct_integers(texts):
        return pa.chunked_array(texts).combine_chunks(), np.arange(len(texts))
    encoded = pc.dictionary_encode(texts)
    if isinstance(encoded, pa.ChunkedArray):
        encoded = encoded.combine_chunks()
    return encoded.dictionary, encoded.indices.to_numpy().astype(np.int64)


def _are_distinct_integers(texts: TextArray) -> bool:
    """Detect a column of row ids, since sorting numbers is several times as fast as hashing text."""
    if (
        len(pc.unique(texts[:_PREFIX_LENGTH])) < _PREFIX_LENGTH
        or (numbers := try_cast(texts, pa.int64())) is None
    ):
        return False
    return bool(np.diff(np.sort(numbers.to_numpy(zero_copy_only=False))).all()) and not numbers.null_count


def map_unique(texts: TextArray, mask: Mask, transform: Callable[[str], str]) -> TextArray:
    """Apply `transform` to the cells in `mask`, once per unique value."""
    if not mask.any():
        return texts
    values, codes = factorize(texts.filter(mask))
    changed = pa.array([transform(value) for value in values.to_pylist()], pa.string())
    return pc.replace_with_mask(texts, pa.array(mask), changed.take(codes))


def try_cast(texts: TextArray, arrow_type: Any) -> Any | None:
    """Cast to `arrow_type`, or return None if any cell fails. Failure is slow, so a prefix is tried first."""
    try:
        texts[:1000].cast(arrow_type)
        return texts.cast(arrow_type)
    except pa.ArrowInvalid:
        return None


def is_non_ascii(texts: TextArray) -> Mask:
    return ~to_mask(pc.string_is_ascii(texts))
