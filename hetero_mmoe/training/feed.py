"""The input of each training step, laid out for the devices."""

import numpy as np

from hetero_mmoe.batch import Batch, Examples
from hetero_mmoe.config import Config
from hetero_mmoe.data.batches import Batcher, padded
from hetero_mmoe.data.fitted import Fitted
from hetero_mmoe.data.plan import Plan, length_classes
from hetero_mmoe.data.store import Store
from hetero_mmoe.training.placement import Placement


class Feed:
    def __init__(self, store: Store, fitted: Fitted, config: Config, placement: Placement) -> None:
        self._placement = placement
        rows, train = store.rows("train"), config.train
        self._batcher, lengths = Batcher(store, fitted, config, training=rows), store.history_lengths(rows)
        classes = length_classes(lengths, self._batcher.length, train.length_classes)
        self.plan = Plan(lengths, classes, train.batch_size, config.seed)
        self._shapes = [
            placement.layout(capacity, length) for capacity, length in zip(self.plan.capacities, classes, strict=True)
        ]
        self._weight_scale = 1 / store.impressions["weight"][rows].mean(dtype=float)

    def example(self) -> Batch:
        """One row, to initialise a model with."""
        return self._batcher.batch(np.zeros(1, int))

    def load(self, step: int) -> list[Examples]:
        """For each class of lengths, arrays that start with the axes (devices, micro-batches, rows).

        A process reads only the rows of its own devices.
        """
        groups = []
        for chosen, length, shape in zip(self.plan.rows(step), self.plan.classes, self._shapes, strict=True):
            rows = self._placement.own(padded(chosen, shape))
            targets = self._batcher.targets(rows, self._weight_scale)
            groups.append(Examples(self._batcher.batch(rows, length), targets, self.plan.seeds(step, rows)))
        return groups
