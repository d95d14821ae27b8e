"""The softmax of all attention here: masked, and with a null slot."""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

_LONG_AXIS = 64
_SLICES = 8


def masked_softmax(
    logits: Float[Array, "*shape N"], mask: Bool[Array, "*#shape N"], null: Float[Array, "*#shape 1"] | None = None
) -> Float[Array, "*shape N"]:
    """w_i = exp(s_i) / (exp(null) + sum_j exp(s_j)), over the unmasked tokens. With none, all weights are zero.

    The null slot takes weight and contributes nothing. Without it, one relevant event and a hundred
    give the same average; with it, the result grows with their number.

    Example:
        >>> masked_softmax(jnp.zeros((2, 3)), jnp.array([[True, True, False], [False, False, False]])).tolist()
        [[0.5, 0.5, 0.0], [0.0, 0.0, 0.0]]
    """
    numerators, denominator = compute_softmax_parts(logits, mask, null)
    return (numerators / denominator).astype(logits.dtype)


def compute_softmax_parts(
    logits: Float[Array, "*shape N"], mask: Bool[Array, "*#shape N"], null: Float[Array, "*#shape 1"] | None
) -> tuple[Float[Array, "*shape N"], Float[Array, "*shape 1"]]:
    """Returns the numerators and the denominator, in float32."""
    logits = jnp.where(mask, logits.astype(jnp.float32), -jnp.inf)
    largest = _find_max_of_last_axis(jax.lax.stop_gradient(logits))
    if null is not None:
        largest = jnp.maximum(largest, jax.lax.stop_gradient(null))
    numerators = jnp.exp(logits - largest)
    # On a CPU, a product with ones is faster than a sum.
    denominator = jnp.dot(numerators, jnp.ones(logits.shape[-1]), precision="highest")[..., None]
    if null is not None:
        denominator += jnp.exp(null - largest)
    return numerators, jnp.where(denominator > 0, denominator, 1)


def _find_max_of_last_axis(x: Float[Array, "*shape N"]) -> Float[Array, "*shape 1"]:
    """XLA does not vectorise a reduction on CPUs, so a long axis is first folded by elementwise maxima of slices."""
    length = x.shape[-1]
    if length >= _LONG_AXIS:
        size = math.ceil(length / _SLICES)
        starts = [min(start, length - size) for start in range(0, length, size)]  # the last slice may overlap
        x = functools.reduce(jnp.maximum, [x[..., start : start + size] for start in starts])
    return x.max(axis=-1, keepdims=True, initial=jnp.finfo(jnp.float32).min)
