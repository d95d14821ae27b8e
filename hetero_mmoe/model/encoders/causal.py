"""Encodes a timeline once, causally and without the candidate. The rankers' and the recommender's encoders build on it.

Training runs whole timelines from an empty state. Serving runs a few events at a time from the last state.
"""

from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from hetero_mmoe.batch import Timelines
from hetero_mmoe.config import ModelConfig
from hetero_mmoe.errors import check_choice
from hetero_mmoe.model.cpu_layers import Linear, Norm
from hetero_mmoe.model.encoders.base import TimelineEncoder
from hetero_mmoe.model.encoders.causal_attention import CausalAttention
from hetero_mmoe.model.encoders.inputs import Cuts
from hetero_mmoe.model.encoders.joint import feed_forward
from hetero_mmoe.model.encoders.running_latents import Latents, RunningLatents
from hetero_mmoe.model.encoders.running_softmax import NOTHING
from hetero_mmoe.model.encoders.window import EventWindow, slide
from hetero_mmoe.model.fields import EventEmbedder
from hetero_mmoe.model.relation import encode_duration, seconds_between

BlockState = Any
"""With latent attention, its `Latents`. With full attention, its latest inputs, as [T, W, D]."""


class CausalState(NamedTuple):
    """The state of T timelines. Stored user states depend on the order of its arrays."""

    blocks: tuple[BlockState, ...]
    gap: Float[Array, " T"]  # the seconds between the latest two instants
    window: EventWindow  # its tokens are the last block's outputs


class LatentBlock(nn.Module):
    """x += FFN(norm(x)); x += CausalLatentAttention(norm(x))

    Attributes:
        out_init: The initializer of the layers whose outputs are added to x.
        tokens_read_latents: If false, the block only updates its latents, and leaves out the second addition.
    """

    config: ModelConfig
    out_init: nn.initializers.Initializer
    tokens_read_latents: bool = True

    def setup(self) -> None:
        config = self.config
        self.attention = RunningLatents(
            config.heads, config.latents, config.width, config.null_slot, self.out_init, decays=config.recency
        )

    @nn.compact
    def __call__(
        self, x: Float[Array, "T N D"], times: Int[Array, "T M 2"], cuts: Cuts, earlier: Latents
    ) -> tuple[Float[Array, "T N D"], Latents]:
        x = feed_forward(x, self.config.ffn, self.out_init)
        normed, gain = Norm(name="attention_norm")(x)
        since_latest = times[:, -x.shape[1] - 1 :]
        latents, attended = self.attention(normed, gain, since_latest, cuts, earlier, attend=self.tokens_read_latents)
        if attended is not None:
            x += attended
        return x, latents


class FullBlock(nn.Module):
    """x += FFN(norm(x)); x += CausalAttention(norm(x))"""

    config: ModelConfig
    out_init: nn.initializers.Initializer

    @nn.compact
    def __call__(
        self, x: Float[Array, "T N D"], times: Int[Array, "T M 2"], cuts: Cuts, earlier: Float[Array, "T W D"]
    ) -> tuple[Float[Array, "T N D"], Float[Array, "B W D"]]:
        config = self.config
        x = feed_forward(x, config.ffn, self.out_init)
        normed, gain = Norm(name="attention_norm")(x)
        attention = CausalAttention(
            config.heads, config.window, config.null_slot, config.recency, self.out_init, name="attention"
        )
        inputs = jnp.concatenate([earlier.astype(x.dtype), normed], axis=1)
        return x + attention(inputs, gain, times, length=x.shape[1]), slide(earlier, normed, *cuts)


