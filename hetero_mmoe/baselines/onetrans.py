"""OneTrans, of Zhang et al., arXiv 2510.26104: one transformer for the history and the other fields."""

from typing import Annotated, ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from hetero_mmoe.batch import Timelines
from hetero_mmoe.config import ModelConfig, Range
from hetero_mmoe.errors import InputError
from hetero_mmoe.model import (
    Candidates,
    Encoding,
    EventEmbedder,
    PerTokenDense,
    TimelineEncoder,
    masked_softmax,
    register_encoder,
)


@register_encoder("onetrans")
class OneTrans(TimelineEncoder):
    """A causal transformer over X = [the events' tokens; the field tokens], whose field tokens are the intent.

        Z = X + Attention(RMSNorm(X))
        X' = Z + FFN(RMSNorm(Z))

    Events share their weights for queries, keys, values and the FFN, and each field token has its own. A block keeps
    only the latest events as queries, fewer and fewer, and the last block none. The field tokens are a projection of
    all the candidate's fields, cut into pieces, which the paper calls Auto-Split.

    Departures:
        - An event's token also gets the position and age of `model.recency`. The paper names no such encoding, but from
          the causal mask alone a small model hardly learns which event is the latest. Set it to false for none.
        - The tokenizers, which the paper calls MLPs, have one layer. All kinds of engagement share that of the events.
        - The paper does not name the FFN's activation, which is GELU here, or what the tasks' towers read. They get
          the field tokens, after a last norm.
        - Rows do not share the events' keys and values, which costs time and changes no score.

    Attributes:
        tokens: The number of tokens that are made of the candidate's fields.
        queries: How many of the latest events the first block keeps. The number falls linearly to 0 in the last block.
    """

    tokens: Annotated[int, Range(1)] = 4
    queries: Annotated[int, Range(0)] = 32
    replaces_fields: ClassVar = True

    @classmethod
    def check_config(cls, config: ModelConfig) -> None:
        if not config.blocks:
            raise InputError("model.encoder=onetrans needs model.blocks of at least 1.")

    @classmethod
    def find_idle_keys(cls, config: ModelConfig) -> dict[str, str]:
        idle = cls.list_unread_keys(config, "blocks", "ffn", "heads", "match_flags", "recency")
        return idle if config.blocks > 1 else idle | {"model.onetrans.queries": "model.blocks is 1"}

    @nn.compact
    def __call__(self, candidates: Candidates, timelines: Timelines, embed: EventEmbedder) -> Encoding:
        config = self.config
        # With the padding first, the latest events of every row are the last columns.
        position = candidates.cutoff[:, None] + jnp.arange(-timelines.time.shape[1], 0)[None]
        events = self.concatenate_events(candidates, embed, self.event_fields, position)
        events = nn.Dense(config.width, dtype=config.dtype, name="event_tokenizer")(events)
        history = candidates.gather_history(timelines, position)
        events += self.embed_relations(candidates, history)
        fields = self.concatenate_candidate(candidates, self.candidate_fields)
        fields = nn.DenseGeneral((self.tokens, config.width), dtype=config.dtype, name="field_tokenizer")(fields)

        x = jnp.concatenate([events, fields], axis=1)
        mask = jnp.pad(history.mask, ((0, 0), (0, self.tokens)), constant_values=True)
        for block in range(config.blocks):
            kept_events = self.queries * (config.blocks - 1 - block) // max(config.blocks - 1, 1)
            kept = min(kept_events + self.tokens, x.shape[1])
            x = MixedBlock(self.tokens, config.heads, config.ffn, name=f"block_{block}")(x, mask, kept)
            mask = mask[:, -kept:]
        return nn.RMSNorm(dtype=x.dtype, name="norm")(x), None


class MixedBlock(nn.Module):
    """A block whose last `field_tokens` tokens each have their own weights. It returns the last `kept` tokens."""

    field_tokens: int
    heads: int
    ffn: int

    @nn.compact
    def __call__(self, x: Float[Array, "B L D"], mask: Bool[Array, "B L"], kept: int) -> Float[Array, "B kept D"]:
        rows, length, width = x.shape
        head_width = width // self.heads
        normed = nn.RMSNorm(dtype=x.dtype, name="attention_norm")(x)
        queries = self._project(normed[:, -kept:], width, "query").reshape(rows, kept, self.heads, head_width)
        keys = self._project(normed, width, "key").reshape(rows, length, self.heads, head_width)
        values = self._project(normed, width, "value").reshape(keys.shape)

        logits = jnp.einsum("bqhc,bkhc->bhqk", queries, keys) * head_width**-0.5
        is_causal = jnp.tri(length, dtype=bool)[-kept:]
        weights = masked_softmax(logits, mask[:, None, None] & is_causal[None, None])
        attended = jnp.einsum("bhqk,bkhc->bqhc", weights, values).reshape(rows, kept, width)
        x = x[:, -kept:] + nn.Dense(width, use_bias=False, dtype=x.dtype, name="out")(attended)

        hidden = nn.gelu(self._project(nn.RMSNorm(dtype=x.dtype, name="ffn_norm")(x), self.ffn, "up"))
        return x + self._project(hidden, width, "down")

    @nn.nowrap
    def _project(self, x: Float[Array, "B T _"], features: int, name: str) -> Float[Array, "B T features"]:
        fields = PerTokenDense(features, use_bias=False, name=f"fields_{name}")(x[:, -self.field_tokens :])
        if x.shape[1] == self.field_tokens:
            return fields
        events = nn.Dense(features, use_bias=False, dtype=x.dtype, name=f"events_{name}")(x[:, : -self.field_tokens])
        return jnp.concatenate([events, fields], axis=1)
