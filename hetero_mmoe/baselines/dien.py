"""DIEN, the deep interest evolution network of Zhou et al., arXiv 1809.03672."""

from typing import Annotated

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from hetero_mmoe.batch import Timelines
from hetero_mmoe.config import ModelConfig, Range
from hetero_mmoe.model import Candidates, Encoding, EventEmbedder, TimelineEncoder, masked_softmax, register_encoder


@register_encoder("dien")
class Dien(TimelineEncoder):
    """A GRU turns the events e into interests h. A second GRU reads those, and its last state is the intent.

    The second one's update gate is multiplied by a_t = softmax_t(h_t . W c), for the candidate c. An auxiliary loss
    teaches each interest to tell the next event's item from another item n:

        loss = -mean_t [log sigmoid(h_t . P e_{t+1}) + log sigmoid(-h_t . P n_t)]

    Departures:
        - The paper's states are as wide as an event, and it has no P. Events may have many fields here, so the states
          have twice `model.width`, as with the paper's two fields. W and P read only the item's fields.
        - The items n are the candidates of other rows, and not drawn from the catalogue.
        - The loss is a mean over a row's events, where the paper has a sum. So its weight suits any length of history.

    Attributes:
        auxiliary_weight: The weight of the auxiliary loss on the next event.
    """

    auxiliary_weight: Annotated[float, Range(0)] = 1.0

    @classmethod
    def find_idle_keys(cls, config: ModelConfig) -> dict[str, str]:
        return cls.list_unread_keys(config)

    @nn.compact
    def __call__(self, candidates: Candidates, timelines: Timelines, embed: EventEmbedder) -> Encoding:
        units = 2 * self.config.width
        dtype = self.config.dtype
        mask = candidates.gather_history(timelines).mask
        events = self.concatenate_events(candidates, embed, self.event_fields)
        candidate = self.concatenate_candidate(candidates, self.item_fields)

        interests = ScaledGru(units, name="extractor")(events, mask.astype(dtype))
        query = nn.Dense(units, use_bias=False, dtype=dtype, name="query")(candidate)
        weights = masked_softmax(jnp.einsum("bnu,bu->bn", interests, query), mask)
        evolved = ScaledGru(units, name="evolver")(interests, weights)[:, -1]

        project = nn.Dense(units, use_bias=False, dtype=dtype, name="item")
        items = project(self.concatenate_events(candidates, embed, self.item_fields))
        losses = _compute_next_item_losses(interests, items, project(candidate), mask)
        self.sow("losses", "next_event", self.auxiliary_weight * losses)
        return evolved.reshape(len(evolved), -1, self.config.width), weights[:, None]


class ScaledGru(nn.Module):
    """A GRU whose update gate u is scaled at each step: h' = (1 - a u) h + a u tanh(W x + r * U h + b)

    With a = 1 it is a plain GRU, and with a = 0 it skips the step. It returns the state after each step.
    """

    units: int

    @nn.compact
    def __call__(self, inputs: Float[Array, "B N W"], scales: Float[Array, "B N"]) -> Float[Array, "B N units"]:
        dtype = inputs.dtype
        kernel = self.param("recurrent", nn.initializers.orthogonal(), (self.units, 3 * self.units)).astype(dtype)
        projected = nn.Dense(3 * self.units, dtype=dtype, name="input")(inputs.swapaxes(0, 1))

        def step(state: Float[Array, "B units"], inputs_and_scale: tuple[Array, Array]) -> tuple[Array, Array]:
            of_input, scale = inputs_and_scale
            input_update, input_reset, input_new = jnp.split(of_input, 3, axis=-1)
            state_update, state_reset, state_new = jnp.split(state @ kernel, 3, axis=-1)
            update = scale[:, None] * nn.sigmoid(input_update + state_update)
            new = jnp.tanh(input_new + nn.sigmoid(input_reset + state_reset) * state_new)
            state += update * (new - state)
            return state, state

        _, states = jax.lax.scan(step, jnp.zeros((len(inputs), self.units), dtype), (projected, scales.T))
        return states.swapaxes(0, 1)


def _compute_next_item_losses(
    interests: Float[Array, "B N U"],
    items: Float[Array, "B N U"],
    others: Float[Array, "B U"],
    mask: Bool[Array, "B N"],
) -> Float[Array, " B"]:
    """Returns each row's mean loss. Its negatives are `others` of the following rows, in turn."""
    rows, length = mask.shape
    shift = 1 + jnp.arange(length - 1) % max(rows - 1, 1)  # never to the row's own, which may be its next event
    other_row = (jnp.arange(rows)[:, None] + shift[None]) % rows
    positive = (interests[:, :-1] * items[:, 1:]).sum(axis=-1, dtype=jnp.float32)
    negative = (interests[:, :-1] * others[other_row]).sum(axis=-1, dtype=jnp.float32)
    has_next = mask[:, 1:]
    losses = jnp.where(has_next, nn.softplus(-positive) + nn.softplus(negative), 0)
    return losses.sum(axis=1) / has_next.sum(axis=1).clip(min=1)
