"""Read a question's segments and a forecast's metadata, each as canonical JSON."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from calibd.connectors.files.formats.table import IntArray, Mask, TextArray, factorize, to_mask
from calibd.connectors.files.options import format_column_hint
from calibd.connectors.files.rows import NO_TEXT, EncodedText, ParsedRows
from calibd.store.records import MAX_METADATA_LENGTH, clean_text, to_json
from calibd.store.segments import find_segments_error

_FLOAT_ID = re.compile(r"\d+\.0")  # pandas stores integers as floats if one is missing


def encode_segments(rows: ParsedRows) -> EncodedText:
    """Combine the segment columns with the `segments` field. An invalid row gets no segments."""
    columns = dict(rows.segment_cells)
    if "segments" in rows.cells and (
        _has_objects(rows.cells["segments"]) or "segments" in rows.options.columns
    ):
        columns[""] = rows.cells["segments"]
    if not columns:
        return EncodedText(pa.array([], pa.string()), np.broadcast_to(NO_TEXT, len(rows)))
    codes, combinations = _factorize_rows(columns)
    texts, errors = [], []
    for cells in combinations:
        stated = _parse_object(cells.pop("", "{}"))
        named = {
            name: clean_text(cell.removesuffix(".0") if _FLOAT_ID.fullmatch(cell) else cell)
            for name, cell in cells.items()
        }
        segments = {
            name: str(value) if type(value) is int else value
            for name, value in (stated or {}).items()
            if value is not None
        }
        text = to_json(segments | named)
        errors.append("unreadable segments" if stated is None else find_segments_error(text))
        texts.append(text if (segments or named) and not errors[-1] else None)
    if any(errors):
        rows.reject_errors(rows.has_question, np.array(errors, dtype=object)[codes])
    return _encode_texts(texts, codes)


def encode_metadata(rows: ParsedRows, is_forecast: Mask) -> EncodedText | None:
    """Read one column of JSON objects, or make an object of several columns. Invalid cells are omitted."""
    columns = rows.metadata_cells
    if not columns:
        return None
    is_json = len(columns) == 1 and _has_objects(*columns.values())
    if not is_json and "metadata" not in rows.options.columns | rows.options.set:
        header = rows.headers.pop("metadata")
        if pc.any(pc.not_equal(*columns.values(), "")).as_py():
            rows.notes.append(
                "The column of metadata holds no JSON object, so it was not read. To keep its text, use "
                f"{format_column_hint('metadata', header)}."
            )
        return None
    codes, combinations = _factorize_rows(columns)
    texts, is_invalid = [], []
    for cells in combinations:
        content = _parse_object(*cells.values()) if is_json and cells else cells
        text = to_json(content)
        is_invalid.append(content is None or len(text) > MAX_METADATA_LENGTH)
        texts.append(text if content and not is_invalid[-1] else None)
    if (invalid := np.array(is_invalid, dtype=bool)[codes] & is_forecast).any():
        rows.notes.append(
            f"Forecasts were stored without their metadata (rows: {invalid.sum():,}, first on line "
            f"{rows.get_first_line(invalid)}). Write a JSON object of at most {MAX_METADATA_LENGTH:,} "
            "characters, and read the file again."
        )
    return _encode_texts(texts, codes)


def _has_objects(cells: TextArray) -> bool:
    return bool(to_mask(pc.starts_with(cells, "{")).any())


def _parse_object(text: str) -> dict[str, Any] | None:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict) and to_json(value):  # refuses NaN
            return value
    return None


def _factorize_rows(columns: Mapping[str, TextArray]) -> tuple[IntArray, Iterator[dict[str, Any]]]:
    """Return a code for each row, and the non-blank cells of each code."""
    codes = np.zeros(len(next(iter(columns.values()))), dtype=np.int64)
    for cells in columns.values():
        values, cell_codes = factorize(cells)
        codes = pd.factorize(codes * len(values) + cell_codes)[0]
    row_indices = np.zeros(codes.max(initial=-1) + 1, dtype=np.int64)
    row_indices[codes] = np.arange(len(codes))
    unique_rows = pa.table(dict(columns)).take(row_indices).to_pylist()
    return codes, ({name: cell for name, cell in row.items() if cell} for row in unique_rows)


def _encode_texts(texts: list[str | None], codes: IntArray) -> EncodedText:
    text_codes, values = pd.factorize(np.array(texts, dtype=object))
    return EncodedText(pa.array(values, pa.string()), text_codes[codes])
