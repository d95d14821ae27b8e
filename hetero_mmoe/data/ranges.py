"""Works on many ranges at once, such as the events of many histories."""

import numpy as np
from jaxtyping import Int, Int64


def expand_ranges(
    start: Int[np.ndarray, " ranges"], end: Int[np.ndarray, " ranges"]
) -> tuple[Int64[np.ndarray, " members"], Int64[np.ndarray, " members"]]:
    """Returns, for every member of the ranges from `start` up to `end`, the number of its range, and the member.

    Example:
        >>> expand_ranges(np.array([5, 2]), np.array([7, 3]))
        (array([0, 0, 1]), array([5, 6, 2]))
    """
    lengths = end - start
    range_of = np.arange(len(start)).repeat(lengths)
    shifts = end - lengths.cumsum()
    return range_of, np.arange(len(range_of)) + shifts[range_of]


def find_runs(*keys: np.ndarray) -> tuple[Int64[np.ndarray, " runs"], Int64[np.ndarray, " rows"]]:
    """Returns the first row of each run of rows whose keys are all equal, and the number of each row's run.

    Example:
        >>> find_runs(np.array([7, 7, 3, 7]))
        (array([0, 2, 3]), array([0, 0, 1, 2]))
    """
    starts_run = np.zeros(len(keys[0]), bool)
    starts_run[:1] = True
    for key in keys:
        starts_run[1:] |= key[1:] != key[:-1]
    (firsts,) = starts_run.nonzero()
    return firsts, starts_run.cumsum() - 1
