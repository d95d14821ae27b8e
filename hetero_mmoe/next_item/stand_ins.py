"""What an encoder gets in place of candidates, which a `next_item` task does not have."""

import jax.numpy as jnp
from jaxtyping import Array, Int

from hetero_mmoe.batch import Field
from hetero_mmoe.model.encoders.base import TimelineEncoder
from hetero_mmoe.model.encoders.inputs import Candidates
from hetero_mmoe.model.fields import EventEmbedder


def make_blank_candidates(encoder: TimelineEncoder, timeline: Int[Array, " B"], cutoff: Int[Array, " B"]) -> Candidates:
    """Returns candidates with zero vectors, missing cells and the time 0."""
    count = len(timeline)
    vectors = jnp.zeros((count, len(encoder.candidate_fields), encoder.config.width))
    cells = {field.name: _make_zeros(field, count) for field in encoder.fields if field.on_candidate}
    return Candidates(vectors, cells, jnp.zeros((count, 2), jnp.int32), timeline, cutoff).hide_fields()


def take_latest_events(
    encoder: TimelineEncoder, embed: EventEmbedder, timeline: Int[Array, " B"], cutoff: Int[Array, " B"]
) -> Candidates:
    """Returns the last event before each cut as a candidate: its item's fields, at its time. It stays in the history.

    The target's own time would not do, since a request for recommendations has none. Where a cut has no event before
    it, the candidate is arbitrary, and its result must not be used.
    """
    blank = make_blank_candidates(encoder, timeline, cutoff)
    position = jnp.maximum(cutoff - 1, 0)
    event_vectors = embed.by_field(timeline, position)
    event_cells = embed.timelines.fields

    # An item may have fields that events lack. Those stay blank.
    vectors = [event_vectors.get(field.name, blank.vectors[:, 0]) for field in encoder.candidate_fields]
    cells = {name: event_cells[name][timeline, position] for name in blank.cells if name in event_cells}
    time = embed.timelines.time[timeline, position]
    return blank._replace(vectors=jnp.stack(vectors, axis=1), cells=blank.cells | cells, time=time)


def _make_zeros(field: Field, count: int) -> Array:
    """Returns `count` cells of the field's shape and type."""
    match field.kind:
        case "id":
            return jnp.zeros((count, 2), jnp.uint32)
        case "ids":
            return jnp.zeros((count, 1, 2), jnp.uint32)
        case "index":
            return jnp.zeros(count, jnp.int32)
        case "number":
            return jnp.zeros(count)
        case "vector":
            return jnp.zeros((count, field.size))
