"""The latest events of a timeline, in arrays of a fixed size, as a part of an encoder's state."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

from hetero_mmoe.batch import Timelines
from hetero_mmoe.model.encoders.inputs import Candidates, History
from hetero_mmoe.model.relation import seconds_between

NEVER = -(2**29)
"""Marks an empty slot. As the high half of a time, it is 18,000 years ago."""


class EventWindow(NamedTuple):
    """The latest W events of T timelines, oldest first. While there are fewer, the first slots are empty.

    `TimelineEncoder.empty_window` makes one.
    """

    tokens: Float[Array, "T W D"]
    time: Int[Array, "T W 2"]
    cells: dict[str, Shaped[Array, "T W ..."]]  # of the fields that match flags and window aggregates read

    @property
    def mask(self) -> Bool[Array, "T W"]:
        return is_event(self.time)

    def advance(
        self, tokens: Float[Array, "T N D"], timelines: Timelines, timeline: Int[Array, " B"], cutoff: Int[Array, " B"]
    ) -> "EventWindow":
        """Returns B windows: each is that of a `timeline` after its first `cutoff` new events, with their `tokens`."""
        cells = {name: timelines.fields[name] for name in self.cells}
        new_events = EventWindow(tokens, timelines.time, cells)
        return jax.tree.map(lambda old, new: slide(old, new, timeline, cutoff), self, new_events)

    def pad_to_multiple(self, size: int) -> "EventWindow":
        """Returns the windows with so many more empty slots that their length is a multiple of `size`."""
        missing = -self.time.shape[1] % size
        padded = jax.tree.map(lambda array: jnp.pad(array, [(0, 0), (missing, 0)] + [(0, 0)] * (array.ndim - 2)), self)
        return padded._replace(time=padded.time.at[:, :missing].set(NEVER))

    def as_history(self, candidates: Candidates) -> History:
        """Returns the events as seen from the candidates, given one window for each candidate."""
        size = self.time.shape[1]
        distance = jnp.broadcast_to(jnp.arange(size)[None, ::-1], self.mask.shape)
        age = seconds_between(self.time, candidates.time[:, None])
        return History(self.cells, self.time, age, distance, self.mask)


def slide(
    old: Shaped[Array, "T W ..."], new: Shaped[Array, "T N ..."], timeline: Int[Array, " B"], cutoff: Int[Array, " B"]
) -> Shaped[Array, "B W ..."]:
    """Returns, for B cuts, the latest W entries of a `timeline` once it has taken `cutoff` of the `new` ones."""
    entries = jnp.concatenate([old, new.astype(old.dtype)], axis=1)
    return entries[timeline[:, None], cutoff[:, None] + jnp.arange(old.shape[1])[None]]


def is_event(time: Int[Array, "*shape 2"]) -> Bool[Array, "*shape"]:
    """Returns which slots of a window are filled."""
    return time[..., 0] != NEVER
