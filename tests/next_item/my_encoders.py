"""A user's encoders, one of each sort. The tests name this file in `imports`."""

import flax.linen as nn
import jax.numpy as jnp

from hetero_mmoe.model import Encoder, TimelineEncoder, register_encoder
from hetero_mmoe.model.encoders.top_k import select_top_k


@register_encoder("plain_gru")
class Gru(Encoder):
    @nn.compact
    def __call__(self, candidate, events, mask):
        lengths = mask.sum(axis=1)
        state, _ = nn.RNN(nn.GRUCell(16), return_carry=True)(events, seq_lengths=jnp.maximum(lengths, 1))
        state = nn.Dropout(0.1)(nn.Dense(self.config.width)(jnp.where(lengths[:, None] > 0, state, 0)))
        return jnp.stack([state, state * candidate], axis=1), None


@register_encoder("same_item")
class SameItem(TimelineEncoder):
    """Embeds three events: those with the candidate's item first, and then the youngest."""

    @nn.compact
    def __call__(self, candidates, timelines, embed):
        history = candidates.gather_history(timelines)
        is_same = (history.cells["item"] == candidates.cells["item"][:, None]).all(axis=-1)
        position = select_top_k(100 * is_same - jnp.log1p(history.age), history.mask, 3)
        chosen = candidates.gather_history(timelines, position)
        tokens = self.add_relations(embed(candidates.timeline[:, None], position), candidates, chosen)
        return (nn.Dense(self.config.width)(tokens) * chosen.mask[..., None]).sum(axis=1, keepdims=True), None


@register_encoder("running_mean")
class RunningMean(TimelineEncoder):
    """Its state is a dict, with a type that no batch has."""

    keeps_state = True

    def initial_state(self, timelines):
        count = len(timelines.time)
        return {"sum": jnp.zeros((count, self.config.width)), "events": jnp.zeros(count, jnp.int16)}

    def update_state(self, state, timelines, embed, timeline, cutoff):
        sums = jnp.pad(embed().cumsum(axis=1), ((0, 0), (1, 0), (0, 0)))
        events = state["events"][timeline] + cutoff.astype(jnp.int16)
        return {"sum": state["sum"][timeline] + sums[timeline, cutoff], "events": events}

    @nn.compact
    def read_state(self, state, candidates):
        mean = state["sum"] / (1 + state["events"][:, None])
        return nn.Dense(self.config.width)(mean * candidates.summed)[:, None], None


@register_encoder("one_pass")
class OnePass(TimelineEncoder):
    """Causal self-attention over the timelines, with no work for each candidate."""

    returns_user_vector = True

    @nn.compact
    def __call__(self, candidates, timelines, embed):
        x = jnp.pad(embed(), ((0, 0), (1, 0), (0, 0)))
        scores = nn.Dense(x.shape[-1])(x) @ x.mT
        x += nn.softmax(scores, where=jnp.tri(x.shape[1], dtype=bool)[None]) @ x
        return nn.RMSNorm()(x)[candidates.timeline, candidates.cutoff][:, None], None
