"""Append forecasts' metadata. It has versions of its own, so that a change to it alters no score."""

import pandas as pd

from calibd.store.batches import Batch
from calibd.store.connection.sql import Sql

_FORECAST_KEY = ["question", "forecaster", "made_at"]
_KEY = [*_FORECAST_KEY, "forecast_version"]
_VALUE_COLUMNS = ["value", "axis", "vector"]


def append_metadata(sql: Sql, source: int, batch: Batch, records: pd.DataFrame, stored: pd.DataFrame) -> int:
    """Store the changed `metadata` of `records`. `stored` has their forecasts, including those of `batch`.

    Metadata is published with a new forecast, and otherwise now. Returns the count of the latter.
    """
    columns = [*_FORECAST_KEY, *_VALUE_COLUMNS]
    dtypes = {"made_at": "int64", "axis": "Int64", "vector": "object"}
    forecasts = stored[[*columns, "version", "batch", "published_at"]].astype(dtypes)
    forecasts = forecasts.sort_values("version").drop_duplicates(columns, keep="last")
    rows = records[columns].assign(content=records["metadata"]).astype(dtypes).merge(forecasts, on=columns)
    rows = rows.rename(columns={"version": "forecast_version"}).drop_duplicates(_KEY, keep="last")
    is_new = rows["batch"] == batch.number
    rows["published_at"] = rows["published_at"].where(is_new, batch.time)
    earlier = rows[~is_new]
    current = sql.select(
        "forecast_metadata",
        [*_KEY, "version", "content"],
        "WHERE source = ? AND question IN ? AND made_at >= ? ORDER BY version",
        source,
        earlier["question"].unique().tolist(),
        int(earlier["made_at"].to_numpy().min(initial=batch.time)),
    )
    rows = rows.merge(current.drop_duplicates(_KEY, keep="last"), "left", _KEY, suffixes=("", "_stored"))
    rows = rows[rows["content"] != rows["content_stored"]]
    if len(rows):
        versions = rows["version"].fillna(-1).astype("int64") + 1
        new_rows = rows[[*_KEY, "published_at", "content"]]
        sql.insert_frame(
            "forecast_metadata", new_rows.assign(source=source, version=versions, batch=batch.number)
        )
    return int((rows["batch"] != batch.number).sum())
