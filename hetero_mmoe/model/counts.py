"""Turns the lifelong counts of `data.counts` into field vectors."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from hetero_mmoe.model.field_embed import ramps

_PRIOR = 2  # in events
_LOG_SCALE = 4
_LONGEST_AGE = 28  # as a power of two, in seconds: 8 years


def count_features(counts: Float[ArrayLike, "B groups channels scales_and_age"]) -> Float[Array, "B groups features"]:
    """The log of each sum, how recent each channel is, and each channel's share of its group.

    A share is drawn towards the user's overall share, as if by two more events.
    """
    counts = jnp.asarray(counts)
    sums, age = counts[..., :-1], counts[..., -1]
    overall = sums[:, :1, 1:, -1:] / (sums[:, :1, :1, -1:] + _PRIOR)
    rates = (sums[:, :, 1:] + _PRIOR * overall) / (sums[:, :, :1] + _PRIOR)
    rates = (rates - overall).at[:, :1, :, -1:].set(overall)
    recency = jnp.where(age < 0, 0, 1 - jnp.log2(1 + age.clip(min=0)) / _LONGEST_AGE)
    parts = jnp.log1p(sums) / _LOG_SCALE, recency, rates
    return jnp.concatenate([part.reshape(*counts.shape[:2], -1) for part in parts], axis=-1)


class CountEmbed(nn.Module):
    """Projects each group of counts on its own. Ramps let the result bend with the lifelong count and the age.

    Two groups share a vector, half each, because the experts' time grows with the number of vectors.
    """

    width: int

    @nn.compact
    def __call__(self, counts: Float[Array, "B groups channels scales_and_age"]) -> Float[Array, "B vectors width"]:
        lifelong, age = counts[:, :, 0, -2], counts[:, :, 0, -1]
        bent = [
            ramps(jnp.log2(1 + lifelong) / 10, 10) + 0.5,
            jnp.where(age[..., None] < 0, 0, 0.5 - ramps(jnp.log2(1 + age.clip(min=0)) / _LONGEST_AGE, 14)),
        ]
        features = jnp.concatenate([count_features(counts), *bent], axis=-1)
        kernel = self.param("kernel", nn.initializers.normal(0.01), (*features.shape[1:], max(self.width // 2, 1)))
        halves = jnp.einsum("bgf,gfd->bgd", features, kernel).reshape(len(counts), -1)
        return jnp.pad(halves, ((0, 0), (0, -halves.shape[1] % self.width))).reshape(len(counts), -1, self.width)
