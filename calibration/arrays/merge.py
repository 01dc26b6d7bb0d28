"""Combine large tables with as few copies as possible, since these copies determine peak memory."""

from collections.abc import Sequence

import numpy as np

from calibd.calibration.arrays.table import (
    Array,
    Runs,
    Table,
    concatenate,
    expand_ranges,
    make_missing_column,
)

_MIN_ROWS_PER_SLICE = 300  # at this mean range length, slicing is faster than indexing by an array


class TableBuilder:
    """Concatenates tables incrementally, so that the caller can free each table after `add`."""

    def __init__(self) -> None:
        self.table = Table()
        self._length = 0

    def add(self, table: Table) -> None:
        columns, length = self.table.columns, self._length + len(table)
        for name in {**columns, **table.columns}:
            new_values = (
                table.columns[name]
                if name in table.columns
                else make_missing_column(columns[name], len(table))
            )
            column = columns[name] if name in columns else make_missing_column(new_values, self._length)
            column = column.astype(np.result_type(column, new_values), copy=False)
            column.resize((length, *column.shape[1:]), refcheck=False)  # large arrays are resized in place
            column[self._length :] = new_values
            columns[name] = column
        self._length = length


def merge_sorted_ranges(inputs: Sequence[tuple[Table, Array, Array]], key: str) -> Table:
    """Return one table sorted by `key`, made of row ranges of other tables.

    Each input is (table, range starts, range ends). The keys of different ranges must not overlap.
    """
    ranges = concatenate(
        [
            Table(
                first_key=table.columns[key][starts],
                table=np.full(len(starts), index),
                start=starts,
                end=ends,
            )
            for index, (table, starts, ends) in enumerate(inputs)
        ]
    ).sorted_by("first_key")
    lengths, tables = ranges.end - ranges.start, [table for table, _, _ in inputs]
    adjacent = Runs(ranges.table, ranges.end - np.cumsum(lengths))  # ranges contiguous in one table
    merged = ranges[adjacent.starts].assign(end=ranges.end[adjacent.ends - 1])
    if len(merged) == 1 and lengths.sum() == len(only_table := tables[int(merged.table[0])]):
        return only_table
    if len(merged) * _MIN_ROWS_PER_SLICE <= lengths.sum() + _MIN_ROWS_PER_SLICE:
        slices = zip(merged.table.tolist(), merged.start.tolist(), merged.end.tolist(), strict=True)
        return concatenate(
            [tables[0][:0], *(tables[table_index][start:end] for table_index, start, end in slices)]
        )
    table_offsets = np.cumsum([0, *map(len, tables)])
    row_indices = expand_ranges(merged.start + table_offsets[merged.table], merged.end - merged.start)
    return (concatenate(tables) if len(tables) > 1 else tables[0])[row_indices]
