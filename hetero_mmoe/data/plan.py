"""Which rows make up each training step. It follows from the seed and the step, whatever the devices.

Rows are put in classes by the length of their history, and each class is padded to its own length.
Every step takes an equal share of every class. So a batch is still a fair sample of the rows, short
histories do not pay for long ones, and all steps have one shape, which compiles once.
"""

import functools
import itertools

import numpy as np
from jaxtyping import Int, Int64, UInt32

from hetero_mmoe.data import ids

_ROW_COST = 24  # what the experts cost, in events
_LEAST_SAVING = 0.15, 10**6  # a class must repay its compilation: by a share of an epoch's cost, and in events


def length_classes(lengths: Int[np.ndarray, " rows"], cap: int, most: int) -> tuple[int, ...]:
    """Up to `most` lengths to pad to, the last being `cap`. Each is the power of two that saves the most."""
    counts = np.bincount(np.minimum(lengths, cap))

    def cost(classes: list[int]) -> int:
        return int(counts @ (np.take(classes, np.searchsorted(classes, np.arange(len(counts)))) + _ROW_COST))

    classes = [cap]
    while len(classes) < most:
        trials = [sorted({2**power, *classes}) for power in range(3, (cap - 1).bit_length())]
        best, (share, events) = min(trials, key=cost, default=classes), _LEAST_SAVING
        if cost(classes) - cost(best) < max(share * cost(classes), events):
            break
        classes = best
    return tuple(classes)


class Plan:
    """Every epoch shuffles each class, and deals its rows out to the steps like cards."""

    def __init__(self, lengths: Int[np.ndarray, " rows"], classes: tuple[int, ...], batch_size: int, seed: int) -> None:
        """`lengths` are those of the training rows, which come first in a store."""
        self.classes, self._seed = classes, seed
        self.steps_per_epoch = -(-len(lengths) // batch_size)
        self._class_of = np.searchsorted(classes[:-1], lengths).astype(np.uint8)
        counts = np.bincount(self._class_of, minlength=len(classes))
        self._edges = np.r_[0, np.cumsum(counts)]
        self.capacities: list[int] = np.maximum(-(-counts // self.steps_per_epoch), 1).tolist()
        self._order = functools.lru_cache(maxsize=1)(self._shuffled)

    def _shuffled(self, epoch: int) -> Int64[np.ndarray, " rows"]:
        order = np.random.default_rng([self._seed, epoch]).permutation(len(self._class_of))
        return order[np.argsort(self._class_of[order], kind="stable")]

    def size(self, step: int) -> int:
        return len(range(step % self.steps_per_epoch, len(self._class_of), self.steps_per_epoch))

    def rows(self, step: int) -> list[Int64[np.ndarray, " rows"]]:
        """For each class, at most its capacity."""
        epoch, hand = divmod(step, stride := self.steps_per_epoch)
        order, edges = self._order(epoch), self._edges
        return [order[start + (hand - start) % stride : end : stride] for start, end in itertools.pairwise(edges)]

    def seeds(self, step: int, rows: Int[np.ndarray, "*shape"]) -> UInt32[np.ndarray, "*shape"]:
        """A random number for each row, wherever in the step's arrays it lies."""
        salt = np.random.default_rng([self._seed, step, 1]).integers(2**62)
        return ids.scramble(rows + salt).astype(np.uint32)
