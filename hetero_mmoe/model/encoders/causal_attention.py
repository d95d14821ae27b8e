"""Causal latent attention. A latent's query is a constant, so the latent is a running softmax average:

    latent(t) = sum_m w_m v_m / (exp(null) + sum_m w_m),   w_m = exp(query . x_m - rate (t - t_m)),   over t_m < t

Any run of events can be summed up as one heavier event: the log of its weights' sum, and its values' mean.
So timelines are cut into chunks, a scan carries that summary from chunk to chunk, and only events of one
chunk ever meet. Every exponent is taken relative to the largest one, so nothing can overflow.
"""

import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from hetero_mmoe.model.cpu_layers import Linear
from hetero_mmoe.model.relation import seconds_between

NOTHING = -1e30  # the log weight of no events
ANOTHER_USER = 1000 * 365 * 86_400.0  # in seconds: a longer gap parts two users who are packed into one timeline
_FOR_EVER = 1e20  # in seconds, after which a latent holds nothing, however slowly it fades
_CHUNK = {False: 32, True: 16}  # in events, by whether they attend: that costs the square of it
_LIFETIMES = 3600, 365 * 86_400  # in seconds: those of the first and the last latent, at the start of training


class Latents(NamedTuple):
    """Two summaries, as of the latest event: of the events before its instant, and of those at it.

    They are kept apart because a further event of that instant may read only the first.
    """

    mass: Float[Array, "*shape H L 2"]
    mean: Float[Array, "*shape H L 2 d"]


class Cuts(NamedTuple):
    """Places in timelines, each after the first `cutoff` events of one."""

    timeline: Int[Array, " B"]
    cutoff: Int[Array, " B"]


class _Chunks(NamedTuple):
    logits: Float[Array, "*shape H L C"]
    values: Float[Array, "*shape H C d"]
    time: Int[Array, "*shape C 2"]
    before: Int[Array, "*shape 2"]  # the time of the event before the chunk


