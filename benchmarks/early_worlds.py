"""Simulated worlds with long questions: three a day, each open for 30 to 180 days.

A `simulate_` function takes a generator and a number of days, and returns a fault-free `World`.
`inject_fault` makes its forecasts faulty, and `build_case` converts it to facts. Times are whole days.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.special import expit, logit, ndtr, ndtri

from benchmarks.worlds import HOUR, Case
from calibd.calibration.arrays.table import DAY, Table, expand_ranges
from tests.support.simulated_facts import build_facts

DAYS = 3 * 365
FAULT_DAY = 365
HAZARD_SHAPE, HAZARD_RATE = 1.2, 2.2  # of the gamma distribution of a question's cumulative hazard


@dataclass(frozen=True)
class World:
    questions: Table  # opened, lifetime, published and outcome; `crowd` is a price at the opening
    forecasts: Table  # question, day and value, sorted by question and day

    def select_updates(self, mask):
        """Keep each question's first forecast, and the later ones in `mask`."""
        return replace(self, forecasts=self.forecasts[mask | self.forecasts.runs("question").is_start])

    def update_every(self, interval):
        ages = self.forecasts.day - self.questions.opened[self.forecasts.question]
        return self.select_updates(ages % interval == 0)


def draw_schedule(rng, days, *, rate=3, lifetimes=(30, 180), deadline_interval=0):
    """With a `deadline_interval`, a question is due at the first deadline over 14 days after it opens."""
    opened = np.repeat(np.arange(days), rng.poisson(rate, days))
    if deadline_interval:
        return Table(opened=opened, lifetime=14 + deadline_interval - (opened + 14) % deadline_interval)
    low, high = lifetimes
    return Table(opened=opened, lifetime=(low * (high / low) ** rng.random(len(opened))).astype(int))


def _list_ages(durations):
    """Return a row for each question and each day of its duration."""
    return Table(
        question=np.repeat(np.arange(len(durations)), durations),
        age=expand_ranges(np.zeros_like(durations), durations),
    )


def _build_world(rng, questions, durations, outcome, rows, values):
    """A Yes is published about a day after its event, and a No about five days after the due date."""
    lag = np.rint(rng.lognormal(np.where(outcome, 0, np.log(5)), 0.75)).astype(int)
    return World(
        questions.assign(outcome=outcome * 1.0, published=questions.opened + durations + lag),
        Table(question=rows.question, day=questions.opened[rows.question] + rows.age, value=values),
    )


def _draw_monthly_effects(rng, questions):
    months = questions.opened // 30
    return rng.normal(size=months.max() + 1)[months]


def simulate_hazard(rng, days=DAYS, *, signal_rate=0, mix_deviation=0, **schedule):
    """Events have a constant hazard, and there is no other news. Forecasts are daily.

    With a `signal_rate`, the forecaster sees only a new Poisson signal of the hazard each day: its forecasts
    are calibrated, but no martingale. `mix_deviation` scales a monthly effect on the log hazard.
    """
    questions = draw_schedule(rng, days, **schedule)
    hazard = rng.gamma(HAZARD_SHAPE, 1 / HAZARD_RATE, len(questions))
    hazard *= np.exp(mix_deviation * _draw_monthly_effects(rng, questions))
    event_fraction = rng.exponential(1 / hazard)
    durations = np.ceil(np.minimum(event_fraction, 1) * questions.lifetime).astype(int)
    rows = _list_ages(durations)
    elapsed = rows.age / questions.lifetime[rows.question]
    if signal_rate:
        posterior_shape = HAZARD_SHAPE + rng.poisson(signal_rate * hazard[rows.question])
        posterior_rate = HAZARD_RATE + signal_rate + elapsed
        survival = (1 + (1 - elapsed) / posterior_rate) ** -posterior_shape
    else:
        survival = np.exp(hazard[rows.question] * (elapsed - 1))
    return _build_world(rng, questions, durations, event_fraction < 1, rows, 1 - survival)


