"""A Flax model as the plain functions that an `Engine` calls. Their first argument is the weights, as a list."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict
from jaxtyping import Array, Float, Int

from hetero_mmoe.batch import Batch, Impressions, Timelines
from hetero_mmoe.model import quadratic
from hetero_mmoe.model.ranker import Ranker
from hetero_mmoe.next_item.model import Recommender, next_item_scores
from hetero_mmoe.serving.engine import COUNTS, Cells, MemoryArrays

Weights = Sequence[jax.Array]


class ModelFunctions:
    """What both kinds of model have: a memory that events advance, if the model `streams`.

    `paths` name the weights, in order. `no_events` has a blank cell for each field of the events that are read.
    """

    def __init__(self, model: Any, paths: Sequence[str], no_events: Cells, streams: bool) -> None:
        self.model = model
        self.paths = tuple(paths)
        self.no_events = no_events
        self.streams = streams
        memory = model.blank_memory(_batch_of_one(Timelines(no_events, np.zeros((1, 2))))) if streams else ()
        arrays, self._structure = jax.tree.flatten(memory)
        self.blank: MemoryArrays = tuple(map(np.asarray, arrays))

    def advance(
        self, weights: Weights, memory: Any, fields: Cells, times: Int[Array, "events 2"], count: Int[Array, ""]
    ) -> tuple[jax.Array, ...]:
        timelines = _batch_of_one(Timelines(fields, times))
        later = self._bind(weights).remember(timelines, jnp.zeros(1, jnp.int32), count[None], self._memory(memory))
        return tuple(jax.tree.leaves(later))

    def _bind(self, weights: Weights) -> Any:
        return self.model.bind({"params": unflatten_dict(dict(zip(self.paths, weights, strict=True)), sep="/")})

    def _memory(self, arrays: Any) -> Any:
        return jax.tree.unflatten(self._structure, arrays)


class RankerFunctions(ModelFunctions):
    def __init__(self, model: Ranker, paths: Sequence[str], no_events: Cells) -> None:
        super().__init__(model, paths, no_events, streams=bool(no_events) and model.config.keeps_state)
        self.reads_timeline = bool(no_events) and not self.streams

    def score(
        self, weights: Weights, past: Any, fields: Cells, time: Int[Array, " 2"]
    ) -> Float[Array, "candidates tasks"]:
        """Mapped over the candidates, so that whatever does not depend on them is computed once."""
        cells, times, count = past if self.reads_timeline else ({}, np.zeros((0, 2), np.int32), 0)
        memory = self._memory(past) if self.streams else None

        def score_one(candidate: Any) -> jax.Array:
            impression = Impressions(candidate, time, jnp.int32(0), count, candidate.get(COUNTS))
            batch = _batch_of_one(Batch(Timelines(cells, times), impression))
            model = self._bind(weights)
            return model.predict(model.encode(batch, model.embed(batch), memory)).logits[0]

        with quadratic.portable():
            return jax.vmap(score_one)(fields)


class NextItemFunctions(ModelFunctions):
    def __init__(self, model: Recommender, paths: Sequence[str], no_events: Cells) -> None:
        super().__init__(model, paths, no_events, streams=True)

    def user_vector(self, weights: Weights, past: Any) -> Float[Array, "1 width"]:
        memory = self._memory(past)
        return self._bind(weights).users(memory.tokens, memory.time)

    def item_vectors(self, weights: Weights, fields: Cells) -> Float[Array, "items width"]:
        return self._bind(weights).items(fields)

    def score(self, weights: Weights, past: Any, fields: Cells, _: jax.Array) -> Float[Array, "candidates 2"]:
        """Returns the scores that a ranker reads."""
        model = self._bind(weights)
        anchors = model.variables["params"]["anchors"]
        return next_item_scores(self.user_vector(weights, past), model.items(fields), anchors)


def _batch_of_one(tree: Any) -> Any:
    return jax.tree.map(lambda x: jnp.asarray(x)[None], tree)
