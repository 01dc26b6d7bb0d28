"""Look up one source's stored forecasts by question key, for the reader of a table."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from calibd.store.writing.ingest import Transactions

_FROM_FORECASTS = """FROM sources s JOIN questions q ON q.source IN (SELECT id FROM sources)
    JOIN forecasts f ON f.source = s.id AND f.question = q.id"""


@dataclass(frozen=True)
class SourceFacts:
    get_store: Callable[[], Transactions | None]
    source: str

    def load_axes(self, questions: Sequence[str]) -> list[tuple[str, dict[str, Any], bool]]:
        """Return each question and axis that have a forecast, and whether the question asks for a date."""
        statement = f"""SELECT DISTINCT q.key, a.spec,
                (SELECT spec FROM question_versions WHERE question = q.id ORDER BY version DESC LIMIT 1)
            {_FROM_FORECASTS} JOIN axes a ON a.id = f.axis WHERE s.name = ? AND q.key IN ?"""
        if not self._fetch_rows("SELECT 1 FROM axes LIMIT 1"):
            return []
        return [
            (key, json.loads(axis), json.loads(spec or "{}").get("unit") == "date")
            for key, axis, spec in self._fetch_rows(statement, self.source, list(questions))
        ]

    def load_forecasts(self, questions: Sequence[str]) -> list[tuple[str, str, int, float | None]]:
        """Return the question, forecaster key, time and probability of each forecast on `questions`."""
        statement = f"""SELECT q.key, r.key, f.made_at, f.value {_FROM_FORECASTS}
            JOIN forecasters r ON r.id = f.forecaster WHERE s.name = ? AND q.key IN ?"""
        return self._fetch_rows(statement, self.source, list(questions))

    def _fetch_rows(self, statement: str, *parameters: object) -> list[Any]:
        if (store := self.get_store()) is None:
            return []
        with store.read() as sql:
            return sql.fetch_rows(statement, *parameters)
