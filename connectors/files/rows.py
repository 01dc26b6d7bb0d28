"""Parse a table's cells, and collect the rejected rows."""

import json
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from calibd.connectors.files.fields.cells import extract_cells
from calibd.connectors.files.fields.derived import derive_times, number_questions
from calibd.connectors.files.formats.table import (
    MAX_REJECT_CELL_LENGTH,
    IntArray,
    Mask,
    TextArray,
    TextTable,
    check_unusable_count,
    factorize,
    is_non_ascii,
    is_non_empty,
    map_unique,
    match_pattern,
    may_contain,
)
from calibd.connectors.files.numbers import BLANK
from calibd.connectors.files.options import ROW_NUMBER, TIME_FIELDS, FileOptions
from calibd.connectors.files.times import NO_TIME, ParsedTimes, parse_times
from calibd.store.records import MAX_KEY_LENGTH, Reject, join_tags

_TEXT_FIELDS = (
    "question",
    "forecaster",
    "question_source",
    "title",
    "link",
    "group",
    "tags",
    "version",
    "target",
    "option",
)
NO_TEXT = -1
_FORMATTED_ID = r"\d+\.0|[1-9]\d{0,2}(?:[, ]\d{3})+"


@dataclass(frozen=True)
class EncodedText:
    """A dictionary-encoded text field. Codes are in order of first appearance."""

    values: TextArray
    codes: IntArray  # NO_TEXT where blank

    def to_series(self, codes: IntArray) -> pd.Series[Any]:
        is_blank = codes == NO_TEXT
        if is_blank.all():
            return pd.Series(pa.nulls(len(codes), pa.large_string()), dtype="str")
        return pd.Series(
            self.values.take(pa.array(codes, mask=is_blank if is_blank.any() else None)), dtype="str"
        )

    def select_rows(self, value_mask: Mask) -> Mask:
        """Return a mask of the rows whose value is selected by `value_mask`."""
        if not value_mask.any():
            return np.zeros(len(self.codes), dtype=bool)
        return np.asarray(np.append(value_mask, False)[self.codes])


