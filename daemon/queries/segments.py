"""Check the segment names and values of a request against those that are stored."""

import json
from collections import defaultdict
from collections.abc import Container, Iterator
from difflib import get_close_matches

import pandas as pd

from calibd.calibration.evaluation.aggregator import TableSet
from calibd.calibration.model.segments import parse_conditions
from calibd.calibration.selection.breakdowns import SEGMENT_PREFIX
from calibd.daemon.engine.engine import Engine
from calibd.daemon.engine.planner import require_segment_name

_MAX_LISTED_VALUES = 20


def check_breakdown(engine: Engine, by: str | None, built_in: Container[str], hint: str) -> None:
    """Raise `UserError`, ending with `hint`, unless `by` is None, `built_in` or a stored segment name."""
    if by is not None and by not in built_in:
        with engine.database.read() as sql:
            require_segment_name(sql, "--by", by.removeprefix(SEGMENT_PREFIX), hint)


def collect_segment_values(tables: TableSet) -> dict[str, set[str]]:
    """Return the values of each segment name. `tables` must include the provenance tables."""
    values = defaultdict(set)
    for text in pd.unique(tables.table("segments").segments):
        for name, value in json.loads(text).items():
            values[name].add(value)
    return dict(values)


def iter_unmatched_condition_notes(
    source: str, conditions: tuple[str, ...], known_values: dict[str, set[str]]
) -> Iterator[str]:
    """Yield a note for each of `conditions` that no question of `source` satisfies."""
    for name, value in parse_conditions(conditions).items():
        if name not in known_values:
            yield f"{source} has no segment {name!r} in this view."
        elif value and value not in known_values[name]:
            candidates = sorted(known_values[name])
            suggestions = get_close_matches(value, candidates) or candidates[:_MAX_LISTED_VALUES]
            yield f"{source} has no {name} {value!r}; try {', '.join(map(repr, suggestions))}."
