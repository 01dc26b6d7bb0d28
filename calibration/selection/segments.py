"""Label and filter forecasts by the segments that their question had when they were made."""

import json
from collections.abc import Callable

import numpy as np

from calibd.calibration.arrays.table import Array, Table
from calibd.calibration.model.facts import Facts
from calibd.calibration.model.monitor import Monitor
from calibd.calibration.model.reasons import ExclusionReason
from calibd.calibration.model.segments import format_segment, parse_conditions


def map_segment_sets(
    segment_codes: Array, facts: Facts, function: Callable[[dict[str, str]], object], dtype: type = object
) -> Array:
    """Return `function` of the segments that each code indexes, calling it once for each distinct set."""
    values = [function(json.loads(text)) for text in (*facts.segment_sets, "{}")]
    return np.asarray(np.array(values, dtype=dtype)[segment_codes])


def label_segments(forecasts: Table, facts: Facts, monitor: Monitor) -> Table:
    """Add `in_segment` if the monitor has `where`, and the `segment` label if it has `by`."""
    conditions = parse_conditions(monitor.where).items()

    def matches_conditions(segments: dict[str, str]) -> bool:
        return all(segments.get(name, "") == value for name, value in conditions)

    def build_label(segments: dict[str, str]) -> str:
        return format_segment(f"{name}={segments.get(name, '')}" for name in monitor.by)

    if monitor.where:
        in_segment = map_segment_sets(forecasts.segment_set, facts, matches_conditions, bool)
        forecasts = forecasts.assign(in_segment=in_segment)
    if monitor.by:
        forecasts = forecasts.assign(segment=map_segment_sets(forecasts.segment_set, facts, build_label))
    return forecasts


def exclude_other_segments(forecasts: Table) -> Table:
    """Exclude the forecasts that fail `where`. Called after sampling, so that weights equal those of `by`."""
    if "in_segment" not in forecasts.columns:
        return forecasts
    reason = np.where(forecasts.in_segment, forecasts.reason, np.int8(ExclusionReason.OTHER_SEGMENT))
    return forecasts.assign(reason=reason, weight=forecasts.weight * forecasts.in_segment)


def drop_other_segments(rows: Table) -> Table:
    """Return the forecasts or score rows that satisfy `where`."""
    if "in_segment" in rows.columns:
        return rows[rows.in_segment]
    return rows[rows.reason != ExclusionReason.OTHER_SEGMENT]


def list_segment_columns(rows: Table) -> list[str]:
    """Return the extra subject column that `rows` have under a monitor with `by`."""
    return ["segment"] if "segment" in rows.columns else []
