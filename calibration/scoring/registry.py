"""The registry of forecast kinds. To add a kind, list its record here and append its name to `KINDS`."""

import numpy as np

from calibd.calibration.arrays.table import Array, Table
from calibd.calibration.model.kinds import KINDS
from calibd.calibration.model.monitor import Monitor
from calibd.calibration.scoring import binary, categorical, cdf, point, quantile, sample
from calibd.calibration.scoring.forecast_kind import ForecastKind

FORECAST_KINDS: frozendict[str, ForecastKind] = frozendict(
    binary=binary.KIND,
    categorical=categorical.KIND,
    quantile=quantile.KIND,
    cdf=cdf.KIND,
    sample=sample.KIND,
    mean=point.MEAN_KIND,
    median=point.MEDIAN_KIND,
)


def get_kind_name(rows: Table) -> str:
    """Return the name of the forecast kind of `rows`, which must be non-empty and of a single kind."""
    return KINDS[int(rows.kind[0])]


def get_forecast_kind(rows: Table) -> ForecastKind:
    """Return the record for the forecast kind of `rows`, which must be non-empty and of a single kind."""
    return FORECAST_KINDS[get_kind_name(rows)]


def compute_score_sums(rows: Table) -> dict[str, Array]:
    """Return each row's weighted sum of each score, or NaN. A score that no row has is omitted."""
    kind = get_forecast_kind(rows)
    if kind is binary.KIND:
        return binary.compute_score_sums(rows, rows.outcome)
    columns = {name: rows.columns[name] for name in kind.score_ranges if name in rows.columns}
    return {name: rows.weight * values for name, values in columns.items() if not np.isnan(values).all()}


def list_caveats(rows: Table, monitor: Monitor) -> list[str]:
    """Return warnings about comparing the scores of the counted `rows`."""
    list_kind_caveats = get_forecast_kind(rows).list_caveats if len(rows) else None
    return list_kind_caveats(rows, monitor) if list_kind_caveats else []
