import numpy as np
import pytest

from hetero_mmoe.distinct import find_distinct, map_distinct

RANDOM = np.random.default_rng(0)
ODD = RANDOM.choice([0.0, -0.0, np.nan, -np.nan, np.inf, 1.5, -2], 10_000)


@pytest.mark.parametrize("values", [ODD, ODD[::2], RANDOM.random(5000), RANDOM.integers(9, size=5000, dtype=np.uint64)])
def test_hashing_gives_what_sorting_does(values):
    expected = np.unique(values, return_inverse=True, return_counts=True)
    for found, wanted in zip(find_distinct(values), expected, strict=True):
        np.testing.assert_array_equal(found, wanted)
    np.testing.assert_array_equal(map_distinct(np.square, values), values**2)
