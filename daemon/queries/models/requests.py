"""The request model of each query.

A field's name (or alias) is the HTTP parameter, and with dashes the command-line option. Times, durations
and sampling rules stay text until `to_query` parses them. Importing this module does not load pandas.

Pydantic orders inherited fields from the last base class to the first.
"""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal, override

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from calibd.calibration.model.monitor import Correction, Scale, Truth
from calibd.daemon.errors import UserError
from calibd.store.times import parse_time
lazy from calibd.daemon.config.monitors import Selection
lazy from calibd.daemon.engine.planner import Query

ForecastKindName = Literal["binary", "categorical", "quantile", "cdf", "sample", "mean", "median"]

# The repeatable parameters, whose fields in `Query` and `Selection` are plural.
_PLURAL_FIELDS = frozendict(
    source="sources",
    forecaster="forecasters",
    tag="tags",
    target="targets",
    location="locations",
    horizon="horizons",
)


@dataclass(frozen=True)
class Metavar:
    """Field metadata: the placeholder for the option's value in `--help`."""

    text: str


_TimeText = Annotated[str | None, Metavar("T")]
_DurationText = Annotated[str | None, Metavar("TIME")]
_NumberText = Annotated[str | None, Metavar("N")]
_RecordedBy = Annotated[
    str | None, Metavar("B"), Field(description="hide what was stored after this batch or time")
]
_Offset = Annotated[int, Field(ge=0, le=10**9, description="how many to skip")]


class Request(BaseModel):
    """The base of every request."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        hide_input_in_errors=True,
        coerce_numbers_to_str=True,
        validate_by_name=True,
    )

    def to_query(self) -> Query:
        """Return the parsed view and selection, or raise `UserError` naming each invalid option."""
        values = {name: value for name, value in self._get_query_values().items() if value not in (None, ())}
        try:
            selection = Selection(**{name: values[name] for name in Selection.model_fields if name in values})
            return Query(
                **{name: values[name] for name in Query.model_fields if name in values}, selection=selection
            )
        except ValidationError as error:
            raise UserError(format_option_errors(error)) from None

    def _get_query_values(self) -> dict[str, Any]:
        """Return the field values under the names that `Query` and `Selection` use."""
        return {_PLURAL_FIELDS.get(name, name): value for name, value in self}


class SourceFields(Request):
    source: Annotated[tuple[str, ...], Metavar("S")] = Field(
        default=(), description="default: all; repeatable"
    )


class ViewFields(Request):
    """The point in time from which the facts are seen."""

    as_of: _TimeText = Field(
        default=None, description="see only what had been published by this date or time"
    )
    recorded_by: _RecordedBy = None


class SelectionFields(SourceFields):
    """Which forecasts are evaluated. A field that is not set keeps the monitor's value."""

    monitor: Annotated[str | None, Metavar("NAME")] = Field(
        default=None, description="start from this [monitors.NAME] table"
    )
    forecaster: Annotated[tuple[str, ...], Metavar("F")] = Field(
        default=(), description="default: all; repeatable"
    )
    tag: Annotated[tuple[str, ...], Metavar("TAG")] = Field(
        default=(), description="only questions with any of these tags"
    )
    where: Annotated[tuple[str, ...], Metavar("NAME=VALUE")] = Field(
        default=(), description="only forecasts in this segment; several combine with AND"
    )
    pool: bool | None = Field(default=None, description="merge a source's forecasters into one result")
    sample: Annotated[str | None, Metavar("R")] = Field(
        default=None, description="every, first, life or lead:7d; default: by the kind of forecaster"
    )
    grace: _DurationText = Field(
        default=None, description="how long an overdue question is waited for; default: 30d"
    )
    target: Annotated[tuple[str, ...], Metavar("T")] = Field(
        default=(), description="a hub's target; repeatable"
    )
    location: Annotated[tuple[str, ...], Metavar("L")] = Field(
        default=(), description="a hub's location; repeatable"
    )
    horizon: Annotated[tuple[int, ...], Metavar("N")] = Field(
        default=(), description="default: 0 and up; repeatable"
    )
    include_late: bool | None = Field(default=None, description="score late forecasts too, hindsight and all")
    truth: Truth | None = Field(
        default=None, description="which release of a revised outcome; default: latest"
    )
    scale: Scale | None = Field(
        default=None, description="log scores quantiles as ln(x + 1); default: natural"
    )
    clip: Annotated[str | None, Metavar("P")] = Field(
        default=None, description="the log loss clips probabilities to P and 1 - P; default: 0.001"
    )


class CountingFields(Request):
    """Which questions count: the bias correction and the range of due dates."""

    correction: Correction | None = Field(default=None, description="default: settled")
    window: _DurationText = Field(
        default=None, description="only questions due within this time before the as-of time"
    )
    due_from: _TimeText = Field(default=None, description="only questions due from this time")
    due_to: _TimeText = Field(default=None, description="only questions due before this time")


class EvaluationRequest(ViewFields, CountingFields, SelectionFields):
    """The fields that reports, histories, leaderboards, audits and exports share."""


class ReportRequest(EvaluationRequest):
    by: Annotated[str | None, Metavar("NAME")] = Field(
        default=None, description="add the figures for each tag, lead (time), or value of a segment"
    )


