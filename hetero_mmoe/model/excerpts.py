"""Gives each row its own excerpt of a shared timeline, whose events are embedded only once. See `Impressions`."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from hetero_mmoe.batch import Batch
from hetero_mmoe.model.fields import EventEmbedder


def cut_excerpts(batch: Batch) -> Batch:
    """Returns the batch with a timeline for each row, if its rows have `positions`."""
    timelines, impressions = jax.tree.map(jnp.asarray, batch)
    if impressions.positions is None:
        return Batch(timelines, impressions)
    excerpts = jax.tree.map(lambda cells: cells[impressions.timeline[:, None], impressions.positions], timelines)
    return Batch(excerpts, impressions._replace(timeline=jnp.arange(len(impressions.timeline)), positions=None))


@dataclasses.dataclass(frozen=True)
class ExcerptEmbedder(EventEmbedder):
    """Its `timelines` are the excerpts. It embeds the shared ones, and picks each excerpt's vectors from those."""

    shared: EventEmbedder
    source: Int[Array, " B"]  # the shared timeline that each excerpt is from
    positions: Int[Array, "B L"]

    @classmethod
    def of(cls, shared: EventEmbedder, batch: Batch) -> "ExcerptEmbedder":
        source = jnp.asarray(batch.impressions.timeline)
        positions = jnp.asarray(batch.impressions.positions)
        return cls(shared.model, cut_excerpts(batch).timelines, shared.table_rows, shared, source, positions)

    def __call__(
        self, timeline: Int[Array, "..."] | None = None, position: Int[Array, "..."] | None = None
    ) -> Float[Array, "... D"]:
        return self._pick(self.shared(), timeline, position)

    def by_field(
        self, timeline: Int[Array, "..."] | None = None, position: Int[Array, "..."] | None = None
    ) -> dict[str, Float[Array, "... D"]]:
        return {name: self._pick(vectors, timeline, position) for name, vectors in self.shared.by_field().items()}

    def _pick(
        self, vectors: Float[Array, "T N D"], timeline: Int[Array, "..."] | None, position: Int[Array, "..."] | None
    ) -> Float[Array, "... D"]:
        index = self.index_events(timeline, position)
        source = jnp.broadcast_to(self.source[:, None], self.positions.shape)
        vectors = jax.lax.optimization_barrier(vectors)  # or XLA would compute them again for every excerpt
        return vectors[source[index], self.positions[index]]
