"""One poll of a hub: revised truth for the stored questions, then the changed files, page by page.

A new question is on the same page as its outcome's whole history, so an interrupted poll loses nothing.
"""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import batched
from pathlib import Path, PurePosixPath

from calibd.connectors.base import PollRequest, ShapeError, ShutdownRequested, SourceError
from calibd.connectors.hub import Source, bins, is_remote, is_repository, upgrade
from calibd.connectors.hub.added_outputs import ADDED_OUTPUTS, list_stored_changes
from calibd.connectors.hub.config import ADMIN_PATH, TARGET_DATA_PATH, TASKS_PATH, HubConfig
from calibd.connectors.hub.file_sources import (
    DirectorySource,
    FileChange,
    FileReader,
    FileSource,
    open_repository,
)
from calibd.connectors.hub.forecasts import build_forecast_batch
from calibd.connectors.hub.git import Git, Mirror, redact_url
from calibd.connectors.hub.horizons import HorizonCheck
from calibd.connectors.hub.layout import Layout
from calibd.connectors.hub.layouts.covid import LegacyCovid
from calibd.connectors.hub.layouts.hubverse import Hubverse
from calibd.connectors.hub.locations import read_location_names
from calibd.connectors.hub.manifest import Manifest
from calibd.connectors.hub.observations import UNDATED
from calibd.connectors.hub.submissions import SubmissionBatch
from calibd.connectors.hub.tasks import Task
from calibd.connectors.hub.truth import TruthCache, build_resolutions, describe_missing_truth, plan_truth
from calibd.connectors.plurals import format_count
from calibd.store.records import Cursor, Page
from calibd.store.times import SECOND

ROWS_PER_PAGE = 500_000
QUESTIONS_PER_PAGE = 10_000

_TRUTH_DIRECTORIES = ("target-data/", "data-truth/", "scores/")
_ASSUMED_TIME_NOTE = "Files with no git history are taken to have been published at their round's deadline."
_ASSUMED_LATE_NOTE = (
    "This hub has a long submission window and no git history, and its stored files are dated by the "
    "window's end, which may make them late. Import it under a new source name to date them by their rounds."
)
_REWRITTEN_NOTE = "The hub's git history was rewritten, so what changed counts as published now."
_UNDATED_NOTE = (
    "Some truth has neither git history nor an as_of column, so it counts as published now and past "
    "views lack it. The setting undated_truth_lag dates it by its target date instead."
)


def _compute_digest(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=12).hexdigest()


def _compute_hub_version(file_source: FileSource, settings: Source) -> str:
    return _compute_digest(
        (file_source.head or sorted(file_source.files.items()), _digest_truth_settings(settings))
    )


def _digest_truth_settings(settings: Source) -> str:
    columns = sorted(settings.truth_columns.items())
    return _compute_digest((upgrade.CURSOR_FORMAT, settings.truth, settings.truth_files, columns))


def _note_unreadable_files(layout: Layout, file_source: FileSource) -> list[str]:
    paths = sorted(filter(layout.is_unreadable_forecast, file_source.files))
    if not paths:
        return []
    return [
        f"Files that look like submissions were not read: {len(paths):,}, such as {paths[0]}. A submission "
        "is a .csv, .parquet or .arrow file directly in its model's directory."
    ]


