"""Trains the large embedding tables, of which a step reads and updates only the rows that its batch looks up.

Under every optimizer, tables that are read and updated alike are concatenated into one *pack*. A `path` here names a
pack, by the parameter path of its first table. A table that is like no other is a pack by itself.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float, Int, UInt32

from hetero_mmoe.batch import Field
from hetero_mmoe.config import TrainConfig
from hetero_mmoe.data.id_tables import choose_rate_and_l2
from hetero_mmoe.model.fields import FieldModel, TableRows
from hetero_mmoe.training import packing, working_rows
from hetero_mmoe.training.packing import PackedTree
from hetero_mmoe.training.row_adagrad import TICKS, RowAdagrad
from hetero_mmoe.training.state import ParamTree, TrainState
from hetero_mmoe.training.working_rows import WorkingRows

_SMALL_GRADIENT = 0.05  # of one impression's loss

TableWeights = dict[str, Float[Array, "rows columns"]]
"""By the packs' paths."""
Positions = dict[str, dict[str, Int[Array, "fields ..."]]]
"""Where a micro-batch's look-ups are in the working copies: by path, and under it by "events" and "candidates"."""
LookedUp = dict[str, dict[str, Float[Array, "fields ... columns"]]]
"""The rows at some `Positions`."""


class WorkingTables(NamedTuple):
    """One step's copies of the rows that it needs.

    The loss is differentiated with respect to the rows that a micro-batch looks up, and not to these copies. Otherwise
    each micro-batch could make a gradient as large as the whole step's.
    """

    table_rows: dict[str, WorkingRows]  # by path
    fields: dict[str, list[str]]  # whose tables are packed at each path

    def find_positions(self, length_class: int) -> Positions:
        """Returns the positions for one length class of the step's batch, with a leading axis of micro-batches."""
        positions = {path: table_rows.positions[length_class] for path, table_rows in self.table_rows.items()}
        return jax.tree.map(lambda array: array.swapaxes(0, 1), positions)

    def look_up(self, positions: Positions) -> LookedUp:
        """The barriers keep each gather a plain copy. Fused with its inputs or its uses, it is not vectorised."""
        looked_up = {}
        for path, sides in jax.lax.optimization_barrier(positions).items():
            weights = jax.lax.optimization_barrier(self.table_rows[path].copy.weights)
            looked_up[path] = {side: weights.at[rows].get(wrap_negative_indices=False) for side, rows in sides.items()}
        return jax.lax.optimization_barrier(looked_up)

    def split_by_field(self, looked_up: LookedUp) -> TableRows:
        """Returns the rows as the model takes them in place of its large tables."""
        table_rows = collections.defaultdict[str, dict[str, Any]](dict)
        for path, sides in looked_up.items():
            for side, stacked in sides.items():
                for field, field_rows in zip(self.fields[path], jnp.unstack(stacked), strict=True):
                    table_rows[field][side] = field_rows
        return dict(table_rows)

    def zero_gradients(self) -> TableWeights:
        return {path: jnp.zeros_like(table_rows.copy.weights) for path, table_rows in self.table_rows.items()}

    def add_gradients(self, gradients: TableWeights, positions: Positions, of_look_ups: LookedUp) -> TableWeights:
        """Returns the copies' gradients, with that of each look-up added to its row."""
        gradients = dict(gradients)
        for path, sides in positions.items():
            for side, side_positions in sides.items():
                gradients[path] = gradients[path].at[side_positions].add(of_look_ups[path][side])
        return gradients


