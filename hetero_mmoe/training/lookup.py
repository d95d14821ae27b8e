"""Reads and writes rows of the large tables from inside a per-device function.

A device holds either all of a table or, if it is `sharded`, one run of its rows.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Int, Shaped

from hetero_mmoe.batch import Batch
from hetero_mmoe.model.embedding import table_rows
from hetero_mmoe.model.ranker import Ranker
from hetero_mmoe.training.placement import AXIS
from hetero_mmoe.training.sparse import Table


class Loan(NamedTuple):
    """A working copy of the rows that any device needs in one step. All devices have the same."""

    copy: Table
    places: Any  # of this device's look-ups in the copy
    rest: Table | None = None  # what the copy goes back into; None if it is the whole table
    rows: Int[Array, " M"] | None = None  # where; past the end for a row that is unused or another device's


def buckets_of(field: str, batch: Batch, model: Ranker) -> dict[str, Array]:
    """The rows of a large table that the model reads. Only an encoder embeds events."""
    events = {} if model.config.encoder == "none" else batch.timelines.fields
    sides = {"events": events, "candidates": batch.impressions.fields}
    size, embedding = model.buckets()[field], model.config.embedding
    return {side: table_rows(cells[field], size, embedding) for side, cells in sides.items() if field in cells}


def borrow(tables: dict[str, Table], buckets: dict[str, Any], sizes: dict[str, int]) -> dict[str, Loan]:
    """`buckets` has a tree of this device's look-ups for each table, and `sizes` its full length."""
    loans, wanted = {}, {}
    for path, table in tables.items():
        own, _ = ravel_pytree(buckets[path])
        if len(table.weights) == sizes[path] <= len(own) * jax.lax.axis_size(AXIS):
            loans[path] = Loan(table, buckets[path])
        else:
            wanted[path] = own
    if wanted:
        own, unravel = ravel_pytree(wanted)  # one exchange for all tables
        for path, everyones in jax.vmap(unravel)(jax.lax.all_gather(own, AXIS)).items():
            sharded = len(tables[path].weights) < sizes[path]
            loans[path] = _borrow_rows(tables[path], everyones, buckets[path], sharded)
    return loans


def _borrow_rows(table: Table, everyones: Int[Array, "devices M"], buckets: Any, sharded: bool) -> Loan:
    """The look-ups of one row elect one among them by writing their positions to one cell.

    That is far quicker than a sort. The cell is the row's stamp, which `give_back` overwrites anyway.
    """
    rows = _local(everyones.ravel(), len(table.weights), sharded)
    copy = Table(*(_read(part, rows, sharded) for part in table))
    # No square is negative. But this way the old stamps are read first, and XLA need not copy all to keep them.
    positions = jnp.arange(len(rows), dtype=jnp.uint32)
    ballots = table.stamps.at[rows].set(jnp.where(copy.squares < 0, copy.stamps, positions), mode="drop")
    elected = _read(ballots, rows, sharded)
    places = elected.astype(jnp.int32).reshape(everyones.shape)[jax.lax.axis_index(AXIS)]
    rows = jnp.where(elected == positions, rows, len(table.weights))
    return Loan(copy, ravel_pytree(buckets)[1](places), table._replace(stamps=ballots), rows)


def give_back(loan: Loan, updated: Table) -> Table:
    if loan.rest is None:
        return updated
    return Table(*(whole.at[loan.rows].set(part, mode="drop") for whole, part in zip(loan.rest, updated, strict=True)))


def fetch(shard: Shaped[Array, "R C"], buckets: Int[Array, "*shape"]) -> Shaped[Array, "*shape C"]:
    """This device's look-ups in a sharded table."""
    rows = _local(jax.lax.all_gather(buckets, AXIS), len(shard), sharded=True)
    return _read(shard, rows, sharded=True)[jax.lax.axis_index(AXIS)]


def _local(rows: Int[Array, "*shape"], held: int, sharded: bool) -> Int[Array, "*shape"]:
    """Row numbers within this device's part, and `held` for those of another device."""
    if not sharded:
        return rows
    return jnp.where(rows // held == jax.lax.axis_index(AXIS), rows % held, held)


def _read(part: Shaped[Array, "R ..."], rows: Int[Array, "..."], sharded: bool) -> Array:
    if not sharded:
        return jnp.take(part, rows, axis=0, mode="clip")
    return jax.lax.psum(jnp.take(part, rows, axis=0, mode="fill", fill_value=0), AXIS)
