"""The result of evaluating one alert rule for one subject at one time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from calibd.alerts.settings import AlertName, Severity
from calibd.calibration.detectors.base import Explanation


class Labels(NamedTuple):
    """The subject of an alert within a source. If every field is None, the subject is the source itself."""

    monitor: str | None = None
    forecaster: str | None = None
    target: str | None = None
    kind: str | None = None
    segment: str | None = None

    def to_dict(self) -> dict[str, str | None]:
        """Return the labels as they are stored and sent, which include `segment` only if it is set."""
        return {name: value for name, value in self._asdict().items() if value or name != "segment"}


type AlertKey = tuple[str, Labels]


@dataclass(frozen=True)
class RuleResult:
    """`starts` is the condition that starts the alert. `holds` is the weaker one that keeps it firing."""

    name: AlertName
    labels: Labels
    starts: bool
    holds: bool
    severity: Severity
    explain: Callable[[], Explanation]  # called only while the alert is firing
    unarmed_reason: str | None = None  # the data that is missing before the alert can fire
    level: float | None = None  # the strength of the evidence, where 1 is the threshold

    @property
    def key(self) -> AlertKey:
        return self.name, self.labels

    def should_fire(self, was_firing: bool) -> bool:
        return self.starts or (was_firing and self.holds)
