"""Dropout whose mask follows from a seed for each row, so it does not depend on how a batch is split."""

import jax.numpy as jnp
from jaxtyping import Array, Float, UInt32

from hetero_mmoe.model.embedding import mix_bits


def dropout(x: Float[Array, "B F D"], rate: float, seeds: UInt32[Array, " B"]) -> Float[Array, "B F D"]:
    """Zeroes each number with probability `rate`, and scales the others to keep the mean."""
    cells = mix_bits(jnp.arange(x[0].size, dtype=jnp.uint32)).reshape(1, *x.shape[1:])
    kept = mix_bits(seeds[:, None, None] ^ cells) >= jnp.uint32(rate * 2**32)
    return jnp.where(kept, x / (1 - rate), 0)
