"""What the ranker and the recommender have in common: an embedding for each field, and an encoder of events."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, Shaped

from hetero_mmoe.batch import Field, Task, Timelines
from hetero_mmoe.config import ModelConfig
from hetero_mmoe.model.cpu_layers import materialise
from hetero_mmoe.model.embedding import find_concatenated_rows
from hetero_mmoe.model.field_embed import FieldEmbed, count_table_rows
from hetero_mmoe.model.kinds import build
from hetero_mmoe.model.relation import RelationEmbed
from hetero_mmoe.model.together import FEWEST_TO_VECTORISE, apply_vectorised

TableRows = dict[str, dict[str, Array]]
"""The rows that a batch reads in the large tables: by field, and then by side, which is "events" or "candidates".

A caller that passes these keeps the tables themselves out of the model, and so gets sparse gradients.
"""


class FieldModel(nn.Module):
    """The base of the ranker and the recommender. It embeds their fields, and tells training about the large tables."""

    fields: tuple[Field, ...]
    tasks: tuple[Task, ...]
    config: ModelConfig = ModelConfig()
    sums_ids: ClassVar[bool] = False  # whether a cell with several ids gets their sum, in place of their mean

    def get_cells_by_side(self, batch: Any) -> Mapping[str, Mapping[str, ArrayLike]]:
        """Returns the cells that the model embeds, under "events" and "candidates"."""
        raise NotImplementedError

    @nn.nowrap
    def set_up_fields(self) -> None:
        for i, field in enumerate(self.fields):
            setattr(self, f"field_{i}", FieldEmbed(field, self.config.width, self.config.embedding, self.sums_ids))

    @nn.nowrap
    def set_up_encoder(self) -> None:
        """Makes `self.encoder`, of the kind that the config names."""
        self.relation = RelationEmbed(self.config.width, self.config.recency)
        nn.share_scope(self, self.relation)  # its parameters are stored at the top: `recency` and `matches`
        self.encoder = self.build_encoder(relation=self.relation)

    @nn.nowrap
    def build_encoder(self, **arguments: Any) -> Any:
        return build("encoder", self.config.encoder, self.config, fields=self.fields, **arguments)

    @property
    def micro_batch_scale(self) -> int:
        """The multiple of `train.micro_batch_tokens` that suits this model."""
        return 1

    @nn.nowrap
    def make_event_embedder(self, timelines: Timelines, table_rows: TableRows | None = None) -> "EventEmbedder":
        embed = EventEmbedder(self, timelines, table_rows or {})
        if self.is_initializing():
            embed.by_field()  # so that every field has its parameters, whichever ones the encoder reads
        return embed

    @nn.nowrap
    def embed_fields(
        self, side: str, cells: Mapping[str, ArrayLike], table_rows: TableRows, index: Any = ...
    ) -> dict[str, Array]:
        """Embeds `cells[name][index]` for each field. Where `table_rows` has a field, its table is not read.

        `Ranker.embed` calls this for the candidates. Events come here later, when an encoder calls its `EventEmbedder`.
        """
        embeds = {field.name: getattr(self, f"field_{i}") for i, field in enumerate(self.fields) if field.name in cells}
        cells = {name: jnp.asarray(cells[name])[index] for name in embeds}
        given_rows = {name: table_rows[name][side][index] for name in embeds if side in table_rows.get(name, {})}

        # Fields that differ only in their parameters are embedded as one, which keeps the compiled program small.
        groups: dict[tuple, list[str]] = {}
        for name, embed in embeds.items():
            group = (_describe_layers(embed.field), np.shape(cells[name]), name in given_rows)
            groups.setdefault(group, []).append(name)

        vectors: dict[str, Array] = {}
        for names in groups.values():
            if len(names) < FEWEST_TO_VECTORISE:
                vectors |= {name: embeds[name](cells[name], given_rows.get(name)) for name in names}
            else:
                vectors |= _embed_together({name: embeds[name] for name in names}, cells, given_rows)
        return {name: vectors[name] for name in embeds}

    @nn.nowrap
    def get_table_paths(self) -> dict[str, str]:
        """Returns the parameter paths of the tables that get sparse updates, by field."""
        return {field.name: f"field_{i}/ids/table" for i, field in enumerate(self.fields) if field.is_large}

    @nn.nowrap
    def count_rows_by_table(self) -> dict[str, int]:
        """Returns the number of rows of each large table, by field."""
        return {field.name: count_table_rows(field, self.config.embedding) for field in self.fields if field.is_large}

    @nn.nowrap
    def find_table_rows(self, fields: Sequence[str], batch: Any) -> dict[str, Int[Array, "fields ..."]]:
        """Returns, by side, the row numbers that a batch reads in the concatenation of some fields' large tables."""
        sizes = [self.count_rows_by_table()[field] for field in fields]
        return {
            side: find_concatenated_rows(stack_cells(cells, fields), sizes, self.config.embedding)
            for side, cells in self.get_cells_by_side(batch).items()
            if fields[0] in cells
        }


