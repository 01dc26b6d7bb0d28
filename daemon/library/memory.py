"""The import and the engine with which `evaluate` reports on one frame without storing its rows."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import override

import numpy as np
import pyarrow as pa

from calibd.calibration.evaluation.aggregator import Aggregator, TableSet
from calibd.calibration.model.facts import Facts
from calibd.calibration.model.reasons import ExclusionReason
from calibd.daemon.engine import allocator
from calibd.daemon.engine.engine import Engine
from calibd.daemon.engine.partitions import THREAD_COUNT
from calibd.daemon.engine.planner import Plan
from calibd.daemon.ingest import import_notes
from calibd.daemon.ingest.file_import import FileImport
from calibd.store.connection.sql import Sql
from calibd.store.forecaster_versions import load_forecasters
from calibd.store.ids import find_source_id
from calibd.store.reading.facts import View
from calibd.store.times import LATEST
from calibd.store.writing.append import IngestResult
from calibd.store.writing.memory import MemoryAppender, MemoryPage


@dataclass
class MemoryImport(FileImport):
    """Imports one table into `pages`."""

    pages: list[MemoryPage] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.create_appender = partial(MemoryAppender, self.pages)

    @override
    def _explain_result(self, sql: Sql, result: IngestResult) -> list[str]:
        questions = range(1, self.pages[-1].question_ids.stop)
        forecast_counts = np.zeros(questions.stop, dtype=np.int64)
        for page in self.pages:
            np.add.at(forecast_counts, page.get_column("forecasts", "question").to_numpy(), 1)
        sample = import_notes.sample_questions(
            questions, lambda ids, limit: bool(forecast_counts[ids].sum() > limit)
        )
        view = View(LATEST, result.batch or 0)
        reasons: Counter[ExclusionReason] = Counter()
        for page in self.pages:
            frames = page.load_facts(sql, self.source, view, questions=sample)
            reasons += import_notes.count_reasons(frames, self.source)
        is_complete = len(sample) == len(questions)
        return [
            *import_notes.explain_versions(self.source, result),
            *import_notes.describe_exclusions(self.source, Counter(), reasons, is_complete=is_complete),
        ]


@dataclass(frozen=True)
class MemoryEngine(Engine):
    """Serves one `report` query, and no other, from `pages`. Each page is a partition."""

    pages: Sequence[MemoryPage]

    @override
    def load_tables(self, plan: Plan, source: str, aggregator: Aggregator) -> TableSet:
        assert not aggregator.reads_groups, "a group may span several pages"
        with self.database.read() as sql:
            has_versions = load_forecasters(sql, find_source_id(sql, source))["version"].notna().any()

        def aggregate_page(page: MemoryPage) -> TableSet:
            with self.database.read() as sql:
                frames = page.load_facts(sql, source, plan.view, aggregator.forecasters)
            if not has_versions:  # only the description of versions loads a second set of tables
                page.release_facts()
            facts = Facts.from_frames(**frames).as_of(plan.view.as_of)
            return aggregator.aggregate(facts, plan.view.as_of)

        _release_free_memory()
        allocator.raise_mmap_threshold()
        tables = TableSet.empty()
        with ThreadPoolExecutor(THREAD_COUNT) as executor:
            parts = executor.map(aggregate_page, self.pages, buffersize=THREAD_COUNT + 1)
            tables.replace(np.zeros(0, dtype=np.int64), parts)
        _release_free_memory()
        return tables

    @override
    def describe_questions(self, questions: Sequence[int], view: View) -> dict[int, dict[str, str | None]]:
        return {
            question: page.describe_question(question, view.as_of)
            for question in questions
            for page in self.pages
            if question in page.question_ids
        }


def _release_free_memory() -> None:
    pa.default_memory_pool().release_unused()
    allocator.release_free_memory()
