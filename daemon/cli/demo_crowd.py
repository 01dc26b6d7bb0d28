"""The demo's crowd: a real crowd source, whose series, members and past rounds are synthetic."""

import secrets
import threading
from dataclasses import dataclass, replace
from functools import partial
from math import exp, log, sqrt
from pathlib import Path

import numpy as np
import pandas as pd

from calibd.connectors.base import PollRequest
from calibd.connectors.crowd import Source
from calibd.connectors.crowd.state import CrowdState, Series
from calibd.daemon.clock import Clock
from calibd.daemon.crowd import accounts
from calibd.daemon.crowd.baselines import build_baseline
from calibd.daemon.crowd.context import Crowd
from calibd.daemon.crowd.entry import HorizonEntry, SeriesEntry, submit_forecast
from calibd.daemon.crowd.release import release_closed_rounds
from calibd.store import crowds
from calibd.store.connection.database import Database
from calibd.store.crowds import Account, Assignment
from calibd.store.records import Cursor
from calibd.store.times import DAY, HOUR
from calibd.store.writing.ingest import Ingest

NAME = "crowd"
ROUND_COUNT = 14  # closed ones
MEMBER_COUNT = 10
GUEST_INDEX, GUEST_USERNAME = 3, "guest"
LOCATIONS = frozendict(North=9000, South=2500)  # typical daily cases
ANCHORING = 0.25  # the weight of the baseline in a member's median
WEEKLY_NOISE = 0.05  # in the logarithm: the part of a week's value that no member foresees

_WEEK = 7 * DAY
_SEED = 1


@dataclass(frozen=True)
class _Member:
    account: Account
    noise: float  # the standard deviation of the logarithm of the median, one week ahead
    first_round: int


def _compute_log_level(location: str, day_offset: int) -> float:
    """Return the logarithm of the expected daily cases: two waves of different periods."""
    phase = day_offset / 26 + list(LOCATIONS).index(location)
    return log(LOCATIONS[location]) + float(0.6 * np.sin(phase) + 0.15 * np.sin(2.7 * phase))


def _write_series_file(path: Path, origin_day: int) -> None:
    """Write a year on each side of `origin_day`, a Sunday. A source reads no value before its date."""
    rng, offsets, frames = np.random.default_rng(_SEED), np.arange(-364, 364), []
    for location in LOCATIONS:
        noise = rng.normal(0, WEEKLY_NOISE, len(offsets) // 7).repeat(7) + rng.normal(0, 0.03, len(offsets))
        levels = np.exp([_compute_log_level(location, offset) for offset in offsets.tolist()] + noise)
        values = levels * np.where(np.isin(offsets % 7, (0, 6)), 0.75, 1.1)
        dates = (origin_day + offsets).astype("datetime64[D]")
        frames.append(pd.DataFrame({"date": dates, "location": location, "value": values.astype(int)}))
    pd.concat(frames).assign(target="cases").to_csv(path, index=False)


def _create_members(crowd: Crowd, guest_password: str) -> list[_Member]:
    """Experts are better on average. Only the guest's password is known."""
    members, unknown_hash = [], accounts.hash_password(secrets.token_urlsafe())
    guest_hash = accounts.hash_password(guest_password)
    with crowd.database.write() as sql:
        for index in range(MEMBER_COUNT):
            credentials = (
                (GUEST_USERNAME, guest_hash)
                if index == GUEST_INDEX
                else (f"synthetic-{index + 1}", unknown_hash)
            )
            account = accounts.create_account(sql, crowd, *credentials, is_expert=index in (0, 1, 2, 4))
            members.append(_Member(account, 0.02 * 1.27**index, first_round=4 * (index % 3 == 2)))
    return members


def _draw_entry(
    rng: np.random.Generator,
    member: _Member,
    series: Series,
    baseline_name: str,
    round_id: str,
    origin_day: int,
) -> SeriesEntry:
    """Return a forecast that is drawn towards the baseline. Only the guest is overconfident."""
    horizons, error = [], 0.0
    width_factor = 0.65 if member.account.username == GUEST_USERNAME else 1
    for task, anchor in zip(series.tasks, build_baseline(series, baseline_name).medians, strict=True):
        error += rng.normal(0, member.noise)
        opinion = log(7) + _compute_log_level(series.location, task.day - 3 - origin_day) + error
        shift = ANCHORING * (log(anchor) - opinion)
        variance = WEEKLY_NOISE**2 + task.horizon * ((1 - ANCHORING) * member.noise) ** 2 + shift**2
        horizons.append(
            HorizonEntry(
                horizon=task.horizon, median=exp(opinion + shift), width=width_factor * sqrt(variance)
            )
        )
    return SeriesEntry(round=round_id, series=series.id, distribution="lognormal", horizons=horizons)


def create_crowd(database: Database, directory: Path, clock: Clock, guest_password: str) -> Source:
    """Store the past rounds and half of the open round's forecasts, and return the source's settings."""
    settings = Source.model_validate(
        {
            "kind": "crowd",
            "title": "Synthetic cases",
            "truth": directory / "cases.csv",
            "deadline": "Tue 13:00",
            "open_signup": True,
        }
    )
    assert settings.truth and settings.deadline
    last_deadline = settings.deadline.find_previous(clock(), settings.timezone)
    origin_day = last_deadline // DAY - 2
    _write_series_file(settings.truth, origin_day)
    crowd, rng = Crowd(NAME, settings, database, clock), np.random.default_rng(_SEED)
    members, connector = _create_members(crowd, guest_password), settings.connect(threading.Event())
    cursor: Cursor = {}
    question_keys, resolved_keys = set[str](), set[str]()
    for round_index in range(ROUND_COUNT + 1):
        # A past round is polled shortly before its deadline, so that its members see the latest week.
        is_open = round_index == ROUND_COUNT
        time = clock() if is_open else last_deadline - (ROUND_COUNT - 1 - round_index) * _WEEK - HOUR
        [page] = connector.poll(PollRequest(partial(int, time), cursor, question_keys))
        assert isinstance(page.questions, list) and isinstance(page.resolutions, list) and page.cursor
        cursor = page.cursor
        question_keys.update(question["question"] for question in page.questions)
        resolutions = [
            row | {"published_at": time} for row in page.resolutions if row["question"] not in resolved_keys
        ]
        resolved_keys.update(row["question"] for row in resolutions)
        ingest = Ingest(database, NAME, clock)
        ingest.add(replace(page, resolutions=resolutions))
        ingest.finish("ok", None)
        state = CrowdState.model_validate(cursor)
        assert state.round
        for member in members[::2] if is_open else members:
            if round_index < member.first_round:
                continue
            baseline_name = settings.baselines[rng.integers(len(settings.baselines))]
            with database.write() as sql:
                crowds.store_assignment(
                    sql, NAME, state.round.id, Assignment(member.account.id, baseline_name, None)
                )
            for series in state.series:
                entry = _draw_entry(rng, member, series, baseline_name, state.round.id, origin_day)
                submit_forecast(crowd, member.account, entry, time)
    release_closed_rounds(database, NAME, clock)
    return settings
