"""Import files and hubs into one source, and summarize the result."""

import json
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from calibd.connectors.base import PollRequest, SourceError, SourceSettings
from calibd.connectors.files import FileOptions, read_file
from calibd.connectors.files.columns import ColumnMatcher
from calibd.connectors.files.formats.parquet_json import convert_arrow_table
from calibd.connectors.files.order import FileQueue
from calibd.connectors.files.pages import ParsedFile
from calibd.connectors.registry import load_settings_class
from calibd.daemon.clock import Clock
from calibd.daemon.ingest.import_notes import explain_import
from calibd.store.batches import get_last_batch
from calibd.store.connection.sql import Sql
from calibd.store.file_page import ImportedFile
from calibd.store.ids import hash_text
from calibd.store.reading.source_facts import SourceFacts
from calibd.store.reading.tracked_questions import QuestionTracker
from calibd.store.records import Page, Reject
from calibd.store.writing.append import Appender, IngestResult
from calibd.store.writing.ingest import Ingest, Transactions
lazy from calibd.connectors.sql.connection import DEFAULT_TIMEOUT, open_read_only
lazy from calibd.connectors.sql.query import Query

_MAX_EXAMPLES = 3
_MAX_EXAMPLE_LENGTH = 160
RECORD_TYPE_LABELS = frozendict(forecasts="forecasts", questions="questions", resolutions="outcomes")
DISPOSITIONS = ("added", "unchanged", "repeated", "superseded")


