"""Lists the members of many ranges at once, such as the events of many histories."""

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
    range_of = np.repeat(np.arange(len(start)), lengths)
    shifts = end - lengths.cumsum()
    return range_of, np.arange(len(range_of)) + shifts[range_of]
