"""Search questions by text, and read one question's versions, resolutions and forecasts."""

import json
from collections.abc import Sequence
from typing import Any

from calibd.store.connection.sql import Sql
from calibd.store.ids import find_source_id
from calibd.store.reading.facts import View
from calibd.store.writing.restamps import restore_timestamps

type Row = dict[str, Any]

_VISIBLE = "COALESCE(t.published_at, t.made_at) <= ? AND t.batch <= ?"
_ON_QUESTION = "t.source IN (SELECT id FROM sources) AND t.question ="  # forecasts are keyed by source first
_VERSION_COLUMNS = (
    *("published_at", "batch", "kind", "title", "link", "group", "tags", "target", "spec"),
    *("schedule", "opened_at", "due_at", "closes_at"),
)
_RESOLUTION_COLUMNS = ("published_at", "batch", "status", "outcome", "label", "happened_at")
_FORECASTER_NAME = "SUBSTR(f.key, 1, LENGTH(f.key) - LENGTH(f.version) - 1)"  # null without a version
_FORECAST_COLUMNS = ("made_at", "published_at", "batch", "due_at", "value", "bid", "ask", "axis", "vector")
_LATEST_METADATA = """SELECT m.content FROM forecast_metadata m
    WHERE (m.source, m.question, m.forecaster, m.made_at, m.forecast_version)
        = (t.source, t.question, t.forecaster, t.made_at, t.version) AND m.published_at <= ? AND m.batch <= ?
    ORDER BY m.version DESC LIMIT 1"""


def _build_latest_version_join(table: str, alias: str) -> str:
    return f"""LEFT JOIN {table} {alias} ON {alias}.question = q.id AND {alias}.version = (
        SELECT MAX(version) FROM {table} WHERE question = q.id AND published_at <= ? AND batch <= ?)"""


def search_questions(sql: Sql, sources: Sequence[str], words: str, view: View) -> list[int]:
    """Return the ids of the questions with all `words` in their key, title or tags, newest first.

    Matching is done in Python, because the two databases fold non-ASCII case differently.
    """
    sql = restore_timestamps(sql, view.batch)
    bounds, terms = (view.as_of, view.batch), words.casefold().split()
    rows = sql.execute(
        f"""SELECT q.id, q.key || ' ' || COALESCE(v.title, '') || ' ' || COALESCE(v.tags, '')
        FROM questions q JOIN sources s ON s.id = q.source
        {_build_latest_version_join("question_versions", "v")}
        WHERE s.name IN ? AND (v.question IS NOT NULL
            OR EXISTS (SELECT 1 FROM forecasts t WHERE {_ON_QUESTION} q.id AND {_VISIBLE}))
        ORDER BY q.id DESC""",
        *bounds,
        list(sources),
        *bounds,
    )
    return [question for question, text in rows if all(map(text.casefold().__contains__, terms))]


def load_question_summaries(sql: Sql, questions: Sequence[int], view: View) -> list[Row]:
    """Return the state of each question as of `view`, newest first."""
    sql = restore_timestamps(sql, view.batch)
    version_columns, resolution_columns = (
        ("kind", "title", "link", "tags", "spec", "due_at"),
        ("status", "outcome", "label"),
    )
    names = ("source", "question", *version_columns, *resolution_columns)
    rows = sql.fetch_rows(
        f"""SELECT s.name, q.key, {", ".join(version_columns + resolution_columns)}
        FROM questions q JOIN sources s ON s.id = q.source
        {_build_latest_version_join("question_versions", "v")}
        {_build_latest_version_join("resolutions", "r")}
        WHERE q.id IN ? ORDER BY q.id DESC""",
        *(view.as_of, view.batch) * 2,
        list(questions),
    )
    return [dict(zip(names, row, strict=True)) for row in rows]


def find_question(sql: Sql, source: str, key: str) -> int | None:
    """Return the id of the source's question `key`, or else of another source's that it has forecast."""
    source_id = find_source_id(sql, source)
    question_id: int | None = sql.fetch_value(
        """SELECT q.id FROM questions q WHERE q.source IN (SELECT id FROM sources) AND q.key = ?
            AND (q.source = ? OR EXISTS (SELECT 1 FROM forecasts WHERE source = ? AND question = q.id))
        ORDER BY q.source = ? DESC, q.id LIMIT 1""",
        key,
        *[source_id] * 3,
    )
    return question_id


def load_question_versions(sql: Sql, question: int, view: View) -> list[Row]:
    return _load_history(sql, "question_versions", _VERSION_COLUMNS, question, view)


def load_question_resolutions(sql: Sql, question: int, view: View) -> list[Row]:
    return _load_history(sql, "resolutions", _RESOLUTION_COLUMNS, question, view)


def _load_history(sql: Sql, table: str, columns: Sequence[str], question: int, view: View) -> list[Row]:
    sql = restore_timestamps(sql, view.batch)
    select_list = ", ".join(f'"{name}"' for name in columns)
    statement = f"SELECT {select_list} FROM {table} WHERE question = ? AND published_at <= ? AND batch <= ?"
    rows = sql.fetch_rows(f"{statement} ORDER BY version", question, view.as_of, view.batch)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def load_question_forecasts(
    sql: Sql, question: int, view: View, forecasters: Sequence[str], limit: int, offset: int
) -> tuple[int, list[Row]]:
    """Return the question's forecast count over all sources, and one page of them, newest first."""
    sql = restore_timestamps(sql, view.batch)
    clause = (
        f"""FROM forecasts t JOIN forecasters f ON f.id = t.forecaster JOIN sources s ON s.id = t.source
        WHERE {_ON_QUESTION} ? AND {_VISIBLE}"""
        + f" AND (f.key IN ? OR {_FORECASTER_NAME} IN ?)" * bool(forecasters)
    )
    parameters = [question, view.as_of, view.batch, *([list(forecasters)] * 2 if forecasters else [])]
    rows = sql.fetch_rows(
        f"""SELECT s.name, f.key, {", ".join(f"t.{name}" for name in _FORECAST_COLUMNS)},
            ({_LATEST_METADATA}) {clause}
        ORDER BY COALESCE(t.published_at, t.made_at) DESC, t.made_at DESC, t.forecaster, t.version DESC
        LIMIT ? OFFSET ?""",
        view.as_of,
        view.batch,
        *parameters,
        limit,
        offset,
    )
    names = ("source", "forecaster", *_FORECAST_COLUMNS, "metadata")
    forecasts = [dict(zip(names, row, strict=True)) for row in rows]
    axis_ids = list({forecast["axis"] for forecast in forecasts} - {None})
    axes = {
        axis: json.loads(spec)
        for axis, spec in sql.fetch_rows("SELECT id, spec FROM axes WHERE id IN ?", axis_ids)
    }
    for forecast in forecasts:
        forecast["axis"] = axes.get(forecast["axis"])
        if forecast["published_at"] is None:
            forecast["published_at"] = forecast["made_at"]
    return sql.fetch_value(f"SELECT COUNT(*) {clause}", *parameters), forecasts
