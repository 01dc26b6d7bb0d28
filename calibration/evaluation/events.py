"""Counted binary or categorical forecasts as binary events, in chunks. Each option is one event."""

from collections.abc import Iterator

import numpy as np

from calibd.calibration.arrays.table import Table, expand_ranges, unpack_vectors
from calibd.calibration.scoring import vectors
from calibd.calibration.scoring.binary import get_grid_index
from calibd.calibration.scoring.registry import get_kind_name

_ROWS_PER_CHUNK = 20_000


def iter_events(rows: Table, points: Table) -> Iterator[Table]:
    """Yield tables of `row` (index in `rows`), probability `value`, `grid` index, `weight` and `outcome`.

    The events of one row are consecutive, and in one table. Probabilities are in single precision.
    """
    if get_kind_name(rows) == "binary":
        for start in range(0, len(rows), _ROWS_PER_CHUNK):
            chunk = slice(start, start + _ROWS_PER_CHUNK)
            counts = rows.points[chunk]
            row = start + np.repeat(np.arange(len(counts)), counts)
            indices = expand_ranges(rows.first_point[chunk], counts)
            events = points.select_columns("value", "grid", "weight")[indices]
            yield events.assign(row=row, outcome=rows.outcome[row])
        return
    for row_indices, block, _ in vectors.iter_axis_blocks(
        rows.select_columns("axis", "scale", "vector", "shares")
    ):
        probabilities = unpack_vectors(block.vector)
        row = np.repeat(row_indices, probabilities.shape[1])
        outcome = unpack_vectors(block.shares).ravel()
        yield Table(
            row=row,
            value=probabilities.ravel().astype(np.float32),
            grid=get_grid_index(probabilities.ravel()),
            weight=rows.weight[row],
            outcome=outcome,
        )
