"""Runs `CountingAttention` over the windows of kept states, as a request does."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from hetero_mmoe.model.encoders.counting_attention import CountingAttention, Queries, Sums
from hetero_mmoe.model.encoders.window import EventWindow

_EVENTS_AT_A_TIME = 128


def sum_windows(attention: CountingAttention, queries: Queries, windows: EventWindow) -> Sums:
    """Returns the sums of B queries, each over its own window.

    Serving maps the model over a request's candidates, which share a window and a time. XLA would then transpose the
    weights between any two products, which takes most of a request's time. So the mapped axis becomes a tile's rows.
    """

    def sum_each(queries: Queries, windows: EventWindow) -> Sums:
        tiles = jax.tree.map(lambda array: array[:, None], queries)
        return jax.tree.map(lambda array: array[:, 0], _sum_tiles(attention, tiles, windows))

    def sum_mapped(rows: Any, is_mapped: list[Any], queries: Queries, windows: EventWindow) -> tuple[Sums, Sums]:
        of_queries, of_windows = is_mapped
        all_mapped: Any = Sums(True, True)  # type: ignore[arg-type]
        if of_queries.time or any(jax.tree.leaves(of_windows)):
            axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(is_mapped))
            return jax.vmap(sum_each, axes)(queries, windows), all_mapped
        tiles = jax.tree.map(functools.partial(_make_rows, rows), queries, of_queries)
        sums = _sum_tiles(attention, tiles._replace(time=queries.time[:, None]), windows)
        return jax.tree.map(lambda array: array.swapaxes(0, 1), sums), all_mapped

    function = jax.custom_batching.custom_vmap(sum_each)
    function.def_vmap(sum_mapped)
    return function(queries, windows)


def _make_rows(rows: Any, array: Array, is_mapped: bool) -> Array:
    """[R, B, ...] or [B, ...] -> [B, R, ...]"""
    if not is_mapped:
        array = jnp.broadcast_to(array, (rows, *array.shape))
    return array.swapaxes(0, 1)


def _sum_tiles(attention: CountingAttention, tiles: Queries, windows: EventWindow) -> Sums:
    """Goes back through the windows only as far as they have events, so a short history is quick to read."""
    size = min(_EVENTS_AT_A_TIME, windows.time.shape[1])
    windows = windows.pad_to_multiple(size)
    count, length = windows.time.shape[:2]

    def sum_part(number: Int[Array, ""]) -> Sums:
        distance = (number + 1) * size  # of the part's first event
        part = jax.tree.map(lambda array: jax.lax.dynamic_slice_in_dim(array, length - distance, size, 1), windows)
        return attention.sum_events(tiles._replace(cutoff=jnp.full((count, 1), distance)), part)

    parts = -(-windows.mask.sum(axis=1).max() // size)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(sum_part, parts))
    return jax.lax.fori_loop(0, parts, lambda number, total: jax.tree.map(jnp.add, total, sum_part(number)), zeros)
