"""A simulated platform on a fast clock, for the demo. All of its questions are synthetic."""

import threading
from collections.abc import Iterator

import numpy as np
import pandas as pd
from pydantic import InstanceOf

from calibd.calibration.arrays.table import DAY, Table
from calibd.calibration.model.simulation import (
    SimulationModel,
    simulate_perfect_forecasts,
    transform_log_odds,
)
from calibd.connectors.base import Connector, PollRequest, SourceSettings
from calibd.daemon.clock import system_clock
from calibd.store.records import Page

MONTH = 30 * DAY
MONTHS = 18
DRIFT_MONTH = 9
DRIFT = 0.9  # in log-odds
# The days at which the clock stops: each month's end, and the end of the drift's first day.
STEP_DAYS = sorted([*range(30, 30 * MONTHS + 1, 30), 30 * DRIFT_MONTH + 1])
UPDATE_INTERVAL = 7 * DAY  # gives the daily number of updates that ForecastsJumped needs
QUESTIONS_PER_DAY = 10
TOPICS = np.array(["economy", "science", "sport", "weather"])


class Platform:
    """A connector whose clock moves only by `advance`, and follows the system clock after `MONTHS`."""

    def __init__(self) -> None:
        self.start = system_clock() // DAY * DAY - MONTHS * MONTH
        self._day = self._next_day = 0
        day_count = (MONTHS + 2) * 30
        self._questions = SimulationModel(
            QUESTIONS_PER_DAY * day_count, self.start, day_count, life_days=(14, 365), seed=3
        ).draw_questions()
        self._forecasts = simulate_perfect_forecasts(self._questions, UPDATE_INTERVAL)

    def now(self) -> int:
        return system_clock() if self._day >= STEP_DAYS[-1] else self.start + self._day * DAY

    def advance(self, day: int) -> int:
        """Advance the clock to `day` at the next poll, and return the resulting time."""
        self._next_day = day
        return self.start + day * DAY

    def check(self) -> str:
        return "a simulated platform"

    def poll(self, request: PollRequest) -> Iterator[Page]:
        self._day = self._next_day
        since, until = request.cursor.get("until", self.start), request.now()
        if until == since:
            return

        def select_new_rows(table: Table, time_column: str) -> pd.DataFrame:
            rows = table[(since < table.columns[time_column]) & (table.columns[time_column] <= until)]
            return pd.DataFrame(rows.columns).astype({"question": "str"})

        opened = select_new_rows(self._questions, "opened_at")
        questions = opened[["question", "opened_at", "due_at"]].assign(
            title="Will synthetic event " + opened["question"] + " happen in time?",
            tags=TOPICS[opened["question"].astype(int) % len(TOPICS)],
            by_date=True,
        )
        perfect = select_new_rows(self._forecasts, "made_at").assign(forecaster="perfect")
        shift = np.where(perfect["made_at"] > self.start + DRIFT_MONTH * MONTH, DRIFT, 0)
        drifting = perfect.assign(
            forecaster="drifting", value=transform_log_odds(perfect["value"].to_numpy(), shift=shift)
        )
        outcomes = select_new_rows(self._questions, "published_at").assign(status="resolved")
        yield Page(questions, pd.concat([perfect, drifting]), outcomes, cursor={"until": until})


class Source(SourceSettings):
    platform: InstanceOf[Platform]

    def connect(self, stop: threading.Event) -> Connector:
        return self.platform