class Hub:
    def __init__(self, settings: Source, stop: threading.Event) -> None:
        self._settings = settings
        self._stop = stop
        self._truth = TruthCache(stop)
        self._timeout_seconds = settings.timeout / SECOND
        self._mirror = (
            Mirror(settings.url, settings.cache, stop, self._timeout_seconds)
            if is_remote(settings.url)
            else None
        )

    def poll(self, request: PollRequest) -> Iterator[Page]:
        with self._convert_os_errors():
            file_source = self._open_file_source()
            is_read = request.cursor.get("read") == _compute_hub_version(file_source, self._settings)
            if is_read and request.cursor.get("all_outputs"):
                return
            with file_source.open_reader() as read:
                layout = self._detect_layout(file_source, read)
                if file_source.head and not self._mirror:
                    layout.notes += self._note_uncommitted_files(layout, file_source)
                yield from _Poll(layout, file_source, read, self._truth, request, self._stop).iter_pages()

    def _note_uncommitted_files(self, layout: Layout, file_source: FileSource) -> list[str]:
        directory = Path(self._settings.url)
        uncommitted_paths = (
            DirectorySource(directory).files.keys() - file_source.files.keys()
            if (directory / ".git").exists()
            else set()
        )
        paths = sorted(
            path
            for path in uncommitted_paths
            if layout.is_forecast(path) or path.startswith(_TRUTH_DIRECTORIES)
        )
        return [f"Only what is committed is read, which leaves out {paths[0]}."] if paths else []

    def check(self) -> str:
        """Check the hub's files. A first clone can take minutes, so an unfetched remote is only contacted."""
        if self._mirror and not self._mirror.is_fetched and not self._settings.url.startswith("file:"):
            self._mirror.check_remote()
            display_url = redact_url(self._settings.url)
            return f"reached {display_url}; the first poll clones it to {self._mirror.git.directory}"
        with self._convert_os_errors():
            file_source = self._open_file_source()
            with file_source.open_reader() as read:
                return self._check_files(self._detect_layout(file_source, read), file_source, read)

    def _check_files(self, layout: Layout, file_source: FileSource, read: FileReader) -> str:
        paths = sorted(
            filter(layout.is_forecast, file_source.files), key=lambda path: PurePosixPath(path).name
        )
        if not paths:
            unreadable = _note_unreadable_files(layout, file_source)
            empty_message = f"The hub has the {layout.name} layout, but no model has a file in it yet."
            raise SourceError(unreadable[0] if unreadable else empty_message)
        sample = SubmissionBatch(layout, read)
        sample.add(FileChange(paths[-1], file_source.files[paths[-1]]))
        forecasts = build_forecast_batch(layout, sample.files)
        latest = {name: changes[-1:] for name, changes in plan_truth(layout, file_source).items()}
        if not latest:
            missing = describe_missing_truth(layout, file_source)
            raise SourceError(f"The hub has no truth, so nothing can be scored: {missing}")
        truth = TruthCache(self._stop)
        truth.update(layout, latest, read)
        if rejects := sample.rejects + (forecasts.rejects if not len(forecasts.file) else []) + truth.rejects:
            raise ShapeError(f"{rejects[0].reason}: {rejects[0].payload}")
        dated_commit_count = sum(
            any(change.is_exact_time for change in commit.changes) for commit in file_source.commits
        )
        return (
            f"{layout.name} hub with {format_count(len(paths), 'file')} of "
            f"{format_count(len({PurePosixPath(path).parent for path in paths}), 'model')}; "
            f"truth from {', '.join(changes[0].path for changes in latest.values())}; "
            + (
                f"times from {format_count(dated_commit_count, 'commit')}"
                if dated_commit_count
                else "no git history, so times from deadlines and as_of"
            )
        )

    @contextmanager
    def _convert_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            location = error.filename or redact_url(self._settings.url)
            raise SourceError(f"Cannot read {location}: {error.strerror}. Check the source's url.") from None

    def _open_file_source(self) -> FileSource:
        if self._stop.is_set():
            raise ShutdownRequested
        if self._mirror:
            self._mirror.fetch()
            return open_repository(self._mirror.git)
        directory = Path(self._settings.url)
        return (
            open_repository(Git(directory, self._stop, self._timeout_seconds))
            if is_repository(directory)
            else DirectorySource(directory)
        )

    def _detect_layout(self, file_source: FileSource, read: FileReader) -> Layout:
        paths = file_source.files
        if TASKS_PATH in paths or any(path.startswith("model-output/") for path in paths):
            files = {
                path: read(FileChange(path, paths[path]))
                for path in (ADMIN_PATH, TASKS_PATH, TARGET_DATA_PATH)
                if path in paths
            }
            return Hubverse(self._settings, HubConfig(files))
        if any(path.startswith(("data-processed/", "data-truth/")) for path in paths):
            return LegacyCovid(self._settings, paths)
        if any(map(bins.FORECAST_PATH.fullmatch, paths)):
            return bins.LegacyFluSight(self._settings)
        raise ShapeError(
            f"{redact_url(self._settings.url)} holds no hub. Name the directory that has model-output/, "
            "data-processed/ or a season such as 2017-2018/ in it"
            + (", and commit them." if file_source.head else ".")
        )


