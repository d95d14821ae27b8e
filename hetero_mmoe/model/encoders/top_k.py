"""Retrieval from a long history: choose k events for each candidate, so that only those need to be embedded."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int


def select_top_k(scores: Float[Array, "B N"], mask: Bool[Array, "B N"], k: int) -> Int[Array, "B K"]:
    """Returns the positions of the k unmasked events with the highest scores, oldest first. The later wins a tie.

    The result always has k columns. A row with fewer events is filled up with N, which `Candidates.gather_history`
    masks out.

    Example:
        >>> scores, mask = jnp.array([[5.0, 1, 1, 9]]), jnp.array([[True, True, True, False]])
        >>> select_top_k(scores, mask, 2).tolist(), select_top_k(scores, mask, 5).tolist()
        ([[0, 2]], [[0, 1, 2, 4, 4]])
    """
    length = scores.shape[1]
    latest_first = jnp.where(mask, jax.lax.stop_gradient(scores), -jnp.inf)[:, ::-1]  # `top_k` favours the first
    padded = jnp.pad(latest_first, ((0, 0), (0, max(k - length, 0))), constant_values=-jnp.inf)
    top_scores, index = jax.lax.top_k(padded, k)
    position = jnp.where(top_scores > -jnp.inf, length - 1 - index, length)
    return jnp.sort(position, axis=1)


def scatter_weights(
    weights: Float[Array, "B H K"], position: Int[Array, "B K"], length: int
) -> Float[Array, "B H length"]:
    """Returns the weights of selected events at their positions in a timeline, as reports need them.

    Example:
        >>> scatter_weights(jnp.array([[[0.25, 0.75]]]), jnp.array([[0, 2]]), 4).tolist()
        [[[0.25, 0.0, 0.75, 0.0]]]
    """
    return weights @ jax.nn.one_hot(position, length, dtype=weights.dtype)
