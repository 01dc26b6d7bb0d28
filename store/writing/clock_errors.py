"""Decide whether batches were stored under a clock that ran ahead, and correct them. See docs/time.md."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from calibd.store.batches import ALL_SOURCES, Batch, get_last_batch, record_batch
from calibd.store.connection.sql import Sql
from calibd.store.times import DAY, HOUR, parse_time
from calibd.store.writing.restamps import restamp_facts

TOLERANCE = HOUR  # a smaller step back is absorbed by keeping batch times increasing
EARLIEST_PLAUSIBLE_CLOCK = parse_time("2020-01-01")
MAX_INITIAL_ERROR_DURATION = 7 * DAY  # if even the first batch is ahead of the clock
FURTHER_JUMP = 365 * DAY  # a longer gap between two misdated batches is not elapsed time
MAX_VERIFIED_LEAD = 30 * DAY  # a platform may send no Date header, so its evidence has a limit
FORECAST_CLOCK_SKEW = 2 * DAY  # how far ahead of the clock a stored forecast may be dated

type ClockState = Literal["corrected", "pending", "clock_behind"]

# The tables that log activity, whose times are clamped to the corrected clock.
_LOG_COLUMNS = frozendict(
    {
        "polls": ("started_at", "finished_at"),
        "rejects": ("seen_at",),
        "alerts": ("fired_at", "resolved_at", "held_at"),
        "alert_actions": ("created_at",),
        "deliveries": ("created_at",),
        "push_refusals": ("first_at", "last_at"),
    }
)


@dataclass(frozen=True)
class FutureBatches:
    """The batches from `first_batch` to the last one, whose times are after the clock's."""

    first_batch: int
    earliest_time: int
    latest_time: int
    previous_time: int | None  # of the last batch that is not after the clock
    is_misdated: bool  # False: the clock is taken to be behind


@dataclass(frozen=True)
class ClockError:
    """A range of batches affected by a clock error, as `status` reports it."""

    state: ClockState
    first_batch: int
    last_batch: int
    sources: list[str]
    recorded_from: int
    recorded_until: int
    corrected_at: int | None


def get_present_time(sql: Sql, now: int) -> int:
    """Return `now`, or the last batch's time if the clock has stepped back behind it."""
    future = find_future_batches(sql, now)
    return now if future and future.is_misdated else max(now, get_last_batch(sql).time)


def find_future_batches(sql: Sql, now: int) -> FutureBatches | None:
    """Return the batches after `now`, or None unless the last is more than `TOLERANCE` after it."""
    if get_last_batch(sql).time <= now + TOLERANCE:
        return None
    last_correction = sql.fetch_value(
        "SELECT COALESCE(MAX(c.batch), 0) FROM clock_corrections c JOIN batches b ON b.id = c.batch "
        "WHERE b.recorded_at <= ?",
        now,
    )
    rows = sql.fetch_rows(
        "SELECT id, recorded_at FROM batches WHERE recorded_at > ? AND id > ?", now, last_correction
    )
    first_batch, times = min(number for number, _ in rows), sorted(time for _, time in rows)
    previous_time = sql.fetch_value("SELECT recorded_at FROM batches WHERE id = ?", first_batch - 1)
    lead = times[0] - now
    duration = sum(gap for earlier, later in pairwise(times) if (gap := later - earlier) < FURTHER_JUMP)
    # A clock that ran ahead leaves a gap around `now` that is long enough to hold the batches after it.
    # A clock that is behind falls among the batches, or before all of them.
    if previous_time is not None:
        is_misdated = lead > TOLERANCE and duration <= max(lead, now - previous_time)
    else:
        is_misdated = (
            lead > TOLERANCE
            and duration <= min(lead, MAX_INITIAL_ERROR_DURATION)
            and now >= EARLIEST_PLAUSIBLE_CLOCK
            and not _has_forecast_between(sql, now + FORECAST_CLOCK_SKEW, times[0] - TOLERANCE)
        )
    if is_misdated and DAY < lead <= MAX_VERIFIED_LEAD:
        is_misdated = not _has_platform_batch(sql, first_batch)
    return FutureBatches(first_batch, times[0], times[-1], previous_time, is_misdated)


def _has_platform_batch(sql: Sql, first_batch: int) -> bool:
    """Return whether the clock dated a poll of live prices, which fails if it is over a day off the
    platform's.
    """
    statement = """SELECT 1 FROM batches b LEFT JOIN batches previous ON previous.id = b.id - 1
        WHERE b.id >= ? AND b.recorded_at > COALESCE(previous.recorded_at, 0) + 1
            AND EXISTS (SELECT 1 FROM sweeps WHERE source = b.source) LIMIT 1"""
    return bool(sql.fetch_value(statement, first_batch))


def _has_forecast_between(sql: Sql, start: int, end: int) -> bool:
    """Return whether a source dated a forecast in the range, which is evidence that the time has passed."""
    return bool(sql.fetch_value("SELECT 1 FROM forecasts WHERE made_at BETWEEN ? AND ? LIMIT 1", start, end))


def correct_misdated_batches(sql: Sql, now: int) -> None:
    """Restamp misdated facts to just before `now`, and record that as a batch.

    Needs a write transaction. The true times are unknown, and `now` is the earliest time by which the facts
    had certainly been stored.
    """
    future = find_future_batches(sql, now)
    if not (future and future.is_misdated):
        return
    number = get_last_batch(sql).number + 1
    # Connectors read the clock shortly before their page is stored.
    window = (max(now + 1, future.earliest_time - TOLERANCE), future.latest_time)
    time = restamp_facts(sql, future.first_batch, number, window, after=future.previous_time or 0, now=now)
    record_batch(sql, Batch(number, time), ALL_SOURCES, is_correction=True)
    sql.insert("clock_corrections", batch=number, first_batch=future.first_batch)
    for table, columns in _LOG_COLUMNS.items():
        for column in columns:
            sql.execute(f"UPDATE {table} SET {column} = ? WHERE {column} > ?", time, time)
    sql.execute("DELETE FROM evaluations WHERE as_of > ?", max(time, now))


def list_clock_errors(sql: Sql, now: int) -> list[ClockError]:
    """Return the corrected and current clock errors, oldest first."""
    ranges = sql.fetch_rows(
        "SELECT 'corrected', c.first_batch, c.batch - 1, b.recorded_at "
        "FROM clock_corrections c JOIN batches b ON b.id = c.batch ORDER BY c.batch"
    )
    if future := find_future_batches(sql, now):
        state = "pending" if future.is_misdated else "clock_behind"
        ranges.append((state, future.first_batch, get_last_batch(sql).number, None))
    errors = []
    for state_name, first, last, corrected_at in ranges:
        in_range = "FROM batches WHERE id BETWEEN ? AND ?"
        [(earliest, latest)] = sql.fetch_rows(
            f"SELECT MIN(recorded_at), MAX(recorded_at) {in_range}", first, last
        )
        rows = sql.fetch_rows(f"SELECT name FROM sources WHERE id IN (SELECT source {in_range})", first, last)
        sources = sorted(name for (name,) in rows)
        errors.append(ClockError(state_name, first, last, sources, earliest, latest, corrected_at))
    return errors
