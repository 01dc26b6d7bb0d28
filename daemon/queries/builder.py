"""Load a plan's sources one at a time, and collect the digest and the notes of the response."""

from collections.abc import Callable, Iterable, Iterator

from calibd.calibration.arrays.table import Table
from calibd.calibration.evaluation.aggregator import Aggregator, TableSet
from calibd.calibration.evaluation.provenance import get_filter_values
from calibd.calibration.model.digest import compute_digest, compute_sweep_checksum
from calibd.calibration.model.forecasters import get_versions
from calibd.calibration.model.monitor import Monitor, Scale
from calibd.calibration.selection.breakdowns import split_tags
from calibd.calibration.selection.ensembles import match_forecasters
from calibd.daemon.config.models import Config
from calibd.daemon.engine.engine import Engine, SourceTables
from calibd.daemon.engine.planner import Plan
from calibd.daemon.queries.models.response_types import DigestHeader, EnsembleJson
from calibd.daemon.queries.responses import create_question_describer, serialize_ensemble, serialize_view
from calibd.daemon.queries.segments import collect_segment_values, iter_unmatched_condition_notes
from calibd.store.reading.facts import load_sweeps


class ResponseBuilder:
    """The state of one response: `notes` and the digest grow as `iter_sources` is consumed."""

    def __init__(self, engine: Engine, plan: Plan) -> None:
        self.as_of = plan.view.as_of
        self.notes = list(plan.notes)
        self.describer = create_question_describer(engine, plan.view)
        self._engine, self.plan = engine, plan
        self._checksums: list[tuple[str, int]] = []
        self._segment_names: set[str] = set()
        self._hub_sources: set[str] = set()
        self._versions: dict[str | None, dict[str | None, str]] = {}

    def iter_sources(self, create_aggregator: Callable[[Monitor], Aggregator]) -> Iterator[SourceTables]:
        """Yield each source's tables. The aggregator must produce the provenance tables too."""
        for source, monitor in self.plan.monitors.items():
            tables = self._engine.load_tables(self.plan, source, create_aggregator(monitor))
            self.add_checksums(source, source, tables.table("checksums"))
            self.notes += _iter_unmatched_notes(self._engine.config, source, monitor, tables)
            segment_values = collect_segment_values(tables)
            self._segment_names.update(segment_values)
            self.notes += iter_unmatched_condition_notes(source, monitor.where, segment_values)
            if (tables.names.forecasters["style"] == "round").any():
                self._hub_sources.add(source)
            self._versions[source] = get_versions(tables.names.forecasters)
            yield SourceTables(source, monitor, tables)

    def note_unused_scale(self, scale: Scale | None, result_kinds: Iterable[str]) -> None:
        """Add a note if the requested `scale` applies to none of the results."""
        if scale == "log" and {"quantile", "sample", "mean", "median"}.isdisjoint(result_kinds):
            self.notes.append("The log scale applies to quantile forecasts, and there are none here.")

    def get_version(self, source: str | None, forecaster: str | None) -> str | None:
        """Return the version of `forecaster`, a key in a source that `iter_sources` yielded."""
        return self._versions.get(source, {}).get(forecaster)

    def get_ensemble(self, source: str | None, forecaster: str | None) -> EnsembleJson | None:
        """Return the definition, if `forecaster` is an ensemble of a source that `iter_sources` yielded."""
        if forecaster is None or not (settings := self._engine.config.ensembles.get(forecaster)):
            return None
        is_hub = source in self._hub_sources
        return serialize_ensemble(forecaster, settings, is_hub=is_hub) if settings.source == source else None

    def add_checksums(self, name: str, source: str, checksums: Table) -> None:
        """Add the `checksums` of facts of `source`, and all its sweeps, to the digest under `name`."""
        with self._engine.database.read() as sql:
            sweeps_checksum = compute_sweep_checksum(load_sweeps(sql, source, self.plan.view))
        self._checksums.append((name, int(checksums.checksum.sum()) + sweeps_checksum))

    def build_header(self) -> DigestHeader:
        """Return the view, digest and notes. Call it after the last source has been loaded."""
        view = serialize_view(self.plan.view)
        header: DigestHeader = {
            "as_of": view["as_of"],
            "recorded_by": view["recorded_by"],
            "digest": compute_digest(self._checksums),
            "notes": self.notes,
        }
        if self._segment_names:
            header["segment_names"] = sorted(self._segment_names)
        return header


def _iter_unmatched_notes(config: Config, source: str, monitor: Monitor, tables: TableSet) -> Iterator[str]:
    """Yield a note for each filter value and ensemble member that matches nothing, as a typo would."""
    filters = {"target": monitor.targets, "location": monitor.locations, "horizon": monitor.horizons}
    for noun, requested_values in filters.items():
        known_values = get_filter_values(tables, noun) if requested_values else set()
        listing = ", ".join(sorted(map(repr, known_values))[:20]) or "none"
        for value in requested_values:
            if value not in known_values:
                yield f"{source} has no {noun} {value!r}; it has {listing}."
    if monitor.tags:
        tags = set().union(*map(split_tags, tables.names.tag_sets))
        yield from (f"{source} has no tag {tag!r}." for tag in monitor.tags if tag.casefold() not in tags)
    if monitor.include_late and (tables.names.forecasters["style"] == "price").any():
        yield f"{source} has prices, and late prices are never included."
    forecasters = tables.names.forecasters["key"].tolist()
    for name, settings in config.ensembles.items():
        if settings.source == source and name in forecasters:
            for pattern in (*settings.members, *(settings.exclude or ())):
                if not match_forecasters(tables.names.forecasters, [pattern]).any():
                    yield (
                        f"The ensemble {name} names {pattern!r}, but no forecaster in {source} matches that."
                    )
