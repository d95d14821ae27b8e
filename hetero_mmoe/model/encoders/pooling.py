"""The baseline encoders, which pool the events one by one: no event sees another."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from hetero_mmoe.model.cpu_layers import Linear, Norm
from hetero_mmoe.model.encoders.base import Encoder
from hetero_mmoe.model.encoders.joint import feed_forward
from hetero_mmoe.model.softmax import masked_softmax
from hetero_mmoe.registry import register_encoder

Pooled = tuple[Float[Array, "B 1 D"], Float[Array, "B 1 N"]]
"""The user's intent, and each event's share in it."""


@register_encoder("mean")
class MeanEncoder(Encoder):
    """sum_i norm(x_i + FFN(norm(x_i))) / (n + exp(null))"""

    @nn.compact
    def __call__(
        self, candidate: Float[Array, "B D"], events: Float[Array, "B N D"], mask: Bool[Array, "B N"]
    ) -> Pooled:
        x = feed_forward(jnp.where(mask[..., None], events, 0).astype(self.config.dtype), self.config.ffn)
        x, gain = Norm(name="norm")(x)
        null = self.param("null", nn.initializers.ones, (1, 1, 1)) if self.config.null_slot else None
        weights = masked_softmax(jnp.zeros_like(x[:, None, :, 0]), mask[:, None], null)
        return Linear(x.shape[-1], use_bias=False, name="out")(weights @ x, gain), weights


@register_encoder("din")
class DinEncoder(Encoder):
    """The deep interest network: s = sum_i MLP([x_i, c, x_i - c, x_i * c]) x_i, for the candidate c.

    There is no softmax, so s grows with the number of relevant events. It ends in asinh(s),
    or a long history would drown the other fields.
    """

    @nn.compact
    def __call__(
        self, candidate: Float[Array, "B D"], events: Float[Array, "B N D"], mask: Bool[Array, "B N"]
    ) -> Pooled:
        x, c = jnp.where(mask[..., None], events, 0).astype(self.config.dtype), candidate.astype(self.config.dtype)
        # The layer is linear in x - c, so the weights of x and of c cover that term.
        hidden = Linear(self.config.ffn, name="events")(jnp.concatenate([x, x * c[:, None]], axis=-1))
        hidden += Linear(self.config.ffn, use_bias=False, name="candidate")(c)[:, None]
        weigh = Linear(1, kernel_init=nn.initializers.normal(0.02), name="weight")
        weights = jnp.where(mask[:, None], weigh(nn.relu(hidden)).mT, 0)
        pooled, sizes = weights @ x, jnp.abs(weights)
        return jnp.arcsinh(pooled), sizes / jnp.maximum(sizes.sum(axis=-1, keepdims=True), 1e-12)
