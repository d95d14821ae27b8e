"""The softmax of all attention here: masked, and with a null slot."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


def masked_softmax(
    logits: Float[Array, "*shape N"], mask: Bool[Array, "*#shape N"], null: Float[Array, "*#shape 1"] | None
) -> Float[Array, "*shape N"]:
    """w_i = exp(s_i) / (exp(null) + sum_j exp(s_j)), over the unmasked tokens. With none, all are zero.

    The null slot takes weight and contributes nothing. Without it, one relevant event and a hundred
    give the same average; with it, the result grows with their number.
    """
    lowest = jnp.finfo(jnp.float32).min
    scores = jnp.where(mask, logits.astype(jnp.float32), -jnp.inf)
    top = scores.max(axis=-1, keepdims=True, initial=lowest)
    top = jax.lax.stop_gradient(top if null is None else jnp.maximum(top, null))
    weights = jnp.exp(scores - top)
    total = weights.sum(axis=-1, keepdims=True) + (0 if null is None else jnp.exp(null - top))
    return (weights / jnp.where(total > 0, total, 1)).astype(logits.dtype)
