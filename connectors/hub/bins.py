"""The legacy FluSight layout: probabilities for bins of weeks and of percentages."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, override

import numpy as np

from calibd.connectors.hub.layout import Layout, TruthFiles, Vectors, expand_to_options
from calibd.connectors.hub.observations import NO_DAY, Observations, ObservationSubject
from calibd.connectors.hub.tables import (
    ArrowTable,
    FloatArray,
    InvalidFile,
    is_missing,
    normalize_name,
    parse_day,
    require_columns,
)
from calibd.connectors.hub.tasks import SubmissionWindow, Task, build_window, format_season, get_season_year
from calibd.connectors.json_fields import InvalidRecord, SkipRecord
from calibd.store.records import build_options_axis, to_json

FORECAST_PATH = re.compile(r"(20\d\d)-20\d\d/[^/]+/EW(\d\d?)(?!\d)[^/]*\.csv", re.IGNORECASE)
_TRUTH_PATH = re.compile(r"(?:[^/]+/)?target-(20\d\d)-?20\d\d\.csv")
_ONSET, _PEAK_WEEK = "Season onset", "Season peak week"
_HORIZONS = {f"{weeks} wk ahead": weeks for weeks in (1, 2, 3, 4)}
_TARGETS = {name.lower(): name for name in (*_HORIZONS, _ONSET, _PEAK_WEEK, "Season peak percentage")}
_FIRST_WEEK, _LAST_WEEK = 40, 20
_LAST_BIN_START = 130  # in tenths of a percent


class LegacyFluSight(Layout):
    name = "legacy FluSight"
    expected_truth = "scores/target-20172018.csv, or the like for each season"

    @override
    def is_forecast(self, path: str) -> bool:
        return bool(FORECAST_PATH.fullmatch(path))

    @override
    def select_forecast_rows(self, path: str, table: ArrowTable) -> tuple[ArrowTable, str]:
        """Use only the week in the file name, because its date is often wrong."""
        match = FORECAST_PATH.fullmatch(path)
        assert match
        names = ["location", "target", "type", "value"]
        require_columns(table, *names, "bin_start_incl")
        rows = table.select([*names, "bin_start_incl"]).rename_columns([*names, "output_type_id"])
        return rows, f"{match[1]} {match[2]}"

    @override
    def parse_task(self, cells: Mapping[str, str], context: str) -> Task:
        if (kind := cells["type"].lower()) != "bin":
            raise SkipRecord("output type point" if kind == "point" else "unknown output type")
        year, week = map(int, context.split())
        return _build_task(cells["target"], cells["location"], year, week)

    @override
    def get_window(self, task: Task) -> SubmissionWindow:
        """A week's data was published on the next Friday, and forecasts were due on the Monday after."""
        return build_window(task.round + 3, task.round + 9, "America/New_York")

    @override
    def get_season_end(self, task: Task) -> int:
        return get_week_end(get_season_year(task.round), _LAST_WEEK)

    @override
    def get_scoring_rules(self, task: Task) -> dict[str, Any]:
        year = get_season_year(task.round)
        is_narrow = task.target in (_ONSET, _PEAK_WEEK) or year < 2016
        window_radius = 0 if year >= 2019 else 1 if is_narrow else 5
        return {"window": window_radius, "none": "none" if task.target == _ONSET else None}

    @override
    def build_option_vectors(self, task: Task, names: Sequence[str], values: FloatArray) -> Iterator[Vectors]:
        """A forecast that violates the rules is scored as wrong, so it gets probability 1 on "invalid"."""
        options = _list_bins(task.target, get_season_year(task.round))
        names = [name.lower() for name in names]
        if unknown_names := set(names) - set(options):
            raise InvalidFile("a bin is not one of the season's", min(unknown_names))
        if len(set(names)) < len(names):
            raise InvalidRecord("a level or category has two values")
        values = expand_to_options(names, values, options)
        totals = values.sum(axis=1, keepdims=True)
        is_valid = (totals[:, 0] > 0.9) & (totals[:, 0] < 1.1) & (values >= 0).all(axis=1)
        scaled = values[is_valid] / np.where(abs(totals[is_valid] - 1) > 1e-8, totals[is_valid], 1)
        yield build_options_axis(options, ordered=True), np.minimum(scaled, 1), is_valid
        options = [*options, "invalid"]
        invalid_vectors = expand_to_options(["invalid"], np.ones(((~is_valid).sum(), 1)), options)
        yield build_options_axis(options, ordered=True), invalid_vectors, ~is_valid

    @override
    def find_truth_files(self, paths: Collection[str], versions: Mapping[str, int]) -> list[TruthFiles]:
        return [TruthFiles(path, [path]) for path in sorted(paths) if _TRUTH_PATH.fullmatch(path)]

    @override
    def parse_observations(self, name: str, path: str, table: ArrowTable) -> Observations:
        """Parse row by row: a season has a few thousand at most. Tied peak weeks have one row each."""
        match = _TRUTH_PATH.fullmatch(path)
        assert match
        year = int(match[1])
        columns = ["target", "location", "forecast_week", "bin_start_incl"]
        require_columns(table, *columns)
        winners: dict[Task, set[str]] = defaultdict(set)
        errors: dict[str, InvalidRecord] = {}  # the first for each reason
        for row in table.select(columns).to_pylist():
            target, location, week, observed = (normalize_name(cell or "") for cell in row.values())
            if is_missing(observed):
                continue
            try:
                is_weekly = target.lower() in _HORIZONS
                if is_weekly and not week.isdigit():
                    raise InvalidFile("truth has a week that is not a number", week)
                task = _build_task(target, location, year, int(week) if is_weekly else _FIRST_WEEK)
                winner = _find_bin(observed.lower(), task.target, year)
                winners[task].add(winner)
            except InvalidFile as error:
                errors.setdefault(str(error), error)
        outcomes = [
            (task, label)
            for task, bins in winners.items()
            for label in ([sorted(bins)] if task.target == _PEAK_WEEK else [[name] for name in bins])
        ]
        subjects: list[ObservationSubject] = [
            (("location", task.location), ("season", format_season(task.round)), ("target", task.target))
            for task, _ in outcomes
        ]
        day = np.array([NO_DAY if task.date is None else task.date for task, _ in outcomes], dtype=np.int64)
        labels = [to_json(label) for _, label in outcomes]
        return Observations(
            subjects, np.arange(len(day)), day, np.zeros(len(day)), labels=labels, errors=[*errors.values()]
        )


