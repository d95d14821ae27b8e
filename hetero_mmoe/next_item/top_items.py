"""Scores all items for some user vectors, and finds the best. It is NumPy alone, so an export shares it."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float32, Int64, UInt64

from hetero_mmoe.data import ids, own_items
from hetero_mmoe.data.own_items import OwnItems
from hetero_mmoe.errors import InputError
from hetero_mmoe.next_item.transitions import Transitions
from hetero_mmoe.tasks import NOT_A_NUMBER

REPEAT_WEIGHTS, TRANSITION_WEIGHTS = "repeats/weights", "transitions/weights"
ItemScores = Float32[np.ndarray, "users items"]
_Numbers = Int64[np.ndarray, " entries"]


class Entries(NamedTuple):
    """Some items of some histories, whose scores get a linear term."""

    history: _Numbers
    item: _Numbers
    features: Float32[np.ndarray, "entries features"]

    def add_to(self, scores: ItemScores, weights: Float32[np.ndarray, " features"]) -> None:
        scores[self.history, self.item] += self.features @ weights


@dataclass
class Items:
    """score(i) = u . v_i, + a term if i is one of the user's own items, + one if it is a neighbour of the latest."""

    ids: UInt64[np.ndarray, " items"]  # sorted
    vectors: Float32[np.ndarray, "items D"]
    weights: Float32[np.ndarray, " features"] | None  # of the own items
    repeats: bool  # whether an item that the user has had may come again
    is_known: Bool[np.ndarray, " items"] | None = None  # whether training met it
    transitions: Transitions | None = None
    transition_weights: Float32[np.ndarray, " features"] | None = None  # the last scales the score so far

    def scores(self, users: Float32[np.ndarray, "users D"], own: OwnItems) -> ItemScores:
        """Returns the logits of the next item, with -inf for those that may not come."""
        scores = self.products(users)
        if self.weights is not None:
            self.own_entries(scores, own).add_to(scores, self.weights)
        if self.transition_weights is not None:
            scores *= self.transition_weights[-1]
            self.neighbours(own).add_to(scores, self.transition_weights[:-1])
        return self.without_barred(scores, *self.listed(own))

    def products(self, users: Float32[np.ndarray, "users D"]) -> ItemScores:
        if not np.isfinite(users).all():
            raise InputError(NOT_A_NUMBER)
        return users @ self.vectors.T

    def listed(self, own: OwnItems) -> tuple[OwnItems, _Numbers]:
        """Returns the own items that are in the catalogue, and their numbers."""
        at = ids.positions(self.ids, own.item)
        return own.where(at >= 0), at[at >= 0]

    def own_entries(self, products: ItemScores, own: OwnItems) -> Entries:
        """Their features are those of `own_items.features`, and last the log probability by the vectors alone."""
        at = ids.positions(self.ids, own.item)
        log_probability = products[own.history, at] - log_totals(products)[own.history]
        features = np.column_stack([own_items.features(own), log_probability])
        return Entries(own.history[at >= 0], at[at >= 0], features[at >= 0])

    def neighbours(self, own: OwnItems) -> Entries:
        assert self.transitions is not None
        history, item, strengths = self.transitions.of(own)
        at = self._of_neighbours[item]
        return Entries(history[at >= 0], at[at >= 0], strengths[at >= 0])

    @functools.cached_property
    def _of_neighbours(self) -> Int64[np.ndarray, " neighbours"]:
        assert self.transitions is not None
        return ids.positions(self.ids, self.transitions.items)

    def is_barred(self, own: OwnItems) -> Bool[np.ndarray, " entries"]:
        return (own.times_had > 0) & (not self.repeats)

    def without_barred(self, scores: np.ndarray, own: OwnItems, at: _Numbers) -> np.ndarray:
        barred = self.is_barred(own)
        scores[own.history[barred], at[barred]] = -np.inf
        return scores


def log_totals(scores: ItemScores) -> Float32[np.ndarray, " users"]:
    """Returns each row's logsumexp."""
    top = scores.max(axis=1, keepdims=True, initial=np.finfo(np.float32).min)
    return top[:, 0] + np.log(np.maximum(np.exp(shifted := scores - top, out=shifted).sum(axis=1), 1))


def check_k(k: object) -> None:
    if not isinstance(k, int | np.integer) or isinstance(k, bool) or k < 1:
        raise InputError(f"`k` cannot be {k!r}. It takes a whole number from 1.")


def top_k(scores: ItemScores, k: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Returns the row, the rank, the item's number and its probability, for each row's best items that may come."""
    chosen = best(scores, k)
    logits = np.take_along_axis(scores, chosen, axis=1)
    row, place = np.nonzero(logits > -np.inf)
    return row, place + 1, chosen[row, place], np.exp(logits[row, place] - log_totals(scores)[row])


def best(scores: ItemScores, k: int) -> Int64[np.ndarray, "users k"]:
    """Returns the numbers of each row's `k` highest scores, from the highest down."""
    k = min(k, scores.shape[1])
    chosen = np.sort(np.argpartition(scores, -k, axis=1)[:, -k:], axis=1)
    return np.take_along_axis(chosen, np.argsort(-np.take_along_axis(scores, chosen, 1), axis=1, stable=True), 1)
