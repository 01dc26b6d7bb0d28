"""Breakdowns: partitions of forecasts by an attribute that was known when each forecast was made."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

import numpy as np
import pandas as pd

from calibd.calibration.arrays.hashing import hash_texts
from calibd.calibration.arrays.table import DAY, NEVER, Array, Table
from calibd.calibration.model.facts import Facts, NameTables
from calibd.calibration.selection.segments import map_segment_sets

SEGMENT_PREFIX = "segment:"  # selects a segment that has the name of a built-in breakdown
UNLABELLED = "(unlabelled)"

_LEAD_DAYS = (1, 7, 30, 90, 365)
_LEAD_LABELS = (
    f"under {_LEAD_DAYS[0]}d",
    *(f"{low}d to {high}d" for low, high in pairwise(_LEAD_DAYS)),
    f"over {_LEAD_DAYS[-1]}d",
    "no due date",
)


def split_tags(tag_set: str) -> set[str]:
    """Return the case-folded tags of the comma-separated `tag_set`."""
    return set(tag_set.casefold().split(","))


class Breakdown(Protocol):
    def compute_codes(self, forecasts: Table, facts: Facts) -> Array:
        """Return the value of the `part` column for each forecast."""

    def split(self, rows: Table, names: NameTables) -> Iterator[tuple[str, Table]]:
        """Yield each part's name with its rows."""


class LeadTimeBreakdown:
    """Partitions forecasts by lead time: the time from publication to the due date."""

    def compute_codes(self, forecasts: Table, facts: Facts) -> Array:
        lead = (forecasts.due_at - forecasts.published_at) // DAY
        unknown = forecasts.lost | (forecasts.due_at == NEVER)
        return np.asarray(
            np.where(unknown, len(_LEAD_LABELS) - 1, np.searchsorted(_LEAD_DAYS, lead, side="right"))
        )

    def split(self, rows: Table, names: NameTables) -> Iterator[tuple[str, Table]]:
        return ((_LEAD_LABELS[code], part) for (code,), part in rows.split("part"))


class TagBreakdown:
    """Partitions forecasts by tag. A forecast with several tags is in several parts."""

    def compute_codes(self, forecasts: Table, facts: Facts) -> Array:
        codes = hash_texts([*facts.tag_sets, ""])
        tags_by_version = np.append(facts.versions.tags, -1)
        tag_sets = tags_by_version[forecasts.question_version]
        return np.asarray(codes.take(tag_sets))

    def split(self, rows: Table, names: NameTables) -> Iterator[tuple[str, Table]]:
        tag_sets = dict(zip(hash_texts(texts := [*names.tag_sets, ""]).tolist(), texts, strict=True))
        indices_by_tag = defaultdict(list)
        for (code,), part in Table(part=rows.part, row=np.arange(len(rows))).split("part"):
            for tag in split_tags(tag_sets[code]):
                indices_by_tag[tag or "untagged"].append(part.row)
        return ((tag, rows[np.sort(np.concatenate(indices_by_tag[tag]))]) for tag in sorted(indices_by_tag))


@dataclass(frozen=True)
class SegmentBreakdown:
    """Partitions forecasts by the value of the segment `name`."""

    name: str

    def compute_codes(self, forecasts: Table, facts: Facts) -> Array:
        return map_segment_sets(forecasts.segment_set, facts, lambda segments: segments.get(self.name, ""))

    def split(self, rows: Table, names: NameTables | None = None) -> Iterator[tuple[str, Table]]:
        codes, values = pd.factorize(rows.part, sort=True)
        codes = codes.astype(np.min_scalar_type(len(values)))  # narrow integers get a radix sort
        for (code,), part in Table(code=codes, row=np.arange(len(rows))).split("code"):
            yield values[code] or UNLABELLED, rows[part.row]


BREAKDOWNS: frozendict[str, Breakdown] = frozendict(tag=TagBreakdown(), lead=LeadTimeBreakdown())


def get_breakdown(name: str) -> Breakdown:
    """Return the built-in breakdown `name`, or else that of the segment."""
    return BREAKDOWNS.get(name) or SegmentBreakdown(name.removeprefix(SEGMENT_PREFIX))
