"""SIM, the search-based interest model of Pi et al., arXiv 2006.05685, with its hard search."""

import math
from typing import Annotated

import flax.linen as nn
import jax.numpy as jnp

from hetero_mmoe.batch import Field, Timelines
from hetero_mmoe.config import ModelConfig, Range
from hetero_mmoe.errors import InputError, check_choice
from hetero_mmoe.model import (
    Candidates,
    Encoding,
    EventEmbedder,
    TargetAttention,
    TimelineEncoder,
    match_flag,
    register_encoder,
    scatter_weights,
    select_top_k,
)


@register_encoder("sim")
class Sim(TimelineEncoder):
    """intent = [MultiHead(c, the latest k events of c's category), MultiHead(c, the latest events)]

    The candidate c is the query. An event is its fields' vectors side by side, with a vector for its age.

    Departures:
        - The paper reads the latest events with DIEN. Here that is target attention too, as in FuxiCTR.
        - The age's vector is that of `model.recency`. It is a piecewise-linear function of the log age, and also tells
          the number of later events, since some logs have no times.
        - The search covers the latest events too, and no more than `data.history_length` in all.

    Attributes:
        k: The most events that the search returns.
        latest: How many of the latest events the short-term part reads.
        category: The feature to search by. By default it is the id, among those that events have too, whose number of
            values is nearest, as a ratio, to the square root of the largest such number.
    """

    k: Annotated[int, Range(1)] = 32
    latest: Annotated[int, Range(1)] = 16
    category: str = ""

    @classmethod
    def find_idle_keys(cls, config: ModelConfig) -> dict[str, str]:
        return cls.list_unread_keys(config, "heads", "match_flags", "recency")

    @nn.compact
    def __call__(self, candidates: Candidates, timelines: Timelines, embed: EventEmbedder) -> Encoding:
        config = self.config
        category = self._choose_category()
        history = candidates.gather_history(timelines)
        matches = match_flag(category.kind, history.cells[category.name], candidates.cells[category.name])
        positions = {
            "long_term": select_top_k(matches, history.mask & (matches > 0), self.k),
            "short_term": candidates.cutoff[:, None] + jnp.arange(-self.latest, 0)[None],
        }
        candidate = self.concatenate_candidate(candidates, self.event_fields)
        candidate = jnp.pad(candidate, ((0, 0), (0, config.width)))

        interests = []
        weights = []
        for name, position in positions.items():
            chosen = candidates.gather_history(timelines, position)
            events = self.concatenate_events(candidates, embed, self.event_fields, position)
            events = jnp.concatenate([events, self.embed_relations(candidates, chosen)], axis=-1)
            read = TargetAttention(config.heads, null_slot=False, dtype=config.dtype, name=name)
            interest, chosen_weights = read(candidate, events, chosen.mask)
            interests.append(interest.reshape(len(interest), -1, config.width))
            weights.append(scatter_weights(chosen_weights, position, history.mask.shape[1]))
        return jnp.concatenate(interests, axis=1), jnp.concatenate(weights, axis=1)

    @nn.nowrap
    def _choose_category(self) -> Field:
        ids = {field.name: field for field in self.item_fields if field.kind in ("id", "ids")}
        if not ids:
            raise InputError("model.encoder=sim searches by an id, and the events share none with the candidate.")
        if self.category:
            return ids[check_choice("Config key model.sim.category", self.category, ids)]
        usual_size = math.sqrt(max(field.size for field in ids.values()))
        return min(ids.values(), key=lambda field: max(field.size / usual_size, usual_size / field.size))
