"""The next-item model: events -> streaming encoder -> a user vector, whose product with an item's vector scores it."""

import dataclasses
import functools
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, UInt32

from hetero_mmoe.batch import Passes, Timelines
from hetero_mmoe.config import ModelConfig
from hetero_mmoe.model.dropout import dropout
from hetero_mmoe.model.encoders.streaming import Memory, StreamingEncoder, blank_memory, is_event
from hetero_mmoe.model.fields import FieldModel, Rows
from hetero_mmoe.next_item.window_reader import WindowReader


class Recommender(FieldModel):
    """score(user, item) = u . v, where v is the sum of the item's field vectors, and u is read from the latest tokens.

    Events and items share their fields' tables. With `config.attention="mha"` there are no latents, and the reading
    layers are causal self-attention: that is SASRec.

    Attributes:
        fields: Those that are `on_candidate` belong to the item.
        tasks: The one `NextItemTask`.
        config: The sizes.
        tokens_kept: The length of a memory's window. With `count_tokens_read(config)`, `users` gives what training saw.
    """

    tokens_kept: int = dataclasses.field(kw_only=True)
    sums_ids: ClassVar = True  # or an item's tags together would weigh no more than its id

    def setup(self) -> None:
        self.set_up_fields()
        self.encoder = StreamingEncoder(self._encoder_config, tokens_read_latents=True, out_init=nn.initializers.zeros)
        self.reader = WindowReader(self.config)
        self.start = self.param("start", nn.initializers.zeros, (self.config.width,))

    def __call__(
        self, passes: Passes, rows: Rows | None = None, seeds: UInt32[Array, " T"] | None = None
    ) -> tuple[Float[Array, "T N D"], Float[Array, "items D"]]:
        """Returns the user vector before each event of the timelines, and the vectors of `passes.items`.

        For training, `seeds` are random numbers that switch dropout on.
        """
        timelines = passes.timelines
        events = self._events(timelines, rows)
        if seeds is not None and self.config.dropout:
            events = dropout(events, self.config.dropout, seeds)
        tokens = self.encoder.tokens(self.blank_memory(timelines), events, jnp.asarray(timelines.time))
        after = self.reader(tokens, jnp.asarray(timelines.time), tokens.shape[1], seeds)
        users = jnp.concatenate([jnp.broadcast_to(self.start, after[:, :1].shape), after], axis=1)
        return jnp.take_along_axis(users, jnp.asarray(passes.cutoff)[..., None], axis=1), self.items(passes.items, rows)

    def items(self, cells: dict[str, ArrayLike], rows: Rows | None = None) -> Float[Array, "items D"]:
        return functools.reduce(jnp.add, self.field_vectors("candidates", cells, rows or {}).values())

    def users(self, tokens: Float[Array, "B W D"], time: Int[Array, "B W 2"]) -> Float[Array, "B D"]:
        """Returns the user vectors of some memories' windows."""
        return jnp.where(is_event(time[:, -1:]), self.reader(tokens, time, 1)[:, 0], self.start[None])

    def remember(
        self, timelines: Timelines, timeline: Int[Array, " B"], cutoff: Int[Array, " B"], earlier: Memory
    ) -> Memory:
        """Returns the memories of `timelines` at B cuts. They go on from `earlier`, one for each timeline."""
        return self.encoder.remember(earlier, self._events(timelines, None), timelines.time, {}, timeline, cutoff)

    @nn.nowrap
    def blank_memory(self, timelines: Timelines) -> Memory:
        return blank_memory(self._encoder_config, timelines.time.shape[0], {})

    @nn.nowrap
    def sides(self, batch: Passes) -> dict[str, dict[str, Array]]:
        return {"events": batch.timelines.fields, "candidates": batch.items}

    @nn.nowrap
    def _events(self, timelines: Timelines, rows: Rows | None) -> Float[Array, "T N D"]:
        """Returns the events' vectors, scaled up so that the layers' first outputs do not drown them."""
        vectors = self.field_vectors("events", timelines.fields, rows or {}).values()
        return functools.reduce(jnp.add, vectors) * self.config.width**0.5

    @property
    def _encoder_config(self) -> ModelConfig:
        blocks = self.config.blocks if self.config.attention == "mla" else 0
        return dataclasses.replace(self.config, blocks=blocks, window=self.tokens_kept)


def next_item_scores(
    users: Float[Array, "#B D"], items: Float[Array, "B D"], anchors: dict[str, Array]
) -> Float[Array, "B 2"]:
    """Returns the log of each item's probability for its user, and of the lift over that for typical users.

    The `anchors` are the vectors of some "users", and of some "items" with the "log_draws" of their sampling. They
    stand in for all users and all items, so the cost does not grow with the catalogue.
    """

    def log_totals(vectors: Float[Array, "N D"]) -> Float[Array, " N"]:
        return jax.nn.logsumexp(vectors @ anchors["items"].T - anchors["log_draws"][None], axis=1)

    own = (users * items).sum(axis=1) - log_totals(users)
    typical = jax.nn.logsumexp(items @ anchors["users"].T - log_totals(anchors["users"])[None], axis=1)
    return jnp.stack([own, own - typical + jnp.log(len(anchors["users"]))], axis=1)
