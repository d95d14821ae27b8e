"""The whole model: fields -> target-aware encoder -> mixture of experts -> a logit for each task."""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

from hetero_mmoe.batch import Batch, Field, Impressions, Timelines
from hetero_mmoe.model.counts import CountEmbed
from hetero_mmoe.model.cpu_layers import Linear
from hetero_mmoe.model.dropout import dropout
from hetero_mmoe.model.encoders.streaming import Memory, blank_memory
from hetero_mmoe.model.experts import Expert
from hetero_mmoe.model.fields import FieldModel, LevelTable, Rows, level_vectors, stacked_by_name
from hetero_mmoe.model.fm import FactorisationMachine
from hetero_mmoe.model.kinds import build
from hetero_mmoe.model.mixture import HeteroMMoE, Ple, Stem
from hetero_mmoe.model.relation import Recency, match_flag, seconds_between
from hetero_mmoe.model.window_aggregates import AggregateEmbed, window_aggregates


class Embedded(NamedTuple):
    candidates: Float[Array, "B F D"]  # a vector for each field
    events: Float[Array, "T N D"] | None  # the sum of each event's fields; None where no encoder reads them


class Encoded(NamedTuple):
    vectors: Float[Array, "B V D"]  # the candidate's fields, then what is known of the history
    attention: Float[Array, "B H N"] | None


class Output(NamedTuple):
    """The logit of a task that is given another is that of its conditional probability."""

    logits: Float[Array, "B tasks"]
    gates: Float[Array, "B tasks E"] | None = None
    attention: Float[Array, "B H N"] | None = None  # for an encoder that keeps a state, N is the window


