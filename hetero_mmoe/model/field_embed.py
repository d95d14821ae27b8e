"""Turns the cells of one field, whatever its kind, into vectors of the model's width."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Shaped, UInt32

from hetero_mmoe.batch import Field
from hetero_mmoe.config import EmbeddingConfig
from hetero_mmoe.model.cpu_layers import Linear
from hetero_mmoe.model.embedding import INITIAL_SCALE, MultiHashEmbed, VocabularyEmbed

_NUMBER_PIECES = 16
_ROUNDING_ERROR = 1e-7  # of a float32 in [0, 1]
_UNFITTED_BUCKETS = 2**15  # for a Field that was written by hand
_initializer = nn.initializers.normal(INITIAL_SCALE)


class FieldEmbed(nn.Module):
    """Embeds one field. Candidates and events go through the same instance, so they share its parameters.

    Attributes:
        sums_ids: Whether a cell with several ids gets the sum of their vectors, in place of the mean.
    """

    field: Field
    width: int
    embedding: EmbeddingConfig
    sums_ids: bool = False

    def setup(self) -> None:
        config = self.embedding
        columns = self.field.columns or self.width
        buckets = count_table_rows(self.field, config)
        if config.vocabulary and self.field.is_large:
            self.ids: VocabularyEmbed | MultiHashEmbed = VocabularyEmbed(buckets, columns)
        elif self.field.kind in ("id", "ids"):
            self.ids = MultiHashEmbed(buckets, columns, config.hashes, config.combiner)

    def get_id_table(self) -> Float[Any, "buckets columns"]:
        return self.ids.get_table()

    @nn.compact
    def __call__(
        self, cells: Shaped[ArrayLike, "..."], table_rows: Float[Array, "... k columns"] | None = None
    ) -> Float[Array, "... width"]:
        """Returns each cell's vector. Those of ids are made of `table_rows`, which are looked up unless given."""
        cells = jnp.asarray(cells)
        match self.field.kind:
            case "index":
                table = self.param("table", _initializer, (self.field.size, self.width))
                return jnp.take(table, cells, axis=0, mode="clip")
            case "number":
                return self._project(encode_ramps(cells, _NUMBER_PIECES), jnp.isfinite(cells)[..., None])
            case "vector":
                return self._project(cells / self.field.size**0.5, jnp.isfinite(cells))
            case _:
                return self._embed_ids(cells, self.ids.look_up(cells) if table_rows is None else table_rows)

    @nn.nowrap
    def _project(self, values: Float[Array, "... V"], is_known: Bool[Array, "... #V"]) -> Float[Array, "... width"]:
        """A missing cell has zero values and an indicator, so it gets a vector of its own."""
        inputs = jnp.concatenate([jnp.where(is_known, values, 0), ~is_known[..., :1]], axis=-1)
        return Linear(self.width, kernel_init=_initializer, name="project")(inputs)

    @nn.nowrap
    def _embed_ids(self, ids: Array, table_rows: Float[Array, "... k columns"]) -> Float[Array, "... width"]:
        vectors = self.ids.combine(table_rows)
        if self.field.kind == "ids":
            is_counted = is_present(ids).at[..., 0].set(True)[..., None]  # an empty cell counts as one missing id
            vectors = (vectors * is_counted).sum(axis=-2)
            if not self.sums_ids:
                vectors /= is_counted.sum(axis=-2)
        if vectors.shape[-1] != self.width:  # the table is narrow, to fit the memory budget
            vectors = Linear(self.width, use_bias=False, name="widen")(vectors)
        return vectors


class LevelTable(nn.Module):
    """Holds a vector for each level of a number, that is, for each of its commonest exact values."""

    levels: int
    width: int

    @nn.compact
    def __call__(self) -> Float[Array, "levels width"]:
        return self.param("project", lambda _: {"kernel": jnp.zeros((self.levels, self.width))})["kernel"]


def embed_levels(
    cells: Float[Array, "F B"], levels: Sequence[Sequence[float]], tables: Float[Array, "all_levels D"]
) -> Float[Array, "F B D"]:
    """Returns the vector of each cell's level, or zero if it is at none. The F fields' `tables` are concatenated."""
    counts = np.array([len(field_levels) for field_levels in levels])
    is_level = np.arange(counts.max())[None] < counts[:, None]
    padded_levels = np.full(is_level.shape, np.nan, np.float32)
    padded_levels[is_level] = np.concatenate(levels)
    table_row = is_level.cumsum().reshape(is_level.shape) - 1
    one_hot = jnp.abs(cells[:, :, None] - padded_levels[:, None]) < _ROUNDING_ERROR
    return one_hot.astype(tables.dtype) @ tables[table_row]


def count_table_rows(field: Field, config: EmbeddingConfig) -> int:
    """Returns the number of rows of a field's table. A small field gets 16 for each id, so that hardly any collide."""
    buckets = field.buckets or config.buckets or _UNFITTED_BUCKETS
    return buckets if field.is_large else min(buckets, max(16 * field.size, 256))


def is_present(ids: UInt32[Array, "*shape 2"]) -> Bool[Array, "*shape"]:
    """Returns false for a missing id, which is all zeros."""
    return (ids[..., 0] | ids[..., 1]) != 0


def encode_ramps(x: Float[Array, "*shape"], pieces: int) -> Float[Array, "*shape pieces"]:
    """Returns a piecewise-linear encoding of x: ramp i rises from -1/2 to 1/2 across the i-th piece of [0, 1]."""
    starts = jnp.arange(pieces, dtype=jnp.float32)
    starts = jnp.expand_dims(starts, range(x.ndim))
    return jnp.clip(x[..., None] * pieces - starts, 0, 1) - 0.5
