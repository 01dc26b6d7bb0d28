"""The forecasts that a participant starts from. Their widths grow with the horizon."""

from dataclasses import dataclass
from math import exp, log, sqrt

import numpy as np

from calibd.calibration.arrays.table import Array
from calibd.connectors.crowd.state import Series
from calibd.connectors.median_width import HUB_LEVELS, STANDARD_QUANTILES, Distribution

RECENT_POINT_COUNT = 9
TREND_POINT_COUNT = 4
TREND_DAMPING = 0.8  # each further step continues this fraction of the previous step's change
MIN_LOG_WIDTH, DEFAULT_LOG_WIDTH, MAX_LOG_WIDTH = 0.02, 0.25, 0.75  # of one step
MIN_WIDTH_GROWTH = 1.02
_INTERVAL_90 = 2 * STANDARD_QUANTILES["normal"][HUB_LEVELS.index(0.95)]


@dataclass(frozen=True)
class Baseline:
    name: str  # "flat" if the requested model has no forecast for the series
    distribution: Distribution
    medians: list[float]
    widths: list[float]


def is_non_negative(series: Series) -> bool:
    return all(value >= 0 for _, value in series.observations)


def build_baseline(series: Series, name: str) -> Baseline:
    """Return a random walk ("flat"), a damped trend ("trend"), or a hub model's latest forecast."""
    is_logarithmic = is_non_negative(series)
    days = [task.day for task in series.tasks]
    recent = series.observations[-RECENT_POINT_COUNT:] or [(days[0] - 7, 1.0)]
    # A logarithm needs a positive value, so 0 becomes half of the smallest positive one, or of 1.
    floor = min([1.0, *(value for _, value in series.observations if value > 0)]) / 2

    def transform(value: float) -> float:
        return log(max(value, floor)) if is_logarithmic else value

    weeks = np.array([day for day, _ in recent]) / 7
    values = np.array([transform(value) for _, value in recent])
    step_width = _estimate_step_width(weeks, values, is_logarithmic)
    steps = [max(day - recent[-1][0], 1) / 7 for day in days]
    medians = [float(values[-1])] * len(days)
    widths = [step_width * sqrt(min(step, 8 + step / 52)) for step in steps]
    model = {day: bounds for day, *bounds in series.models.get(name, ())}
    if name == "trend" and len(recent) > 1:
        slope = float(np.polyfit(weeks[-TREND_POINT_COUNT:] - weeks[-1], values[-TREND_POINT_COUNT:], 1)[0])
        shares = [TREND_DAMPING * (1 - TREND_DAMPING**step) / (1 - TREND_DAMPING) for step in steps]
        medians = [medians[0] + slope * share for share in shares]
    elif days[0] in model:
        for index, day in enumerate(days):
            # The model's latest round may be the previous one, which ends a horizon earlier.
            known_day = max(model_day for model_day in model if model_day <= day)
            low, medians[index], high = map(transform, model[known_day])
            model_width = max((high - low) / _INTERVAL_90, step_width / 10)
            widths[index] = sqrt(model_width**2 + step_width**2 * (day - known_day) / 7)
    elif name != "trend":
        name = "flat"
    for index in range(1, len(widths)):
        widths[index] = max(widths[index], widths[index - 1] * MIN_WIDTH_GROWTH)
    if is_logarithmic:
        return Baseline(name, "lognormal", [exp(median) for median in medians], widths)
    return Baseline(name, "normal", medians, widths)


def _estimate_step_width(weeks: Array, values: Array, is_logarithmic: bool) -> float:
    """Return the root mean square of the changes, per week."""
    changes = np.diff(values) / np.sqrt(np.diff(weeks))
    width = sqrt(float(np.mean(changes**2))) if len(changes) else 0
    if is_logarithmic:
        return min(max(width or DEFAULT_LOG_WIDTH, MIN_LOG_WIDTH), MAX_LOG_WIDTH)
    return width or DEFAULT_LOG_WIDTH * abs(float(values[-1]))
