"""One forecaster's round as a hub submission. A hubverse one is checked against the hub's `tasks.json`."""

import csv
import io
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from calibd.calibration.arrays.table import Array
from calibd.calibration.model.facts import Facts
from calibd.calibration.model.monitor import Monitor
from calibd.calibration.model.question_state import compute_question_states
from calibd.calibration.model.reasons import ExclusionReason
from calibd.calibration.selection.eligibility import assess_eligibility
from calibd.calibration.selection.segments import drop_other_segments
from calibd.connectors.hub.config import TASKS_PATH, HubConfig
from calibd.connectors.hub.tables import format_day
from calibd.connectors.hub.tasks import Task
from calibd.daemon.errors import UserError
from calibd.daemon.exports import legacy_submission

MISSING = "NA"

type _Json = dict[str, Any]


class _InvalidForecastError(Exception):
    """The hub would reject the forecast. The message is the reason."""


@dataclass(frozen=True)
class TaskForecast:
    task: Task
    axis: _Json
    values: Array


def build_submission_csv(
    facts: Facts, monitor: Monitor, round_id: str, hub_directory: Path, warn: Callable[[str], None]
) -> bytes:
    """Return the CSV. Forecasts that the hub would reject are omitted or clipped, and reported to `warn`."""
    is_legacy = (hub_directory / "data-processed").is_dir() and not (hub_directory / TASKS_PATH).exists()
    try:
        tasks_json = None if is_legacy else (hub_directory / TASKS_PATH).read_bytes()
    except OSError as error:
        raise UserError(
            f"cannot read {hub_directory / TASKS_PATH}: {error.strerror}. "
            "--hub takes a hubverse clone, or one with data-processed/"
        ) from None
    notes: Counter[str] = Counter()
    forecasts = _iter_round_forecasts(facts, monitor, round_id, notes)
    return format_submission_csv(forecasts, monitor.forecasters[0], round_id, tasks_json, notes, warn)


def format_submission_csv(
    forecasts: Iterable[TaskForecast],
    forecaster: str,
    round_id: str,
    tasks_json: bytes | None,
    notes: Counter[str],
    warn: Callable[[str], None],
) -> bytes:
    """Return `forecasts` as CSV under the rules in `tasks_json`. `notes` are extended, and go to `warn`.

    If `tasks_json` is None, the CSV has the legacy COVID format.
    """
    is_legacy = tasks_json is None
    config, model_tasks = (HubConfig({}), []) if tasks_json is None else _parse_round(tasks_json, round_id)
    columns = list(dict.fromkeys(name for model_task in model_tasks for name in model_task["task_ids"]))
    header = legacy_submission.HEADER if is_legacy else [*columns, "output_type", "output_type_id", "value"]
    rows: list[list[object]] = []
    cells_by_task: dict[int, list[dict[str, str]]] = {}
    for forecast in sorted(forecasts, key=lambda forecast: forecast.task.key):
        cells = {name: _format_cell(forecast.task, name.lower(), config) for name in columns}
        output = forecast.task.output
        try:
            if is_legacy:
                rows += _build_legacy_rows(forecast, notes)
                continue
            task_index = _find_model_task(model_tasks, cells, output)
            values = _fit_values(forecast, model_tasks[task_index]["output_type"][output], notes)
        except _InvalidForecastError as error:
            notes[f"left out, as {error}"] += 1
            continue
        cells_by_task.setdefault(task_index, []).append(cells)
        rows += [[*cells.values(), output, name, value] for name, value in values.items()]
    for note, count in notes.items():
        warn(f"Forecasts {note}: {count:,}.")
    if not rows:
        raise UserError(f"{forecaster} has no forecast to submit for the round {round_id}")
    for task_index, task_cells in cells_by_task.items():
        for name, allowed in model_tasks[task_index]["task_ids"].items():
            submitted_values = {cells[name] for cells in task_cells}
            if missing_values := set(_list_allowed_values(allowed, "required")) - submitted_values:
                raise UserError(
                    f"the hub requires a forecast for {name} {min(missing_values)}, and there is none"
                )
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([header, *rows])
    return text.getvalue().encode()


def _build_legacy_rows(forecast: TaskForecast, notes: Counter[str]) -> list[list[object]]:
    if not (levels := legacy_submission.get_allowed_levels(forecast.task)):
        raise _InvalidForecastError("the hub has no such task")
    rules = {"output_type_id": {"required": levels}, "value": {"minimum": 0}}
    return legacy_submission.build_legacy_rows(forecast.task, _fit_values(forecast, rules, notes))


