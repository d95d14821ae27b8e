"""The items most like an item, by the cosine of their vectors. It is NumPy alone, so an export shares it."""

import numpy as np
from jaxtyping import Bool, Float32

from hetero_mmoe.data.catalogue import LATEST, Tables, item_columns, item_slot
from hetero_mmoe.next_item.top_items import ItemFilter, ItemNumbers, Items, TopItems, find_best_allowed


class SimilarItems:
    """Finds the exact nearest neighbours in a catalogue, whose attributes are in `tables`.

    Attributes:
        is_blank: The items that have neither an event in training nor an attribute. They all share one vector, which
            says nothing of them. So they have no neighbours, and are no item's neighbour.
    """

    def __init__(self, items: Items, tables: Tables) -> None:
        self.is_blank = _find_blank_items(items, tables)
        self._blank_items = np.flatnonzero(self.is_blank)
        self._vectors = items.vectors
        norms = np.sqrt(np.einsum("id,id->i", items.vectors, items.vectors))
        self._inverse_norms: Float32[np.ndarray, " items"] = 1 / np.maximum(norms, np.finfo(np.float32).eps)

    def find(self, queries: ItemNumbers, k: int, item_filter: ItemFilter) -> TopItems:
        """Returns the `k` nearest allowed items of each query, with their cosines."""
        cosines = (self._vectors[queries] * self._inverse_norms[queries, None]) @ self._vectors.T
        cosines *= self._inverse_norms
        cosines[np.arange(len(queries)), queries] = -np.inf
        cosines[:, self._blank_items] = -np.inf
        cosines[self.is_blank[queries]] = -np.inf
        top = find_best_allowed(cosines, k, item_filter)
        return top._replace(score=top.score.clip(-1, 1))  # rounding can give equal vectors a little over 1


def _find_blank_items(items: Items, tables: Tables) -> Bool[np.ndarray, " items"]:
    if items.is_known is None:  # an old export does not say which items training met
        return np.zeros(len(items.ids), bool)
    is_blank = ~items.is_known
    new_items = np.flatnonzero(is_blank)
    attributes = item_columns(tables, items.ids[new_items], LATEST)
    del attributes[item_slot(tables.description)]
    for column in attributes.values():
        has_value = ~np.isnan(column) if column.dtype.kind == "f" else column != 0  # 0 is a missing id or list
        is_blank[new_items[has_value]] = False
    return is_blank
