"""Simulated "will X happen by D?" questions, whose true probabilities are known."""

from dataclasses import dataclass

import numpy as np
lazy from scipy.special import expit, logit

from calibd.calibration.arrays.table import DAY, Array, Table


@dataclass(frozen=True)
class SimulationModel:
    """The parameters of a simulation in which each event has a constant hazard rate.

    A Yes resolution is published about a day after the event, and a No resolution after the due date.
    """

    questions: int
    start: int
    opening_days: float = 730
    life_days: tuple[float, float] = (14, 730)  # log-uniform
    no_lag_days: float = 5  # the median of a log-normal
    seed: int = 0

    def draw_questions(self) -> Table:
        """Return one row for each question, sorted by opening time."""
        rng = np.random.default_rng(self.seed)
        opened_at = self.start + (np.sort(rng.uniform(0, self.opening_days, self.questions)) * DAY).astype(
            np.int64
        )
        min_days, max_days = self.life_days
        lifetime = np.exp(rng.uniform(np.log(min_days), np.log(max_days), self.questions)) * DAY
        opening_probability = rng.beta(1.2, 2, self.questions)
        lifetime_fraction = np.log1p(-rng.random(self.questions)) / np.log1p(-opening_probability)
        outcome = lifetime_fraction < 1
        happened_at = opened_at + (np.minimum(lifetime_fraction, 1) * lifetime).astype(np.int64)
        lag = np.where(outcome, 1, self.no_lag_days) * rng.lognormal(0, 0.75, self.questions) * DAY
        return Table(
            question=np.arange(self.questions),
            opened_at=opened_at,
            due_at=opened_at + lifetime.astype(np.int64),
            opening_probability=opening_probability,
            outcome=outcome.astype(float),
            happened_at=happened_at,
            published_at=happened_at + lag.astype(np.int64),
        )


def simulate_perfect_forecasts(questions: Table, step: int) -> Table:
    """Return the true probability at each question's opening, and every `step` while it is open."""
    counts = -(-(questions.happened_at - questions.opened_at) // step)
    rows = np.repeat(np.arange(len(questions)), counts)
    elapsed = (np.arange(len(rows)) - np.repeat(np.cumsum(counts) - counts, counts)) * step
    remaining_fraction = 1 - elapsed / (questions.due_at - questions.opened_at)[rows]
    return Table(
        question=questions.question[rows],
        made_at=questions.opened_at[rows] + elapsed,
        value=1 - (1 - questions.opening_probability[rows]) ** remaining_fraction,
        step=np.full(len(rows), step),
    )


def transform_log_odds(probability: Array, *, shift: Array | float = 0, slope: Array | float = 1) -> Array:
    """Return the probability whose log-odds are `shift + slope × logit(probability)`."""
    log_odds: Array = logit(np.clip(probability, 1e-12, 1 - 1e-12))
    return np.asarray(expit(shift + slope * log_odds))
