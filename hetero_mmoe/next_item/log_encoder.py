"""Runs a next-item model over a log: the vectors of items, and of users after any of their events."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict
from jaxtyping import Float32, Int64

from hetero_mmoe import compiling
from hetero_mmoe.config import Config
from hetero_mmoe.data.arrays import Columns
from hetero_mmoe.data.batching.batches import Batcher, split_time
from hetero_mmoe.data.catalogue import spans
from hetero_mmoe.data.fitted import Fitted
from hetero_mmoe.data.store import Log
from hetero_mmoe.errors import InputError
from hetero_mmoe.model.encoders.streaming import NEVER
from hetero_mmoe.next_item.model import Recommender
from hetero_mmoe.next_item.window_reader import count_tokens_read
from hetero_mmoe.storage.saved_model import Params
from hetero_mmoe.tasks import ANY_EVENT, NOT_A_NUMBER

_TIMELINES, _PIECE, _WINDOWS, _ITEMS = 32, 64, 256, 4096  # the shapes that are compiled
_EVENTS_IN_A_PART = 2**18
Ends = Int64[np.ndarray, " histories"]


def recommender(config: Config, fitted: Fitted) -> Recommender:
    # The models of earlier releases were validated on one window whatever they read, and keep those scores.
    tokens_kept = count_tokens_read(config.model) if fitted.keeps_tokens_read else config.model.window
    return Recommender(fitted.fields, (ANY_EVENT,), config.model, tokens_kept=tokens_kept)


class LogEncoder:
    """A history is a range of the log's events, from its user's first."""

    def __init__(self, config: Config, fitted: Fitted, log: Log) -> None:
        self.model, self.log, self._batcher = recommender(config, fitted), log, Batcher(log, fitted, config)
        # With a window as long as a piece, a memory holds the tokens of the whole piece.
        by_piece = dataclasses.replace(self.model, tokens_kept=_PIECE)
        self._blank = by_piece.blank_memory
        self._advance, self._items, self._users = (
            _compiled(model, method)
            for model, method in ((by_piece, "remember"), (self.model, "items"), (self.model, "users"))
        )

    def item_vectors(
        self, params: Params, count: int, stored: Callable[[np.ndarray], Columns]
    ) -> Float32[np.ndarray, "count D"]:
        """Returns the vectors of `count` items. `stored` gives the columns of some of them, by their positions."""
        tree = jax.device_put(unflatten_dict(params, sep="/"))
        vectors = np.empty((count, self.model.config.width), np.float32)
        for at in pieces(count, min(_ITEMS, count)):
            vectors[at] = self._items(tree, self._batcher.item_cells(stored(at)))
        if not np.isfinite(vectors.sum()):
            raise InputError(NOT_A_NUMBER)
        return vectors

    def users(self, params: Params, start: Ends, end: Ends) -> Float32[np.ndarray, "histories D"]:
        """Returns the user vector of each history. A user's events are encoded once for all of them."""
        tree, window = jax.device_put(unflatten_dict(params, sep="/")), self.model.tokens_kept
        vectors = np.empty((len(end), self.model.config.width), np.float32)
        firsts, user = np.unique(start, return_inverse=True)
        np.maximum.at(lasts := firsts.copy(), user, end)
        part_of = (lasts - firsts).cumsum() // _EVENTS_IN_A_PART
        for part in np.unique(part_of):
            events, tokens = self._tokens(tree, firsts[part_of == part], lasts[part_of == part])
            histories = np.flatnonzero(part_of[user] == part)
            for at in (histories[piece] for piece in pieces(len(histories), _WINDOWS)):
                rows = end[at, None] + np.arange(-window, 0)
                is_real, time = rows >= start[at, None], split_time(self.log.events["time"][rows.clip(min=0)])
                time[~is_real] = NEVER
                place = np.searchsorted(events, end[at] - 1)[:, None] + np.arange(1 - window, 1)
                vectors[at] = self._users(tree, tokens[np.where(is_real, place, -1)], time)
        return vectors

    def _tokens(self, tree: Any, start: Ends, end: Ends) -> tuple[Int64[np.ndarray, " events"], np.ndarray]:
        """Returns the rows of some users' events and their tokens, followed by one blank token.

        The users are packed end to end into a few timelines, which are encoded a piece at a time.
        """
        user, events = spans(start, end)
        timeline = ((end - start).cumsum() - (end - start))[user] * _TIMELINES // max(len(events), 1)
        place = np.arange(len(events)) - np.searchsorted(timeline, timeline)
        grid = np.zeros((_TIMELINES, (place.max(initial=0) // _PIECE + 1) * _PIECE), np.int64)
        grid[timeline, place] = events
        found, memory = np.zeros((len(events) + 1, self.model.config.width), np.float32), None
        by_piece, shifts = np.argsort(place // _PIECE, stable=True), self._batcher.shifts(grid)
        for number, own in enumerate(np.split(by_piece, np.bincount(place // _PIECE).cumsum()[:-1])):
            columns = slice(number * _PIECE, (number + 1) * _PIECE)
            timelines = self._batcher.packed(grid[:, columns], shifts=shifts[:, columns])
            cuts = jnp.arange(_TIMELINES), jnp.full(_TIMELINES, _PIECE)
            memory = self._advance(tree, timelines, *cuts, memory or self._blank(timelines))
            found[own] = np.asarray(memory.tokens)[timeline[own], place[own] % _PIECE]
        return events, found


def distinct_histories(start: Ends, end: Ends) -> tuple[Ends, Ends, Int64[np.ndarray, " rows"]]:
    """Returns the start and end of each distinct history, and each row's. Users' ranges never overlap."""
    _, first, history = np.unique(start + end, return_index=True, return_inverse=True)
    return start[first], end[first], history


def _compiled(model: Recommender, method: str) -> Any:
    return compiling.jit(lambda tree, *x: model.apply({"params": tree}, *x, method=method))


def pieces(count: int, size: int) -> Iterator[Int64[np.ndarray, " size"]]:
    """Yields the numbers up to `count` in pieces of one size. The last repeats its last number."""
    return (np.arange(start, start + size).clip(max=count - 1) for start in range(0, count, size))
