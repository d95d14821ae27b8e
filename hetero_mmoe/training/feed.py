"""The input of each training step, laid out for the devices. A process reads only the rows of its own."""

import abc
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, Int32

from hetero_mmoe.batch import Batch, Examples
from hetero_mmoe.config import Config, TrainConfig
from hetero_mmoe.data.batching.batches import Batcher, find_weight_scale, pad_rows
from hetero_mmoe.data.batching.log_counts import LogCounts
from hetero_mmoe.data.batching.plan import Plan, choose_length_classes, find_trained_share
from hetero_mmoe.data.batching.requests import Requests, group_requests
from hetero_mmoe.data.batching.row_groups import concatenate_groups, find_group_starts, measure_groups
from hetero_mmoe.data.batching.segments import count_tokens, cut_training_segments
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
    shares_embeddings = batcher.length > 0 and config.model.shared_window and config.train.segment_rows > 1
    shares_timelines = batcher.keeps_state or shares_embeddings
    if shares_timelines and not (requests and _has_shared_requests(store, requests)):
        return SegmentFeed(store, batcher, config, placement, requests)
    if requests:
        return RequestFeed(store, batcher, config, placement, requests)
    return RowFeed(store, batcher, config, placement)


def check_has_requests(store: Store, config: TrainConfig) -> None:
    """Refuses a log with no requests of several rows, if the loss compares the rows of a request."""
    group_training_requests(store, config)


def group_training_requests(store: Store, config: TrainConfig) -> Requests | None:
    """Returns the training rows' requests, or None if the loss does not read them. Raises if there are none."""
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
    """One length class of a step. Arrays start with the axes (this process's devices, micro-batches)."""

    rows: Int[np.ndarray, "devices micro_batches B"]
    batch: Batch
    request: Int32[np.ndarray, "devices micro_batches B"] | None = None


class Feed(abc.ABC):
    """A run's batches. The subclasses differ in what the plan keeps together: single rows, requests or segments."""

    def __init__(self, store: Store, batcher: Batcher, placement: Placement, plan: Plan) -> None:
        self.plan = plan
        self.steps_per_epoch = plan.steps_per_epoch
        self._batcher = batcher
        self._placement = placement
        self._weight_scale = find_weight_scale(store)
        # For each length class: (devices, micro-batches, groups in each).
        self._layouts = list(map(placement.layout, plan.max_groups, plan.length_classes))

    def load(self, step: int) -> list[Examples]:
        """Returns a step's examples for each length class. Arrays start with the axes (devices, micro-batches)."""
        examples = []
        for length_class, groups in enumerate(self.plan.choose_groups(step)):
            rows, batch, request = self.gather(length_class, groups)
            targets = self._batcher.gather_targets(rows, self._weight_scale, request)
            seeds = self.plan.draw_seeds(step, rows)
            categories = self._batcher.gather_categories(rows)
            examples.append(Examples(batch, targets, seeds, categories))
        return examples

    def count_rows(self, step: int) -> int:
        """Returns the number of rows in a step."""
        return self.plan.count_rows(step)

    def make_example(self) -> Batch:
        """Returns a batch of one row, to initialise a model with."""
        return self._batcher.gather_batch(np.zeros(1, int), min(self._batcher.length, 8))

    @abc.abstractmethod
    def gather(self, length_class: int, groups: Int[np.ndarray, " groups"]) -> Gathered:
        """Returns the rows of some of the plan's groups, laid out in micro-batches."""

    def _distribute(self, length_class: int, groups: Int[np.ndarray, " groups"]) -> np.ndarray:
        """Gives the groups, which come largest first, to the micro-batches in turn. So those get about equal loads."""
        devices, micro_batches, groups_in_each = self._layouts[length_class]
        by_turn = pad_rows(groups, (groups_in_each, devices, micro_batches))
        return self._placement.select_local(by_turn.transpose(1, 2, 0))

    def _count_max_rows(self) -> list[int]:
        """Returns, for each length class, the most rows that `_distribute` gives to a micro-batch."""
        return [self.plan.count_max_rows(index, math.prod(layout[:2])) for index, layout in enumerate(self._layouts)]


