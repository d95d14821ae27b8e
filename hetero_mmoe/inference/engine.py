"""A model as plain functions of arrays, in a few fixed shapes, from Flax or from an export.

score(params, past, fields, time) -> logits       `past` is a memory, (event fields, times, count) or ()
advance(params, memory, fields, times, count) -> memory

The candidates' `fields` have the lifelong counts too, if the model takes them, under the name COUNTS.
A next-item model has user_vector(params, memory), and its `items` do the rest. If a ranker reads its scores, its
`score` returns those.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import pyarrow as pa
from jaxtyping import Float, Int64

from hetero_mmoe.data.batching.batches import split_time
from hetero_mmoe.inference.top_items import Items

Cells = dict[str, np.ndarray]
MemoryArrays = tuple[np.ndarray, ...]
COUNTS = "@counts"
PIECES = 4, 256  # the numbers of events that `advance` takes
_FEWEST_CANDIDATES, _MOST_CANDIDATES = 8, 512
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
    user_vector: Callable[..., Any] | None = None  # this and the next two, if it recommends
    items: Items | None = None
    item_names: pa.Array | None = None
    next_item: "Engine | None" = None  # of a ranker that has such a model

    def advanced(self, memory: MemoryArrays, fields: Cells, times: Int64[np.ndarray, " events"]) -> MemoryArrays:
        assert self.advance is not None
        size = PIECES[len(times) > 4 * PIECES[0]]
        for start in range(0, len(times), size):
            at = slice(start, start + size)
            piece = {name: _filled(fields[name][at], (size, *x.shape[1:])) for name, x in self.no_events.items()}
            count = np.int32(len(times[at]))
            memory = self.advance(self.params, memory, piece, split_time(_filled(times[at], (size,))), count)
        return tuple(map(np.asarray, memory))

    def timeline(self, fields: Cells, times: Int64[np.ndarray, " events"]) -> tuple[Cells, np.ndarray, np.int32]:
        """The `past` of a model that is not streaming."""
        latest = slice(max(len(times) - self.history_length, 0), len(times))
        count = len(times[latest])
        length = next(length for length in history_lengths(self.history_length) if length >= count)
        cells = {name: _filled(x[latest], (length, *x.shape[1:])) for name, x in fields.items()}
        return cells, split_time(_filled(times[latest], (length,))), np.int32(count)

    def logits(self, past: Any, fields: Cells, time: int) -> Float[np.ndarray, "candidates tasks"]:
        """Candidates go in parts whose size is a power of two, so that any number takes one of a few shapes."""
        assert self.score is not None
        count = len(next(iter(fields.values())))
        most = _MOST_CANDIDATES
        if self.history_length:
            most = min(most, _power_of_two(_TOKENS_AT_A_TIME.get(jax.default_backend(), 2**20) // len(past[1])))
            past = jax.device_put(past)
        size, when = min(max(_power_of_two(count), _FEWEST_CANDIDATES), most), split_time(np.array(time))
        parts = []
        for start in range(0, count, size):
            some = {name: _filled(x[start : start + size], (size, *x.shape[1:])) for name, x in fields.items()}
            parts.append(self.score(self.params, past, some, when))
        return np.concatenate(parts)[:count]


def _power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def _filled(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Padded with zeros."""
    filled = np.zeros(shape, array.dtype)
    filled[tuple(map(slice, array.shape))] = array
    return filled
