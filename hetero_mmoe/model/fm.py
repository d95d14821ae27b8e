"""A short path from pairs of ids to the logits, beside the experts."""

import math

import flax.linen as nn
import numpy as np
from jaxtyping import Array, ArrayLike, Float

INITIAL_WEIGHT = 0.8


class FactorisationMachine(nn.Module):
    """logit_t = w_t . sum_{i<j} x_i * x_j / sqrt(pairs)

    It starts as a sum of dot products, as in matrix factorisation. Experts with random weights take
    many epochs to find those, and until then the L2 penalty shrinks the tables to zero. For the same
    reason, the parameter is w's difference from its start, so that weight decay pulls w there and not to zero.
    """

    tasks: int

    @nn.compact
    def __call__(self, fields: Float[Array, "B F D"]) -> Float[Array, "B tasks"]:
        pair_products = (fields.sum(axis=1) ** 2 - (fields**2).sum(axis=1)) / 2
        weights = INITIAL_WEIGHT + self.param("kernel", nn.initializers.zeros, (fields.shape[2], self.tasks))
        pairs = math.comb(fields.shape[1], 2)
        return pair_products @ weights / math.sqrt(pairs)


def scale_fm_kernel(
    kernel: Float[ArrayLike, "D tasks"], scales: Float[np.ndarray, " tasks"]
) -> Float[ArrayLike, "D tasks"]:
    """Returns the parameter with which each task's term is `scales` times as large."""
    return kernel * scales[None] + INITIAL_WEIGHT * (scales[None] - 1)
