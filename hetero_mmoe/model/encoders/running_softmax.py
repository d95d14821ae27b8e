"""A softmax average of a sequence so far, at every position, with old entries losing weight as time passes.

    mass[n] = logaddexp(mass[n - 1] - decay[n], logit[n])
    mean[n] = (1 - share[n]) mean[n - 1] + share[n] value[n],   where share[n] = exp(logit[n] - mass[n])

The mass is the log of the weights' sum, so nothing can overflow. The gradients of both are linear recurrences too, and
are written out here: differentiating the loops would put many small operations into each of their steps.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from hetero_mmoe.model.cpu_layers import apply_flat

NOTHING = -1e30  # the mass of no entries
_sigmoid = functools.partial(apply_flat, jax.nn.sigmoid)


class RunningSoftmax(NamedTuple):
    prior_mass: Float[Array, "M *shape"]  # of the entries before each one, as of its time
    mass: Float[Array, "M *shape"]
    share: Float[Array, "M *shape"]  # of each entry, in the mean that ends with it
    kept: Float[Array, "M *shape"]  # 1 - share, without the subtraction's rounding

    def average(self, weighted_values: Float[Array, "M *shape d"]) -> Float[Array, "M *shape d"]:
        """Returns the means, given each value times its `share`."""
        return _solve_recurrence(self.kept[..., None], weighted_values)


def run_softmax(logits: Float[Array, "M *shape"], decay: Float[Array, "M *shape"]) -> RunningSoftmax:
    mass = _accumulate_mass(logits, decay)
    prior_mass = _shift(mass, NOTHING) - decay
    return RunningSoftmax(prior_mass, mass, _sigmoid(logits - prior_mass), _sigmoid(prior_mass - logits))


@jax.custom_jvp
def _accumulate_mass(logits: Float[Array, "M *shape"], decay: Float[Array, "M *shape"]) -> Float[Array, "M *shape"]:
    def extend(mass: Array, decay: Array, logit: Array) -> Array:
        mass -= decay
        return jnp.maximum(mass, logit) + jnp.log(1 + jnp.exp(-jnp.abs(mass - logit)))  # log1p is not vectorised

    return _scan(extend, jnp.add, decay, logits, NOTHING)


@_accumulate_mass.defjvp
def _differentiate_mass(inputs: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    logits, decay = inputs
    logit_tangents, decay_tangents = tangents
    mass = _accumulate_mass(logits, decay)
    lead = logits - (_shift(mass, NOTHING) - decay)
    kept = _sigmoid(-lead)
    return mass, _solve_recurrence(kept, _sigmoid(lead) * logit_tangents - kept * decay_tangents)


def _solve_recurrence(factor: Float[Array, "M *#shape"], term: Float[Array, "M *shape"]) -> Float[Array, "M *shape"]:
    """Returns y, where y[n] = factor[n] y[n - 1] + term[n]. Its transpose is the same recurrence, run backwards."""
    scan = functools.partial(_scan, lambda y, factor, term: factor * y + term, jnp.multiply, empty=0.0)
    return jax.lax.custom_linear_solve(
        lambda y: y - factor * _shift(y, 0.0),
        term,
        solve=lambda _, term: scan(factor, term),
        transpose_solve=lambda _, term: scan(jnp.roll(factor, -1, axis=0), term, reverse=True),
    )


def _scan(
    extend: Callable[[Array, Array, Array], Array],
    chain: Callable[[Array, Array], Array],
    fading: Float[Array, "M *#shape"],
    entries: Float[Array, "M *shape"],
    empty: float,
    reverse: bool = False,
) -> Float[Array, "M *shape"]:
    """Returns each total[n] = extend(total[n - 1], fading[n], entries[n]). `chain` makes one fading of two."""
    if jax.default_backend() != "cpu":  # an accelerator would launch kernels for each entry

        def combine(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
            return chain(first[0], second[0]), extend(first[1], *second)

        return jax.lax.associative_scan(combine, (fading, entries), reverse)[1]

    read = functools.partial(jax.lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
    write = functools.partial(jax.lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)

    def step(count: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        """Each total overwrites its entry. `lax.scan` would fill a new array with zeros, and copy it."""
        total, totals = carry
        position = len(entries) - 1 - count if reverse else count
        total = extend(total, read(fading, position), read(totals, position))
        return total, write(totals, total, position)

    return jax.lax.fori_loop(0, len(entries), step, (jnp.full_like(entries[0], empty), entries))[1]


def _shift(array: Float[Array, "M *shape"], first: float) -> Float[Array, "M *shape"]:
    """Returns the array one position later."""
    return jnp.concatenate([jnp.full_like(array[:1], first), array[:-1]])
