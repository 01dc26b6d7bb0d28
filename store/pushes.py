"""Read the stored data that a push is validated against, and log refused pushes."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from calibd.store.connection.sql import Sql
from calibd.store.records import OutcomeKind, clean_text

NO_SOURCE = ""  # the `source` of a refusal whose token selected none

_FROM_QUESTIONS = "FROM sources s JOIN questions q ON q.source = s.id"
_FROM_FORECASTS = """FROM forecasts f LEFT JOIN axes a ON a.id = f.axis
    WHERE f.source IN (SELECT id FROM sources) AND f.question = q.id
        AND (f.value IS NOT NULL OR f.vector IS NOT NULL)"""


@dataclass(frozen=True)
class RefusalSummary:
    """The refused requests of one source with one HTTP status. `message` is the latest one's."""

    source: str
    status: int
    request_count: int
    first_at: int
    last_at: int
    message: str


def read_question_kinds(sql: Sql, source: str, keys: Sequence[str]) -> dict[str, OutcomeKind | None]:
    """Return the kind of each described question in `keys`.

    The kind is None for a question without forecasts, because "binary" is then only the default.
    """
    rows = sql.fetch_rows(
        f"""SELECT q.key, v.kind, v.spec,
            (SELECT COALESCE(a.spec, '{{"kind":"binary"}}') {_FROM_FORECASTS} LIMIT 1)
        {_FROM_QUESTIONS} JOIN question_versions v ON v.question = q.id
        WHERE s.name = ? AND q.key IN ?
            AND v.version = (SELECT MAX(version) FROM question_versions WHERE question = q.id)""",
        source,
        list(keys),
    )
    kinds: dict[str, OutcomeKind | None] = {}
    for key, kind, spec, axis in rows:
        is_date = spec and json.loads(spec).get("unit") == "date"
        kinds[key] = "date" if is_date else kind if kind != "binary" else axis and json.loads(axis)["kind"]
    return kinds


def list_question_keys(sql: Sql, source: str, prefix: str) -> list[str]:
    """Return the keys that start with `prefix` among the questions that `source` has described."""
    statement = f"""SELECT q.key {_FROM_QUESTIONS} WHERE s.name = ? AND SUBSTR(q.key, 1, {len(prefix)}) = ?
        AND EXISTS (SELECT 1 FROM question_versions WHERE question = q.id)"""
    return [key for (key,) in sql.fetch_rows(statement, source, prefix)]


def read_option_axes(sql: Sql, source: str, keys: Sequence[str]) -> dict[str, list[dict[str, Any]]]:
    """Return, by question key, the distinct categorical axes of all sources' forecasts."""
    rows = sql.fetch_rows(
        f"""SELECT q.key, x.spec {_FROM_QUESTIONS} JOIN axes x ON x.id IN (SELECT f.axis {_FROM_FORECASTS})
        WHERE s.name = ? AND q.key IN ? ORDER BY x.id""",
        source,
        list(keys),
    )
    axes = defaultdict(list)
    for key, spec in rows:
        if (axis := json.loads(spec))["kind"] == "categorical":
            axes[key].append(axis)
    return axes


def add_refusals(sql: Sql, refusals: Iterable[RefusalSummary]) -> None:
    for refusal in refusals:
        sql.execute(
            """INSERT INTO push_refusals (source, status, request_count, first_at, last_at, message)
            VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (source, status) DO UPDATE SET
                request_count = push_refusals.request_count + excluded.request_count,
                last_at = excluded.last_at, message = excluded.message""",
            *(refusal.source, refusal.status, refusal.request_count, refusal.first_at, refusal.last_at),
            clean_text(refusal.message),
        )


def list_refusals(sql: Sql) -> list[RefusalSummary]:
    """Return the logged refusals, most recent first."""
    statement = """SELECT source, status, request_count, first_at, last_at, message FROM push_refusals
        ORDER BY last_at DESC, source, status"""
    return [RefusalSummary(*row) for row in sql.fetch_rows(statement)]
