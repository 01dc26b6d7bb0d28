"""The changed forecast files of one page: when each was published, and what it adds and withdraws."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from calibd.connectors.hub.file_sources import FileChange, FileReader
from calibd.connectors.hub.forecasts import ForecastFile, build_forecast_batch, build_reject
from calibd.connectors.hub.horizons import MISMATCH_REASON, HorizonCheck, encode_offsets
from calibd.connectors.hub.layout import Layout
from calibd.connectors.hub.manifest import Manifest, build_bitset
from calibd.connectors.hub.tables import encode_column, read_table
from calibd.connectors.hub.tasks import Task
from calibd.connectors.json_fields import InvalidRecord
from calibd.store.records import Page, Reject
from calibd.store.times import HOUR


class SubmissionBatch:
    def __init__(self, layout: Layout, read: FileReader, outputs: Sequence[str] = ()) -> None:
        """If `outputs` is not empty, rows of other output types are ignored."""
        self._outputs = outputs
        self._layout = layout
        self._read = read
        # each with its index in `files`, if it was read
        self._changes: list[tuple[FileChange, int | None]] = []
        self.files: list[ForecastFile] = []
        self.rejects: list[Reject] = []
        self.row_count = 0
        self.has_assumed_times = False

    def add(self, change: FileChange) -> None:
        file_index = None
        if change.version:
            try:
                table = read_table(change.path, self._read(change), ["value"])
                table, context = self._layout.select_forecast_rows(change.path, table)
                if self._outputs:
                    codes, outputs = encode_column(table["output_type"], str.lower)
                    table = table.filter(np.isin(outputs, self._outputs)[codes])
                self.files.append(ForecastFile(change.path, table, context))
                self.row_count += len(table)
                file_index = len(self.files) - 1
            except InvalidRecord as error:
                self.rejects.append(build_reject(error, change.path, version=change.version))
        self._changes.append((change, file_index))

    def build_page(
        self, manifest: Manifest, horizon_check: HorizonCheck, known_keys: set[str], *, now: int, floor: int
    ) -> tuple[Page, list[Task]]:
        """Return the page of forecasts and the new tasks.

        Updates `manifest`, `horizon_check` and `known_keys`.
        """
        batch = build_forecast_batch(self._layout, self.files)
        self.files = []
        tasks = [subject.task for subject in batch.subjects]
        keys = [task.key for task in tasks]
        windows = [self._layout.get_window(task)[:2] for task in tasks]
        open_times, deadlines = np.array(windows, np.int64).reshape(-1, 2).T
        offsets, offset_codes = encode_offsets([self._layout.get_offset(task) for task in tasks])
        task_indices = np.array([manifest.get_task_index(task) for task in tasks], dtype=np.int64)
        entries: dict[tuple[str | None, int], int] = {}
        entry_codes = np.array(
            [entries.setdefault((author, task.round), len(entries)) for task, author in batch.subjects]
        )
        entry_list = list(entries)
        forecaster = np.empty(len(batch.file), dtype=object)
        published = np.zeros(len(batch.file), dtype=np.int64)
        withdrawals = []
        for change, file_index in self._changes:
            if change.version and file_index is None:
                manifest.record_unreadable(change.path, change.version)
                continue
            file_forecasts = np.arange(
                *np.searchsorted(
                    batch.file, [file_index, file_index + 1] if file_index is not None else [0, 0]
                )
            )
            subjects = batch.subject[file_forecasts]
            is_new_file = manifest.has_version(change.path, None)
            for index in file_forecasts[
                horizon_check.find_mismatches(offsets, offset_codes[subjects], is_new_file=is_new_file)
            ]:
                batch.axis[index] = None
                key = keys[batch.subject[index]]
                batch.rejects.append(build_reject(InvalidRecord(MISMATCH_REASON), change.path, question=key))
            # An unreadable row may be any of the earlier forecasts, so none counts as dropped.
            bitsets = (
                manifest.get_bitsets(change.path)
                if change.version and change.path in batch.paths_with_invalid_rows
                else {}
            )
            for entry in np.unique(entry_codes[subjects]):
                author, round_ = entry_list[entry]
                name, is_in_entry = author or change.path.split("/")[-2], entry_codes[subjects] == entry
                forecaster[file_forecasts[is_in_entry]] = name
                bitsets[name, round_] = bitsets.get((name, round_), 0) | build_bitset(
                    task_indices[subjects[is_in_entry]]
                )
            time = now if change.time is None else min(max(change.time, floor), now)
            if not change.is_exact_time and len(file_forecasts) and is_new_file:
                time, self.has_assumed_times = min(time, int(deadlines[subjects].max())), True
            time = manifest.get_unique_time(change.path, bitsets, time)
            # A version far after `now` was read while the clock was ahead, and the store has corrected its
            # time.
            published[file_forecasts] = time = now if time > now + HOUR else time
            withdrawals += [
                (task.key, name, min(self._layout.get_window(task).opens_at, time), time)
                for name, task in manifest.record_version(change.path, change.version, time, bitsets)
            ]
        columns = {
            "question": pd.array(keys, dtype="str")[batch.subject],
            "forecaster": forecaster,
            "made_at": np.minimum(open_times[batch.subject], published),
            "published_at": published,
        }
        forecasts = pd.DataFrame({**columns, "axis": batch.axis, "vector": batch.vector})
        forecasts = forecasts[forecasts["axis"].notna()]
        if withdrawals:
            forecasts = pd.concat([forecasts, pd.DataFrame(withdrawals, columns=list(columns))])
        new_tasks = {
            keys[subject]: tasks[subject]
            for subject in np.unique(batch.subject)
            if keys[subject] not in known_keys
        }
        known_keys.update(new_tasks)
        rejects = self.rejects + batch.rejects
        page = Page(forecasts=forecasts.assign(style="round"), rejects=rejects, skipped=batch.skipped)
        return page, list(new_tasks.values())
