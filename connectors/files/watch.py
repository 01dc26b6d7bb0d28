"""The `file` source: watch the files that match a pattern."""

import hashlib
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from pydantic import PrivateAttr

from calibd.connectors.base import (
    ConfigPath,
    Duration,
    PollRequest,
    ShutdownRequested,
    SourceError,
    SourceSettings,
    StoredFacts,
)
from calibd.connectors.files.columns import ColumnMatcher, describe_mapping
from calibd.connectors.files.formats.table import IncompleteFileError, TextTable
from calibd.connectors.files.loader import (
    filter_visible_files,
    format_signature,
    has_changed,
    list_data_files,
    load_bytes,
    prefix_errors,
    read_table,
)
from calibd.connectors.files.moves import DIGEST_LENGTH, find_previous_path
from calibd.connectors.files.options import FileOptions
from calibd.connectors.files.order import FileDeferred, FileQueue, has_only_outcomes
from calibd.connectors.files.pages import ParsedFile
from calibd.connectors.plurals import format_count
from calibd.store.records import Page
from calibd.store.times import HOUR, SECOND

_TIMESTAMP_RESOLUTION = (
    2 * SECOND
)  # a second write within this interval may leave a file's timestamps unchanged
_MAX_FIRST_READ_DURATION = HOUR
_MAX_LISTED_MESSAGES = 3


class Source(FileOptions, SourceSettings):
    example: ClassVar[str] = """\
path = "forecasts/*.csv"          # CSV, Parquet or JSON Lines, gzipped or not; or a directory
# Columns: question, probability, forecast_at, due_at, and optionally forecaster, outcome, resolved_at, ...
# columns = { question = "id", probability = "p" }    # if yours have other names
# timezone = "Europe/Berlin"      # for times without a zone; default UTC
"""

    path: ConfigPath
    settle: Duration = 60 * SECOND
    _name: str = PrivateAttr("file")
    _config_directory: Path = PrivateAttr(Path())

    def model_post_init(self, context: Any, /) -> None:
        self._name = (context or {}).get("name", self._name)
        self._config_directory = (context or {}).get("config_directory", self._config_directory)

    def connect(self, stop: threading.Event) -> Watcher:
        return Watcher(self, self._name, self._config_directory, stop)


@dataclass(frozen=True)
class FileState:
    """A file's entry in the cursor. The field names are part of the stored format."""

    stamp: str | None = None  # while this is unchanged, the file is not opened
    options: str = ""
    digest: str = ""
    length: int = 0
    changed_at: int = 0  # when this content was first seen
    whole_lines: int = 0
    held: bool = False
    first_read_at: int | None = None
    edited: bool = False  # since the first read
    error: str | None = None


