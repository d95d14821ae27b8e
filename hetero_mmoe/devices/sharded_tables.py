"""Reads rows of the large tables from inside a per-device function.

A device holds either all of a table or, if the table is sharded, one range of its rows.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, Shaped

from hetero_mmoe.devices.placement import AXIS


def fetch(shard: Shaped[Array, "R C"], rows: Int[Array, "*shape"]) -> Shaped[Array, "*shape C"]:
    """Returns the rows that this device looks up in a sharded table."""
    local_rows = to_local_rows(jax.lax.all_gather(rows, AXIS), len(shard), is_sharded=True)
    return read_rows(shard, local_rows, is_sharded=True)[jax.lax.axis_index(AXIS)]


def to_local_rows(rows: Int[Array, "*shape"], shard_size: int, is_sharded: bool) -> Int[Array, "*shape"]:
    """Returns row numbers within this device's shard. A row of another device gets the number past its end."""
    if not is_sharded:
        return rows
    is_local = rows // shard_size == jax.lax.axis_index(AXIS)
    return jnp.where(is_local, rows % shard_size, shard_size)


def read_rows(shard: Shaped[Array, "R ..."], local_rows: Int[Array, "..."], is_sharded: bool) -> Array:
    """Returns the rows that `to_local_rows` has numbered, each from the device that holds it."""
    if not is_sharded:
        return jnp.take(shard, local_rows, axis=0, mode="clip")
    return jax.lax.psum(jnp.take(shard, local_rows, axis=0, mode="fill", fill_value=0), AXIS)
