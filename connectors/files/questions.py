"""Derive the versions of each question from a file's rows."""

import numpy as np
import pandas as pd

from calibd.connectors.files.formats.table import IntArray, Mask
from calibd.connectors.files.numbers import OPEN, parse_outcomes
from calibd.connectors.files.rows import NO_TEXT, ParsedRows, find_constant_rows, to_nullable
from calibd.connectors.files.times import NO_TIME

_TEXT_FIELDS = ("title", "link", "group", "tags", "target", "segments", "kind", "spec")
_TIME_FIELDS = ("opened_at", "due_at", "closes_at")


def parse_question_fields(rows: ParsedRows, described: Mask, has_forecast: Mask) -> pd.DataFrame:
    """Return each row's question fields as integers. An invalid cell is null, and affects no other cell."""
    rows.filter_valid(
        described & ~has_forecast, rows.check_time("due_at")
    )  # otherwise rejected as a forecast
    rows.filter_valid(described, rows.check_time("opened_at"))
    valid_masks = {"group": rows.filter_valid(described, rows.check_length("group"))}
    columns = {}
    for field in filter(rows.texts.__contains__, _TEXT_FIELDS):
        codes = rows.texts[field].codes
        columns[field] = codes, valid_masks.get(field, described) & (codes != NO_TEXT)
    for field in _TIME_FIELDS:
        columns[field] = rows.times[field].values, described & rows.times[field].known
    if "by_date" in rows.cells:
        parsed = parse_outcomes(rows.cells["by_date"], {})
        is_boolean = (parsed == 0) | (parsed == 1)
        valid = rows.filter_valid(described & (parsed != OPEN), ("unreadable by_date", ~is_boolean))
        columns["by_date"] = parsed.astype(np.int64), valid
    details = {
        field: pd.arrays.IntegerArray(values, ~known)
        for field, (values, known) in columns.items()
        if field in rows.cells or (field in rows.texts and len(rows.texts[field].values))
    }
    return pd.DataFrame(details, index=pd.RangeIndex(len(rows)), copy=False)


def build_question_versions(rows: ParsedRows, details: pd.DataFrame, mask: Mask) -> pd.DataFrame:
    """Return one row per change, in time order. A blank cell keeps the value of an earlier row."""
    times = rows.times["forecast_at"].values
    constant, _ = find_constant_rows(
        rows.question, mask, (_to_int_array(details[field]) for field in details)
    )
    earliest = np.full(rows.question.max(initial=0) + 1, NO_TIME)
    np.minimum.at(earliest, rows.question[constant], times[constant])
    row_indices = np.flatnonzero(mask & (~constant | (times == earliest[rows.question])))
    row_indices = row_indices[np.lexsort((times[row_indices], rows.question[row_indices]))]
    question, time = rows.question[row_indices], times[row_indices]
    states = (
        details.iloc[row_indices].groupby(question).ffill()
        if len(details.columns) and (question[1:] == question[:-1]).any()
        else details.iloc[row_indices]
    )
    # Rows with the same time form one version, in which the last row wins.
    is_last = np.ones(len(row_indices), dtype=bool)
    is_last[:-1] = (question[1:] != question[:-1]) | (time[1:] != time[:-1])
    question, time, states = question[is_last], time[is_last], states[is_last]
    changed = np.ones(len(question), dtype=bool)
    changed[1:] = question[1:] != question[:-1]
    for field in states:
        values = _to_int_array(states[field])
        changed[1:] |= values[1:] != values[:-1]
    return states[changed].assign(question=question[changed], published_at=to_nullable(time[changed]))


def _to_int_array(column: pd.Series[int]) -> IntArray:
    return np.asarray(column.to_numpy(dtype=np.int64, na_value=NO_TIME), dtype=np.int64)


def build_question_frame(
    rows: ParsedRows, versions: pd.DataFrame, selected_indices: IntArray
) -> pd.DataFrame:
    frame = versions.iloc[selected_indices].reset_index(drop=True)
    for field in {"question", *_TEXT_FIELDS}.intersection(frame.columns):
        frame[field] = rows.texts[field].to_series(frame[field].to_numpy(dtype=np.int64, na_value=NO_TEXT))
    by_date = frame.get("by_date", pd.Series(index=frame.index, dtype="Int64")).astype("boolean")
    return frame.assign(
        schedule="declared", by_date=by_date.fillna(True) if rows.options.by_date else by_date
    )
