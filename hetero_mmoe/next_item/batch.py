"""The batches of next-item training, and how a log's events and items become the model's inputs."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Int64, Shaped, UInt32

from hetero_mmoe.batch import Timelines
from hetero_mmoe.config import Config
from hetero_mmoe.data.arrays import Columns
from hetero_mmoe.data.batching.batches import Batcher, split_time
from hetero_mmoe.data.fitted import Fitted
from hetero_mmoe.data.store import Log

_BETWEEN_USERS = 1 << 26  # in the high half of a time: about 2,000 years


class NextItemBatch(NamedTuple):
    """B targets, which each see the first `cutoff` events of a timeline, and the items to score."""

    timelines: Timelines
    timeline: Int[Any, " B"]
    cutoff: Int[Any, " B"]
    items: dict[str, Shaped[Any, "B_and_negatives ..."]]  # the fields of the targets' items, then of the negatives


class NextItemExamples(NamedTuple):
    """What a step of next-item training takes."""

    batch: NextItemBatch
    weight: Float[Any, " B"]  # 1 for a target, and 0 for padding
    skipped: UInt32[Any, "B words"]  # a bit for each negative that does not count against a target
    log_draws: Float[Any, " negatives"]  # the log of how often each is expected among a step's negatives
    seeds: UInt32[Any, " T"]  # for dropout
    offsets: Float[Any, "B negatives"] | None = None  # what the trend adds to each negative's margin


def example_batch(timelines: Timelines, items: dict[str, np.ndarray]) -> NextItemBatch:
    """Returns a batch of one target with no history, to initialise a model with."""
    zero = np.zeros(1, np.int32)
    return NextItemBatch(timelines, zero, zero, items)


class EventBatcher:
    """Gathers timelines and items. With `training`, the range of the training rows, sizes depend on those alone."""

    def __init__(self, log: Log, fitted: Fitted, config: Config, training: slice | None = None) -> None:
        self._log = log
        self._fields = fitted.fields
        self._batcher = Batcher(log, fitted, config, training)

    def gather_timelines(
        self, events: Int64[np.ndarray, "... N"], hides_item: Bool[np.ndarray, "... N"] | None = None
    ) -> Timelines:
        """Returns the timelines of these rows of the log's events. Where `hides_item`, the item's id is missing."""
        log = self._log
        cells = {
            field.name: self._batcher.gather_cells(log.events, field, events)
            for field in self._fields
            if field.on_event
        }
        if hides_item is not None:
            cells[str(log.description.item)][hides_item] = 0
        return Timelines(cells, split_time(log.events["time"][events]))

    def separate_users(self, timelines: Timelines, events: Int64[np.ndarray, "... N"]) -> Timelines:
        """Moves each user of a packed timeline 2,000 years on from the last, which tells an encoder to start afresh.

        The sums may overflow. That does no harm, since only the differences between times are read.
        """
        users = self._log.events["user"][events]
        wraps_around = events[..., 1:] < events[..., :-1]
        is_another_user = (users[..., 1:] != users[..., :-1]) | wraps_around
        time = timelines.time.copy()
        time[..., 1:, 0] += (is_another_user.cumsum(axis=-1) * _BETWEEN_USERS).astype(np.int32)
        return timelines._replace(time=time)

    def convert_items(self, columns: Columns) -> dict[str, np.ndarray]:
        """Returns the cells of some items, given their stored columns."""
        return {
            field.name: self._batcher.gather_cells(columns, field, ...) for field in self._fields if field.on_candidate
        }