class ParsedRows:
    """Each field as an array with one entry per row. A field without a column is blank in every row."""

    def __init__(
        self, table: TextTable, options: FileOptions, file: str, source: str, after_line: int
    ) -> None:
        self.options = options
        self.file = file
        self.source = source
        self.is_export = table.layout.is_export
        extracted = extract_cells(table, options, source)
        self.lines, self.cells, self.headers = extracted.lines, extracted.fields, extracted.headers
        self.segment_cells, self.metadata_cells = extracted.segments, extracted.metadata
        self.wide_points, self.is_wide = extracted.points, bool(table.layout.wide_patterns)
        self.export_cells = {field: self.cells[field] for field in self.cells.keys() & {"style", "step"}}
        self.is_new: Mask = self.lines > after_line
        self.notes = [*table.layout.notes, *table.notes, *extracted.notes]
        self.rejects = [
            self._build_reject(reason, line, {"text": text.strip()})
            for line, reason, text in table.malformed_lines
            if line > after_line
        ]
        time_cells = {field: self.cells[field] for field in TIME_FIELDS if field in self.cells}
        blank = ParsedTimes(
            np.broadcast_to(NO_TIME, len(self)), self.create_empty_mask(), self.create_empty_mask()
        )
        parsed_times, self.date_order = parse_times(time_cells, self.lines, options, self.notes)
        self.times = dict.fromkeys(TIME_FIELDS, blank) | parsed_times
        derive_times(self.times, self.cells, self.lines, options)
        if options.set.get("question") == ROW_NUMBER and "question" not in table.layout.column_indices:
            self.cells["question"] = number_questions(self.cells, self.times)
        self.texts = {field: self._encode_field(field) for field in _TEXT_FIELDS}
        self.question = self.texts["question"].codes
        self.has_question = self._find_rows_with_question()
        self.count = int(self.has_question.sum()) + len(self.rejects)  # excludes empty rows
        self.question_source = self._encode_question_sources()

    def __len__(self) -> int:
        return len(self.lines)

    def create_empty_mask(self) -> Mask:
        return np.zeros(len(self), dtype=bool)

    def filter_valid(self, candidates: Mask, *violations: tuple[str, Mask]) -> Mask:
        """Return the `candidates` without a violation, and reject each of the others for its first one."""
        for reason, invalid in violations:
            self._reject_rows(reason, np.flatnonzero(candidates & invalid & self.is_new))
            candidates = candidates & ~invalid
        return candidates

    def drop_field(self, field: str) -> None:
        """Leave the column of the text field `field` unread."""
        del self.cells[field], self.headers[field]
        self.texts[field] = self._encode_field(field)

    def reject_errors(self, candidates: Mask, errors: NDArray[np.object_]) -> Mask:
        """Return the `candidates` whose entry in `errors` is None, and reject the others with theirs."""
        codes, reasons = pd.factorize(np.where(candidates, errors, np.array(None)))
        return self.filter_valid(
            candidates, *((reason, codes == code) for code, reason in enumerate(reasons))
        )

    def check_time(self, field: str) -> tuple[str, Mask]:
        return f"unreadable {field}", self.times[field].unreadable

    def check_length(self, field: str) -> tuple[str, Mask]:
        text = self.texts[field]
        lengths = pc.utf8_length(text.values).to_numpy()
        return f"{field} longer than {MAX_KEY_LENGTH} characters", text.select_rows(lengths > MAX_KEY_LENGTH)

    def get_first_line(self, mask: Mask) -> int:
        return int(self.lines[mask.argmax()])

    def _reject_rows(self, reason: str, row_indices: IntArray) -> None:
        if not len(row_indices):
            return
        check_unusable_count(len(self.rejects) + len(row_indices), self.lines[row_indices[0]], reason)
        cells = pa.table(self.cells).take(row_indices).to_pylist()
        lines = self.lines[row_indices].tolist()
        self.rejects += [
            self._build_reject(reason, line, row) for line, row in zip(lines, cells, strict=True)
        ]

    def _build_reject(self, reason: str, line: int, cells: dict[str, str]) -> Reject:
        truncated = {name: cell[:MAX_REJECT_CELL_LENGTH] for name, cell in cells.items()}
        return Reject(reason, json.dumps({"file": self.file, "line": line, "cells": truncated}))

    def _encode_field(self, field: str) -> EncodedText:
        if field not in self.cells:
            return EncodedText(pa.array([], pa.string()), np.broadcast_to(NO_TEXT, len(self)))
        values, codes = factorize(self.cells[field])
        if self.is_export:  # its text is as stored
            return EncodedText(values, np.where(is_non_empty(values)[codes], codes, NO_TEXT))
        original = values
        form: Literal["NFC", "NFKC"] = "NFC" if field in ("title", "link") else "NFKC"
        values = map_unique(values, is_non_ascii(values), lambda text: unicodedata.normalize(form, text))
        if field in ("question", "forecaster", "group", "option") and may_contain(values, b"., "):
            values = map_unique(values, match_pattern(values, _FORMATTED_ID), _strip_number_format)
        if field == "tags":
            values = map_unique(values, is_non_empty(values), _normalize_tags)
        if values is not original:
            values, merged = factorize(values)
            codes = merged[codes]
        # R and databases write NA or NULL for a missing group, which must not become a group of its own.
        blank = (
            match_pattern(values, r"|NA|N/A|#N/A|NULL|null|None|nan|NaN|\\N")
            if field in ("group", "version")
            else ~is_non_empty(values)
        )
        return EncodedText(values, np.where(blank[codes], NO_TEXT, codes) if blank.any() else codes)

    def _find_rows_with_question(self) -> Mask:
        """Return a mask of the rows with a valid question id. Empty rows are skipped, not rejected."""
        lacks_question = self.question == NO_TEXT
        non_empty = ~lacks_question
        for cells in self.cells.values() if lacks_question.any() else ():
            non_empty[lacks_question] |= ~match_pattern(cells.filter(lacks_question), BLANK)
        # An id in scientific notation has lost digits, and may stand for several questions.
        rounded, ids = self.create_empty_mask(), self.texts["question"]
        if not self.is_export and may_contain(ids.values, b"+"):
            rounded = ids.select_rows(match_pattern(ids.values, r"\d[.,]\d+E\+\d\d"))
        return self.filter_valid(
            non_empty,
            ("no question", lacks_question),
            self.check_length("question"),
            ("question id rounded by a spreadsheet", rounded),
        )

    def _encode_question_sources(self) -> EncodedText:
        """Return the source that owns each row's question, or NO_TEXT where that is this source."""
        stated = self.texts["question_source"]
        names = [*stated.values.to_pylist(), self.options.question_source or self.source]
        foreign = np.array([name != self.source for name in names])
        recoded = np.where(foreign, np.arange(len(names)), NO_TEXT)
        return EncodedText(
            pa.array(names, pa.string()), recoded[stated.codes]
        )  # NO_TEXT indexes the last name


def _strip_number_format(text: str) -> str:
    """Remove number formatting: pandas writes the id 1001 as 1001.0, and a spreadsheet as 1,001."""
    return re.sub(r"\.0|[, ]", "", text)


def _normalize_tags(text: str) -> str:
    return join_tags([tag.strip("[]'\" ") for tag in re.split(r"[,;|]", text)]) or ""


def find_constant_rows(
    question: IntArray, mask: Mask, columns: Iterable[NDArray[Any]]
) -> tuple[Mask, IntArray]:
    """Return a mask of the rows in `mask` whose question is constant in `columns`, and one row per question.

    Most files repeat a question's cells on each of its rows, and this detects that without a sort.
    """
    row_indices = np.flatnonzero(mask)
    codes = question[row_indices]
    sample = np.full(question.max(initial=0) + 1, -1)
    sample[codes] = row_indices
    varies = np.zeros(len(sample), dtype=bool)
    has_repeats = np.count_nonzero(sample >= 0) < len(row_indices)
    for column in columns if has_repeats else ():
        sample_values = column[sample]
        expected = sample_values[codes]
        is_different = column[row_indices] != expected
        varies[codes.compress(is_different)] = True
    return mask & ~varies[question], sample[(sample >= 0) & ~varies]


def to_nullable(times: IntArray) -> pd.arrays.IntegerArray:
    return pd.arrays.IntegerArray(times, times == NO_TIME)
