"""Per-question tables that are built from a source's facts in partitions, and updated question by question.

In this module a question is identified by its id in the store, and rows are sorted by that id. The tables
therefore do not depend on how the questions were partitioned, or on the order of the partitions.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from calibd.calibration.arrays.merge import TableBuilder, merge_sorted_ranges
from calibd.calibration.arrays.table import NEVER, Array, Table
from calibd.calibration.evaluation.aggregation import QuestionRows
from calibd.calibration.model.facts import Facts, NameTables
from calibd.calibration.model.monitor import Monitor

type NamedTables = Mapping[str, Table | QuestionRows]  # each sorted by `question`
type _TableKey = tuple[str, str]  # a table's name, and the field if it is part of a `QuestionRows`


@dataclass(frozen=True)
class Aggregator(ABC):
    """Builds tables in which a question's rows depend only on that question's facts."""

    monitor: Monitor
    reads_groups: ClassVar[bool] = False  # whether rows also depend on the question's group
    reads_crowds: ClassVar[bool] = False  # whether `Facts.crowds` must be loaded

    def __post_init__(self) -> None:
        object.__setattr__(self, "monitor", self.monitor.get_aggregation_settings())

    @property
    def forecasters(self) -> tuple[str, ...]:
        """The forecasters whose forecasts must be loaded. Empty means all."""
        return self.monitor.forecasters

    @property
    def reads_time(self) -> bool:
        """Whether the tables are valid for one as-of time only. Otherwise that time is not passed in."""
        return self.monitor.correction == "hazard"

    @abstractmethod
    def build_tables(self, facts: Facts, as_of: int) -> NamedTables:
        """Return the named tables for `facts`. `as_of` is NEVER unless `reads_time` is true."""

    def aggregate(self, facts: Facts, as_of: int) -> TableSet:
        """Aggregate one partition's facts, published by `as_of`, and key the rows by the store's question
        ids.
        """
        ids = facts.questions.index.to_numpy(dtype=np.int32)
        tables = {
            (name, field): table.assign(question=ids[table.question])
            for name, output in self.build_tables(facts, as_of if self.reads_time else NEVER).items()
            for field, table in (vars(output) if isinstance(output, QuestionRows) else {"": output}).items()
        }
        return TableSet(tables, NameTables(facts.forecasters, facts.targets, facts.tag_sets))


@dataclass
class TableSet:
    """The tables of an aggregator, and the names that their integer codes refer to."""

    tables: dict[_TableKey, Table]
    names: NameTables

    @classmethod
    def empty(cls) -> Self:
        return cls(
            {}, NameTables(pd.DataFrame(columns=["key", "style", "name", "version"], dtype="str"), [], [])
        )

    def __contains__(self, name: str) -> bool:
        return any(name == table_name for table_name, _ in self.tables)

    def table(self, name: str) -> Table:
        return self.tables[name, ""]

    def rows(self, name: str) -> QuestionRows:
        return QuestionRows(
            **{field: table for (table_name, field), table in self.tables.items() if table_name == name}
        )

    def replace(self, questions: Array, parts: Iterable[TableSet]) -> None:
        """Replace the rows of `questions`, which is sorted, with the rows of `parts`."""
        added: defaultdict[_TableKey, TableBuilder] = defaultdict(TableBuilder)
        for part in parts:
            for key, table in self._merge_names(part).items():
                added[key].add(table)
        for key in {**self.tables, **added}:
            pieces = (
                [_exclude_questions(self.tables[key], questions.astype(np.int32))]
                if key in self.tables
                else []
            )
            if key in added:
                new = added.pop(key).table
                pieces.append((new, *new.runs("question").bounds))
            self.tables[key] = merge_sorted_ranges(pieces, "question")

    def _merge_names(self, part: TableSet) -> dict[_TableKey, Table]:
        """Add the names of `part`, and return its tables with forecasters and targets recoded to match."""
        existing, incoming = self.names, part.names
        new_forecasters = incoming.forecasters[~incoming.forecasters.index.isin(existing.forecasters.index)]
        forecasters = (
            pd.concat([existing.forecasters, new_forecasters])
            if len(new_forecasters)
            else existing.forecasters
        )
        targets = list(dict.fromkeys([*existing.targets, *incoming.targets]))
        self.names = NameTables(
            forecasters,
            targets,
            list(dict.fromkeys([*existing.tag_sets, *incoming.tag_sets])),
        )
        forecaster = np.append(forecasters.index.get_indexer(incoming.forecasters.index), -1).astype(np.int32)
        target = np.append(pd.Index(targets).get_indexer(pd.Index(incoming.targets)), -1).astype(np.int32)
        codes = {"forecaster": forecaster, "unit": forecaster, "target": target}
        return {
            key: table.assign(
                **{name: codes[name][table.columns[name]] for name in codes.keys() & table.columns}
            )
            for key, table in part.tables.items()
        }

    def to_builtins(self) -> dict[str, Any]:
        """Serialize to arrays and built-in types."""
        return {
            "tables": {key: table.columns for key, table in self.tables.items()},
            "names": {**vars(self.names), "forecasters": self.names.forecasters.to_dict("split")},
        }

    @classmethod
    def from_builtins(cls, state: dict[str, Any]) -> Self:
        names = {**state["names"], "forecasters": pd.DataFrame(**state["names"]["forecasters"], dtype="str")}
        return cls({key: Table(**columns) for key, columns in state["tables"].items()}, NameTables(**names))


def _exclude_questions(table: Table, questions: Array) -> tuple[Table, Array, Array]:
    """Return `table`, and the starts and ends of the row ranges that exclude `questions`."""
    first, last = (table.question.searchsorted(questions, side) for side in ("left", "right"))
    starts, ends = np.append(0, last), np.append(first, len(table))
    return table, starts[ends > starts], ends[ends > starts]
