"""A model as plain functions of arrays, in a few fixed shapes, from Flax or from an export.

score(params, past, fields, time) -> logits       `past` is a memory, (event fields, times, count) or ()
advance(params, memory, fields, times, count) -> memory

The candidates' `fields` have the lifelong counts too, if the model takes them, under the name COUNTS.
A next-item model has user_vector(params, memory) and item_vectors(params, fields), and its `items` do the rest. If a
ranker reads its scores, its `score` returns those.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import pyarrow as pa
from jaxtyping import Float, Int64

from hetero_mmoe.config import Config
from hetero_mmoe.data.batching.batches import split_time
from hetero_mmoe.next_item.top_items import Items

Cells = dict[str, np.ndarray]
MemoryArrays = tuple[np.ndarray, ...]
COUNTS = "@counts"
PIECES = 4, 256  # the numbers of events that `advance` takes
_SIZES, _SHORTEST = (8, 32, 128, 512), 64  # the numbers of candidates in a part, and the fewest events
_TOKENS_AT_A_TIME = {"cpu": 2**13}  # elsewhere, 2^20


def history_lengths(cap: int) -> list[int]:
    """Returns the lengths that histories are padded to."""
    return [*(length for power in range(2, 16) if (length := 4**power) < cap), cap] if cap else []


@dataclass(frozen=True)
class Engine:
    identity: bytes
    params: Sequence[jax.Array]
    score: Callable[..., Any] | None
    advance: Callable[..., Any] | None
    blank: MemoryArrays  # () unless the model is streaming
    no_events: Cells  # one blank cell for each field of an event, with `ids` at their widest
    history_length: int  # 0 if the model is streaming, or reads no history
    ids_fields: tuple[str, ...]
    max_ids: int
    user_vector: Callable[..., Any] | None = None  # this and the next three, if it recommends
    item_vectors: Callable[..., Any] | None = None
    items: Items | None = None
    item_names: pa.Array | None = None
    next_item: "Engine | None" = None  # of a ranker that has such a model
    config: Config | None = None  # this and the weights' `paths` let an export rebuild its functions
    paths: tuple[str, ...] = ()

    @property
    def no_past(self) -> MemoryArrays:
        """The memory of a user with no events. A model that is not streaming keeps the latest times and cells."""
        if not self.history_length:
            return self.blank
        return np.zeros(0, np.int64), *(cells[:0] for cells in self.no_events.values())

    def advanced(self, memory: MemoryArrays, fields: Cells, times: Int64[np.ndarray, " events"]) -> MemoryArrays:
        if self.advance is None:
            own = [times, *(fields[name] for name in self.no_events)]
            own = [
                filled_to(x := new[-self.history_length :], (len(x), *old.shape[1:]))
                for old, new in zip(memory, own, strict=True)
            ]
            return tuple(np.concatenate(pair)[-self.history_length :] for pair in zip(memory, own, strict=True))
        size = PIECES[len(times) > 4 * PIECES[0]]
        for start in range(0, len(times), size):
            at = slice(start, start + size)
            piece = {name: filled_to(fields[name][at], (size, *x.shape[1:])) for name, x in self.no_events.items()}
            count = np.int32(len(times[at]))
            memory = self.advance(self.params, memory, piece, split_time(filled_to(times[at], (size,))), count)
        return tuple(map(np.asarray, memory))

    def logits(self, memory: MemoryArrays, fields: Cells, time: int) -> Float[np.ndarray, "candidates tasks"]:
        """Candidates go in parts of a few sizes. Cells of `ids` are padded to the limit, so any cell fits a shape."""
        assert self.score is not None
        events = dict(zip(self.no_events, memory[1:], strict=True)) if self.history_length else {}
        shapes = dict.fromkeys(self.ids_fields, (self.max_ids, 2))

        def padded(cells: Cells, start: int, size: int) -> Cells:
            return {
                name: filled_to(x[start : start + size], (size, *shapes.get(name, x.shape[1:])))
                for name, x in cells.items()
            }

        past: Any = memory
        count, length = len(next(iter(fields.values()))), 0
        if self.history_length:
            length = next(length for length in self._lengths if length >= len(memory[0]))
            times = split_time(filled_to(memory[0], (length,)))
            past = jax.device_put((padded(events, 0, length), times, np.int32(len(memory[0]))))
        sizes, when = self._sizes(length), split_time(np.array(time))
        size = next((size for size in sizes if count <= 2 * size), sizes[-1])
        parts = [self.score(self.params, past, padded(fields, start, size), when) for start in range(0, count, size)]
        return np.concatenate(parts)[:count]

    def compile(self, candidate: Cells | None) -> None:
        """Runs each function in each of its shapes. `candidate` is one row, and without it nothing is scored."""
        for count in PIECES if self.advance else ():
            self._remembered(count)
        if self.user_vector:
            self.user_vector(self.params, self.blank)
        if candidate is None:
            return
        for length in self._lengths or [0]:
            memory = self._remembered(length) if length else self.blank
            for size in self._sizes(length):
                self.logits(memory, {name: x.repeat(size, axis=0) for name, x in candidate.items()}, 0)

    def _remembered(self, count: int) -> MemoryArrays:
        """Returns the memory of so many blank events."""
        cells = {name: x.repeat(count, axis=0) for name, x in self.no_events.items()}
        return self.advanced(self.no_past, cells, np.zeros(count, np.int64))

    @property
    def _lengths(self) -> list[int]:
        return [x for x in history_lengths(self.history_length) if x >= min(_SHORTEST, self.history_length)]

    def _sizes(self, length: int) -> list[int]:
        most = _power_of_two(_TOKENS_AT_A_TIME.get(jax.default_backend(), 2**20) // length) if length else _SIZES[-1]
        return sorted({min(size, most) for size in _SIZES})


def _power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def filled_to(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Returns the array cut, or padded with zeros."""
    filled, common = np.zeros(shape, array.dtype), tuple(map(slice, map(min, array.shape, shape)))
    filled[common] = array[common]
    return filled
