"""The two scores that a ranker reads from its next-item model.

Both need a sum over all items, and one a sum over all users. Samples of each, the anchors, stand in for those, so the
cost does not grow with the catalogue. They are saved among the model's parameters.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

ANCHORS = "anchors"  # how their paths begin


def compute_next_item_scores(
    users: Float[Array, "#B D"], items: Float[Array, "B D"], anchors: dict[str, Array]
) -> Float[Array, "B 2"]:
    """Returns the log of each item's probability for its user, and of the lift over that for typical users.

    The `anchors` are the vectors of some "users", and of some "items" with the "log_draws" of their sampling.
    """

    def estimate_log_normaliser(vectors: Float[Array, "N D"]) -> Float[Array, " N"]:
        return jax.nn.logsumexp(vectors @ anchors["items"].T - anchors["log_draws"][None], axis=1)

    log_probability = (users * items).sum(axis=1) - estimate_log_normaliser(users)
    for_each_anchor = items @ anchors["users"].T - estimate_log_normaliser(anchors["users"])[None]
    log_lift = log_probability - jax.nn.logsumexp(for_each_anchor, axis=1) + jnp.log(len(anchors["users"]))
    return jnp.stack([log_probability, log_lift], axis=1)
