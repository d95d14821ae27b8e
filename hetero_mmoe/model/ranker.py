"""The whole model: fields -> target-aware encoder -> mixture of experts -> a logit for each task."""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

from hetero_mmoe.batch import Batch, Field, Impressions, Task, Timelines
from hetero_mmoe.config import ModelConfig
from hetero_mmoe.model.counts import CountEmbed
from hetero_mmoe.model.dropout import dropout
from hetero_mmoe.model.encoder import JointEncoder
from hetero_mmoe.model.experts import Expert, expert_kind
from hetero_mmoe.model.fields import FieldEmbed, LevelEmbed, table_size
from hetero_mmoe.model.fm import FactorisationMachine
from hetero_mmoe.model.linear import Linear
from hetero_mmoe.model.mixture import HeteroMMoE, Ple
from hetero_mmoe.model.pooling import DinEncoder, MeanEncoder
from hetero_mmoe.model.relation import Recency, match_flag, seconds_between
from hetero_mmoe.model.streaming import Memory, StreamingEncoder, blank_memory
from hetero_mmoe.model.window_aggregates import AggregateEmbed, window_aggregates

Gathered = dict[str, dict[str, Array]]
"""Table rows by field, and under it by "events" and "candidates". See `MultiHashEmbed`."""
_ENCODERS = {"joint": JointEncoder, "streaming": StreamingEncoder, "din": DinEncoder, "mean": MeanEncoder}


class Output(NamedTuple):
    """The logit of a task that is given another is that of its conditional probability."""

    logits: Float[Array, "B tasks"]
    gates: Float[Array, "B tasks E"] | None = None
    attention: Float[Array, "B H N"] | None = None  # for `streaming`, N is the window


