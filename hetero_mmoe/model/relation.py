"""How each past event stands to the candidate: how far back, how long ago, and what they have in common."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from hetero_mmoe.batch import TIME_SHIFT, Kind
from hetero_mmoe.model.cpu_layers import Linear
from hetero_mmoe.model.embedding import INITIAL_SCALE
from hetero_mmoe.model.fields import is_present, ramps

_EXACT_POSITIONS = 64
_initial = nn.initializers.normal(INITIAL_SCALE)


class Recency(nn.Module):
    """Position and time-gap encoding. Position 0 is the latest event.

    Each of the latest 64 positions has a vector of its own. Piecewise-linear functions of the log
    position (up to 2^16) and of the log age (up to 2^28 seconds, 8 years) cover any length.
    """

    width: int

    @nn.compact
    def __call__(self, position: Int[Array, "B N"], age: Float[Array, "B N"]) -> Float[Array, "B N width"]:
        table = self.param("positions", _initial, (_EXACT_POSITIONS + 1, self.width))
        smooth = [ramps(jnp.log2(1 + jnp.maximum(position, 0)) / 16, 8), time_ramps(age)]
        project = Linear(self.width, use_bias=False, kernel_init=_initial, name="project")
        return jnp.take(table, position, axis=0, mode="clip") + project(jnp.concatenate(smooth, axis=-1))


def time_ramps(seconds: Float[Array, "*shape"]) -> Float[Array, "*shape pieces"]:
    return ramps(jnp.log2(1 + seconds) / 28, 14)


def seconds_between(earlier: Int[Array, "*#shape 2"], later: Int[Array, "*#shape 2"]) -> Float[Array, "*shape"]:
    """Returns `later` less `earlier`. It subtracts integers first: float32 is too coarse for an epoch time."""
    high, low = jnp.moveaxis(later - earlier, -1, 0)
    carry = low < 0
    return jnp.maximum((high - carry) * 2.0**TIME_SHIFT + (low + (carry << TIME_SHIFT)), 0) / 1e6


def match_flag(kind: Kind, events: Shaped[Array, "B N ..."], candidate: Shaped[Array, "B ..."]) -> Float[Array, "B N"]:
    """1 where an event's cell equals the candidate's, and 0 where it is unlike it or either is missing.

    In between are the share of the candidate's ids that the event has, the closeness of two numbers,
    and the cosine of two vectors.
    """
    candidate = candidate[:, None]
    match kind:
        case "index":
            flag = events == candidate
        case "id":
            flag = (events == candidate).all(axis=-1) & is_present(candidate)
        case "ids":
            found = (events[:, :, :, None] == candidate[:, :, None]).all(axis=-1).any(axis=2)
            flag = (found & is_present(candidate)).sum(axis=-1) / is_present(candidate).sum(axis=-1)
        case "number":
            flag = jnp.exp(-8 * jnp.abs(events - candidate))
        case "vector":
            flag = (events * candidate).sum(axis=-1) / jnp.sqrt((events**2).sum(-1) * (candidate**2).sum(-1))
    return jnp.where(jnp.isfinite(flag), flag, 0).astype(jnp.float32)
