"""What the `training_only` features add to the logits, so that the model itself need not explain their effect."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from hetero_mmoe.training.state import ParamTree

CategoryShares = Sequence[Sequence[float]]
"""For each feature, the share of the training rows in each of its categories."""
_SCALE = 10  # the offsets must learn faster than the model, or it would take over their effect


def init_offsets(category_shares: CategoryShares, tasks: int) -> ParamTree:
    """Returns an offset for each feature, category and task. They are named as biases, so that they are not decayed."""
    offsets = {}
    for feature, shares in enumerate(category_shares):
        offsets[str(feature)] = {"bias": np.zeros((len(shares), tasks), np.float32)}
    return {"training_only": offsets} if offsets else {}


def compute_offsets(
    params: ParamTree, category_shares: CategoryShares, categories: Int[Array, "B features"]
) -> Float[Array, "B tasks"]:
    """A feature's offsets multiply the odds by 1 on average. So a score without them is that of an average category."""
    total = jnp.zeros((1, 1))
    for feature, shares in enumerate(category_shares):
        table = _SCALE * params["training_only"][str(feature)]["bias"]
        log_mean = jax.nn.logsumexp(table, axis=0, b=jnp.array(shares)[:, None], keepdims=True)
        total += table[categories[:, feature]] - log_mean
    return total
