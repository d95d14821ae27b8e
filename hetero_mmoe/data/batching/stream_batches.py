"""Cuts whole histories into chunks of one shape, for a model that carries a state from each chunk to the next.

The batches are laid out as for a stateful RNN. A batch has several parallel *streams*. A stream takes one user after
another, and one chunk of that user's events at each step. A history is read in the chunk in which it ends, so a user's
events are encoded once for all of that user's histories.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, Int64

from hetero_mmoe.data.batching.batches import PADDING
from hetero_mmoe.data.ranges import expand_ranges


class ChunkShape(NamedTuple):
    streams: int
    events: int  # in a chunk
    histories: int  # the most that are read in a chunk. If more end there, the chunk is repeated


class Chunks(NamedTuple):
    start: Int64[np.ndarray, "*shape"]  # a chunk is this range of the log's events, which are all one user's
    end: Int64[np.ndarray, "*shape"]
    is_first: Bool[np.ndarray, "*shape"]  # of its user, so that it starts from the initial state
    carried: Int[np.ndarray, "*shape"]  # how many of its events the next step's state has: none if that repeats it
    histories: Int64[np.ndarray, "*shape H"]  # the numbers of those that are read, then PADDING


def plan_chunks(start: Int[np.ndarray, " histories"], end: Int[np.ndarray, " histories"], shape: ChunkShape) -> Chunks:
    """Returns the chunks by step and by stream. A history is a range of a log's events, from its user's first."""
    chunks, user = _repeat_chunks(_cut_into_chunks(start, end, shape.events), shape)
    return _arrange_in_streams(chunks, user, shape.streams)


def join_unread_steps(plan: Chunks, count: int) -> list[tuple[Chunks, bool]]:
    """Returns each step's chunks, and whether it is joined from `count` steps in a row that read no history.

    Those steps have the same user in each stream, since a user's last chunk is always read.
    """
    is_read = (plan.histories != PADDING).reshape(len(plan.start), -1).any(axis=1)
    steps = []
    number = 0
    while number < len(is_read):
        chunks = Chunks(*(column[number] for column in plan))
        is_joined = count > 1 and number + count < len(is_read) and not is_read[number : number + count].any()
        number += count if is_joined else 1
        if is_joined:
            end = plan.end[number - 1]
            chunks = chunks._replace(end=end, carried=(end - chunks.start).astype(np.int32))
        steps.append((chunks, is_joined))
    return steps


def count_steps(start: Int[np.ndarray, " histories"], end: Int[np.ndarray, " histories"], shape: ChunkShape) -> int:
    """Returns the length of the plan, without making it."""
    distinct = _cut_into_chunks(start, end, shape.events)
    user = distinct.user.repeat(_count_repeats(distinct, shape))
    return int(np.bincount(_choose_streams(user, shape.streams)).max())


class _DistinctChunks(NamedTuple):
    """Each user's events in consecutive chunks, before any of those is repeated."""

    user: Int64[np.ndarray, " distinct"]
    start: Int64[np.ndarray, " distinct"]
    end: Int64[np.ndarray, " distinct"]
    is_first: Bool[np.ndarray, " distinct"]
    of_history: Int64[np.ndarray, " histories"]  # the chunk in which each history ends


def _cut_into_chunks(start: np.ndarray, end: np.ndarray, length: int) -> _DistinctChunks:
    user_start, user_of_history = np.unique(start, return_inverse=True)
    user_end = user_start.copy()
    np.maximum.at(user_end, user_of_history, end)

    counts = np.maximum(user_end - user_start - 1, 0) // length + 1
    user, number = expand_ranges(np.zeros_like(counts), counts)
    chunk_start = user_start[user] + number * length
    chunk_end = np.minimum(chunk_start + length, user_end[user])
    first_chunk = counts.cumsum() - counts
    of_history = first_chunk[user_of_history] + np.maximum(end - start - 1, 0) // length
    return _DistinctChunks(user, chunk_start, chunk_end, number == 0, of_history)


def _count_repeats(distinct: _DistinctChunks, shape: ChunkShape) -> Int64[np.ndarray, " distinct"]:
    """Returns how many times each chunk must run, to read all the histories that end in it."""
    endings = np.bincount(distinct.of_history, minlength=len(distinct.user))
    return np.maximum(-(-endings // shape.histories), 1)


def _repeat_chunks(distinct: _DistinctChunks, shape: ChunkShape) -> tuple[Chunks, np.ndarray]:
    """Returns all the chunks that run, user by user, and the user of each."""
    repeats = _count_repeats(distinct, shape)
    chunk, repeat = expand_ranges(np.zeros_like(repeats), repeats)

    by_chunk = np.argsort(distinct.of_history, stable=True)
    last_chunk = distinct.of_history[by_chunk]
    first_repeat = repeats.cumsum() - repeats
    places = first_repeat[last_chunk] * shape.histories + _number_within_groups(last_chunk)
    histories = np.full((len(chunk), shape.histories), PADDING)
    histories.flat[places] = by_chunk

    is_last_repeat = repeat == repeats[chunk] - 1
    chunks = Chunks(
        start=distinct.start[chunk],
        end=distinct.end[chunk],
        is_first=distinct.is_first[chunk],
        carried=np.where(is_last_repeat, (distinct.end - distinct.start)[chunk], 0).astype(np.int32),
        histories=histories,
    )
    return chunks, distinct.user[chunk]


def _choose_streams(user: Int64[np.ndarray, " chunks"], streams: int) -> Int64[np.ndarray, " chunks"]:
    """Gives each stream whole users, and about equally many chunks."""
    first_chunk_of_user = np.searchsorted(user, user)
    return first_chunk_of_user * streams // len(user)


def _arrange_in_streams(chunks: Chunks, user: Int64[np.ndarray, " chunks"], streams: int) -> Chunks:
    stream = _choose_streams(user, streams)
    step = _number_within_groups(stream)
    grid = np.full((step.max() + 1, streams), PADDING)
    grid[step, stream] = np.arange(len(user))

    arranged = Chunks(*(column[grid] for column in chunks))
    is_idle = grid == PADDING  # such a stream repeats the last chunk, and nothing reads it
    return arranged._replace(histories=np.where(is_idle[..., None], PADDING, arranged.histories))


def _number_within_groups(ascending: Int[np.ndarray, " values"]) -> Int64[np.ndarray, " values"]:
    """[3, 3, 3, 8] -> [0, 1, 2, 0]"""
    return np.arange(len(ascending)) - np.searchsorted(ascending, ascending)
