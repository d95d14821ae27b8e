"""The loops of a request's counts, compiled by Numba. In NumPy, each would be dozens of calls on tiny arrays.

Importing this takes half a second, so only a `Server` that counts does. Each loop has one signature, whose arrays may
be read-only and strided, so no request waits for a compilation.

Numba builds globals into its cached code, and renews that only when this file changes. So settings come as arguments.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from jaxtyping import Float32, Float64, Int64, UInt64
from numba.extending import register_jitable

from hetero_mmoe.data.batching.totals import NEVER, NO_KEY
from hetero_mmoe.data.item_counts import features, settings

_MOVED = -1  # in the queue of slots, in place of one that has since been used again


def _read(dtype: Any, axes: int) -> Any:
    return numba.types.Array(dtype, axes, "A", readonly=True)


def _compile(*argument_types: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
        compiled = numba.njit(error_model="numpy")(function)
        with contextlib.suppress(RuntimeError):  # no folder can be written, so each process compiles it
            compiled.enable_caching()
        compiled.compile(argument_types)
        compiled.disable_compile()
        return compiled

    return compile_function


_GROUP = (_read(numba.float64, 1), _read(numba.uint64, 1), _read(numba.int64, 2), _read(numba.float32, 3))


@_compile(*_GROUP, _read(numba.int64, 1), _read(numba.uint64, 2), _read(numba.int64, 1), numba.float32[:, :, :])
def count_group(
    half_lives: Float64[np.ndarray, " scales"],
    keys: UInt64[np.ndarray, " slots"],
    latest: Int64[np.ndarray, "slots channels"],
    sums: Float32[np.ndarray, "slots channels scales"],
    order: Int64[np.ndarray, " slots"],
    queries: UInt64[np.ndarray, "rows K"],
    times: Int64[np.ndarray, " rows"],
    counts: Float32[np.ndarray, "rows channels scales_and_age"],
) -> None:
    """Fills in one group's `counts`, which are zeros, as `decay_to` gives them. `order` sorts the keys."""
    _, channels, scales = sums.shape
    for row in range(len(queries)):
        filled = 0
        for key in queries[row]:
            filled += key != NO_KEY
        for channel in range(channels):
            counts[row, channel, scales] = -1
        for key in queries[row]:
            low = 0
            high = len(order)
            while low < high:
                middle = (low + high) // 2
                if keys[order[middle]] < key:
                    low = middle + 1
                else:
                    high = middle
            if key == NO_KEY or low == len(order) or keys[order[low]] != key:
                continue
            slot = order[low]
            for scale in range(scales):
                factor = np.exp2((latest[slot, 0] - times[row]) / 1e6 / half_lives[scale]) / filled
                for channel in range(channels):
                    counts[row, channel, scale] += factor * sums[slot, channel, scale]
            for channel in range(channels):
                age = (times[row] - latest[slot, channel]) / 1e6
                least_age = counts[row, channel, scales]
                if latest[slot, channel] != NEVER and (least_age == -1 or age < least_age):
                    counts[row, channel, scales] = age


@_compile(*_GROUP, _read(numba.uint64, 2), _read(numba.int64, 1), _read(numba.float32, 2))
def add_events(
    half_lives: Float64[np.ndarray, " scales"],
    old_keys: UInt64[np.ndarray, " slots"],
    old_latest: Int64[np.ndarray, "slots channels"],
    old_sums: Float32[np.ndarray, "slots channels scales"],
    event_keys: UInt64[np.ndarray, "events K"],
    times: Int64[np.ndarray, " events"],
    outcomes: Float32[np.ndarray, "events channels"],
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns a group of fixed size after some events. Each of their keys moves to the end, or evicts the first."""
    slots, channels, scales = old_sums.shape
    keys = np.empty(slots, np.uint64)
    latest = np.empty((slots, channels), np.int64)
    sums = np.empty((slots, channels, scales), np.float64)
    queue = np.empty(slots + event_keys.size, np.int64)  # the slots, the least recently used first
    places = np.empty(slots, np.int64)  # in the queue
    for slot in range(slots):
        keys[slot] = old_keys[slot]
        queue[slot] = slot
        places[slot] = slot
        for channel in range(channels):
            latest[slot, channel] = old_latest[slot, channel]
            for scale in range(scales):
                sums[slot, channel, scale] = old_sums[slot, channel, scale]

    front = 0
    end = slots
    for event in range(len(times)):
        for key in event_keys[event]:
            if key == NO_KEY:
                continue
            slot = slots - 1
            while slot >= 0 and keys[slot] != key:
                slot -= 1
            is_new = slot < 0
            if is_new:
                while queue[front] == _MOVED:
                    front += 1
                slot = queue[front]
                keys[slot] = key
            for scale in range(scales):
                decay = 0.0 if is_new else np.exp2((latest[slot, 0] - times[event]) / 1e6 / half_lives[scale])
                for channel in range(channels):
                    sums[slot, channel, scale] = outcomes[event, channel] + decay * sums[slot, channel, scale]
            for channel in range(channels):
                if outcomes[event, channel] > 0:
                    latest[slot, channel] = times[event]
                elif is_new:
                    latest[slot, channel] = NEVER
            queue[places[slot]] = _MOVED
            queue[end] = slot
            places[slot] = end
            end += 1

    new_keys = np.empty(slots, np.uint64)
    new_latest = np.empty((slots, channels), np.int64)
    new_sums = np.empty((slots, channels, scales), np.float32)
    position = 0
    for place in range(front, end):
        slot = queue[place]
        if slot == _MOVED:
            continue
        new_keys[position] = keys[slot]
        for channel in range(channels):
            new_latest[position, channel] = latest[slot, channel]
            for scale in range(scales):
                new_sums[position, channel, scale] = sums[slot, channel, scale]
        position += 1
    return new_keys, new_latest, new_sums


register_jitable(features.shrink)
register_jitable(features.describe_field)
_BY_SCALE = numba.types.UniTuple(numba.float64, len(settings.HALF_LIVES))
describe_rows = _compile(
    _read(numba.float32, 4),
    _read(numba.int64, 2),
    _read(numba.float32, 3),
    _read(numba.int64, 1),
    _BY_SCALE,
    _BY_SCALE,
    _read(numba.int64, 1),
    numba.float32[:, :, :],
)(features.describe_rows)
