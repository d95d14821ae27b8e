"""SASRec (Kang and McAuley 2018, arXiv 1808.09781): causal self-attention over a user's latest events.

    S = events + position vectors
    S += dropout(softmax(Q K' / sqrt(d)) V)        with Q, K, V = LN(S) W
    S += dropout(ReLU(LN(S) W_1 + b_1) W_2 + b_2)

The user vector is LN(S) at the latest event. Events and items share their table. It reads no times.

Departures from the paper:

- The loss is the task's sampled softmax. The paper's, a binary one with one negative, is known to be far weaker.
- Positions count from the history's first event. The paper pads on the left, and so counts from a sequence's end,
  which would tell an event in training how many others follow it.
- Dropout at the input leaves out the position vectors.
"""

from typing import Annotated, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from hetero_mmoe.batch import Timelines
from hetero_mmoe.config import ModelConfig, Range
from hetero_mmoe.model import (
    Candidates,
    Encoding,
    EventEmbedder,
    Linear,
    TimelineEncoder,
    mark_new_users,
    masked_softmax,
    register_encoder,
)


class SasRecBlock(nn.Module):
    heads: int
    dropout: float

    @nn.compact
    def __call__(self, tokens: Float[Array, "T N D"], is_visible: Bool[Array, "T N N"]) -> Float[Array, "T N D"]:
        width = tokens.shape[-1]
        drop = nn.Dropout(self.dropout, deterministic=not self.has_rng("dropout"))

        normed = nn.LayerNorm(dtype=tokens.dtype, name="attention_norm")(tokens)
        queries, keys, values = (
            Linear(width, use_bias=False, name=name)(normed).reshape(*tokens.shape[:2], self.heads, -1)
            for name in ("query", "key", "value")
        )
        logits = jnp.einsum("tqhd,tkhd->thqk", queries, keys) * (width // self.heads) ** -0.5
        weights = masked_softmax(logits, is_visible[:, None]).astype(values.dtype)
        tokens += drop(jnp.einsum("thqk,tkhd->tqhd", weights, values).reshape(tokens.shape))

        normed = nn.LayerNorm(dtype=tokens.dtype, name="ffn_norm")(tokens)
        return tokens + drop(Linear(width, name="down")(nn.relu(Linear(width, name="up")(normed))))


@register_encoder("sasrec")
class SasRec(TimelineEncoder):
    """It reads `config.blocks`, `heads` and `dropout`.

    Attributes:
        positions: How many positions have an embedding each. Later ones share the last.
    """

    positions: Annotated[int, Range(1)] = 200
    can_be_packed: ClassVar = True
    returns_user_vector: ClassVar = True

    @classmethod
    def find_idle_keys(cls, config: ModelConfig) -> dict[str, str]:
        return cls.list_unread_keys(config, "blocks", "heads") | {"model.target_aware": "SASRec reads no candidate"}

    @nn.compact
    def __call__(self, candidates: Candidates, timelines: Timelines, embed: EventEmbedder) -> Encoding:
        config = self.config
        index = jnp.arange(timelines.time.shape[1])[None]
        first_of_user = jax.lax.cummax(jnp.where(mark_new_users(timelines.time), index, 0), axis=1)
        is_visible = (first_of_user[:, :, None] <= index[:, None]) & (index[:, None] <= index[:, :, None])

        table = self.param("position_vectors", nn.initializers.normal(0.02), (self.positions, config.width))
        tokens = jnp.where(candidates.mask_timelines(timelines)[..., None], embed(), 0)
        tokens = (tokens + jnp.take(table, index - first_of_user, axis=0, mode="clip")).astype(config.dtype)
        for depth in range(config.blocks):
            tokens = SasRecBlock(config.heads, config.dropout, name=f"block_{depth}")(tokens, is_visible)
        return nn.LayerNorm(name="norm")(candidates.cuts.take_latest(tokens))[:, None], None
