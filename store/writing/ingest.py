"""Store one poll or import. Each page commits together with its cursor and the poll's log entry."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from copy import deepcopy
from dataclasses import replace
from typing import Literal, Protocol

from calibd.store import ids
from calibd.store.batches import get_last_batch, get_next_batch, record_batch
from calibd.store.connection.sql import Sql
from calibd.store.records import Cursor, Page, clean_text, to_json
from calibd.store.validation import ValidatedPage, validate_page
from calibd.store.writing.append import Appender, IngestResult
from calibd.store.writing.arrival import append_at_arrival
from calibd.store.writing.clock_errors import correct_misdated_batches, get_present_time

# The count of added facts that triggers ANALYZE. PostgreSQL plans badly for a grown table until autovacuum
# runs.
ANALYZE_THRESHOLD = 20_000

# "unfinished" remains if the process is killed.
PollOutcome = Literal["ok", "failed", "bad_shape", "unfinished"]


class Transactions(Protocol):
    def read(self) -> AbstractContextManager[Sql]: ...

    def write(self) -> AbstractContextManager[Sql]: ...


def _prefetch[Item](items: Iterator[Item]) -> Iterator[Item]:
    """Yield `items`, producing the next one on another thread while the caller uses the current one."""
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(next, items, None)
        while item := future.result():
            future = pool.submit(next, items, None)
            yield item


class Ingest:
    """One poll or import of a source. The running totals are in `result`, `skipped` and `notes`."""

    def __init__(
        self,
        database: Transactions,
        source: str,
        clock: Callable[[], int],
        *,
        lag: int = 0,
        step: int | None = None,
        create_appender: Callable[..., Appender] = Appender,
    ) -> None:
        self._create_appender = create_appender
        self.database = database
        self._clock = clock
        self._lag = lag
        self._step = step
        self._poll_id: int | None = None
        self._source_name = source
        with database.read() as sql:
            now = clock()
            is_misdated = get_present_time(sql, now) < get_last_batch(sql).time
            self.started_at = now if is_misdated else get_next_batch(sql, now).time
            self.cursor: Cursor = json.loads(
                sql.fetch_value("SELECT cursor FROM sources WHERE name = ?", source) or "{}"
            )
        self.result = IngestResult()
        self.skipped: Counter[str] = Counter()
        self.notes: list[str] = []
        self.has_completed_sweep = False

    def add_all(self, pages: Iterable[Page]) -> Iterator[Page]:
        """Store `pages`, and yield each once committed. Reading, validation and storage are pipelined."""
        # The cursor is copied, because producing the next page may advance it past the stored records.
        copied_pages = _prefetch(replace(page, cursor=deepcopy(page.cursor)) for page in pages)
        for page, records in _prefetch((page, validate_page(page)) for page in copied_pages):
            self._store_page(page, records)
            yield page

    def add(self, page: Page, *, received_at: int | None = None) -> IngestResult:
        """Store `page`. If `received_at` is set, its facts get that timestamp instead of the batch's."""
        return self._store_page(page, validate_page(page), received_at)

    def _store_page(self, page: Page, records: ValidatedPage, received_at: int | None = None) -> IngestResult:
        self.skipped.update(page.skipped)
        self.notes += [note for note in page.notes if note not in self.notes]
        with self.database.write() as sql:
            now = self._synchronize_clock(sql)
            source = ids.ensure_source_id(sql, self._source_name)
            appender = self._create_appender(sql, source, page, now=now, lag=self._lag, step=self._step)
            if received_at is None:
                result = appender.append(records)
            else:
                result = append_at_arrival(appender, records, received_at=received_at, now=now)
            if page.cursor is not None:
                update = "UPDATE sources SET cursor = ? WHERE id = ? AND COALESCE(cursor, '') <> ?"
                sql.execute(update, cursor := to_json(page.cursor), source, cursor)
            if result.added or result.rejects:
                self._log_poll(sql, "unfinished", None, result)
        self.has_completed_sweep |= page.ends_sweep
        self.result.batch = result.batch or self.result.batch
        self.result.rejects += result.rejects
        for record_type, counts in result.counts.items():
            self.result.counts[record_type].update(counts)
        return result

    def finish(self, outcome: PollOutcome = "ok", error: str | None = None, *, swept: bool = False) -> None:
        """Log the poll's outcome. If `swept`, also record that every live price was read."""
        with self.database.write() as sql:
            now = self._synchronize_clock(sql)
            if swept:
                source = ids.ensure_source_id(sql, self._source_name)
                batch = get_next_batch(sql, now)
                record_batch(sql, batch, source)
                times = {"started_at": self.started_at, "published_at": batch.time, "step": self._step}
                sql.insert("sweeps", source=source, batch=batch.number, **times)
            self._log_poll(sql, outcome, error, IngestResult())
            if sql.postgres and self.result.added >= ANALYZE_THRESHOLD:
                sql.execute("ANALYZE (SKIP_LOCKED) questions, question_versions, forecasts, resolutions")

    def _synchronize_clock(self, sql: Sql) -> int:
        """Return the current time, after correcting any batches that a fast clock misdated."""
        now = self._clock()
        correct_misdated_batches(sql, now)
        self.started_at = min(self.started_at, get_next_batch(sql, now).time)
        return now

    def _log_poll(self, sql: Sql, outcome: PollOutcome, error: str | None, pending: IngestResult) -> None:
        source = ids.ensure_source_id(sql, self._source_name)
        if self._poll_id is None:
            self._poll_id = sql.fetch_value(
                "SELECT COALESCE(MAX(id), 0) + 1 FROM polls WHERE source = ?", source
            )
        sql.execute("DELETE FROM polls WHERE source = ? AND id = ?", source, self._poll_id)
        sql.insert(
            "polls",
            source=source,
            id=self._poll_id,
            started_at=self.started_at,
            finished_at=max(self._clock(), self.started_at),
            outcome=outcome,
            polls=1,
            added=self.result.added + pending.added,
            set_aside=len(self.result.rejects) + len(pending.rejects),
            error=error and clean_text(error),
            skipped=to_json(self.skipped) if self.skipped else None,
            notes=to_json(self.notes) if self.notes else None,
        )
