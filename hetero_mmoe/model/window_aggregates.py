"""Counts and rates of only those events that the model reads. `model.counts` has those of the whole life."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from hetero_mmoe.batch import Field, Impressions, Timelines
from hetero_mmoe.model.fields import is_present
from hetero_mmoe.model.relation import match_flag, seconds_between

WINDOWS = (3600, 86400, 7 * 86400, np.inf)  # in seconds
_PRIOR = 2  # in events
_LOG_SCALE = 4


def window_aggregates(
    fields: tuple[Field, ...], events: Timelines, mask: Bool[Array, "B N"], impressions: Impressions
) -> Float[Array, "B groups features"]:
    """Returns counts and rates of each impression's `events`: of all, then of those that match each field.

    In each window, a group has the log of its count, and for each outcome the log of the sum and the rate.
    A rate is drawn towards the user's overall rate, as if by two more events.
    """
    age = seconds_between(events.time, impressions.time[:, None])
    windows = jnp.stack([mask & (age < window) for window in WINDOWS], axis=1)
    shared = [field for field in fields if field.on_event and field.on_candidate]
    matches = [match_flag(field.kind, events.fields[field.name], impressions.fields[field.name]) for field in shared]
    groups = jnp.stack([jnp.ones(mask.shape), *matches], axis=1).clip(min=0)  # a cosine can be negative
    weights = jnp.where(windows[:, None], groups[:, :, None], 0)

    values, known = _outcomes(fields, events, mask)
    sums, counts = (jnp.einsum("bgwn,bnk->bgwk", weights, x, precision="highest") for x in (values, known))
    overall = sums[:, :1, -1:] / (counts[:, :1, -1:] + _PRIOR)
    rates = (sums + _PRIOR * overall) / (counts + _PRIOR)
    features = jnp.concatenate([jnp.log1p(sums) / _LOG_SCALE, rates[..., 1:]], axis=-1)
    return features.reshape(*features.shape[:2], -1)


def _outcomes(
    fields: tuple[Field, ...], events: Timelines, mask: Bool[Array, "B N"]
) -> tuple[Float[Array, "B N K"], Float[Array, "B N K"]]:
    """Returns each outcome's value, and whether it is known. The first is 1 for every event."""
    pairs: list[tuple[Array, Array]] = [(mask, mask)]
    for field in (field for field in fields if not field.on_candidate):
        cells = events.fields[field.name]
        if field.kind == "number":
            pairs.append((cells, jnp.isfinite(cells)))
        pairs += [((cells == value[None, None]).all(axis=-1), is_present(cells)) for value in _halves(field.common)]
    values, known = (jnp.stack(parts, axis=-1, dtype=jnp.float32) for parts in zip(*pairs, strict=True))
    return jnp.where(mask[..., None] & (known > 0), values, 0), known


def _halves(fingerprints: tuple[int, ...]) -> np.ndarray:
    return np.array([divmod(fingerprint, 2**32)[::-1] for fingerprint in fingerprints], np.uint32)


class AggregateEmbed(nn.Module):
    """Projects each group of aggregates, on its own, to a field vector."""

    width: int

    @nn.compact
    def __call__(self, features: Float[Array, "B groups features"]) -> Float[Array, "B groups width"]:
        kernel = self.param("kernel", nn.initializers.normal(0.05), (*features.shape[1:], self.width))
        bias = self.param("bias", nn.initializers.zeros, (1, features.shape[1], self.width))
        return jnp.einsum("bgf,gfd->bgd", features, kernel) + bias
