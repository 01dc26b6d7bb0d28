"""Simulated worlds for the alarm benchmark: three years at ten questions a day, unless one says otherwise."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
from scipy.signal import lfilter
from scipy.special import ndtr, ndtri

from calibd.calibration.arrays.table import DAY, Table, concatenate
from calibd.calibration.model.facts import Facts
from calibd.calibration.model.monitor import Monitor
from calibd.calibration.model.simulation import (
    SimulationModel,
    simulate_perfect_forecasts,
    transform_log_odds,
)
from tests.support.simulated_facts import build_facts

DAYS = 3 * 365
QUESTIONS_PER_DAY = 10
QUESTION_COUNT = DAYS * QUESTIONS_PER_DAY
HOUR = DAY // 24
LEVELS = [0.01, 0.025, *(round(0.05 * step, 2) for step in range(1, 20)), 0.975, 0.99]


@dataclass(frozen=True)
class Case:
    facts: Facts
    monitor: Monitor = field(default_factory=Monitor)


def draw_questions(rng, days, chance=None, uniform_draws=None, *, lead=DAY):
    """Return questions due at noon on `days`. Each is Yes if its uniform draw is below its true `chance`."""
    count = len(days)
    chance = rng.beta(0.8, 0.8, count) if chance is None else chance
    uniform_draws = rng.random(count) if uniform_draws is None else uniform_draws
    due = days * DAY + 12 * HOUR
    return Table(
        opened_at=due - lead,
        due_at=due,
        published_at=due + HOUR,
        chance=chance,
        outcome=(uniform_draws < chance) * 1.0,
    )


def draw_daily_questions(rng):
    return draw_questions(rng, np.arange(QUESTION_COUNT) // QUESTIONS_PER_DAY)


def build_case(*parts, forecast=lambda questions: questions.chance):
    """Return a case with one forecast on each question, made when it opens."""
    questions = concatenate(parts)
    questions = questions.assign(question=np.arange(len(questions)))
    return Case(
        build_facts(
            questions,
            Table(question=questions.question, made_at=questions.opened_at, value=forecast(questions)),
        )
    )


def simulate_independent(rng):
    return build_case(draw_daily_questions(rng))


def simulate_ladders(rng, *, staggered=False):
    """Ten questions decided by one draw: thresholds due together, or "by day 1" to "by day 10"."""
    event, threshold_index = np.divmod(np.arange(QUESTION_COUNT), QUESTIONS_PER_DAY)
    chance = np.sort(rng.beta(0.8, 0.8, (DAYS, QUESTIONS_PER_DAY)), axis=1).ravel()
    offset = threshold_index * staggered
    questions = draw_questions(rng, event + offset, chance, rng.random(DAYS)[event], lead=(offset + 1) * DAY)
    return build_case(questions.assign(group=event))


def simulate_date_ladders(rng):
    return simulate_ladders(rng, staggered=True)


def simulate_election_nights(rng):
    """Once a year, 400 correlated questions without a group are due on one day."""
    night = np.arange(1200) // 400
    uniform_draws = ndtr(np.sqrt(0.5) * (rng.normal(size=3)[night] + rng.normal(size=1200)))
    return build_case(
        draw_daily_questions(rng), draw_questions(rng, 300 + 365 * night, uniform_draws=uniform_draws)
    )


def simulate_year_ends(rng):
    """Each year 600 more questions share a deadline. A Yes is known early, and a No up to four weeks late."""
    questions = draw_questions(rng, 364 + 365 * (np.arange(1800) // 600), lead=300 * DAY)
    delay = np.where(questions.outcome == 1, -rng.uniform(0, 290, 1800), rng.uniform(1, 28, 1800))
    return build_case(
        draw_daily_questions(rng), questions.assign(published_at=questions.due_at + (delay * DAY).astype(int))
    )


def _draw_by_date_questions(rng):
    return SimulationModel(
        QUESTION_COUNT, 0, DAYS, life_days=(14, 180), seed=int(rng.integers(2**32))
    ).draw_questions()


def simulate_sparse_polls(rng):
    questions = _draw_by_date_questions(rng)
    return Case(build_facts(questions, simulate_perfect_forecasts(questions, 14 * DAY), style="price"))


def simulate_extended_deadlines(rng):
    """When due, a tenth of the No questions get another 60 days, in which the event may still happen."""
    questions = _draw_by_date_questions(rng)
    forecasts = simulate_perfect_forecasts(questions, 1000 * DAY)
    extended = (questions.outcome == 0) & (rng.random(QUESTION_COUNT) < 0.1)
    event_delay = (
        np.log1p(-rng.random(QUESTION_COUNT))
        / np.log1p(-questions.opening_probability)
        * (questions.due_at - questions.opened_at)
    )
    event_time = questions.due_at + np.minimum(event_delay, 60 * DAY).astype(int)
    facts = build_facts(
        Table(
            **{name: getattr(questions, name) for name in ("question", "opened_at", "due_at")},
            by_date=np.ones(QUESTION_COUNT, dtype=bool),
            outcome=np.where(extended, event_delay < 60 * DAY, questions.outcome),
            published_at=np.where(extended, event_time + DAY, questions.published_at),
        ),
        forecasts,
    )
    edits = facts.versions[extended]
    edits = edits.assign(
        version=edits.version + 1, published_at=edits.due_at - HOUR, due_at=edits.due_at + 60 * DAY
    )
    return Case(
        replace(facts, versions=concatenate([facts.versions, edits]).sorted_by("question", "version"))
    )


def simulate_price_floor(rng):
    """Most questions are unlikely, and are priced at no less than 1%."""
    questions = draw_questions(
        rng, np.arange(QUESTION_COUNT) // QUESTIONS_PER_DAY, rng.beta(0.15, 0.6, QUESTION_COUNT)
    )
    return build_case(questions, forecast=lambda questions: np.clip(questions.chance, 0.01, 0.99))


def simulate_pooled(rng):
    """Five forecasters see increasing amounts of each question's signal, and are pooled."""
    steps = rng.normal(size=(QUESTION_COUNT, 6)).cumsum(axis=1)
    questions = draw_daily_questions(rng).assign(
        question=np.arange(QUESTION_COUNT), outcome=(steps[:, -1] > 0) * 1.0
    )
    forecasts = Table(
        question=np.repeat(questions.question, 5),
        forecaster=np.tile(np.arange(5), QUESTION_COUNT),
        made_at=(questions.opened_at[:, None] + rng.integers(0, 20, (QUESTION_COUNT, 5)) * HOUR).ravel(),
        value=ndtr(steps[:, :5] / np.sqrt(np.arange(5, 0, -1))).ravel(),
    )
    return Case(build_facts(questions, forecasts), Monitor(pool=True))


