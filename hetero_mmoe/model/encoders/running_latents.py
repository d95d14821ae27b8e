"""Causal latent attention. A latent's query is a constant, so the latent is a running softmax average:

    latent(t) = sum_m w_m v_m / (exp(null) + sum_m w_m),   w_m = exp(query . x_m - rate (t - t_m)),   over t_m < t

Any run of events can be summarised as one heavier event: the log of its weights' sum, and its values' weighted mean.
A state holds two such summaries, and a pass takes them as two more events in front of the new ones.

In the shapes, M is those N + 2 entries, H the heads, L the latents, and d a head's width.
"""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from hetero_mmoe.model.cpu_layers import Linear, apply_flat, materialise
from hetero_mmoe.model.encoders.inputs import Cuts
from hetero_mmoe.model.encoders.running_softmax import NOTHING, RunningSoftmax, run_softmax
from hetero_mmoe.model.relation import ANOTHER_USER, seconds_between

_SUMMARIES = 2  # in `Latents`
_TOTAL_DECAY = -2 * NOTHING  # after which any mass is less than that of no events
_FOR_EVER = 1e20  # in seconds, after which a latent holds nothing, however slowly it decays
_INITIAL_LIFETIMES = (3600, 365 * 86_400)  # in seconds, of the first and the last latent


class Latents(NamedTuple):
    """Two summaries, as of the latest event: of the events before its instant, and of those at it.

    They are kept apart because a further event of that instant may read only the first.
    """

    mass: Float[Array, "*shape H L 2"]  # the log of the weights' sum
    mean: Float[Array, "*shape H L 2 d"]


class RunningLatents(nn.Module):
    """Keeps L running averages for each head, which decay with time at learned rates if it `decays`."""

    heads: int
    latents: int
    width: int
    null_slot: bool
    out_init: nn.initializers.Initializer = nn.linear.default_kernel_init
    decays: bool = True

    def setup(self) -> None:
        initializer = nn.initializers.normal(0.5 * self.width**-0.5)
        self.query = Linear(self.heads * self.latents, use_bias=False, kernel_init=initializer)
        self.choice = Linear(self.heads * self.latents, kernel_init=initializer)  # a token's weights on the latents
        self.value = Linear(self.width, use_bias=False)
        self.out = Linear(self.width, use_bias=False, kernel_init=self.out_init)

        # The parameter is a quarter of the change in the log rate. A log rate has far to go, so it should move faster
        # than other weights, and weight decay should pull it to where it started.
        change = self.param("decay", nn.initializers.zeros, (self.heads, self.latents))
        initial_log_rate = -np.log(np.geomspace(*_INITIAL_LIFETIMES, self.latents, dtype=np.float32))
        self.rate = jnp.exp(jnp.minimum(initial_log_rate[None] + 4 * change, 0))
        if not self.decays:
            self.rate = jnp.zeros_like(change)
        self.null = self.param("null", nn.initializers.ones, (self.heads,)) if self.null_slot else None

    def __call__(
        self,
        tokens: Float[Array, "T N D"],
        gain: Float[Array, " D"],
        times: Int[Array, "T N_and_one 2"],
        cuts: Cuts,
        earlier: Latents,
        attend: bool,
    ) -> tuple[Latents, Float[Array, "T N D"] | None]:
        """Returns the latents at the cuts and, if asked to `attend`, what each token reads from the latents.

        It goes on from `earlier`. The first of the `times` is that of earlier's latest event.
        """
        x = materialise(jnp.pad(tokens.swapaxes(0, 1), ((_SUMMARIES, 0), (0, 0), (0, 0))))
        logits = self._split_by_head(self.query(x, gain)).at[:_SUMMARIES].set(jnp.moveaxis(earlier.mass, -1, 0))
        values = self._split_by_head(self.value(x, gain))
        gaps = _measure_gaps(times)
        entry = jnp.arange(len(x))[:, None]
        # Until time moves on, events belong to the instant of the second summary, which is entry 1.
        first_of_instant = jax.lax.cummax(jnp.where(gaps > 0, entry, 1))

        def average(softmax: RunningSoftmax) -> Float[Array, "M T H L d"]:
            share = materialise(softmax.share)[..., None]
            of_events = materialise(share * values[:, :, :, None])
            of_summaries = share[:_SUMMARIES] * jnp.moveaxis(earlier.mean, -2, 0)
            return softmax.average(of_events.at[:_SUMMARIES].add(of_summaries))

        of_life = run_softmax(logits, gaps[:, :, None, None] * self.rate[None, None])
        life_means = average(of_life)

        def summarise_earlier_instants(entry: Array, timeline: Array) -> tuple[Array, Array]:
            first = first_of_instant[entry, timeline]
            return of_life.prior_mass[first, timeline], life_means[first - 1, timeline]

        # Once compiled, the latents at the cuts cost nothing unless they are used.
        forget_all = jnp.where(first_of_instant == entry, _TOTAL_DECAY, 0)[:, :, None, None]
        of_instant = run_softmax(logits, jnp.broadcast_to(forget_all, logits.shape))
        last = (cuts.cutoff + _SUMMARIES - 1, cuts.timeline)
        mass, mean = summarise_earlier_instants(*last)
        at_cuts = Latents(
            mass=jnp.stack([mass, of_instant.mass[last]], axis=-1),
            mean=jnp.stack([mean, average(of_instant)[last]], axis=-2),
        )
        if not attend:
            return at_cuts, None

        mass, mean = map(materialise, summarise_earlier_instants(entry, jnp.arange(len(tokens))[None]))
        weights = nn.softmax(self._split_by_head(self.choice(x, gain))) * self._weigh_against_null(mass)
        attended = materialise((materialise(weights)[..., None] * mean).sum(axis=3))
        return at_cuts, self.out(attended.reshape(x.shape).astype(x.dtype))[_SUMMARIES:].swapaxes(0, 1)

    def decay_latents(self, latents: Latents, elapsed: Float[Array, " B"]) -> Float[Array, "B L D"]:
        """Returns the latents' values `elapsed` seconds after their latest event."""
        mass = nn.logsumexp(latents.mass, axis=-1) - self.rate[None] * elapsed[:, None, None]
        weights = nn.softmax(latents.mass) * self._weigh_against_null(mass)[..., None]
        pooled = (weights[..., None] * latents.mean).sum(axis=-2)
        return pooled.swapaxes(1, 2).reshape(-1, self.latents, self.width)

    def _split_by_head(self, columns: Float[Array, "M T columns"]) -> Float[Array, "M T H _"]:
        return materialise(columns.reshape(*columns.shape[:2], self.heads, -1)).astype(jnp.float32)

    def _weigh_against_null(self, mass: Float[Array, "*shape H L"]) -> Float[Array, "*shape H L"]:
        """Returns the share of a latent that its events have. The null slot has the rest."""
        if self.null is None:
            return jnp.ones_like(mass)
        return apply_flat(nn.sigmoid, mass - jnp.expand_dims(self.null[:, None], range(mass.ndim - 2)))


def _measure_gaps(times: Int[Array, "T N_and_one 2"]) -> Float[Array, "M T"]:
    """Returns each entry's seconds since the one before it. Both summaries are as of the first of the `times`."""
    gaps = seconds_between(times[:, :-1], times[:, 1:]).T
    return jnp.pad(jnp.where(gaps > ANOTHER_USER, _FOR_EVER, gaps), ((_SUMMARIES, 0), (0, 0)))
