"""For scoring with the streaming encoder: whole histories, in pieces of one shape that hand a memory on.

A lane takes one user after another, and a piece of that user's events at each step.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, Int64

from hetero_mmoe.data.batching.batches import PADDING
from hetero_mmoe.data.store import Log


class Pieces(NamedTuple):
    begin: Int64[np.ndarray, "*shape"]  # the first event
    fresh: Bool[np.ndarray, "*shape"]  # whether it starts from a blank memory
    advance: Int[np.ndarray, "*shape"]  # the events that the memory moves on by: 0 if more rows need this piece
    rows: Int64[np.ndarray, "*shape S"]  # those whose history ends in the piece


def stream_pieces(log: Log, rows: Int[np.ndarray, " rows"], count: int, length: int, capacity: int) -> Pieces:
    """Pieces of `length` events and `capacity` rows, by step and by each of `count` lanes."""
    rows = rows[np.lexsort((log.impressions["end"][rows], log.impressions["start"][rows]))]
    starts, first_rows, user = np.unique(log.impressions["start"][rows], return_index=True, return_inverse=True)
    stretch = np.maximum(log.history_lengths(rows) - 1, 0) // length
    stretches = np.maximum.reduceat(stretch, first_rows) + 1
    owner, number = _counted_out(stretches)

    crowd = np.bincount(_offsets(stretches)[user] + stretch, minlength=len(owner))
    repeats = np.maximum(-(-crowd // capacity), 1)
    of, repeat = _counted_out(repeats)
    places = (repeat * capacity)[:, None] + np.arange(capacity)
    pieces = Pieces(
        begin=(starts[owner] + number * length)[of],
        fresh=number[of] == 0,
        advance=np.where(repeat == repeats[of] - 1, length, 0).astype(np.int32),
        rows=np.where(places < crowd[of, None], rows.take(_offsets(crowd)[of, None] + places, mode="clip"), PADDING),
    )

    lane = (_offsets(np.bincount(owner[of])) * count // len(of))[owner[of]]
    _, step = _counted_out(np.bincount(lane))
    grid = np.full((step.max() + 1, count), PADDING)
    grid[step, lane] = np.arange(len(of))
    laid = Pieces(*(array[grid] for array in pieces))
    return laid._replace(rows=np.where(grid[..., None] == PADDING, PADDING, laid.rows))


def _offsets(counts: Int[np.ndarray, " groups"]) -> Int64[np.ndarray, " groups"]:
    return counts.cumsum() - counts


def _counted_out(counts: Int[np.ndarray, " groups"]) -> tuple[Int64[np.ndarray, " items"], Int64[np.ndarray, " items"]]:
    """[2, 1] -> [0, 0, 1], [0, 1, 0]: each item's group, and its number in that."""
    group = np.repeat(np.arange(len(counts)), counts)
    return group, np.arange(len(group)) - _offsets(counts)[group]