def _draw_walks(rng, questions, shared_variance=0):
    """Return each question's random walk, of variance 1 over its lifetime, at each day's start and end."""
    rows = _list_ages(questions.lifetime)
    increments = rng.normal(size=len(rows))
    if shared_variance:
        day = questions.opened[rows.question] + rows.age
        increments *= np.sqrt(1 - shared_variance)
        increments += np.sqrt(shared_variance) * rng.normal(size=day.max() + 1)[day]
    lifetime = questions.lifetime[rows.question]
    increments /= np.sqrt(lifetime)
    start = increments.cumsum() - increments
    start -= start[rows.age == 0][rows.question]
    return rows.assign(start=start, end=start + increments, lifetime=lifetime)


def simulate_news(rng, days=DAYS, *, shared_variance=0, **schedule):
    """A question is Yes once its random walk reaches a barrier. `shared_variance` is common to all walks."""
    questions = draw_schedule(rng, days, **schedule)
    opening_probability = 1 - np.exp(-rng.gamma(HAZARD_SHAPE, 1 / HAZARD_RATE, len(questions)))
    rows = _draw_walks(rng, questions, shared_variance)
    barrier = ndtri(1 - opening_probability / 2)[rows.question]
    rows = rows.assign(distance=barrier - rows.start)
    # A Brownian bridge crosses within a day with probability exp(-exponent).
    exponent = 2 * rows.distance * (barrier - rows.end) * rows.lifetime
    hits = rows[exponent < rng.exponential(size=len(rows))]
    hits = hits[hits.runs("question").starts]
    durations, outcome = questions.lifetime.copy(), np.zeros(len(questions), dtype=bool)
    durations[hits.question], outcome[hits.question] = hits.age + 1, True
    rows = rows[rows.age < durations[rows.question]]
    values = 2 * ndtr(-rows.distance / np.sqrt(1 - rows.age / rows.lifetime))
    return _build_world(rng, questions, durations, outcome, rows, values)


def simulate_scheduled(rng, days=DAYS, *, noise=0, delay=0, **schedule):
    """Questions are decided on the due day. The forecaster allows for its `noise` and its `delay` in days."""
    questions = draw_schedule(rng, days, **schedule)
    rows = _draw_walks(rng, questions)
    initial, final = rng.normal(size=(2, len(questions)))
    outcome = initial + rows.end[questions.lifetime.cumsum() - 1] + final > 0.55
    lag = np.minimum(rows.age, delay)
    signal = initial[rows.question] + rows.start[np.arange(len(rows)) - lag]
    signal += noise * rng.normal(size=len(rows))
    variance = 1 + (rows.age - lag) / rows.lifetime
    gain = variance / (variance + noise**2)
    values = ndtr((gain * signal - 0.55) / np.sqrt(3 - gain * variance))
    return _build_world(rng, questions, questions.lifetime, outcome, rows, values)


def simulate_crowd(rng, days=DAYS, *, own=0.03, crowd=0.08, crowd_slope=1, mix_deviation=0, **schedule):
    """One forecast a question, and a crowd's price.

    Both know 0.25 of the variance that decides a question; each also knows a share, `own` or `crowd`.
    """
    questions = draw_schedule(rng, days, **schedule)
    common, own_signal, crowd_signal, unknown = rng.normal(size=(4, len(questions))) * np.sqrt(
        [[0.25], [own], [crowd], [0.75 - own - crowd]]
    )
    common += mix_deviation * _draw_monthly_effects(rng, questions) - 0.33
    outcome = common + own_signal + crowd_signal + unknown > 0
    event_fraction = np.where(outcome, rng.random(len(questions)), 1)
    price = ndtr((common + crowd_signal) / np.sqrt(0.75 - crowd))
    return _build_world(
        rng,
        questions.assign(crowd=expit(crowd_slope * logit(price))),
        np.ceil(event_fraction * questions.lifetime).astype(int),
        outcome,
        _list_ages(np.ones(len(questions), dtype=int)),
        ndtr((common + own_signal) / np.sqrt(0.75 - own)),
    )


def simulate_single_forecasts(rng, days=DAYS, **options):
    """The forecaster of `simulate_crowd`, without the crowd."""
    world = simulate_crowd(rng, days, **options)
    return replace(
        world, questions=world.questions.select_columns(*world.questions.columns.keys() - {"crowd"})
    )


