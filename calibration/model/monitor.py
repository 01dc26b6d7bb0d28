"""The settings of an evaluation: which forecasts to include, and how to score them."""

from dataclasses import dataclass, replace
from typing import Literal

from calibd.calibration.arrays.table import DAY

Correction = Literal["none", "scheduled", "settled", "marked", "hazard"]
Truth = Literal["first", "latest"]
Scale = Literal["natural", "log"]

DEFAULT_CLIP = 0.001


@dataclass(frozen=True)
class Sample:
    """The rule that selects and weights a forecaster's forecasts on one question.

    `last` is valid only for hubs, whose deadline is fixed. Elsewhere, which forecast is the last depends on
    the outcome. `lead` is the time before the due date, in microseconds, for the `lead` rule.
    """

    rule: Literal["every", "first", "life", "lead", "last"]
    lead: int = 0

    def __str__(self) -> str:
        return f"lead:{self.lead / DAY:g}d" if self.rule == "lead" else self.rule


DEFAULT_SAMPLES = frozendict(price=Sample("life"), round=Sample("last"))  # by forecaster style


@dataclass(frozen=True)
class Monitor:
    """Filters and scoring options. An empty filter matches everything.

    If `sample` is None, each forecaster's style determines the sampling rule.
    """

    forecasters: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    where: tuple[str, ...] = ()  # NAME=VALUE conditions on segments, all of which must hold
    by: tuple[str, ...] = ()  # segment names; each combination of their values is a subject
    pool: bool = False
    correction: Correction = "settled"
    sample: Sample | None = None
    stated_sample: Sample = Sample("every")  # for styles that are not in DEFAULT_SAMPLES
    due_from: int | None = None  # `due_from`, `due_to` and `window` filter scores, but not alerts
    due_to: int | None = None
    window: int | None = None
    grace: int = 30 * DAY
    false_alarm_years: float = 40
    segment_factor: int = 1  # multiplies the early detectors' threshold; set for each subject
    day_cap: float = 20
    max_brier: float | None = None
    baseline_from: int | None = None  # drift is measured against the forecasts made in this period
    baseline_to: int | None = None
    horizons: tuple[int, ...] = ()
    locations: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()
    include_late: bool = False
    truth: Truth = "latest"
    scale: Scale = "natural"
    forecasts_changed: bool | None = None  # whether that alert is on; None: for own sources without a crowd
    clip: float = DEFAULT_CLIP  # the log loss clips probabilities to [clip, 1 − clip]

    def get_aggregation_settings(self) -> Monitor:
        """Return a copy with defaults for the fields that do not affect per-question aggregation.

        Monitors for which this is equal can share their aggregated rows.
        """
        summary_fields = (
            "due_from",
            "due_to",
            "window",
            "false_alarm_years",
            "day_cap",
            "max_brier",
            "baseline_from",
            "baseline_to",
        )
        return replace(
            self,
            correction=self.correction if self.correction in ("none", "hazard") else "settled",
            **{name: getattr(Monitor, name) for name in summary_fields},
        )

    def get_sample(self, style: str) -> Sample:
        return self.sample or DEFAULT_SAMPLES.get(style, self.stated_sample)
