"""Groups of consecutive rows, such as a user's or a request's, and how several are laid into one batch."""

import numpy as np
from jaxtyping import Bool, Int, Int64, Shaped

from hetero_mmoe.data.batching.batches import PADDING


def mark_changes(values: Shaped[np.ndarray, " rows"]) -> Bool[np.ndarray, " rows"]:
    """Marks the first row of each group of equal values."""
    return np.r_[True, values[1:] != values[:-1]]


def find_group_starts(is_first: Bool[np.ndarray, "*shape rows"]) -> Int64[np.ndarray, "*shape rows"]:
    """Returns, for each row, the position of its group's first row."""
    positions = np.broadcast_to(np.arange(is_first.shape[-1]), is_first.shape)
    return np.maximum.accumulate(np.where(is_first, positions, 0), axis=-1)


def measure_groups(
    is_first: Bool[np.ndarray, " rows"],
) -> tuple[Int64[np.ndarray, " groups"], Int64[np.ndarray, " groups"]]:
    """Returns each group's first position and its size."""
    first = np.flatnonzero(is_first)
    return first, np.diff(first, append=len(is_first))


def concatenate_groups(
    first: Int[np.ndarray, " groups"],
    size: Int[np.ndarray, " groups"],
    chosen: Int[np.ndarray, "*shape T"],
    padded_size: int,
) -> tuple[Int64[np.ndarray, "*shape B"], Int64[np.ndarray, "*shape B"]]:
    """Joins each T chosen groups. Returns their rows, padded to `padded_size`, and which of the T each is in."""
    sizes = np.where(chosen == PADDING, 0, size[chosen])
    ends = sizes.cumsum(axis=-1)
    positions = np.arange(padded_size)
    groups_ended = np.apply_along_axis(np.searchsorted, -1, ends, positions, side="right")
    group = groups_ended.clip(max=chosen.shape[-1] - 1)  # the padding goes with the last group
    offsets = first[chosen] - (ends - sizes)
    rows = positions + np.take_along_axis(offsets, group, axis=-1)
    return np.where(positions < ends[..., -1:], rows, PADDING), group
