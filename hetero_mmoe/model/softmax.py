"""The softmax of all attention here: masked, and with a null slot."""

import functools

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
    weights, total = softmax_parts(logits, mask, null)
    return (weights / total).astype(logits.dtype)


def softmax_parts(
    logits: Float[Array, "*shape N"], mask: Bool[Array, "*#shape N"], null: Float[Array, "*#shape 1"] | None
) -> tuple[Float[Array, "*shape N"], Float[Array, "*shape 1"]]:
    """The numerators and the denominator, in float32. The sum is a product, which CPUs do faster."""
    scores = jnp.where(mask, logits.astype(jnp.float32), -jnp.inf)
    top = _largest(jax.lax.stop_gradient(scores))
    top = top if null is None else jnp.maximum(top, jax.lax.stop_gradient(null))
    weights = jnp.exp(scores - top)
    total = jnp.dot(weights, jnp.ones(scores.shape[-1]), precision="highest")[..., None]
    total += 0 if null is None else jnp.exp(null - top)
    return weights, jnp.where(total > 0, total, 1)


def _largest(x: Float[Array, "*shape N"]) -> Float[Array, "*shape 1"]:
    """Returns the maximum of the last axis, mostly between slices: XLA's reductions are not vectorised on CPUs."""
    if (length := x.shape[-1]) >= 64:
        size = -(-length // 8)
        x = functools.reduce(
            jnp.maximum, [x[..., min(at, length - size) :][..., :size] for at in range(0, length, size)]
        )
    return x.max(axis=-1, keepdims=True, initial=jnp.finfo(jnp.float32).min)
