"""AutoInt (Song et al. 2019, arXiv 1810.11921)."""

import functools
from typing import Annotated

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from hetero_mmoe.config import Range
from hetero_mmoe.model import Expert, register_expert


@register_expert("autoint")
class AutoInt(Expert):
    """Interacting layers, in which every field attends to all fields. For field m and head h:

        a_mk = softmax_k <Q_h e_m, K_h e_k>
        e'_m = relu(concat_h sum_k a_mk V_h e_k + R e_m)

    As in the paper, the logits are not scaled, and there is no bias, norm or FFN. The result is the last layer's
    vectors, concatenated. The preset puts an MLP beside it, which is the paper's AutoInt+.

    Departures from the paper:
        - A head is 16 wide by default, and not 32, which takes a quarter of the work.
        - A number is embedded in linear pieces, like any other model's here, and not as a multiple of one vector.

    Attributes:
        layers: The number of interacting layers.
        heads: The number of attention heads in each layer.
        head_width: The width of a head.
    """

    layers: Annotated[int, Range(1)] = 3
    heads: Annotated[int, Range(1)] = 2
    head_width: Annotated[int, Range(1)] = 16

    @nn.compact
    def __call__(self, fields: Float[Array, "B F D"]) -> Float[Array, "B features"]:
        dense = functools.partial(nn.Dense, self.heads * self.head_width, use_bias=False, dtype=fields.dtype)
        by_head = (*fields.shape[:2], self.heads, self.head_width)
        x = fields
        for depth in range(self.layers):
            queries = dense(name=f"query_{depth}")(x).reshape(by_head)
            keys = dense(name=f"key_{depth}")(x).reshape(by_head)
            values = dense(name=f"value_{depth}")(x).reshape(by_head)
            weights = nn.softmax(jnp.einsum("bmhd,bkhd->bhmk", queries, keys))
            attended = jnp.einsum("bhmk,bkhd->bmhd", weights, values)
            residual = dense(name=f"residual_{depth}")(x)
            x = nn.relu(attended.reshape(residual.shape) + residual)
        return x.reshape(len(x), -1)
