"""What scoring a whole catalogue takes: its items' vectors, and each history's own items."""

import functools

import jax
import numpy as np

from hetero_mmoe.data import own_items
from hetero_mmoe.data.catalogue import as_known, catalogue_of, item_columns, spans
from hetero_mmoe.data.store import Log, Store
from hetero_mmoe.data.transitions import Transitions, transitions_of
from hetero_mmoe.inference.log_encoder import Ends, LogEncoder
from hetero_mmoe.inference.top_items import REPEAT_WEIGHTS, TRANSITION_WEIGHTS, Items
from hetero_mmoe.saved_model import Params
from hetero_mmoe.workdir import Workdir

_SCORES_AT_A_TIME, _EVENTS_AT_A_TIME = 2**23, 2**18
_LATEST_AT_A_TIME, _LARGE_BASKET = 2**15, 128


class CatalogueScorer(LogEncoder):
    """The workdir's model on the items of `store`, and on the events of `log`, by default that store's."""

    def __init__(self, workdir: Workdir, store: Store, log: Log | None = None) -> None:
        super().__init__(workdir.config, workdir.fitted, store if log is None else log)
        assert store.description.next_item is not None
        self.store, self.task, self.catalogue = store, store.description.next_item, catalogue_of(store, workdir.store)
        self._slot, self._trained = store.description.slot(str(store.description.item)), workdir.store

    @functools.cached_property
    def transitions(self) -> Transitions:
        return transitions_of(self._trained)

    def items(self, params: Params, time: int) -> Items:
        """Returns the catalogue, with what its side tables said at `time`."""
        of_own, of_neighbours = jax.device_get([params.get(REPEAT_WEIGHTS), params.get(TRANSITION_WEIGHTS)])
        transitions = None if of_neighbours is None else self.transitions
        ids, is_known = self.catalogue.items, self.catalogue.events > 0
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
