"""Keep the facts of one table's import in memory, where inserting and reading them back costs nothing.

The database still gets the source, its batches, forecasters, axes and rejects. `Appender` decides the rows,
so they equal those of an import. That holds only for the first import into a source, of pages that share no
question, and without another source's questions.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, override

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from calibd.store.connection.sql import Sql
from calibd.store.forecaster_versions import load_forecasters
from calibd.store.ids import find_source_id
from calibd.store.reading.facts import View, load_sweeps
from calibd.store.validation import FORECAST_COLUMNS, QUESTION_COLUMNS, RESOLUTION_COLUMNS, repeat_value
from calibd.store.writing.append import Appender
from calibd.store.writing.key_cache import Ids
from calibd.store.writing.versions import VersioningRules

_KEY_COLUMNS = {"question": "int32", "version": "int32", "published_at": "int64"}
_DTYPES = frozendict(
    forecasts={name: FORECAST_COLUMNS[name] for name in ("made_at", "due_at", "step", "value", "vector")}
    | {"forecaster": "int32", "axis": "Int64", **_KEY_COLUMNS},
    questions={name: dtype for name, dtype in QUESTION_COLUMNS.items() if name != "kind"}
    | {"schedule": "category", "segments": "category", **_KEY_COLUMNS},
    resolutions=RESOLUTION_COLUMNS | {"status": "category", **_KEY_COLUMNS},
)


def _get_column(rows: pd.DataFrame, name: str, dtype: str) -> pd.Series[Any]:
    if name in rows:
        return rows[name]
    dtype = "str" if dtype == "category" else dtype
    return repeat_value(None, dtype, len(rows)) if len(rows) else pd.Series(dtype=dtype)


@dataclass
class MemoryPage:
    """The rows of one batch. Its questions have consecutive ids, from `first_question`."""

    batch: int
    first_question: int
    keys: pd.Series[str] = field(default_factory=lambda: pd.Series(dtype="str"))
    rows: dict[str, pd.DataFrame] = field(default_factory=dict)  # by record type, without null columns
    _is_released: bool = False

    @property
    def question_ids(self) -> range:
        return range(self.first_question, self.first_question + len(self.keys))

    def get_column(self, record_type: str, name: str) -> pd.Series[Any]:
        rows = self.rows.get(record_type, pd.DataFrame())
        return _get_column(rows, name, _DTYPES[record_type][name])

    def _select_rows(self, record_type: str, mask: NDArray[np.bool_]) -> pd.DataFrame:
        """Return the rows of `record_type` in `mask`, with every column."""
        rows = self.rows.get(record_type, pd.DataFrame())
        rows = rows if mask.all() else rows[mask].reset_index(drop=True)
        columns = {name: _get_column(rows, name, dtype) for name, dtype in _DTYPES[record_type].items()}
        return pd.DataFrame(columns, copy=False)

    def _get_question_indices(self, record_type: str) -> Ids:
        return self.get_column(record_type, "question").to_numpy(dtype=np.int64) - self.first_question

    def load_facts(
        self,
        sql: Sql,
        source: str,
        view: View,
        forecasters: Sequence[str] = (),
        questions: Sequence[int] | None = None,
    ) -> dict[str, Any]:
        """Return what the store's `load_facts` would, for this page. `view.as_of` is not applied."""
        assert not self._is_released, "load_facts after release_facts"
        forecaster_rows = load_forecasters(sql, find_source_id(sql, source), forecasters)
        indices = self._get_question_indices("forecasts")
        is_selected = np.full(len(indices), self.batch <= view.batch)
        if forecasters:
            is_selected &= np.isin(self.get_column("forecasts", "forecaster"), forecaster_rows["id"])
        if questions is not None:
            is_selected &= np.isin(indices + self.first_question, questions, kind="table")
        forecasts = self._select_rows("forecasts", is_selected)
        has_forecast = np.zeros(len(self.keys), dtype=bool)
        has_forecast[indices[is_selected]] = True
        versions, resolutions = (
            self._select_rows(record_type, has_forecast[self._get_question_indices(record_type)])
            for record_type in ("questions", "resolutions")
        )
        axes = sql.fetch_rows(
            "SELECT id, spec FROM axes WHERE id IN ?", forecasts["axis"].dropna().unique().tolist()
        )
        ids = np.flatnonzero(has_forecast) + self.first_question
        question_columns = {
            "source": repeat_value(source, "str", len(ids)).array,
            "key": (self.keys if has_forecast.all() else self.keys[has_forecast]).array,
        }
        return {
            "forecasts": forecasts,
            "forecasters": forecaster_rows.set_index("id"),
            "questions": pd.DataFrame(question_columns, pd.Index(ids, name="id")),
            "versions": versions,
            "resolutions": resolutions,
            "sweeps": load_sweeps(sql, source, view),
            "axes": {axis: json.loads(spec) for axis, spec in axes},
        }

    def release_facts(self) -> None:
        """Free the rows, except what `describe_question` reads."""
        versions = self.rows.get("questions", pd.DataFrame())
        columns = versions.columns.intersection([*_KEY_COLUMNS, "title", "link"])
        self.rows = {"questions": versions[columns]} if len(columns) > len(_KEY_COLUMNS) else {}
        self._is_released = True

    def describe_question(self, question: int, as_of: int) -> dict[str, str | None]:
        """Return the key, title and link of the question with the id `question`."""
        versions = self._select_rows(
            "questions", self.get_column("questions", "question").to_numpy() == question
        )
        versions = versions[versions["published_at"] <= as_of]
        description = {
            "question": self.keys.iloc[question - self.first_question],
            "title": None,
            "link": None,
        }
        for name in ("title", "link") if len(versions) else ():
            text = versions[name].iloc[versions["version"].argmax()]
            description[name] = None if pd.isna(text) else text
        return description


