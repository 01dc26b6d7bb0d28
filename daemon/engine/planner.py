"""Resolve a query to the view and the monitors that answer it."""

from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Annotated

from pydantic import AfterValidator

from calibd.calibration.model.monitor import Monitor
from calibd.calibration.model.segments import parse_conditions
from calibd.connectors.base import Settings
from calibd.daemon.config.models import Config
from calibd.daemon.config.monitors import Selection, Time
from calibd.daemon.errors import UserError
from calibd.store.batches import get_batch, get_batch_at_time, get_last_batch
from calibd.store.connection.database import Database
from calibd.store.connection.sql import Sql
from calibd.store.ids import list_source_names
from calibd.store.reading.facts import View
from calibd.store.reading.forecasters import list_forecaster_selectors
from calibd.store.reading.segments import has_segment_name, sample_segment_names
from calibd.store.times import format_iso_time, parse_time
from calibd.store.writing.clock_errors import get_present_time


def _validate_batch_or_time(text: str) -> str:
    if not text.isdecimal() or len(text) > 18:
        parse_time(text)
    return text


class Query(Settings):
    """The parsed part of a request that the engine needs: the view and the selection of forecasts."""

    sources: tuple[str, ...] = ()
    monitor: str | None = None
    as_of: Time | None = None
    recorded_by: Annotated[str, AfterValidator(_validate_batch_or_time)] | None = None
    selection: Selection = Selection()

    def is_present(self, now: int) -> bool:
        """Return whether the query names no view, or only an `as_of` that is later than `now`."""
        return self.recorded_by is None and (self.as_of is None or self.as_of > now)


@dataclass(frozen=True)
class Plan:
    """The view and the monitors that a query resolves to, with notes for the response."""

    view: View
    monitors: dict[str, Monitor]  # by source
    notes: list[str]


def get_present_view(sql: Sql, now: int) -> View:
    """Return the view of every stored fact, even if the clock stepped back, unless batches are misdated."""
    return View(get_present_time(sql, now), get_last_batch(sql).number)


def build_plan(database: Database, config: Config, query: Query, now: int) -> Plan:
    with database.read() as sql:
        view, notes = resolve_view(sql, query, now)
        stored_sources = list_source_names(sql)
        monitors = _select_monitors(config, query, stored_sources)
        notes += [
            f"The ensemble {name} is drawn from {ensemble.source!r}, but nothing is stored under that name."
            for name, ensemble in config.ensembles.items()
            if ensemble.source not in stored_sources
        ]
        for name in parse_conditions(query.selection.where or ()):
            require_segment_name(sql, "--where", name)
        if query.selection.forecasters:
            known_names = list_forecaster_selectors(sql, list(monitors))
            known_names += [
                name for name, ensemble in config.ensembles.items() if ensemble.source in monitors
            ]
            for name in query.selection.forecasters:
                require_known_name("forecaster", name, known_names)
    return Plan(view, monitors, notes)


def require_known_name(noun: str, name: str, known_names: list[str]) -> None:
    """Raise `UserError`, with suggestions, unless `name` is in `known_names`."""
    if name not in known_names:
        suggestions = get_close_matches(name, known_names, n=3) or sorted(known_names)[:10]
        hint = f"try {', '.join(map(repr, suggestions))}" if suggestions else "none is stored yet"
        raise UserError(f"there is no {noun} {name!r}; {hint}")


def require_segment_name(sql: Sql, option: str, name: str, hint: str = "") -> None:
    """Raise `UserError`, with suggestions and `hint`, unless a stored question has the segment `name`."""
    if not has_segment_name(sql, name):
        names = sample_segment_names(sql)
        remedy = (
            f"try {', '.join(map(repr, get_close_matches(name, names) or names[:20]))}"
            if names
            else "none is stored yet, so import or push some"
        )
        raise UserError(f"{option}: there is no segment {name!r}; {remedy}{hint}")


def resolve_view(sql: Sql, query: Query, now: int) -> tuple[View, list[str]]:
    """Return the view of `query` and its notes. An `as_of` in the future is replaced by the present."""
    present, notes = get_present_view(sql, now), []
    if query.recorded_by is None:
        batch, time = present.batch, present.as_of
        if time < get_last_batch(sql).time:
            notes.append(
                "The latest batches were stored under a clock that ran ahead, and the facts that it stamped "
                "are hidden until the next `calibd run` or import. `calibd status` names the batches."
            )
    elif query.recorded_by.isdecimal():
        batch, time = get_batch(sql, int(query.recorded_by))
    else:
        time = parse_time(query.recorded_by)
        batch = get_batch_at_time(sql, time).number
        if batch == present.batch:
            notes.append(
                f"A later batch may yet fall before that time; to cite this view, name batch {batch}."
            )
    as_of = time if query.as_of is None else query.as_of
    # A view pinned to a batch stays valid up to that batch's time, even if its clock ran ahead.
    pinned_until = get_batch(sql, batch).time if batch and query.recorded_by else present.as_of
    if as_of > max(present.as_of, pinned_until):
        notes.append(f"{format_iso_time(as_of)} is in the future, so it is treated as now.")
        as_of = present.as_of
    return View(as_of, batch), notes


def _select_monitors(config: Config, query: Query, stored_sources: list[str]) -> dict[str, Monitor]:
    """Return the monitor of each selected source, with the query's selection applied."""
    if query.monitor is not None and query.monitor in config.monitors:
        monitor_names = {config.monitors[query.monitor].source or query.monitor: query.monitor}
    elif query.monitor is not None:
        require_known_name("monitor", query.monitor, [*config.monitors, *stored_sources])
        monitor_names = {query.monitor: query.monitor}
    else:
        monitor_names = {source: source for source in query.sources or stored_sources}
    for source in (*monitor_names, *query.sources):
        require_known_name("source", source, stored_sources)
        if source not in monitor_names:
            raise UserError(
                f"the monitor {query.monitor!r} watches the source {next(iter(monitor_names))!r}, "
                f"not {source!r}; remove --source or --monitor"
            )
    # A monitor's `by` splits only what is alerted on; queries have their own breakdowns.
    return {
        source: replace(query.selection.apply_to(config.get_monitors(source)[name].monitor), by=())
        for source, name in monitor_names.items()
    }