def simulate_no_updates(rng, days=DAYS, **options):
    return simulate_news(rng, days, **options).update_every(days)


def simulate_weekly_updates(rng, days=DAYS, **options):
    return simulate_news(rng, days, **options).update_every(7)


def simulate_updates_on_news(rng, days=DAYS):
    """The forecaster updates only on days on which the log-odds cross a multiple of 0.5."""
    world = simulate_news(rng, days)
    return world.select_updates(np.diff(_to_log_odds(world.forecasts.value) // 0.5, prepend=0) != 0)


def simulate_demo(rng, days=DAYS):
    return simulate_hazard(rng, days, rate=10, lifetimes=(14, 365)).update_every(21)


def _to_log_odds(values):
    return logit(np.clip(values, 1e-9, 1 - 1e-9))


# Each maps log-odds, a strength from 0 to 1 and a generator to faulty log-odds.
DISTORTIONS = frozendict(
    overconfident=lambda x, strength, rng: (1 + strength) * x,
    underconfident=lambda x, strength, rng: (1 - strength / 2) * x,
    too_high=lambda x, strength, rng: x + 0.7 * strength,
    too_low=lambda x, strength, rng: x - 0.7 * strength,
    noisy=lambda x, strength, rng: rng.normal(x, strength),
    inverted=lambda x, strength, rng: -x,
    stuck=lambda x, strength, rng: np.zeros_like(x),
    stuck_at_median=lambda x, strength, rng: np.full_like(x, np.median(x)),
    shuffled=lambda x, strength, rng: rng.permutation(x),
)


def inject_fault(world, fault, rng, *, start=FAULT_DAY, ramp_days=1):
    """Apply `fault`, a key of `DISTORTIONS` or "frozen", to the forecasts from day `start` on."""
    forecasts = world.forecasts
    is_faulty, values = forecasts.day >= start, forecasts.value.copy()
    if fault == "frozen":
        is_new = ~is_faulty | forecasts.runs("question").is_start
        values = values[is_new][is_new.cumsum() - 1]
    else:
        strength = np.minimum((forecasts.day[is_faulty] - start + 1) / ramp_days, 1)
        values[is_faulty] = expit(DISTORTIONS[fault](_to_log_odds(values[is_faulty]), strength, rng))
    return replace(world, forecasts=forecasts.assign(value=values))


def build_case(world):
    """Return the facts of `world`. Day 0 is 1970-01-01, and forecasts are made at noon."""
    source = world.questions
    questions = Table(
        question=np.arange(len(source)),
        opened_at=source.opened * DAY + 11 * HOUR,
        due_at=(source.opened + source.lifetime) * DAY + 12 * HOUR,
        published_at=source.published * DAY + 13 * HOUR,
        outcome=source.outcome,
    )
    facts = build_facts(questions, world.forecasts.assign(made_at=world.forecasts.day * DAY + 12 * HOUR))
    if "crowd" in source.columns:
        prices = Table(question=questions.question, made_at=questions.opened_at, value=source.crowd)
        facts = replace(facts, crowds={"simulation": build_facts(questions, prices, style="price")})
    return Case(facts)


WORLDS = frozendict(
    constant_hazard=simulate_hazard,
    daily_news=simulate_news,
    noisy_by_date=partial(simulate_hazard, signal_rate=5),
    noisy_scheduled=partial(simulate_scheduled, noise=0.5),
    week_behind=partial(simulate_scheduled, delay=7),
    no_updates=simulate_no_updates,
    updates_on_news=simulate_updates_on_news,
    shared_deadlines=partial(simulate_news, deadline_interval=120),
    single_forecasts=simulate_single_forecasts,
    better_crowd=simulate_crowd,
    worse_crowd=partial(simulate_crowd, own=0.15, crowd=0.03),
    underconfident_crowd=partial(simulate_crowd, crowd_slope=0.7),
    shared_deadlines_crowd=partial(simulate_crowd, deadline_interval=120),
    monthly_mix=partial(simulate_hazard, mix_deviation=0.3),
    shared_news=partial(simulate_news, shared_variance=0.02),
    weekly_shared_news=partial(simulate_weekly_updates, shared_variance=0.02),
    demo=simulate_demo,
)
