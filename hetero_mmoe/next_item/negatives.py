"""The negatives that all targets of a step share, and which of them do not count against a target."""

import numpy as np
from jaxtyping import Bool, Float, Int64

from hetero_mmoe.data import ids
from hetero_mmoe.data.ranges import expand_ranges
from hetero_mmoe.next_item.catalogue import Catalogue
from hetero_mmoe.next_item.training_rows import TrainingRows

_POPULARITY_POWER = 0.5  # a negative is drawn in proportion to this power of its item's events
_MOST_PAST_ITEMS = 4096  # without repeats, a user's latest so many items are no negatives


class NegativeSampler:
    """Items are known by their numbers in the catalogue. One with no event in training is never drawn."""

    def __init__(self, catalogue: Catalogue, rows: TrainingRows, count: int, repeats: bool) -> None:
        self._catalogue = catalogue
        self._rows = rows
        self._repeats = repeats
        self._drawable = np.flatnonzero(catalogue.events)
        self._expected_draws = compute_expected_draws(catalogue.events[self._drawable] ** _POPULARITY_POWER, count)
        self._cumulative_draws = self._expected_draws.cumsum()

    def draw(self, random: np.random.Generator) -> tuple[Int64[np.ndarray, " S"], Float[np.ndarray, " S"]]:
        """Returns some items, and the log of how often each is expected among them.

        The sample is stratified: one draw falls in each unit of the cumulative expectation, which lowers the variance.
        """
        count = round(self._cumulative_draws[-1])
        points = np.arange(count) + random.random(count)
        drawn = np.searchsorted(self._cumulative_draws, points).clip(max=len(self._drawable) - 1)
        return self._drawable[drawn], np.log(self._expected_draws[drawn], dtype=np.float32)

    def find_skipped(
        self,
        targets: Int64[np.ndarray, " B"],
        target_items: Int64[np.ndarray, " B"],
        negatives: Int64[np.ndarray, " S"],
    ) -> Bool[np.ndarray, "B S"]:
        """Returns which negatives are a target's item or, without repeats, an item that its user has had."""
        is_target_item = target_items[:, None] == negatives[None]
        if self._repeats:
            return is_target_item
        return is_target_item | self._find_past_items(self._rows.find(targets), negatives)

    def _find_past_items(
        self, target_rows: Int64[np.ndarray, " B"], negatives: Int64[np.ndarray, " S"]
    ) -> Bool[np.ndarray, "B S"]:
        """A user's earlier rows are looked through once, for all of that user's targets."""
        rows = self._rows
        user_starts, user_of_target = np.unique(rows.start[target_rows], return_inverse=True)
        last_rows = np.zeros_like(user_starts)
        np.maximum.at(last_rows, user_of_target, target_rows)
        first_rows = np.maximum(np.searchsorted(rows.event, user_starts), last_rows - _MOST_PAST_ITEMS)
        user, earlier_rows = expand_ranges(first_rows, last_rows)

        # The event at which each user had each item. The last column takes the items that are no negatives.
        items, item_of_negative = np.unique(self._catalogue.items[negatives], return_inverse=True)
        had_at = np.full((len(user_starts), len(items) + 1), np.iinfo(np.int64).max)
        had_at[user, ids.positions(items, rows.item[earlier_rows])] = rows.event[earlier_rows]
        return had_at[:, item_of_negative][user_of_target] < rows.end[target_rows, None]


def compute_expected_draws(weights: Float[np.ndarray, " items"], count: int) -> Float[np.ndarray, " items"]:
    """Returns how often each item is among `count` negatives: in proportion to its weight, but at most once."""
    if count >= len(weights):
        return np.ones(len(weights))
    descending = np.sort(weights)[::-1]
    weight_of_rest = descending[::-1].cumsum()[::-1]
    # With the k heaviest items drawn for certain, the others share count - k draws. The least k that fits is taken.
    scales = (count - np.arange(count)) / weight_of_rest[:count]
    fits = scales * descending[:count] <= 1
    return np.minimum(weights * scales[fits.argmax()], 1)
