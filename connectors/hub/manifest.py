"""The manifest of files read so far, stored in the cursor: each file's version and its forecasts.

A replaced file is gone from a directory, and from git after a force-push, so only the manifest shows which
forecasts it dropped. Rounds repeat their tasks, so a file's forecasts are stored as a bitset over the tasks.
"""

import base64
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from calibd.connectors.hub.tables import IntArray
from calibd.connectors.hub.tasks import Task
from calibd.store.records import Cursor

VERSION_LENGTH = 24
_REFERENCE_ROUND = 18_000

type Entry = tuple[str, int]  # forecaster and round


class Manifest:
    def __init__(self, cursor: Cursor) -> None:
        # path: [version, time, [[forecaster, round, encoded bitset], ...]]
        self._files: dict[str, list[Any]] = dict(cursor.get("files", {}))
        self._tasks: list[str] = list(cursor.get("tasks", []))
        self._task_indices = {key: index for index, key in enumerate(self._tasks)}
        self._bitsets_by_entry: dict[Entry, dict[str, str]] = defaultdict(dict)
        for path, (_, _, entries) in self._files.items():
            for forecaster, round_, packed in entries:
                self._bitsets_by_entry[forecaster, round_][path] = packed

    @property
    def cursor(self) -> Cursor:
        return {"files": dict(self._files), "tasks": list(self._tasks)}

    @property
    def paths(self) -> list[str]:
        return list(self._files)

    def has_version(self, path: str, version: str | None) -> bool:
        return bool(self._files.get(path, [None])[0] == (version and version[:VERSION_LENGTH]))

    def get_time(self, path: str) -> int:
        return int(self._files[path][1])

    def add_tasks(self, other: Manifest) -> None:
        """Add the forecasts that `other` has recorded for the same versions of the same files."""
        indices = np.array([self.get_task_index(task) for task in map(Task.from_key, other._tasks) if task])
        for path, (version, _, _) in other._files.items():
            if not self.has_version(path, version):
                continue
            bitsets = self.get_bitsets(path)
            for entry, bits in other.get_bitsets(path).items():
                positions = [index for index, bit in enumerate(reversed(f"{bits:b}")) if bit == "1"]
                bitsets[entry] = bitsets.get(entry, 0) | build_bitset(indices[positions])
            self.record_version(path, version, self.get_time(path), bitsets)

    def get_task_index(self, task: Task) -> int:
        key = task.shift_to_round(_REFERENCE_ROUND).key
        if key not in self._task_indices:
            self._task_indices[key] = len(self._tasks)
            self._tasks.append(key)
        return self._task_indices[key]

    def get_bitsets(self, path: str) -> dict[Entry, int]:
        entries = self._files[path][2] if path in self._files else []
        return {(forecaster, round_): _decode_bitset(packed) for forecaster, round_, packed in entries}

    def iterate_files(self) -> Iterator[tuple[str, list[Task]]]:
        """Yield each path with the tasks that it forecasts, in publication order."""
        tasks = list(map(Task.from_key, self._tasks))
        for path in sorted(self._files, key=lambda path: (self._files[path][1], path)):
            file_tasks = [
                task.shift_to_round(round_)
                for (_, round_), bits in self.get_bitsets(path).items()
                for task, bit in zip(tasks, reversed(f"{bits:b}"), strict=False)
                if task and bit == "1"
            ]
            yield path, file_tasks

    def get_unique_time(self, path: str, bitsets: Mapping[Entry, int], time: int) -> int:
        """Return `time`, moved after all earlier versions of these forecasts, to avoid backdating."""
        conflicting_paths = [
            other
            for entry, bits in bitsets.items()
            for other, packed in self._bitsets_by_entry[entry].items()
            if _decode_bitset(packed) & bits
        ]
        return max(
            [
                time,
                *(self._files[other][1] + 1 for other in (path, *conflicting_paths) if other in self._files),
            ]
        )

    def record_unreadable(self, path: str, version: str) -> None:
        """Record an unreadable version. The file's previous forecasts remain."""
        self._files[path] = [version[:VERSION_LENGTH], *self._files.get(path, [None, 0, []])[1:]]

    def record_version(
        self, path: str, version: str | None, time: int, bitsets: Mapping[Entry, int]
    ) -> list[tuple[str, Task]]:
        """Record a version, and return the forecasts that are no longer in any file."""
        old_entries = self._files.pop(path, [None, 0, []])[2]
        for forecaster, round_, _ in old_entries:
            del self._bitsets_by_entry[forecaster, round_][path]
        if version:
            entries = [[*entry, _encode_bitset(bits)] for entry, bits in bitsets.items()]
            self._files[path] = [version[:VERSION_LENGTH], time, entries]
            for entry, (*_, packed) in zip(bitsets, entries, strict=True):
                self._bitsets_by_entry[entry][path] = str(packed)
        return [dropped for entry in old_entries for dropped in self._find_dropped(*entry)]

    def _find_dropped(self, forecaster: str, round_: int, packed: str) -> Iterator[tuple[str, Task]]:
        bits = _decode_bitset(packed)
        for other in self._bitsets_by_entry[forecaster, round_].values():
            bits &= ~_decode_bitset(other)
        for index, bit in enumerate(reversed(f"{bits:b}")):
            if bit == "1" and (task := Task.from_key(self._tasks[index])):
                yield forecaster, task.shift_to_round(round_)


def build_bitset(indices: IntArray) -> int:
    return int.from_bytes(np.packbits(np.bincount(indices) > 0, bitorder="little").tobytes(), "little")


def _encode_bitset(bits: int) -> str:
    return base64.b64encode(zlib.compress(bits.to_bytes(bits.bit_length() // 8 + 1, "little"))).decode()


def _decode_bitset(packed: str) -> int:
    return int.from_bytes(zlib.decompress(base64.b64decode(packed)), "little")
