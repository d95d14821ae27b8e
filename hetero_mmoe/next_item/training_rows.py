"""The training rows of a `next_item` task. Each is an event to predict, which is called a target."""

import numpy as np
from jaxtyping import Bool, Int64

from hetero_mmoe.data.catalogue import item_slot
from hetero_mmoe.data.store import Store
from hetero_mmoe.hashing import scramble


class TrainingRows:
    """The columns of those rows, which are in the order of their events."""

    def __init__(self, store: Store) -> None:
        rows = store.rows("train")
        self.event = store.impressions["event"][rows]
        self.item = store.impressions[item_slot(store.description)][rows]
        self.start = store.impressions["start"][rows]  # the row's history is this range of events
        self.end = store.impressions["end"][rows]

    def find(self, events: Int64[np.ndarray, "*shape"]) -> Int64[np.ndarray, "*shape"]:
        """Returns the row of each event that is a target, and a neighbouring row for any other."""
        return np.searchsorted(self.event, events).clip(max=len(self.event) - 1)

    def lacks_history(self, targets: Int64[np.ndarray, "*shape"], step: int) -> Bool[np.ndarray, "*shape"]:
        """Returns which targets are trained without a history in this step.

        A user's first target loses its history in a quarter of the steps. Otherwise, in a log where every target
        follows some event, the vector of a user with no event would never be trained.
        """
        rows = self.find(targets)
        is_users_first = (rows == 0) | (self.start[rows] != self.start[rows - 1])
        is_drawn = scramble(targets + (step << 32)) % 4 == 0
        return (self.end[rows] == self.start[rows]) | (is_users_first & is_drawn)
