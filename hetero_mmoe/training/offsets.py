"""What the `training_only` features add to the logits, so that the model itself need not explain their effect."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from hetero_mmoe.storage.saved_model import Params

Shares = Sequence[Sequence[float]]
"""For each feature, the share of the training rows in each of its levels."""
_PATH = "training_only/{}/bias"  # as biases, they are not decayed
_HEAD_START = 10  # they must learn faster than the model, or it would take over their effect


def initial(shares: Shares, tasks: int) -> Params:
    return {_PATH.format(i): jnp.zeros((len(own), tasks)) for i, own in enumerate(shares)}


def of_rows(params: Params, shares: Shares, levels: Int[Array, "B features"]) -> Float[Array, "B tasks"]:
    """A feature's offsets multiply the odds by 1 on average. So a score without them is that of an average level."""
    total = jnp.zeros((1, 1))
    for i, own in enumerate(shares):
        table = _HEAD_START * params[_PATH.format(i)]
        total += table[levels[:, i]] - jax.nn.logsumexp(table, axis=0, b=jnp.array(own)[:, None], keepdims=True)
    return total
