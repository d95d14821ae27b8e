"""Takes a model's state through the events of a log, and reads it at the end of each history.

Ranking and the next item share this. It never looks inside a state, which may be any tree of arrays whose first axis
is the timelines.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, Int64

from hetero_mmoe.batch import Timelines
from hetero_mmoe.cores import prefetched
from hetero_mmoe.data.batching.batches import PADDING
from hetero_mmoe.data.batching.stream_batches import Chunks, ChunkShape, join_unread_steps, plan_chunks
from hetero_mmoe.devices.placement import Placement
from hetero_mmoe.model.encoders.base import EncoderState
from hetero_mmoe.model.encoders.inputs import Cuts
from hetero_mmoe.scoring.parallel_forward import ParallelForward, Programs, collect_in_order
from hetero_mmoe.storage.saved_model import Params

# A user's chunks run one after another, so the other streams would idle beside a very long history.
_LONG_HISTORY = 4096
SHAPE_FOR_LONG_HISTORIES = ChunkShape(streams=1, events=1024, histories=64)
_FEWEST_JOINED_STEPS = 32  # that repay compiling their program


class EventRanges(NamedTuple):
    """The part of the log that a step of the scan reads: T timelines, and the B histories that end in them."""

    start: Int64[np.ndarray, "... T"]  # each timeline is this range of the log's events, padded to `length`
    end: Int64[np.ndarray, "... T"]
    length: int
    rows: Int64[np.ndarray, "... B"]  # each history's number, or PADDING
    timeline: Int64[np.ndarray, "... B"]  # the one in which it ends


class StateReader(Protocol):
    """A model's part in a scan. `batch` is a micro-batch of what `gather_batch` returned, and has `timelines`."""

    def gather_batch(self, ranges: EventRanges) -> Any:
        """Returns those events as timelines, with whatever else the histories are read with."""

    def make_initial_states(self, params: Params, timelines: Timelines) -> EncoderState:
        """Returns a state for each timeline."""

    def read_and_advance(
        self, params: Params, batch: Any, earlier: EncoderState, histories: Cuts, carried: Cuts
    ) -> tuple[Any, EncoderState]:
        """Goes on from each timeline's `earlier` state. Returns the histories' results, and the states to carry on."""


class _Step(NamedTuple):
    batch: Any
    is_first: Bool[Any, " T"]  # see `Chunks`
    carried: Int[Any, " T"]
    timeline: Int[Any, " B"]  # where each history ends
    cutoff: Int[Any, " B"]


class StateScan:
    """Runs the plan of `stream_batches`. Each step advances the state of every stream, and reads some histories.

    Most steps through a very long history read none. Those are joined into passes of up to `longest_pass` events, which
    only advance the states.
    """

    def __init__(self, reader: StateReader, placement: Placement, programs: Programs, longest_pass: int = 0) -> None:
        self._longest_pass = longest_pass
        self._reader = reader
        self._placement = placement
        self._forward = ParallelForward(self._run_step, placement, programs)
        self._advance = ParallelForward(self._advance_states, placement, programs)

    def run(
        self,
        params: Params,
        rows: Int[np.ndarray, " histories"],
        start: Int[np.ndarray, " histories"],
        end: Int[np.ndarray, " histories"],
        shape: ChunkShape,
    ) -> Any:
        """Returns the results of the histories from `start` to `end`. `rows` name them for the reader, and ascend."""
        is_long = end - start > _LONG_HISTORY
        scans = []
        for chosen, chunk_shape in ((~is_long, shape), (is_long, SHAPE_FOR_LONG_HISTORIES)):
            if chosen.any():
                scans.append(self._scan(params, rows[chosen], start[chosen], end[chosen], chunk_shape))
        return collect_in_order(itertools.chain(*scans))

    def _scan(
        self, params: Params, rows: np.ndarray, start: np.ndarray, end: np.ndarray, shape: ChunkShape
    ) -> Iterator[tuple[np.ndarray, Any]]:
        """Yields each step's rows and their results."""
        layout = self._placement.layout(shape.streams, shape.events)
        plan = plan_chunks(start, end, shape._replace(streams=math.prod(layout)))
        plan = Chunks(*(column.reshape(-1, *layout, *column.shape[2:]) for column in plan))

        count = self._longest_pass // shape.events
        steps = join_unread_steps(plan, count)
        if sum(is_joined for _, is_joined in steps) < _FEWEST_JOINED_STEPS:
            steps = join_unread_steps(plan, 1)

        def load_step(planned: tuple[Chunks, bool]) -> tuple[np.ndarray, _Step, bool]:
            chunks, is_joined = planned
            histories = chunks.histories.reshape(*layout[:2], -1)
            is_real = histories != PADDING
            step_rows = np.where(is_real, rows[histories], PADDING)
            timeline = np.broadcast_to(np.arange(layout[2]).repeat(shape.histories), histories.shape)
            cutoff = np.where(is_real, end[histories] - np.take_along_axis(chunks.start, timeline, axis=-1), 0)

            local = self._placement.select_local
            length = count * shape.events if is_joined else shape.events
            ranges = EventRanges(local(chunks.start), local(chunks.end), length, local(step_rows), local(timeline))
            cuts = (chunks.is_first, chunks.carried, timeline.astype(np.int32), cutoff.astype(np.int32))
            return step_rows, _Step(self._reader.gather_batch(ranges), *map(local, cuts)), is_joined

        states = None
        for step_rows, step, is_joined in prefetched(load_step, steps):
            if states is None:
                states = self._make_placeholders(params, step.batch.timelines, layout)
            if is_joined:
                _, states = self._advance(params, step, states)
            else:
                results, states = self._forward(params, step, states)
                yield step_rows, results

    def _make_placeholders(self, params: Params, timelines: Timelines, layout: tuple[int, ...]) -> EncoderState:
        """Returns zeros in the shapes of the streams' states. Each starts with a new user, so none is read."""
        micro_batch = jax.tree.map(lambda array: array[0, 0], timelines)
        shapes = jax.eval_shape(self._reader.make_initial_states, params, micro_batch)
        zeros = jax.tree.map(lambda leaf: np.zeros((*layout[:2], *leaf.shape), leaf.dtype), shapes)
        return self._placement.from_host(zeros)

    def _advance_states(self, params: Params, step: _Step, kept_states: EncoderState) -> tuple[None, EncoderState]:
        """The compiler leaves out all that only the results need."""
        _, states = self._run_step(params, step, kept_states)
        return None, states

    def _run_step(self, params: Params, step: _Step, kept_states: EncoderState) -> tuple[Any, EncoderState]:
        """Returns the results of a micro-batch's histories, and the states that its streams carry on."""
        streams = len(step.is_first)

        def restart(empty: Array, kept: Array) -> Array:
            is_first = step.is_first.reshape(streams, *[1] * (kept.ndim - 1))
            return jnp.where(is_first, empty, kept)

        earlier = jax.tree.map(restart, self._reader.make_initial_states(params, step.batch.timelines), kept_states)
        histories = Cuts(step.timeline, step.cutoff)
        carried = Cuts(jnp.arange(streams), step.carried)
        return self._reader.read_and_advance(params, step.batch, earlier, histories, carried)
