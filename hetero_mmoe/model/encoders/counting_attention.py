"""Attention of candidates to events, with their relations in the logits, and with heads that count.

For head h, row r and an earlier event n, the weight is p = exp(s), with

    s = sum_f w[h, f] (match_f[r, n] - 1) + a[h] log(age[r, n]) + b[h] log(distance[r, n])   [+ q_h(r) . k_h(n)]

Nothing of a row goes into an event's token, so all rows of a timeline read the same ones. There are two kinds of head:

- *Content heads* have the term in brackets, and return the weighted mean of the tokens, as attention usually does.
- *Counting heads* return the log of sum_n p, and the weighted mean of the events' outcomes. Each starts on one field,
  or on none, so at the first step it counts the events that share the candidate's value there. One head of each pair
  starts by counting all events alike, and the other by favouring the recent ones.

The weights are not normalised until the end. So sums over parts of a history add up to that over the whole.

In the shapes, G is the tiles, and R the rows of a tile. H is the content heads, C the counting heads, and E the
width of an outcome.
"""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from hetero_mmoe.batch import Field
from hetero_mmoe.config import ModelConfig
from hetero_mmoe.model.attention import make_identity_init
from hetero_mmoe.model.cpu_layers import Linear, materialise, matmul
from hetero_mmoe.model.encoders.inputs import Candidates
from hetero_mmoe.model.encoders.window import EventWindow
from hetero_mmoe.model.relation import match_flag, seconds_between

OUTCOME_WIDTH = 7  # with the weights' own sum, a counting head has 8 columns
_MATCH_WEIGHT = 10.0  # at the start, so that one match outweighs 20,000 other events
_MATCH_SPEED = 4.0  # these weights have far to go, so they move so many times as fast as others
_RECENT_SLOPE = -0.5  # at the start, of the heads that favour recent events
_TYPICAL_LOG_AGE = 11.0  # in seconds, which makes 17 hours
_TYPICAL_LOG_DISTANCE = 3.0
_LARGEST_LOGIT = 30.0  # so that no sum overflows
_HIDDEN_LOGIT = -1e9
_EMPTY_COUNT = 0.1  # is added to a sum before its log is taken
_COUNT_VECTORS = 2


class Queries(NamedTuple):
    vectors: Float[Array, "*rows H D"]  # with the keys' projection absorbed
    cells: dict[str, Shaped[Array, "..."]]  # of the fields that can match
    time: Int[Array, "*#rows 2"]  # rows may share these two
    cutoff: Int[Array, "*#rows"]


class Sums(NamedTuple):
    """For each head, sum_n p, and then sum_n p v."""

    tokens: Float[Array, "*rows H one_and_D"]
    outcomes: Float[Array, "*rows C one_and_E"]


