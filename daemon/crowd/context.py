"""One crowd, as a request or a poll sees it."""

from dataclasses import dataclass
from functools import lru_cache

from calibd.connectors.crowd import Source
from calibd.connectors.crowd.state import CrowdState
from calibd.daemon.clock import Clock
from calibd.store.connection.database import Database
from calibd.store.connection.sql import Sql
from calibd.store.crowds import read_cursor_text


class CrowdError(Exception):
    """A request was refused. The message is for the participant, and `status` is the HTTP status."""

    def __init__(self, message: str, status: int = 422) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Crowd:
    name: str
    settings: Source
    database: Database
    clock: Clock

    @property
    def title(self) -> str:
        return self.settings.title or self.name


def load_state(sql: Sql, crowd: str) -> CrowdState:
    """Return the rounds and series of `crowd`. The result is shared, and must not be modified."""
    return _parse_state(read_cursor_text(sql, crowd))


@lru_cache(maxsize=4)
def _parse_state(text: str) -> CrowdState:
    return CrowdState.model_validate_json(text)
