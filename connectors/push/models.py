"""The schemas of pushed records.

Field names match those of files; descriptions go in the OpenAPI document.
"""

from contextlib import suppress
from datetime import date
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WithJsonSchema,
    WrapValidator,
    field_validator,
    model_validator,
)

from calibd.connectors.distributions import MAX_POINTS
from calibd.connectors.json_fields import parse_iso_time
from calibd.store.records import (
    MAX_KEY_LENGTH,
    MAX_METADATA_LENGTH,
    MAX_TEXT_LENGTH,
    Kind,
    clean_text,
    to_json,
)
from calibd.store.times import DAY, SECOND
from calibd.store.validation import clip_rounding_errors

MAX_VECTOR_LENGTH = 500
MAX_TAGS = 50


def _parse_start_time(value: object) -> int:
    try:
        return parse_iso_time(value)
    except ValueError, TypeError, OverflowError:
        raise ValueError('expected a date or time such as "2027-03-01" or "2027-03-01T12:00:00Z"') from None


def _parse_end_time(value: object) -> int:
    with suppress(ValueError, TypeError):
        date.fromisoformat(value)  # type: ignore[arg-type]
        return _parse_start_time(value) + DAY - 1
    return _parse_start_time(value)


def parse_date_in_seconds(value: object) -> float:
    """Parse a forecast or observed date. A date alone is the end of that day."""
    return float(_parse_end_time(value) // SECOND)


def _convert_id_to_text(value: object) -> object:
    return str(value) if type(value) is int else value


def clip_probability[Value](value: Value) -> Value | float:
    return (
        float(clip_rounding_errors(np.array([value]))[0])
        if isinstance(value, float) and not 0 <= value <= 1
        else value
    )


def _build_union_validator(expected: str) -> WrapValidator:
    """Return a validator that reports one error for a union, instead of one per member."""

    def validate_union(value: object, validate: ValidatorFunctionWrapHandler) -> object:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError(f"expected {expected}") from None

    return WrapValidator(validate_union)


_TIME = WithJsonSchema({"type": "string", "examples": ["2027-03-01", "2027-03-01T12:00:00Z"]})
StartTime = Annotated[int, BeforeValidator(_parse_start_time), _TIME]
EndTime = Annotated[int, BeforeValidator(_parse_end_time), _TIME]
Name = Annotated[str, Field(min_length=1, max_length=MAX_KEY_LENGTH), AfterValidator(clean_text)]
Id = Annotated[Name, BeforeValidator(_convert_id_to_text, json_schema_input_type=Name | int)]
Text = Annotated[str, Field(max_length=MAX_TEXT_LENGTH)]
Probability = Annotated[float, Field(ge=0, le=1), BeforeValidator(clip_probability)]
Tags = Annotated[
    Annotated[list[Name], Field(max_length=MAX_TAGS)] | Text, _build_union_validator(f"up to {MAX_TAGS} tags")
]
Outcome = Annotated[
    bool | float | Name | Annotated[list[Name], Field(min_length=1, max_length=MAX_VECTOR_LENGTH)],
    _build_union_validator('yes or no, a number, the winning options, "void" or "withdrawn"'),
]
Ignored = Annotated[Text | None, Field(description="Ignored: the server stamps whatever it is sent.")]


class PushedRecord(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    question: Id = Field(description="The question's id.")


class PushedQuestion(PushedRecord):
    """A question. A field that is left out stays as stored."""

    due_at: EndTime | None = Field(
        default=None, description="When it is scheduled to resolve. Needed when new."
    )
    opened_at: StartTime | None = None
    title: Text | None = None
    link: Text | None = None
    group: Id | None = Field(default=None, description="Shared by questions that hang on one event.")
    tags: Tags | None = None
    segments: dict[str, Id] | None = Field(
        default=None,
        description="Named dimensions. They replace the stored ones.",
        examples=[{"country": "de"}],
    )
    target: Name | None = Field(default=None, description="What is measured. Scores never pool targets.")
    by_date: bool | None = Field(default=None, description="It asks whether something happens by due_at.")


class PushedForecast(PushedQuestion):
    """A forecast: a probability, options or a distribution. It may describe its question."""

    question: Id = Field(default="", description="The question's id, unless target and round identify it.")
    location: Id | None = Field(default=None, description="Of a hub's question, in place of its id.")
    round: StartTime | None = Field(default=None, description="The date of a hub's round, stored or coming.")
    horizon: int | None = Field(default=None, description="Of a hub's question, in place of its id.")
    forecaster: Id | None = Field(default=None, description="By default, the push source's name.")
    version: Id | None = Field(default=None, description="The forecaster's version. Each is scored apart.")
    question_source: Name | None = Field(default=None, description="The source that follows the question.")
    forecast_at: Ignored = None
    probability: Probability | None = None
    options: Annotated[dict[Name, Probability], Field(min_length=2, max_length=MAX_VECTOR_LENGTH)] | None = (
        Field(default=None, description="Each option's probability. They sum to 1.")
    )
    ordered: bool = Field(default=False, description="The options have an order, which is the one given.")
    other: Name | None = Field(default=None, description="The option that wins if an unlisted one does.")
    quantiles: Annotated[dict[str, float], Field(min_length=1, max_length=MAX_VECTOR_LENGTH)] | None = Field(
        default=None, description="Each level's value.", examples=[{"0.05": 80, "0.5": 100, "0.95": 140}]
    )
    distribution: Literal["normal", "lognormal"] | None = Field(
        default=None, description="Given by median and width, and stored as the hubs' 23 quantiles."
    )
    median: float | None = None
    width: Annotated[float, Field(gt=0)] | None = Field(
        default=None, description="The standard deviation: of the natural logarithm, for a lognormal."
    )

    cdf: Annotated[dict[str, Probability], Field(min_length=2, max_length=MAX_POINTS)] | None = Field(
        default=None, description="The probability of an outcome up to each number or date."
    )
    samples: (
        Annotated[
            list[float] | list[str],
            Field(min_length=1, max_length=MAX_POINTS),
            _build_union_validator(f"1 to {MAX_POINTS:,} numbers, or dates"),
        ]
        | None
    ) = Field(default=None, description="Random draws: numbers or dates.")
    metadata: dict[str, Any] | None = Field(
        default=None, description="Shown with the forecast, and not scored."
    )

    @property
    def kind(self) -> Kind:
        forms: dict[Kind, object] = {
            "binary": self.probability,
            "categorical": self.options,
            "cdf": self.cdf,
            "sample": self.samples,
        }
        return next((kind for kind, form in forms.items() if form is not None), "quantile")

    @property
    def is_date(self) -> bool:
        """Whether the forecast is a distribution over dates."""
        first = next(iter(self.cdf or self.samples or ()), None)
        return isinstance(first, str) and first[4:5] == first[7:8] == "-"

    @field_validator("metadata")
    @classmethod
    def _validate_metadata(cls, metadata: dict[str, Any] | None) -> dict[str, Any] | None:
        if len(to_json(metadata)) > MAX_METADATA_LENGTH:
            raise ValueError(f"expected at most {MAX_METADATA_LENGTH:,} characters of JSON")
        return metadata

    @model_validator(mode="after")
    def _validate_question(self) -> Self:
        if self.question and (self.location, self.round, self.horizon) != (None, None, None):
            raise ValueError("give question, or location, round and horizon, but not both")
        if not self.question and None in (self.question_source, self.target, self.round):
            raise ValueError(
                "question: give it, or a hub's question_source, target, location, round and horizon"
            )
        return self

    @field_validator("quantiles")
    @classmethod
    def _validate_levels(cls, quantiles: dict[str, float] | None) -> dict[str, float] | None:
        with suppress(ValueError):
            if all(0 <= float(level) <= 1 for level in quantiles or ()):
                return quantiles
        raise ValueError('expected levels from 0 to 1 as keys, such as {"0.5": 100}')

    @model_validator(mode="after")
    def _validate_forecast_form(self) -> Self:
        forms = (self.probability, self.options, self.quantiles, self.distribution, self.cdf, self.samples)
        if len({part is None for part in (self.distribution, self.median, self.width)}) > 1:
            raise ValueError('give distribution ("normal" or "lognormal"), median and width together')
        if sum(form is not None for form in forms) != 1:
            raise ValueError(
                "give exactly one of probability, options, quantiles, cdf, samples and distribution"
            )
        if self.distribution == "lognormal" and (self.median or 0) <= 0:
            raise ValueError("a lognormal's median must be above 0")
        if (self.ordered and not self.options) or (self.other and self.other not in (self.options or ())):
            raise ValueError("ordered needs options, and other must be one of them")
        return self


class PushedResolution(PushedRecord):
    """An outcome. A different one later is a correction."""

    outcome: Outcome = Field(
        description='Yes or no, the observed number or date, the winning options, "void" or "withdrawn".'
    )
    resolved_at: EndTime | None = Field(default=None, description="When the event happened, if known.")
    published_at: Ignored = None


def format_validation_error(error: Any) -> str:
    """Format a pydantic error without its input value."""
    field = ".".join(str(part)[:60] for part in error["loc"][:2])
    message = {"extra_forbidden": "unknown field", "model_type": "expected an object"}.get(error["type"])
    return f"{field}: " * bool(field) + (message or str(error["msg"]).removeprefix("Value error, "))
