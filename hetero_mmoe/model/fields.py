"""Turns the cells of a field, whatever its kind, into vectors of the model's width."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Shaped, UInt32

from hetero_mmoe.batch import Field
from hetero_mmoe.config import EmbeddingConfig
from hetero_mmoe.model.cpu_layers import Linear
from hetero_mmoe.model.embedding import INITIAL_SCALE, MultiHashEmbed, VocabularyEmbed

_NUMBER_PIECES = 16
_ROUNDING = 1e-7  # of a float32 in [0, 1]
_UNFITTED_BUCKETS = 2**15  # for a Field that was written by hand
_initial = nn.initializers.normal(INITIAL_SCALE)


class FieldEmbed(nn.Module):
    """Candidates and events go through the same instance, so they share the field's parameters."""

    field: Field
    width: int
    embedding: EmbeddingConfig

    def setup(self) -> None:
        config, columns = self.embedding, self.field.columns or self.width
        buckets = table_size(self.field, config)
        if config.vocabulary and self.field.is_large:
            self.ids: VocabularyEmbed | MultiHashEmbed = VocabularyEmbed(buckets, columns)
        elif self.field.kind in ("id", "ids"):
            self.ids = MultiHashEmbed(buckets, columns, config.hashes, config.combiner)

    @nn.compact
    def __call__(
        self, cells: Shaped[ArrayLike, "..."], rows: Float[Array, "... k columns"] | None = None
    ) -> Float[Array, "... width"]:
        """Returns each cell's vector. Those of ids are made of their `rows`, which are looked up unless given."""
        cells, kind = jnp.asarray(cells), self.field.kind
        if kind == "index":
            table = self.param("table", _initial, (self.field.size, self.width))
            return jnp.take(table, cells, axis=0, mode="clip")
        if kind in ("number", "vector"):
            known = jnp.isfinite(cells)[..., None] if kind == "number" else jnp.isfinite(cells)
            values = ramps(cells, _NUMBER_PIECES) if kind == "number" else cells / self.field.size**0.5
            inputs = jnp.concatenate([jnp.where(known, values, 0), ~known[..., :1]], axis=-1)
            return Linear(self.width, kernel_init=_initial, name="project")(inputs)

        vectors = self.ids.combine(self.ids.look_up(cells) if rows is None else rows)
        if kind == "ids":
            counted = is_present(cells).at[..., 0].set(True)[..., None]  # an empty cell counts as one missing id
            vectors = (vectors * counted).sum(axis=-2) / counted.sum(axis=-2)
        return vectors if vectors.shape[-1] == self.width else Linear(self.width, use_bias=False, name="widen")(vectors)


class LevelEmbed(nn.Module):
    """A vector for each of a number's commonest exact values, and zero for any other."""

    levels: tuple[float, ...]
    width: int

    @nn.compact
    def __call__(self, cells: Float[Array, " B"]) -> Float[Array, "B width"]:
        is_level = jnp.abs(cells[:, None] - jnp.array([self.levels])) < _ROUNDING
        return Linear(self.width, use_bias=False, kernel_init=nn.initializers.zeros, name="project")(is_level * 1.0)


def table_size(field: Field, config: EmbeddingConfig) -> int:
    """Returns the rows of a field's table. A small field gets 16 for each id, so that hardly any collide."""
    buckets = field.buckets or config.buckets or _UNFITTED_BUCKETS
    return buckets if field.is_large else min(buckets, max(16 * field.size, 256))


def is_present(ids: UInt32[Array, "*shape 2"]) -> Bool[Array, "*shape"]:
    return (ids[..., 0] | ids[..., 1]) != 0


def ramps(x: Float[Array, "*shape"], pieces: int) -> Float[Array, "*shape pieces"]:
    """Ramp i rises from -1/2 to 1/2 across the i-th piece of [0, 1]. Their sums are piecewise linear in x."""
    starts = jnp.arange(pieces, dtype=jnp.float32).reshape(*(1,) * x.ndim, pieces)
    return jnp.clip(x[..., None] * pieces - starts, 0, 1) - 0.5
