"""The fields of a file, and the options for reading them."""

import io
import json
import re
import shlex
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple, get_args
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import AfterValidator, BeforeValidator, Field, field_validator

from calibd.connectors.base import Interval, Settings, parse_duration
from calibd.store.records import MAX_KEY_LENGTH
from calibd.store.segments import MAX_SEGMENT_NAME_LENGTH, MAX_SEGMENTS

FORECAST_FIELDS = (
    "probability",
    "forecast_at",
    "lead",
    "forecaster",
    "version",
    "question_source",
    "metadata",
)
QUESTION_FIELDS = ("due_at", "title", "link", "group", "tags", "opened_at", "by_date")
OUTCOME_FIELDS = ("outcome", "resolved_at", "published_at")
# In a long table, the field that tells a forecast's rows apart, and the field that has each row's number.
POINT_FIELDS = frozendict(option="probability", quantile="value", sample="value", cdf="value")
# Each holds a whole forecast as JSON, as in a push.
JSON_FIELDS = ("options", "quantiles", "cdf", "samples")
PARAMETER_FIELDS = ("distribution", "median", "width")
# Where `cdf` is a list: the range that its evenly spaced points span.
RANGE_FIELDS = ("range_min", "range_max", "zero_point", "open_lower_bound", "open_upper_bound")
# Read only from a file that `calibd export forecasts` wrote.
EXPORT_FIELDS = (
    "source",
    "axis",
    "claimed_at",
    "withdrawn_at",
    "style",
    "step",
    "closes_at",
    "spec",
    "detail",
    "history",
)
FIELDS = (
    *("question", *FORECAST_FIELDS, *QUESTION_FIELDS, "segments", "target", "kind", *OUTCOME_FIELDS),
    *("option", "quantile", "sample", "value", *JSON_FIELDS, "values", "ordered", "other", *PARAMETER_FIELDS),
    *RANGE_FIELDS,
)
TimeField = Literal["forecast_at", "due_at", "opened_at", "resolved_at", "published_at"]
TIME_FIELDS = (*get_args(TimeField), "claimed_at", "withdrawn_at", "closes_at")
WideField = Literal["forecaster", "version", "question", "lead", "option", "quantile", "sample"]
ROW_NUMBER = "#row"

OutcomeMeaning = Literal["yes", "no", "void", "withdrawn", "open"]
DateOrder = Literal["dmy", "mdy"]
ProbabilityScale = Literal["fraction", "percent"]
_Name = Annotated[str, Field(min_length=1, max_length=MAX_KEY_LENGTH)]
_Header = Annotated[str, Field(max_length=MAX_KEY_LENGTH)]  # empty: the field is not read
_MAX_QUOTED_VALUES = 20


def _to_word_list(value: object) -> list[str]:
    return [str(word) for word in (value if isinstance(value, list | tuple) else [value])]


def _validate_timezone(name: str) -> str:
    try:
        ZoneInfo(name)
    except ZoneInfoNotFoundError, ValueError, OSError:
        raise ValueError('expected a time zone such as "UTC" or "Europe/Berlin"') from None
    return name


_Timezone = Annotated[str, AfterValidator(_validate_timezone)]
_Words = Annotated[list[_Name], BeforeValidator(_to_word_list)]


class RelativeTime(NamedTuple):
    base_field: str
    offset: int  # microseconds


def parse_relative_time(text: str) -> RelativeTime | None:
    """Parse a value such as "forecast_at+30d". Return None for a constant, or raise `ValueError`."""
    if not (match := re.fullmatch(r"(\w+_at) *(?:([+-]) *(.*))?", text.strip())):
        return None
    if match[1] not in get_args(TimeField):
        raise ValueError(f"a time can be relative only to {', '.join(get_args(TimeField))}")
    return RelativeTime(match[1], int(f"{match[2]}1") * parse_duration(match[3]) if match[2] else 0)