class CountingAttention(nn.Module):
    """Its events are an `EventWindow`, whose `tokens` have the D columns of a token, and then the E of an outcome.

    Attributes:
        config: It reads `width`, `heads`, `window`, `ffn`, `null_slot` and `recency`.
        fields: Those whose matches are in the logits.
    """

    config: ModelConfig
    fields: tuple[Field, ...]

    def setup(self) -> None:
        config = self.config
        # The parameter is the change since the start, so that weight decay pulls the weights back to there.
        start = self._list_initial_weights()
        speed = np.where(np.arange(start.shape[1]) < len(self.fields), _MATCH_SPEED, 1.0)[None]
        change = self.param("relations", nn.initializers.zeros, start.shape) if start.size else 0
        self.relation_weights = jnp.asarray(start + speed * change)

        # Without match flags, only a sharp dot product can find the events that equal the candidate.
        sharpness = 0.5 if self.fields else 1.5
        shape = (config.width, config.heads, config.width // config.heads)
        self.query = self.param("query", make_identity_init(sharpness), shape)
        self.key = self.param("key", make_identity_init(sharpness), shape)
        self.value = self.param("value", make_identity_init(0.3), shape)
        self.norm = nn.RMSNorm()
        self.up = Linear(config.ffn)
        self.down = Linear(_COUNT_VECTORS * config.width, kernel_init=nn.initializers.normal(0.01))

    def make_queries(self, candidates: Candidates) -> Queries:
        scale = self.query.shape[-1] ** -0.5
        vectors = scale * jnp.einsum("be,ehc,dhc->bhd", self.norm(candidates.summed), self.query, self.key)
        cells = {field.name: candidates.cells[field.name] for field in self.fields}
        return Queries(vectors, cells, candidates.time, candidates.cutoff)

    @nn.nowrap
    def weigh_events(
        self, queries: Queries, events: EventWindow
    ) -> tuple[Float[Array, "G H R N"], Float[Array, "G C R N"]]:
        """Returns p for both kinds of head. It is zero for the events that a row may not see, or that are too early."""
        config = self.config
        tiles, rows = queries.vectors.shape[:2]
        length = events.time.shape[1]
        # The logits are a matrix product of the relations, so their gradient is one too. The last relation hides.
        weights = jnp.pad(self.relation_weights, ((0, 0), (0, 1)), constant_values=1)
        relations = self._relate(queries, events).reshape(tiles, -1, rows * length)

        def weigh_relations(of_heads: Float[Array, "heads relations"]) -> Float[Array, "G heads R N"]:
            logits = matmul(jnp.broadcast_to(of_heads, (tiles, *of_heads.shape)), relations)
            return materialise(logits.reshape(tiles, -1, rows, length))

        vectors = queries.vectors.swapaxes(1, 2).reshape(tiles, -1, config.width)
        products = matmul(vectors, events.tokens[..., : config.width].mT).reshape(tiles, -1, rows, length)
        return _exp(weigh_relations(weights[: config.heads]) + products), _exp(weigh_relations(weights[config.heads :]))

    @nn.nowrap
    def sum_events(self, queries: Queries, events: EventWindow) -> Sums:
        """Takes G tiles of R queries, and the events of each tile."""
        content_weights, counting_weights = self.weigh_events(queries, events)
        tokens, outcomes = jnp.split(events.tokens, [self.config.width], axis=-1)
        return Sums(_sum_weighted(content_weights, tokens), _sum_weighted(counting_weights, outcomes))

    def describe(self, sums: Sums, candidates: Candidates) -> Float[Array, "B intents D"]:
        """Returns the intent: what the content heads read, its product with the candidate, and the counts' vectors."""
        rows = len(sums.tokens)
        summary = jnp.einsum("bhd,dhc->bhc", self._average(sums.tokens), self.value).reshape(rows, 1, -1)

        log_counts = jnp.log(_EMPTY_COUNT + sums.outcomes[..., :1])
        features = jnp.concatenate([log_counts / 4, self._average(sums.outcomes)], axis=-1).reshape(rows, -1)
        count_vectors = self.down(nn.relu(self.up(features))).reshape(rows, _COUNT_VECTORS, -1)
        return jnp.concatenate([summary, 3 * summary * candidates.summed[:, None], count_vectors], axis=1)

    @property
    def null_weight(self) -> float:
        """That of the null slot, which is like one event with no value. Without one, it only avoids 0 / 0."""
        return 1.0 if self.config.null_slot else 1e-9

    @nn.nowrap
    def _average(self, sums: Float[Array, "B heads one_and_V"]) -> Float[Array, "B heads _"]:
        return sums[..., 1:] / (self.null_weight + sums[..., :1])

    @nn.nowrap
    def _list_initial_weights(self) -> Float[np.ndarray, "heads relations"]:
        """Returns w, a and b for each head, the content heads first."""
        count = len(self.fields)
        matches = np.vstack([np.zeros((self.config.heads, count)), _MATCH_WEIGHT * np.eye(count + 1, count)])
        if not self.config.recency:
            return matches
        slopes = np.zeros((len(matches), 2))
        slopes[1 : self.config.heads : 2, 1] = _RECENT_SLOPE  # every other content head, by distance
        lasting = np.hstack([matches, slopes])
        recent = lasting[self.config.heads :].copy()
        recent[:, count] = _RECENT_SLOPE  # by age
        return np.vstack([lasting, recent])

    @nn.nowrap
    def _relate(self, queries: Queries, events: EventWindow) -> Float[Array, "G relations R N"]:
        relations = []
        for field in self.fields:
            flag_tile = jax.vmap(lambda cells, rows, kind=field.kind: match_flag(kind, cells[None], rows))
            relations.append(flag_tile(events.cells[field.name], queries.cells[field.name]) - 1)

        distance = queries.cutoff[:, :, None] - jnp.arange(events.time.shape[1])[None, None]  # 1 for the latest
        if self.config.recency:
            # With each half of the times in one piece, the loop over the events is vectorised.
            event_times = jax.lax.optimization_barrier(events.time.mT).mT
            age = seconds_between(event_times[:, None], queries.time[:, :, None])
            relations.append(jnp.log(1 + age) - _TYPICAL_LOG_AGE)
            relations.append(jnp.log(jnp.maximum(distance, 1.0)) - _TYPICAL_LOG_DISTANCE)

        is_visible = (distance > 0) & (distance <= self.config.window) & events.mask[:, None]
        relations.append(jnp.where(is_visible, 0.0, _HIDDEN_LOGIT))
        relations[len(self.fields) :] = jax.lax.optimization_barrier(relations[len(self.fields) :])  # once, if shared
        shape = (*queries.vectors.shape[:2], events.time.shape[1])
        return jax.lax.optimization_barrier(jnp.stack([jnp.broadcast_to(array, shape) for array in relations], axis=1))


def _exp(logits: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Returns exp(min(logits, 30)). Its gradient ignores the limit, which saves a pass over the logits."""
    excess = jnp.maximum(logits - _LARGEST_LOGIT, 0)
    return jnp.exp(logits - jax.lax.stop_gradient(excess))


def _sum_weighted(
    weights: Float[Array, "G heads R N"], values: Float[Array, "G N V"]
) -> Float[Array, "G R heads one_and_V"]:
    """The barriers keep the events as the last axis of both factors, so that no gradient needs a transposed copy."""
    tiles, heads, rows, length = weights.shape
    ones_and_values = jax.lax.optimization_barrier(jnp.pad(values.mT, ((0, 0), (1, 0), (0, 0)), constant_values=1))
    sums = jax.lax.optimization_barrier(jnp.einsum("gvn,gqn->gvq", ones_and_values, weights.reshape(tiles, -1, length)))
    return sums.reshape(tiles, -1, heads, rows).transpose(0, 3, 2, 1)
