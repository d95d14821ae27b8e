"""The input of each training step, laid out for the devices. A process reads only the rows of its own."""

import math

import numpy as np
from jaxtyping import Int

from hetero_mmoe.batch import Batch, Examples
from hetero_mmoe.config import Config
from hetero_mmoe.data.batching.batches import PADDING, Batcher, padded
from hetero_mmoe.data.batching.log_counts import LogCounts
from hetero_mmoe.data.batching.plan import Plan, length_classes
from hetero_mmoe.data.batching.segments import segments
from hetero_mmoe.data.fitted import Fitted
from hetero_mmoe.data.store import Store
from hetero_mmoe.devices.placement import Placement


def feed(store: Store, fitted: Fitted, config: Config, placement: Placement, counts: LogCounts | None = None) -> "Feed":
    batcher = Batcher(store, fitted, config, store.rows("train"), counts)
    return (SegmentFeed if batcher.streams else Feed)(store, batcher, config, placement)


class Feed:
    """A run's batches, in which each impression has a timeline of its own."""

    def __init__(self, store: Store, batcher: Batcher, config: Config, placement: Placement) -> None:
        self._store, self._batcher, self._placement = store, batcher, placement
        self.plan = self._plan(config)
        self.steps_per_epoch, self.size = self.plan.steps_per_epoch, self.plan.size
        # A warm start's shapes are round, so that they are those of the day before.
        unit = max(config.train.batch_size // 4, 1) if config.train.warm_rate is not None and not batcher.streams else 1
        capacities = [-(-capacity // unit) * unit for capacity in self.plan.capacities]
        self._shapes = list(map(placement.layout, capacities, self.plan.classes))
        self._weight_scale = 1 / store.impressions["weight"][store.rows("train")].mean(dtype=float)

    def example(self) -> Batch:
        """Returns a batch of one row, to initialise a model with."""
        return self._batcher.batch(np.zeros(1, int), min(self._batcher.length, 8))

    def load(self, step: int) -> list[Examples]:
        """Returns a step's examples for each class of lengths. Arrays start with the axes (devices, micro-batches)."""
        groups = [self._gathered(group, chosen) for group, chosen in enumerate(self.plan.rows(step))]
        return [
            Examples(
                batch,
                self._batcher.targets(rows, self._weight_scale),
                self.plan.seeds(step, rows),
                self._batcher.levels(rows),
            )
            for rows, batch in groups
        ]

    def _plan(self, config: Config) -> Plan:
        lengths = self._store.history_lengths(self._store.rows("train"))
        classes = length_classes(lengths, self._batcher.length, config.train.length_classes)
        return Plan(lengths, classes, config.train.batch_size, config.seed)

    def _gathered(self, group: int, chosen: Int[np.ndarray, " chosen"]) -> tuple[np.ndarray, Batch]:
        rows = self._placement.own(padded(chosen, self._shapes[group]))
        return rows, self._batcher.batch(rows, self.plan.classes[group])


class SegmentFeed(Feed):
    """The impressions of a segment share one timeline. Segments are dealt to the micro-batches, largest first."""

    def __init__(self, store: Store, batcher: Batcher, config: Config, placement: Placement) -> None:
        most = min(config.train.segment_rows, config.train.batch_size)
        self._segments = segments(store, most, config.data.history_length)
        super().__init__(store, batcher, config, placement)
        self._capacities = [self.plan.most_rows(i, math.prod(shape[:2])) for i, shape in enumerate(self._shapes)]

    def _plan(self, config: Config) -> Plan:
        lengths = self._segments.end - self._segments.begin
        cap = -(-max(int(lengths.max()), 1) // 16) * 16
        classes = length_classes(lengths, cap, config.train.length_classes, per_octave=4)
        return Plan(lengths, classes, config.train.batch_size, config.seed, self._segments.size)

    def _gathered(self, group: int, chosen: Int[np.ndarray, " chosen"]) -> tuple[np.ndarray, Batch]:
        devices, micro_batches, each = self._shapes[group]
        chosen = self._placement.own(padded(chosen, (each, devices, micro_batches)).transpose(1, 2, 0))
        rows, timeline = self._segments.rows(chosen, self._capacities[group])
        begin, end = (np.where(chosen == PADDING, 0, at[chosen]) for at in (self._segments.begin, self._segments.end))
        return rows, self._batcher.shared(begin, end, self.plan.classes[group], rows, timeline)
