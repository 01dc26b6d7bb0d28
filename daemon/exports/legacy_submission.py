"""The rows of a submission to a legacy COVID hub."""

import re
from collections.abc import Mapping

from calibd.connectors.hub.tables import format_day
from calibd.connectors.hub.tasks import Task

HEADER = ("forecast_date", "target", "target_end_date", "location", "type", "quantile", "value")

_LEVELS = (0.01, 0.025, *(step / 20 for step in range(1, 20)), 0.975, 0.99)
_US_CASE_LEVELS = (0.025, 0.1, 0.25, 0.5, 0.75, 0.9, 0.975)


def get_allowed_levels(task: Task) -> tuple[float, ...]:
    """Return the levels that the hub takes for `task`: none if it is not a legacy COVID task."""
    is_legacy = re.fullmatch(r"(inc|cum) (case|death|hosp)", task.target) and task.output == "quantile"
    if not is_legacy or task.horizon is None or task.date is None:
        return ()
    is_us = task.location == "US" or task.location.isdigit()
    return _US_CASE_LEVELS if is_us and task.target == "inc case" else _LEVELS


def build_legacy_rows(task: Task, quantiles: Mapping[object, object]) -> list[list[object]]:
    """Return a row for each of `quantiles`, and the median as the point forecast."""
    target = f"{task.horizon} {'day' if task.target.endswith('hosp') else 'wk'} ahead {task.target}"
    cells: list[object] = [format_day(task.round), target, format_day(task.date or 0), task.location]
    rows = [[*cells, "quantile", level, value] for level, value in quantiles.items()]
    return [[*cells, "point", "NA", quantiles[0.5]], *rows]
