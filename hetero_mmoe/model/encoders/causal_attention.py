"""Causal full attention: each token attends to those of earlier instants, among the W before it. O(N W).

It is the quadratic counterpart of running_latents.py. What it keeps between calls is its latest W inputs.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from hetero_mmoe.model.cpu_layers import Linear
from hetero_mmoe.model.encoders.window import is_event
from hetero_mmoe.model.relation import seconds_between
from hetero_mmoe.model.softmax import compute_softmax_parts

_QUERIES_IN_A_CHUNK = 128


class CausalAttention(nn.Module):
    """The logit of an earlier token is q . k, less a learned slope for each head times the log of its age."""

    heads: int
    window: int
    null_slot: bool
    reads_ages: bool
    out_init: nn.initializers.Initializer

    @nn.compact
    def __call__(
        self, tokens: Float[Array, "T M D"], gain: Float[Array, " D"], time: Int[Array, "T M 2"], length: int
    ) -> Float[Array, "T N D"]:
        """Returns what each of the last N = `length` tokens reads. Those before them come from a state."""
        count, total, width = tokens.shape
        earlier = total - length
        size = min(_QUERIES_IN_A_CHUNK, length)
        padding = ((0, 0), (0, -length % size), (0, 0))
        tokens = jnp.pad(tokens, padding)
        time = jnp.pad(time, padding)

        def project(name: str) -> Float[Array, "T H _ d"]:
            projected = Linear(width, use_bias=False, name=name)(tokens, gain)
            return projected.reshape(count, -1, self.heads, width // self.heads).swapaxes(1, 2)

        queries = project("query") * (width // self.heads) ** -0.5
        keys = project("key")
        values = project("value")
        by_head = (1, self.heads, 1, 1)
        null = jnp.asarray(self.param("null", nn.initializers.ones, by_head)) if self.null_slot else None
        slope = self.param("slope", nn.initializers.zeros, by_head) if self.reads_ages else None
        reach = min(self.window + size, tokens.shape[1])  # the keys that a chunk of queries can need

        def attend_chunk(first_query: Int[Array, ""]) -> Float[Array, "T H Q d"]:
            first_key = jnp.maximum(first_query + size - reach, 0)
            query_time = jax.lax.dynamic_slice_in_dim(time, first_query, size, axis=1)
            key_time = jax.lax.dynamic_slice_in_dim(time, first_key, reach, axis=1)
            age = seconds_between(key_time[:, None], query_time[:, :, None])
            distance = (first_query + jnp.arange(size))[None, :, None] - (first_key + jnp.arange(reach))[None, None]
            is_visible = (distance > 0) & (distance <= self.window) & (age > 0) & is_event(key_time)[:, None]

            logits = jnp.einsum(
                "thqd,thkd->thqk",
                jax.lax.dynamic_slice_in_dim(queries, first_query, size, axis=2),
                jax.lax.dynamic_slice_in_dim(keys, first_key, reach, axis=2),
            )
            if slope is not None:
                logits -= slope * jnp.log1p(age)[:, None]
            numerators, denominator = compute_softmax_parts(logits, is_visible[:, None], null)
            chunk_values = jax.lax.dynamic_slice_in_dim(values, first_key, reach, axis=2)
            return (numerators.astype(values.dtype) @ chunk_values / denominator).astype(values.dtype)

        # The backward pass computes a chunk's weights again, so that memory stays linear in N.
        by_chunk = jax.lax.map(jax.checkpoint(attend_chunk), jnp.arange(earlier, total, size))
        attended = by_chunk.transpose(1, 0, 3, 2, 4).reshape(count, -1, width)[:, :length]
        return Linear(width, use_bias=False, kernel_init=self.out_init, name="out")(attended)
