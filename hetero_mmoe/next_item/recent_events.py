"""A state that any encoder can be given: the user's latest events, as they are.

When it is full, it evicts its older half at once, and not one event at a time. So the histories of many consecutive
targets begin at the same event. One causal pass over one timeline then trains them all, each on exactly the events
that scoring will read.
"""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from hetero_mmoe.batch import Timelines

Counts = TypeVar("Counts", np.ndarray, jax.Array)


class RecentEvents(NamedTuple):
    timelines: Timelines  # of the state's capacity: the events, oldest first, and then zeros
    length: Int[Array, " T"]  # the number of events


def count_evicted(events: Counts, capacity: int) -> Counts:
    """Returns how many of a user's first events a state has evicted, once it has been given so many `events`.

    Example:
        >>> count_evicted(np.arange(10), capacity=4)
        array([0, 0, 0, 0, 0, 2, 2, 4, 4, 6])
    """
    stride = max(capacity // 2, 1)
    excess = (events - capacity).clip(min=0)
    return (excess + stride - 1) // stride * stride


def make_empty(timelines: Timelines, capacity: int) -> RecentEvents:
    """Returns a state with no events for each timeline. Only the types and shapes of the timelines' cells matter."""

    def make_zeros(cells: Array) -> Array:
        return jnp.zeros((len(cells), capacity, *cells.shape[2:]), cells.dtype)

    return RecentEvents(jax.tree.map(make_zeros, timelines), jnp.zeros(len(timelines.time), jnp.int32))


def append(
    earlier: RecentEvents, timelines: Timelines, timeline: Int[Array, " B"], cutoff: Int[Array, " B"]
) -> RecentEvents:
    """Returns B states: each is the `earlier` one of a `timeline`, after that timeline's first `cutoff` events."""
    capacity = earlier.timelines.time.shape[1]
    held = earlier.length[timeline]
    evicted = count_evicted(held + cutoff, capacity)
    length = held + cutoff - evicted

    # The new events follow the earlier state's padding, which their positions have to skip.
    positions = evicted[:, None] + jnp.arange(capacity)[None]
    positions = jnp.where(positions < held[:, None], positions, positions - held[:, None] + capacity)
    is_filled = jnp.arange(capacity)[None] < length[:, None]

    def gather(old_cells: Array, new_cells: Array) -> Array:
        cells = jnp.concatenate([old_cells, new_cells], axis=1).at[timeline[:, None], positions].get(mode="clip")
        return jnp.where(jnp.expand_dims(is_filled, range(2, cells.ndim)), cells, jnp.zeros_like(cells))

    return RecentEvents(jax.tree.map(gather, earlier.timelines, timelines), length)
