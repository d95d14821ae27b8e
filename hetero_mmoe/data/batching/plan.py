"""Which rows make up each training step. It follows from the seed and the step, whatever the devices.

Rows are put in classes by the length of their history, and each class is padded to its own length.
Every step takes an equal share of every class. So a batch is still a fair sample of the rows, short
histories do not pay for long ones, and all steps have one shape, which compiles once.

For the streaming encoder, what is dealt is not rows but segments of several rows.
"""

import functools
import itertools

import numpy as np
from jaxtyping import Int, Int64, UInt32

from hetero_mmoe.data import ids

_ROW_COST = 24  # what the experts cost, in events
_LEAST_SAVING = 0.15, 10**6  # a class must repay its compilation: by a share of an epoch's cost, and in events


def length_classes(lengths: Int[np.ndarray, " rows"], cap: int, most: int, per_octave: int = 1) -> tuple[int, ...]:
    """Up to `most` lengths to pad to, the last being `cap`. Each is the round number that saves the most."""
    counts = np.bincount(np.minimum(lengths, cap))
    octaves = [
        range(2**power, 2 ** (power + 1), max(2**power // per_octave, 16)) for power in range(3, cap.bit_length())
    ]
    choices = [length for octave in octaves for length in octave if length < cap]

    def cost(classes: list[int]) -> int:
        return int(counts @ (np.take(classes, np.searchsorted(classes, np.arange(len(counts)))) + _ROW_COST))

    classes = [cap]
    while len(classes) < most:
        trials = [sorted({length, *classes}) for length in choices]
        best, (share, events) = min(trials, key=cost, default=classes), _LEAST_SAVING
        if cost(classes) - cost(best) < max(share * cost(classes), events):
            break
        classes = best
    return tuple(classes)


class Plan:
    """Every epoch shuffles each class, and deals it out to the steps like cards.

    Segments are dealt in order of size, so all steps have about equally many rows, and the same in every epoch.
    """

    def __init__(
        self,
        lengths: Int[np.ndarray, " cards"],
        classes: tuple[int, ...],
        batch_size: int,
        seed: int,
        sizes: Int[np.ndarray, " cards"] | None = None,
    ) -> None:
        """`lengths` are those of the training rows, which come first in a store, or of segments of these `sizes`."""
        self.classes, self._seed = classes, seed
        sizes = np.ones(len(lengths), np.uint8) if sizes is None else sizes
        self.steps_per_epoch = -(-int(sizes.sum()) // batch_size)
        class_of, largest = np.searchsorted(classes[:-1], lengths), int(sizes.max())
        self._rank = (class_of * largest + largest - sizes).astype(np.min_scalar_type(len(classes) * largest))
        self._dealt_sizes = sizes[np.argsort(self._rank, kind="stable")]
        counts = np.bincount(class_of, minlength=len(classes))
        self._edges = np.r_[0, np.cumsum(counts)]
        self.capacities: list[int] = np.maximum(-(-counts // self.steps_per_epoch), 1).tolist()
        self._order = functools.lru_cache(maxsize=1)(self._shuffled)

    def _shuffled(self, epoch: int) -> Int64[np.ndarray, " cards"]:
        order = np.random.default_rng([self._seed, epoch]).permutation(len(self._rank))
        return order[np.argsort(self._rank[order], kind="stable")]

    def size(self, step: int) -> int:
        """Returns the number of rows in a step."""
        return int(self._dealt_sizes[step % self.steps_per_epoch :: self.steps_per_epoch].sum())

    def most_rows(self, group: int, piles: int) -> int:
        """The most that a pile ever gets, when a step deals its share of one class to `piles`."""
        sizes = self._dealt_sizes[self._edges[group] : self._edges[group + 1]]
        return int(np.bincount(np.arange(len(sizes)) % (self.steps_per_epoch * piles), sizes).max(initial=1))

    def rows(self, step: int) -> list[Int64[np.ndarray, " rows"]]:
        """Returns a step's rows for each class of lengths, at most its capacity."""
        epoch, hand = divmod(step, stride := self.steps_per_epoch)
        order, edges = self._order(epoch), self._edges
        return [order[start + (hand - start) % stride : end : stride] for start, end in itertools.pairwise(edges)]

    def seeds(self, step: int, rows: Int[np.ndarray, "*shape"]) -> UInt32[np.ndarray, "*shape"]:
        """A random number for each row, wherever in the step's arrays it lies."""
        salt = np.random.default_rng([self._seed, step, 1]).integers(2**62)
        return ids.scramble(rows + salt).astype(np.uint32)
