"""Select and group forecasters, whose `key` is their `name`, or NAME@VERSION if they have a `version`."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from calibd.calibration.arrays.table import Array, Table


def mark_selected_forecasters(forecasters: pd.DataFrame, selectors: Collection[str]) -> Array:
    """Return a mask of the `forecasters` in `selectors`. A name selects all its versions."""
    return np.asarray(forecasters["key"].isin(selectors) | forecasters["name"].isin(selectors))


def get_versions(forecasters: pd.DataFrame) -> dict[str | None, str]:
    """Return the version of each of the `forecasters` that has one, by key."""
    has_version = forecasters["version"].notna().to_numpy()
    return dict(zip(*(forecasters[name].array[has_version] for name in ("key", "version")), strict=True))


def merge_versions(forecasts: Table, forecasters: pd.DataFrame, separate_keys: Collection[str] = ()) -> Table:
    """Return `forecasts` with the versions of each forecaster as one series, in the order of publication.

    Simultaneous forecasts are ordered by key. The versions in `separate_keys` keep their own series.
    """
    keys = forecasters["key"]
    codes, names = pd.factorize(forecasters["name"].mask(keys.isin(separate_keys), keys))
    if len(names) == len(codes):
        return forecasts
    first_versions = np.unique(codes, return_index=True)[1][codes]
    key_ranks = keys.rank().to_numpy()[forecasts.forecaster]
    merged = first_versions[forecasts.forecaster].astype(forecasts.forecaster.dtype)
    order = np.lexsort((key_ranks, forecasts.published_at, merged, forecasts.question))
    return forecasts.assign(forecaster=merged)[order]


def mark_later_versions(forecasts: Table, forecasters: pd.DataFrame) -> Array:
    """Return a mask of the `forecasts` on a question that another version of their forecaster forecast first.

    It depends on no later forecast. Of versions that start together, the one with the last key is first.
    """
    codes, names = pd.factorize(forecasters["name"])
    if len(names) == len(codes):
        return np.zeros(len(forecasts), dtype=bool)
    series = forecasts.runs("question", "forecaster")
    starts = forecasts.select_columns("question", "forecaster", "published_at")[series.starts]
    starts = starts.assign(
        series=np.arange(len(series)),
        name=codes[starts.forecaster],
        key_rank=forecasters["key"].rank(ascending=False).to_numpy()[starts.forecaster],
    ).sorted_by("question", "name", "published_at", "key_rank")
    is_later = np.ones(len(series), dtype=bool)
    is_later[starts.series[starts.runs("question", "name").starts]] = False
    return series.repeat_per_row(is_later)
