"""Turns the cells of a field, whatever its kind, into vectors of the model's width."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Shaped, UInt32

from hetero_mmoe.batch import Field, Task
from hetero_mmoe.config import EmbeddingConfig, ModelConfig
from hetero_mmoe.model.cpu_layers import Linear
from hetero_mmoe.model.embedding import INITIAL_SCALE, MultiHashEmbed, VocabularyEmbed, rows_end_to_end
from hetero_mmoe.model.together import FEWEST, together

Rows = dict[str, dict[str, Array]]
"""What a batch looks up in the large tables: by field, and under it by "events" and "candidates"."""

_NUMBER_PIECES = 16
_ROUNDING = 1e-7  # of a float32 in [0, 1]
_UNFITTED_BUCKETS = 2**15  # for a Field that was written by hand
_initial = nn.initializers.normal(INITIAL_SCALE)


class FieldModel(nn.Module):
    """The base of the ranker and the recommender: their fields' embeddings, and where the large tables are."""

    fields: tuple[Field, ...]
    tasks: tuple[Task, ...]
    config: ModelConfig = ModelConfig()
    sums_ids: ClassVar[bool] = False  # of a cell that has several, in place of their mean

    def sides(self, batch: Any) -> dict[str, dict[str, Array]]:
        """Returns the cells that the model embeds, under "events" and "candidates"."""
        raise NotImplementedError

    @nn.nowrap
    def set_up_fields(self) -> None:
        for i, field in enumerate(self.fields):
            setattr(self, f"field_{i}", FieldEmbed(field, self.config.width, self.config.embedding, self.sums_ids))

    @nn.nowrap
    def field_vectors(self, side: str, cells: dict[str, ArrayLike], rows: Rows) -> dict[str, Array]:
        """Returns a vector for each cell, by field. Given their `rows`, it reads no large table."""
        embeds = {field.name: getattr(self, f"field_{i}") for i, field in enumerate(self.fields) if field.name in cells}
        given: dict[str, Any] = {name: rows.get(name, {}).get(side) for name in embeds}
        alike, vectors = dict[tuple, list[str]](), dict[str, Array]()
        for name, embed in embeds.items():
            field = embed.field
            size = field.is_large if field.kind in ("id", "ids") else field.size
            alike.setdefault((field.kind, size, field.columns, np.shape(cells[name]), given[name] is None), []).append(
                name
            )
        for names in alike.values():
            if len(names) < FEWEST:
                vectors |= {name: embeds[name](cells[name], given[name]) for name in names}
                continue
            own, stacked = [embeds[name] for name in names], stacked_by_name(cells, names)
            found = _looked_up(own, stacked) if given[names[0]] is None else jnp.stack([given[name] for name in names])
            vectors |= zip(names, jnp.unstack(together(own, stacked, found, without="ids")), strict=True)
        return {name: vectors[name] for name in embeds}

    @nn.nowrap
    def large_tables(self) -> dict[str, str]:
        """Returns the parameter paths of the tables that get sparse updates, by field."""
        return {f.name: f"field_{i}/ids/table" for i, f in enumerate(self.fields) if f.is_large}

    @nn.nowrap
    def look_ups(self, fields: Sequence[str], batch: Any) -> dict[str, Int[Array, "fields ..."]]:
        """Returns, by side, the rows that a batch reads in some fields' large tables, if those lie end to end."""
        sizes, config = [self.buckets()[field] for field in fields], self.config.embedding
        sides = {side: stacked_by_name(x, fields) for side, x in self.sides(batch).items() if fields[0] in x}
        return {side: rows_end_to_end(ids, sizes, config) for side, ids in sides.items()}

    @nn.nowrap
    def buckets(self) -> dict[str, int]:
        """Returns the number of rows of each of the large tables, by field."""
        return {f.name: table_size(f, self.config.embedding) for f in self.fields if f.is_large}


class FieldEmbed(nn.Module):
    """Candidates and events go through the same instance, so they share the field's parameters."""

    field: Field
    width: int
    embedding: EmbeddingConfig
    sums_ids: bool = False

    def setup(self) -> None:
        config, columns = self.embedding, self.field.columns or self.width
        buckets = table_size(self.field, config)
        if config.vocabulary and self.field.is_large:
            self.ids: VocabularyEmbed | MultiHashEmbed = VocabularyEmbed(buckets, columns)
        elif self.field.kind in ("id", "ids"):
            self.ids = MultiHashEmbed(buckets, columns, config.hashes, config.combiner)

    def own_table(self) -> Float[Any, "rows columns"]:
        return self.ids.all_rows()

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
            vectors = (vectors * counted).sum(axis=-2) / (1 if self.sums_ids else counted.sum(axis=-2))
        return vectors if vectors.shape[-1] == self.width else Linear(self.width, use_bias=False, name="widen")(vectors)


def _looked_up(embeds: Sequence[FieldEmbed], cells: Shaped[Array, "fields ..."]) -> Float[Array, "fields ..."] | None:
    """Returns the rows that like fields' ids pick, or None if they are not ids."""
    field, config = embeds[0].field, embeds[0].embedding
    if field.kind not in ("id", "ids"):
        return None
    tables = [embed.own_table() for embed in embeds]
    config = dataclasses.replace(config, vocabulary=config.vocabulary and field.is_large)
    rows = rows_end_to_end(cells, sizes := [len(table) for table in tables], config)
    if not field.is_large:
        return jnp.take(jnp.concatenate(tables), rows, axis=0, mode="clip")
    own = zip(tables, jnp.unstack(rows), np.cumsum(sizes) - sizes, strict=True)  # they are too large to be copied
    return jnp.stack([jnp.take(table, at - start, axis=0, mode="clip") for table, at, start in own])


def stacked_by_name(cells: Mapping[str, ArrayLike], names: Sequence[str]) -> Shaped[Array, "fields ..."]:
    """Returns the fields' cells. A step's inputs arrive stacked in the order of the alphabet, so only that is free."""
    stacked = jnp.stack([cells[name] for name in sorted(names)])
    return stacked if list(names) == sorted(names) else stacked[np.argsort(np.argsort(names))]


class LevelTable(nn.Module):
    """A vector for each of a number's commonest exact values."""

    levels: int
    width: int

    @nn.compact
    def __call__(self) -> Float[Array, "levels width"]:
        return self.param("project", lambda _: {"kernel": jnp.zeros((self.levels, self.width))})["kernel"]


def level_vectors(
    cells: Float[Array, "F B"], levels: Sequence[Sequence[float]], tables: Float[Array, "all_levels D"]
) -> Float[Array, "F B D"]:
    """Returns the vector of each cell's exact value, and zero for any other. The fields' `tables` lie end to end."""
    is_level = np.arange(max(map(len, levels)))[None] < np.array([[len(own)] for own in levels])
    values = np.full(is_level.shape, np.nan, np.float32)
    values[is_level] = np.concatenate(levels)
    matches = jnp.abs(cells[:, :, None] - values[:, None]) < _ROUNDING
    return (matches * 1.0) @ tables[is_level.cumsum().reshape(is_level.shape) - 1]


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
