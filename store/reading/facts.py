"""Read one source's facts as of a view: published by a time, and recorded by a batch."""

import json
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from calibd.store.batches import get_last_batch
from calibd.store.connection.sql import Sql
from calibd.store.forecaster_versions import load_forecasters
from calibd.store.ids import find_source_id
from calibd.store.reading.packed import PackedReader, read_packed
from calibd.store.times import LATEST
from calibd.store.writing.restamps import restore_timestamps

_VISIBLE = "t.published_at <= ? AND t.batch <= ?"
_FORECASTS = PackedReader(
    "forecasts",
    "question, forecaster, made_at, version",
    ["question", "forecaster", "made_at", "step", "due_at", "value"],
    {"version": 0, "published_at": None, "axis": None, "vector": None},
    implied=("axis", "vector"),
    bounded=True,
)
_VERSIONS = PackedReader(
    "question_versions",
    "question, version",
    [
        *("question", "version", "published_at", "schedule", "opened_at", "due_at", "closes_at"),
        *("by_date", "group", "tags", "target", "spec", "segments"),
    ],
)
_RESOLUTIONS = PackedReader(
    "resolutions",
    "question, version",
    ["question", "version", "published_at", "status", "outcome", "happened_at"],
    {"label": None, "detail": None},
)
_KEYS = PackedReader("questions", "id", ["id", "source", "key"])
_QUESTIONS_PER_QUERY = 20_000  # a packed column must stay under the databases' limit of 1 GB
MAX_INDEXED_FORECASTERS = (
    8  # above this count, an index seek per forecaster is slower than a scan of the question
)


@dataclass(frozen=True)
class View:
    """A point in time: the facts published by `as_of` and recorded in batches up to `batch`."""

    as_of: int
    batch: int


def load_facts(
    sql: Sql,
    source: str,
    view: View,
    *,
    forecasters: Sequence[str] = (),
    questions: Sequence[int] | None = None,
) -> dict[str, Any]:
    """Load the source's forecasts and all versions of their questions, keyed by `Facts` field name."""
    sql = restore_timestamps(sql, view.batch)
    source_id = find_source_id(sql, source)
    bounds = (view.as_of, view.batch)
    forecaster_rows = load_forecasters(sql, source_id)
    if forecasters:  # a name selects all its versions
        forecaster_rows = forecaster_rows[forecaster_rows[["key", "name"]].isin(forecasters).any(axis=1)]
    clause = "AND source = ?"
    parameters: list[object] = [source_id]
    if view.as_of < LATEST:
        clause += " AND COALESCE(published_at, made_at) <= ?"
        parameters.append(view.as_of)
    if view.batch < get_last_batch(sql).number:
        clause += " AND batch <= ?"
        parameters.append(view.batch)
    if forecasters:
        clause += (
            " AND forecaster IN ?"
            if len(forecaster_rows) <= MAX_INDEXED_FORECASTERS
            else " AND forecaster + 0 IN ?"
        )
        parameters.append(forecaster_rows["id"].tolist())
    requested_ids = (
        list_changed_questions(sql, source, 0).tolist() if questions is None else sorted(questions)
    )
    chunk_starts = range(0, len(requested_ids) or 1, _QUESTIONS_PER_QUERY)
    chunks = (requested_ids[start : start + _QUESTIONS_PER_QUERY] for start in chunk_starts)
    constants = {"forecaster": int(forecaster_rows["id"].iloc[0])} if len(forecaster_rows) == 1 else {}
    forecasts = pd.concat(
        [_FORECASTS.select(sql, clause, chunk, *parameters, **constants) for chunk in chunks],
        ignore_index=True,
    )
    forecasts["published_at"] = forecasts["published_at"].fillna(forecasts["made_at"])

    ids = forecasts["question"].unique().tolist()
    axes = sql.fetch_rows(
        "SELECT id, spec FROM axes WHERE id IN ?", forecasts["axis"].dropna().unique().tolist()
    )
    keys, sources = _KEYS.select(sql, "", ids), dict(sql.fetch_rows("SELECT id, name FROM sources"))
    owner_codes, owner_ids = pd.factorize(keys["source"].to_numpy(dtype=np.int64))
    question_columns = {
        "source": pd.array([sources[owner_id] for owner_id in owner_ids], dtype="str")[owner_codes],
        "key": keys["key"].array,
    }
    return {
        "forecasts": forecasts,
        "forecasters": forecaster_rows.set_index("id"),
        "questions": pd.DataFrame(question_columns, pd.Index(keys["id"].to_numpy(dtype=np.int64), name="id")),
        "versions": _VERSIONS.select(sql, f"AND {_VISIBLE}", ids, *bounds),
        "resolutions": _RESOLUTIONS.select(sql, f"AND {_VISIBLE}", ids, *bounds),
        "sweeps": load_sweeps(sql, source, view),
        "axes": {axis: json.loads(spec) for axis, spec in axes},
    }


