"""The versions of forecasters in responses: when each began, and how far its forecasts moved."""

from collections.abc import Iterable

from calibd.calibration.comparison.version_changes import VersionAggregator, VersionHistory, VersionStart
from calibd.calibration.model.monitor import Monitor
from calibd.calibration.model.subject import Subject
from calibd.daemon.engine.engine import Engine
from calibd.daemon.engine.planner import Plan
from calibd.daemon.queries.models.comparison_types import VersionChangeJson, VersionStartJson
from calibd.daemon.text import format_count
from calibd.store.forecaster_versions import load_forecasters
from calibd.store.ids import find_source_id
from calibd.store.times import format_iso_date, format_iso_time


class VersionDescriber:
    """Describes the versions of the forecasters `keys` of `source`. Without versions it reads no facts."""

    def __init__(self, engine: Engine, plan: Plan, source: str, keys: Iterable[str | None]) -> None:
        with engine.database.read() as sql:
            forecasters = load_forecasters(sql, find_source_id(sql, source))
        versioned_names = set(forecasters["name"][forecasters["version"].notna()])
        names = versioned_names.intersection(forecasters["name"][forecasters["key"].isin(set(keys))])
        aggregator = VersionAggregator(Monitor(forecasters=tuple(sorted(names))))
        self._history = VersionHistory(engine.load_tables(plan, source, aggregator)) if names else None

    def list_starts(self, key: str | None) -> list[VersionStartJson]:
        """Return the starts that the charts of `key` mark: its own and its successor's."""
        _, *starts = self._get_neighbours(key)
        return [
            {"forecaster": start.key, "version": start.version, "began_at": format_iso_time(start.began_at)}
            for start in starts
            if start and start.version
        ]

    def describe_change(self, subject: Subject) -> VersionChangeJson | None:
        """Return how the version of `subject` differs from the previous one, or None without versions."""
        previous, own, following = self._get_neighbours(subject.forecaster)
        if not (self._history and own and (own.version or previous or following)):
            return None
        text, question_count, distance = f"{own.key} began on {format_iso_date(own.began_at)}", 0, None
        if previous:
            text += f", after {previous.key}, and has its own baseline and evidence"
            distances = self._history.get_distances(own.key, previous.key, subject.kind)
            if question_count := len(distances):
                distance = float(distances.mean())
                size = (
                    f"{distance:.0%} of their range"
                    if subject.kind == "quantile"
                    else f"{100 * distance:.1f} points"
                )
                shared = format_count(question_count, "shared question")
                text += f". On {shared}, its forecasts moved by {size} on average"
            else:
                text += ". The two have no comparable forecasts on a shared question"
        if following:
            text += f". {following.key} followed on {format_iso_date(following.began_at)}"
        return {
            "began_at": format_iso_time(own.began_at),
            "previous": previous.key if previous else None,
            "next": following.key if following else None,
            "shared_questions": question_count,
            "mean_move": distance,
            "text": f"{text}.",
        }

    def _get_neighbours(self, key: str | None) -> list[VersionStart | None]:
        """Return the previous version, that of `key`, and the next."""
        starts = self._history.list_versions(key) if self._history and key else []
        index = next((index for index, start in enumerate(starts) if start.key == key), None)
        return [None] * 3 if index is None else [None, *starts, None][index : index + 3]