class Watcher:
    def __init__(self, settings: Source, name: str, config_directory: Path, stop: threading.Event) -> None:
        self._config_directory = config_directory
        self._settings = settings
        self._name = name
        self._stop = stop
        self._queue = FileQueue()
        self._stored: StoredFacts | None = None
        self._options_digest = _compute_digest(
            settings.model_dump_json(include=set(FileOptions.model_fields)).encode()
        )

    def check(self) -> str:
        paths = self._list_paths()
        errors, notes, forecasts, rejects = [], [], 0, 0
        mappings: dict[str, str] = {}
        self._queue, has_distributions = FileQueue(paths), False
        for path in self._queue:
            try:
                with prefix_errors(path):
                    table = self._read_table(path, load_bytes(path), finished=True)
                    if has_distributions and has_only_outcomes(table.layout):
                        continue  # they can be read only once the forecasts are stored
                    contents = self._parse_table(path, table, time.time_ns() // 1000, 0)
                    has_distributions |= contents.has_distributions
            except FileDeferred:
                continue
            except SourceError as error:
                errors.append(str(error))
                continue
            forecasts, rejects = forecasts + contents.forecasts, rejects + len(contents.rejects)
            notes += contents.notes
            mappings.setdefault(describe_mapping(contents.headers), path.name)
        _raise_if_errors(errors)
        counts = f"files: {len(paths):,}; forecasts: {forecasts:,}; set aside: {rejects:,}."
        columns = [f"Columns of {name}: {mapping}." for mapping, name in mappings.items()]
        return " ".join([counts, *notes[:_MAX_LISTED_MESSAGES], *columns[:_MAX_LISTED_MESSAGES]])

    def poll(self, request: PollRequest) -> Iterator[Page]:
        # A deleted file stays in the cursor, so that recreating it cannot backdate rows.
        files = dict(request.cursor.get("files", {}))
        errors, unsaved_count, self._stored = [], 0, request.stored
        paths = self._list_paths()
        missing = {name: files[name] for name in files.keys() - set(map(str, paths))}
        self._queue = FileQueue(paths)
        for path in self._queue:
            self._raise_if_stopped()
            try:
                with prefix_errors(path):
                    if str(path) not in files and (previous := self._find_previous_path(path, missing)):
                        files[str(path)], unsaved_count = missing.pop(previous), unsaved_count + 1
                        del files[previous]
                    previous_state = FileState(**files.get(str(path), {}))
                    state, pages = self._poll_file(path, previous_state, request.now())
            except FileDeferred:
                continue
            except SourceError as error:
                errors.append(str(error))
                continue
            errors += [state.error] if state.error else []
            files[str(path)] = asdict(state)
            unsaved_count += state != previous_state
            for page in pages:
                self._raise_if_stopped()
                # A file counts as read only after its last page. Saving the cursor after every file is
                # quadratic.
                if page.progress == 1 and unsaved_count > len(files) // 50:
                    page.cursor, unsaved_count = {"files": dict(files)}, 0
                yield page
        if unsaved_count:
            yield Page(cursor={"files": files})
        _raise_if_errors(errors)

    def _raise_if_stopped(self) -> None:
        if self._stop.is_set():
            raise ShutdownRequested

    def _find_previous_path(self, path: Path, missing: dict[str, Any]) -> str | None:
        """Look `path` up in `missing`.

        A move preserves its part below the config, or else below the pattern.
        """
        pattern = self._settings.path.absolute()
        directories = (self._config_directory.absolute(), pattern, *pattern.parents)
        directory = next(candidate for candidate in directories if candidate in path.parents)
        return find_previous_path(path.relative_to(directory), missing, lambda: load_bytes(path))

    def _list_paths(self) -> list[Path]:
        pattern = self._settings.path.absolute()
        with prefix_errors(pattern):
            # The existing prefix is taken literally, because a directory name may contain brackets.
            root = next(path for path in (pattern, *pattern.parents) if path.exists())
            if root != pattern:
                paths = filter_visible_files(root.glob(str(pattern.relative_to(root))))
            else:
                paths = list_data_files(root) if root.is_dir() else [root]
        if not paths:
            raise SourceError(
                f"no file matches {pattern}. Check `path`, which is relative to the config's directory."
            )
        return paths

    def _poll_file(self, path: Path, previous_state: FileState, now: int) -> tuple[FileState, Iterator[Page]]:
        """Return the file's new state and its pages. A file with an unchanged signature is not opened."""
        status = path.stat()
        signature = f"{self._options_digest} {format_signature(status)}"
        if previous_state.stamp == signature:
            return previous_state, iter(())
        age = (time.time_ns() - status.st_mtime_ns) // 1000
        try:
            state, pages = self._read_file(path, previous_state, now, age, status)
        except SourceError as error:
            if isinstance(error, IncompleteFileError) and 0 <= age < self._settings.settle:
                note = f"{path.name}: It seems half written, and will be read later."
                return replace(previous_state, stamp=None, error=None), iter([Page(notes=[note])])
            state, pages = replace(previous_state, held=False, error=f"{path}: {error}"), iter(())
        return replace(
            state, stamp=signature if age > _TIMESTAMP_RESOLUTION and not state.held else None
        ), pages

    def _read_file(
        self, path: Path, previous_state: FileState, now: int, age: int, status: os.stat_result
    ) -> tuple[FileState, Iterator[Page]]:
        data = load_bytes(path)
        digest = _compute_digest(data)
        same_content, same_options = (
            digest == previous_state.digest,
            previous_state.options == self._options_digest,
        )
        if same_content and same_options and not previous_state.held and not previous_state.error:
            return previous_state, iter(())
        changed_at = previous_state.changed_at if same_content else now
        has_settled = max(age, now - changed_at, 0) >= self._settings.settle
        # Programs write whole rows at a time, so a file that looks complete may still grow.
        is_growing = has_changed(
            path, status, wait_for_writer=previous_state.first_read_at is None or previous_state.held
        )
        table = self._read_table(path, data, finished=has_settled and not is_growing)
        is_append_only = (
            same_content
            or _compute_digest(memoryview(data)[: previous_state.length]) == previous_state.digest
        )
        contents = self._parse_table(
            path,
            table,
            now,
            previous_state.whole_lines if is_append_only and same_options else 0,
            may_grow=is_growing or not has_settled,
        )
        # A partly written file is still on its first read for as long as it only grows.
        first_read_at = previous_state.first_read_at
        resumed = (
            first_read_at is not None
            and previous_state.held
            and is_append_only
            and now - first_read_at < _MAX_FIRST_READ_DURATION
        )
        attested = first_read_at is None or (not previous_state.edited and (same_content or resumed))
        state = FileState(
            options=self._options_digest,
            digest=digest,
            length=len(data),
            changed_at=changed_at,
            # An unread forecast is new in the next reading if its last row is.
            whole_lines=min(table.complete_line_count, int(table.lines[-1]) - 1)
            if contents.is_long and contents.has_unread_tail
            else table.complete_line_count,
            held=contents.has_unread_tail or is_growing,
            first_read_at=now if first_read_at is None else first_read_at,
            edited=not attested,
        )
        return state, contents.iter_pages(attested=attested)

    def _read_table(self, path: Path, data: bytes, *, finished: bool) -> TextTable:
        matcher = ColumnMatcher(self._settings, is_shared=True)
        table = read_table(path, data, matcher, self._settings, finished=finished)
        self._queue.defer_outcomes(path, table.layout)
        return table

    def _parse_table(
        self, path: Path, table: TextTable, now: int, after_line: int, *, may_grow: bool = False
    ) -> ParsedFile:
        contents = ParsedFile(
            path,
            table,
            self._settings,
            self._name,
            now,
            after_line,
            stored=self._stored,
            may_grow=may_grow and table.complete_line_count > 0,
        )
        if not after_line:
            contents.require_usable_rows()
        if table.has_unread_tail:
            contents.notes.append(
                f"{path.name}: Its last row has no line end, so it is read once the file stops changing."
            )
        return contents


def _compute_digest(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()[:DIGEST_LENGTH]


def _raise_if_errors(errors: list[str]) -> None:
    if errors:
        omitted_count = len(errors) - _MAX_LISTED_MESSAGES
        more = f" And {format_count(omitted_count, 'more file')}." if omitted_count > 0 else ""
        raise SourceError(" ".join(errors[:_MAX_LISTED_MESSAGES]) + more)
