"""Remember the ids of a page's question keys, which its questions, forecasts and resolutions share."""

from collections.abc import Callable

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

type Ids = NDArray[np.int64]


class KeyCache:
    def __init__(self) -> None:
        self._keys = pa.chunked_array([], pa.large_string())
        self._ids: Ids = np.zeros(0, dtype=np.int64)

    def get_ids(self, keys: pd.Series[str], assign_ids: Callable[[pd.Series[str]], Ids]) -> Ids:
        """Return the id of each of `keys`, calling `assign_ids` for those that are not cached."""
        texts = pa.chunked_array(pa.array(keys), pa.large_string())
        if not len(self._ids):
            self._keys, self._ids = texts, assign_ids(keys)
        if texts.equals(self._keys):
            return self._ids
        indices = pc.index_in(texts, self._keys).fill_null(-1).to_numpy()
        ids = self._ids[indices]
        if (is_missing := indices < 0).any():
            ids[is_missing] = assign_ids(keys[is_missing])
            self._keys = pa.chunked_array([*self._keys.chunks, *texts.filter(is_missing).chunks])
            self._ids = np.concatenate([self._ids, ids[is_missing]])
        return np.asarray(ids)