@dataclass(frozen=True)
class LargeTables:
    """Pure functions of a state's `tables` and `clock`.

    A table is either kept throughout a run, and follows the learning-rate schedule, or restarts every epoch, and has
    a constant rate.
    """

    model: FieldModel
    config: TrainConfig
    training_rows: int
    rate_multiplier: Callable[[str], float]

    def split_off(self, params: ParamTree) -> tuple[ParamTree, PackedTree]:
        """Returns the parameters without the large tables, and those tables' first state."""
        dense = flatten_dict(params, sep="/")
        weights = {path: dense.pop(path) for path in self._fields if path in dense}
        packed = packing.pack(unflatten_dict(weights, sep="/"), self._plan_layout(weights))
        tables = {path: self.build_optimizer(path).init(array, jnp.uint32(0)) for path, array in packed.arrays.items()}
        return unflatten_dict(dense, sep="/"), PackedTree(tables, packed.layout)

    def restart(self, state: TrainState) -> PackedTree:
        """Zeroes the tables that restart. Otherwise a rare id's row would meet its own labels again."""
        tables = dict(state.tables.arrays)
        for path, table in state.tables.arrays.items():
            if self._fields[path].restarts:
                now = self._read_clock(path, state)
                tables[path] = self.build_optimizer(path).init(jnp.zeros_like(table.weights), now)
        return dataclasses.replace(state.tables, arrays=tables)

    def read_weights(self, state: TrainState) -> PackedTree:
        """Returns the whole tables' weights, with all their decay so far."""
        weights = {}
        for path, table in state.tables.arrays.items():
            weights[path] = self.build_optimizer(path).catch_up(table, self._read_clock(path, state)).weights
        return dataclasses.replace(state.tables, arrays=weights)

    def gather(self, state: TrainState, batches: list[Any]) -> WorkingTables:
        """Copies the rows that the batches look up, with all their decay so far."""
        field_sizes = self.model.count_rows_by_table()
        fields = {}
        look_ups = {}
        sizes = {}
        for path in state.tables.arrays:
            fields[path] = [self._fields[member].name for member in state.tables.list_members(path)]
            look_ups[path] = [self.model.find_table_rows(fields[path], batch) for batch in batches]
            sizes[path] = sum(field_sizes[field] for field in fields[path])

        working = {}
        for path, table_rows in working_rows.gather(state.tables.arrays, look_ups, sizes).items():
            copy = self.build_optimizer(path).catch_up(table_rows.copy, self._read_clock(path, state))
            working[path] = table_rows._replace(copy=copy)
        return WorkingTables(working, fields)

    def update(
        self, state: TrainState, working: WorkingTables, gradients: TableWeights, scheduled_rate: Any
    ) -> tuple[PackedTree, UInt32[Array, ""]]:
        """Returns the tables and the clock after a step, in which the schedule gives this share of the full rate."""
        clock_rate = scheduled_rate if self._has_kept_tables else 1.0
        clock_ticks = jnp.round(clock_rate * TICKS).astype(jnp.uint32)
        tables = {}
        for path, table_rows in working.table_rows.items():
            ticks = jnp.uint32(TICKS) if self._fields[path].restarts else clock_ticks
            updated = self.build_optimizer(path).update(table_rows.copy, gradients[path], ticks)
            tables[path] = working_rows.scatter(table_rows, updated)
        return dataclasses.replace(state.tables, arrays=tables), state.clock + clock_ticks

    def build_optimizer(self, path: str) -> RowAdagrad:
        learning_rate, l2 = choose_rate_and_l2(self._fields[path], self.config)
        return RowAdagrad(
            learning_rate * self.rate_multiplier(path),
            l2=l2 / self.training_rows,  # it is a prior, so its weight beside the mean loss falls as the data grows
            initial_squares=(_SMALL_GRADIENT / self.config.batch_size) ** 2,
        )

    @functools.cached_property
    def _fields(self) -> dict[str, Field]:
        """The large fields, by the paths of their tables."""
        paths = self.model.get_table_paths()
        return {paths[field.name]: field for field in self.model.fields if field.is_large}

    @property
    def _has_kept_tables(self) -> bool:
        return not all(field.restarts for field in self._fields.values())

    def _read_clock(self, path: str, state: TrainState) -> UInt32[Array, ""]:
        """Returns the time up to which a pack's rows should have decayed. row_adagrad.py explains the lazy decay.

        In each step, a table's time advances by its share of the full learning rate. For a kept table that share
        follows the schedule, and `state.clock` sums it. For one that restarts it is always 1, so where a model has both
        kinds, its time comes from `state.step`.
        """
        if self._has_kept_tables and self._fields[path].restarts:
            return state.step.astype(jnp.uint32) * TICKS
        return state.clock

    def _plan_layout(self, weights: TableWeights) -> packing.Layout:
        """Packs tables that are read and updated alike, so that the step does not grow with the number of fields."""
        keys: dict[packing.Member, Hashable] = {}
        for path, array in weights.items():
            field = self._fields[path]
            if field.kind == "id" and not field.on_event and not self.config.shard_tables:
                rows, columns = array.shape
                keys[packing.Member(path, (rows,))] = (self.rate_multiplier(path), field.restarts, columns)
        return packing.group_members(keys)
