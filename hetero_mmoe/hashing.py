"""Stable 64-bit hashes of numbers and of whole rows: the same in every process and release."""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Shaped, UInt64


def scramble(values: Shaped[np.ndarray, "*shape"]) -> UInt64[np.ndarray, "*shape"]:
    """The SplitMix64 finaliser of the values' bits."""
    if values.dtype.kind == "f":
        values = np.nan_to_num(values.astype(np.float64) + 0.0, nan=np.pi).view(np.uint64)
    x = values.astype(np.uint64) + 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


def hash_rows(columns: Iterable[Shaped[np.ndarray, " rows"]]) -> UInt64[np.ndarray, " rows"]:
    """Returns one hash for all rows that are equal in every column. There must be a column."""
    hashes = np.zeros(1, np.uint64)
    for column in columns:
        hashes = scramble(hashes ^ scramble(column))
    return hashes