def simulate_late_entrants(rng):
    """A new member joins the pool each week that a question stays open, so a Yes has fewer members."""
    questions = _draw_by_date_questions(rng)
    forecasts = simulate_perfect_forecasts(questions, 7 * DAY)
    week = (forecasts.made_at - questions.opened_at[forecasts.question]) // (7 * DAY)
    return Case(build_facts(questions, forecasts.assign(forecaster=week)), Monitor(pool=True))


def simulate_quantiles(rng, *, width=lambda questions: 1):
    """The 23 quantiles of each outcome's true normal distribution."""
    centre, scale = rng.uniform(50, 500, QUESTION_COUNT), rng.uniform(5, 40, QUESTION_COUNT)
    questions = draw_daily_questions(rng).assign(
        question=np.arange(QUESTION_COUNT), outcome=rng.normal(centre, scale)
    )
    vectors = centre[:, None] + (scale * width(questions))[:, None] * ndtri(LEVELS)
    return build_quantile_case(questions, vectors, LEVELS)


def build_quantile_case(questions, vectors, levels):
    forecasts = Table(
        question=questions.question,
        made_at=questions.opened_at,
        value=np.full(len(questions), np.nan),
        axis=np.ones(len(questions), dtype=int),
        vector=np.array([row.tobytes() for row in vectors], dtype=object),
    )
    return Case(replace(build_facts(questions, forecasts), axes={1: {"kind": "quantile", "levels": levels}}))


def simulate_unpublished_no_outcomes(rng):
    """A fifth of the No outcomes are never published."""
    questions = draw_daily_questions(rng)
    unpublished = (questions.outcome == 0) & (rng.random(QUESTION_COUNT) < 0.2)
    return build_case(questions.assign(outcome=np.where(unpublished, np.nan, questions.outcome)))


def simulate_constant_bias(rng):
    return build_case(
        draw_daily_questions(rng),
        forecast=lambda questions: transform_log_odds(questions.chance, shift=0.4, slope=1.3),
    )


FAULT_FREE: frozendict[str, Callable[..., Case]] = frozendict(
    {
        "independent": simulate_independent,
        "ladders": simulate_ladders,
        "date_ladders": simulate_date_ladders,
        "election_nights": simulate_election_nights,
        "year_ends": simulate_year_ends,
        "sparse_polls": simulate_sparse_polls,
        "extended_deadlines": simulate_extended_deadlines,
        "price_floor": simulate_price_floor,
        "pooled": simulate_pooled,
        "late_entrants": simulate_late_entrants,
        "quantiles": simulate_quantiles,
    }
)