class FileOptions(Settings):
    """The options shared by `calibd import` and a watched source."""

    columns: dict[str, _Header] = Field(default_factory=dict)
    wide: dict[WideField, _Words] = Field(default_factory=dict)  # glob patterns of headers
    set: dict[str, _Name] = Field(default_factory=dict)
    segments: Annotated[_Words, Field(max_length=MAX_SEGMENTS)] = Field(default_factory=list)
    outcomes: dict[OutcomeMeaning, Annotated[list[str], BeforeValidator(_to_word_list)]] = Field(
        default_factory=dict
    )
    timezone: _Timezone = "UTC"
    timezones: dict[TimeField, _Timezone] = Field(default_factory=dict)  # per-field overrides of `timezone`
    date_order: DateOrder | None = None
    probabilities: ProbabilityScale | None = None
    encoding: str | None = None
    sheet: _Name | None = None
    forecaster: _Name | None = None
    question_source: _Name | None = None
    by_date: bool = False
    step: Interval | None = None

    @field_validator("columns")
    @classmethod
    def _validate_columns(cls, columns: dict[str, str]) -> dict[str, str]:
        for field in columns:
            if field not in FIELDS:
                raise ValueError(
                    f"{quote_value(field)} is not a field; write FIELD=HEADER with one of {', '.join(FIELDS)}"
                )
        if columns.get("question") == "":
            raise ValueError("question is required, so it needs a header")
        return columns

    @field_validator("wide")
    @classmethod
    def _validate_wide(cls, wide: dict[WideField, list[str]]) -> dict[WideField, list[str]]:
        if len(wide) > 1 and wide.keys() & POINT_FIELDS.keys():
            raise ValueError("option, quantile and sample cannot be combined with another field")
        return wide

    @field_validator("set")
    @classmethod
    def _validate_set(cls, values: dict[str, str]) -> dict[str, str]:
        for field, value in values.items():
            if field not in FIELDS:
                raise ValueError(
                    f"{quote_value(field)} is not a field; write FIELD=VALUE with one of {', '.join(FIELDS)}"
                )
            if value == ROW_NUMBER and field not in ("question", "sample"):
                raise ValueError(f"only question and sample can be {ROW_NUMBER}")
            if parse_relative_time(value) and field not in TIME_FIELDS:
                raise ValueError(f"{field} is not a time, so it cannot be relative to one")
        return values

    @field_validator("segments")
    @classmethod
    def _validate_segments(cls, names: list[str]) -> list[str]:
        if any("=" in name or len(name) > MAX_SEGMENT_NAME_LENGTH for name in names):
            raise ValueError(
                f'expected a header of at most {MAX_SEGMENT_NAME_LENGTH} characters, without "="'
            )
        return names

    @field_validator("outcomes")
    @classmethod
    def _validate_outcomes(cls, outcomes: dict[OutcomeMeaning, list[str]]) -> dict[OutcomeMeaning, list[str]]:
        words = [word for spellings in outcomes.values() for word in {word.casefold() for word in spellings}]
        if len({*words}) < len(words):
            raise ValueError("a word may have only one meaning")
        return outcomes

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, name: str) -> str:
        try:
            io.TextIOWrapper(io.BytesIO(), name)
        except LookupError:
            raise ValueError('expected an encoding such as "utf-8", "utf-16" or "cp1252"') from None
        return name


def format_option_hint(name: str, value: str) -> str:
    """Format an option in both its command-line and its config syntax."""
    return f'--{name.replace("_", "-")} {value} (in a config, {name} = "{value}")'


def format_column_hint(field: str, header: str = "HEADER") -> str:
    return f'--column {field}={shlex.quote(header)} (in a config, columns.{field} = "{header}")'


def format_field_hint(option: str, field: str, value: str) -> str:
    """Format an entry of `wide` or `set` in both its command-line and its config syntax."""
    return f'--{option} {shlex.quote(f"{field}={value}")} (in a config, {option}.{field} = "{value}")'


def format_unread_column_hint(field: str) -> str:
    return f'--column {field}= (in a config, columns.{field} = "")'


def format_outcome_hint(**words: str) -> str:
    """Format the options that give each word a meaning, quoted for a shell and for TOML."""
    arguments = " ".join(f"--outcome {meaning}={shlex.quote(word)}" for meaning, word in words.items())
    keys = " and ".join(
        f"outcomes.{meaning} = [{json.dumps(word, ensure_ascii=False)}]" for meaning, word in words.items()
    )
    return f"{arguments} (in a config, {keys})"


def quote_value(value: str) -> str:
    """Quote a user's value without escaping. Only a value too long to be a key is truncated."""
    return f"'{value[:MAX_KEY_LENGTH]}'" + ("..." if len(value) > MAX_KEY_LENGTH else "")


def quote_values(values: Sequence[str]) -> str:
    omitted_count = len(values) - _MAX_QUOTED_VALUES
    quoted = ", ".join(map(quote_value, values[:_MAX_QUOTED_VALUES]))
    return f"{quoted} and {omitted_count} more" if omitted_count > 0 else quoted
