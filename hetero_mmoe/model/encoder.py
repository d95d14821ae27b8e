"""The `joint` encoder: a transformer over the events and the candidate together."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from hetero_mmoe.config import ModelConfig
from hetero_mmoe.model.attention import LatentAttention, SelfAttention, TargetAttention
from hetero_mmoe.model.linear import Linear, Norm


class Block(nn.Module):
    """x += Attention(norm(x)); x += FFN(norm(x))"""

    config: ModelConfig

    @nn.compact
    def __call__(self, x: Float[Array, "B N D"], mask: Bool[Array, "B N"]) -> Float[Array, "B N D"]:
        config, dtype = self.config, jnp.dtype(self.config.dtype)
        attend: nn.Module
        if config.attention == "mla":
            attend = LatentAttention(config.heads, config.null_slot, dtype, config.latents, name="attention")
        else:
            rank = config.kv_rank if config.attention == "mha_lowrank" else None
            attend = SelfAttention(config.heads, config.null_slot, dtype, rank, name="attention")
        unit, gain = Norm(name="attention_norm")(x)
        x += attend(unit, mask, gain)
        return feed_forward(x, config.ffn)


def feed_forward(x: Float[Array, "*shape D"], hidden: int) -> Float[Array, "*shape D"]:
    """x + FFN(norm(x)), with its parameters in the calling module."""
    return x + Linear(x.shape[-1], name="down")(nn.relu(Linear(hidden, name="up")(*Norm(name="ffn_norm")(x))))


class JointEncoder(nn.Module):
    """The candidate is a token beside the events in every block, and at the end a query over them."""

    config: ModelConfig

    @nn.compact
    def __call__(
        self, candidate: Float[Array, "B D"], events: Float[Array, "B N D"], mask: Bool[Array, "B N"]
    ) -> tuple[Float[Array, "B 2 D"], Float[Array, "B H N"]]:
        """Returns the user's intent (the encoded candidate, and what it read) and each event's relevance."""
        config, dtype = self.config, jnp.dtype(self.config.dtype)
        marker = self.param("marker", nn.initializers.normal(0.1), (1, candidate.shape[-1]))
        x = jnp.concatenate([(candidate + marker)[:, None], jnp.where(mask[..., None], events, 0)], axis=1)
        x, with_candidate = x.astype(dtype), jnp.pad(mask, ((0, 0), (1, 0)), constant_values=True)
        for depth in range(config.blocks):
            x = Block(config, name=f"block_{depth}")(x, with_candidate)
        x, gain = Norm(name="norm")(x)
        target = x[:, 0] * gain[None].astype(dtype)
        read = TargetAttention(config.heads, config.null_slot, dtype, name="read")
        summary, relevance = read(target, x, with_candidate.at[:, 0].set(False), gain)
        return jnp.stack([target, summary], axis=1), relevance[..., 1:]
