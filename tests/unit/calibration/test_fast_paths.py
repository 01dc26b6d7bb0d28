"""The shortcuts for columns of distinct values equal the general algorithms."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from calibd.calibration.arrays.table import count_distinct, factorize_groups
from calibd.connectors.files.formats.table import factorize


@pytest.mark.parametrize("last_id", ["20000", "7", "007", "x"])
def test_factorize_equals_pandas(last_id):
    ids = np.array([*map(str, np.random.default_rng(0).permutation(20_000)), last_id], dtype=object)
    expected_codes, expected_values = pd.factorize(ids)
    values, codes = factorize(pa.chunked_array([ids[:5], ids[5:]], pa.string()))
    assert values.to_pylist() == expected_values.tolist()
    assert np.array_equal(codes, expected_codes)
    groups = pd.util.hash_array(ids).view(np.int64)
    assert np.array_equal(factorize_groups(groups), expected_codes)
    assert count_distinct(groups) == len(expected_values)
