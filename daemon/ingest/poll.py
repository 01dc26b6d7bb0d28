"""Poll one source into the store. Timing and error handling for every connector live here."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import structlog

from calibd.connectors.base import (
    RETRY_LISTENER,
    Connector,
    PollRequest,
    ShapeError,
    ShutdownRequested,
    SourceError,
    SourceSettings,
)
from calibd.connectors.recognition import CURSOR_KEY, RecordSample, SampledPage
from calibd.daemon.clock import Clock
from calibd.daemon.ingest.import_notes import explain_import
from calibd.daemon.logs import log_failure
from calibd.store.batches import get_last_batch
from calibd.store.connection.database import Database
from calibd.store.errors import StoreError
from calibd.store.reading.source_facts import SourceFacts
from calibd.store.reading.tracked_questions import QuestionTracker, get_last_sweep_start
from calibd.store.records import Cursor, Page
from calibd.store.times import SECOND
from calibd.store.writing.ingest import Ingest, PollOutcome

log = structlog.get_logger()


@dataclass(frozen=True)
class PollResult:
    outcome: PollOutcome
    error: str | None
    seconds: float
    added: int = 0  # facts stored
    reject_count: int = 0  # records that failed validation
    latest_batch: int | None = None  # in the store when the poll ended; None if it could not be read


def poll_source(
    database: Database,
    source: str,
    settings: SourceSettings,
    connector: Connector,
    clock: Clock,
    tracker: QuestionTracker | None = None,
) -> PollResult:
    """Poll `source` and store its pages. Errors are logged and returned, never raised.

    Pages that were stored before a failure are kept, and the next poll resumes after them.
    """
    started_at = time.monotonic()
    try:
        return _run_poll(database, source, settings, connector, clock, tracker or QuestionTracker(source))
    except Exception as error:  # raised before or after the pages, so the poll log may not have it
        log_failure("poll failed", error, source=source)
        outcome, message = _classify_error(error)
        return PollResult(outcome, message, time.monotonic() - started_at)


def _run_poll(
    database: Database,
    source: str,
    settings: SourceSettings,
    connector: Connector,
    clock: Clock,
    tracker: QuestionTracker,
) -> PollResult:
    started_at = time.monotonic()
    price_step = settings.price_step
    ingest = Ingest(database, source, clock, lag=settings.publication_lag, step=price_step)
    with database.read() as sql:
        tracked = tracker.get_tracked_ids(sql, ingest.started_at)
        last_sweep = get_last_sweep_start(sql, source)
        previous_batch = get_last_batch(sql).number
    # A tolerance of half an interval keeps a slightly early poll from postponing the sweep.
    is_sweep = (
        price_step is None
        or last_sweep is None
        or ingest.started_at >= last_sweep + price_step - settings.every // 2
    )

    def has_time() -> bool:
        return time.monotonic() - started_at < 0.8 * settings.every / SECOND

    cursor = dict(ingest.cursor)
    sample = RecordSample(cursor.pop(CURSOR_KEY, ()), ingest.started_at, tracked.open_ids)
    request = PollRequest(
        clock,
        cursor,
        **vars(tracked),
        sweep=is_sweep,
        has_time=has_time,
        stored=SourceFacts(lambda: database, source),
    )
    # Retries can take minutes, so each failed attempt is logged with the unfinished poll.
    with RETRY_LISTENER.set(partial(ingest.finish, "unfinished")):
        outcome, error = _store_pages(_poll_with_sample(connector, request, sample), ingest, source)
    if settings.kind in ("file", "sql") and ingest.result.added:
        with database.read() as sql:
            ingest.notes += explain_import(sql, source, ingest.result, previous_batch)
    is_complete = outcome == "ok" or (outcome != "unfinished" and ingest.has_completed_sweep)
    ingest.finish(outcome, error, swept=is_sweep and price_step is not None and is_complete)
    ingest_result = ingest.result
    with database.read() as sql:
        latest_batch = get_last_batch(sql).number
    seconds = time.monotonic() - started_at
    result = PollResult(
        outcome, error, seconds, ingest_result.added, len(ingest_result.rejects), latest_batch
    )
    counts = {"added": result.added, "set_aside": result.reject_count, "seconds": round(result.seconds, 3)}
    details = {**counts, "notes": ingest.notes} if ingest.notes else counts
    if error:
        log.error("poll failed", source=source, error=error, **details)
    else:
        log.info("polled" if outcome == "ok" else "poll interrupted", source=source, **details)
    return result


def _poll_with_sample(connector: Connector, request: PollRequest, sample: RecordSample) -> Iterator[Page]:
    """Yield the connector's pages, with the updated `sample` in their cursors."""
    cursor: Cursor = request.cursor
    for page in connector.poll(request):
        if isinstance(page, SampledPage):
            cursor = cursor if page.cursor is None else page.cursor
            sample.add(page.sampled_records)
            page = replace(page, cursor=sample.merge_into(cursor))
        yield page


def _store_pages(pages: Iterable[Page], ingest: Ingest, source: str) -> tuple[PollOutcome, str | None]:
    """Store `pages` until they end or fail. Return the outcome and the error message, if any."""
    try:
        for page in pages:
            ingest.add(page)
            if page.progress is not None and page.progress < 1:
                log.info("backfilling", source=source, done=f"{page.progress:.0%}")
    except ShutdownRequested:
        return "unfinished", None
    except Exception as error:
        if not isinstance(error, SourceError | StoreError):
            log.exception("connector crashed", source=source)
        return _classify_error(error)
    return "ok", None


def _classify_error(error: Exception) -> tuple[PollOutcome, str]:
    """Return the poll's outcome and error message. An unexpected error's text may contain a secret."""
    if isinstance(error, SourceError | StoreError):
        return "bad_shape" if isinstance(error, ShapeError) else "failed", str(error)
    return "failed", f"a bug in calibd ({type(error).__name__}); the log has the traceback"
