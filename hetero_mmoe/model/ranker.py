"""The whole model: fields -> target-aware encoder -> mixture of experts -> a logit for each task."""

import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt32

from hetero_mmoe.batch import Batch, Field, Task
from hetero_mmoe.config import ModelConfig
from hetero_mmoe.model.dropout import dropout
from hetero_mmoe.model.encoder import JointEncoder
from hetero_mmoe.model.experts import expert_kind
from hetero_mmoe.model.fields import FieldEmbed, is_large
from hetero_mmoe.model.linear import Linear
from hetero_mmoe.model.mixture import HeteroMMoE
from hetero_mmoe.model.relation import Recency, match_flag, seconds_between

Gathered = dict[str, dict[str, Array]]
"""Table rows by field, and under it by "events" and "candidates". See `MultiHashEmbed`."""


class Output(NamedTuple):
    """The logit of a task that is given another is that of its conditional probability."""

    logits: Float[Array, "B tasks"]
    gates: Float[Array, "B tasks E"] | None = None
    attention: Float[Array, "B H N"] | None = None


class Ranker(nn.Module):
    fields: tuple[Field, ...]
    tasks: tuple[Task, ...]
    config: ModelConfig = ModelConfig()

    @nn.compact
    def __call__(
        self,
        batch: Batch,
        *,
        explain: bool = False,
        seeds: UInt32[Array, " B"] | None = None,
        gathered: Gathered | None = None,
    ) -> Output:
        """With `explain`, the gate weights and the attention to each event come back too.

        For training, `seeds` are random numbers that switch dropout on.
        """
        config, batch = self.config, jax.tree.map(jnp.asarray, batch)
        embeds = {
            field.name: FieldEmbed(field, config.width, config.embedding, name=f"field_{i}")
            for i, field in enumerate(self.fields)
        }

        def embed(side: str, cells: dict[str, Array]) -> list[Array]:
            rows = {name: sides.get(side) for name, sides in (gathered or {}).items()}
            return [embeds[name](cells[name], rows.get(name)) for name in embeds if name in cells]

        vectors, attention = jnp.stack(embed("candidates", batch.impressions.fields), axis=1), None
        if config.encoder == "joint" and batch.timelines.fields:
            events, mask = self._related(functools.reduce(jnp.add, embed("events", batch.timelines.fields)), batch)
            intent, attention = JointEncoder(config, name="encoder")(vectors.sum(axis=1), events, mask)
            vectors = jnp.concatenate([vectors, intent], axis=1)

        if seeds is not None and config.dropout:
            vectors = dropout(vectors, config.dropout, seeds)

        # Without a parent, the experts are adopted by the mixture and named there.
        experts = tuple(expert_kind(kind).from_config(config).clone(parent=None) for kind in config.experts)
        mixture = HeteroMMoE(experts, len(self.tasks), config.expert_width, config.tower, name="mixture")
        logits, gates = mixture(vectors.astype(config.dtype))
        return Output(logits, gates, attention) if explain else Output(logits)

    @nn.nowrap
    def _related(self, events: Float[Array, "T N D"], batch: Batch) -> tuple[Float[Array, "B N D"], Array]:
        """Each impression's own view of its timeline, and the mask of the events that it may see."""
        timelines, impressions, width = batch.timelines, batch.impressions, events.shape[-1]
        position = impressions.cutoff[:, None] - 1 - jnp.arange(events.shape[1])[None]
        age = seconds_between(timelines.time[impressions.timeline], impressions.time)
        tokens = events[impressions.timeline] + Recency(width, name="recency")(position, age)
        flags = [
            match_flag(field.kind, timelines.fields[field.name][impressions.timeline], impressions.fields[field.name])
            for field in self.fields
            if field.on_event and field.on_candidate and self.config.match_flags
        ]
        if flags:
            tokens += Linear(width, use_bias=False, name="matches")(jnp.stack(flags, axis=-1))
        return tokens, position >= 0

    @nn.nowrap
    def large_tables(self) -> dict[str, str]:
        """Where in the parameters the tables are that deserve sparse updates, by field."""
        return {f.name: f"field_{i}/ids/table" for i, f in enumerate(self.fields) if is_large(f)}
