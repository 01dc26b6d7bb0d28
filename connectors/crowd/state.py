"""A crowd's cursor: its rounds, and the series as they are known now.

It commits together with the round's questions, so every daemon on the database can serve the app from it.
It never holds a participant's forecast. Days are counted from 1970.
"""

from typing import Literal, Self

from pydantic import BaseModel, Field

from calibd.connectors.hub.tasks import Task

HISTORY_WEEKS = 104
DAILY_HISTORY_DAYS = 120
MAX_SERIES = 1000

type Observation = tuple[int, float]  # day, value


class Round(BaseModel):
    id: str  # a date, YYYY-MM-DD
    opens_at: int
    deadline: int
    schedule: str = ""  # the settings that gave `deadline`


class HorizonTask(BaseModel):
    question: str
    horizon: int
    day: int

    @classmethod
    def from_task(cls, task: Task) -> Self:
        assert task.horizon is not None and task.date is not None
        return cls(question=task.key, horizon=task.horizon, day=task.date)


class Series(BaseModel):
    """One target in one location, with its questions in the current round."""

    id: str
    target: str
    location: str
    location_name: str
    aggregation: Literal["sum", "mean", "last"] | None = None  # of daily values to weekly ones
    observations: list[Observation]
    daily: list[Observation] = Field(default_factory=list)
    tasks: list[HorizonTask]
    # by baseline model: (day, 5% quantile, median, 95% quantile)
    models: dict[str, list[tuple[int, float, float, float]]] = Field(default_factory=dict)


class CrowdState(BaseModel):
    round: Round | None = None  # the open round, or else the next one
    deadlines: dict[str, int] = Field(default_factory=dict)  # of every round that has opened, by id
    series: list[Series] = Field(default_factory=list)
    # by target; an inferred one is kept, so that a later value cannot change the meaning of outcomes
    aggregations: dict[str, Literal["sum", "mean", "last"]] = Field(default_factory=dict)
    hub_tasks: str | None = None  # a hubverse hub's tasks.json, whose rules the round's hub file must meet
    truth_time: int = 0  # the publication time up to which outcomes are stored
    digest: str = ""  # of the inputs of this state

    def get_open_round(self, now: int) -> Round | None:
        current = self.round
        is_open = current and current.id in self.deadlines and now <= current.deadline
        return current if is_open else None
