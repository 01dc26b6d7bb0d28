"""Map a file's columns to fields."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property

from calibd.connectors.base import SourceError
from calibd.connectors.files.options import (
    EXPORT_FIELDS,
    FIELDS,
    JSON_FIELDS,
    PARAMETER_FIELDS,
    POINT_FIELDS,
    QUESTION_FIELDS,
    RANGE_FIELDS,
    FileOptions,
    format_column_hint,
    quote_value,
    quote_values,
)
from calibd.connectors.files.shapes import advise_on_missing_fields

# Other programs use these headers for other things, such as the predicted side or the forecast's own time.
_AMBIGUOUS_FIELDS = (
    "outcome",
    "published_at",
    "version",
    "metadata",
    "target",
    "kind",
    "segments",
    "lead",
    "values",
    "option",
    "quantile",
    "sample",
    "value",
    *JSON_FIELDS,
    *PARAMETER_FIELDS,
)
# The default headers in Fatebook's CSV export, which has no ids.
FATEBOOK_HEADERS = frozendict(
    question="Question title+Multiple choice option+Question created at",
    group="Question title+Question created at",
    title="Question title+Multiple choice option",
    forecaster="Forecast created by",
    probability="Forecast (scale = 0-1)",
    forecast_at="Forecast created at",
    opened_at="Question created at",
    due_at="Question resolve by",
    outcome="Resolution",
    tags="Question tags",
)
_EXPORT_SIGNATURE = frozenset({"source", "question", "axis", "values", "claimed_at", "scored_outcome"})
# Without the key field, the value field would be stored under a wrong name or time.
_REQUIRED_BY = {"forecaster": "probability", "question_source": "probability"} | dict.fromkeys(
    ["resolved_at", "published_at"], "outcome"
)


@dataclass(frozen=True)
class ColumnLayout:
    headers: Sequence[str]
    column_indices: Mapping[str, Sequence[int]]  # by field: the columns that are joined to form it
    notes: Sequence[str]
    # By column index: the fields whose value is its header, each with the pattern that it matched.
    wide_patterns: Mapping[int, Mapping[str, str]] = frozendict()
    segment_indices: Mapping[str, int] = frozendict()
    is_export: bool = False

    @property
    def used_indices(self) -> list[int]:
        indices = {*indices for indices in self.column_indices.values()}
        return sorted({*indices, *self.wide_patterns, *self.segment_indices.values()})

    @property
    def headers_by_field(self) -> dict[str, str]:
        return {
            field: "+".join(self.headers[index] for index in indices)
            for field, indices in self.column_indices.items()
        }


@dataclass(frozen=True)
class ColumnMatcher:
    """Matches headers to fields, ignoring case, spacing and punctuation."""

    options: FileOptions
    # True if the mapping applies to several files, some of which may have only forecasts or only outcomes.
    is_shared: bool = False

    @cached_property
    def columns(self) -> Mapping[str, str]:
        return self.options.columns

    def count_fields(self, headers: Sequence[str]) -> int:
        """Count the fields that `headers` would provide."""
        index = _HeaderIndex(headers)
        field_count = sum(bool(self._find_columns(index, field)) for field in FIELDS)
        # A pattern such as "*" matches any row, so it only shows that the separator splits this one.
        is_wide = len(headers) > 1 and any(map(self._match_wide, headers))
        return field_count + is_wide

    def may_read(self, header: str) -> bool:
        """Return whether a column named `header` could provide a field, whatever the other columns are."""
        index = _HeaderIndex([header])
        names = [
            *(self.columns.get(field, field) for field in FIELDS),
            *EXPORT_FIELDS,
            *self.options.segments,
        ]
        is_named = any(index.find(part) for name in names for part in (name, *name.split("+")))
        return is_named or bool(self._match_wide(header))

    def build_layout(self, headers: Sequence[str], sample: Sequence[Sequence[str]] = ()) -> ColumnLayout:
        """Map `headers` to fields, or raise `SourceError`.

        The rows in `sample` only affect error messages.
        """
        index, is_export = _HeaderIndex(headers), set(headers) >= _EXPORT_SIGNATURE
        fields = (*FIELDS, *EXPORT_FIELDS) if is_export else FIELDS
        candidates = {field: parts for field in fields if (parts := self._find_columns(index, field))}
        column_indices = {field: [part[0] for part in parts] for field, parts in candidates.items()}
        segment_indices = self._find_segments(index, headers)
        mapped = {*column_indices.get(field, ()) for field in self.columns} | {*segment_indices.values()}
        for field in _AMBIGUOUS_FIELDS:
            if field not in self.columns and mapped.intersection(column_indices.get(field, ())):
                del column_indices[field]
        for field in () if is_export else self._list_unrelated_fields(column_indices):
            del column_indices[field]
        for field in column_indices:
            if duplicates := next((part for part in candidates[field] if len(part) > 1), None):
                name = headers[duplicates[0]]
                raise SourceError(
                    f"two columns are named {quote_value(name)}, so {field} is ambiguous. Rename one."
                )
        used = {*indices for indices in column_indices.values()} | mapped
        wide_patterns = self._find_wide_columns(headers, used, "outcome" in column_indices)
        used |= wide_patterns.keys()
        unread = {
            index: header for index, header in enumerate(headers) if index not in used and header.strip()
        }
        notes = self._check_absent_mappings(column_indices, headers)
        provided = {*column_indices} | {*patterns for patterns in wide_patterns.values()}
        provided |= {"probability"} if wide_patterns else set()
        if missing := self._list_missing_fields(provided):
            advice = advise_on_missing_fields(missing, unread, sample)
            raise SourceError(
                f"no column for {' or '.join(missing)}. The columns are {quote_values(headers)}. {advice}"
            )
        notes += [] if is_export else self._describe_unread_columns(provided, unread)
        return ColumnLayout(headers, column_indices, notes, wide_patterns, segment_indices, is_export)

    def _list_unrelated_fields(self, column_indices: Mapping[str, object]) -> list[str]:
        """Return the fields that only matched a common header, and lack the fields that go with them."""
        present = {*column_indices, *self.options.set}
        unrelated = {"lead"} if "forecast_at" in present else set()
        if self.options.wide:
            unrelated |= {"probability", "value", "values", *JSON_FIELDS, *PARAMETER_FIELDS}
            unrelated |= POINT_FIELDS.keys() if self.options.wide.keys() & POINT_FIELDS.keys() else set()
        points = present & {"quantile", "sample", "cdf"}
        has_values = "value" in present or bool(self.options.wide)
        if not (points and has_values) or ("probability" in present and not points & self.columns.keys()):
            unrelated |= {"quantile", "sample", "value"}
        if not present >= {*PARAMETER_FIELDS}:
            unrelated |= {*PARAMETER_FIELDS}
        if "cdf" not in present:
            unrelated |= {*RANGE_FIELDS}
        if "options" not in present:
            unrelated |= {"values"}
        related = (present - unrelated) | (present & self.columns.keys()) | self.options.wide.keys()
        if not related & {"option", "options"}:
            unrelated |= {"ordered", "other"}
        # In a table of predictions, `target` is the label.
        if not related & {"quantile", "sample", "quantiles", "cdf", "samples", "distribution"}:
            unrelated |= {"target"}
        return [field for field in column_indices if field in unrelated and field not in self.columns]

    def _match_wide(self, header: str) -> dict[str, str]:
        """Return the fields whose value is `header`, each with a pattern that matches it."""
        name = header.strip().casefold()
        return {
            field: pattern
            for field, patterns in self.options.wide.items()
            for pattern in patterns
            if name and (name == pattern.casefold() or fnmatchcase(name, pattern.casefold()))
        }

    def _find_wide_columns(
        self, headers: Sequence[str], used: set[int], has_outcome: bool
    ) -> dict[int, dict[str, str]]:
        matches = {
            index: self._match_wide(header) for index, header in enumerate(headers) if index not in used
        }
        columns = {index: patterns for index, patterns in matches.items() if patterns}
        if self.is_shared and has_outcome and not columns:
            return {}
        for field, patterns in self.options.wide.items():
            if not any(field in matched for matched in columns.values()):
                raise SourceError(
                    f"no unused column matches {quote_values(patterns)}, the wide pattern of {field}. "
                    f"The columns are {quote_values(headers)}."
                )
        names = [headers[index].strip() for index in columns]
        if len(set(names)) < len(names):
            raise SourceError(
                f"two columns are named {quote_value(max(names, key=names.count))}. Rename one."
            )
        return columns

    def _find_segments(self, index: _HeaderIndex, headers: Sequence[str]) -> dict[str, int]:
        matches = {name: index.find(name) for name in self.options.segments}
        has_forecasts = any(self._find_columns(index, field) for field in ("probability", "forecast_at"))
        for name, indices in matches.items():
            if len(indices) > 1 or (not indices and (has_forecasts or not self.is_shared)):
                raise SourceError(
                    f"the segment {quote_value(name)} needs exactly one column of that name. "
                    f"The columns are {quote_values(headers)}."
                )
        return {name: indices[0] for name, indices in matches.items() if indices}

    def _list_missing_fields(self, provided: set[str]) -> list[str]:
        has_values = bool(provided & {"probability", "value", "values", "distribution", *JSON_FIELDS})
        has_values |= "probability" in self.options.set
        is_forecast_table = "forecast_at" in provided or not provided & {
            *QUESTION_FIELDS,
            "outcome",
            "segments",
        }
        # A table of questions may list their options.
        is_forecast_table |= bool(provided & {"probability", "value", "values", "quantiles", "samples"})
        available = {*provided, *self.options.set}
        available |= {"probability"} if has_values else set()
        available |= {"forecast_at"} if "lead" in available else set()
        required = ["question", *(["probability", "forecast_at"] if is_forecast_table else [])]
        return [field for field in required if field not in available]

    def _find_columns(self, index: _HeaderIndex, field: str) -> list[list[int]]:
        defaults: Mapping[str, str] = FATEBOOK_HEADERS if index.find(FATEBOOK_HEADERS["probability"]) else {}
        header_name = self.columns.get(field, defaults.get(field, field))
        if not header_name:
            return []
        whole_match = index.find(header_name)
        parts = [index.find(name) for name in header_name.split("+")]
        return [whole_match] if whole_match else parts if all(parts) else []

    def _check_absent_mappings(
        self, column_indices: Mapping[str, object], headers: Sequence[str]
    ) -> list[str]:
        notes = []
        for field, header_name in self.columns.items():
            if field in column_indices or not header_name:
                continue
            if not self.is_shared or field == "question" or _REQUIRED_BY.get(field) in column_indices:
                raise SourceError(
                    f"no column {quote_value(header_name)} for {field}. "
                    f"The columns are {quote_values(headers)}."
                )
            notes.append(f"There is no column {quote_value(header_name)}, so no {field} was read.")
        return notes

    def _describe_unread_columns(self, provided: set[str], unread: Mapping[int, str]) -> list[str]:
        """Return a note on the unread columns, because one of them may hold a missing field."""
        if not unread:
            return []
        available = {*provided, *self.options.set}
        available |= {"probability"} if provided & {"value", "distribution", *JSON_FIELDS} else set()
        missing = [
            field
            for field in ("probability", "due_at", "outcome")
            if field not in available and self.columns.get(field) != ""
        ]
        advice = (
            f" If one holds {' or '.join(missing)}, use {format_column_hint(missing[0])}." if missing else ""
        )
        return [f"Columns not read: {quote_values(list(unread.values()))}.{advice}"]


def describe_mapping(headers_by_field: Mapping[str, str]) -> str:
    return ", ".join(f"{field}={quote_value(header)}" for field, header in headers_by_field.items())


class _HeaderIndex:
    def __init__(self, headers: Sequence[str]) -> None:
        self._exact: dict[str, list[int]] = {}
        self._normalized: dict[str, list[int]] = {}
        for column_index, header in enumerate(headers):
            self._exact.setdefault(header.strip(), []).append(column_index)
            self._normalized.setdefault(_normalize_header(header), []).append(column_index)

    def find(self, name: str) -> list[int]:
        normalized = "" if "+" in name else _normalize_header(name)
        return self._exact.get(name.strip()) or (self._normalized.get(normalized, []) if normalized else [])


def _normalize_header(name: str) -> str:
    """Return `name` without case, spacing and punctuation."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", name).casefold()))
