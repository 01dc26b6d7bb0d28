"""Replace the timestamps that a wrong clock gave to facts, and restore them for views from before that."""

from itertools import count, islice

import pandas as pd

from calibd.store.connection.sql import Sql
from calibd.store.times import SECOND

_TIMESTAMP_COLUMNS = frozendict(
    {
        "forecasts": ("made_at", "published_at", "claimed_at"),
        "forecast_metadata": ("made_at", "published_at"),
        "question_versions": ("published_at", "claimed_at"),
        "resolutions": ("published_at", "claimed_at"),
        "sweeps": ("started_at", "published_at"),
    }
)
_QUESTION_CHANGED = "question IN (SELECT id FROM questions WHERE last_batch >= ?)"
# For each table, an indexed condition that covers every row of the batches from the parameter on.
_SCOPES = frozendict(
    {
        "forecasts": f"source IN (SELECT id FROM sources) AND {_QUESTION_CHANGED}",
        "forecast_metadata": f"source IN (SELECT id FROM sources) AND {_QUESTION_CHANGED}",
        "question_versions": _QUESTION_CHANGED,
        "resolutions": _QUESTION_CHANGED,
        "sweeps": "batch >= ?",
    }
)


def restamp_facts(
    sql: Sql, first_batch: int, correction: int, window: tuple[int, int], *, after: int, now: int
) -> int:
    """Move the times within `window`, in batches from `first_batch` on, to microseconds just before `now`.

    The times keep their order and stay later than `after`. Returns a time later than all of them.
    """
    timestamps, used_times = _find_timestamps(sql, first_batch, window, now - SECOND)
    former_times = sorted({time for _, time in timestamps})
    # A new time must differ from those in use, so that it identifies its former time.
    start = max(now - len(former_times) - 1, after + 1)
    free_times = (time for time in count(start) if time not in used_times)
    new_times = dict(zip(former_times, islice(free_times, len(former_times)), strict=True))
    rows = [(batch, correction, time, new_times[time]) for batch, time in sorted(timestamps)]
    sql.insert_frame(
        "restamps", pd.DataFrame(rows, columns=["batch", "correction", "former_time", "stored_time"])
    )

    def build_assignment(table: str, column: str) -> str:
        return f"""{column} = COALESCE((SELECT r.stored_time FROM restamps r WHERE r.batch = {table}.batch
            AND r.correction = {correction} AND r.former_time = {table}.{column}), {column})"""

    for table, columns in _TIMESTAMP_COLUMNS.items():
        assignments = ", ".join(build_assignment(table, column) for column in columns)
        sql.execute(
            f"UPDATE {table} SET {assignments} WHERE {_SCOPES[table]} AND batch >= ? "
            f"AND {_build_range_condition(columns, *window)}",
            first_batch,
            first_batch,
        )
    # Earlier corrections of the same facts must still find them.
    sql.execute(
        f"UPDATE restamps SET {build_assignment('restamps', 'stored_time')} WHERE correction < ?", correction
    )
    sql.execute("UPDATE questions SET last_batch = ? WHERE last_batch >= ?", correction, first_batch)
    return max(new_times.values(), default=start - 1) + 1


def _find_timestamps(
    sql: Sql, first_batch: int, window: tuple[int, int], used_from: int
) -> tuple[set[tuple[int, int]], set[int]]:
    """Return the (batch, time) pairs to restamp, and the times in use on their questions from
    `used_from`.
    """
    timestamps, used_times = set(), set()
    for table, columns in _TIMESTAMP_COLUMNS.items():
        statement = f"""SELECT DISTINCT batch, {", ".join(columns)} FROM {table}
            WHERE {_SCOPES[table]} AND {_build_range_condition(columns, used_from, window[1])}"""
        for batch, *times in sql.fetch_rows(statement, first_batch):
            for time in filter(None, times):
                used_times.add(time)
                if batch >= first_batch and window[0] <= time <= window[1]:
                    timestamps.add((batch, time))
    return timestamps, used_times


def _build_range_condition(columns: tuple[str, ...], start: int, end: int) -> str:
    return "(" + " OR ".join(f"{column} BETWEEN {start} AND {end}" for column in columns) + ")"


def get_last_correction(sql: Sql, batch: int) -> int:
    """Return the latest correction up to `batch`, or 0. Views that share it have the same timestamps."""
    return int(
        sql.fetch_value("SELECT COALESCE(MAX(batch), 0) FROM clock_corrections WHERE batch <= ?", batch)
    )


def restore_timestamps(sql: Sql, batch: int) -> Sql:
    """Return a wrapper of `sql` that reads facts with the timestamps they had when `batch` was the latest."""
    statement = "SELECT 1 FROM clock_corrections WHERE first_batch <= ? AND batch > ? LIMIT 1"
    if sql.prefix or not sql.fetch_value(statement, batch, batch):
        return sql
    definitions = []
    for table, timestamp_columns in _TIMESTAMP_COLUMNS.items():
        expressions = [
            f"""COALESCE((SELECT former_time FROM restamps r
                WHERE r.batch = f.batch AND r.correction > {batch}
                AND r.stored_time = f.{name} ORDER BY r.correction LIMIT 1), f.{name}) AS {name}"""
            if name in timestamp_columns
            else f'f."{name}"'
            for name in sql.get_columns(table)
        ]
        original = table if sql.postgres else f"main.{table}"
        definitions.append(f"{table} AS NOT MATERIALIZED (SELECT {', '.join(expressions)} FROM {original} f)")
    return sql.with_prefix(f"WITH {', '.join(definitions)} ")
