"""When each version of a forecaster began, and how far its forecasts are from the previous version's."""

from dataclasses import dataclass
from typing import NamedTuple, override

import numpy as np
import pandas as pd

from calibd.calibration.arrays.table import NEVER, Array, Table, unpack_vectors
from calibd.calibration.evaluation.aggregator import Aggregator, NamedTables, TableSet
from calibd.calibration.model.facts import Facts
from calibd.calibration.model.kinds import KINDS


class VersionStart(NamedTuple):
    began_at: int  # when its first forecast was published
    key: str
    version: str | None  # None for the forecasts without a version


@dataclass(frozen=True)
class VersionAggregator(Aggregator):
    """Builds the tables of `VersionHistory`. The monitor only selects the forecasters."""

    @override
    def build_tables(self, facts: Facts, as_of: int) -> NamedTables:
        forecasts = facts.forecasts[~facts.forecasts.withdrawn]
        series = forecasts.runs("question", "forecaster")
        starts = forecasts.select_columns("question", "forecaster", "published_at")[series.starts]
        ordered = starts.assign(
            series=np.arange(len(starts)),
            name=pd.factorize(facts.forecasters["name"])[0][starts.forecaster],
            key_rank=facts.forecasters["key"].rank().to_numpy()[starts.forecaster],
        ).sorted_by("question", "name", "published_at", "key_rank")
        successors = np.flatnonzero(~ordered.runs("question", "name").is_start)
        later, earlier = ordered.series[successors], ordered.series[successors - 1]
        # Each version's first forecast on a question is compared with its predecessor's latest by then.
        replaced_at = np.full(len(series), NEVER)
        replaced_at[earlier] = starts.published_at[later]
        counts = series.sum(forecasts.published_at <= series.repeat_per_row(replaced_at))
        new, old = forecasts[series.starts[later]], forecasts[series.starts[earlier] + counts[earlier] - 1]
        is_comparable = new.axis == old.axis
        new, old = new[is_comparable], old[is_comparable]
        kinds, distances = _measure_distances(new, old, facts)
        moves = new.select_columns("question", "forecaster").assign(
            unit=old.forecaster, kind=kinds, distance=distances
        )
        return {"starts": starts, "moves": moves[~np.isnan(distances)]}


def _measure_distances(new: Table, old: Table, facts: Facts) -> tuple[Array, Array]:
    """Return each pair's kind and distance: in probability, or for quantiles in widths of their range."""
    kinds, distances = np.zeros(len(new), dtype=np.int8), np.abs(new.value - old.value)
    for (axis_id,), block in Table(axis=new.axis, row=np.arange(len(new)))[new.axis > 0].split("axis"):
        kind = facts.axes[axis_id]["kind"]
        a, b = unpack_vectors(new.vector[block.row]), unpack_vectors(old.vector[block.row])
        gaps = np.abs(a - b)
        kinds[block.row] = KINDS.index(kind)
        if kind == "quantile":
            widths = (np.ptp(a, axis=1) + np.ptp(b, axis=1)) / 2
            distances[block.row] = gaps.mean(axis=1) / np.where(widths > 0, widths, np.nan)
        else:
            distances[block.row] = gaps.max(axis=1) if kind == "cdf" else gaps.sum(axis=1) / 2
    return kinds, distances


class VersionHistory:
    """The versions of forecasters, from the tables of a `VersionAggregator`."""

    def __init__(self, tables: TableSet) -> None:
        starts, forecasters = tables.table("starts"), tables.names.forecasters
        began_at = np.full(len(forecasters), NEVER)
        np.minimum.at(began_at, starts.forecaster, starts.published_at)
        keys, versions = forecasters["key"].tolist(), forecasters["version"].fillna("").tolist()
        self._names = dict(zip(keys, forecasters["name"], strict=True))
        self._starts: dict[str, list[VersionStart]] = {}
        for time, key, version in sorted(zip(began_at.tolist(), keys, versions, strict=True)):
            if time < NEVER:
                self._starts.setdefault(self._names[key], []).append(VersionStart(time, key, version or None))
        self._distances = {
            (keys[new], keys[old], KINDS[kind]): rows.distance
            for (new, old, kind), rows in tables.table("moves").split("forecaster", "unit", "kind")
        }

    def list_versions(self, key: str) -> list[VersionStart]:
        """Return the versions of the forecaster of `key` that have begun, earliest first."""
        return self._starts.get(self._names.get(key, ""), [])

    def get_distances(self, key: str, other_key: str, kind: str) -> Array:
        """Return the distance between two versions' forecasts of `kind` on each question they share."""
        lookups = ((key, other_key, kind), (other_key, key, kind))
        return np.sort(np.concatenate([self._distances.get(lookup, np.zeros(0)) for lookup in lookups]))
