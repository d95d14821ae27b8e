"""BST, the behaviour sequence transformer of Chen et al., arXiv 1905.06874."""

from typing import Annotated

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from hetero_mmoe.batch import Timelines
from hetero_mmoe.config import ModelConfig, Range
from hetero_mmoe.errors import InputError
from hetero_mmoe.model import (
    Candidates,
    Encoding,
    EventEmbedder,
    SelfAttention,
    TargetAttention,
    TimelineEncoder,
    register_encoder,
)


@register_encoder("bst")
class Bst(TimelineEncoder):
    """A transformer over the events and the candidate, whose output for the candidate is the intent. A block is

        S = LayerNorm(X + Dropout(MultiHead(X)))
        X' = LayerNorm(S + Dropout(LeakyReLU(S W1 + b1) W2 + b2))

    A token is its fields' vectors side by side, with a vector for its position, which the paper defines as its age.

    Departures:
        - The position's vector is that of `model.recency`. It is a piecewise-linear function of the log age, and also
          tells the number of later events, since some logs have no times. The candidate's is zero.
        - The paper's figure passes on every token's output, and its text only the candidate's. This follows the text,
          so the last block has only one query.

    Attributes:
        dropout: The dropout rate within the transformer blocks.
    """

    dropout: Annotated[float, Range(0, 0.9)] = 0.2

    @classmethod
    def check_config(cls, config: ModelConfig) -> None:
        if not config.blocks:
            raise InputError("model.encoder=bst needs model.blocks of at least 1.")

    @classmethod
    def find_idle_keys(cls, config: ModelConfig) -> dict[str, str]:
        return cls.list_unread_keys(config, "blocks", "ffn", "heads", "match_flags", "recency")

    @nn.compact
    def __call__(self, candidates: Candidates, timelines: Timelines, embed: EventEmbedder) -> Encoding:
        config = self.config
        history = candidates.gather_history(timelines)
        events = self.concatenate_events(candidates, embed, self.event_fields)
        events = jnp.concatenate([events, self.embed_relations(candidates, history)], axis=-1)
        candidate = self.concatenate_candidate(candidates, self.event_fields)
        candidate = jnp.pad(candidate, ((0, 0), (0, config.width)))

        tokens = jnp.concatenate([candidate[:, None], events], axis=1)
        mask = jnp.pad(history.mask, ((0, 0), (1, 0)), constant_values=True)
        last = config.blocks - 1
        for block in range(last):
            attention = SelfAttention(config.heads, null_slot=False, dtype=config.dtype, name=f"attention_{block}")
            tokens = self._finish_block(tokens, attention(tokens, mask), block)
        read = TargetAttention(config.heads, null_slot=False, dtype=config.dtype, name=f"attention_{last}")
        attended, weights = read(tokens[:, 0], tokens, mask)
        output = self._finish_block(tokens[:, 0], attended, last)
        return output.reshape(len(output), -1, config.width), weights[..., 1:]

    @nn.nowrap
    def _finish_block(
        self, x: Float[Array, "*shape W"], attended: Float[Array, "*shape W"], block: int
    ) -> Float[Array, "*shape W"]:
        dropout = nn.Dropout(self.dropout)
        x = nn.LayerNorm(dtype=x.dtype, name=f"attention_norm_{block}")(x + dropout(attended))
        hidden = nn.leaky_relu(nn.Dense(self.config.ffn, dtype=x.dtype, name=f"up_{block}")(x))
        update = nn.Dense(x.shape[-1], dtype=x.dtype, name=f"down_{block}")(hidden)
        return nn.LayerNorm(dtype=x.dtype, name=f"ffn_norm_{block}")(x + dropout(update))
