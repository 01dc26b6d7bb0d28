"""The tables that every query needs besides its scores: digest checksums, and the valid filter values."""

from typing import Any

import numpy as np

from calibd.calibration.arrays.table import Table
from calibd.calibration.evaluation.aggregator import NamedTables, TableSet
from calibd.calibration.model.digest import compute_question_checksums
from calibd.calibration.model.facts import Facts

_SPEC_FIELDS = ("location", "location_name", "horizon")


def build_provenance_tables(facts: Facts) -> NamedTables:
    """Return the tables `segments`, `checksums` and `offered`, which has targets, locations and horizons."""
    versions = facts.versions
    spec_columns = {
        field: np.array([spec.get(field) for spec in (*facts.specs, {})], dtype=object)[versions.spec]
        for field in _SPEC_FIELDS
    }
    filter_values = Table(question=versions.question, target=versions.target, **spec_columns)
    labelled = versions[versions.segments >= 0]
    segment_sets = np.array(facts.segment_sets, dtype=object)[labelled.segments]
    return {
        "segments": Table(question=labelled.question, segments=segment_sets),
        "checksums": compute_question_checksums(facts),
        "offered": filter_values[(versions.target >= 0) | (versions.spec >= 0)],
    }


def get_location_names(table_set: TableSet) -> dict[str, str]:
    """Return the location names by code. `table_set` must include the provenance tables."""
    table = table_set.table("offered")
    return {code: name for code, name in zip(table.location, table.location_name, strict=True) if name}


def get_filter_values(table_set: TableSet, field: str) -> set[Any]:
    """Return the values of `field`: target, location or horizon. `table_set` must have provenance tables."""
    values = set(table_set.table("offered").columns[field].tolist())
    return {table_set.names.targets[code] for code in values - {-1}} if field == "target" else values - {None}
