"""RankMixer, of Zhu et al., arXiv 2507.15551."""

from typing import Annotated

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from hetero_mmoe.config import Range
from hetero_mmoe.model import Expert, PerTokenDense, register_expert


@register_expert("rankmixer")
class RankMixer(Expert):
    """The fields' vectors, side by side, are cut into T pieces, and each is projected to a token. A block is

        S = LayerNorm(X + Mix(X))
        X' = LayerNorm(S + GELU(S W1_t + b1_t) W2_t + b2_t)

    Mix cuts each token into T heads, and makes token h of every token's head h. Each token t has an FFN of its own.
    The result is the mean of the last tokens.

    Departures:
        - The paper first sorts the fields into groups by their meaning. Here they have the description's order.
        - Each piece has a projection of its own, and zeros fill up the last piece.
        - The FFNs are dense. The paper's sparse experts are for its largest models.

    Attributes:
        tokens: The number of tokens T, which is also the number of heads in each.
        head_width: The width of a head. A token is T times as wide.
        layers: The number of blocks.
        expansion: How many times as wide as a token the FFN's hidden layer is.
    """

    tokens: Annotated[int, Range(1)] = 4
    head_width: Annotated[int, Range(2)] = 16
    layers: Annotated[int, Range(1)] = 2
    expansion: Annotated[int, Range(1)] = 4

    @nn.compact
    def __call__(self, fields: Float[Array, "B F D"]) -> Float[Array, "B features"]:
        rows = len(fields)
        width = self.tokens * self.head_width
        inputs = fields.reshape(rows, -1)
        inputs = jnp.pad(inputs, ((0, 0), (0, -inputs.shape[1] % self.tokens)))
        x = PerTokenDense(width, name="tokenizer")(inputs.reshape(rows, self.tokens, -1))
        for layer in range(self.layers):
            mixed = x.reshape(rows, self.tokens, self.tokens, self.head_width).swapaxes(1, 2).reshape(x.shape)
            x = nn.LayerNorm(dtype=x.dtype, name=f"mixing_norm_{layer}")(x + mixed)
            hidden = nn.gelu(PerTokenDense(self.expansion * width, name=f"up_{layer}")(x))
            update = PerTokenDense(width, name=f"down_{layer}")(hidden)
            x = nn.LayerNorm(dtype=x.dtype, name=f"ffn_norm_{layer}")(x + update)
        return x.mean(axis=1)