class _Poll:
    def __init__(
        self,
        layout: Layout,
        file_source: FileSource,
        read: FileReader,
        truth: TruthCache,
        request: PollRequest,
        stop: threading.Event,
    ) -> None:
        self._layout = layout
        self._file_source = file_source
        self._read = read
        self._truth = truth
        self._request = request
        self._stop = stop
        self._plan = plan_truth(layout, file_source)
        self._manifest = Manifest(request.cursor)
        self._known_keys = set(request.known_ids)
        # Cursor keys. commit: the last one fully read; settled: whether the first read is complete; floor:
        # the time of the last history rewrite; truth: the digest and newest time of the truth last recorded;
        # settings: the digest of the truth settings then; voided: questions that get no truth. Only a poll's
        # last page adds "read", the version of the hub that is fully processed.
        self._state: Cursor = {
            "commit": None,
            "settled": False,
            "floor": 0,
            "truth": [None, 0],
            "refused": [],
            "format": 1 if request.cursor else upgrade.CURSOR_FORMAT,
            "settings": None,
            "voided": [],
            "all_outputs": not request.cursor,  # whether the stored files' `ADDED_OUTPUTS` have been read
        }
        self._state |= {name: request.cursor[name] for name in self._state if name in request.cursor}
        self._state["floor"] = min(self._state["floor"], request.now())  # the clock may have been ahead
        self._is_upgrade = self._state["format"] < upgrade.CURSOR_FORMAT
        self._horizon_check = HorizonCheck({} if self._is_upgrade else request.cursor.get("offsets", {}))
        names = [commit.name for commit in file_source.commits]
        last = self._state["commit"]
        self._first_unread_commit = names.index(last) + 1 if last and last in names else 0
        # Without a continuous history, the time of a change cannot be verified.
        self._is_attested = bool(self._first_unread_commit) or not (last or self._state["settled"])

    def iter_pages(self) -> Iterator[Page]:
        notes = _note_unreadable_files(self._layout, self._file_source)
        if not self._plan:
            notes.append(
                f"The hub has no truth yet: {describe_missing_truth(self._layout, self._file_source)}"
            )
        if not self._is_attested and self._state["commit"] and self._file_source.head:
            notes.append(_REWRITTEN_NOTE)
        if self._is_upgrade:
            yield from self._upgrade_questions()
        yield from self._record_truth_revisions()
        if not self._state["all_outputs"] and isinstance(self._layout, Hubverse):
            yield from self._read_added_outputs()
        self._state["all_outputs"] = True
        changes = self._list_changes()
        batch = SubmissionBatch(self._layout, self._read)
        for done_count, (change, commit) in enumerate(changes, start=1):
            if self._stop.is_set():
                raise ShutdownRequested
            batch.add(change)
            self._state["commit"] = commit or self._state["commit"]
            if batch.row_count >= ROWS_PER_PAGE and done_count < len(changes):
                yield self._build_page(batch, done_count / len(changes))
                if not self._request.has_time():
                    return
                batch = SubmissionBatch(self._layout, self._read)
        floor = (
            self._state["floor"] if self._is_attested or not self._file_source.head else self._request.now()
        )
        self._state |= {"commit": self._file_source.head, "settled": True, "floor": floor}
        self._state["format"] = upgrade.CURSOR_FORMAT
        self._state["read"] = _compute_hub_version(self._file_source, self._layout.settings)
        page = self._build_page(batch, 1.0)
        yield replace(page, notes=[*notes, *page.notes])

    @cached_property
    def _location_names(self) -> dict[str, str]:
        self._truth.update(self._layout, self._plan, self._read)
        return self._truth.location_names | read_location_names(self._file_source, self._read)

    def _get_cursor(self) -> Cursor:
        return self._state | self._manifest.cursor | {"offsets": self._horizon_check.get_votes()}

    def _list_stored_tasks(self) -> list[Task]:
        keys = sorted(self._known_keys.difference(self._state["voided"]))
        return [task for task in map(Task.from_key, keys) if task]

    def _upgrade_questions(self) -> Iterator[Page]:
        self._state["voided"], page = upgrade.void_mismatches(
            self._layout, self._manifest, self._horizon_check
        )
        yield page
        stored = self._list_stored_tasks()
        if not self._file_source.head and any(
            self._layout.get_window(task).extended_deadline for task in stored
        ):
            self._layout.notes.append(_ASSUMED_LATE_NOTE)
        for tasks in batched(stored, QUESTIONS_PER_PAGE, strict=False):
            yield upgrade.correct_questions(self._layout, tasks, self._location_names, self._request.now())

    def _read_added_outputs(self) -> Iterator[Page]:
        """Replay the stored files. The pages have no cursor, and repeating them adds nothing."""
        has_history = self._file_source.head and not self._state["floor"]
        commit_count = self._first_unread_commit if has_history else 0
        changes = list_stored_changes(self._layout, self._file_source, commit_count, self._manifest)
        manifest, horizon_check = Manifest({}), HorizonCheck({})
        batch = SubmissionBatch(self._layout, self._read, ADDED_OUTPUTS)
        for done_count, change in enumerate(changes, start=1):
            if self._stop.is_set():
                raise ShutdownRequested
            batch.add(change)
            if batch.row_count >= ROWS_PER_PAGE or done_count == len(changes):
                now = self._request.now()
                page, tasks = batch.build_page(manifest, horizon_check, self._known_keys, now=now, floor=0)
                self._add_questions(page, tasks)
                yield replace(page, archive=True)
                batch = SubmissionBatch(self._layout, self._read, ADDED_OUTPUTS)
        self._manifest.add_tasks(manifest)

    def _list_changes(self) -> list[tuple[FileChange, str | None]]:
        """Return each change to read, with its commit if it is that commit's last."""
        is_forecast, files = self._layout.is_forecast, self._file_source.files
        steps: list[tuple[str | None, list[FileChange]]] = list(
            self._file_source.commits[self._first_unread_commit :]
        )
        if not self._is_attested:
            now = self._request.now()
            steps = [
                (
                    None,
                    [
                        FileChange(path, files.get(path), now, True)
                        for path in {*files, *self._manifest.paths}
                    ],
                )
            ]
        elif not self._file_source.head:  # a first read, perhaps resumed
            deletions = [FileChange(path, None) for path in self._manifest.paths if path not in files]
            steps = [(None, steps[0][1] + deletions)]
        if self._is_upgrade and (self._first_unread_commit or not self._file_source.head):
            unread = list(
                upgrade.find_unread_changes(self._file_source, self._first_unread_commit or 1, self._manifest)
            )
            if not self._file_source.head:  # a directory has one version of each file, which is read once
                unread = [change for change in unread if self._manifest.has_version(change.path, None)]
                paths = {change.path for change in unread}
                steps = [(None, [change for change in steps[0][1] if change.path not in paths])]
            steps = [*((None, [change]) for change in unread), *steps]
        pending: list[tuple[FileChange, str | None]] = []
        changed_paths: set[str] = set()
        for commit, changes in steps:
            unread_changes = [
                change
                for change in changes
                if is_forecast(change.path)
                and (
                    change.path in changed_paths
                    or not self._manifest.has_version(change.path, change.version)
                )
            ]
            # Deletions come last, so that a renamed file withdraws nothing. A round's files stay together.
            unread_changes.sort(
                key=lambda change: (not change.version, change.path.rpartition("/")[2], change.path)
            )
            changed_paths.update(change.path for change in unread_changes)
            pending += [
                (change, commit if change is unread_changes[-1] else None) for change in unread_changes
            ]
        return pending

    def _record_truth_revisions(self) -> Iterator[Page]:
        """Yield the revisions since the last poll, and each latest value: the store keeps only changes."""
        digest, last_truth_time = self._state["truth"]
        settings = _digest_truth_settings(self._layout.settings)
        if digest == _compute_digest(self._plan) and settings == self._state["settings"]:
            return
        self._truth.update(self._layout, self._plan, self._read)
        tasks = self._list_stored_tasks()
        # Under new settings, a question without an outcome may gain a whole history.
        unresolved = set(self._request.open_ids if settings != self._state["settings"] else ())
        previous_truth_time = 0 if self._is_attested else max(last_truth_time, 1)
        for task_batch in batched(tasks, QUESTIONS_PER_PAGE, strict=False):
            history = self._truth.get_history(
                self._layout, task_batch, self._request.now(), previous_truth_time=previous_truth_time
            )
            keys = [task.key for task in task_batch]
            is_new = history["task"].isin([index for index, key in enumerate(keys) if key in unresolved])
            rows = history[
                is_new | (history["time"] > last_truth_time) | ~history["task"].duplicated(keep="last")
            ]
            yield Page(resolutions=build_resolutions(rows, keys), attested=self._is_attested)
        new_rejects = [
            reject for reject in self._truth.rejects if reject.payload not in self._state["refused"]
        ]
        self._state["refused"] = [reject.payload for reject in self._truth.rejects]
        newest = max(self._truth.newest_time, last_truth_time if new_rejects else 0)
        self._state |= {"truth": [_compute_digest(self._plan), newest], "settings": settings}
        yield Page(rejects=new_rejects, cursor=self._get_cursor())

    def _build_page(self, batch: SubmissionBatch, progress: float) -> Page:
        now, floor = self._request.now(), self._state["floor"]
        page, tasks = batch.build_page(
            self._manifest, self._horizon_check, self._known_keys, now=now, floor=floor
        )
        notes = self._layout.notes + [_ASSUMED_TIME_NOTE] * batch.has_assumed_times
        notes += self._add_questions(page, tasks)
        return replace(page, notes=notes, cursor=self._get_cursor(), progress=progress)

    def _add_questions(self, page: Page, tasks: list[Task]) -> list[str]:
        """Add the questions of `tasks` and their outcomes to `page`, and return the notes about them."""
        if not tasks:
            return []
        self._truth.update(self._layout, self._plan, self._read)
        history = self._truth.get_history(self._layout, tasks, self._request.now())
        names = self._location_names
        page.questions = [self._layout.build_question(task, names.get(task.location)) for task in tasks]
        page.resolutions = build_resolutions(history, [task.key for task in tasks])
        return [_UNDATED_NOTE] if (history["time"] == UNDATED).any() else []