@dataclasses.dataclass(frozen=True)
class EventEmbedder:
    """Embeds the events of a batch on demand, with the parameters that the candidates' fields use too.

    `embed()` gives a vector for every event, as [T, N, D]. `embed(timeline, position)` gives those of only the events
    that the two integer arrays name, in the shape that they broadcast to. A position out of range is clipped.
    """

    model: FieldModel
    timelines: Timelines
    table_rows: TableRows

    def __call__(
        self, timeline: Int[Array, "..."] | None = None, position: Int[Array, "..."] | None = None
    ) -> Float[Array, "... D"]:
        """Returns the sum of each event's field vectors."""
        return functools.reduce(jnp.add, self.by_field(timeline, position).values())

    def by_field(
        self, timeline: Int[Array, "..."] | None = None, position: Int[Array, "..."] | None = None
    ) -> dict[str, Float[Array, "... D"]]:
        """Returns each field's vectors, by its name. Once compiled, those that go unused cost nothing."""
        index = self.index_events(timeline, position)
        return self.model.embed_fields("events", self.timelines.fields, self.table_rows, index)

    def index_events(self, timeline: Int[Array, "..."] | None, position: Int[Array, "..."] | None) -> Any:
        """Returns the index of the named events, or of all, in an array that starts with the axes [T, N]."""
        if timeline is None and position is None:
            return ...
        if timeline is None or position is None:
            raise TypeError("To embed some events, give both their `timeline` and their `position`.")
        last = self.timelines.time.shape[1] - 1
        return tuple(jnp.broadcast_arrays(timeline, position.clip(0, last)))


def _describe_layers(field: Field) -> tuple:
    """Returns what decides the shapes of a field's layers. An id table's length does not, since it is read apart."""
    if field.kind in ("id", "ids"):
        return field.kind, field.is_large, field.columns
    return field.kind, field.size, field.columns


def _embed_together(
    embeds: Mapping[str, FieldEmbed], cells: Mapping[str, ArrayLike], given_rows: Mapping[str, Array]
) -> dict[str, Array]:
    """Embeds like fields in one vectorised call."""
    names = list(embeds)
    modules = list(embeds.values())
    stacked_cells = stack_cells(cells, names)
    table_rows = None
    if names[0] in given_rows:
        table_rows = jnp.stack([given_rows[name] for name in names])
    elif modules[0].field.kind in ("id", "ids"):
        table_rows = _look_up_together(modules, stacked_cells)
    vectors = apply_vectorised(modules, stacked_cells, table_rows, without="ids")
    return dict(zip(names, jnp.unstack(vectors), strict=True))


def _look_up_together(embeds: Sequence[FieldEmbed], ids: Shaped[Array, "fields ..."]) -> Float[Array, "fields ..."]:
    """Returns the table rows that like fields' ids pick."""
    is_large = embeds[0].field.is_large
    config = embeds[0].embedding
    config = dataclasses.replace(config, vocabulary=config.vocabulary and is_large)
    tables = [embed.get_id_table() for embed in embeds]
    sizes = [len(table) for table in tables]
    row_numbers = find_concatenated_rows(ids, sizes, config)
    if not is_large:
        return jnp.take(jnp.concatenate(tables), row_numbers, axis=0, mode="clip")
    # Large tables are read one by one, since concatenating would copy them.
    offsets = np.cumsum(sizes) - sizes
    by_field = zip(tables, jnp.unstack(row_numbers), offsets, strict=True)
    rows = [jnp.take(table, numbers - offset, axis=0, mode="clip") for table, numbers, offset in by_field]
    return jnp.stack([materialise(of_field) for of_field in rows])  # or XLA would hash an id again for each column


def stack_cells(cells: Mapping[str, ArrayLike], names: Sequence[str]) -> Shaped[Array, "fields ..."]:
    """Stacks the cells of the fields `names`, in that order.

    A batch is sent to a device as a few long arrays, in which the fields lie in alphabetical order (see
    `devices.packed_inputs`). Stacking them in that order is free, and one gather then gives the order of `names`.
    """
    alphabetical = jnp.stack([cells[name] for name in sorted(names)])
    if list(names) == sorted(names):
        return alphabetical
    return alphabetical[np.argsort(np.argsort(names))]
