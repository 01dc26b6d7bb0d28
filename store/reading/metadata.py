"""Read forecasts' metadata in bulk."""

from collections.abc import Sequence

import pandas as pd

from calibd.store.connection.sql import Sql
from calibd.store.ids import find_source_id
from calibd.store.reading.facts import View
from calibd.store.writing.restamps import restore_timestamps

_KEY = ["question", "forecaster", "made_at", "forecast_version"]


def load_metadata(sql: Sql, source: str, questions: Sequence[int], view: View) -> pd.DataFrame:
    """Return the key and the latest `content` in `view` of each forecast on `questions` that has any."""
    sql = restore_timestamps(sql, view.batch)
    clause = "WHERE source = ? AND question IN ? AND published_at <= ? AND batch <= ? ORDER BY version"
    parameters = (find_source_id(sql, source), list(questions), view.as_of, view.batch)
    rows = sql.select("forecast_metadata", [*_KEY, "content"], clause, *parameters)
    return rows.drop_duplicates(_KEY, keep="last")