class Ranker(nn.Module):
    fields: tuple[Field, ...]
    tasks: tuple[Task, ...]
    config: ModelConfig = ModelConfig()

    def setup(self) -> None:
        for i, field in enumerate(self.fields):
            setattr(self, f"field_{i}", FieldEmbed(field, self.config.width, self.config.embedding))
        if self.config.encoder != "none":
            self.encoder: Any = _ENCODERS[self.config.encoder](self.config)

    @nn.compact
    def __call__(
        self,
        batch: Batch,
        *,
        explain: bool = False,
        seeds: UInt32[Array, " B"] | None = None,
        gathered: Gathered | None = None,
        memory: Memory | None = None,
    ) -> Output:
        """With `explain`, the gate weights and the attention to each event come back too.

        For training, `seeds` are random numbers that switch dropout on. A streaming model may be
        given each impression's `memory`, and then does not read the timelines.
        """
        config, (timelines, impressions) = self.config, jax.tree.map(jnp.asarray, batch)
        vectors = self._candidates(impressions, gathered)
        candidate = vectors.sum(axis=1) if config.target_aware else jnp.zeros_like(vectors[:, 0])
        if config.aggregates and impressions.counts is not None:
            vectors = jnp.concatenate([vectors, CountEmbed(config.width, name="counts")(impressions.counts)], axis=1)
        parts, attention, own = [vectors], None, None
        if config.encoder == "streaming" and (memory or timelines.fields):
            memory = memory or self.remember(timelines, impressions.timeline, impressions.cutoff, None, gathered)
            own, mask = Timelines(memory.cells, memory.time), memory.mask
            position = jnp.broadcast_to(jnp.arange(config.window)[None, ::-1], mask.shape)
            window = self._related(memory.tokens, own, position, impressions)
            intent, attention = self.encoder(candidate, impressions.time, memory, window)
            parts.append(intent)
        elif timelines.fields:
            own = jax.tree.map(lambda x: x[impressions.timeline], timelines)
            position = impressions.cutoff[:, None] - 1 - jnp.arange(timelines.time.shape[1])[None]
            mask = position >= 0
            if config.encoder != "none":
                tokens = self._events(timelines, gathered)[impressions.timeline]
                intent, attention = self.encoder(candidate, self._related(tokens, own, position, impressions), mask)
                parts.append(intent)
        if config.window_aggregates and own:
            features = window_aggregates(self.fields, own, mask, impressions)
            parts.append(AggregateEmbed(config.width, name="aggregates")(features))

        vectors = jnp.concatenate(parts, axis=1)
        if seeds is not None and config.dropout:
            vectors = dropout(vectors, config.dropout, seeds)
        logits, gates = self._mixture()(vectors.astype(config.dtype))
        large = [i for i, field in enumerate(f for f in self.fields if f.on_candidate) if field.is_large]
        if config.fm and len(large) > 1:
            logits += FactorisationMachine(len(self.tasks), name="fm")(vectors[:, jnp.array(large)])
        return Output(logits, gates, attention) if explain else Output(logits)

    def remember(
        self,
        timelines: Timelines,
        timeline: Int[Array, " B"],
        cutoff: Int[Array, " B"],
        earlier: Memory | None = None,
        gathered: Gathered | None = None,
    ) -> Memory:
        """A streaming model's memories of `timelines` at B cuts. They go on from `earlier`, one for each timeline."""
        earlier, events = earlier or self.blank_memory(timelines), self._events(timelines, gathered)
        return self.encoder.remember(earlier, events, timelines.time, self._kept(timelines), timeline, cutoff)

    @nn.nowrap
    def blank_memory(self, timelines: Timelines) -> Memory:
        return blank_memory(self.config, timelines.time.shape[0], self._kept(timelines))

    @nn.nowrap
    def _embedded(self, side: str, cells: dict[str, Array], gathered: Gathered | None) -> dict[str, Array]:
        return {
            field.name: getattr(self, f"field_{i}")(cells[field.name], (gathered or {}).get(field.name, {}).get(side))
            for i, field in enumerate(self.fields)
            if field.name in cells
        }

    @nn.nowrap
    def _candidates(self, impressions: Impressions, gathered: Gathered | None) -> Float[Array, "B F D"]:
        vectors = self._embedded("candidates", impressions.fields, gathered)
        for i, field in enumerate(self.fields):
            if field.levels:
                embed = LevelEmbed(field.levels, self.config.width, name=f"levels_{i}")
                vectors[field.name] += embed(impressions.fields[field.name])
        return jnp.stack(list(vectors.values()), axis=1)

    @nn.nowrap
    def _events(self, timelines: Timelines, gathered: Gathered | None) -> Float[Array, "T N D"]:
        return functools.reduce(jnp.add, self._embedded("events", timelines.fields, gathered).values())

    @nn.nowrap
    def _matched(self, timelines: Timelines) -> dict[str, Array]:
        """The events' cells that get a match flag."""
        flagged = self.config.match_flags and self.config.target_aware
        return {f.name: timelines.fields[f.name] for f in self.fields if flagged and f.on_event and f.on_candidate}

    @nn.nowrap
    def _kept(self, timelines: Timelines) -> dict[str, Array]:
        """The events' cells that a memory keeps."""
        return timelines.fields if self.config.window_aggregates else self._matched(timelines)

    @nn.nowrap
    def _related(
        self, tokens: Float[Array, "B N D"], events: Timelines, position: Int[Array, "B N"], impressions: Impressions
    ) -> Float[Array, "B N D"]:
        """Each impression's own events, with how they stand to its candidate."""
        width, kinds = self.config.width, {field.name: field.kind for field in self.fields}
        if self.config.recency:
            tokens += Recency(width, name="recency")(position, seconds_between(events.time, impressions.time[:, None]))
        flags = [match_flag(kinds[name], x, impressions.fields[name]) for name, x in self._matched(events).items()]
        if flags:
            tokens += Linear(width, use_bias=False, name="matches")(jnp.stack(flags, axis=-1))
        return tokens

    @nn.nowrap
    def _mixture(self) -> nn.Module:
        config = self.config

        def experts(kinds: tuple[str, ...]) -> tuple[Expert, ...]:
            """Without a parent, they are adopted by the mixture and named there."""
            return tuple(expert_kind(kind).from_config(config).clone(parent=None) for kind in kinds)

        sizes = len(self.tasks), config.expert_width, config.tower
        if config.mixture == "ple":
            return Ple(experts(config.experts), experts(config.ple.own), *sizes, config.ple.levels, name="mixture")
        return HeteroMMoE(experts(config.experts), *sizes, config.mixture, name="mixture")

    @nn.nowrap
    def large_tables(self) -> dict[str, str]:
        """Where in the parameters the tables are that deserve sparse updates, by field."""
        return {f.name: f"field_{i}/ids/table" for i, f in enumerate(self.fields) if f.is_large}

    @nn.nowrap
    def buckets(self) -> dict[str, int]:
        """The number of rows of each of the large tables, by field."""
        return {f.name: table_size(f, self.config.embedding) for f in self.fields if f.is_large}
