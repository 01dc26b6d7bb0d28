"""The one way from the store to the facts and tables that queries, exports and the daemon evaluate."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

from calibd.calibration.evaluation.aggregator import Aggregator, TableSet
from calibd.calibration.model.facts import Facts
from calibd.calibration.model.monitor import Monitor
from calibd.daemon.config.models import Config
from calibd.daemon.engine.incremental import IncrementalLoader
from calibd.daemon.engine.partitions import map_partitions
from calibd.daemon.engine.planner import Plan, Query, build_plan
from calibd.daemon.engine.reader import SourceReader
from calibd.store.connection.database import Database
from calibd.store.reading.facts import View, describe_questions, list_changed_questions


class SourceTables(NamedTuple):
    """The tables of one source, with the monitor that they were aggregated for."""

    source: str
    monitor: Monitor
    tables: TableSet


class SupportsQuery(Protocol):
    """A request, as the engine sees it."""

    def to_query(self) -> Query: ...


@dataclass(frozen=True)
class Engine:
    """Reads the facts of `database` as of a plan's view, with the ensembles and the cache of `config`."""

    database: Database
    config: Config

    def plan(self, request: SupportsQuery, now: int) -> Plan:
        """Return the view and the monitors that `request` selects, or raise `UserError`."""
        return build_plan(self.database, self.config, request.to_query(), now)

    def load_tables(self, plan: Plan, source: str, aggregator: Aggregator) -> TableSet:
        """Return the per-question tables that `aggregator` builds from the facts of `source`."""
        loader = self.create_loader(source, aggregator)
        loader.load_view(plan.view)
        return loader.table_set

    def describe_questions(self, questions: Sequence[int], view: View) -> dict[int, dict[str, str | None]]:
        """Return each question's key, title and link as of `view`, by question id."""
        with self.database.read() as sql:
            return describe_questions(sql, questions, view)

    def create_loader(self, source: str, aggregator: Aggregator) -> IncrementalLoader:
        """Return a loader that keeps the tables of `aggregator` from one view to the next."""
        return IncrementalLoader(self.database, self.config, source, aggregator)

    def iter_facts[T](self, plan: Plan, source: str, transform: Callable[[Facts], T]) -> Iterator[T]:
        """Yield `transform(facts)` for each partition of the questions of `source`, in order.

        The facts are those of the plan's forecasters. `transform` runs on worker threads.
        """
        reader = SourceReader(self.database, self.config, source, plan.monitors[source].forecasters)
        with self.database.read() as sql:
            questions, is_partitionable = list_changed_questions(sql, source, 0), reader.is_partitionable(sql)
        groups = questions * is_partitionable  # all zero keeps every question in one partition
        return map_partitions(questions, groups, partial(reader.read, plan.view), transform)

    def load_facts(
        self,
        plan: Plan,
        source: str,
        forecasters: tuple[str, ...] = (),
        questions: Sequence[int] | None = None,
    ) -> Facts:
        """Return the facts of `source` unpartitioned: by default, of every forecaster and question id."""
        return SourceReader(self.database, self.config, source, forecasters).read(plan.view, questions)