class MemoryAppender(Appender):
    """Adds a `MemoryPage` to `pages` instead of inserting questions, forecasts and resolutions."""

    def __init__(self, pages: list[MemoryPage], *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.first_new_question = pages[-1].question_ids.stop if pages else 1
        self._page = MemoryPage(self.batch.number, self.first_new_question)
        pages.append(self._page)

    @override
    def _assign_uncached_ids(self, source: int, keys: pd.Series[str]) -> Ids:
        codes, unique_keys = pd.factorize(keys)
        first_id = self._page.question_ids.stop
        self._page.keys = pd.concat([self._page.keys, pd.Series(unique_keys)], ignore_index=True)
        return codes.astype(np.int64, copy=False) + first_id

    @override
    def _find_new_versions(
        self, record_type: str, records: pd.DataFrame, stored: pd.DataFrame, rules: VersioningRules
    ) -> pd.DataFrame:
        rows = super()._find_new_versions(record_type, records, stored, rules)
        if record_type != "forecasts":
            return rows
        self._keep_rows(record_type, rows)  # before the store encodes their times
        return rows[:0]

    @override
    def _insert(self, record_type: str, table: str, rows: pd.DataFrame) -> None:
        self._keep_rows(record_type, rows)

    @override
    def _append_metadata(self, records: pd.DataFrame) -> None:
        """No figure depends on metadata."""

    def _keep_rows(self, record_type: str, rows: pd.DataFrame) -> None:
        dtypes: Mapping[str, Any] = _DTYPES[record_type]
        rows = rows.reset_index(drop=True)
        self._page.rows[record_type] = pd.DataFrame(
            {name: rows[name].astype(dtypes[name]) for name in dtypes if rows[name].notna().any()}, copy=False
        )
        self.result.counts[record_type]["added"] += len(rows)


def insert_segment_examples(sql: Sql, pages: Sequence[MemoryPage]) -> None:
    """Insert a question version for each set of segment names in `pages`, so that lookups find the names."""
    texts = {*page.get_column("questions", "segments").dropna().unique() for page in pages}
    examples = {tuple(json.loads(text)): text for text in texts}
    for question, text in enumerate(examples.values(), start=1):
        row = {"version": 0, "published_at": 0, "batch": 0, "kind": "binary", "schedule": "declared"}
        sql.insert("question_versions", question=-question, segments=text, **row)
