"""The `streaming` encoder: events are encoded causally and without the candidate, into a memory of fixed size.

Training runs whole timelines from a blank memory. Serving runs a few events at a time from the last one.
"""

from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

from hetero_mmoe.config import ModelConfig
from hetero_mmoe.model.attention import TargetAttention
from hetero_mmoe.model.cpu_layers import Linear, Norm
from hetero_mmoe.model.encoders.base import Encoder
from hetero_mmoe.model.encoders.causal_attention import NOTHING, Cuts, Latents, RunningLatents
from hetero_mmoe.model.encoders.joint import feed_forward
from hetero_mmoe.model.relation import seconds_between, time_ramps
from hetero_mmoe.registry import register_encoder

NEVER = -(2**29)  # the high half of a time, 18,000 years ago


class Memory(NamedTuple):
    """The encoder's whole state for T timelines. The window has the latest events, oldest first."""

    latents: tuple[Latents, ...]  # of each block
    gap: Float[Array, " T"]  # seconds between the latest two instants
    tokens: Float[Array, "T W D"]
    time: Int[Array, "T W 2"]
    cells: dict[str, Shaped[Array, "T W ..."]]  # for the match flags and the aggregates

    @property
    def mask(self) -> Bool[Array, "T W"]:
        return is_event(self.time)


def is_event(time: Int[Array, "*shape 2"]) -> Bool[Array, "*shape"]:
    """Returns which places of a window are filled."""
    return time[..., 0] != NEVER


def blank_memory(config: ModelConfig, count: int, cells: dict[str, Shaped[Array, "T N ..."]]) -> Memory:
    """Returns the memory of `count` empty timelines. Only the types and last axes of `cells` matter."""
    shape, window = (count, config.heads, config.latents, 2), (count, config.window)
    latents = Latents(jnp.full(shape, NOTHING, jnp.float32), jnp.zeros((*shape, config.width // config.heads)))
    return Memory(
        (latents,) * config.blocks,
        jnp.zeros(count),
        jnp.zeros((*window, config.width)),
        jnp.full((*window, 2), NEVER, jnp.int32),
        {name: jnp.zeros((*window, *x.shape[2:]), x.dtype) for name, x in cells.items()},
    )


class CausalBlock(nn.Module):
    """x += FFN(norm(x)); x += CausalLatentAttention(norm(x))

    The candidate reads the last block's latents, so there no event needs to.
    """

    config: ModelConfig
    is_last: bool
    out_init: nn.initializers.Initializer

    def setup(self) -> None:
        config = self.config
        self.attention = RunningLatents(config.heads, config.latents, config.width, config.null_slot, self.out_init)

    @nn.compact
    def __call__(
        self, x: Float[Array, "T N D"], times: Int[Array, "T M 2"], cuts: Cuts, earlier: Latents
    ) -> tuple[Float[Array, "T N D"], Latents]:
        x = feed_forward(x, self.config.ffn, self.out_init)
        latents, read = self.attention(*Norm(name="attention_norm")(x), times, cuts, earlier, attend=not self.is_last)
        return x if read is None else x + read, latents


@register_encoder("streaming")
class StreamingEncoder(Encoder):
    """`remember` takes the events in, and the call reads the memory."""

    tokens_read_latents: bool = False  # in the last block too, for a model that reads only the window
    out_init: nn.initializers.Initializer = nn.linear.default_kernel_init  # of the layers that add to a token
    keeps_state: ClassVar = True

    def setup(self) -> None:
        config = self.config
        self.gap = Linear(config.width, use_bias=False, kernel_init=nn.initializers.normal(0.1))
        last = None if self.tokens_read_latents else config.blocks - 1
        self.block = [CausalBlock(config, depth == last, self.out_init) for depth in range(config.blocks)]

    def tokens(
        self, earlier: Memory, events: Float[Array, "T N D"], time: Int[Array, "T N 2"]
    ) -> Float[Array, "T N D"]:
        """Returns every event's token, as a memory's window would hold it."""
        return self._encoded(earlier, events, time, Cuts(jnp.zeros(1, int), jnp.zeros(1, int)))[0].astype(jnp.float32)

    @nn.nowrap
    def _encoded(
        self, earlier: Memory, events: Float[Array, "T N D"], time: Int[Array, "T N 2"], cuts: Cuts
    ) -> tuple[Float[Array, "T N D"], list[Latents], Float[Array, "T M"]]:
        """Returns the tokens, each block's latents at the cuts, and the gaps between instants."""
        times, latents = jnp.concatenate([earlier.time[:, -1:], time], axis=1), []
        gaps = _gaps_between_instants(earlier.gap, times)
        x = (events + self.gap(time_ramps(gaps[:, 1:]))).astype(self.config.dtype)
        for block, before in zip(self.block, earlier.latents, strict=True):
            x, after = block(x, times, cuts, before)
            latents.append(after)
        return x, latents, gaps

    def remember(
        self,
        earlier: Memory,
        events: Float[Array, "T N D"],
        time: Int[Array, "T N 2"],
        cells: dict[str, Shaped[Array, "T N ..."]],
        timeline: Int[Array, " B"],
        cutoff: Int[Array, " B"],
    ) -> Memory:
        """B memories: each that of one `timeline` after its first `cutoff` events. Later ones may hold anything."""
        x, latents, gaps = self._encoded(earlier, events, time, Cuts(timeline, cutoff))
        at = timeline[:, None], cutoff[:, None] + jnp.arange(self.config.window)[None]
        window = jax.tree.map(
            lambda old, new: jnp.concatenate([old, new], axis=1)[at],
            (earlier.tokens, earlier.time, earlier.cells),
            (x.astype(jnp.float32), time, cells),
        )
        return Memory(tuple(latents), gaps[timeline, cutoff], *window)

    @nn.compact
    def __call__(  # type: ignore[override]
        self, candidate: Float[Array, "B D"], time: Int[Array, "B 2"], memory: Memory, window: Float[Array, "B W D"]
    ) -> tuple[Float[Array, "B 2 D"], Float[Array, "B H W"]]:
        """The candidate reads the latents, and then `window`: the memory's tokens, as they stand to it.

        Returns the user's intent, and the relevance of each event of the window.
        """
        config, dtype = self.config, jnp.dtype(self.config.dtype)
        latents = self.block[-1].attention.faded(memory.latents[-1], seconds_between(memory.time[:, -1], time))
        latents += self.param("latents", nn.initializers.normal(0.5), (1, config.latents, config.width))
        x, read = candidate.astype(dtype), TargetAttention(config.heads, False, dtype, name="read_latents")
        x += read(nn.RMSNorm(dtype=dtype, name="candidate_norm")(x), latents, jnp.ones(latents.shape[:2], bool))[0]
        x = nn.RMSNorm(dtype=dtype, name="intent_norm")(feed_forward(x, config.ffn))

        unit, gain = Norm(name="window_norm")(window.astype(dtype))
        read = TargetAttention(config.heads, config.null_slot, dtype, name="read")
        recent, relevance = read.after_norm(x, unit, memory.mask, gain)
        return jnp.stack([x, recent], axis=1), relevance


def _gaps_between_instants(first: Float[Array, " T"], times: Int[Array, "T M 2"]) -> Float[Array, "T M"]:
    """Returns each event's seconds since the instant before its own. `first` has the first event's."""
    steps = jnp.concatenate([first[:, None], seconds_between(times[:, :-1], times[:, 1:])], axis=1)
    starts = jax.lax.cummax(jnp.where(steps > 0, jnp.arange(steps.shape[1])[None], 0), axis=1)
    return jnp.take_along_axis(steps, starts, axis=1)
