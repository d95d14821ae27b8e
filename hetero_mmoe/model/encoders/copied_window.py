"""What `model.encoder=streaming` is in the models that were stored before workdir format 5, which keep their scores."""

import flax.linen as nn
import jax.numpy as jnp

from hetero_mmoe.model.attention import TargetAttention
from hetero_mmoe.model.cpu_layers import Norm
from hetero_mmoe.model.encoders.base import Encoding
from hetero_mmoe.model.encoders.causal import CausalEncoder, CausalState, LatentBlock
from hetero_mmoe.model.encoders.inputs import Candidates
from hetero_mmoe.model.encoders.joint import feed_forward


class CopiedWindowEncoder(CausalEncoder):
    """Each candidate reads the last block's latents, and then its own copy of the window, with relations added."""

    @nn.nowrap
    def make_block(self, depth: int) -> LatentBlock:
        is_last = depth == self.config.blocks - 1
        return LatentBlock(self.config, nn.linear.default_kernel_init, tokens_read_latents=not is_last)

    @nn.compact
    def read_state(self, state: CausalState, candidates: Candidates) -> Encoding:
        config = self.config
        dtype = jnp.dtype(config.dtype)
        history = state.window.as_history(candidates)

        latents = self.block[-1].attention.decay_latents(state.blocks[-1], elapsed=history.age[:, -1])
        latents += self.param("latents", nn.initializers.normal(0.5), (1, config.latents, config.width))
        x = candidates.summed.astype(dtype)
        query = nn.RMSNorm(dtype=dtype, name="candidate_norm")(x)
        read_latents = TargetAttention(config.heads, False, dtype, name="read_latents")
        long_term, _ = read_latents(query, latents, jnp.ones(latents.shape[:2], bool))
        x = nn.RMSNorm(dtype=dtype, name="intent_norm")(feed_forward(x + long_term, config.ffn))

        tokens = self.add_relations(state.window.tokens, candidates, history)
        normed, gain = Norm(name="window_norm")(tokens.astype(dtype))
        read_window = TargetAttention(config.heads, config.null_slot, dtype, name="read")
        short_term, weights = read_window.attend_with_gain(x, normed, history.mask, gain)
        return jnp.stack([x, short_term], axis=1), weights
