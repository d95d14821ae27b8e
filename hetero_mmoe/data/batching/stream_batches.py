"""Cuts whole histories into pieces of one shape, for a model that carries a state from each piece to the next.

Several lanes run side by side. A lane takes one user after another, and one piece of that user's events at each step.
A history is read in the piece in which it ends, so a user's events are encoded once for all of that user's histories.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, Int64

from hetero_mmoe.data.batching.batches import PADDING
from hetero_mmoe.data.ranges import expand_ranges


class PieceShape(NamedTuple):
    lanes: int
    events: int  # in a piece
    histories: int  # the most that are read in a piece. If more end there, the piece is repeated


class Pieces(NamedTuple):
    begin: Int64[np.ndarray, "*shape"]  # a piece is this range of the log's events, which are all one user's
    end: Int64[np.ndarray, "*shape"]
    is_first: Bool[np.ndarray, "*shape"]  # of its user, so that it starts from an empty state
    advance: Int[np.ndarray, "*shape"]  # how many of its events the state takes in: none if the piece is repeated
    histories: Int64[np.ndarray, "*shape H"]  # the numbers of those that are read, then PADDING


def plan_pieces(start: Int[np.ndarray, " histories"], end: Int[np.ndarray, " histories"], shape: PieceShape) -> Pieces:
    """Returns the pieces by step and by lane. A history is a range of a log's events, from its user's first."""
    pieces, user = _cut_into_pieces(start, end, shape)
    return _deal_to_lanes(pieces, user, shape.lanes)


def count_steps(start: Int[np.ndarray, " histories"], end: Int[np.ndarray, " histories"], shape: PieceShape) -> int:
    """Returns the length of the plan, without making it."""
    stretches = _cut_into_stretches(start, end, shape.events)
    user = stretches.user.repeat(_count_copies(stretches, shape))
    return int(np.bincount(_choose_lanes(user, shape.lanes)).max())


class _Stretches(NamedTuple):
    """Each user's events, in consecutive ranges of a piece's length. Each becomes one piece or several."""

    user: Int64[np.ndarray, " stretches"]
    begin: Int64[np.ndarray, " stretches"]
    end: Int64[np.ndarray, " stretches"]
    is_first: Bool[np.ndarray, " stretches"]
    of_history: Int64[np.ndarray, " histories"]  # the stretch in which each history ends


def _cut_into_stretches(start: np.ndarray, end: np.ndarray, length: int) -> _Stretches:
    user_start, user_of_history = np.unique(start, return_inverse=True)
    user_end = user_start.copy()
    np.maximum.at(user_end, user_of_history, end)

    counts = np.maximum(user_end - user_start - 1, 0) // length + 1
    user, number = expand_ranges(np.zeros_like(counts), counts)
    begin = user_start[user] + number * length
    first_stretch = counts.cumsum() - counts
    of_history = first_stretch[user_of_history] + np.maximum(end - start - 1, 0) // length
    return _Stretches(user, begin, np.minimum(begin + length, user_end[user]), number == 0, of_history)


def _count_copies(stretches: _Stretches, shape: PieceShape) -> Int64[np.ndarray, " stretches"]:
    """Returns how many pieces each stretch needs, to hold all the histories that end in it."""
    endings = np.bincount(stretches.of_history, minlength=len(stretches.user))
    return np.maximum(-(-endings // shape.histories), 1)


def _cut_into_pieces(start: np.ndarray, end: np.ndarray, shape: PieceShape) -> tuple[Pieces, np.ndarray]:
    """Returns all the pieces in a row, user by user, and the user of each."""
    stretches = _cut_into_stretches(start, end, shape.events)
    copies = _count_copies(stretches, shape)
    stretch, copy = expand_ranges(np.zeros_like(copies), copies)

    by_stretch = np.argsort(stretches.of_history, stable=True)
    last_stretch = stretches.of_history[by_stretch]
    first_piece = copies.cumsum() - copies
    places = first_piece[last_stretch] * shape.histories + _number_within_runs(last_stretch)
    histories = np.full((len(stretch), shape.histories), PADDING)
    histories.flat[places] = by_stretch

    is_last_copy = copy == copies[stretch] - 1
    pieces = Pieces(
        begin=stretches.begin[stretch],
        end=stretches.end[stretch],
        is_first=stretches.is_first[stretch],
        advance=np.where(is_last_copy, (stretches.end - stretches.begin)[stretch], 0).astype(np.int32),
        histories=histories,
    )
    return pieces, stretches.user[stretch]


def _choose_lanes(user: Int64[np.ndarray, " pieces"], lanes: int) -> Int64[np.ndarray, " pieces"]:
    """Gives each lane whole users, and about equally many pieces."""
    first_piece_of_user = np.searchsorted(user, user)
    return first_piece_of_user * lanes // len(user)


def _deal_to_lanes(pieces: Pieces, user: Int64[np.ndarray, " pieces"], lanes: int) -> Pieces:
    lane = _choose_lanes(user, lanes)
    step = _number_within_runs(lane)
    grid = np.full((step.max() + 1, lanes), PADDING)
    grid[step, lane] = np.arange(len(user))

    dealt = Pieces(*(column[grid] for column in pieces))
    is_idle = grid == PADDING  # such a lane repeats the last piece, and nothing reads it
    return dealt._replace(histories=np.where(is_idle[..., None], PADDING, dealt.histories))


def _number_within_runs(ascending: Int[np.ndarray, " values"]) -> Int64[np.ndarray, " values"]:
    """[3, 3, 3, 8] -> [0, 1, 2, 0]"""
    return np.arange(len(ascending)) - np.searchsorted(ascending, ascending)
