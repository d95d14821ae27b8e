"""The `joint` encoder: a transformer over the events and the candidate together."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from hetero_mmoe.batch import Timelines
from hetero_mmoe.config import ModelConfig
from hetero_mmoe.model.attention import TargetAttention, attend_with_gain
from hetero_mmoe.model.cpu_layers import Linear, Norm
from hetero_mmoe.model.encoders.base import Encoder
from hetero_mmoe.model.encoders.inputs import Candidates
from hetero_mmoe.model.fields import EventEmbedder
from hetero_mmoe.model.kinds import build
from hetero_mmoe.model.signatures import compute_signatures
from hetero_mmoe.registry import register_encoder

ATTENTION_KEYS = ("model.attention", "model.latents", "model.kv_rank")
ONLY_FOR_JOINT = dict.fromkeys(("model.matching_start", "model.target_product"), "it needs model.encoder=joint")
IDLE_WITHOUT_STATE = {"model.window": "it needs an encoder that keeps a state, such as model.encoder=streaming"}


class Block(nn.Module):
    """x += Attention(norm(x)); x += FFN(norm(x))"""

    config: ModelConfig

    @nn.compact
    def __call__(self, x: Float[Array, "B N D"], mask: Bool[Array, "B N"]) -> Float[Array, "B N D"]:
        out_init = nn.initializers.zeros if self.config.matching_start else None
        attention = build("attention", self.config.attention, self.config, name="attention", out_init=out_init)
        normed, gain = Norm(name="attention_norm")(x)
        x += attend_with_gain(attention, normed, mask, gain)
        return feed_forward(x, self.config.ffn, out_init or nn.linear.default_kernel_init)


def feed_forward(
    x: Float[Array, "*shape D"], hidden: int, out_init: nn.initializers.Initializer = nn.linear.default_kernel_init
) -> Float[Array, "*shape D"]:
    """Returns x + FFN(norm(x)). The parameters belong to the calling module."""
    normed, gain = Norm(name="ffn_norm")(x)
    activations = nn.relu(Linear(hidden, name="up")(normed, gain))
    return x + Linear(x.shape[-1], kernel_init=out_init, name="down")(activations)


@register_encoder("joint")
class JointEncoder(Encoder):
    """The candidate is a token beside the events in every block, and at the end a query over them.

    With `config.matching_start` it finds the events that equal the candidate from the first step: the blocks start as
    the identity, and the query as a plain dot product. A table that restarts at zero would leave its ids nothing to
    match by, so those ids also get fixed random signatures, unless match flags tell of them.

    Attributes:
        config: It reads `blocks`, `attention`, `heads`, `latents`, `ffn`, `null_slot`, `matching_start`,
            `target_product` and `dtype`.

    Example:
        >>> inputs = jnp.ones((2, 32)), jnp.ones((2, 10, 32)), jnp.ones((2, 10), bool)
        >>> (intent, weights), _ = JointEncoder(ModelConfig()).init_with_output(jax.random.key(0), *inputs)
        >>> intent.shape, weights.shape
        ((2, 2, 32), (2, 2, 10))
    """

    @classmethod
    def find_idle_keys(cls, config: ModelConfig) -> dict[str, str]:
        idle = {} if cls.keeps_state else dict(IDLE_WITHOUT_STATE)
        if not config.blocks:
            return idle | dict.fromkeys((*ATTENTION_KEYS, "model.ffn"), "model.blocks is 0")
        if config.attention != "mla":
            idle["model.latents"] = "it needs model.attention=mla"
        if config.attention != "mha_lowrank":
            idle["model.kv_rank"] = "it needs model.attention=mha_lowrank"
        return idle

    @nn.nowrap
    def embed_tokens(
        self, candidates: Candidates, timelines: Timelines, embed: EventEmbedder
    ) -> tuple[Float[Array, "B D"], Float[Array, "T N D"]]:
        config = self.config
        candidate, events = super().embed_tokens(candidates, timelines, embed)
        if config.matching_start and config.target_aware and not config.match_flags:
            for field in self.shared_fields:
                if field.restarts:
                    candidate += compute_signatures(field, candidates.cells[field.name], config.width)
                    events += compute_signatures(field, timelines.fields[field.name], config.width)
        return candidate, events

    @nn.compact
    def __call__(  # type: ignore[override]
        self, candidate: Float[Array, "B D"], events: Float[Array, "B N D"], mask: Bool[Array, "B N"]
    ) -> tuple[Float[Array, "B intents D"], Float[Array, "B H N"]]:
        """Returns the user's intent, and the attention to each event.

        The intent is the encoded candidate, what it read and, with `config.target_product`, the product of the two.
        """
        config = self.config
        dtype = jnp.dtype(config.dtype)

        # The candidate is token 0. A learned marker tells it from the events.
        marker = self.param("marker", nn.initializers.normal(0.1), (1, candidate.shape[-1]))
        events = jnp.where(mask[..., None], events, 0)
        x = jnp.concatenate([(candidate + marker)[:, None], events], axis=1).astype(dtype)
        token_mask = jnp.pad(mask, ((0, 0), (1, 0)), constant_values=True)
        for depth in range(config.blocks):
            x = Block(config, name=f"block_{depth}")(x, token_mask)

        normed, gain = Norm(name="norm")(x)
        encoded_candidate = normed[:, 0] * gain[None].astype(dtype)
        event_mask = token_mask.at[:, 0].set(False)
        read = TargetAttention(config.heads, config.null_slot, dtype, config.matching_start, name="read")
        summary, weights = read.attend_with_gain(encoded_candidate, normed, event_mask, gain)
        intent = [encoded_candidate, summary]
        if config.target_product:
            intent.append(encoded_candidate * summary)
        return jnp.stack(intent, axis=1), weights[..., 1:]