class Ranker(FieldModel):
    """Embeds a batch, encodes each impression's history, and predicts a logit for each task.

    Attributes:
        fields: The inputs, in the order of their vectors.
        tasks: The outputs, in the order of the logits.
        config: The sizes, and the kinds of encoder, attention and expert.

    Example:
        >>> from hetero_mmoe.batch import Field, Task
        >>> from hetero_mmoe.config import ModelConfig
        >>> model = Ranker((Field("price", "number"),), (Task("click"),), ModelConfig(encoder="none"))
        >>> zeros = jnp.zeros(3, jnp.int32)
        >>> ads = Impressions({"price": jnp.array([0.1, 0.5, 0.9])}, jnp.zeros((3, 2), jnp.int32), zeros, zeros)
        >>> batch = Batch(Timelines({}, jnp.zeros((1, 0, 2), jnp.int32)), ads)
        >>> model.init_with_output(jax.random.key(0), batch)[0].logits.shape
        (3, 1)
    """

    def setup(self) -> None:
        config, width = self.config, self.config.width
        self.set_up_fields()
        for i, field in enumerate(self.fields):
            if field.levels:
                setattr(self, f"levels_{i}", LevelTable(len(field.levels), width))
        if config.encoder != "none":
            self.encoder: Any = build("encoder", config.encoder, config)
        self.recency, self.matches = Recency(width), Linear(width, use_bias=False)
        self.counts, self.aggregates = CountEmbed(width), AggregateEmbed(width)
        self.mixture, self.fm = self._mixture(), FactorisationMachine(len(self.tasks))

    def __call__(self, batch: Batch, *, explain: bool = False, seeds: UInt32[Array, " B"] | None = None) -> Output:
        """Returns the logits and, with `explain`, the gate weights and the attention to each event.

        For training, `seeds` are random numbers that switch dropout on.
        """
        output = self.predict(self.encode(batch, self.embed(batch)), seeds)
        return output if explain else Output(output.logits)

    def embed(self, batch: Batch, rows: Rows | None = None) -> Embedded:
        """Returns the vectors of the candidates and the events. Given their `rows`, it reads no large table."""
        cells = batch.impressions.fields
        vectors = self.field_vectors("candidates", cells, rows or {})
        if exact := {field.name: (i, field.levels) for i, field in enumerate(self.fields) if field.levels}:
            tables = jnp.concatenate([getattr(self, f"levels_{i}")() for i, _ in exact.values()])
            added = level_vectors(stacked_by_name(cells, list(exact)), [own for _, own in exact.values()], tables)
            vectors |= zip(exact, jnp.unstack(jnp.stack([vectors[name] for name in exact]) + added), strict=True)
        hosts = [field.name for field in self._own_fields if field.on_candidate]
        for i, field in enumerate(field for field in self.fields if field.is_added and field.on_candidate):
            vectors[hosts[-1 - i % len(hosts)]] += vectors.pop(field.name)
        return Embedded(jnp.stack(list(vectors.values())).swapaxes(0, 1), self.embed_events(batch.timelines, rows))

    def embed_events(self, timelines: Timelines, rows: Rows | None = None) -> Float[Array, "T N D"] | None:
        if self.config.encoder == "none" or not timelines.fields:
            return None
        return functools.reduce(jnp.add, self.field_vectors("events", timelines.fields, rows or {}).values())

    def encode(self, batch: Batch, embedded: Embedded, memory: Memory | None = None) -> Encoded:
        """Returns the experts' input. A model that keeps a state may be given each impression's `memory`."""
        config, (timelines, impressions) = self.config, jax.tree.map(jnp.asarray, batch)
        parts, attention, own = [embedded.candidates], None, None
        candidate = parts[0].sum(axis=1) if config.target_aware else jnp.zeros_like(parts[0][:, 0])
        if config.aggregates and impressions.counts is not None:
            parts.append(self.counts(impressions.counts))
        if config.keeps_state and (memory or timelines.fields):
            memory = memory or self.remember(timelines, impressions.timeline, impressions.cutoff, None, embedded.events)
            own, mask = Timelines(memory.cells, memory.time), memory.mask
            position = jnp.broadcast_to(jnp.arange(config.window)[None, ::-1], mask.shape)
            window = self._related(memory.tokens, own, position, impressions)
            intent, attention = self.encoder(candidate, impressions.time, memory, window)
            parts.append(intent)
        elif timelines.fields:
            own = jax.tree.map(lambda x: x[impressions.timeline], timelines)
            position = impressions.cutoff[:, None] - 1 - jnp.arange(timelines.time.shape[1])[None]
            mask = position >= 0
            if embedded.events is not None:
                tokens = self._related(embedded.events[impressions.timeline], own, position, impressions)
                intent, attention = self.encoder(candidate, tokens, mask)
                parts.append(intent)
        if config.window_aggregates and own:
            parts.append(self.aggregates(window_aggregates(self._own_fields, own, mask, impressions)))
        return Encoded(jnp.concatenate(parts, axis=1), attention)

    def predict(self, encoded: Encoded, seeds: UInt32[Array, " B"] | None = None) -> Output:
        config, vectors = self.config, encoded.vectors
        if seeds is not None and config.dropout:
            vectors = dropout(vectors, config.dropout, seeds)
        logits, gates = self.mixture(vectors.astype(config.dtype))
        large = [i for i, field in enumerate(f for f in self._own_fields if f.on_candidate) if field.is_large]
        if config.fm and len(large) > 1:
            logits += self.fm(vectors[:, jnp.array(large)])
        return Output(logits, gates, encoded.attention)

    def remember(
        self,
        timelines: Timelines,
        timeline: Int[Array, " B"],
        cutoff: Int[Array, " B"],
        earlier: Memory | None = None,
        events: Float[Array, "T N D"] | None = None,
    ) -> Memory:
        """Returns the memories of `timelines` at B cuts. They go on from `earlier`, one for each timeline.

        `events` are the timelines' vectors, if they are embedded already.
        """
        earlier = earlier or self.blank_memory(timelines)
        events = self.embed_events(timelines) if events is None else events
        return self.encoder.remember(earlier, events, timelines.time, self._kept(timelines), timeline, cutoff)

    @nn.nowrap
    def blank_memory(self, timelines: Timelines) -> Memory:
        return blank_memory(self.config, timelines.time.shape[0], self._kept(timelines))

    @nn.nowrap
    def _matched(self, timelines: Timelines) -> dict[str, Array]:
        """The events' cells that get a match flag."""
        flagged = self.config.match_flags and self.config.target_aware
        return {f.name: timelines.fields[f.name] for f in self._own_fields if flagged and f.on_event and f.on_candidate}

    @property
    def _own_fields(self) -> tuple[Field, ...]:
        """The fields that the layers' shapes follow from. The vector of any other is added to one of theirs."""
        return tuple(field for field in self.fields if not field.is_added)

    @nn.nowrap
    def _kept(self, timelines: Timelines) -> dict[str, Array]:
        """The events' cells that a memory keeps."""
        return timelines.fields if self.config.window_aggregates else self._matched(timelines)

    @nn.nowrap
    def _related(
        self, tokens: Float[Array, "B N D"], events: Timelines, position: Int[Array, "B N"], impressions: Impressions
    ) -> Float[Array, "B N D"]:
        """Returns each impression's tokens with their positions, ages and matches to its candidate added."""
        kinds = {field.name: field.kind for field in self.fields}
        if self.config.recency:
            tokens += self.recency(position, seconds_between(events.time, impressions.time[:, None]))
        flags = [match_flag(kinds[name], x, impressions.fields[name]) for name, x in self._matched(events).items()]
        if flags:
            tokens += self.matches(jnp.stack(flags, axis=-1))
        return tokens

    @nn.nowrap
    def _mixture(self) -> nn.Module:
        config = self.config

        def experts(kinds: tuple[str, ...]) -> tuple[Expert, ...]:
            """Returns experts with no parent, so that the mixture adopts and names them."""
            return tuple(build("expert", kind, config, parent=None) for kind in kinds)

        sizes = len(self.tasks), config.expert_width, config.tower
        if config.mixture == "ple":
            return Ple(experts(config.experts), experts(config.ple.own), *sizes, config.ple.levels)
        if config.tables == "task":
            return Stem(experts(config.experts), *sizes)
        return HeteroMMoE(experts(config.experts), *sizes, config.mixture, own_tables=config.tables == "expert")

    @nn.nowrap
    def sides(self, batch: Batch) -> dict[str, dict[str, Array]]:
        events = {} if self.config.encoder == "none" else batch.timelines.fields
        return {"events": events, "candidates": batch.impressions.fields}