class RowFeed(Feed):
    """Each row is drawn by itself, and has a timeline of its own."""

    def __init__(self, store: Store, batcher: Batcher, config: Config, placement: Placement) -> None:
        lengths = store.history_lengths(store.rows("train"))
        length_classes = _choose_classes(lengths, batcher.length, store, config.train)
        super().__init__(store, batcher, placement, Plan(lengths, length_classes, config.train.batch_size, config.seed))

    def round_batch_shapes(self, multiple: int) -> None:
        """Pads each length class of a step to a multiple of so many rows.

        A warm start asks for this, so that each day's slightly different data can reuse one compiled step.
        """
        row_counts = [-(-count // multiple) * multiple for count in self.plan.max_groups]
        self._layouts = list(map(self._placement.layout, row_counts, self.plan.length_classes))

    def gather(self, length_class: int, groups: Int[np.ndarray, " groups"]) -> Gathered:
        rows = self._placement.select_local(pad_rows(groups, self._layouts[length_class]))
        return Gathered(rows, self._batcher.gather_batch(rows, self.plan.length_classes[length_class]))


class RequestFeed(Feed):
    """The rows of a request are drawn together, into one micro-batch. Each has a timeline of its own."""

    def __init__(
        self, store: Store, batcher: Batcher, config: Config, placement: Placement, requests: Requests
    ) -> None:
        self._requests = requests
        self._first, self._size = measure_groups(requests.is_first)
        row_lengths = store.history_lengths(requests.order)
        length_classes = _choose_classes(row_lengths, batcher.length, store, config.train)
        lengths = np.maximum.reduceat(row_lengths, self._first)
        plan = Plan(lengths, length_classes, config.train.batch_size, config.seed, self._size)
        super().__init__(store, batcher, placement, plan)
        self._layouts = [self._lay_out(length_class) for length_class in range(len(length_classes))]
        self._max_rows = self._count_max_rows()

    def gather(self, length_class: int, groups: Int[np.ndarray, " groups"]) -> Gathered:
        chosen = self._distribute(length_class, groups)
        positions, _ = concatenate_groups(self._first, self._size, chosen, self._max_rows[length_class])
        rows, request = self._requests.take(positions)
        return Gathered(rows, self._batcher.gather_batch(rows, self.plan.length_classes[length_class]), request)

    def _lay_out(self, length_class: int) -> tuple[int, int, int]:
        """Returns the numbers of devices, of micro-batches on each, and of requests in a micro-batch.

        Requests are never split, and all micro-batches are padded to the fullest. With small micro-batches, one large
        request would leave the others mostly padding. So each gets, on average, the rows of two of the largest.
        """
        step_rows = self.plan.count_max_rows(length_class, 1)
        devices, micro_batches, _ = self._placement.layout(step_rows, self.plan.length_classes[length_class])
        most_micro_batches = max(step_rows // (devices * 2 * int(self._size.max())), 1)
        micro_batches = min(micro_batches, most_micro_batches)
        return devices, micro_batches, -(-self.plan.max_groups[length_class] // (devices * micro_batches))


class SegmentFeed(Feed):
    """The rows of a segment are drawn together, and share one timeline. With `requests`, it has whole ones."""

    def __init__(
        self, store: Store, batcher: Batcher, config: Config, placement: Placement, requests: Requests | None
    ) -> None:
        self._requests = requests
        self._segments = cut_training_segments(store, config, requests)
        lengths = self._segments.lengths
        longest = -(-max(int(lengths.max()), 1) // 16) * 16
        length_classes = _choose_classes(lengths, longest, store, config.train, per_octave=4)
        plan = Plan(lengths, length_classes, config.train.batch_size, config.seed, self._segments.size)
        super().__init__(store, batcher, placement, plan)
        rows = self._segments.size.mean()
        if batcher.keeps_state:
            tokens = [count_tokens(length, rows) for length in length_classes]
        else:  # each row of a segment has tokens of its own
            tokens = [round(rows) * min(length, batcher.length) for length in length_classes]
        self._layouts = list(map(placement.layout, plan.max_groups, tokens))
        self._max_rows = self._count_max_rows()

    def gather(self, length_class: int, groups: Int[np.ndarray, " groups"]) -> Gathered:
        chosen = self._distribute(length_class, groups)
        rows, timeline = self._segments.list_rows(chosen, self._max_rows[length_class])
        request = None
        if self._requests:
            rows, request = self._requests.take(rows)
        start, end = self._segments.find_events(chosen)
        batch = self._batcher.gather_on_timelines(start, end, self.plan.length_classes[length_class], rows, timeline)
        return Gathered(rows, batch, request)


def _choose_classes(
    lengths: Int[np.ndarray, " timelines"], cap: int, store: Store, config: TrainConfig, per_octave: int = 1
) -> tuple[int, ...]:
    epochs = find_trained_share(config, store.rows("train").stop)
    return choose_length_classes(lengths, cap, config.length_classes, per_octave, epochs)


def _has_shared_requests(store: Store, requests: Requests) -> bool:
    """Returns whether any request has rows of several users or lists, which cannot read one timeline."""
    leaders = requests.order[find_group_starts(requests.is_first)]
    columns = (store.impressions["user"], store.impressions["start"])
    return any((column[requests.order] != column[leaders]).any() for column in columns)
