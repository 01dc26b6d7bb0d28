"""Delete data: expired logs, and sources that the user drops."""

from pathlib import Path

from calibd.store.batches import get_next_batch, record_batch
from calibd.store.connection.database import Database
from calibd.store.connection.sql import Sql
from calibd.store.crowds import CROWD_TABLES
from calibd.store.ids import ensure_source_id
from calibd.store.times import DAY
from calibd.store.writing.clock_errors import correct_misdated_batches

POLL_RETENTION = 7 * DAY
PAYLOAD_RETENTION = 30 * DAY


def compact_history(sql: Sql, now: int) -> None:
    """Correct misdated batches, merge old polls into daily rows, and delete expired payloads and logs."""
    correct_misdated_batches(sql, now)
    # A source's latest poll is never merged, because `status` shows its notes.
    is_old = "finished_at < ? AND id < (SELECT MAX(id) FROM polls newest WHERE newest.source = polls.source)"
    days = sql.fetch_rows(
        f"""SELECT source, outcome, started_at / {DAY}, MAX(id), MIN(started_at), MAX(finished_at),
            SUM(polls), SUM(added), SUM(set_aside)
        FROM polls WHERE {is_old} GROUP BY 1, 2, 3 HAVING COUNT(*) > 1""",
        now - POLL_RETENTION,
    )
    for source, outcome, day, last_poll_id, *totals in days:
        same_day = f"source = ? AND outcome = ? AND started_at / {DAY} = ? AND id < ?"
        sql.execute(
            f"DELETE FROM polls WHERE {same_day} AND {is_old}",
            source,
            outcome,
            day,
            last_poll_id,
            now - POLL_RETENTION,
        )
        assignments = "started_at = ?, finished_at = ?, polls = ?, added = ?, set_aside = ?, skipped = NULL"
        sql.execute(
            f"UPDATE polls SET {assignments} WHERE source = ? AND id = ?",
            *map(int, totals),
            source,
            last_poll_id,
        )
    cutoff = now - PAYLOAD_RETENTION
    sql.execute("UPDATE rejects SET payload = NULL WHERE payload IS NOT NULL AND seen_at < ?", cutoff)
    sql.execute("DELETE FROM deliveries WHERE delivered_at < ?", cutoff)
    sql.execute("DELETE FROM push_refusals WHERE last_at < ?", cutoff)


def count_dependent_forecasts(sql: Sql, name: str) -> dict[str, int]:
    """Count, by source, other sources' forecasts on the questions of the source `name`."""
    statement = """SELECT s.name, COUNT(*) FROM sources s JOIN forecasts f ON f.source = s.id
        JOIN questions q ON q.id = f.question JOIN sources owner ON owner.id = q.source
        WHERE owner.name = ? AND s.name <> ? GROUP BY s.name"""
    return dict(sql.fetch_rows(statement, name, name))


def drop_source(sql: Sql, name: str, now: int) -> None:
    """Delete the data of the source `name`. Other sources' forecasts and their question ids remain."""
    correct_misdated_batches(sql, now)
    source = ensure_source_id(sql, name)
    sql.execute("DELETE FROM push_refusals WHERE source = ?", name)
    for table in ("forecasts", "forecasters", "sweeps", "polls", "rejects", "evaluations", "alerts"):
        sql.execute(f"DELETE FROM {table} WHERE source = ?", source)
    sql.execute("DELETE FROM forecast_metadata WHERE source = ?", source)
    sql.execute("DELETE FROM alert_actions WHERE source = ?", source)
    for table in CROWD_TABLES:
        sql.execute(f"DELETE FROM {table} WHERE source = ?", source)
    for table in ("question_versions", "resolutions"):
        sql.execute(
            f"DELETE FROM {table} WHERE question IN (SELECT id FROM questions WHERE source = ?)", source
        )
    references = """SELECT 1 FROM forecasts f
        WHERE f.source IN (SELECT id FROM sources) AND f.question = questions.id"""
    sql.execute(f"DELETE FROM questions WHERE source = ? AND NOT EXISTS ({references})", source)
    batch = get_next_batch(sql, now)
    record_batch(sql, batch, source)
    sql.execute("UPDATE questions SET last_batch = ? WHERE source = ?", batch.number, source)
    sql.execute("UPDATE sources SET cursor = NULL, dropped_in = ? WHERE id = ?", batch.number, source)


def get_last_drop_batch(sql: Sql) -> int:
    """Return the batch number of the latest drop, or 0. Ids may be reused after a drop."""
    return int(sql.fetch_value("SELECT COALESCE(MAX(dropped_in), 0) FROM sources"))


def get_database_size(database: Database) -> int:
    """Return the database size in bytes, including SQLite's write-ahead log."""
    if database.path is None:
        with database.read() as sql:
            return int(sql.fetch_value("SELECT pg_database_size(current_database())"))
    return sum(path.stat().st_size for path in (database.path, Path(f"{database.path}-wal")) if path.exists())
