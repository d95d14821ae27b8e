"""The baseline encoders, which pool the events one by one: no event sees another."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from hetero_mmoe.config import ModelConfig
from hetero_mmoe.model.cpu_layers import Linear, Norm
from hetero_mmoe.model.encoders.base import Encoder
from hetero_mmoe.model.encoders.joint import ATTENTION_KEYS, IDLE_WITHOUT_STATE, ONLY_FOR_JOINT, feed_forward
from hetero_mmoe.model.softmax import masked_softmax
from hetero_mmoe.registry import register_encoder

Pooled = tuple[Float[Array, "B 1 D"], Float[Array, "B 1 N"]]
"""The user's intent, and each event's share in it."""


class _PoolingEncoder(Encoder):
    @classmethod
    def find_idle_keys(cls, config: ModelConfig) -> dict[str, str]:
        transformer_keys = (*ATTENTION_KEYS, "model.blocks", "model.heads")
        idle = dict.fromkeys(transformer_keys, f"model.encoder={config.encoder} has no attention")
        idle |= ONLY_FOR_JOINT
        return idle if cls.keeps_state else idle | IDLE_WITHOUT_STATE


@register_encoder("mean")
class MeanEncoder(_PoolingEncoder):
    """sum_i norm(x_i + FFN(norm(x_i))) / (n + exp(null))"""

    @nn.compact
    def __call__(  # type: ignore[override]
        self, candidate: Float[Array, "B D"], events: Float[Array, "B N D"], mask: Bool[Array, "B N"]
    ) -> Pooled:
        events = jnp.where(mask[..., None], events, 0).astype(self.config.dtype)
        normed, gain = Norm(name="norm")(feed_forward(events, self.config.ffn))
        null = jnp.asarray(self.param("null", nn.initializers.ones, (1, 1, 1))) if self.config.null_slot else None
        equal_logits = jnp.zeros_like(normed[:, None, :, 0])
        weights = masked_softmax(equal_logits, mask[:, None], null)
        return Linear(normed.shape[-1], use_bias=False, name="out")(weights @ normed, gain), weights


@register_encoder("din")
class DinEncoder(_PoolingEncoder):
    """The deep interest network: s = sum_i MLP([x_i, c, x_i - c, x_i * c]) x_i, for the candidate c.

    There is no softmax, so s grows with the number of relevant events. The result is asinh(s),
    since a long history would otherwise dwarf the other fields.
    """

    @classmethod
    def find_idle_keys(cls, config: ModelConfig) -> dict[str, str]:
        return super().find_idle_keys(config) | {"model.null_slot": "model.encoder=din has no softmax"}

    @nn.compact
    def __call__(  # type: ignore[override]
        self, candidate: Float[Array, "B D"], events: Float[Array, "B N D"], mask: Bool[Array, "B N"]
    ) -> Pooled:
        events = jnp.where(mask[..., None], events, 0).astype(self.config.dtype)
        candidate = candidate.astype(self.config.dtype)

        # The first layer is linear, so its weights for x and for c cover the input x - c.
        event_features = jnp.concatenate([events, events * candidate[:, None]], axis=-1)
        hidden = Linear(self.config.ffn, name="events")(event_features)
        hidden += Linear(self.config.ffn, use_bias=False, name="candidate")(candidate)[:, None]
        weights = Linear(1, kernel_init=nn.initializers.normal(0.02), name="weight")(nn.relu(hidden))
        weights = jnp.where(mask[:, None], weights.mT, 0)

        magnitudes = jnp.abs(weights)
        shares = magnitudes / jnp.maximum(magnitudes.sum(axis=-1, keepdims=True), 1e-12)
        return jnp.arcsinh(weights @ events), shares
