"""Gathers the rows of the large tables that one step needs, each once, and scatters them back after the update."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Int

from hetero_mmoe.devices.placement import AXIS
from hetero_mmoe.devices.sharded_tables import local_rows, read_rows
from hetero_mmoe.training.sparse import TableState


class WorkingRows(NamedTuple):
    """A copy of the rows that any device needs in one step. All devices have the same."""

    copy: TableState
    places: Any  # where this device's look-ups are in the copy
    table: TableState | None = None  # what the copy is scattered into; None if the copy is the whole table
    rows: Int[Array, " M"] | None = None  # where; past the end for a row that is a duplicate, or another device's


def gather(tables: dict[str, TableState], buckets: dict[str, Any], sizes: dict[str, int]) -> dict[str, WorkingRows]:
    """The working rows of each table. `buckets` has a tree of this device's look-ups, and `sizes` the full length."""
    working, wanted = {}, {}
    for path, table in tables.items():
        own, _ = ravel_pytree(buckets[path])
        if len(table.weights) == sizes[path] <= len(own) * jax.lax.axis_size(AXIS):
            working[path] = WorkingRows(table, buckets[path])
        else:
            wanted[path] = own
    if wanted:
        own, unravel = ravel_pytree(wanted)  # one exchange for all tables
        for path, of_all_devices in jax.vmap(unravel)(jax.lax.all_gather(own, AXIS)).items():
            sharded = len(tables[path].weights) < sizes[path]
            working[path] = _deduplicated(tables[path], of_all_devices, buckets[path], sharded)
    return working


def _deduplicated(table: TableState, look_ups: Int[Array, "devices M"], buckets: Any, sharded: bool) -> WorkingRows:
    """Returns the working rows. Look-ups of a row write their positions to one cell, and share the one left.

    That is far quicker than a sort. The cell is the row's stamp, which `scatter` overwrites anyway.
    """
    rows = local_rows(look_ups.ravel(), len(table.weights), sharded)
    copy = TableState(*(read_rows(part, rows, sharded) for part in table))
    positions = jnp.arange(len(rows), dtype=jnp.uint32)
    # Always false. It makes XLA read the old stamps before the write, which avoids copying the table.
    is_negative = copy.squares < 0
    stamps = table.stamps.at[rows].set(jnp.where(is_negative, copy.stamps, positions), mode="drop")
    shared = read_rows(stamps, rows, sharded)
    places = shared.astype(jnp.int32).reshape(look_ups.shape)[jax.lax.axis_index(AXIS)]
    rows = jnp.where(shared == positions, rows, len(table.weights))
    return WorkingRows(copy, ravel_pytree(buckets)[1](places), table._replace(stamps=stamps), rows)


def scatter(working: WorkingRows, updated: TableState) -> TableState:
    """The whole table, with the `updated` copy written into it."""
    if working.table is None:
        return updated
    parts = zip(working.table, updated, strict=True)
    return TableState(*(whole.at[working.rows].set(part, mode="drop") for whole, part in parts))
