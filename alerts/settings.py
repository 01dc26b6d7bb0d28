"""Models of the `[alerts]` and `[notify.NAME]` tables of the config file."""

from collections.abc import Mapping
from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, SecretStr

AlertName = Literal[
    "Miscalibrated",
    "CalibrationDrift",
    "SkillDropped",
    "CoverageLow",
    "TooGoodToBeTrue",
    "ForecastsJumped",
    "ForecastsFrozen",
    "DivergedFromCrowd",
    "UpdatesDrift",
    "ForecastsChanged",
    "HistoryRewritten",
    "ForecasterSilent",
    "OverduePilingUp",
    "SourceFailing",
    "SourceStale",
    "ReplyShapeChanged",
    "RecordsSetAside",
    "UnknownRecords",
]
ALERT_NAMES: tuple[AlertName, ...] = get_args(AlertName)
Severity = Literal["warning", "critical"]

_STRICT = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)


class AlertSettings(BaseModel):
    model_config = _STRICT

    disabled: tuple[AlertName, ...] = ()
    min_coverage: float = Field(default=0.65, gt=0, lt=0.95)


class Destination(BaseModel):
    """An http(s) URL is a JSON webhook; any other goes to Apprise. An unset filter accepts every alert."""

    model_config = _STRICT

    url: SecretStr = Field(min_length=1)
    severities: tuple[Severity, ...] = Field(default=(), min_length=1)
    sources: tuple[str, ...] = Field(default=(), min_length=1)
    alerts: tuple[AlertName, ...] = Field(default=(), min_length=1)

    def accepts(self, alert: Mapping[str, Any]) -> bool:
        filters = {"severity": self.severities, "source": self.sources, "name": self.alerts}
        return all(alert[key] in values for key, values in filters.items() if values)
