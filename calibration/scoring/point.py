"""Errors of point forecasts. A mean is ranked by squared error and a median by absolute error."""

import numpy as np

from calibd.calibration.arrays.table import Array, Table, unpack_vectors
from calibd.calibration.model.monitor import Monitor
from calibd.calibration.scoring import cdf, quantile
from calibd.calibration.scoring.binary_events import BinaryEvents
from calibd.calibration.scoring.forecast_kind import Axis, ForecastKind


def compute_errors(values: Array, forecasts: Table, monitor: Monitor) -> tuple[Array, Array]:
    """Return `values` minus each row's outcome, in days for dates, and a mask of the scorable rows."""
    unit = cdf.get_units(forecasts)
    values, outcome = values / unit[:, None], forecasts.observed / unit
    fits = np.isfinite(outcome)
    if monitor.scale == "log":
        fits &= (outcome >= 0) & (values[:, 0] >= 0)
        values, outcome = np.log1p(np.maximum(values, 0)), np.log1p(np.maximum(outcome, 0))
    return values - np.where(fits, outcome, 0)[:, None], fits


def compute_scores(forecasts: Table, axis: Axis, monitor: Monitor) -> dict[str, Array]:
    errors, fits = compute_errors(unpack_vectors(forecasts.vector), forecasts, monitor)
    error = errors[:, 0]
    scores = {"fits": fits, "mean_error": error, f"ae_{axis['kind']}": np.abs(error)}
    return scores | {"se_mean": error**2} if axis["kind"] == "mean" else scores


def build_binary_events(rows: Table, axis: Axis) -> BinaryEvents:
    """Return an event with an undetermined outcome, which gives the detectors no evidence."""
    return BinaryEvents(np.full((1, 1), 0.5), np.zeros((len(rows), 1)), np.ones((len(rows), 1)))


def list_caveats(rows: Table, monitor: Monitor) -> list[str]:
    if monitor.scale == "natural" and quantile.may_mix_units(rows):
        return ["The errors mix the units of different questions; `--scale log` has none."]
    return []


def _build_kind(loss: str, *other_errors: str) -> ForecastKind:
    ranges = {**dict.fromkeys([loss, *other_errors], (0.0, np.inf)), "mean_error": (-np.inf, np.inf)}
    return ForecastKind(
        score_ranges=frozendict(ranges),
        losses=(loss,),
        shift_score="mean_error",
        headline_scores=("mean_error", loss),
        table_scores=tuple(ranges),
        fault_templates=quantile.KIND.fault_templates,
        is_point=True,
        compute_scores=compute_scores,
        build_binary_events=build_binary_events,
        list_caveats=list_caveats,
    )


MEAN_KIND, MEDIAN_KIND = _build_kind("se_mean", "ae_mean"), _build_kind("ae_median")
