"""Each version of a forecaster is stored as a forecaster of its own, with the key NAME@VERSION.

A name may itself contain `@`, so a key is split by its stored version, never by searching for `@`.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from calibd.store.connection.sql import Sql

KEY_CONFLICT_REASON = "forecaster@version is also another forecaster's name; rename the forecaster or version"


def build_forecaster_keys(forecasts: pd.DataFrame) -> pd.Series[str]:
    """Return the key of the forecaster of each of the validated `forecasts`."""
    names, versions = forecasts["forecaster"], forecasts["forecaster_version"]
    return names.mask(versions.notna(), names + "@" + versions) if versions.notna().any() else names


def mark_key_conflicts(sql: Sql, source: int | None, forecasts: pd.DataFrame) -> NDArray[np.bool_]:
    """Return a mask of the `forecasts` whose key belongs to a forecaster with another name and version.

    The stored forecaster keeps the key. A new key belongs to the first of `forecasts` that has it.
    """
    statement = "SELECT key, version FROM forecasters WHERE source = ? AND version IS NOT NULL"
    if not (forecasts["forecaster_version"].notna().any() or sql.fetch_rows(f"{statement} LIMIT 1", source)):
        return np.zeros(len(forecasts), dtype=bool)
    keys, versions = build_forecaster_keys(forecasts), forecasts["forecaster_version"].fillna("")
    is_first = ~keys.duplicated()
    owners = dict(zip(keys[is_first], versions[is_first], strict=True))
    statement = "SELECT key, COALESCE(version, '') FROM forecasters WHERE key IN ? AND source = ?"
    owners.update(sql.fetch_rows(statement, list(owners), source))
    return np.asarray(keys.map(owners) != versions, dtype=bool)


def load_forecasters(sql: Sql, source: int | None, selectors: Sequence[str] = ()) -> pd.DataFrame:
    """Return `id`, `key`, `style`, `name` and `version` (null if none) of the forecasters of `source`.

    Any `selectors` limit them to those keys and names. A name selects all its versions.
    """
    statement = "SELECT id, key, style, version FROM forecasters WHERE source = ? ORDER BY id"
    rows = [
        (row_id, key, style, key.removesuffix(f"@{version}") if version else key, version)
        for row_id, key, style, version in sql.fetch_rows(statement, source)
    ]
    dtypes = {"id": "int64", **dict.fromkeys(["key", "style", "name", "version"], "str")}
    frame = pd.DataFrame(rows, columns=list(dtypes)).astype(dtypes)
    return frame[frame[["key", "name"]].isin(selectors).any(axis=1)] if selectors else frame
