"""The `streaming` encoder: events are encoded causally and without the candidate, into a state of fixed size.

Training runs whole timelines from an empty state. Serving runs a few events at a time from the last state.
"""

from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from hetero_mmoe.batch import Timelines
from hetero_mmoe.config import ModelConfig
from hetero_mmoe.errors import InputError
from hetero_mmoe.model.attention import TargetAttention
from hetero_mmoe.model.cpu_layers import Linear, Norm
from hetero_mmoe.model.encoders.base import Encoding, TimelineEncoder
from hetero_mmoe.model.encoders.causal_attention import NOTHING, Cuts, Latents, RunningLatents
from hetero_mmoe.model.encoders.inputs import Candidates
from hetero_mmoe.model.encoders.joint import ONLY_FOR_JOINT, feed_forward
from hetero_mmoe.model.encoders.window import EventWindow
from hetero_mmoe.model.fields import EventEmbedder
from hetero_mmoe.model.relation import encode_duration, seconds_between
from hetero_mmoe.registry import register_encoder


class StreamingState(NamedTuple):
    """The streaming encoder's state for T timelines. Stored user states depend on the order of its arrays."""

    latents: tuple[Latents, ...]  # of each block
    gap: Float[Array, " T"]  # the seconds between the latest two instants
    window: EventWindow  # its tokens are the last block's outputs


class CausalBlock(nn.Module):
    """x += FFN(norm(x)); x += CausalLatentAttention(norm(x))

    Attributes:
        tokens_read_latents: If false, the block only updates its latents, and leaves out the second addition.
        out_init: The initializer of the layers whose outputs are added to x.
    """

    config: ModelConfig
    tokens_read_latents: bool
    out_init: nn.initializers.Initializer

    def setup(self) -> None:
        config = self.config
        self.attention = RunningLatents(config.heads, config.latents, config.width, config.null_slot, self.out_init)

    @nn.compact
    def __call__(
        self, x: Float[Array, "T N D"], times: Int[Array, "T M 2"], cuts: Cuts, earlier: Latents
    ) -> tuple[Float[Array, "T N D"], Latents]:
        x = feed_forward(x, self.config.ffn, self.out_init)
        normed, gain = Norm(name="attention_norm")(x)
        latents, attended = self.attention(normed, gain, times, cuts, earlier, attend=self.tokens_read_latents)
        if attended is not None:
            x += attended
        return x, latents


