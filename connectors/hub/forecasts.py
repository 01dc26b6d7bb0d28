"""Convert the rows of many files to one vector per forecast, without a loop over rows."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from calibd.connectors.distributions import pack_rows
from calibd.connectors.hub.layout import Layout
from calibd.connectors.hub.tables import (
    ArrowTable,
    FloatArray,
    IntArray,
    InvalidFile,
    encode_column,
    find_distinct_rows,
    find_run_starts,
    normalize_name,
    to_float_array,
)
from calibd.connectors.hub.tasks import Task
from calibd.connectors.json_fields import InvalidRecord, SkipRecord
from calibd.store.records import Reject


class ForecastFile(NamedTuple):
    path: str
    rows: ArrowTable
    context: str


class ForecastSubject(NamedTuple):
    """A task, and its forecaster if the file holds several forecasters' forecasts."""

    task: Task
    forecaster: str | None


@dataclass
class ForecastBatch:
    """Forecast i is from file `file[i]`, for `subjects[subject[i]]`. A rejected forecast has no axis."""

    subjects: list[ForecastSubject] = field(default_factory=list)
    file: IntArray = field(default_factory=lambda: np.zeros(0, dtype=np.int64))
    subject: IntArray = field(default_factory=lambda: np.zeros(0, dtype=np.int64))
    axis: Any = field(default_factory=lambda: np.zeros(0, dtype=object))
    vector: Any = field(default_factory=lambda: np.zeros(0, dtype=object))
    paths_with_invalid_rows: set[str] = field(default_factory=set)  # rows whose task could not be parsed
    rejects: list[Reject] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)


def build_reject(error: InvalidRecord, path: str, **context: object) -> Reject:
    detail = {"detail": error.detail} if isinstance(error, InvalidFile) else {}
    return Reject(str(error), json.dumps({"file": path, **context, **detail}))


def build_forecast_batch(layout: Layout, files: Sequence[ForecastFile]) -> ForecastBatch:
    batch = ForecastBatch()
    lengths = [len(file.rows) for file in files]
    if not sum(lengths):
        return batch
    table = pa.concat_tables([file.rows for file in files], promote_options="default")
    file = np.repeat(np.arange(len(files)), lengths)
    subject = _index_subjects(layout, files, table, file, batch)
    name_codes, names = encode_column(table["output_type_id"], normalize_name)
    value = to_float_array(table["value"])

    rows = np.flatnonzero(subject >= 0)
    forecast = file * len(batch.subjects) + subject
    sort_keys = forecast[rows] * len(names) + name_codes[rows]
    sorted_indices = np.argsort(sort_keys, kind="stable")
    rows = rows[sorted_indices]
    rows = rows[find_run_starts(forecast[rows], name_codes[rows], value[rows])]
    if not len(rows):
        return batch
    name_codes, value = name_codes[rows], value[rows]
    starts = np.flatnonzero(find_run_starts(forecast[rows]))
    widths = np.diff(starts, append=len(rows))
    # A team retracts a forecast by leaving all its values NULL.
    has_value = np.logical_or.reduceat(~np.isnan(value), starts)
    batch.skipped += Counter({"every value NULL": int((~has_value).sum())})
    starts, widths = starts[has_value], widths[has_value]
    batch.file, batch.subject = file[rows[starts]], subject[rows[starts]]
    batch.axis, batch.vector = np.full(len(starts), None), np.full(len(starts), None)

    families: dict[object, int] = {}
    family = np.array(
        [families.setdefault(_get_axis_family(task), len(families)) for task, _ in batch.subjects]
    )
    for width in np.unique(widths):
        width_indices = np.flatnonzero(widths == width)
        cells = starts[width_indices, None] + np.arange(width)
        unreadable = np.isinf(value[cells]).any(axis=1)
        patterns = np.column_stack([2 * family[batch.subject[width_indices]] + unreadable, name_codes[cells]])
        codes = pd.factorize(pack_rows(patterns))[0]
        order = np.argsort(codes, kind="stable")
        for group in np.split(order, np.flatnonzero(find_run_starts(codes[order])))[1:]:
            group_names = [names[code] for code in patterns[group[0], 1:]]
            _assign_vectors(layout, files, batch, width_indices[group], group_names, value[cells[group]])
    return batch


def _get_axis_family(task: Task) -> object:
    """Return a key shared by tasks with the same axes. Bins differ by season, which the round implies."""
    return (task.target, task.round) if task.output == "pmf" else task.output


def _index_subjects(
    layout: Layout, files: Sequence[ForecastFile], table: ArrowTable, file: IntArray, batch: ForecastBatch
) -> IntArray:
    """Return each row's index in `batch.subjects`, or -1. Omissions are counted per forecast."""
    combination, cells = find_distinct_rows(
        table, sorted(set(table.column_names) - {"output_type_id", "value"})
    )
    context, contexts = pd.factorize(np.array([entry.context for entry in files], dtype=object))
    pair_index, pairs = pd.factorize(context[file] * len(cells) + combination)
    subject_indices: dict[ForecastSubject, int] = {}
    subject_by_pair = np.full(len(pairs), -1)
    errors: dict[int, tuple[Exception, dict[str, str]]] = {}
    for index, pair in enumerate(pairs.tolist()):
        row = cells[pair % len(cells)]
        if not any(row.values()):
            continue
        try:
            subject = ForecastSubject(
                layout.parse_task(row, contexts[pair // len(cells)]), row.get("forecaster")
            )
            subject_by_pair[index] = subject_indices.setdefault(subject, len(subject_indices))
        except (SkipRecord, InvalidRecord) as error:
            errors[index] = error.with_traceback(None), row
    batch.subjects = list(subject_indices)
    omitted_paths = defaultdict(list)
    for pair in pd.unique((file * len(pairs) + pair_index)[subject_by_pair[pair_index] < 0]).tolist():
        omitted_paths[pair % len(pairs)].append(files[pair // len(pairs)].path)
    for index, (reason, row) in errors.items():
        if isinstance(reason, InvalidRecord):
            batch.paths_with_invalid_rows.update(omitted_paths[index])
            batch.rejects += [build_reject(reason, path, task=row) for path in omitted_paths[index]]
        else:
            batch.skipped[str(reason)] += len(omitted_paths[index])
    return np.asarray(subject_by_pair[pair_index])


def _assign_vectors(
    layout: Layout,
    files: Sequence[ForecastFile],
    batch: ForecastBatch,
    indices: IntArray,
    names: list[str],
    values: FloatArray,
) -> None:
    """Assign an axis and vectors to forecasts that have the same levels or categories."""
    try:
        if np.isinf(values).any():
            raise InvalidRecord("a value is not a plain, finite number")
        if len(set(names)) < len(names):
            raise InvalidRecord("a level or category has two values")
        for axis, vectors, selector in layout.build_vectors(
            batch.subjects[batch.subject[indices[0]]].task, names, values
        ):
            batch.axis[indices[selector]] = axis
            batch.vector[indices[selector]] = pack_rows(vectors)
    except InvalidRecord as error:
        for index in indices:
            task, _ = batch.subjects[batch.subject[index]]
            batch.rejects.append(build_reject(error, files[batch.file[index]].path, question=task.key))
