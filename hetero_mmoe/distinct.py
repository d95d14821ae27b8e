"""A column of numbers as its distinct values, and each row's place among them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Int, Int64, Shaped

_PROBED_ROWS = 1024
_MOST_DISTINCT = 0.95  # of the probed rows


class Distinct(NamedTuple):
    values: Shaped[np.ndarray, " distinct"]  # ascending, with NaN last
    codes: Int64[np.ndarray, " rows"]
    counts: Int64[np.ndarray, " distinct"]


def find_distinct(values: Shaped[np.ndarray, " rows"]) -> Distinct:
    """Returns what `np.unique` does. Where values repeat, hashing the rows is several times as fast as sorting them."""
    if not _is_worth_hashing(values):
        return Distinct(*np.unique(values, return_inverse=True, return_counts=True))
    unsorted, codes = _encode(values)
    distinct, places = np.unique(unsorted, return_inverse=True)
    codes = places.take(codes)
    return Distinct(distinct, codes, np.bincount(codes))


def map_distinct(
    function: Callable[[np.ndarray], np.ndarray], values: Shaped[np.ndarray, " rows"]
) -> Shaped[np.ndarray, " rows"]:
    """Returns an elementwise `function` of the values. Where they repeat, it is computed once for each."""
    if not _is_worth_hashing(values):
        return function(values)
    distinct, codes = _encode(values)
    return function(distinct).take(codes)


def _encode(values: Shaped[np.ndarray, " rows"]) -> tuple[Shaped[np.ndarray, " distinct"], Int[np.ndarray, " rows"]]:
    coded = pa.array(values).dictionary_encode()
    return coded.dictionary.to_numpy(), coded.indices.to_numpy()


def _is_worth_hashing(values: Shaped[np.ndarray, " rows"]) -> bool:
    return len(values) >= 4 * _PROBED_ROWS and len(np.unique(values[:_PROBED_ROWS])) <= _MOST_DISTINCT * _PROBED_ROWS
