"""TWIN, the two-stage interest network of Chang et al., arXiv 2302.02352."""

from typing import Annotated

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from hetero_mmoe.batch import Timelines
from hetero_mmoe.config import ModelConfig, Range
from hetero_mmoe.model import (
    Candidates,
    Encoding,
    EventEmbedder,
    TargetAttention,
    TimelineEncoder,
    masked_softmax,
    register_encoder,
    select_top_k,
)


@register_encoder("twin")
class Twin(TimelineEncoder):
    """Searches and attends with the same scores. For a head with d columns, the candidate c and an event:

        score = (item W_k) . (c W_q) / sqrt(d) + cross . w
        head = softmax(the k highest scores) [item, cross] W_v

    `item` is the vectors of the event's item fields, side by side. `cross` is those of its other fields, such as the
    engagement, and a vector for its age. The intent is the heads times W_o, and what c reads of the latest events.

    Departures:
        - Each head keeps its own k events, as in FuxiCTR. The paper's heads take turns to fill one set.
        - The paper compresses each cross feature to a number and weighs those. That is a linear map, which w is.
        - The latest events are read by target attention, as in FuxiCTR.
        - The age's vector is that of `model.recency`. It is a piecewise-linear function of the log age, and also tells
          the number of later events, since some logs have no times.

    Attributes:
        k: How many events each head retrieves.
        latest: How many of the latest events the short-term part reads.
    """

    k: Annotated[int, Range(1)] = 32
    latest: Annotated[int, Range(1)] = 16

    @classmethod
    def find_idle_keys(cls, config: ModelConfig) -> dict[str, str]:
        return cls.list_unread_keys(config, "heads", "match_flags", "recency")

    @nn.compact
    def __call__(self, candidates: Candidates, timelines: Timelines, embed: EventEmbedder) -> Encoding:
        config = self.config
        fields = [*self.item_fields, *(field for field in self.event_fields if field not in self.item_fields)]
        history = candidates.gather_history(timelines)
        events = self.concatenate_events(candidates, embed, fields)
        events = jnp.concatenate([events, self.embed_relations(candidates, history)], axis=-1)
        item = self.concatenate_candidate(candidates, self.item_fields)
        long_term, weights = self._search_and_attend(item, events, history.mask)

        position = candidates.cutoff[:, None] + jnp.arange(-self.latest, 0)[None]
        latest_events = jnp.take_along_axis(events, position[..., None].clip(min=0), axis=1)
        candidate = jnp.pad(self.concatenate_candidate(candidates, fields), ((0, 0), (0, config.width)))
        read = TargetAttention(config.heads, null_slot=False, dtype=config.dtype, name="short_term")
        short_term, _ = read(candidate, latest_events, position >= 0)
        return jnp.concatenate([long_term, short_term], axis=-1).reshape(len(events), -1, config.width), weights

    @nn.nowrap
    def _search_and_attend(
        self, item: Float[Array, "B I"], events: Float[Array, "B N W"], mask: Bool[Array, "B N"]
    ) -> tuple[Float[Array, "B W"], Float[Array, "B H N"]]:
        """The first I columns of `events` are the item's. W_k goes to the query's side, so no event is projected."""
        rows, length, width = events.shape
        item_width = item.shape[-1]
        heads = self.config.heads
        head_width = width // heads
        dtype = events.dtype

        queries = nn.DenseGeneral((heads, head_width), use_bias=False, dtype=dtype, name="query")(item)
        key = self.param("key", nn.initializers.normal(item_width**-0.5), (item_width, heads, head_width))
        on_item = jnp.einsum("bhc,ihc->bhi", queries, key.astype(dtype)) * head_width**-0.5
        on_cross = self.param("cross", nn.initializers.normal(width**-0.5), (heads, width - item_width))
        on_cross = jnp.broadcast_to(on_cross.astype(dtype), (rows, *on_cross.shape))
        scores = jnp.einsum("bhw,bnw->bhn", jnp.concatenate([on_item, on_cross], axis=-1), events)

        best = select_top_k(scores.reshape(-1, length), jnp.repeat(mask, heads, axis=0), self.k)
        is_best = (
            jnp.zeros((rows * heads, length), bool).at[jnp.arange(rows * heads)[:, None], best].set(True, mode="drop")
        )
        weights = masked_softmax(scores, is_best.reshape(scores.shape))

        value = self.param("value", nn.initializers.normal(width**-0.5), (width, heads, head_width))
        attended = jnp.einsum("bhw,whc->bhc", weights @ events, value.astype(dtype))
        return nn.Dense(width, use_bias=False, dtype=dtype, name="out")(attended.reshape(rows, width)), weights