class RunningLatents(nn.Module):
    heads: int
    latents: int
    width: int
    null_slot: bool
    out_init: nn.initializers.Initializer = nn.linear.default_kernel_init

    def setup(self) -> None:
        initial, count = nn.initializers.normal(0.5 * self.width**-0.5), self.heads * self.latents
        self.query = Linear(count, use_bias=False, kernel_init=initial)
        self.choice = Linear(count, kernel_init=initial)
        self.value = Linear(self.width, use_bias=False)
        self.out = Linear(self.width, use_bias=False, kernel_init=self.out_init)
        # A log rate has far to go, so it moves faster than other weights. Weight decay pulls it to its start.
        change = self.param("decay", nn.initializers.zeros, (self.heads, self.latents))
        start = -np.log(np.geomspace(*_LIFETIMES, self.latents, dtype=np.float32))
        self.rate = jnp.exp(jnp.minimum(start[None] + 4 * change, 0))
        self.null = self.param("null", nn.initializers.ones, (self.heads,)) if self.null_slot else None

    def __call__(
        self,
        tokens: Float[Array, "T N D"],
        gain: Float[Array, " D"],
        times: Int[Array, "T M 2"],
        cuts: Cuts,
        earlier: Latents,
        attend: bool,
    ) -> tuple[Latents, Float[Array, "T N D"] | None]:
        """Returns the latents at the cuts and, if asked to `attend`, what each token reads.

        It goes on from `earlier`, whose latest event's time comes first in `times`.
        """
        count, length, width = tokens.shape
        size = min(_CHUNK[attend], length)
        x, times = (jnp.pad(array, ((0, 0), (0, -length % size), (0, 0))) for array in (tokens, times))
        x = x.reshape(count, -1, size, width)
        values = self.value(x, gain).reshape(*x.shape[:3], self.heads, -1).swapaxes(2, 3).astype(jnp.float32)
        logits = self._by_latent(self.query(x, gain))
        chunks = _Chunks(logits, values, times[:, 1:].reshape(count, -1, size, 2), times[:, :-1:size])

        carried = self._before_each_chunk(chunks, earlier)
        at_cuts = self._at_cuts(chunks, carried, cuts)
        if not attend:
            return at_cuts, None
        choice = nn.softmax(self._by_latent(self.choice(x, gain)), axis=3)
        read = self._mixed(*jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), (choice, chunks, carried)))
        return at_cuts, self.out(read.swapaxes(1, 2).reshape(count, -1, width)[:, :length].astype(tokens.dtype))

    def decay_latents(self, latents: Latents, elapsed: Float[Array, " B"]) -> Float[Array, "B L D"]:
        """The latents `elapsed` seconds after their latest event."""
        logits = latents.mass - self._decay(elapsed[:, None])
        weights = self._softmax(logits, jnp.ones((1, 1, 1, 2), bool))
        pooled = (weights[..., None] * latents.mean).sum(axis=-2)
        return pooled.swapaxes(1, 2).reshape(-1, self.latents, self.width)

    def _by_latent(self, x: Float[Array, "T K C HL"]) -> Float[Array, "T K H L C"]:
        return x.mT.reshape(*x.shape[:2], self.heads, self.latents, -1).astype(jnp.float32)

    def _decay(self, seconds: Float[Array, "*shape M"]) -> Float[Array, "*shape H L M"]:
        return self.rate.reshape(*(1,) * (seconds.ndim - 1), *self.rate.shape, 1) * seconds[..., None, None, :]

    def _softmax(self, logits: Array, mask: Array) -> Array:
        """Over the last axis and the null slot. Heads are the second axis."""
        mass, weights = _weigh(logits, mask)
        if self.null is None:
            return weights
        return weights * nn.sigmoid(mass - self.null.reshape(1, -1, *(1,) * (mass.ndim - 2)))[..., None]

    def _before_each_chunk(self, chunks: _Chunks, earlier: Latents) -> Latents:
        @functools.partial(jax.checkpoint, prevent_cse=False)  # keeping a step's many small results costs more
        def step(carried: Latents, chunk: tuple[Latents, Array, Array]) -> tuple[Latents, Latents]:
            return _joined(carried, *chunk), carried

        summaries = self._summary(chunks, jnp.full(chunks.time.shape[:2], chunks.time.shape[2]))
        _, carried = jax.lax.scan(step, earlier, jax.tree.map(lambda x: x.swapaxes(0, 1), summaries))
        return jax.tree.map(lambda x: x.swapaxes(0, 1), carried)

    def _at_cuts(self, chunks: _Chunks, carried: Latents, cuts: Cuts) -> Latents:
        size = chunks.time.shape[2]
        number = jnp.maximum(cuts.cutoff - 1, 0) // size
        chunks, carried = jax.tree.map(lambda x: x[cuts.timeline, number], (chunks, carried))
        return _joined(carried, *self._summary(chunks, cuts.cutoff - number * size))

    def _summary(self, chunks: _Chunks, count: Int[Array, "*shape"]) -> tuple[Latents, Array, Array]:
        """Returns the latents of each chunk's first `count` events, their span's decay, and whether time passed."""
        times = jnp.concatenate([chunks.before[..., None, :], chunks.time], axis=-2)
        age = _seconds(times, jnp.take_along_axis(times, count[..., None, None], axis=-2))
        elapsed, age = age[..., :1], age[..., 1:]
        counted = jax.lax.broadcasted_iota(jnp.int32, age.shape, age.ndim - 1) < count[..., None]
        parts = jnp.stack([counted & (age > 0), counted & (age == 0)], axis=-2)
        logits, parts = jax.lax.optimization_barrier((chunks.logits - self._decay(age), parts))
        mass, weights = _weigh(logits[..., None, :], parts[..., None, None, :, :])
        mean = weights.reshape(*mass.shape[:-2], -1, age.shape[-1]) @ chunks.values
        return Latents(mass, mean.reshape(*mass.shape, -1)), self._decay(elapsed), elapsed[..., 0] > 0

    def _mixed(self, choice: Float[Array, "K H L C"], chunks: _Chunks, carried: Latents) -> Float[Array, "K H C d"]:
        """Returns each token's mixture of the latents just before its instant, without forming those latents."""
        size = choice.shape[-1]
        sources = jnp.concatenate([chunks.before[:, None], chunks.before[:, None], chunks.time], axis=1)
        age = _seconds(sources[:, None], chunks.time[:, :, None])
        visible = (age > 0).at[:, :, 0].set(True) & np.tri(size, size + 2, 1, bool)[None]
        logits = jnp.concatenate([carried.mass, chunks.logits], axis=-1)[..., None, :]
        logits -= self.rate[None, :, :, None, None] * age[:, None, None]
        weights = self._softmax(logits, visible[:, None, None]) * choice[..., None]
        of_carried = jnp.einsum("khlcj,khljd->khcd", weights[..., :2], carried.mean)
        return of_carried + weights[..., 2:].sum(axis=2) @ chunks.values


def _joined(
    earlier: Latents, later: Latents, decay: Float[Array, "B H L 1"], time_passed: Bool[Array, " B"]
) -> Latents:
    """Returns the latents of two spans together. If no time passed between them, they share an instant."""
    parts = jnp.where(time_passed[:, None], np.array([[0, 0, 0, 1]]), np.array([[0, 1, 0, 1]]))
    belongs = parts[:, None] == np.arange(2)[None, :, None]
    logits = jnp.concatenate([earlier.mass - decay, later.mass], axis=-1)
    mass, weights = _weigh(logits[..., None, :], belongs[:, None, None])
    means = (part.mean[..., i, None, :] for part in (earlier, later) for i in (0, 1))
    return Latents(mass, jnp.asarray(sum(weights[..., i, None] * mean for i, mean in enumerate(means))))


def _seconds(earlier: Array, later: Array) -> Array:
    """Returns the seconds between times. Without the barrier, XLA would work them out again for every latent."""
    seconds = seconds_between(earlier, later)
    return jax.lax.optimization_barrier(jnp.where(seconds > ANOTHER_USER, _FOR_EVER, seconds))


def _weigh(logits: Array, mask: Array) -> tuple[Array, Array]:
    """The log of the unmasked weights' sum, and their shares of it."""
    scores = jnp.where(mask, logits, -jnp.inf)
    top = jax.lax.stop_gradient(scores).max(axis=-1, keepdims=True, initial=NOTHING)
    weights = jnp.exp(scores - top)
    total = jnp.maximum(weights.sum(axis=-1, keepdims=True), 0.5)  # it is 0, or 1 at least
    return (top + jnp.log(total))[..., 0], weights / total
