"""Read files of outcomes last, because the kind of a question's forecasts says how to read its outcome."""

from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

from calibd.connectors.files.columns import ColumnLayout
from calibd.connectors.files.options import OUTCOME_FIELDS


class FileDeferred(Exception):
    """The current file will come up again after the others."""


class FileQueue:
    """Yields each of `paths`, and then those that were deferred."""

    def __init__(self, paths: Iterable[Path] = ()) -> None:
        self._pending = deque(paths)
        self._deferred: list[Path] = []

    def __iter__(self) -> Iterator[Path]:
        while self._pending:
            yield self._pending.popleft()
        yield from self._deferred

    def defer_outcomes(self, path: Path, layout: ColumnLayout) -> None:
        """Raise `FileDeferred` if the file has only outcomes, and other files have not come up yet."""
        if has_only_outcomes(layout) and path not in self._deferred and (self._pending or self._deferred):
            self._deferred.append(path)
            raise FileDeferred


def has_only_outcomes(layout: ColumnLayout) -> bool:
    fields = layout.column_indices.keys()
    return (
        "outcome" in fields and fields <= {"question", "title", *OUTCOME_FIELDS} and not layout.wide_patterns
    )