def _build_task(target: str, location: str, year: int, week: int) -> Task:
    if (name := _TARGETS.get(target.lower())) is None:
        raise InvalidFile("a target is not one of FluSight's seven", target)
    if not 1 <= week <= 53:
        raise InvalidFile("a week is outside 1 to 53", str(week))
    round_, horizon = get_week_end(year, week), _HORIZONS.get(name)
    date = None if horizon is None else round_ + 7 * horizon
    location_name = re.sub(r"^(us|hhs) ", lambda word: word[0].upper(), location.title(), flags=re.IGNORECASE)
    return Task(name, location_name, round_, horizon, date, "pmf", (("forecast_week", str(week)),))


def get_week_end(season: int, week: int) -> int:
    """Return the Saturday that ends an MMWR week. Week 1 contains 4 January."""
    january_4 = parse_day(f"{season + (week < _FIRST_WEEK)}-01-04")
    return january_4 + (2 - january_4) % 7 + 7 * (week - 1)


def _get_bin_width(season: int) -> int:
    return 5 if season < 2016 else 1


@cache
def _list_bins(target: str, season: int) -> list[str]:
    if target not in (_ONSET, _PEAK_WEEK):
        return [f"{tenths / 10:g}" for tenths in range(0, _LAST_BIN_START + 1, _get_bin_width(season))]
    last = _FIRST_WEEK + (get_week_end(season, 1) - get_week_end(season, _FIRST_WEEK)) // 7
    weeks = [str(week) for week in (*range(_FIRST_WEEK, last), *range(1, _LAST_WEEK + 1))]
    return weeks + ["none"] * (target == _ONSET)


def _find_bin(observed: str, target: str, season: int) -> str:
    if target not in (_ONSET, _PEAK_WEEK) and re.fullmatch(r"\d+(\.\d+)?", observed):
        tenths = min(round(10 * round(float(observed), 1)), _LAST_BIN_START)
        observed = f"{(tenths - tenths % _get_bin_width(season)) / 10:g}"
    if observed not in _list_bins(target, season):
        raise InvalidFile("truth has a value in none of the season's bins", f"{target}: {observed}")
    return observed
