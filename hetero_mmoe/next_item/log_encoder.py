"""Runs a next-item model over a log: the vectors of items, and of users after any of their events."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict
from jaxtyping import Array, Float, Float32, Int, Int64

from hetero_mmoe import compiling
from hetero_mmoe.batch import Timelines
from hetero_mmoe.config import Config
from hetero_mmoe.data.arrays import Columns
from hetero_mmoe.data.batching.batches import list_events
from hetero_mmoe.data.batching.stream_batches import ChunkShape, count_steps
from hetero_mmoe.data.fitted import Fitted
from hetero_mmoe.data.store import Log
from hetero_mmoe.devices.placement import Placement
from hetero_mmoe.devices.runtime import release_freed_memory
from hetero_mmoe.errors import InputError
from hetero_mmoe.model.encoders.base import EncoderState
from hetero_mmoe.model.encoders.inputs import Cuts
from hetero_mmoe.next_item.anchors import ANCHORS
from hetero_mmoe.next_item.batch import EventBatcher
from hetero_mmoe.next_item.model import build_model
from hetero_mmoe.next_item.top_items import CORRECTIONS
from hetero_mmoe.scoring.state_scan import EventRanges, StateScan
from hetero_mmoe.storage.saved_model import Params
from hetero_mmoe.tasks import NOT_A_NUMBER

_ITEMS_IN_A_BATCH = 4096
_CHUNK_SIZES = ((8, 1), (16, 1), (16, 4), (16, 16), (64, 1), (64, 4), (64, 16), (64, 64))  # events, and histories
_EVENTS_ENCODED_IN_A_STEP = 2**11
_EVENTS_READ_IN_A_STEP = 2**15
_COST_OF_READING = 0.25  # an event in a state, where encoding it costs 1
_COST_OF_COMPILING = 2**18  # in the same unit


class Histories(NamedTuple):
    """Ranges of a log's events, each from its user's first."""

    start: Int64[np.ndarray, " histories"]
    end: Int64[np.ndarray, " histories"]

    @classmethod
    def of_rows(cls, log: Log, rows: Int[np.ndarray, " rows"]) -> "Histories":
        return cls(log.impressions["start"][rows], log.impressions["end"][rows])

    def take(self, histories: np.ndarray) -> "Histories":
        return Histories(self.start[histories], self.end[histories])

    def deduplicate(self) -> tuple["Histories", Int64[np.ndarray, " histories"]]:
        """Returns the distinct histories, and which of those each one is."""
        keys = self.start + self.end  # users' ranges never overlap, so the sum tells histories apart
        _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
        return self.take(first), inverse


class _Events(NamedTuple):
    timelines: Timelines


class LogEncoder:
    """It is also the `StateReader` of its scan, so its user vectors come from the states that serving would keep."""

    def __init__(self, config: Config, fitted: Fitted, log: Log) -> None:
        self.model = build_model(config, fitted)
        self.log = log
        self.placement = Placement(config.train, self.model)
        self._batcher = EventBatcher(log, fitted, config)
        self._scan = StateScan(self, self.placement, programs={})
        self._compiled_shapes: set[ChunkShape] = set()
        self._embed_cells = compiling.jit(lambda params, cells: self._bind(params).item_vectors(cells))

    def embed_items(
        self, params: Params, count: int, get_columns: Callable[[np.ndarray], Columns]
    ) -> Float32[np.ndarray, "count D"]:
        """Returns the vectors of `count` items. `get_columns` gives the stored columns of some, by their positions."""
        params = jax.device_put(_select_layers(params))
        release_freed_memory()
        vectors = np.empty((count, self.model.config.width), np.float32)
        for batch in split_into_batches(count, min(_ITEMS_IN_A_BATCH, count)):
            vectors[batch] = self._embed_cells(params, self._batcher.convert_items(get_columns(batch)))
        if not np.isfinite(vectors.sum()):
            raise InputError(NOT_A_NUMBER)
        release_freed_memory()
        return vectors

    def encode_users(self, params: Params, histories: Histories) -> Float32[np.ndarray, "histories D"]:
        """Returns the user vector after each history. A user's events are encoded once for all of them."""
        params = self.placement.share(_select_layers(params))
        shape = self._choose_chunk_shape(histories)
        self._compiled_shapes.add(shape)
        return self._scan.run(params, np.arange(len(histories.end)), histories.start, histories.end, shape)

    def gather_batch(self, ranges: EventRanges) -> _Events:
        return _Events(self._batcher.gather_timelines(list_events(ranges.start, ranges.end, ranges.length)))

    def make_initial_states(self, params: Params, timelines: Timelines) -> EncoderState:
        return self._bind(params).initial_state(timelines)

    def read_and_advance(
        self, params: Params, batch: _Events, earlier: EncoderState, histories: Cuts, carried: Cuts
    ) -> tuple[Float[Array, "B D"], EncoderState]:
        """Encoding the events once gives the states at both kinds of cut."""
        model = self._bind(params)
        streams = len(carried.timeline)
        cuts = jax.tree.map(lambda *parts: jnp.concatenate(parts), carried, histories)
        states = model.update_state(batch.timelines, *cuts, earlier)
        of_streams = jax.tree.map(lambda leaf: leaf[:streams], states)
        of_histories = jax.tree.map(lambda leaf: leaf[streams:], states)
        return model.user_vectors(of_histories), of_streams

    def _bind(self, params: Params) -> Any:
        return self.model.bind({"params": unflatten_dict(params, sep="/")})

    def _choose_chunk_shape(self, histories: Histories) -> ChunkShape:
        """Returns the shape with the least padding: users may have 5 events or 5,000, and one history or many."""
        events_read = self.model.count_events_read()

        def estimate_cost(shape: ChunkShape) -> float:
            states = shape.histories + 1  # the stream's own is copied too
            cost_of_a_chunk = shape.events + states * events_read * _COST_OF_READING
            cost = count_steps(histories.start, histories.end, shape) * shape.streams * cost_of_a_chunk
            return cost if shape in self._compiled_shapes else cost + _COST_OF_COMPILING

        shapes = []
        for events, reads in _CHUNK_SIZES:
            events_in_a_step = min(_EVENTS_ENCODED_IN_A_STEP, len(self.log.events["time"]))
            streams = min(math.ceil(events_in_a_step / events), _EVENTS_READ_IN_A_STEP // (reads * events_read))
            if streams or reads == 1:
                shapes.append(ChunkShape(max(streams, 1), events, reads))
        return min(shapes, key=estimate_cost)


def _select_layers(params: Params) -> Params:
    """Leaves out what validation adds to the parameters, so that one compiled function serves before and after."""
    added = (*CORRECTIONS, f"{ANCHORS}/")
    return {path: array for path, array in params.items() if not path.startswith(added)}


def split_into_batches(count: int, size: int) -> Iterator[Int64[np.ndarray, " size"]]:
    """Yields the numbers up to `count` in batches of one size. The last batch is filled up with the last number."""
    for start in range(0, count, size):
        yield np.arange(start, start + size).clip(max=count - 1)
