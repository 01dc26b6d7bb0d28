"""The columns of exported forecasts that `calibd import` needs to give the same report."""

import json
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from calibd.calibration.arrays.table import NEVER, Table
from calibd.calibration.model.facts import SCHEDULES, Facts
from calibd.calibration.selection.sampling import compute_covered_times
from calibd.store.connection.database import Database
from calibd.store.reading.facts import View
from calibd.store.reading.metadata import load_metadata
from calibd.store.records import to_json
from calibd.store.times import SECOND

_TIME_FIELDS = ("published_at", "opened_at", "due_at", "closes_at")


def attach_withdrawals(facts: Facts) -> Facts:
    """Give each forecast `withdrawn_at`: the time of the next row of its series, if that is a withdrawal."""
    forecasts = facts.forecasts
    times = np.where(forecasts.withdrawn, forecasts.published_at, NEVER)
    withdrawn_at = forecasts.runs("question", "forecaster").get_next_values(times, NEVER)
    return replace(facts, forecasts=forecasts.assign(withdrawn_at=withdrawn_at))


def format_steps(facts: Facts, rows: Table) -> pa.Array:
    """Return the seconds for which each price was observed. An import has no sweeps, so they are added in."""
    steps = rows.step
    if len(facts.sweeps):
        steps = np.where(rows.carried, np.maximum(compute_covered_times(rows, facts.sweeps), steps), steps)
    return pa.array(steps / SECOND, mask=steps == 0)


def format_histories(facts: Facts, rows: Table) -> pa.Array:
    """Return a question's versions as JSON on its first row, unless its rows' other columns imply them."""
    versions = facts.versions
    needs_history = np.bincount(versions.question, minlength=len(facts.questions)) > 1
    needs_history[versions.question[versions.schedule != SCHEDULES.index("declared")]] = True
    has_own_due_date = rows.due_at != np.append(versions.due_at, NEVER)[rows.question_version]
    needs_history[rows.question[has_own_due_date]] = True
    selected = versions[needs_history[versions.question]]
    names: dict[str, list[Any]] = {
        "schedule": list(SCHEDULES),
        "group": facts.groups,
        "tags": facts.tag_sets,
        "target": facts.targets,
        "segments": facts.segment_sets,
        "spec": [to_json(spec) for spec in facts.specs],
    }
    columns = {
        name: np.array([*values, None], dtype=object)[selected.columns[name]]
        for name, values in names.items()
    }
    columns |= {
        name: np.where(selected.columns[name] == NEVER, np.array(None), selected.columns[name])
        for name in _TIME_FIELDS
    }
    columns["by_date"] = selected.by_date
    histories = defaultdict(list)
    for question, *cells in zip(
        selected.question.tolist(), *(column.tolist() for column in columns.values()), strict=True
    ):
        histories[question].append(
            {name: cell for name, cell in zip(columns, cells, strict=True) if cell is not None}
        )
    texts = np.full(len(rows), None, dtype=object)
    questions, first_rows = np.unique(rows.question, return_index=True)
    for question, row in zip(
        questions[needs_history[questions]].tolist(), first_rows[needs_history[questions]], strict=True
    ):
        texts[row] = json.dumps(histories[question], separators=(",", ":")) if question in histories else None
    return pa.array(texts, pa.string())


def format_metadata(database: Database, source: str, facts: Facts, rows: Table, view: View) -> pa.Array:
    with database.read() as sql:
        stored = load_metadata(sql, source, facts.questions.index.tolist(), view)
    if stored.empty:
        return pa.nulls(len(rows), pa.string())
    keys = pd.DataFrame(
        {
            "question": facts.questions.index[rows.question],
            "forecaster": facts.forecasters.index[rows.forecaster],
            "made_at": rows.made_at,
            "forecast_version": rows.version,
        }
    )
    return pa.array(keys.merge(stored, how="left")["content"], pa.string())