# The true log-odds, as a shift and a slope on the stated ones.
FAULTS = {"shift 0.7": (0.7, 1), "slope 0.5": (0, 0.5), "slope 0.3": (0, 0.3), "slope 2": (0, 2)}
FAULT_DAY = 365


def draw_faulty_questions(rng, shift, slope, *, days=None, start=FAULT_DAY):
    """Return questions whose `stated` forecasts are miscalibrated from day `start` on."""
    days = np.arange(QUESTION_COUNT) // QUESTIONS_PER_DAY if days is None else days
    stated_probability = rng.beta(0.8, 0.8, len(days))
    chance = np.where(
        days >= start, transform_log_odds(stated_probability, shift=shift, slope=slope), stated_probability
    )
    return draw_questions(rng, days, chance).assign(stated=stated_probability)


def build_stated_case(questions):
    return build_case(questions, forecast=lambda questions: questions.stated)


def simulate_overdue_question(rng, *, start=100, overdue_day=99):
    """From day `start` on, 20 questions a day get 90% and 10% happen. One question is never resolved."""
    days = np.arange(20 * (start + 40)) // 20
    is_faulty = days >= start
    chance = np.where(is_faulty, 0.1, rng.uniform(0.1, 0.9, len(days)))
    questions = draw_questions(rng, days, chance, lead=3 * DAY)
    overdue = draw_questions(rng, np.array([overdue_day])).assign(outcome=np.array([np.nan]))
    return build_stated_case(
        concatenate(
            [questions.assign(stated=np.where(is_faulty, 0.9, chance)), overdue.assign(stated=overdue.chance)]
        )
    )


def simulate_hub(rng, coverages, *, correlation=0.6, persistence=0, location_count=52):
    """A hub model whose 95% intervals have the true `coverages`, one for each week.

    The locations' errors have the `correlation`, and `persistence` is that of one week's with the next's.
    """
    innovations = rng.normal(size=(len(coverages), location_count + 1))
    innovations[1:] *= np.sqrt(1 - persistence**2)
    errors = lfilter([1], [1, -persistence], innovations, axis=0)
    errors = np.sqrt(correlation) * errors[:, :1] + np.sqrt(1 - correlation) * errors[:, 1:]
    week = np.repeat(np.arange(len(coverages)), location_count)
    questions = draw_questions(rng, 7 * week + 6, lead=3 * DAY)
    questions = questions.assign(question=np.arange(len(week)), group=week, outcome=100 + errors.ravel())
    widths = ndtri(0.5 + np.asarray(coverages)[week] / 2) / ndtri(0.975)
    levels = [0.025, 0.25, 0.5, 0.75, 0.975]
    return build_quantile_case(questions, 100 + np.outer(widths, ndtri(levels)), levels)


def simulate_skill_loss(rng, *, start=500, count=1000, per_day=3, crowd=None, is_harder=False):
    """A calibrated forecaster's Brier score is 0.17 on `start` questions, and 0.25 on the rest.

    A `crowd` knows that fraction of what the forecaster knew, and keeps its skill. With `is_harder`, the
    later questions are unpredictable for both.
    """
    own, other, unknown = rng.normal(size=(3, count))
    is_late = np.arange(count) >= start
    own_weight = np.where(is_late & is_harder, 0.01, 0.69)
    outcome = own_weight * own + np.sqrt(1 - own_weight**2) * unknown > 0

    def forecast(signal, weight):
        return ndtr(weight * signal / np.sqrt(1 - weight**2))

    questions = draw_questions(rng, np.arange(count) // per_day).assign(outcome=outcome * 1.0)
    # A weak signal is the old one mixed with noise, so the forecasts stay calibrated.
    weak = forecast(0.1 * own + np.sqrt(0.99) * rng.normal(size=count), 0.1 * own_weight)
    case = build_stated_case(questions.assign(stated=np.where(is_late, weak, forecast(own, own_weight))))
    if crowd is None:
        return case
    price = forecast(np.sqrt(crowd) * own + np.sqrt(1 - crowd) * other, np.sqrt(crowd) * own_weight)
    questions = questions.assign(question=np.arange(count))
    prices = Table(question=questions.question, made_at=questions.opened_at, value=price)
    return Case(replace(case.facts, crowds={"simulation": build_facts(questions, prices, style="price")}))
