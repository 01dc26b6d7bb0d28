"""Resolve each side of a comparison to stored forecasters, and load their forecasts."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from calibd.calibration.arrays.table import Array, Table, concatenate
from calibd.calibration.comparison.pairing import build_candidates
from calibd.calibration.model.digest import compute_question_checksums
from calibd.calibration.model.facts import Facts
from calibd.calibration.model.forecasters import mark_selected_forecasters
from calibd.calibration.model.monitor import Monitor
from calibd.daemon.engine.engine import Engine
from calibd.daemon.engine.partitions import map_partitions
from calibd.daemon.engine.planner import Plan, require_known_name
from calibd.daemon.errors import UserError
from calibd.daemon.queries.builder import ResponseBuilder
from calibd.store.forecaster_versions import load_forecasters
from calibd.store.ids import find_source_id, list_source_names

MAX_SUGGESTIONS = 500
CROWD = "crowd"  # selects every source's price, unless a forecaster has this name


@dataclass(frozen=True)
class Side:
    name: str
    keys_by_source: dict[str, tuple[str, ...]]
    is_crowd: bool


def load_comparable_forecasters(engine: Engine) -> pd.DataFrame:
    """Return the `source`, `key`, `name` and `style` of every stored forecaster and ensemble."""
    with engine.database.read() as sql:
        sources = list_source_names(sql)
        rows = [
            (source, *row)
            for source in sources
            for row in load_forecasters(sql, find_source_id(sql, source))[["key", "name", "style"]].to_numpy()
        ]
    ensembles = engine.config.ensembles.items()
    rows += [(item.source, name, name, "ensemble") for name, item in ensembles if item.source in sources]
    return pd.DataFrame(rows, columns=["source", "key", "name", "style"], dtype="str")


def suggest_names(engine: Engine, sources: Collection[str]) -> list[str]:
    """Return names for a side, from `sources` or from all if it is empty: versions first."""
    forecasters = load_comparable_forecasters(engine)
    crowd = [CROWD] if (forecasters["style"] == "price").any() else []
    rows = forecasters[forecasters["source"].isin(sources)] if sources else forecasters
    versions = sorted(rows["key"][rows["key"] != rows["name"]])
    return list(dict.fromkeys([*versions, *crowd, *sorted(rows["name"])]))[:MAX_SUGGESTIONS]


def resolve_sides(engine: Engine, plan: Plan, names: tuple[str, str]) -> tuple[Side, Side]:
    """Return the two sides, which share no forecaster, or raise `UserError`."""
    forecasters = load_comparable_forecasters(engine)
    first, second = (_match_forecasters(forecasters, name, plan.monitors) for name in names)
    if not (first["source"].isin(plan.monitors).any() or second["source"].isin(plan.monitors).any()):
        raise UserError(f"neither {names[0]!r} nor {names[1]!r} is in {', '.join(plan.monitors)}")
    first, second = _choose_source(first, second, names[0]), _choose_source(second, first, names[1])
    if first.index.equals(second.index):
        raise UserError(f"{names[0]!r} and {names[1]!r} are the same forecaster; name two, or two versions")
    sides = []
    for name, own, other in ((names[0], first, second), (names[1], second, first)):
        if other.index.isin(own.index).all():  # NAME against NAME@VERSION
            own = own.drop(other.index)
            is_unversioned = own["key"] == own["name"]
            own = own[is_unversioned] if is_unversioned.any() else own
        keys_by_source = {str(source): tuple(sorted(rows["key"])) for source, rows in own.groupby("source")}
        sides.append(Side(name, keys_by_source, bool((own["style"] == "price").all())))
    return sides[0], sides[1]


def _match_forecasters(
    forecasters: pd.DataFrame, name: str, preferred_sources: Collection[str]
) -> pd.DataFrame:
    """Return the rows that `name` selects, as NAME[@VERSION], SOURCE/NAME[@VERSION] or the crowd."""
    source, _, selector = name.partition("/")
    is_price = (forecasters["style"] == "price").to_numpy()
    is_in_source = (forecasters["source"] == source).to_numpy()
    masks = (
        mark_selected_forecasters(forecasters, [name]),
        is_in_source & mark_selected_forecasters(forecasters, [selector]),
        is_price & ((name == CROWD) | (is_in_source & (selector == CROWD))),
    )
    matches = next((forecasters[mask] for mask in masks if mask.any()), forecasters[:0])
    if matches.empty:
        if name == CROWD:
            raise UserError("no source has a crowd's prices; name a forecaster")
        require_known_name("forecaster", name, sorted({*forecasters["key"], *forecasters["name"]}))
    is_preferred = matches["source"].isin(preferred_sources)
    return matches[is_preferred] if is_preferred.any() else matches


def _choose_source(matches: pd.DataFrame, other: pd.DataFrame, name: str) -> pd.DataFrame:
    """Return the `matches` in one source: the `other` side's if several have `name`. Crowds all stay."""
    if matches["source"].nunique() == 1 or (matches["style"] == "price").all():
        return matches
    shared = matches[matches["source"].isin(other["source"])]
    if shared["source"].nunique() != 1:
        options = " or ".join(f"{source}/{name}" for source in matches["source"].unique())
        raise UserError(f"several sources have a forecaster {name!r}; write {options}, or give --source")
    return shared


def load_candidates(
    engine: Engine,
    builder: ResponseBuilder,
    plan: Plan,
    side: Side,
    monitor: Monitor,
    questions: Array | None = None,
) -> Table:
    """Return the forecasts of `side`, on the store's `questions` or on all, and add them to the digest."""
    tables = []
    for source, keys in side.keys_by_source.items():
        transform = partial(_process_partition, keys=keys, monitor=monitor)
        if questions is None:
            side_plan = replace(plan, monitors={source: replace(monitor, forecasters=keys)})
            partitions = list(engine.iter_facts(side_plan, source, transform))
        else:
            read_facts = partial(engine.load_facts, plan, source, keys)
            partitions = list(
                map_partitions(np.unique(questions), np.unique(questions), read_facts, transform)
            )
        tables += [candidates for candidates, _ in partitions]
        builder.add_checksums(f"{source}/{side.name}", source, concatenate([sums for _, sums in partitions]))
    return concatenate(tables)


def _process_partition(facts: Facts, keys: tuple[str, ...], monitor: Monitor) -> tuple[Table, Table]:
    return build_candidates(facts, keys, monitor), compute_question_checksums(facts)
