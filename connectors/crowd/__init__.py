"""A crowd: people who forecast a series each week in calibd's own app.

The connector stores the questions and outcomes, and keeps what the app shows in its cursor (`state.py`).
"""

import threading
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, Self, override
from zoneinfo import ZoneInfo

from pydantic import Field, PlainValidator, PrivateAttr, SecretStr, field_validator, model_validator

from calibd.connectors import hub as hub_connector
from calibd.connectors.base import ConfigPath, Connector, Interval, SourceSettings
from calibd.connectors.crowd.schedule import WeeklyTime, parse_weekly_time
from calibd.store.times import SECOND
lazy from calibd.connectors.crowd.hub_feed import HubFeed
lazy from calibd.connectors.crowd.poll import CrowdConnector
lazy from calibd.connectors.crowd.series_file import SeriesFileFeed

Aggregation = Literal["sum", "mean", "last"]
BUILT_IN_BASELINES = ("flat", "trend")


class Source(SourceSettings):
    example: ClassVar[str] = """\
truth = "cases.csv"       # date, location, target, value; or hub = "NAME" of a hub source
deadline = "Tue 13:00"
horizons = [1, 2, 3, 4]   # weeks
invite_code = "${CALIBD_INVITE_CODE}"   # or open_signup = true
"""

    every: Interval = 60 * SECOND
    title: str | None = Field(default=None, min_length=1, max_length=100)
    hub: str | None = None
    truth: ConfigPath | None = None
    deadline: Annotated[WeeklyTime, PlainValidator(parse_weekly_time)] | None = None
    timezone: str = "UTC"
    weekly: Aggregation | dict[str, Aggregation] = Field(default_factory=dict)
    targets: tuple[str, ...] = ()
    locations: tuple[str, ...] = ()
    horizons: tuple[Annotated[int, Field(ge=0, le=52)], ...] = Field(default=(), max_length=12)
    locations_per_participant: int | None = Field(default=None, ge=1)
    baselines: tuple[str, ...] = Field(default=BUILT_IN_BASELINES, min_length=1)
    invite_code: Annotated[SecretStr, Field(min_length=1)] | None = None
    open_signup: bool = False
    max_participants: int = Field(default=1000, ge=1)
    signups_per_hour: int | None = Field(default=None, ge=1)

    _hub_settings: hub_connector.Source | None = PrivateAttr(default=None)

    @field_validator("timezone")
    @classmethod
    def _validate_timezone(cls, name: str) -> str:
        try:
            return str(ZoneInfo(name))
        except ValueError, LookupError, OSError:
            raise ValueError('expected a time zone such as "Europe/Berlin"') from None

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if (self.hub is None) == (self.truth is None):
            raise ValueError("give either hub, the name of a hub source, or truth, the path of a series file")
        if self.truth and not self.deadline:
            raise ValueError('truth needs a weekly deadline, such as deadline = "Tue 13:00"')
        if self.truth and self.model_baselines:
            raise ValueError('baselines: expected "flat" or "trend"; a model\'s name needs hub')
        if self.hub and self.weekly:
            raise ValueError("weekly applies to a daily truth file; remove it")
        if (self.invite_code is not None) == self.open_signup:
            raise ValueError("set either invite_code, or open_signup = true to let anyone sign up")
        if self.publication_lag:
            raise ValueError("publication_lag does not apply to a crowd; remove it")
        return self

    @property
    def signup_limit(self) -> int:
        """The most sign-ups from one address in an hour. An invited class may share an address."""
        return self.signups_per_hour or (30 if self.open_signup else 300)

    @property
    def model_baselines(self) -> list[str]:
        return [name for name in self.baselines if name not in BUILT_IN_BASELINES]

    @override
    def link_sources(self, sources: Mapping[str, SourceSettings]) -> None:
        if self.hub is not None:
            settings = sources.get(self.hub)
            if not isinstance(settings, hub_connector.Source):
                raise ValueError(f'hub: there is no [sources.{self.hub}] with kind = "hub"')
            self._hub_settings = settings

    @override
    def connect(self, stop: threading.Event) -> Connector:
        if self._hub_settings is None:
            return CrowdConnector(self, SeriesFileFeed(self))
        return CrowdConnector(self, HubFeed(self, self._hub_settings, stop))
