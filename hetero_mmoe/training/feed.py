"""The input of each training step, laid out for the devices. A process reads only the rows of its own."""

import abc
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, Int32

from hetero_mmoe.batch import Batch, Examples
from hetero_mmoe.config import Config, TrainConfig
from hetero_mmoe.data.batching.batches import PADDING, Batcher, find_weight_scale, pad_rows
from hetero_mmoe.data.batching.log_counts import LogCounts
from hetero_mmoe.data.batching.plan import Plan, choose_length_classes
from hetero_mmoe.data.batching.requests import Requests, group_requests
from hetero_mmoe.data.batching.runs import concatenate_runs, find_run_starts, measure_runs
from hetero_mmoe.data.batching.segments import cut_segments
from hetero_mmoe.data.fitted import Fitted
from hetero_mmoe.data.store import Store
from hetero_mmoe.devices.placement import Placement
from hetero_mmoe.errors import InputError
from hetero_mmoe.training.losses import build_loss


def build_feed(
    store: Store, fitted: Fitted, config: Config, placement: Placement, counts: LogCounts | None = None
) -> "Feed":
    batcher = Batcher(store, fitted, config, store.rows("train"), counts)
    requests = group_training_requests(store, config.train)
    if batcher.streams and not (requests and _has_shared_requests(store, requests)):
        return SegmentFeed(store, batcher, config, placement, requests)
    if requests:
        return RequestFeed(store, batcher, config, placement, requests)
    return RowFeed(store, batcher, config, placement)


def group_training_requests(store: Store, config: TrainConfig) -> Requests | None:
    """Returns the training rows' requests, or None if the loss does not read them."""
    loss = build_loss(config)
    if not loss.reads_requests:
        return None
    max_rows = min(loss.max_request_rows, config.batch_size)
    if max_rows < 2:
        raise InputError(f"train.loss={config.loss} needs a train.batch_size and a max_request_rows of at least 2.")
    requests = group_requests(store, store.rows("train"), max_rows)
    if requests.is_first.all():
        raise InputError(
            f"train.loss={config.loss} compares the rows of a request, but no two training rows share one. In the "
            "description, give `request` the column that names the rows that were ranked together. Without it, they "
            "are the rows with one `user` and `time`."
        )
    return requests


class Gathered(NamedTuple):
    """One class of a step. Arrays start with the axes (this process's devices, micro-batches)."""

    rows: Int[np.ndarray, "devices micro_batches B"]
    batch: Batch
    request: Int32[np.ndarray, "devices micro_batches B"] | None = None


class Feed(abc.ABC):
    """A run's batches. The subclasses differ in the plan's units: rows, requests or segments."""

    def __init__(self, store: Store, batcher: Batcher, placement: Placement, plan: Plan) -> None:
        self.plan = plan
        self.steps_per_epoch = plan.steps_per_epoch
        self._batcher = batcher
        self._placement = placement
        self._weight_scale = find_weight_scale(store)
        # For each class: (devices, micro-batches, units in each).
        self._layouts = list(map(placement.layout, plan.capacities, plan.classes))

    def load(self, step: int) -> list[Examples]:
        """Returns a step's examples for each class of lengths. Arrays start with the axes (devices, micro-batches)."""
        examples = []
        for length_class, units in enumerate(self.plan.units(step)):
            rows, batch, request = self.gather(length_class, units)
            targets = self._batcher.targets(rows, self._weight_scale, request)
            examples.append(Examples(batch, targets, self.plan.seeds(step, rows), self._batcher.levels(rows)))
        return examples

    def size(self, step: int) -> int:
        """Returns the number of rows in a step."""
        return self.plan.size(step)

    def example(self) -> Batch:
        """Returns a batch of one row, to initialise a model with."""
        return self._batcher.batch(np.zeros(1, int), min(self._batcher.length, 8))

    @abc.abstractmethod
    def gather(self, length_class: int, units: Int[np.ndarray, " units"]) -> Gathered:
        """Returns the rows of some of the plan's units, laid out in micro-batches."""

    def _distribute(self, length_class: int, units: Int[np.ndarray, " units"]) -> np.ndarray:
        """Gives the units, which come largest first, to the micro-batches in turn. So those get about equal loads."""
        devices, micro_batches, units_in_each = self._layouts[length_class]
        by_turn = pad_rows(units, (units_in_each, devices, micro_batches))
        return self._placement.select_local(by_turn.transpose(1, 2, 0))

    def _count_row_capacities(self) -> list[int]:
        """Returns, for each class, the most rows that `_distribute` gives to a micro-batch."""
        return [self.plan.most_rows(index, math.prod(layout[:2])) for index, layout in enumerate(self._layouts)]


