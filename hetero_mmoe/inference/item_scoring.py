"""Runs a next-item model over a log: the vectors of its items, and of its users after any of their events."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict
from jaxtyping import Float32, Int64

from hetero_mmoe import compiling
from hetero_mmoe.data import own_items
from hetero_mmoe.data.batching.batches import Batcher, split_time
from hetero_mmoe.data.catalogue import as_known, catalogue_of, item_columns, spans
from hetero_mmoe.data.store import Log, Store
from hetero_mmoe.errors import InputError
from hetero_mmoe.inference.top_items import REPEAT_WEIGHTS, Items
from hetero_mmoe.model.encoders.streaming import NEVER
from hetero_mmoe.model.recommender import Recommender
from hetero_mmoe.saved_model import Params
from hetero_mmoe.tasks import NOT_A_NUMBER
from hetero_mmoe.workdir import Workdir

LATEST = 2**62  # as a time: dated side tables give their last rows
_TIMELINES, _PIECE, _WINDOWS, _ITEMS = 32, 64, 256, 4096  # the shapes that are compiled
_EVENTS_IN_A_PART, _SCORES_AT_A_TIME, _EVENTS_AT_A_TIME = 2**18, 2**23, 2**18
Ends = Int64[np.ndarray, " histories"]


def recommender(workdir: Workdir) -> Recommender:
    return Recommender(workdir.fitted.fields, workdir.tasks, workdir.config.model)


class CatalogueScorer:
    """The workdir's model on the items of `store`, and on the events of `log`, by default that store's.

    A history is a range of the events, from its user's first.
    """

    def __init__(self, workdir: Workdir, store: Store, log: Log | None = None) -> None:
        self.model, self.store, self.log = recommender(workdir), store, store if log is None else log
        assert store.description.next_item is not None
        self.task, self.catalogue = store.description.next_item, catalogue_of(store, workdir.store)
        self._batcher = Batcher(self.log, workdir.fitted, workdir.config)
        self._slot = store.description.slot(str(store.description.item))
        # With a window as long as a piece, a memory holds the tokens of the whole piece.
        by_piece = dataclasses.replace(self.model, config=dataclasses.replace(self.model.config, window=_PIECE))
        self._blank = by_piece.blank_memory
        self._advance, self._items, self._users = (
            _compiled(model, method)
            for model, method in ((by_piece, "remember"), (self.model, "items"), (self.model, "users"))
        )

    def items(self, params: Params, time: int) -> Items:
        """Returns the catalogue, with what its side tables said at `time`."""
        ids, tree = self.catalogue.items, jax.device_put(unflatten_dict(params, sep="/"))
        vectors = np.empty((len(ids), self.model.config.width), np.float32)
        for at in _pieces(len(ids), min(_ITEMS, len(ids))):
            stored = as_known(item_columns(self.store, ids[at], time), self._slot, self.catalogue.events[at] > 0)
            vectors[at] = self._items(tree, self._batcher.item_cells(stored))
        if not np.isfinite(vectors.sum()):
            raise InputError(NOT_A_NUMBER)
        return Items(ids, vectors, jax.device_get(params.get(REPEAT_WEIGHTS)), self.task.repeats)

    def users(self, params: Params, start: Ends, end: Ends) -> Float32[np.ndarray, "histories D"]:
        """Returns the user vector of each history. A user's events are encoded once for all of them."""
        tree, window = jax.device_put(unflatten_dict(params, sep="/")), self.model.config.window
        vectors = np.empty((len(end), self.model.config.width), np.float32)
        firsts, user = np.unique(start, return_inverse=True)
        np.maximum.at(lasts := firsts.copy(), user, end)
        part_of = (lasts - firsts).cumsum() // _EVENTS_IN_A_PART
        for part in np.unique(part_of):
            events, tokens = self._tokens(tree, firsts[part_of == part], lasts[part_of == part])
            histories = np.flatnonzero(part_of[user] == part)
            for at in (histories[piece] for piece in _pieces(len(histories), _WINDOWS)):
                rows = end[at, None] + np.arange(-window, 0)
                is_real, time = rows >= start[at, None], split_time(self.log.events["time"][rows.clip(min=0)])
                time[~is_real] = NEVER
                place = np.searchsorted(events, end[at] - 1)[:, None] + np.arange(1 - window, 1)
                vectors[at] = self._users(tree, tokens[np.where(is_real, place, -1)], time)
        return vectors

    def own(self, start: Ends, end: Ends) -> own_items.OwnItems:
        """Returns the own items of some histories."""
        history, rows = spans(start, end)
        items, times, engagements = (self.log.events[name][rows] for name in (self._slot, "time", "engagement"))
        return own_items.of_events(
            history, items, times, rows + 1 - start[history], own_items.is_target(self.task, engagements)
        )

    def groups(self, start: Ends, end: Ends) -> list[Ends]:
        """Returns the histories' numbers in groups that are small enough to score together."""
        cost = np.maximum((end - start) / _EVENTS_AT_A_TIME, len(self.catalogue.items) / _SCORES_AT_A_TIME)
        return np.split(np.arange(len(end)), np.flatnonzero(np.diff(cost.cumsum().astype(int))) + 1)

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


def _compiled(model: Recommender, method: str) -> Any:
    return jax.jit(
        lambda tree, *x: model.apply({"params": tree}, *x, method=method), compiler_options=compiling.options()
    )


def _pieces(count: int, size: int) -> Iterator[Int64[np.ndarray, " size"]]:
    """Yields the numbers up to `count` in pieces of one size. The last repeats its last number."""
    return (np.arange(start, start + size).clip(max=count - 1) for start in range(0, count, size))