@dataclass
class FileImport:
    """One run of `calibd import`. `open_store` is not called until there is data to store."""

    source: str
    settings: SourceSettings | None  # None if the source is not in the config
    clock: Clock
    open_store: Callable[[], Transactions]
    find_store: Callable[[], Transactions | None] = lambda: None  # creates no database
    errors: list[str] = field(default_factory=list)
    read_counts: Counter[str] = field(default_factory=Counter)
    headers: dict[str, dict[str, str]] = field(default_factory=dict)  # by file, then by field
    create_appender: Callable[..., Appender] = Appender
    _ingest: Ingest | None = None
    _previous_batch: int = 0
    _has_hub: bool = False

    @property
    def ingest(self) -> Ingest:
        if self._ingest is None:
            lag = self.settings.publication_lag if self.settings else 0
            self._ingest = Ingest(
                self.open_store(), self.source, self.clock, lag=lag, create_appender=self.create_appender
            )
            with self._ingest.database.read() as sql:
                self._previous_batch = get_last_batch(sql).number
        return self._ingest

    @property
    def _stored(self) -> SourceFacts:
        return SourceFacts(lambda: self._ingest.database if self._ingest else self.find_store(), self.source)

    def add_file(
        self,
        path: Path,
        options: FileOptions,
        report_progress: Callable[[float], None],
        *,
        allow_missing_columns: bool,
        restore: bool,
        queue: FileQueue | None = None,
    ) -> None:
        contents = read_file(
            path,
            options,
            self.source,
            self.clock(),
            allow_missing_columns=allow_missing_columns,
            restore=restore,
            queue=queue,
            stored=self._stored,
        )
        self._store_contents(str(path), contents, report_progress)
        self.read_counts.update(files=1)

    def add_table(self, label: str, table: Any, options: FileOptions, *, is_shared: bool) -> None:
        """Import an Arrow table. `is_shared` is for forecasts and outcomes in different tables."""
        layout = ColumnMatcher(options, is_shared=is_shared).build_layout(table.column_names)
        contents = ParsedFile(
            Path(label),
            convert_arrow_table(table, layout),
            options,
            self.source,
            self.clock(),
            stored=self._stored,
        )
        contents.imported_file = ImportedFile(label, self.clock())
        contents.require_usable_rows()
        if not contents.records:
            raise SourceError("it has no forecast, question or outcome. Check its rows.")
        self._store_contents(label, contents, lambda _: None)

    def add_queries(
        self, url: str, queries: Sequence[str], options: FileOptions, timeout: int | None, *, restore: bool
    ) -> None:
        """Import the rows of each of `queries` from the database at `url`."""
        with open_read_only(url, Path(), timeout or DEFAULT_TIMEOUT, threading.Event()) as session:
            for number, text in enumerate(queries, start=1):
                label = f"query {number}" if len(queries) > 1 else "query"
                query = Query(session, text, label, options, is_shared=len(queries) > 1)
                imported = ImportedFile(f"query {hash_text(text)}", self.clock(), restore)
                for contents in query.iter_batches(self.source, self.clock, stored=self._stored):
                    contents.imported_file = imported
                    if label not in self.headers:
                        contents.require_usable_rows()
                    self._store_contents(label, contents, lambda _: None)
                if label not in self.headers:
                    raise SourceError(f"{label}: it returned no rows. Check its conditions.")

    def _store_contents(
        self, label: str, contents: ParsedFile, report_progress: Callable[[float], None]
    ) -> None:
        self._store_pages(contents.iter_pages(), report_progress)
        self.headers[label] = contents.headers
        self.read_counts.update(
            files=0, rows=contents.rows, rows_without_forecast=contents.rows_without_forecast
        )

    def add_hub(
        self, path: Path, overrides: dict[str, Any], report_progress: Callable[[float], None]
    ) -> None:
        """Import the hub at `path`. `overrides` replace fields of the source's settings."""
        url = str(path.resolve())
        if self.settings and self.settings.kind != "hub":  # the hub's cursor would overwrite the source's
            raise SourceError(f"{path} is a hub, and {self.source} is not. Choose another --source.")
        defaults = {"kind": "hub", "url": url}
        settings = self.settings or load_settings_class("hub").model_validate(
            defaults, context={"name": self.source}
        )
        settings = settings.model_copy(update={"url": url, **overrides})
        ingest, self._has_hub = self.ingest, True
        with ingest.database.read() as sql:
            tracked = QuestionTracker(self.source).get_tracked_ids(sql, ingest.started_at)
        request = PollRequest(self.clock, ingest.cursor, **vars(tracked))
        self._store_pages(settings.connect(threading.Event()).poll(request), report_progress)

    def _store_pages(self, pages: Iterable[Page], report_progress: Callable[[float], None]) -> None:
        for page in self.ingest.add_all(pages):
            if page.progress is not None:
                report_progress(page.progress)

    def _explain_result(self, sql: Sql, result: IngestResult) -> list[str]:
        return explain_import(sql, self.source, result, self._previous_batch)

    def finish(self) -> dict[str, Any] | None:
        """Log the import in the store and return its summary, or None if nothing could be read."""
        if self._ingest is None:
            return None
        ingest, result = self._ingest, self._ingest.result
        if self.headers and not self._has_hub:
            with ingest.database.read() as sql:
                ingest.notes += self._explain_result(sql, result)
        ingest.finish("failed" if self.errors else "ok", " ".join(self.errors[:_MAX_EXAMPLES]) or None)
        counts = {
            label: {
                disposition: result.counts[record_type][disposition]
                for disposition in (*DISPOSITIONS, "replaced")
            }
            for record_type, label in RECORD_TYPE_LABELS.items()
        }
        return {
            **self.read_counts,
            "columns": self.headers,
            **counts,
            "set_aside": _group_rejects_by_reason(result.rejects),
            "skipped": dict(ingest.skipped),
            "notes": ingest.notes,
            "errors": self.errors,
        }


def _group_rejects_by_reason(rejects: Sequence[Reject]) -> dict[str, dict[str, Any]]:
    payloads = defaultdict(list)
    for reject in rejects:
        payloads[reject.reason].append(reject.payload)
    return {
        reason: {
            "count": len(reason_payloads),
            "examples": [_format_example(payload) for payload in reason_payloads[:_MAX_EXAMPLES]],
        }
        for reason, reason_payloads in sorted(payloads.items())
    }


def _format_example(payload: str) -> str:
    """Format a rejected record: a file's row as its location and cells, any other record unchanged."""
    try:
        row = json.loads(payload)
        payload = f"{Path(row['file']).name} line {row['line']}: {' | '.join(row['cells'].values())}"
    except ValueError, LookupError, TypeError:
        pass
    return payload[:_MAX_EXAMPLE_LENGTH] + ("..." if len(payload) > _MAX_EXAMPLE_LENGTH else "")