class RowFeed(Feed):
    """Each row is drawn by itself, and has a timeline of its own."""

    def __init__(self, store: Store, batcher: Batcher, config: Config, placement: Placement) -> None:
        lengths = store.history_lengths(store.rows("train"))
        classes = choose_length_classes(lengths, batcher.length, config.train.length_classes)
        super().__init__(store, batcher, placement, Plan(lengths, classes, config.train.batch_size, config.seed))

    def round_capacities(self, multiple: int) -> None:
        """Pads each class of a step to a multiple of so many rows."""
        capacities = [-(-capacity // multiple) * multiple for capacity in self.plan.capacities]
        self._layouts = list(map(self._placement.layout, capacities, self.plan.classes))

    def gather(self, length_class: int, units: Int[np.ndarray, " units"]) -> Gathered:
        rows = self._placement.select_local(pad_rows(units, self._layouts[length_class]))
        return Gathered(rows, self._batcher.batch(rows, self.plan.classes[length_class]))


class RequestFeed(Feed):
    """The rows of a request are drawn together, into one micro-batch. Each has a timeline of its own."""

    def __init__(
        self, store: Store, batcher: Batcher, config: Config, placement: Placement, requests: Requests
    ) -> None:
        self._requests = requests
        self._first, self._size = measure_runs(requests.is_first)
        row_lengths = store.history_lengths(requests.order)
        classes = choose_length_classes(row_lengths, batcher.length, config.train.length_classes)
        lengths = np.maximum.reduceat(row_lengths, self._first)
        plan = Plan(lengths, classes, config.train.batch_size, config.seed, self._size)
        super().__init__(store, batcher, placement, plan)
        self._layouts = [self._lay_out(length_class) for length_class in range(len(classes))]
        self._row_capacities = self._count_row_capacities()

    def gather(self, length_class: int, units: Int[np.ndarray, " units"]) -> Gathered:
        chosen = self._distribute(length_class, units)
        positions, _ = concatenate_runs(self._first, self._size, chosen, self._row_capacities[length_class])
        rows, request = self._requests.take(positions)
        return Gathered(rows, self._batcher.batch(rows, self.plan.classes[length_class]), request)

    def _lay_out(self, length_class: int) -> tuple[int, int, int]:
        """All micro-batches are padded to the fullest. So none is meant for fewer rows than two large requests have."""
        step_rows = self.plan.most_rows(length_class, 1)
        devices, micro_batches, _ = self._placement.layout(step_rows, self.plan.classes[length_class])
        most_micro_batches = max(step_rows // (devices * 2 * int(self._size.max())), 1)
        micro_batches = min(micro_batches, most_micro_batches)
        return devices, micro_batches, -(-self.plan.capacities[length_class] // (devices * micro_batches))


class SegmentFeed(Feed):
    """The rows of a segment are drawn together, and share one timeline. With `requests`, it has whole ones."""

    def __init__(
        self, store: Store, batcher: Batcher, config: Config, placement: Placement, requests: Requests | None
    ) -> None:
        max_rows = min(config.train.segment_rows, config.train.batch_size)
        self._requests = requests
        self._segments = cut_segments(store, max_rows, config.data.history_length, requests)
        lengths = self._segments.end - self._segments.begin
        longest = -(-max(int(lengths.max()), 1) // 16) * 16
        classes = choose_length_classes(lengths, longest, config.train.length_classes, per_octave=4)
        plan = Plan(lengths, classes, config.train.batch_size, config.seed, self._segments.size)
        super().__init__(store, batcher, placement, plan)
        self._row_capacities = self._count_row_capacities()

    def gather(self, length_class: int, units: Int[np.ndarray, " units"]) -> Gathered:
        chosen = self._distribute(length_class, units)
        rows, timeline = self._segments.rows(chosen, self._row_capacities[length_class])
        request = None
        if self._requests:
            rows, request = self._requests.take(rows)
        begin = np.where(chosen == PADDING, 0, self._segments.begin[chosen])
        end = np.where(chosen == PADDING, 0, self._segments.end[chosen])
        batch = self._batcher.batch_on_timelines(begin, end, self.plan.classes[length_class], rows, timeline)
        return Gathered(rows, batch, request)


def _has_shared_requests(store: Store, requests: Requests) -> bool:
    """Returns whether any request has rows of several users, which cannot read one timeline."""
    users = store.impressions["user"][requests.order]
    return bool((users != users[find_run_starts(requests.is_first)]).any())
