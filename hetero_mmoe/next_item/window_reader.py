"""Reads the window of a user's latest tokens into a user vector, at every position of a timeline in one pass."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from hetero_mmoe.config import ModelConfig
from hetero_mmoe.model.cpu_layers import Linear, Norm
from hetero_mmoe.model.dropout import dropout
from hetero_mmoe.model.encoders.causal_attention import ANOTHER_USER
from hetero_mmoe.model.relation import seconds_between
from hetero_mmoe.model.softmax import masked_softmax


class WindowReader(nn.Module):
    """x = the mean token of the latest instant; then `config.reads` times: x += Attention(x, window); x += FFN(x).

    A head's scores fall with the log of a token's age, in instants and in seconds, at rates that it learns. So the
    order inside an instant does not count. With `config.attention="mha"`, each layer attends to the x of the
    window's positions in place of their tokens.

    At the start of training the layers only add a mean of the latest tokens, which already scores similar items high.
    From random weights, a sparse log is too short to learn that.
    """

    config: ModelConfig

    @nn.compact
    def __call__(
        self,
        tokens: Float[Array, "T N D"],
        time: Int[Array, "T N 2"],
        last: int,
        seeds: UInt32[Array, " T"] | None = None,
    ) -> Float[Array, "T last D"]:
        """Returns the user vectors after each of the `last` positions."""
        config, is_self_attention = self.config, self.config.attention == "mha"
        # A layer is computed only at the positions that the layers above it read.
        reach = config.window - 1 if is_self_attention else 0
        positions = [min(last + above * reach, tokens.shape[1]) for above in range(config.reads, -1, -1)]
        visible, ages = _relations(time, config.window, positions[0])
        latest = (visible & (ages[0] == 0)).astype(tokens.dtype)
        x = (latest / latest.sum(axis=2, keepdims=True)) @ tokens

        def added(change: Array, place: int) -> Array:
            return x + (change if seeds is None else dropout(change, config.dropout, seeds + place))

        for depth in range(config.reads):
            source = x if is_self_attention else tokens
            x = x[:, -positions[depth + 1] :]
            pairs = np.s_[:, -x.shape[1] :, -source.shape[1] :]
            read = _Read(config.heads, name=f"read_{depth}")(
                x, source, visible[pairs], (ages[0][pairs], ages[1][pairs])
            )
            x = added(read, 2 * depth + 1)
            hidden = nn.relu(Linear(config.ffn, name=f"up_{depth}")(*Norm(name=f"ffn_norm_{depth}")(x)))
            x = added(
                Linear(config.width, kernel_init=nn.initializers.zeros, name=f"down_{depth}")(hidden), 2 * depth + 2
            )
        return nn.RMSNorm(name="norm")(x.astype(jnp.float32))


def count_tokens_read(config: ModelConfig) -> int:
    """Returns how many of the latest tokens a user vector depends on.

    With self-attention, a position's mean reaches back a window, and each layer reaches a window further.
    """
    if config.attention != "mha":
        return config.window
    return (config.reads + 1) * (config.window - 1) + 1


def _relations(
    time: Int[Array, "T N 2"], window: int, last: int
) -> tuple[Bool[Array, "T Q N"], tuple[Float[Array, "T Q N"], Float[Array, "T Q N"]]]:
    """Returns which tokens each of the `last` positions sees, and their log ages in instants and in seconds."""
    steps = jnp.pad(seconds_between(time[:, :-1], time[:, 1:]), ((0, 0), (1, 0)))
    instant, user = ((steps > least).cumsum(axis=1) for least in (0, ANOTHER_USER))
    back = np.arange(time.shape[1])[-last:, None] - np.arange(time.shape[1])[None]
    visible = (user[:, -last:, None] == user[:, None]) & ((back >= 0) & (back < window))[None]
    instants = jnp.maximum(instant[:, -last:, None] - instant[:, None], 0).astype(jnp.float32)
    return visible, (jnp.log1p(instants), jnp.log1p(seconds_between(time[:, None], time[:, -last:, None])) / 4)


class _Read(nn.Module):
    heads: int

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "T Q D"],
        tokens: Float[Array, "T N D"],
        visible: Bool[Array, "T Q N"],
        ages: tuple[Float[Array, "T Q N"], Float[Array, "T Q N"]],
    ) -> Float[Array, "T Q D"]:
        def by_head(name: str, normed: tuple[Array, Array]) -> Float[Array, "T H M d"]:
            initial = _identity if name == "value" else nn.initializers.normal(0.02)
            projected = Linear(x.shape[-1], use_bias=False, kernel_init=initial, name=name)(*normed)
            return projected.reshape(*projected.shape[:2], self.heads, -1).swapaxes(1, 2)

        source = Norm(name="token_norm")(tokens)
        queries, keys, values = (
            by_head("query", Norm(name="query_norm")(x)),
            by_head("key", source),
            by_head("value", source),
        )
        # The rates move faster than other weights, and weight decay pulls them to where they start.
        start = np.stack([np.linspace(0.5, 1.5, self.heads), np.zeros(self.heads)]).astype(np.float32)
        rates = (start + 4 * self.param("decay", nn.initializers.zeros, start.shape))[:, None, :, None, None]
        scores = (
            (queries * queries.shape[-1] ** -0.5) @ keys.mT - rates[0] * ages[0][:, None] - rates[1] * ages[1][:, None]
        )
        mixed = masked_softmax(scores, visible[:, None], None).astype(values.dtype) @ values
        out = Linear(x.shape[-1], use_bias=False, kernel_init=_identity, name="out")
        return out(mixed.swapaxes(1, 2).reshape(x.shape))


def _identity(key: Array, shape: Any, dtype: Any = jnp.float32, out_sharding: Any = None) -> Float[Array, "D D"]:
    return jnp.eye(shape[0], dtype=dtype)
