"""Fatebook: everyone's forecasts on the questions that an API key's owner can see."""

import threading
from typing import ClassVar, override

from pydantic import Field, SecretStr

from calibd.connectors.base import Connector, HttpSettings, Interval
from calibd.store.times import SECOND
lazy from calibd.connectors.fatebook.poll import Fatebook


class Source(HttpSettings):
    example: ClassVar[str] = """\
token = "${FATEBOOK_API_KEY}"   # from https://fatebook.io/api-setup
# tournament = "ID"       # only this tournament's questions
# team = "ID"             # only this team's questions
"""

    url: str = Field(default="https://fatebook.io", pattern=r"^https?://[^/\s]+")
    token: SecretStr = Field(min_length=1)
    every: Interval = 900 * SECOND
    requests_per_minute: float = Field(default=30, gt=0, allow_inf_nan=False)
    tournament: str | None = None
    team: str | None = None
    page_size: int = Field(default=200, ge=4, le=2000)

    @override
    def connect(self, stop: threading.Event) -> Connector:
        return Fatebook(self, stop)
