"""What scoring a whole catalogue takes: its items' vectors, and each history's own items."""

import functools
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import UInt64

from hetero_mmoe.data import own_items
from hetero_mmoe.data.catalogue import as_known, catalogue_of, item_columns, spans
from hetero_mmoe.data.store import Log, Store
from hetero_mmoe.next_item.log_encoder import Ends, LogEncoder
from hetero_mmoe.next_item.top_items import REPEAT_WEIGHTS, TRANSITION_WEIGHTS, Items
from hetero_mmoe.next_item.transitions import Transitions, transitions_of
from hetero_mmoe.storage.saved_model import MODELS, Params, best_step
from hetero_mmoe.storage.workdir import Workdir

_SCORES_AT_A_TIME, _EVENTS_AT_A_TIME = 2**23, 2**18
_LATEST_AT_A_TIME, _LARGE_BASKET = 2**15, 128
_COUNTS = "counts.npz"


class ItemCounts(NamedTuple):
    """What a next-item model counted in training. It is saved beside the weights, which were fitted to it."""

    known: UInt64[np.ndarray, " items"]  # those that training met
    transitions: Transitions | None

    def save(self, model_folder: Path) -> None:
        pairs = vars(self.transitions) if self.transitions else {}
        np.savez(model_folder / _COUNTS, allow_pickle=False, known=self.known, **pairs)


def count_items(workdir: Workdir, among: np.ndarray | None = None) -> ItemCounts:
    """Counts in the workdir's training events. Transitions lead to the rows `among`, by default to all of training."""
    catalogue = catalogue_of(workdir.store, workdir.store)
    transitions = transitions_of(workdir.store, among) if workdir.config.model.aggregates else None
    return ItemCounts(catalogue.items[catalogue.events > 0], transitions)


def load_item_counts(workdir: Workdir) -> ItemCounts:
    """Returns those of the best model, whose folder `best_model` verifies. Format version 2 did not store them."""
    path = workdir.path / MODELS / str(best_step(workdir.path)) / _COUNTS
    if not path.exists():
        return count_items(workdir)
    with np.load(path, allow_pickle=False) as saved:
        arrays = dict(saved)
    known = arrays.pop("known")
    return ItemCounts(known, Transitions(**arrays) if arrays else None)


class CatalogueScorer(LogEncoder):
    """The workdir's model on the items of `store`, and on the events of `log`, by default that store's."""

    def __init__(self, workdir: Workdir, store: Store, log: Log | None = None) -> None:
        super().__init__(workdir.config, workdir.fitted, store if log is None else log)
        assert store.description.next_item is not None
        self.store, self.task, self.catalogue = store, store.description.next_item, catalogue_of(store, workdir.store)
        self._slot, self._workdir = store.description.slot(str(store.description.item)), workdir

    @functools.cached_property
    def _saved_counts(self) -> ItemCounts:
        return load_item_counts(self._workdir)

    def items(self, params: Params, time: int, counts: ItemCounts | None = None) -> Items:
        """Returns the catalogue, with what its side tables said at `time`. The `counts` default to the best model's."""
        counts = counts or self._saved_counts
        of_own, of_neighbours = jax.device_get([params.get(REPEAT_WEIGHTS), params.get(TRANSITION_WEIGHTS)])
        transitions = None if of_neighbours is None else counts.transitions
        ids = self.catalogue.items
        is_known = np.isin(ids, counts.known)
        vectors = self.item_vectors(
            params, len(ids), lambda at: as_known(item_columns(self.store, ids[at], time), self._slot, is_known[at])
        )
        return Items(ids, vectors, of_own, self.task.repeats, is_known, transitions, of_neighbours)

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
        cost = np.maximum(cost, np.minimum(end - start, _LARGE_BASKET) / _LATEST_AT_A_TIME)  # each has its neighbours
        return np.split(np.arange(len(end)), np.flatnonzero(np.diff(cost.cumsum().astype(int))) + 1)