class HistoryRequest(EvaluationRequest):
    kind: ForecastKindName | None = Field(default=None, description="default: all")


class LeaderboardRequest(EvaluationRequest):
    by: Annotated[tuple[str, ...], Metavar("NAME")] = Field(
        default=(),
        description="horizon, round, month, tag, location or a segment; cohort combines with one of them",
    )
    baseline: Annotated[str | None, Metavar("F")] = Field(
        default=None, description="scale skill to this forecaster; default: one named as a baseline"
    )
    min_questions: Annotated[int | None, Metavar("N")] = Field(
        default=None, description="the fewest that earn a rank; default: 10"
    )
    pairwise: bool = Field(default=False, description="add the ratio of losses for each pair")


class _SideFields(Request):
    a: str = Field(description="NAME, NAME@VERSION or crowd; SOURCE/NAME if several sources have the name")
    b: str = Field(description="the other side, in the same form")


class CompareRequest(EvaluationRequest, _SideFields):
    sample: Annotated[str | None, Metavar("R")] = Field(
        default=None, description="first, or a lead time such as lead:7d; default: first"
    )


class AuditRequest(EvaluationRequest):
    limit: Annotated[int, Metavar("N")] = Field(
        default=5, ge=0, le=100_000, description="examples in each list; default: 5"
    )


class RecalibrateRequest(ViewFields, SelectionFields):
    pass


class BacktestRequest(SelectionFields):
    from_: _TimeText = Field(default=None, validation_alias="from", description="the first day to evaluate")
    to: _TimeText = Field(default=None, description="the last; default: now")
    false_alarm_years: _NumberText = Field(default=None, description="default: 40")
    max_brier: _NumberText = Field(default=None, description="the Brier score above which SkillDropped fires")
    day_cap: _NumberText = Field(default=None, description="the most that one due day can weigh; default: 20")
    baseline_from: _TimeText = Field(
        default=None, description="fit the drift baseline to forecasts made from T on"
    )
    baseline_to: _TimeText = Field(default=None, description="and up to this day; default: until 800 groups")
    recorded: bool = Field(default=False, description="replay the daemon's own evaluations instead")
    recorded_by: _RecordedBy = None

    def parse_period(self) -> tuple[int | None, int | None]:
        """Return the times of `from` and `to`, or raise `UserError`."""
        try:
            start, end = (None if text is None else parse_time(text) for text in (self.from_, self.to))
        except ValueError as error:
            raise UserError(f"--from and --to: {error}") from None
        return start, end

    @override
    def _get_query_values(self) -> dict[str, Any]:
        return {**super()._get_query_values(), "as_of": self.to}


class StatusRequest(ViewFields, SourceFields):
    pass


class AlertsRequest(ViewFields, SourceFields):
    firing: bool = Field(default=False, description="only those that have not resolved")
    limit: int = Field(default=100, ge=1, le=1000, description="default: 100")
    offset: _Offset = 0


class DistributionsRequest(ViewFields):
    source: str | None = Field(default=None, description="a hub or a crowd; default: the first")
    target: str | None = Field(default=None, description="default: the one with the most questions")
    location: str | None = Field(default=None, description="default: the nation, or the most frequent")
    horizon: int | None = Field(default=None, description="default: 1")
    round: str | None = Field(default=None, description="default: the latest")

    @override
    def _get_query_values(self) -> dict[str, Any]:
        return {
            "sources": (self.source,) if self.source else (),
            "as_of": self.as_of,
            "recorded_by": self.recorded_by,
        }


class RejectsRequest(ViewFields, SourceFields):
    limit: int = Field(default=100, ge=1, le=1000, description="default: 100")
    offset: _Offset = 0


class _SearchFields(Request):
    search: str = Field(default="", description="words that must all be in the title, id or tags")


class QuestionsRequest(ViewFields, SourceFields, _SearchFields):
    limit: int = Field(default=50, ge=1, le=1000, description="default: 50")
    offset: _Offset = 0


class _QuestionFields(Request):
    source: str = Field(description="one that has or forecast it")
    id: str = Field(description="the question's id at its source")
    forecaster: tuple[str, ...] = Field(default=(), description="default: all; repeatable")


class QuestionRequest(ViewFields, _QuestionFields):
    limit: int = Field(default=500, ge=1, le=2000, description="default: 500")
    offset: _Offset = 0

    @override
    def _get_query_values(self) -> dict[str, Any]:
        """`forecaster` only filters the list, so an unknown name is not an error."""
        return {"sources": (self.source,), "as_of": self.as_of, "recorded_by": self.recorded_by}


def format_option_errors(error: ValidationError) -> str:
    """Return each invalid option and its cause. Field names are spelled as options; quoted values stay."""

    def format_option(field: str) -> str:
        return f"--{field.replace('_', '-')}"

    def format_error(location: tuple[int | str, ...], message: str) -> str:
        if location:
            return f"{format_option(str(location[0]))}: {message}"
        # A model validator's message names fields and quotes no value.
        return re.sub(r"\w+_\w+", lambda match: format_option(match[0]), message)

    return "; ".join(
        format_error(detail["loc"], detail["msg"].removeprefix("Value error, ")) for detail in error.errors()
    )
