"""Find what changed in a query since the last poll, from a column that grows with each new row.

Rows past the last cursor value are new. But an outcome may be written into an old row without changing that
column, and a slow transaction may commit a smaller value. So the database also counts the rows and outcomes
in each range of values that is recent or has open questions, and a range whose counts grew is read again.
"""

from collections.abc import Callable, Sequence
from datetime import date, datetime
from decimal import Decimal
from typing import Any, NamedTuple

import sqlalchemy as sa

from calibd.connectors.base import SourceError
from calibd.connectors.sql.query import Condition, Query

RANGE_ROWS = 1000
MAX_RANGES = 100
_RECENT_RANGE_COUNT = 5
_OPEN_WORDS = ("", "open", "pending", "unresolved", "unknown", "tbd", "n/a", "na", "nan")
_PARSERS: dict[str, Callable[[str], Any]] = {
    **{parser.__name__: parser for parser in (int, float, str, Decimal)},
    "datetime": datetime.fromisoformat,
    "date": date.fromisoformat,
}


class CursorRange(NamedTuple):
    after: Any  # exclusive; None for the first range
    until: Any
    row_count: int = 0
    outcome_count: int = 0


class ChangeTracker:
    def __init__(self, query: Query, column: str) -> None:
        self._query = query
        self._rows = query.create_subquery()
        self._cursor = self._rows.c[column]
        self._has_outcome: Condition = sa.true()
        if outcome := query.get_column_name("outcome"):
            words = [*_OPEN_WORDS, *map(str.lower, query.options.outcomes.get("open", ()))]
            self._has_outcome = sa.func.lower(sa.cast(self._rows.c[outcome], sa.Text)).not_in(words)

    def find_changes(self, state: list[Any] | None) -> tuple[list[Condition] | None, list[Any]]:
        """Return the conditions that select the changed questions' rows (None for all), and the next state.

        The counts are taken before the rows are read, so a write in between is found by the next poll.
        """
        known = [_decode_range(*entry) for entry in state or ()]
        last = known[-1].until if known else None
        counted = self._count_rows([*known, *self._split_new_rows(last)])
        changes: list[Condition] = [self._cursor.is_(None)] if self._has_null_cursor() else []
        for before, after in zip(known, counted, strict=False):
            if after.row_count > before.row_count:
                changes.append(self._select_range(after))
            elif after.outcome_count > before.outcome_count:
                changes.append(self._select_range(after) & self._has_outcome)
        if len(counted) > len(known):
            changes.append(self._select_range(CursorRange(last, counted[-1].until)))
        next_state = [_encode_range(entry) for entry in _prune_ranges(counted)]
        return None if state is None else self._select_questions(changes), next_state

    def _select_range(self, cursor_range: CursorRange) -> Condition:
        is_within: Condition = self._cursor <= cursor_range.until
        return is_within if cursor_range.after is None else is_within & (self._cursor > cursor_range.after)

    def _has_null_cursor(self) -> bool:
        return bool(
            self._query.session.fetch_rows(sa.select(self._cursor).where(self._cursor.is_(None)).limit(1))
        )

    def _split_new_rows(self, last: Any) -> list[CursorRange]:
        session = self._query.session
        is_new = self._cursor.is_not(None) if last is None else self._cursor > last
        ((row_count,),) = session.fetch_rows(sa.select(sa.func.count(self._cursor)).where(is_new))
        if not row_count:
            return []
        range_count = min(row_count // RANGE_ROWS + 1, MAX_RANGES // 2)
        tile = sa.func.ntile(sa.literal_column(str(range_count))).over(order_by=self._cursor)
        tiles = sa.select(self._cursor.label("value"), tile.label("tile")).where(is_new).subquery()
        statement = sa.select(sa.func.max(tiles.c.value)).group_by(tiles.c.tile).order_by(tiles.c.tile)
        ends = list(dict.fromkeys(end for (end,) in session.fetch_rows(statement)))
        if unsupported := {type(end).__name__ for end in ends} - _PARSERS.keys():
            raise SourceError(
                f"cursor_column holds {min(unsupported)} values. Choose a number, time or text that grows."
            )
        return [CursorRange(after, until) for after, until in zip([last, *ends], ends, strict=False)]

    def _count_rows(self, ranges: Sequence[CursorRange]) -> list[CursorRange]:
        if not ranges:
            return []
        range_index = sa.case(*((self._cursor <= entry.until, index) for index, entry in enumerate(ranges)))
        outcome = sa.case((self._has_outcome, 1))
        rows = sa.select(range_index.label("range_index"), outcome.label("outcome"))
        indexed = rows.where(sa.or_(*map(self._select_range, _join_adjacent(ranges)))).subquery()
        statement = sa.select(indexed.c.range_index, sa.func.count(), sa.func.count(indexed.c.outcome))
        counts = {
            index: pair
            for index, *pair in self._query.session.fetch_rows(statement.group_by(indexed.c.range_index))
        }
        return [
            CursorRange(entry.after, entry.until, *counts.get(index, (0, 0)))
            for index, entry in enumerate(ranges)
        ]

    def _select_questions(self, changes: list[Condition]) -> list[Condition]:
        """Select all rows of the changed questions, since one forecast may span several rows."""
        if not changes:
            return []
        name = self._query.get_column_name("question")
        if name is None:
            raise SourceError("cursor_column needs a column for question. Add one to the query.")
        question = self._query.rows.c[name]
        changed = sa.select(self._rows.c[name]).where(sa.or_(*changes))
        has_unnamed_row = self._query.session.fetch_rows(changed.where(self._rows.c[name].is_(None)).limit(1))
        return [question.in_(changed), *([question.is_(None)] if has_unnamed_row else [])]


def _join_adjacent(ranges: Sequence[CursorRange]) -> list[CursorRange]:
    joined = [ranges[0]]
    for entry in ranges[1:]:
        joined[-1:] = (
            [_merge_ranges(joined[-1], entry)] if entry.after == joined[-1].until else [joined[-1], entry]
        )
    return joined


def _merge_ranges(first: CursorRange, second: CursorRange) -> CursorRange:
    return CursorRange(
        first.after,
        second.until,
        first.row_count + second.row_count,
        first.outcome_count + second.outcome_count,
    )


def _prune_ranges(ranges: list[CursorRange]) -> list[CursorRange]:
    """Keep the ranges that are recent or have open rows, merging the smallest beyond `MAX_RANGES`."""
    older, recent = ranges[:-_RECENT_RANGE_COUNT], ranges[-_RECENT_RANGE_COUNT:]
    kept = [entry for entry in older if entry.outcome_count < entry.row_count] + recent
    while len(kept) > MAX_RANGES:
        index = min(range(len(kept) - 1), key=lambda first: kept[first].row_count + kept[first + 1].row_count)
        kept[index : index + 2] = [_merge_ranges(kept[index], kept[index + 1])]
    return kept


def _encode_range(entry: CursorRange) -> list[Any]:
    bounds = [None if bound is None else [type(bound).__name__, str(bound)] for bound in entry[:2]]
    return [*bounds, entry.row_count, entry.outcome_count]


def _decode_range(after: Any, until: Any, row_count: int, outcome_count: int) -> CursorRange:
    after, until = (bound and _PARSERS[bound[0]](bound[1]) for bound in (after, until))
    return CursorRange(after, until, row_count, outcome_count)