def load_sweeps(sql: Sql, source: str, view: View) -> pd.DataFrame:
    sql = restore_timestamps(sql, view.batch)
    clause, columns = (
        f"WHERE source = ? AND {_VISIBLE} ORDER BY batch",
        ["started_at", "published_at", "step"],
    )
    return sql.select("sweeps", columns, clause, find_source_id(sql, source), *astuple(view))


def list_changed_questions(sql: Sql, source: str, after_batch: int) -> NDArray[np.int64]:
    """Return the ids of the source's own or forecast questions that have a fact after `after_batch`."""
    forecast = "SELECT 1 FROM forecasts WHERE source = ? AND question = q.id"
    clause = f"FROM questions q WHERE last_batch > ? AND (source = ? OR EXISTS ({forecast}))"
    columns = read_packed(
        sql, {"id": "id"}, (), clause, "id", after_batch, *[find_source_id(sql, source)] * 2
    )
    return np.asarray(np.sort(columns["id"].to_numpy(dtype=np.int64)))


def load_first_groups(sql: Sql, questions: Sequence[int], view: View) -> pd.DataFrame:
    """Return `question` and `group` for each of `questions` whose first version has a group."""
    sql = restore_timestamps(sql, view.batch)
    visible = _VISIBLE.replace("t.", "")
    first = f"SELECT MIN(version) FROM question_versions WHERE question = t.question AND {visible}"
    clause = f'WHERE question IN ? AND "group" IS NOT NULL AND version = ({first})'
    return sql.select(
        "question_versions", ["question", "group"], clause, list(questions), view.as_of, view.batch
    )


def find_first_differing_sweep(sql: Sql, source: str, first_view: View, second_view: View) -> int | None:
    """Return the start time of the first sweep that is in exactly one of the views, or None.

    Both views must have the same last clock correction.
    """
    sql = restore_timestamps(sql, max(first_view.batch, second_view.batch))
    statement = f"SELECT MIN(started_at) FROM sweeps t WHERE source = ? AND ({_VISIBLE}) <> ({_VISIBLE})"
    started_at: int | None = sql.fetch_value(
        statement, find_source_id(sql, source), *astuple(first_view), *astuple(second_view)
    )
    return started_at


def has_more_forecasts_than(sql: Sql, source: str, count: int) -> bool:
    statement = "SELECT 1 FROM forecasts WHERE source = ? LIMIT 1 OFFSET ?"
    return bool(sql.fetch_value(statement, find_source_id(sql, source), count))


def find_crowd_forecaster(sql: Sql, source: str) -> str | None:
    """Return the key of the forecaster that is the source's price or community forecast, or None."""
    statement = "SELECT key FROM forecasters WHERE source = ? AND style = 'price' ORDER BY id LIMIT 1"
    rows = sql.fetch_rows(statement, find_source_id(sql, source))
    return str(rows[0][0]) if rows else None


def describe_questions(sql: Sql, questions: Sequence[int], view: View) -> dict[int, dict[str, str | None]]:
    """Return each question's key, title and link as of `view`, by question id."""
    sql = restore_timestamps(sql, view.batch)
    keys = sql.fetch_rows("SELECT id, key FROM questions WHERE id IN ?", list(questions))
    descriptions = {question: {"question": key, "title": None, "link": None} for question, key in keys}
    statement = f"SELECT question, title, link FROM question_versions t WHERE question IN ? AND {_VISIBLE}"
    for question, title, link in sql.fetch_rows(
        f"{statement} ORDER BY version", list(questions), view.as_of, view.batch
    ):
        descriptions[question].update(title=title, link=link)
    return descriptions
