"""A lightweight column table, and operations on runs of rows.

A result is computed for each of thousands of forecasters, and selecting rows from NumPy arrays costs a
fraction of selecting them from a DataFrame.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, cast

# Lazy, so that request models can import `Monitor`, and through it `DAY`, without loading these.
lazy import numpy as np
lazy import pandas as pd
lazy from numpy.typing import NDArray

type Array = NDArray[Any]

DAY = 86_400_000_000  # times are UTC microseconds
NEVER = 2**62  # an unknown time: later than any real time, and low enough to add durations to
_PREFIX_LENGTH = 10_000


class Table:
    """Named arrays of equal length. Each column is an attribute, and `columns` maps the names to them."""

    columns = cast("dict[str, Array]", property(vars))  # the instance dictionary itself, not a copy

    def __init__(self, **columns: Array) -> None:
        self.__dict__ = columns

    if TYPE_CHECKING:  # declares the type of the columns; at run time it would slow every attribute access

        def __getattr__(self, name: str) -> Array: ...

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getitem__(self, rows: Array | slice) -> Table:
        if isinstance(rows, np.ndarray) and rows.dtype == bool:
            if rows.all():
                return self
            rows = np.flatnonzero(rows)
        return Table(**{name: column[rows] for name, column in self.columns.items()})

    def take_shared(self, indices: Array) -> Table:
        """Return `self[indices]` for reading only: it is `self` if `indices` are every row, in order."""
        is_identity = len(indices) == len(self) and np.array_equal(indices, np.arange(len(indices)))
        return self if is_identity else self[indices]

    def assign(self, **columns: Array) -> Table:
        """Return a table with `columns` added or replaced. The other columns are shared, not copied."""
        return Table(**{**self.columns, **columns})

    def select_columns(self, *names: str) -> Table:
        """Return a table of the columns in `names`."""
        return Table(**{name: self.columns[name] for name in names})

    def drop_columns(self, *names: str) -> Table:
        """Return a table without the columns in `names`, which need not exist."""
        return Table(**{name: column for name, column in self.columns.items() if name not in names})

    def sorted_by(self, *names: str) -> Table:
        """Return the rows in stable order of the columns in `names`. Sorted input costs only one pass."""
        keys = [self.columns[name] for name in names]
        is_tied = np.ones(max(len(self) - 1, 0), dtype=bool)
        for key in keys:
            if (is_tied & (key[1:] < key[:-1])).any():
                return self[np.lexsort(keys[::-1])]
            is_tied &= key[1:] == key[:-1]
        return self

    def runs(self, *names: str) -> Runs:
        """Return the runs of consecutive rows that are equal in the columns in `names`."""
        return Runs(*(self.columns[name] for name in names))

    def split(self, *names: str) -> Iterator[tuple[tuple[Any, ...], Table]]:
        """Yield each distinct key of the columns in `names`, in sorted order, with its rows."""
        ordered = self.sorted_by(*names)
        runs = ordered.runs(*names)
        for start, end in zip(runs.starts, runs.ends, strict=True):
            yield tuple(ordered.columns[name][start].item() for name in names), ordered[start:end]


def concatenate(tables: Sequence[Table]) -> Table:
    """Concatenate the rows of `tables`.

    Each forecast kind has its own columns, so a column that a table lacks is filled with missing values.
    """
    columns = {name: column for table in tables for name, column in table.columns.items()}

    def get_column(table: Table, name: str) -> Array:
        return (
            table.columns[name] if name in table.columns else make_missing_column(columns[name], len(table))
        )

    return Table(**{name: np.concatenate([get_column(table, name) for table in tables]) for name in columns})


def take_ranges(table: Table, starts: Array, lengths: Array) -> Table:
    """Return the rows of `table` in `range(start, start + length)` for each pair."""
    return table[expand_ranges(starts, lengths)]


def expand_ranges(starts: Array, lengths: Array) -> Array:
    """Return the concatenation of `range(start, start + length)` for each pair."""
    if (lengths == 1).all():
        return starts.astype(np.int64)
    return np.asarray(np.arange(lengths.sum()) + np.repeat(starts + lengths - lengths.cumsum(), lengths))


def count_distinct(values: Array) -> int:
    if values.dtype.kind != "i" or not len(values):
        return len(pd.unique(values))
    ordered = np.sort(values) if (values[1:] < values[:-1]).any() else values  # faster than hashing
    return int(np.count_nonzero(ordered[1:] != ordered[:-1])) + 1


def factorize_groups(groups: Array) -> Array:
    """Number `groups` in order of first appearance. Often each row is its own group, which needs no hash."""
    prefix = groups[:_PREFIX_LENGTH]
    if count_distinct(prefix) == len(prefix) and count_distinct(groups) == len(groups):
        return np.arange(len(groups))
    return pd.factorize(groups)[0]


def make_missing_column(column: Array, length: int) -> Array:
    """Return `length` missing values (NaN, None or 0) with the dtype and row shape of `column`."""
    missing_value = {"f": np.nan, "O": None}.get(column.dtype.kind, 0)
    return np.full((length, *column.shape[1:]), missing_value, dtype=column.dtype)


def unpack_vectors(vectors: Array) -> Array:
    """Return packed float64 `vectors` of equal length as the rows of a matrix."""
    return np.frombuffer(b"".join(vectors), dtype="<f8").reshape(len(vectors), -1)


class Runs:
    """The runs of consecutive rows that have equal `keys`. `ends` are exclusive."""

    def __init__(self, *keys: Array) -> None:
        row_count = len(keys[0])
        is_bound = np.empty(row_count + 1, dtype=bool)
        is_bound[0] = is_bound[-1] = True
        is_bound[1:-1] = keys[0][1:] != keys[0][:-1]
        for key in keys[1:]:
            is_bound[1:-1] |= key[1:] != key[:-1]
        bounds = is_bound.nonzero()[0]
        self.is_start, self.starts, self.ends = is_bound[:-1], bounds[:-1], bounds[1:]
        self.lengths = self.ends - self.starts

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def bounds(self) -> tuple[Array, Array]:
        return self.starts, self.ends

    def repeat_per_row(self, per_run: Array) -> Array:
        """Return each run's value in `per_run`, repeated for every row of the run."""
        return np.asarray(per_run).repeat(self.lengths, axis=0)

    def sum(self, values: Array) -> Array:
        """Return the sum of `values` over each run."""
        if len(self) == len(values) and values.dtype != bool:
            return values
        return np.add.reduceat(values, self.starts)

    def mark_first(self, mask: Array) -> Array:
        """Return a mask of the first row in each run at which `mask` is true."""
        running_count = np.cumsum(mask)
        return np.asarray(
            mask & (running_count == self.repeat_per_row((running_count - mask)[self.starts]) + 1)
        )

    def mark_last(self, mask: Array) -> Array:
        """Return a mask of the last row in each run at which `mask` is true."""
        running_count = np.cumsum(mask)
        return np.asarray(mask & (running_count == self.repeat_per_row(running_count[self.ends - 1])))

    def repeat_marked_value(self, mask: Array, values: Array, default: float) -> Array:
        """Return, for each row, the value at the single row of its run that `mask` marks, or `default`."""
        per_run = np.full(len(self), default, dtype=values.dtype)
        rows = np.flatnonzero(mask)
        per_run[np.searchsorted(self.starts, rows, side="right") - 1] = values[rows]
        return self.repeat_per_row(per_run)

    def get_next_values(self, values: Array, default: float) -> Array:
        """Return, for each row, the value of the next row in its run, or `default` for the last row."""
        shifted = np.roll(values, -1)
        shifted[self.ends - 1] = default
        return shifted