def _parse_round(content: bytes, round_id: str) -> tuple[HubConfig, list[_Json]]:
    config = HubConfig({TASKS_PATH: content})
    for round_config in json.loads(content)["rounds"]:
        name, tasks = round_config["round_id"], round_config["model_tasks"]
        round_ids = [value for task in tasks for value in _list_allowed_values(task["task_ids"].get(name))]
        if round_id in (round_ids if round_config.get("round_id_from_variable") else [name]):
            return config, tasks
    raise UserError(f"the hub's {TASKS_PATH} lists no round {round_id}. Check the date, or update the clone")


def _iter_round_forecasts(
    facts: Facts, monitor: Monitor, round_id: str, notes: Counter[str]
) -> Iterator[TaskForecast]:
    """Yield each task's last forecast that met the deadline."""
    tasks = [Task.from_key(key) for key in facts.questions["key"]]
    in_round = [
        task and dict(task.extras).get("round_id", format_day(task.round)) == round_id for task in tasks
    ]
    facts = facts.select_questions(np.array(in_round, dtype=bool))
    # Negative horizons are not scored by default, but are submitted, even after a first outcome release.
    facts = replace(facts, resolutions=facts.resolutions[:0])
    all_horizons: set[Any] = {spec.get("horizon") for spec in (*facts.specs, {})}
    monitor = replace(monitor, correction="none", horizons=monitor.horizons or (*all_horizons,))
    rows = drop_other_segments(assess_eligibility(facts, compute_question_states(facts), monitor))
    series = rows.runs("question")
    last_rows = rows[series.mark_last(rows.reason == ExclusionReason.COUNTED)]
    if late_count := len(series) - len(last_rows):
        notes["left out, as they came late (--include-late takes them)"] = late_count
    last_rows = last_rows[~last_rows.withdrawn & (last_rows.axis > 0)]
    for question, axis, vector in zip(last_rows.question, last_rows.axis, last_rows.vector, strict=True):
        yield TaskForecast(tasks[question], facts.axes[axis], np.frombuffer(vector, "<f8"))


def _format_cell(task: Task, column: str, config: HubConfig) -> str:
    date = task.date if task.date is None else format_day(task.date)
    cells: dict[str, object] = {
        **dict.fromkeys(["target_end_date", "target_date", "date"], date),
        **dict.fromkeys(["reference_date", "origin_date", *config.round_columns], format_day(task.round)),
        **dict.fromkeys(["target", *config.target_columns[:1]], task.target),
        "horizon": task.horizon,
        "location": task.location or None,
        **dict(task.extras),
    }
    return MISSING if cells.get(column) is None else str(cells[column])


def _find_model_task(model_tasks: list[_Json], cells: dict[str, str], output: str) -> int:
    """Return the index of the entry of `model_tasks` that allows `cells` and the output type `output`."""
    for index, model_task in enumerate(model_tasks):
        allowed = {
            name: _list_allowed_values(model_task["task_ids"].get(name)) or [MISSING] for name in cells
        }
        has_output_type = output in (model_task.get("output_type") or ())
        if has_output_type and all(cells[name] in allowed[name] for name in cells):
            return index
    raise _InvalidForecastError("the hub has no such task")


def _fit_values(forecast: TaskForecast, rules: _Json, notes: Counter[str]) -> dict[object, object]:
    """Return the forecast's values by output type id, clipped and rounded as `rules` require."""
    is_quantile = forecast.task.output == "quantile"
    if forecast.task.output not in ("quantile", "pmf"):
        raise _InvalidForecastError("only quantiles and categories are exported")
    names = forecast.axis.get("levels" if is_quantile else "options") or ()

    def get_output_ids(*groups: str) -> set[object]:
        listed = _list_allowed_values(rules.get("output_type_id"), *groups)
        return {round(float(output_id), 9) if is_quantile else output_id for output_id in listed}

    if not names or not get_output_ids("required") <= set(names):
        raise _InvalidForecastError("they lack levels or categories that the hub requires")
    allowed = get_output_ids() or set(names)
    is_allowed = np.array([name in allowed for name in names])
    if not is_quantile and forecast.values[~is_allowed].any():
        raise _InvalidForecastError("they have categories that the hub does not list")
    bounds = rules.get("value") or {}
    values = np.clip(forecast.values, bounds.get("minimum", -np.inf), bounds.get("maximum", np.inf))
    if (values != forecast.values)[is_allowed].any():
        notes["cut off at the hub's minimum or maximum"] += 1
    if bounds.get("type") == "integer":
        values = np.rint(values).astype(np.int64)
    return {name: value for name, value in zip(names, values.tolist(), strict=True) if name in allowed}


def _list_allowed_values(allowed: _Json | None, *groups: str) -> list[str]:
    """Return the values of `allowed` in `groups`: by default, both `required` and `optional`."""
    return [
        str(value)
        for group in groups or ("required", "optional")
        for value in (allowed or {}).get(group) or ()
    ]
