"""The recommender's default encoder: what `model.encoder=streaming` is in a `next_item` task."""

import dataclasses
from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Int

from hetero_mmoe.batch import Timelines
from hetero_mmoe.config import ModelConfig
from hetero_mmoe.model.encoders.base import Encoding, TimelineEncoder
from hetero_mmoe.model.encoders.causal import CausalEncoder, CausalState
from hetero_mmoe.model.encoders.inputs import Candidates, Cuts
from hetero_mmoe.model.fields import EventEmbedder
from hetero_mmoe.next_item.embedder import ScaledEmbedder
from hetero_mmoe.next_item.window_reader import WindowReader


class WindowEncoder(TimelineEncoder):
    """A `CausalEncoder` makes a token of each event, and a `WindowReader` reads the latest into a user vector.

    With `config.attention="mha"` there are no latents, and the reader is causal self-attention: that is SASRec.

    Attributes:
        tokens_kept: The length of a state's window. With `count_tokens_read(config)`, it has all that training reads.
    """

    tokens_kept: int = dataclasses.field(kw_only=True)
    keeps_state: ClassVar = True
    can_be_packed: ClassVar = True
    returns_user_vector: ClassVar = True

    def setup(self) -> None:
        self.encoder = CausalEncoder(self._causal_config)
        self.reader = WindowReader(self.config)
        self.start = self.param("start", nn.initializers.zeros, (self.config.width,))  # for a user with no event

    def __call__(self, candidates: Candidates, timelines: Timelines, embed: EventEmbedder) -> Encoding:
        """Computes the user vector at every position in one pass, and picks those of the candidates."""
        assert isinstance(embed, ScaledEmbedder)
        tokens = self.encoder.encode_tokens(timelines, embed, Cuts(candidates.timeline, candidates.cutoff))
        after_each_event = self.reader(tokens, timelines.time, tokens.shape[1], embed.seeds)
        before_any_event = jnp.broadcast_to(self.start, after_each_event[:, :1].shape)
        by_cutoff = jnp.concatenate([before_any_event, after_each_event], axis=1)
        return by_cutoff[candidates.timeline, candidates.cutoff][:, None], None

    @nn.nowrap
    def initial_state(self, timelines: Timelines) -> CausalState:
        return CausalEncoder(self._causal_config, parent=None).initial_state(timelines)

    def update_state(
        self,
        state: CausalState,
        timelines: Timelines,
        embed: EventEmbedder,
        timeline: Int[Array, " B"],
        cutoff: Int[Array, " B"],
    ) -> CausalState:
        return self.encoder.update_state(state, timelines, embed, timeline, cutoff)

    def read_state(self, state: CausalState, candidates: Candidates) -> Encoding:
        users = self.reader(state.window.tokens, state.window.time, 1)
        has_history = state.window.mask[:, -1]
        return jnp.where(has_history[:, None, None], users, self.start[None, None]), None

    @property
    def _causal_config(self) -> ModelConfig:
        blocks = self.config.blocks if self.config.attention == "mla" else 0
        return dataclasses.replace(self.config, blocks=blocks, window=self.tokens_kept)
