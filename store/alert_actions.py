"""Store what operators did about alerts. Each action is a batch, so views and daemons see it like a fact."""

import json
from dataclasses import dataclass

from calibd.store.connection.sql import Sql
from calibd.store.ids import ensure_source_id
from calibd.store.reading.facts import View
from calibd.store.records import to_json


@dataclass(frozen=True)
class AlertAction:
    id: int
    source: str
    action: str  # ack, silence, unsilence or reset
    scope: dict[str, str]  # the `name` and labels that an alert must have; an absent key matches every value
    created_at: int
    comment: str
    duration: int | None = None  # of a silence
    silence_id: int | None = None  # the silence that an unsilence ends


def insert_action(sql: Sql, action: AlertAction, batch: int) -> None:
    values = vars(action) | {"source": ensure_source_id(sql, action.source), "scope": to_json(action.scope)}
    sql.insert("alert_actions", **values, batch=batch)


def get_next_action_id(sql: Sql) -> int:
    return sql.next_id("alert_actions")


def load_actions(sql: Sql, source: str, view: View) -> list[AlertAction]:
    """Return the actions on `source` that had been taken in `view`, oldest first."""
    rows = sql.fetch_rows(
        """SELECT a.id, action, scope, created_at, comment, duration, silence_id
        FROM alert_actions a JOIN sources s ON s.id = a.source
        WHERE s.name = ? AND created_at <= ? AND batch <= ? ORDER BY a.id""",
        source,
        view.as_of,
        view.batch,
    )
    return [
        AlertAction(action_id, source, action, json.loads(scope), *rest)
        for action_id, action, scope, *rest in rows
    ]