class CausalEncoder(TimelineEncoder):
    """Makes a token of each event, from it and from the events of earlier instants. A subclass reads the tokens."""

    keeps_state: ClassVar = True

    def setup(self) -> None:
        self.gap = Linear(self.config.width, use_bias=False, kernel_init=nn.initializers.normal(0.1))
        self.block = [self.make_block(depth) for depth in range(self.config.blocks)]

    @nn.nowrap
    def embed_inputs(self, embed: EventEmbedder, cuts: Cuts) -> Float[Array, "T N D"]:
        """Returns what the first block gets for each event."""
        return embed()

    @nn.nowrap
    def make_block(self, depth: int) -> LatentBlock | FullBlock:
        """Each block starts as the identity, so that it does not drown the ids."""
        block_classes = {"mla": LatentBlock, "mha": FullBlock}
        block_class = block_classes[check_choice("The attention of `streaming`", self.config.attention, block_classes)]
        return block_class(self.config, out_init=nn.initializers.zeros)

    @nn.nowrap
    def initial_state(self, timelines: Timelines) -> CausalState:
        count = timelines.time.shape[0]
        blocks = tuple(self._make_empty_block_state(count) for _ in range(self.config.blocks))
        return CausalState(blocks, jnp.zeros(count), self.empty_window(timelines))

    def update_state(
        self,
        state: CausalState,
        timelines: Timelines,
        embed: EventEmbedder,
        timeline: Int[Array, " B"],
        cutoff: Int[Array, " B"],
    ) -> CausalState:
        tokens, blocks, gaps = self.run_blocks(state, embed, timelines.time, Cuts(timeline, cutoff))
        window = state.window.advance(tokens, timelines, timeline, cutoff)
        return CausalState(blocks, gaps[timeline, cutoff], window)

    def encode_tokens(
        self, timelines: Timelines, embed: EventEmbedder, cuts: Cuts, state: CausalState | None = None
    ) -> Float[Array, "T N columns"]:
        """Returns the tokens of the events before the cuts, as a window would hold them. `state` is of earlier ones."""
        if state is None:
            state = _keep_one_slot(self.initial_state(timelines))
        tokens, _, _ = self.run_blocks(state, embed, timelines.time, cuts)
        return tokens.astype(jnp.float32)

    @nn.nowrap
    def run_blocks(
        self, state: CausalState, embed: EventEmbedder, time: Int[Array, "T N 2"], cuts: Cuts
    ) -> tuple[Float[Array, "T N D"], tuple[BlockState, ...], Float[Array, "T M"]]:
        """Returns the tokens, each block's state at the cuts, and the gaps between instants.

        The gaps have M = N + 1 columns, of which the first is that of the state's latest event.
        """
        times = jnp.concatenate([state.window.time, time], axis=1)
        gaps = _measure_gaps_between_instants(state.gap, times[:, -time.shape[1] - 1 :])
        x = self.embed_inputs(embed, cuts)
        if self.config.recency:
            x += self.gap(encode_duration(gaps[:, 1:]))
        x = x.astype(self.config.dtype)
        states_at_cuts = []
        for block, earlier in zip(self.block, state.blocks, strict=True):
            x, at_cuts = block(x, times, cuts, earlier)
            states_at_cuts.append(at_cuts)
        return x, tuple(states_at_cuts), gaps

    @nn.nowrap
    def _make_empty_block_state(self, count: int) -> BlockState:
        config = self.config
        if config.attention != "mla":
            return jnp.zeros((count, config.window, config.width))
        shape = (count, config.heads, config.latents, 2)
        return Latents(jnp.full(shape, NOTHING, jnp.float32), jnp.zeros((*shape, config.width // config.heads)))


def _keep_one_slot(empty: CausalState) -> CausalState:
    """Returns an empty state with a window of one slot, so that full attention spends no time on the other ones."""
    blocks = tuple(block if isinstance(block, Latents) else block[:, :1] for block in empty.blocks)
    return CausalState(blocks, empty.gap, jax.tree.map(lambda array: array[:, :1], empty.window))


def _measure_gaps_between_instants(first_gap: Float[Array, " T"], times: Int[Array, "T M 2"]) -> Float[Array, "T M"]:
    """Returns each event's seconds since the instant before its own. Events of one instant all get the same gap."""
    since_previous = jnp.concatenate([first_gap[:, None], seconds_between(times[:, :-1], times[:, 1:])], axis=1)
    position = jnp.arange(since_previous.shape[1])[None]
    first_of_instant = jax.lax.cummax(jnp.where(since_previous > 0, position, 0), axis=1)
    return jnp.take_along_axis(since_previous, first_of_instant, axis=1)
