"""Read the columns by which `calibd export forecasts` keeps weights, withdrawals and schedules."""

import json
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pydantic import ConfigDict, TypeAdapter, ValidationError

from calibd.connectors.base import SourceError
from calibd.connectors.files.formats.table import IntArray, is_non_empty
from calibd.connectors.files.numbers import parse_values
from calibd.connectors.files.rows import ParsedRows, to_nullable
from calibd.store.records import Question
from calibd.store.times import SECOND
from calibd.store.validation import QUESTION_COLUMNS

_HISTORY = TypeAdapter(list[Question], config=ConfigDict(strict=True, defer_build=True))


def extend_forecast_frame(rows: ParsedRows, frame: pd.DataFrame, indices: IntArray) -> pd.DataFrame:
    """Add the export's own columns to the forecasts of the rows `indices`, and append their withdrawals."""
    claimed_at = pd.Series(to_nullable(rows.times["claimed_at"].values[indices]))
    frame = frame.assign(published_at=frame["made_at"], made_at=claimed_at.fillna(frame["made_at"]))
    if "style" in rows.export_cells:
        frame["style"] = pd.Series(rows.export_cells["style"].take(indices), dtype="str").replace("", None)
    if "step" in rows.export_cells:
        seconds = parse_values(rows.export_cells["step"].take(indices))
        frame["step"] = pd.Series(seconds * SECOND).round().astype("Int64").array
    withdrawn_at = pd.Series(to_nullable(rows.times["withdrawn_at"].values[indices]))
    keys = frame.columns.intersection(
        ["question", "question_source", "forecaster", "forecaster_version", "style"]
    )
    withdrawals = frame[keys].assign(made_at=withdrawn_at)[withdrawn_at.notna()]
    if withdrawals.empty:
        return frame
    frame = pd.concat([frame, withdrawals], ignore_index=True)
    return (
        frame.assign(vector=frame["vector"].where(frame["vector"].notna(), None))
        if "vector" in frame
        else frame
    )


def add_question_histories(
    rows: ParsedRows, questions: IntArray, frame: pd.DataFrame
) -> tuple[IntArray, pd.DataFrame]:
    """Replace the versions in `frame` of each question that has a `history`. `questions` has their codes."""
    indices = np.flatnonzero(is_non_empty(rows.cells["history"]) & np.isin(rows.question, questions))
    indices = indices[np.unique(rows.question[indices], return_index=True)[1]]
    if not len(indices):
        return questions, frame
    cells = pa.table(
        {
            name: rows.cells[name]
            for name in rows.cells.keys() & {"question", "history", "kind", "title", "link"}
        }
    )
    versions: list[Any] = []
    codes = []
    for index, row in zip(indices.tolist(), cells.take(indices).to_pylist(), strict=True):
        text = row.pop("history")
        common = {name: cell for name, cell in row.items() if cell}
        try:
            history = _HISTORY.validate_python([common | version for version in json.loads(text)])
        except ValidationError, ValueError, TypeError, RecursionError:
            raise SourceError(
                f"the history on line {rows.lines[index]} is not as it was exported. "
                "Export it again, or empty the cell."
            ) from None
        versions += history
        codes += [rows.question[index]] * len(history)
    columns = {
        name: pd.Series([version.get(name) for version in versions], dtype=dtype)
        for name, dtype in QUESTION_COLUMNS.items()
    }
    is_kept = ~np.isin(questions, codes)
    combined = pd.concat(
        [frame[is_kept].reindex(columns=list(columns)).astype(QUESTION_COLUMNS), pd.DataFrame(columns)],
        ignore_index=True,
    )
    return np.concatenate([questions[is_kept], np.array(codes, dtype=np.int64)]), combined
