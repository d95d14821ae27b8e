"""The `joint` encoder: a transformer over the events and the candidate together."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from hetero_mmoe.config import ModelConfig
from hetero_mmoe.model.attention import TargetAttention, after_norm
from hetero_mmoe.model.cpu_layers import Linear, Norm
from hetero_mmoe.model.encoders.base import Encoder
from hetero_mmoe.model.kinds import build
from hetero_mmoe.registry import register_encoder


class Block(nn.Module):
    """x += Attention(norm(x)); x += FFN(norm(x))"""

    config: ModelConfig

    @nn.compact
    def __call__(self, x: Float[Array, "B N D"], mask: Bool[Array, "B N"]) -> Float[Array, "B N D"]:
        attention = build("attention", self.config.attention, self.config, name="attention")
        x += after_norm(attention, *Norm(name="attention_norm")(x), mask)
        return feed_forward(x, self.config.ffn)


def feed_forward(
    x: Float[Array, "*shape D"], hidden: int, out_init: nn.initializers.Initializer = nn.linear.default_kernel_init
) -> Float[Array, "*shape D"]:
    """x + FFN(norm(x)), with its parameters in the calling module."""
    down = Linear(x.shape[-1], kernel_init=out_init, name="down")
    return x + down(nn.relu(Linear(hidden, name="up")(*Norm(name="ffn_norm")(x))))


@register_encoder("joint")
class JointEncoder(Encoder):
    """The candidate is a token beside the events in every block, and at the end a query over them.

    Attributes:
        config: It reads `blocks`, `attention`, `heads`, `latents`, `ffn`, `null_slot` and `dtype`.

    Example:
        >>> inputs = jnp.ones((2, 32)), jnp.ones((2, 10, 32)), jnp.ones((2, 10), bool)
        >>> (intent, weights), _ = JointEncoder(ModelConfig()).init_with_output(jax.random.key(0), *inputs)
        >>> intent.shape, weights.shape
        ((2, 2, 32), (2, 2, 10))
    """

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
        summary, relevance = read.after_norm(target, x, with_candidate.at[:, 0].set(False), gain)
        return jnp.stack([target, summary], axis=1), relevance[..., 1:]
