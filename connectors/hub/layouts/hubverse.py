"""The hubverse layout, which all current hubs use."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import PurePosixPath
from typing import override

import numpy as np
import pandas as pd
import pyarrow as pa

from calibd.connectors.hub import Source
from calibd.connectors.hub.columns import TruthColumns
from calibd.connectors.hub.config import DATE_COLUMNS, ROUND_COLUMNS, HubConfig, SubmissionDays, TargetConfig
from calibd.connectors.hub.horizons import HorizonOffset
from calibd.connectors.hub.layout import Layout, TruthFiles, Vectors, expand_to_options
from calibd.connectors.hub.layouts import flusight
from calibd.connectors.hub.observations import NO_DAY, Observations, ObservationSubject, Series
from calibd.connectors.hub.tables import (
    ArrowTable,
    FloatArray,
    IntArray,
    InvalidFile,
    encode_column,
    find_distinct_rows,
    format_day,
    get_month,
    get_month_start,
    is_missing,
    normalize_name,
    parse_day,
    parse_days,
    require_columns,
    to_float_array,
)
from calibd.connectors.hub.tasks import (
    NUMERIC_OUTPUTS,
    SubmissionWindow,
    Task,
    build_window,
    get_day_end,
    get_season_year,
)
from calibd.connectors.json_fields import InvalidRecord, SkipRecord
from calibd.store.records import build_options_axis, to_json
from calibd.store.times import DAY, LATEST

_OUTPUT_COLUMNS = ("output_type", "output_type_id", "value")
_MAX_NOTES = 5
_EXTENSION = r"\.(csv|parquet|arrow)"
_TRUTH_PATH = re.compile(rf"target-data/(time-series|oracle-output)(/(?:[^.][^/]*/)*[^./][^/]*)?{_EXTENSION}")
_ORACLE, _CONFIGURED = "oracle-output", "truth_files"  # names of series
_MAX_DEADLINE_DAYS = 7  # after the round's date; a window that ends later exists to admit late files
_MAX_WINDOW_DAYS = 366  # beyond this, the end of a window says nothing about the date of its round
_DATE = re.compile(r"\d{4}-\d\d-\d\d")


class Hubverse(Layout):
    name = "hubverse"
    has_truth_settings = True
    truth_overlaps = True
    expected_truth = "target-data/time-series.csv or oracle-output.csv (or .parquet)"

    def __init__(self, settings: Source, config: HubConfig) -> None:
        super().__init__(settings)
        self._config = config
        self._forecast_path = re.compile(
            rf"{re.escape(config.output_directory)}/[^/]+/[^./][^/]*{_EXTENSION}"
        )
        self._round_columns = list(dict.fromkeys([*config.round_columns, *ROUND_COLUMNS]))
        self._target_columns = list(dict.fromkeys([*config.target_columns, "target"]))
        # Where the truth's date column is the round's, a forecast's own date follows from its horizon.
        self._truth_date_columns = list(dict.fromkeys([config.date_column, *DATE_COLUMNS]))
        self._date_columns = [name for name in self._truth_date_columns if name not in self._round_columns]
        self._reserved_columns = {*self._date_columns, *_OUTPUT_COLUMNS, "location", "horizon"}
        self._known_columns = {
            *self._reserved_columns,
            *self._round_columns,
            *self._target_columns,
            *config.values,
        }
        self._truth_columns = TruthColumns(settings.truth_columns, self._known_columns, config.targets)
        self._last_rounds: dict[int, int] = {}  # of each season
        for round_id in sorted(config.submission_days):
            with suppress(InvalidRecord):
                self._last_rounds[get_season_year(parse_day(round_id))] = parse_day(round_id)
        if settings.truth:
            self.notes.append(
                "The setting truth applies to legacy COVID hubs. Here, use truth_files instead."
            )
        if not config.submission_days:
            self.notes.append(
                "No deadline was found in hub-config/tasks.json, so each round closes on its own date."
            )

    @override
    def is_forecast(self, path: str) -> bool:
        return bool(self._forecast_path.fullmatch(path))

    @override
    def is_unreadable_forecast(self, path: str) -> bool:
        if not path.startswith(f"{self._config.output_directory}/") or self.is_forecast(path):
            return False
        *_, model, name = path.split("/")
        return not name.startswith(".") and (bool(_DATE.match(name)) or f"-{model}." in name)

    @override
    def select_forecast_rows(self, path: str, table: ArrowTable) -> tuple[ArrowTable, str]:
        require_columns(table, *_OUTPUT_COLUMNS)
        known = [name for name in table.column_names if name in self._known_columns]
        if self._config.values and len(known) < table.num_columns:
            # An undeclared column is a task column only if it is needed to distinguish rows.
            keys = [[name for name in names if name != "value"] for names in (known, table.column_names)]
            if len({len(table.group_by(key_columns).aggregate([])) for key_columns in keys}) == 1:
                table = table.select(known)
        *_, model, name = path.split("/")
        date_match = _DATE.match(name)
        round_id = name.rpartition(f"-{model}")[0] or (
            date_match[0] if date_match else name.partition("-")[0]
        )
        return table, round_id

    @override
    def parse_task(self, cells: Mapping[str, str], context: str) -> Task:
        output = cells["output_type"].lower()
        if output not in (*NUMERIC_OUTPUTS, "pmf"):
            raise SkipRecord("unknown output type")
        task_values = self._normalize_cells(cells)
        target = self._pop_target(task_values, list(self._config.targets))
        if self._config.targets and target not in self._config.targets:
            self._add_note(
                f'tasks.json does not list the target "{target[:80]}". Its rows are stored under that name.'
            )
        extras = {"round_id": context} if context in self._config.named_rounds else {}
        submission_days = self._config.submission_days.get(context, self._config.default_submission_days)
        round_ = _pop_day(task_values, self._round_columns)
        if round_ is None:
            round_ = (
                parse_day(context)
                if submission_days.relative or _DATE.fullmatch(context)
                else _infer_round(submission_days)
            )
        horizon = _parse_horizon(task_values["horizon"]) if "horizon" in task_values else None
        date = _pop_day(task_values, self._date_columns)
        metadata = self._config.targets.get(target, TargetConfig(step=7))
        if date is None and horizon is not None and metadata.step:
            date = round_ + horizon * metadata.step
        elif date is None and horizon is not None and not metadata.is_monthly:
            self._add_note(
                f'The target "{target[:80]}" has a horizon but no target date, and tasks.json gives it no '
                "time_unit of day, week or month. Only an oracle with rounds and horizons can resolve it."
            )
        extras |= {name: value for name, value in task_values.items() if name not in self._reserved_columns}
        location = task_values.get("location", "")
        return Task(target, location, round_, horizon, date, output, tuple(sorted(extras.items())))

    def _add_note(self, note: str) -> None:
        if len(self.notes) < _MAX_NOTES and note not in self.notes:
            self.notes.append(note)

    def _get_target_month(self, task: Task) -> int | None:
        """Return the target month of a monthly task whose file has no target date, else None."""
        target = self._config.targets.get(task.target)
        if task.date is not None or task.horizon is None or not (target and target.is_monthly):
            return None
        return get_month(task.round) + task.horizon

    @override
    def get_target_date(self, task: Task) -> int | None:
        month = self._get_target_month(task)
        return task.date if month is None else get_month_start(month + 1) - 1

    @override
    def get_offset(self, task: Task) -> HorizonOffset | None:
        target = self._config.targets.get(task.target)
        if task.date is None or task.horizon is None or not target or not (target.step or target.is_monthly):
            return None
        step = target.step or 1
        offset = target.convert_day(task.date) - target.convert_day(task.round) - task.horizon * step
        return HorizonOffset(task.target, task.round, offset, step, target.offset)

    def _normalize_cells(self, cells: Mapping[str, str]) -> dict[str, str]:
        """Return the non-missing cells, spelled as in tasks.json: 1 is location 01, and a listed NA is
        Namibia.
        """
        task_values = {}
        for name, cell in cells.items():
            allowed = self._config.values.get(name, ())
            if cell in allowed and (cell != "NA" or name == "location"):
                task_values[name] = cell
            elif not is_missing(cell):
                normalized = normalize_name(cell).rstrip(".")
                variants = (
                    normalized,
                    normalized.zfill(2),
                    normalized.zfill(5),
                    normalized.lower(),
                    normalized.upper(),
                )
                task_values[name] = next((variant for variant in variants if variant in allowed), cell)
        return task_values

    def _pop_target(self, task_values: dict[str, str], candidates: Sequence[str]) -> str:
        """Remove and return the target in `task_values`. A sole candidate is the default."""
        for column in self._target_columns:
            if column in task_values:
                return task_values.pop(column)
        if len(candidates) != 1:
            raise InvalidRecord("a row names no target")
        return candidates[0]

    @override
    def get_window(self, task: Task) -> SubmissionWindow:
        round_id = dict(task.extras).get("round_id", format_day(task.round))
        submission_days = self._config.submission_days.get(round_id, self._config.default_submission_days)
        start, end = (
            day + task.round * submission_days.relative
            for day in (submission_days.start, submission_days.end)
        )
        round_ = (
            _infer_round(submission_days)
            if not submission_days.relative and task.round == end
            else task.round
        )
        full_window = build_window(start, end, self._config.zone)
        if end <= round_ + _MAX_DEADLINE_DAYS:
            return full_window
        return build_window(start, max(start, round_), self._config.zone)._replace(
            extended_deadline=full_window.deadline
        )

    @override
    def get_season_end(self, task: Task) -> int:
        year = get_season_year(task.round)
        return max(task.round, self._last_rounds.get(year, parse_day(f"{year + 1}-07-31")))

    @override
    def build_option_vectors(self, task: Task, names: Sequence[str], values: FloatArray) -> Iterator[Vectors]:
        """The current config may no longer list an old file's categories."""
        target = self._config.targets.get(task.target, TargetConfig())
        is_listed = set(names) <= set(target.options) and target.kind != "date"
        options = target.options if is_listed else sorted(names)
        ordered = target.kind == "date" or (
            is_listed and target.kind in ("ordinal", "discrete", "continuous")
        )
        yield (
            build_options_axis(options, ordered=ordered),
            expand_to_options(names, values, options),
            slice(None),
        )

    @override
    def find_truth_files(self, paths: Collection[str], versions: Mapping[str, int]) -> list[TruthFiles]:
        paths_by_series: dict[str, list[str]] = defaultdict(list)
        for pattern in self.settings.truth_files:
            matches = [path for path in paths if PurePosixPath(path).full_match(pattern)]
            paths_by_series[_CONFIGURED] += matches
            if not matches:
                self._add_note(f"truth_files: no file matches {pattern!r}. Patterns start at the hub's root.")
        configured = set(paths_by_series[_CONFIGURED])
        for path in paths:
            if (match := _TRUTH_PATH.fullmatch(path)) and path not in configured:
                paths_by_series[match[1]].append(path)
        names = ["time-series", _ORACLE]
        if flusight.ADMISSIONS_PATH in paths:
            # Its commits go further back than the time series, whose `as_of` can be too early.
            paths_by_series["admissions"] = [flusight.ADMISSIONS_PATH]
            names.insert(0 if versions.get(flusight.ADMISSIONS_PATH, 0) > 1 else 1, "admissions")
        return [
            TruthFiles(name, paths_by_series[name]) for name in (_CONFIGURED, *names) if paths_by_series[name]
        ]

    @override
    def overrides(self, name: str, other: str) -> bool:
        """Hubs evaluate against their oracle."""
        return name == _ORACLE and other != _CONFIGURED

    @override
    def rename_columns(self, name: str, table: ArrowTable) -> ArrowTable:
        return self._truth_columns.apply(table, is_required=name == _CONFIGURED)

    @override
    def parse_observations(self, name: str, path: str, table: ArrowTable) -> Observations:
        partition_values = dict(re.findall(r"/(\w+)=([^/]*)(?=/)", path.replace("%20", " ")))
        partition_values |= {"target": flusight.COUNT_TARGET} if path == flusight.ADMISSIONS_PATH else {}
        for column in partition_values.keys() - set(table.column_names):
            table = table.append_column(column, pa.repeat(partition_values[column], len(table)))
        columns = table.column_names
        date = next((column for column in self._truth_date_columns if column in columns), None)
        errors: list[InvalidRecord] = []
        day, is_valid = np.full(len(table), NO_DAY), np.ones(len(table), dtype=bool)
        if date:
            day, is_valid = parse_days(table[date], NO_DAY, errors)
        names = [
            column
            for column in columns
            if column in self._known_columns - {date, *self._date_columns, *_OUTPUT_COLUMNS}
        ]
        if name == _ORACLE or (name == _CONFIGURED and "oracle_value" in columns):
            return self._parse_oracle(table.filter(is_valid), names, day[is_valid], errors)
        value = "value" if "value" in columns and "observation" not in columns else "observation"
        try:
            require_columns(table, date or self._truth_date_columns[0], value)
        except InvalidFile as error:
            raise InvalidFile(
                str(error), f"{error.detail}. The setting truth_columns maps other names"
            ) from None
        as_of, is_valid = None, day != NO_DAY
        if "as_of" in columns:
            as_of, has_valid_as_of = parse_days(table["as_of"], NO_DAY, errors)
            is_valid &= has_valid_as_of
            as_of = as_of[is_valid]
        table, day = table.filter(is_valid), day[is_valid]
        subject, rows = find_distinct_rows(table, names)
        subjects = self._parse_subjects([row | {"output_type": "quantile"} for row in rows], errors)
        observations = Observations(
            subjects, subject, day, to_float_array(table[value]), as_of=as_of, errors=errors
        )
        if "weekly_rate" in columns:
            observations.rate = to_float_array(table["weekly_rate"])
        if not self.settings.as_of_lag:
            flusight.correct_as_of(observations)
        return observations

    def _parse_subjects(
        self, rows: Sequence[Mapping[str, str]], errors: list[InvalidRecord]
    ) -> list[ObservationSubject]:
        """Give an invalid row a subject that no task has, and append the first error of each kind to
        `errors`.
        """
        subjects: list[ObservationSubject] = []
        for index, row in enumerate(rows):
            try:
                subjects.append(self._parse_subject(row))
            except InvalidRecord as error:
                errors += [error] * (str(error) not in map(str, errors))
                subjects.append((("invalid row", str(index)),))
        return subjects

    def _parse_oracle(
        self, table: ArrowTable, names: list[str], day: IntArray, errors: list[InvalidRecord]
    ) -> Observations:
        """Parse oracle output. Each release overwrites the file, so its `as_of` is ignored."""
        require_columns(table, "oracle_value")
        has_output_type = "output_type" in table.column_names
        subject, rows = find_distinct_rows(table, names + ["output_type"] * has_output_type)
        outputs = np.array([row.setdefault("output_type", "quantile").lower() for row in rows], dtype=str)
        value = to_float_array(table["oracle_value"])
        is_kept = np.isin(outputs, ["quantile", "sample", "mean", "median"])[subject]
        labels: list[str | None] = [None] * len(table)
        if len(winners := np.flatnonzero((outputs == "pmf")[subject] & (value > 0))):
            require_columns(table, "output_type_id")
            codes, options = encode_column(table["output_type_id"], normalize_name)
            winners_by_task = defaultdict(set)
            tasks = list(zip(subject[winners].tolist(), day[winners].tolist(), strict=True))
            for task, code in zip(tasks, codes[winners].tolist(), strict=True):
                winners_by_task[task].add(options[code])
            for row, task in zip(winners.tolist(), tasks, strict=True):
                labels[row] = to_json(sorted(winners_by_task[task]))
            is_kept[winners] = True
        subjects = self._parse_subjects(rows, errors)
        kept_labels = np.array(labels, dtype=object)[is_kept].tolist()
        return Observations(
            subjects,
            subject[is_kept],
            day[is_kept],
            value[is_kept],
            labels=kept_labels,
            is_complete=True,
            errors=errors,
        )

    def _parse_subject(self, cells: Mapping[str, str]) -> ObservationSubject:
        if len(cells) > 1 and not any(cells[name] for name in cells.keys() - {"output_type"}):
            return (("target", ""),)  # a blank row
        task_values = self._normalize_cells(cells)
        targets = self._config.targets
        stepped_targets = [
            name
            for name, target in targets.items()
            if (target.step or target.is_monthly) and not target.options
        ]
        subject_values = {
            "target": self._pop_target(task_values, stepped_targets or list(targets)),
            "output": task_values.pop("output_type", "").lower(),
        }
        if (round_ := _pop_day(task_values, self._round_columns)) is not None:
            subject_values["round"] = format_day(round_)
        if "horizon" in task_values:
            subject_values["horizon"] = str(_parse_horizon(task_values["horizon"]))
        return tuple(sorted((task_values | subject_values).items()))

    @override
    def align_tasks(self, series: Series, tasks: Sequence[Task]) -> Sequence[Task]:
        """A month's observation may have any date in it.

        Of several, use the round's day, or else the last.
        """
        months = {
            index: month
            for index, task in enumerate(tasks)
            if (month := self._get_target_month(task)) is not None
        }
        if not months:
            return tasks
        starts = [tasks[index]._replace(date=get_month_start(month)) for index, month in months.items()]
        lengths = [get_month_start(month + 1) - get_month_start(month) for month in months.values()]
        aligned = list(tasks)
        for (index, month), days in zip(months.items(), series.find_days(starts, lengths), strict=True):
            task = tasks[index]
            same_day = get_month_start(month) + task.round - get_month_start(get_month(task.round))
            aligned[index] = task._replace(
                date=same_day if same_day in days else max(days, default=get_month_start(month))
            )
        return aligned

    @override
    def build_outcomes(self, series: Series, tasks: Sequence[Task], now: int) -> pd.DataFrame:
        if series.name != _ORACLE:
            return pd.concat([series.get_history(tasks), flusight.compute_rate_changes(series, tasks)])
        history = series.get_history(tasks)
        has_rounds = any("round" in names for names in series.columns)
        valid_from = np.array([self._get_oracle_start_time(task, has_rounds) for task in tasks], np.int64)[
            history["task"]
        ]
        history = history.assign(time=np.maximum(history["time"], valid_from))[valid_from <= now]
        return history[~history.duplicated(["task", "time"], keep="last")]

    def _get_oracle_start_time(self, task: Task, has_rounds: bool) -> int:
        """Return the time from which the oracle's value for `task` is valid.

        A value from before the target date is a placeholder. Without rounds, an oracle does not identify the
        season of its peak, so it applies only to the latest season, once that is over.
        """
        if task.date is not None:
            return task.date * DAY
        if has_rounds:
            return 0
        is_latest = get_season_year(task.round) >= max(self._last_rounds, default=0)
        return get_day_end(self.get_season_end(task)) if is_latest else LATEST


def _infer_round(submission_days: SubmissionDays) -> int:
    """Return the date of a round that has only a submission window."""
    return (
        submission_days.end
        if submission_days.end - submission_days.start <= _MAX_WINDOW_DAYS
        else submission_days.start
    )


def _pop_day(task_values: dict[str, str], columns: Sequence[str]) -> int | None:
    return next((parse_day(task_values.pop(column)) for column in columns if column in task_values), None)


def _parse_horizon(text: str) -> int:
    if not re.fullmatch(r"-?\d{1,4}", normalized := normalize_name(text)):
        raise InvalidRecord("a horizon is not a whole number")
    return int(normalized)
