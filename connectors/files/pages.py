"""Convert a file to pages for the store."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from calibd.connectors.base import SourceError, StoredFacts
from calibd.connectors.files.columns import ColumnMatcher
from calibd.connectors.files.formats.table import TextTable
from calibd.connectors.files.loader import has_changed, load_bytes, prefix_errors, read_table
from calibd.connectors.files.options import FileOptions, quote_value
from calibd.connectors.files.order import FileQueue
from calibd.connectors.files.records import FileRecords
from calibd.connectors.files.rows import ParsedRows
from calibd.store.file_page import FilePage, ImportedFile
from calibd.store.records import Page, clean_text

PAGE_ROWS = 100_000  # of each record type


class ParsedFile:
    """The records of a file after `after_line`.

    `stored` tells the kinds of questions whose forecasts are in another file. If `may_grow`, the last
    forecast of a long table is left unread, because more of its rows may follow.

    The constructor raises `SourceError` for an ambiguous file.
    """

    def __init__(
        self,
        path: Path,
        table: TextTable,
        options: FileOptions,
        source: str,
        now: int,
        after_line: int = 0,
        *,
        stored: StoredFacts | None = None,
        may_grow: bool = False,
    ) -> None:
        self._rows = ParsedRows(table, options, clean_text(str(path)), source, after_line)
        self._file_records = FileRecords(self._rows, now, stored, may_grow=may_grow)
        self.has_distributions = bool(len(self._rows.texts["kind"].values))
        self.is_long = self._file_records.is_long
        self.has_unread_tail = table.has_unread_tail or self._file_records.has_unread_tail
        self._is_appended = after_line > 0
        self.imported_file: ImportedFile | None = None
        self.headers = self._rows.headers  # by field
        self._rows.cells.clear()  # they are parsed by now, and take half of the memory
        self._rows.segment_cells, self._rows.metadata_cells, self._rows.wide_points = {}, {}, None
        pa.default_memory_pool().release_unused()
        self._record_sets = (
            self._file_records.questions,
            self._file_records.forecasts,
            self._file_records.resolutions,
        )
        self.records = sum(len(record_set.questions) for record_set in self._record_sets)
        self.forecasts = len(self._file_records.forecasts.questions)
        self.rows = self._rows.count
        self.rows_without_forecast = self._file_records.rows_without_forecast
        self.rejects = self._rows.rejects
        self.notes = [f"{clean_text(path.name)}: {note}" for note in self._rows.notes]

    def require_usable_rows(self) -> None:
        if self.rejects and not self.records:
            first = min(self.rejects, key=lambda reject: json.loads(reject.payload)["line"])
            row = json.loads(first.payload)
            cells = ", ".join(f"{field} {quote_value(cell)}" for field, cell in row["cells"].items())
            raise SourceError(
                " ".join(
                    [
                        f"no row is usable. Line {row['line']}: {first.reason}, in {cells}.",
                        "Fix the rows, or check which columns are read.",
                        *self._rows.notes,
                    ]
                )
            )

    def iter_pages(self, *, attested: bool = True) -> Iterator[Page]:
        """Yield at least one page.

        A question's records stay in one page, as the store orders versions by page.
        """
        question_count = len(self._rows.texts["question"].values)
        sizes = np.max(
            [np.bincount(record_set.questions, minlength=question_count) for record_set in self._record_sets],
            axis=0,
        )
        blocks = np.where(sizes, np.cumsum(sizes) - sizes, 0) // PAGE_ROWS
        used_blocks, page_indices = np.unique(blocks, return_inverse=True)
        page_count = max(len(used_blocks), 1)
        frames = zip(
            *(
                record_set.iter_frames(page_indices.astype(np.uint16), page_count)
                for record_set in self._record_sets
            ),
            strict=True,
        )
        for page_number, (questions, forecasts, resolutions) in enumerate(frames, start=1):
            page = FilePage(
                questions,
                forecasts,
                resolutions,
                progress=page_number / page_count,
                attested=attested,
                archive=self.imported_file is not None,
                imported_file=self.imported_file,
                has_dates_only=self._file_records.has_dates_only,
                is_appended=self._is_appended,
            )
            if page_number == 1:
                page = replace(
                    page, rejects=self.rejects, skipped=self._file_records.skipped, notes=self.notes
                )
            yield page


def read_file(
    path: Path,
    options: FileOptions,
    source: str,
    now: int,
    *,
    allow_missing_columns: bool = False,
    restore: bool = False,
    stored: StoredFacts | None = None,
    queue: FileQueue | None = None,
) -> ParsedFile:
    """Read a file for an import, or raise `SourceError`.

    `allow_missing_columns` is for imports with forecasts and outcomes in different files.
    `restore` makes its rows replace stored corrections. `queue` may defer it, by raising `FileDeferred`.
    """
    with prefix_errors(path):
        status = path.stat()
        loaded = [load_bytes(path)]  # passed on with `pop`, so that the bytes are freed once decoded
        is_growing = has_changed(path, status, wait_for_writer=not loaded[0].endswith(b"\n"))
        matcher = ColumnMatcher(options, is_shared=allow_missing_columns)
        table = read_table(path, loaded.pop(), matcher, options, finished=not is_growing)
        if queue and path.is_file():  # a pipe cannot be read twice
            queue.defer_outcomes(path, table.layout)
        contents = ParsedFile(path, table, options, source, now, stored=stored, may_grow=is_growing)
        contents.imported_file = ImportedFile(str(path.resolve()), status.st_mtime_ns // 1000, restore)
        contents.require_usable_rows()
        if not contents.records:
            raise SourceError("it has no forecast, question or outcome below its header. Export it again.")
    if is_growing:
        contents.notes.append(f"{path.name}: It is still being written. Import it again for the rest.")
    return contents
