"""Models of `[monitors.NAME]`, `[ensembles.NAME]` and `[cohorts]`. Requests share the monitor fields."""

from dataclasses import replace
from datetime import date
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from calibd.alerts.settings import AlertName
from calibd.calibration.model.monitor import Correction, Monitor, Sample, Scale, Truth
from calibd.calibration.model.segments import merge_conditions, parse_conditions
from calibd.calibration.selection.ensembles import Ensemble, EnsembleMethod
from calibd.connectors.base import Duration, Settings, parse_duration
from calibd.store.times import DAY, parse_time

_SAMPLE_RULES: dict[object, Literal["every", "first", "life"]] = {
    "every": "every",
    "first": "first",
    "life": "life",
}


def _parse_sample(text: object) -> Sample:
    if isinstance(text, str) and text.startswith("lead:"):
        return Sample("lead", parse_duration(text.removeprefix("lead:")))
    if isinstance(text, str) and text in _SAMPLE_RULES:
        return Sample(_SAMPLE_RULES[text])
    raise ValueError("expected every, first, life, or a lead time such as lead:7d")


def _parse_time_value(value: object) -> int:
    return parse_time(value.isoformat() if isinstance(value, date) else str(value))


def _parse_where(value: object) -> tuple[str, ...]:
    """Return the conditions of a table {NAME = VALUE}, or of a list of NAME=VALUE."""
    if isinstance(value, dict) and all(type(item) in (str, int) for item in value.values()):
        value = [f"{name}={item}" for name, item in value.items()]
    if not isinstance(value, list | tuple) or not all(
        isinstance(item, str) and item.find("=") > 0 for item in value
    ):
        raise ValueError("expected NAME=VALUE conditions, such as country=de")
    if len(parse_conditions(value)) < len(set(value)):
        raise ValueError("conditions combine with AND, so two values of one name match nothing; keep one")
    return merge_conditions(*value)


Time = Annotated[int, BeforeValidator(_parse_time_value)]


class Selection(Settings):
    """Overrides for the fields of `Monitor`. None keeps the monitor's value."""

    forecasters: tuple[str, ...] | None = None
    tags: tuple[str, ...] | None = None
    where: Annotated[tuple[str, ...], PlainValidator(_parse_where)] | None = None
    pool: bool | None = None
    correction: Correction | None = None
    sample: Annotated[Sample, PlainValidator(_parse_sample)] | None = None
    window: Duration | None = None
    due_from: Time | None = None
    due_to: Time | None = None
    grace: Duration | None = None
    false_alarm_years: float | None = Field(default=None, ge=1, le=1e6)
    day_cap: float | None = Field(default=None, gt=1, le=1e100)
    max_brier: float | None = Field(default=None, ge=0.001, lt=1)
    baseline_from: Time | None = None
    baseline_to: Time | None = None
    horizons: tuple[int, ...] | None = None
    locations: tuple[str, ...] | None = None
    targets: tuple[str, ...] | None = None
    include_late: bool | None = None
    truth: Truth | None = None
    scale: Scale | None = None
    clip: float | None = Field(default=None, ge=1e-15, lt=0.5)

    @model_validator(mode="after")
    def _validate_periods(self) -> Self:
        if self.due_from is not None and self.due_to is not None and self.due_from >= self.due_to:
            raise ValueError("due_from is not before due_to; swap them")
        start, end = self.baseline_from, self.baseline_to
        if start is not None and end is not None and start // DAY > end // DAY:
            raise ValueError("baseline_from is after baseline_to; swap them")
        return self

    def apply_to(self, monitor: Monitor) -> Monitor:
        overrides: dict[str, Any] = {name: getattr(self, name) for name in Selection.model_fields}
        overrides["where"] = merge_conditions(*monitor.where, *(self.where or ()))
        return replace(monitor, **{name: value for name, value in overrides.items() if value is not None})


class MonitorSettings(Selection):
    """A table named after a source configures its default monitor; any other table adds a monitor."""

    source: str | None = None
    by: tuple[Annotated[str, Field(pattern="^[^=]+$")], ...] = ()  # segment names
    limit: int = Field(default=100, ge=0, le=10_000)  # maximum number of results that export and alert
    disabled: tuple[AlertName, ...] = ()  # in addition to `alerts.disabled`
    forecasts_changed: bool | None = None

    @property
    def monitor(self) -> Monitor:
        return self.apply_to(
            Monitor(by=tuple(dict.fromkeys(self.by)), forecasts_changed=self.forecasts_changed)
        )


class EnsembleSettings(Settings):
    """`members` and `exclude` hold forecaster names, or patterns such as `FluSight-*`."""

    source: str
    members: tuple[str, ...] = Field(default=(), min_length=1)
    exclude: tuple[str, ...] | None = None
    method: EnsembleMethod = "mean"
    trim: float = Field(default=0.2, gt=0, lt=0.5)  # the fraction dropped from each end

    @model_validator(mode="after")
    def _validate_trim(self) -> Self:
        if "trim" in self.model_fields_set and self.method != "trimmed":
            raise ValueError('trim has no effect without method = "trimmed"; set that, or remove it')
        return self

    @property
    def ensemble(self) -> Ensemble:
        return Ensemble(self.members, self.exclude, self.method, self.trim)


class ForecasterGroups(Settings):
    """The config sections that group forecasters."""

    ensembles: dict[str, EnsembleSettings] = Field(default_factory=dict)
    cohorts: dict[str, tuple[str, ...]] = Field(default_factory=dict)  # names or patterns
