"""Reads rows of the large tables from inside a per-device function.

A device holds either all of a table or, if it is `sharded`, one run of its rows.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, Shaped

from hetero_mmoe.devices.placement import AXIS


def fetch(shard: Shaped[Array, "R C"], buckets: Int[Array, "*shape"]) -> Shaped[Array, "*shape C"]:
    """Returns the rows that this device looks up in a sharded table."""
    rows = local_rows(jax.lax.all_gather(buckets, AXIS), len(shard), sharded=True)
    return read_rows(shard, rows, sharded=True)[jax.lax.axis_index(AXIS)]


def local_rows(rows: Int[Array, "*shape"], held: int, sharded: bool) -> Int[Array, "*shape"]:
    """Row numbers within this device's part, and `held` for those of another device."""
    if not sharded:
        return rows
    return jnp.where(rows // held == jax.lax.axis_index(AXIS), rows % held, held)


def read_rows(part: Shaped[Array, "R ..."], rows: Int[Array, "..."], sharded: bool) -> Array:
    """The `rows` of `local_rows`, each from the device that holds it."""
    if not sharded:
        return jnp.take(part, rows, axis=0, mode="clip")
    return jax.lax.psum(jnp.take(part, rows, axis=0, mode="fill", fill_value=0), AXIS)
