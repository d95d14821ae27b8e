"""How a next-item model embeds events for its encoder."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

from hetero_mmoe.model.dropout import dropout
from hetero_mmoe.model.fields import EventEmbedder


@dataclasses.dataclass(frozen=True)
class ScaledEmbedder(EventEmbedder):
    """Scales the vectors by the root of the width, so that the layers' first outputs do not drown them.

    In training it has `seeds`, one for each timeline, and applies `model.dropout` to each event's summed vector.
    """

    seeds: UInt32[Array, " T"] | None = None

    def __call__(
        self, timeline: Int[Array, "..."] | None = None, position: Int[Array, "..."] | None = None
    ) -> Float[Array, "... D"]:
        vectors = super().__call__(timeline, position)
        rate = self.model.config.dropout
        if self.seeds is None or not rate:
            return vectors
        if timeline is None or position is None:
            return dropout(vectors, rate, self.seeds)
        # An event has the same mask however it is asked for.
        count, length, _ = self.timelines.time.shape
        factors = dropout(jnp.ones((count, length, vectors.shape[-1])), rate, self.seeds)
        return vectors * factors[timeline, position.clip(0, length - 1)]

    def by_field(
        self, timeline: Int[Array, "..."] | None = None, position: Int[Array, "..."] | None = None
    ) -> dict[str, Float[Array, "... D"]]:
        scale = self.model.config.width**0.5
        return {name: vectors * scale for name, vectors in super().by_field(timeline, position).items()}
