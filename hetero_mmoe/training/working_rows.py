"""Gathers the rows of the large tables that one step needs, each once, and scatters them back after the update."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Int

from hetero_mmoe.devices.placement import AXIS
from hetero_mmoe.devices.sharded_tables import read_rows, to_local_rows
from hetero_mmoe.training.row_adagrad import TableState


class WorkingRows(NamedTuple):
    """A copy of the rows of one table that any device needs in a step. All devices have the same copy."""

    copy: TableState
    positions: Any  # this device's tree of look-ups, as positions in the copy
    table: TableState | None = None  # what the copy is scattered into; None if the copy is the whole table
    rows: Int[Array, " M"] | None = None  # where to; past the end for a duplicate, or for a row of another device


def gather(tables: dict[str, TableState], look_ups: dict[str, Any], sizes: dict[str, int]) -> dict[str, WorkingRows]:
    """Returns the working rows of each table.

    Args:
        tables: This device's part of each table.
        look_ups: For each table, a tree of the row numbers that this device reads.
        sizes: Each table's number of rows, on all devices together.
    """
    is_sharded = {path: len(table.weights) < sizes[path] for path, table in tables.items()}
    working = {}
    to_exchange = {}
    for path, table in tables.items():
        rows, _ = ravel_pytree(look_ups[path])
        if is_sharded[path] or sizes[path] > len(rows) * jax.lax.axis_size(AXIS):
            to_exchange[path] = rows
        else:  # a copy with a row for each look-up would be no smaller than the table
            working[path] = WorkingRows(table, look_ups[path])

    if to_exchange:
        all_rows, unravel = ravel_pytree(to_exchange)  # the devices meet once for all tables
        exchanged = jax.vmap(unravel)(jax.lax.all_gather(all_rows, AXIS))
        for path, rows_by_device in exchanged.items():
            working[path] = _deduplicate(tables[path], rows_by_device, look_ups[path], is_sharded[path])
    return working


def scatter(working: WorkingRows, updated: TableState) -> TableState:
    """Returns the table with the `updated` copy written into it."""
    if working.table is None:
        return updated
    return jax.tree.map(lambda whole, part: whole.at[working.rows].set(part, mode="drop"), working.table, updated)


def _deduplicate(
    table: TableState, rows_by_device: Int[Array, "devices M"], look_ups: Any, is_sharded: bool
) -> WorkingRows:
    """Copies a row for each look-up, and points all look-ups of one row at one of its copies.

    It deduplicates by a scatter, in which the last write wins. That is far quicker than a sort. Each look-up writes its
    position into its row's stamp, which `scatter` overwrites anyway, and reads the winner back.
    """
    rows = to_local_rows(rows_by_device.ravel(), len(table.weights), is_sharded)
    copy = jax.tree.map(lambda array: read_rows(array, rows, is_sharded), table)

    positions = jnp.arange(len(rows), dtype=jnp.uint32)
    # Always false. It makes XLA read the old stamps before the write, which avoids copying the table.
    is_negative = copy.squares < 0
    stamps = table.stamps.at[rows].set(jnp.where(is_negative, copy.stamps, positions), mode="drop")
    winners = read_rows(stamps, rows, is_sharded)

    winners_by_device = winners.astype(jnp.int32).reshape(rows_by_device.shape)
    _, unravel = ravel_pytree(look_ups)
    return WorkingRows(
        copy,
        positions=unravel(winners_by_device[jax.lax.axis_index(AXIS)]),
        table=table._replace(stamps=stamps),
        rows=jnp.where(winners == positions, rows, len(table.weights)),
    )
