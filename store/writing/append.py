"""Append one page's facts as one batch. Only changes are stored."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pandas as pd

from calibd.store import ids
from calibd.store.batches import get_next_batch, record_batch
from calibd.store.connection.sql import Sql
from calibd.store.file_page import FilePage
from calibd.store.forecaster_versions import KEY_CONFLICT_REASON, build_forecaster_keys, mark_key_conflicts
from calibd.store.reading.facts import MAX_INDEXED_FORECASTERS
from calibd.store.records import Page, Reject, clean_text
from calibd.store.times import DAY
from calibd.store.validation import ValidatedPage, build_rejects
from calibd.store.writing.import_log import ImportLog
from calibd.store.writing.key_cache import Ids, KeyCache
from calibd.store.writing.metadata import append_metadata
from calibd.store.writing.precision import align_forecasts, align_times, get_search_margin
from calibd.store.writing.versions import (
    VersioningRules,
    compare_rows,
    find_new_versions,
    is_strictly_ascending,
)

_QUESTION_VALUE_COLUMNS = (
    *("kind", "schedule", "opened_at", "due_at", "closes_at", "by_date"),
    *("group", "tags", "target", "spec", "title", "link", "segments"),
)
_RESOLUTION_VALUE_COLUMNS = ("status", "outcome", "label", "happened_at", "detail")
_FORECAST_KEY = ("question", "forecaster", "made_at")
_FORECAST_VALUE_COLUMNS = ("value", "axis", "vector", "due_at")
_VERSION_COLUMNS = ("version", "published_at", "claimed_at", "batch")
_FILE_TIME_COLUMNS = ("claimed_at", "opened_at", "due_at", "happened_at")
_HAS_NON_DEFAULT_COLUMNS = "(version <> 0 OR COALESCE(published_at, claimed_at, axis) IS NOT NULL)"
_MAX_PAYLOAD_LENGTH = 20_000
_FILLER_ROW_INTERVAL = 12


def _create_counts() -> dict[str, Counter[str]]:
    return {"questions": Counter(), "forecasts": Counter(), "resolutions": Counter()}


@dataclass
class IngestResult:
    """The result of storing pages.

    `counts` has, for each record type, `added` and the counts of `find_new_versions`. Stored
    forecasts that got new metadata are `annotated`.
    """

    batch: int | None = None
    counts: dict[str, Counter[str]] = field(default_factory=_create_counts)
    rejects: list[Reject] = field(default_factory=list)

    @property
    def added(self) -> int:
        return sum(counts["added"] + counts["annotated"] for counts in self.counts.values())


class Appender:
    """Appends one page inside a write transaction."""

    def __init__(self, sql: Sql, source: int, page: Page, *, now: int, lag: int, step: int | None) -> None:
        self.sql = sql
        self.source = source
        self.page = page
        self.lag = lag
        self.step = step
        self.batch = get_next_batch(sql, now)
        self.file_page = page if isinstance(page, FilePage) else None
        imported_file = self.file_page.imported_file if self.file_page else None
        self.import_log = ImportLog(sql, source, imported_file) if imported_file else None
        may_restore = self.import_log.may_restore if self.import_log else None
        self.rules = VersioningRules(
            ("question",), (), self.batch.time, page.attested, page.archive, may_restore=may_restore
        )
        self.has_corrections = False
        self.first_new_question = sql.next_id("questions")
        self.changed_questions: set[int] = set()
        self.result = IngestResult()
        self._key_caches: defaultdict[int, KeyCache] = defaultdict(KeyCache)  # by source

    def append(self, records: ValidatedPage) -> IngestResult:
        self.result.rejects = list(records.rejects)
        if len(records.questions):
            self._append_questions(self._assign_question_ids(records.questions, self.source))
        if len(records.forecasts):
            self._append_forecasts(records.forecasts)
        if len(records.resolutions):
            self._append_resolutions(self._assign_question_ids(records.resolutions, self.source))
        if self.result.added:
            record_batch(self.sql, self.batch, self.source)
            existing_ids = [
                question for question in self.changed_questions if question < self.first_new_question
            ]
            self.sql.execute(
                "UPDATE questions SET last_batch = ? WHERE id IN ?", self.batch.number, existing_ids
            )
            self.result.batch = self.batch.number
        if self.import_log:
            self.import_log.record_import(self.batch.number, has_corrections=self.has_corrections)
        self._append_rejects()
        return self.result

    def _assign_question_ids(self, records: pd.DataFrame, source: int) -> pd.DataFrame:
        assign_ids = partial(self._assign_uncached_ids, source)
        row_ids = self._key_caches[source].get_ids(records["question"], assign_ids)
        claimed_at = records["published_at"] + self.lag
        return records.drop(columns="published_at").assign(question=row_ids, claimed_at=claimed_at)

    def _assign_uncached_ids(self, source: int, keys: pd.Series[str]) -> Ids:
        return ids.assign_ids(self.sql, "questions", source, keys, last_batch=self.batch.number)

    def _get_existing_question_ids(self, records: pd.DataFrame) -> list[int]:
        """Return the question ids in `records` that existed before this batch."""
        row_ids = records["question"].to_numpy()
        return list(np.unique(row_ids[row_ids < self.first_new_question]).tolist())

    def _insert(self, record_type: str, table: str, rows: pd.DataFrame) -> None:
        self.sql.insert_frame(table, rows.assign(batch=self.batch.number))
        self.result.counts[record_type]["added"] += len(rows)
        self.changed_questions.update(existing_ids := self._get_existing_question_ids(rows))
        self.has_corrections |= bool(existing_ids) and bool((rows["version"] > 0).any())

    def _compare_with_stored(
        self, record_type: str, table: str, records: pd.DataFrame, rules: VersioningRules
    ) -> pd.DataFrame:
        columns = ["question", *_VERSION_COLUMNS, *rules.value]
        stored = self.sql.select(
            table, columns, "WHERE question IN ?", self._get_existing_question_ids(records)
        )
        return self._find_new_versions(record_type, records, stored, rules)

    def _find_new_versions(
        self, record_type: str, records: pd.DataFrame, stored: pd.DataFrame, rules: VersioningRules
    ) -> pd.DataFrame:
        """Return the new versions. If a file seems to have some, compare again at the stored precision."""
        counts: Counter[str] = Counter()
        records = records.reset_index(drop=True)
        rows = find_new_versions(records, stored, rules, counts)
        if self.file_page and len(rows) and len(stored):
            if record_type == "forecasts":
                aligned = align_forecasts(records, stored, self.file_page)
            else:
                aligned = align_times(
                    records, stored, rules.key, [name for name in _FILE_TIME_COLUMNS if name in stored]
                )
            if aligned is not records:
                counts = Counter(aligned=int((aligned["claimed_at"] != records["claimed_at"]).sum()))
                rows = find_new_versions(aligned, stored, rules, counts)
        self.result.counts[record_type].update(counts)
        return rows

    def _append_questions(self, records: pd.DataFrame) -> None:
        rules = replace(self.rules, value=_QUESTION_VALUE_COLUMNS, is_patch=True)
        rows = self._compare_with_stored("questions", "question_versions", records, rules)
        opened_at = rows["opened_at"].fillna(self.batch.time).astype("int64")
        backfilled = (rows["version"] == 0) & rows["claimed_at"].isna() & (opened_at < self.batch.time)
        backfilled &= self.page.attested
        # A schedule observed now is no evidence of the schedule before the first observation.
        unobserved = backfilled & (rows["schedule"] == "observed")
        lost_versions = rows[unobserved].assign(
            version=-1, schedule="lost", published_at=opened_at[unobserved]
        )
        rows["published_at"] = rows["published_at"].mask(backfilled & ~unobserved, opened_at)
        self._insert("questions", "question_versions", pd.concat([lost_versions, rows]))

    def _append_resolutions(self, records: pd.DataFrame) -> None:
        rules = replace(
            self.rules, value=_RESOLUTION_VALUE_COLUMNS, empty_value=("withdrawn", None, None, None, None)
        )
        has_outcome = records["status"] == "resolved"
        records = records.assign(
            outcome=records["outcome"].where(has_outcome),
            happened_at=records["happened_at"].where(records["status"] != "withdrawn"),
        )
        self._insert(
            "resolutions",
            "resolutions",
            self._compare_with_stored("resolutions", "resolutions", records, rules),
        )

    def _append_forecasts(self, records: pd.DataFrame) -> None:
        is_future = records["made_at"].fillna(0) > self.batch.time + 2 * DAY
        if is_future.any():
            self.result.rejects += build_rejects("forecast dated in the future", records[is_future])
            records = records[~is_future]
        if (has_conflict := mark_key_conflicts(self.sql, self.source, records)).any():
            self.result.rejects += build_rejects(KEY_CONFLICT_REASON, records[has_conflict])
            records = records[~has_conflict]
        if records.empty:
            return
        records = self._assign_forecast_ids(records)
        self._append_forecast_versions(records.drop(columns="metadata"))
        if (has_metadata := records["metadata"].notna()).any():
            self._append_metadata(records[has_metadata].reset_index(drop=True))

    def _append_metadata(self, records: pd.DataFrame) -> None:
        """Attach metadata to the stored forecasts. A live quote is its series' latest point by now."""
        if (live := records["made_at"].isna()).any():
            latest_times = self._load_latest_points(records[live])["made_at"]
            records = records.assign(made_at=records["made_at"].fillna(latest_times).fillna(self.batch.time))
        records = records.astype({"made_at": "int64"})
        stored = self._load_stored_forecasts(records, is_appended=True)
        if self.file_page:
            records = align_forecasts(records, stored, self.file_page)
        count = append_metadata(self.sql, self.source, self.batch, records, stored)
        self.result.counts["forecasts"].update({"annotated": count} if count else {})
        if count:
            self.changed_questions.update(self._get_existing_question_ids(records))

    def _append_forecast_versions(self, records: pd.DataFrame) -> None:
        live = records["made_at"].isna()
        if live.any():
            records = pd.concat([records[~live], self._select_changed_quotes(records[live])])
        if self.page.thinned:
            records = self._select_newer_points(records)
        if records.empty:
            return
        records = records.astype({"made_at": "int64"})
        records["claimed_at"] = records["claimed_at"].fillna(records["made_at"] + self.lag)
        rules = replace(self.rules, key=_FORECAST_KEY, value=_FORECAST_VALUE_COLUMNS)
        rows = self._find_new_versions("forecasts", records, self._load_stored_forecasts(records), rules)
        for column in ("published_at", "claimed_at"):
            rows[column] = rows[column].astype("Int64").mask(rows[column] == rows["made_at"])
        if len(rows):
            self._insert("forecasts", "forecasts", self._sort_for_insert(rows).assign(source=self.source))

    def _sort_for_insert(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Sort `rows` by key.

        Sorted inserts leave an eighth of each SQLite page empty, so some rows are moved to the end to fill
        it.
        """
        rows = rows[[name for name, values in rows.items() if values.notna().any()]]
        keys = [rows[column].to_numpy() for column in _FORECAST_KEY]
        order = np.arange(len(rows)) if is_strictly_ascending(keys) else np.lexsort(keys[::-1])
        if not self.sql.postgres and "axis" not in rows:
            order = np.concatenate(
                [np.delete(order, np.s_[::_FILLER_ROW_INTERVAL]), order[::_FILLER_ROW_INTERVAL]]
            )
        return rows.take(order)

    def _assign_forecast_ids(self, records: pd.DataFrame) -> pd.DataFrame:
        foreign = records["question_source"].notna()
        if foreign.any():
            parts = [self._assign_question_ids(records[~foreign], self.source)]
            for name, rows in records[foreign].groupby("question_source"):
                parts.append(self._assign_question_ids(rows, ids.ensure_source_id(self.sql, str(name))))
            records = pd.concat(parts)
        else:
            records = self._assign_question_ids(records, self.source)
        row_ids = ids.assign_ids(
            self.sql,
            "forecasters",
            self.source,
            build_forecaster_keys(records),
            style=records["style"],
            version=records["forecaster_version"],
        )
        axes = ids.assign_axis_ids(self.sql, records["axis"])
        return records.drop(columns=["question_source", "style", "forecaster_version"]).assign(
            forecaster=row_ids, axis=axes
        )

    def _load_stored_forecasts(self, records: pd.DataFrame, *, is_appended: bool = False) -> pd.DataFrame:
        """Load the forecasts that `records` may repeat. If `is_appended`, include this batch's."""
        clause = "WHERE source = ? AND question IN ? AND made_at BETWEEN ? AND ?"
        margin = get_search_margin(self.file_page) if self.file_page else 0
        parameters = [
            self.source,
            records["question"].unique().tolist()
            if is_appended
            else self._get_existing_question_ids(records),
            int(records["made_at"].min()) - margin,
            int(records["made_at"].max()) + margin,
        ]
        forecasters = records["forecaster"].unique().tolist()
        if len(forecasters) <= MAX_INDEXED_FORECASTERS:
            clause += " AND forecaster IN ?"
            parameters.append(forecasters)
        columns = [*_FORECAST_KEY, *_VERSION_COLUMNS, *_FORECAST_VALUE_COLUMNS]
        if is_appended or self.sql.fetch_value(
            f"SELECT 1 FROM forecasts {clause} AND {_HAS_NON_DEFAULT_COLUMNS} LIMIT 1", *parameters
        ):
            stored = self.sql.select("forecasts", columns, clause, *parameters)
        else:  # skip the columns that are known to have default values, which are half of them
            stored = self.sql.select("forecasts", [*_FORECAST_KEY, "value", "due_at"], clause, *parameters)
            nulls = pd.Series(dtype="Int64")
            stored = stored.assign(
                version=0, batch=0, published_at=nulls, claimed_at=nulls, axis=nulls, vector=None
            )
        return stored.fillna({"published_at": stored["made_at"], "claimed_at": stored["made_at"]})

    def _load_latest_points(self, records: pd.DataFrame) -> pd.DataFrame:
        """Return, for each record, the newest stored point of its series, or nulls if there is none."""
        series = ["question", "forecaster"]
        newest_clause = """WHERE (t.source, t.question, t.forecaster, t.made_at) IN (
            SELECT CAST(? AS INTEGER), q.id, CAST(? AS INTEGER),
                (SELECT MAX(made_at) FROM forecasts WHERE source = ? AND question = q.id AND forecaster = ?)
            FROM questions q WHERE q.id IN ?) ORDER BY version"""
        columns = [*_FORECAST_KEY, *_FORECAST_VALUE_COLUMNS]
        frames = [
            self.sql.select(
                "forecasts",
                columns,
                newest_clause,
                *[self.source, forecaster] * 2,
                self._get_existing_question_ids(rows),
            )
            for forecaster, rows in records.groupby("forecaster")
        ]
        latest = pd.concat(frames).drop_duplicates(series, keep="last").astype({"made_at": "Int64"})
        return records[series].merge(latest, how="left", on=series).set_axis(records.index)

    def _select_changed_quotes(self, quotes: pd.DataFrame) -> pd.DataFrame:
        """Return the live quotes that differ from the stored ones, timestamped with the batch time."""
        quotes = quotes.drop_duplicates(["question", "forecaster"], keep="last")
        latest = self._load_latest_points(quotes)
        changed = ~compare_rows(quotes, latest, _FORECAST_VALUE_COLUMNS)
        # An unchanged price is a new forecast if its question's schedule has been edited since.
        statement = (
            "SELECT question, MAX(published_at) FROM question_versions WHERE question IN ? GROUP BY question"
        )
        edited = dict(self.sql.fetch_rows(statement, self._get_existing_question_ids(quotes)))
        edited_at = pd.array([edited.get(question) for question in quotes["question"]], dtype="Int64")
        quoted = quotes["value"].notna() | quotes["vector"].notna()
        changed |= ((latest["made_at"] < edited_at).fillna(False) & quoted).to_numpy(dtype=bool)
        self.result.counts["forecasts"]["unchanged"] += int((~changed).sum())
        timestamped: pd.DataFrame = quotes[changed].assign(
            made_at=self.batch.time, claimed_at=self.batch.time
        )
        return timestamped if self.step is None else timestamped.fillna({"step": self.step})

    def _select_newer_points(self, records: pd.DataFrame) -> pd.DataFrame:
        if records.empty:
            return records
        newer = (records["made_at"] > self._load_latest_points(records)["made_at"]).fillna(True)
        self.result.counts["forecasts"]["unchanged"] += int((~newer).sum())
        return records[newer.astype(bool)]

    def _append_rejects(self) -> None:
        cleaned = [
            (reject.reason, clean_text(reject.payload[:_MAX_PAYLOAD_LENGTH]))
            for reject in self.result.rejects
        ]
        new_rejects = {ids.hash_text(reason + payload): (reason, payload) for reason, payload in cleaned}
        if not new_rejects:
            return
        for (key,) in self.sql.fetch_rows(
            "SELECT key FROM rejects WHERE source = ? AND key IN ?", self.source, list(new_rejects)
        ):
            del new_rejects[key]
        rows = pd.DataFrame(list(new_rejects.values()), columns=["reason", "payload"])
        self.sql.insert_frame(
            "rejects", rows.assign(key=list(new_rejects), source=self.source, seen_at=self.batch.time)
        )
