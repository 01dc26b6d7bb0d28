"""Give each field its cells: from its columns, from a wide file's headers, or from the `set` option."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calibd.connectors.base import SourceError
from calibd.connectors.files.formats.table import (
    MAX_ROWS,
    IntArray,
    TextArray,
    TextTable,
    factorize,
    is_non_empty,
    match_pattern,
)
from calibd.connectors.files.numbers import BLANK, parse_outcomes
from calibd.connectors.files.options import (
    JSON_FIELDS,
    POINT_FIELDS,
    ROW_NUMBER,
    FileOptions,
    format_unread_column_hint,
    parse_relative_time,
    quote_value,
    quote_values,
)

# A CSV export puts an apostrophe before text that a spreadsheet would run.
_ESCAPED_FORMULA = r"^'('*(?:[\t\r]|\s*[=+\-@]))"


class WidePoints(NamedTuple):
    """The columns that together hold one forecast a row."""

    field: str  # option, quantile or sample
    headers: list[str]
    names: list[str]  # the part of each header that the pattern's wildcard matched
    columns: list[TextArray]


@dataclass
class Cells:
    lines: IntArray
    fields: dict[str, TextArray]
    headers: dict[str, str]
    segments: dict[str, TextArray]
    metadata: dict[str, TextArray]  # by header
    points: WidePoints | None = None
    notes: list[str] = field(default_factory=list)

    def take_rows(self, indices: IntArray) -> None:
        self.lines = self.lines[indices]
        for columns in (self.fields, self.segments, self.metadata):
            columns.update({name: cells.take(indices) for name, cells in columns.items()})


def extract_cells(table: TextTable, options: FileOptions, source: str) -> Cells:
    layout = table.layout
    cells = Cells(
        table.lines,
        {name: table.get_field(name) for name in layout.column_indices if name != "metadata"},
        layout.headers_by_field,
        {name: table.get_column(index) for name, index in layout.segment_indices.items()},
        {
            layout.headers[index].strip(): table.get_column(index)
            for index in layout.column_indices.get("metadata", ())
        },
    )
    cells.headers |= {
        f"segment {name}": layout.headers[index] for name, index in layout.segment_indices.items()
    }
    if layout.is_export:
        _prepare_export(cells, source, is_escaped=table.complete_line_count > 0)
    if options.set:
        _set_fields(cells, table, options)
    if layout.wide_patterns:
        _read_wide_columns(cells, table)
    return cells


def _prepare_export(cells: Cells, source: str, *, is_escaped: bool) -> None:
    if is_escaped:
        for name in cells.fields.keys() - {"probability", "values", "axis", "history", "forecast_at"}:
            if pc.any(pc.starts_with(cells.fields[name], "'")).as_py():
                cells.fields[name] = pc.replace_substring_regex(cells.fields[name], _ESCAPED_FORMULA, r"\1")
    values, codes = factorize(cells.fields["source"])
    if len(names := [name for name in values.to_pylist() if name]) < 2:
        return
    if source not in names:
        raise SourceError(
            f"it is an export of several sources, whose ids may collide: {quote_values(names)}. "
            "Import it once for each, with --source NAME."
        )
    cells.take_rows(np.flatnonzero(codes == values.to_pylist().index(source)))
    others = quote_values([name for name in names if name != source])
    cells.notes.append(f"Only the rows of {source} were read. Import it again with --source for {others}.")


def _set_fields(cells: Cells, table: TextTable, options: FileOptions) -> None:
    """Fill missing columns and blank cells. Empty rows stay empty."""
    has_content = np.zeros(len(table.lines), dtype=bool)
    for index in table.columns:
        if not has_content.all():
            has_content |= is_non_empty(table.get_column(index))
    has_content = (
        has_content if len(has_content) == len(cells.lines) else np.ones(len(cells.lines), dtype=bool)
    )
    # A file of outcomes may share its options with a file of forecasts.
    has_forecasts = table.layout.wide_patterns or cells.fields.keys() & {
        "probability",
        "value",
        "values",
        "distribution",
        "forecast_at",
        *JSON_FIELDS,
    }
    describes_questions = has_forecasts or "outcome" not in cells.fields
    for name, value in options.set.items():
        if not describes_questions and name not in ("question", "kind", "resolved_at", "published_at"):
            continue
        if name in cells.fields:
            cells.notes.append(
                f"There is a column for {name}, so {quote_value(value)} only fills its blank cells."
            )
        cells.headers.setdefault(name, f"(set to {value})")
        if parse_relative_time(value):
            cells.fields.setdefault(name, pa.repeat("", len(cells.lines)))
            continue
        filler = value
        if value == ROW_NUMBER:
            # Malformed lines are counted, so that repairing one renumbers nothing.
            malformed = np.searchsorted([line.line for line in table.malformed_lines], cells.lines)
            row_numbers = np.cumsum(has_content) + malformed if table.complete_line_count else cells.lines
            filler = pa.array(row_numbers).cast(pa.string())
        filled = pc.if_else(has_content, filler, "")
        if name == "metadata":
            cells.metadata = cells.metadata or {name: filled}
        elif name not in cells.fields:
            cells.fields[name] = filled
        elif value != ROW_NUMBER:
            cells.fields[name] = pc.if_else(is_non_empty(cells.fields[name]), cells.fields[name], filled)


def _read_wide_columns(cells: Cells, table: TextTable) -> None:
    patterns = table.layout.wide_patterns
    headers = [table.layout.headers[index].strip() for index in patterns]
    columns = [table.get_column(index) for index in patterns]
    names = list(dict.fromkeys(name for matched in patterns.values() for name in matched))
    description = ", ".join(
        dict.fromkeys(pattern for matched in patterns.values() for pattern in matched.values())
    )
    cells.headers |= dict.fromkeys(names, f"(headers {description})")
    if names[0] in POINT_FIELDS:
        parts = [
            _strip_pattern(header, matched[names[0]])
            for header, matched in zip(headers, patterns.values(), strict=True)
        ]
        cells.points = WidePoints(names[0], headers, parts, columns)
        if names[0] == "option" and len(table.layout.column_indices.get("outcome", ())) == len(parts) > 1:
            cells.fields["outcome"] = _name_winners(table, parts, cells.fields["outcome"])
        return
    if "question" in names and "outcome" in cells.fields:
        raise SourceError(
            "a row has several questions but one outcome. Leave it unread with "
            f"{format_unread_column_hint('outcome')}, and give the outcomes in a file of their own."
        )
    is_filled = np.stack([~match_pattern(column, BLANK) for column in columns], axis=1)
    if "question" not in names:  # a row without a forecast may still describe or resolve its question
        is_filled[:, 0] |= ~is_filled.any(axis=1) & is_non_empty(cells.fields["question"])
    if is_filled.sum() > MAX_ROWS:
        raise SourceError(f"it has more than {MAX_ROWS:,} forecasts. Split it into several files.")
    row_indices, column_indices = np.nonzero(is_filled)
    cells.take_rows(row_indices)
    stacked = pa.chunked_array([*column.chunks for column in columns], pa.string())
    number_field = "value" if cells.fields.keys() & {"quantile", "sample", "cdf"} else "probability"
    cells.fields[number_field] = stacked.take(column_indices * len(is_filled) + row_indices)
    cells.headers[number_field] = description
    for name in names:
        labels = [
            header if name in matched else ""
            for header, matched in zip(headers, patterns.values(), strict=True)
        ]
        values = pa.array(labels, pa.string()).take(column_indices)
        if name == "question" and name in cells.fields:
            joined = pc.binary_join_element_wise(cells.fields[name], values, "+")
            values = pc.if_else(is_non_empty(cells.fields[name]), joined, "")
        elif name in cells.fields:
            values = pc.if_else(is_non_empty(values), values, cells.fields[name])
        cells.fields[name] = values


def _name_winners(table: TextTable, options: list[str], joined: TextArray) -> TextArray:
    """Convert an outcome column per option, in the options' order in the file, to the winner's name."""
    indices = sorted(table.layout.column_indices["outcome"])
    flags = np.stack([parse_outcomes(table.get_column(index), {}) for index in indices], axis=1)
    is_one_hot = ((flags == 1).sum(axis=1) == 1) & ((flags == 0).sum(axis=1) == len(options) - 1)
    return pc.if_else(is_one_hot, pa.array(options, pa.string()).take(flags.argmax(axis=1)), joined)


def _strip_pattern(header: str, pattern: str) -> str:
    """Return `header` without the literal text before and after the wildcards of `pattern`."""
    parts = re.split(r"[*?]|\[.+?\]", pattern)
    if len(parts) == 1 or header.casefold() == pattern.casefold():
        return header
    return header[len(parts[0]) : len(header) - len(parts[-1])] or header
