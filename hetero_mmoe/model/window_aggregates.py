"""Counts and rates of only those events that the model reads. `model.counts` has those of the whole life."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from hetero_mmoe.batch import Field
from hetero_mmoe.model.encoders.inputs import History
from hetero_mmoe.model.field_embed import is_present
from hetero_mmoe.model.relation import match_flag

WINDOWS = (3600, 86400, 7 * 86400, np.inf)  # in seconds
_PRIOR_EVENTS = 2
_LOG_SCALE = 4


def compute_window_aggregates(
    fields: tuple[Field, ...], history: History, candidate_cells: dict[str, Shaped[Array, "B ..."]]
) -> Float[Array, "B groups features"]:
    """Returns counts and rates for groups of events: all of them, and then those that match in each shared field.

    In each time window, a group has the log of its count, and for each outcome the log of the sum and the rate.
    A rate is smoothed towards the user's overall rate, as if by two more events.
    """
    in_window = jnp.stack([history.mask & (history.age < window) for window in WINDOWS], axis=1)
    matches = [
        match_flag(field.kind, history.cells[field.name], candidate_cells[field.name])
        for field in fields
        if field.on_event and field.on_candidate
    ]
    in_group = jnp.stack([jnp.ones(history.mask.shape), *matches], axis=1).clip(min=0)  # a cosine can be negative
    weights = jnp.where(in_window[:, None], in_group[:, :, None], 0)

    values, is_known = _read_outcomes(fields, history)
    sums = jnp.einsum("bgwn,bnk->bgwk", weights, values, precision="highest")
    counts = jnp.einsum("bgwn,bnk->bgwk", weights, is_known, precision="highest")
    overall_rates = sums[:, :1, -1:] / (counts[:, :1, -1:] + _PRIOR_EVENTS)
    rates = (sums + _PRIOR_EVENTS * overall_rates) / (counts + _PRIOR_EVENTS)
    features = jnp.concatenate([jnp.log1p(sums) / _LOG_SCALE, rates[..., 1:]], axis=-1)
    return features.reshape(*features.shape[:2], -1)


def _read_outcomes(fields: tuple[Field, ...], history: History) -> tuple[Float[Array, "B N K"], Float[Array, "B N K"]]:
    """Returns each outcome's value, and 1 where it is known. The first outcome is 1 for every event."""
    values = [history.mask]
    known = [history.mask]
    for field in fields:
        if field.on_candidate:
            continue
        cells = history.cells[field.name]
        if field.kind == "number":
            values.append(cells)
            known.append(jnp.isfinite(cells))
        for fingerprint in field.common:
            high, low = divmod(fingerprint, 2**32)
            values.append((cells == np.array([[[low, high]]], np.uint32)).all(axis=-1))
            known.append(is_present(cells))
    is_known = jnp.stack(known, axis=-1)
    is_counted = history.mask[..., None] & is_known
    return jnp.where(is_counted, jnp.stack(values, axis=-1, dtype=jnp.float32), 0), is_known.astype(jnp.float32)


class AggregateEmbed(nn.Module):
    """Projects each group of aggregates, with weights of its own, to a field vector."""

    width: int

    @nn.compact
    def __call__(self, features: Float[Array, "B groups features"]) -> Float[Array, "B groups width"]:
        kernel = self.param("kernel", nn.initializers.normal(0.05), (*features.shape[1:], self.width))
        bias = self.param("bias", nn.initializers.zeros, (1, features.shape[1], self.width))
        return jnp.einsum("bgf,gfd->bgd", features, kernel) + bias