@register_encoder("streaming")
class StreamingEncoder(TimelineEncoder):
    """The state has running averages of all events, the latents, and a window of the latest. The candidate reads both.

    Attributes:
        tokens_read_latents: Whether they do so in the last block too. A candidate reads that block's latents itself,
            so this is for a model that reads only the window.
        out_init: The initializer of the layers whose outputs are added to a token.
    """

    tokens_read_latents: bool = False
    out_init: nn.initializers.Initializer = nn.linear.default_kernel_init
    supplied: ClassVar = ("tokens_read_latents",)
    keeps_state: ClassVar = True

    @classmethod
    def check_config(cls, config: ModelConfig) -> None:
        if config.attention != "mla":
            raise InputError(
                "model.encoder=streaming needs model.attention=mla: only latents make a state of fixed size."
            )
        if not config.blocks:
            raise InputError("model.encoder=streaming needs model.blocks of at least 1.")
        if not config.recency:
            raise InputError("model.encoder=streaming needs model.recency: its latents fade with time.")

    @classmethod
    def find_idle_keys(cls, config: ModelConfig) -> dict[str, str]:
        return {"model.kv_rank": "it needs model.attention=mha_lowrank"} | ONLY_FOR_JOINT

    def setup(self) -> None:
        config = self.config
        self.gap = Linear(config.width, use_bias=False, kernel_init=nn.initializers.normal(0.1))
        self.block = [
            CausalBlock(config, self.tokens_read_latents or depth < config.blocks - 1, self.out_init)
            for depth in range(config.blocks)
        ]

    @nn.nowrap
    def initial_state(self, timelines: Timelines) -> StreamingState:
        config = self.config
        count = timelines.time.shape[0]
        shape = (count, config.heads, config.latents, 2)
        latents = Latents(jnp.full(shape, NOTHING, jnp.float32), jnp.zeros((*shape, config.width // config.heads)))
        return StreamingState((latents,) * config.blocks, jnp.zeros(count), self.empty_window(timelines))

    def update_state(
        self,
        state: StreamingState,
        timelines: Timelines,
        embed: EventEmbedder,
        timeline: Int[Array, " B"],
        cutoff: Int[Array, " B"],
    ) -> StreamingState:
        tokens, latents, gaps = self._run_blocks(state, embed(), timelines.time, Cuts(timeline, cutoff))
        window = state.window.advance(tokens, timelines, timeline, cutoff)
        return StreamingState(latents, gaps[timeline, cutoff], window)

    @nn.compact
    def read_state(self, state: StreamingState, candidates: Candidates) -> Encoding:
        """The candidate attends to the latents, and then to the window. The intent is what it has after each."""
        config = self.config
        dtype = jnp.dtype(config.dtype)
        history = state.window.as_history(candidates)

        latents = self.block[-1].attention.decay_latents(state.latents[-1], elapsed=history.age[:, -1])
        latents += self.param("latents", nn.initializers.normal(0.5), (1, config.latents, config.width))
        x = candidates.summed.astype(dtype)
        query = nn.RMSNorm(dtype=dtype, name="candidate_norm")(x)
        read_latents = TargetAttention(config.heads, False, dtype, name="read_latents")
        long_term, _ = read_latents(query, latents, jnp.ones(latents.shape[:2], bool))
        x = nn.RMSNorm(dtype=dtype, name="intent_norm")(feed_forward(x + long_term, config.ffn))

        tokens = self.add_relations(state.window.tokens, candidates, history)
        normed, gain = Norm(name="window_norm")(tokens.astype(dtype))
        read_window = TargetAttention(config.heads, config.null_slot, dtype, name="read")
        short_term, weights = read_window.attend_with_gain(x, normed, history.mask, gain)
        return jnp.stack([x, short_term], axis=1), weights

    def encode_tokens(
        self, state: StreamingState, events: Float[Array, "T N D"], time: Int[Array, "T N 2"]
    ) -> Float[Array, "T N D"]:
        """Returns every event's token, as a window would hold it."""
        unused_cut = Cuts(jnp.zeros(1, int), jnp.zeros(1, int))
        tokens, _, _ = self._run_blocks(state, events, time, unused_cut)
        return tokens.astype(jnp.float32)

    @nn.nowrap
    def _run_blocks(
        self, state: StreamingState, events: Float[Array, "T N D"], time: Int[Array, "T N 2"], cuts: Cuts
    ) -> tuple[Float[Array, "T N D"], tuple[Latents, ...], Float[Array, "T M"]]:
        """Returns the tokens, each block's latents at the cuts, and the gaps between instants.

        The gaps have M = N + 1 columns, of which the first is that of the state's latest event.
        """
        times = jnp.concatenate([state.window.time[:, -1:], time], axis=1)
        gaps = _measure_gaps_between_instants(state.gap, times)
        x = (events + self.gap(encode_duration(gaps[:, 1:]))).astype(self.config.dtype)
        latents_at_cuts = []
        for block, earlier in zip(self.block, state.latents, strict=True):
            x, latents = block(x, times, cuts, earlier)
            latents_at_cuts.append(latents)
        return x, tuple(latents_at_cuts), gaps


def _measure_gaps_between_instants(first_gap: Float[Array, " T"], times: Int[Array, "T M 2"]) -> Float[Array, "T M"]:
    """Returns each event's seconds since the instant before its own. Events of one instant all get the same gap."""
    since_previous = jnp.concatenate([first_gap[:, None], seconds_between(times[:, :-1], times[:, 1:])], axis=1)
    position = jnp.arange(since_previous.shape[1])[None]
    first_of_instant = jax.lax.cummax(jnp.where(since_previous > 0, position, 0), axis=1)
    return jnp.take_along_axis(since_previous, first_of_instant, axis=1)
