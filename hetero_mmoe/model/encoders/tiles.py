"""Arranges a batch's rows in tiles, each of one timeline, so that its rows can read the events by matrix products."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

_COST_OF_A_TILE = 3  # of copying a timeline for it, in rows that read one


class Tiles(NamedTuple):
    """G tiles with R places each. A place that no row needs holds row 0, and its result is dropped."""

    rows: Int[Array, "G R"]
    timeline: Int[Array, " G"]
    place: Int[Array, " B"]  # of each row, among the G R

    def gather(self, by_row: Any) -> Any:
        """[B, ...] -> [G, R, ...], for each array of a tree."""
        return jax.tree.map(lambda array: array[self.rows], by_row)

    def scatter(self, by_tile: Any) -> Any:
        """[G, R, ...] -> [B, ...], for each array of a tree."""
        return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:])[self.place], by_tile)


def cut_tiles(timeline: Int[Array, " B"], timelines: int, size: int) -> Tiles:
    """Returns tiles of `size` rows. There are enough of them, however the rows are spread over the timelines."""
    rows = jnp.arange(len(timeline))
    tile_count = _count_tiles(len(timeline), timelines, size)
    order = jnp.argsort(timeline, stable=True)
    row_counts = jnp.bincount(timeline, length=timelines)
    padding = -row_counts % size
    padding_before = padding.cumsum() - padding
    place = jnp.zeros_like(rows).at[order].set(rows + padding_before[timeline[order]])
    tile_rows = jnp.zeros(tile_count * size, rows.dtype).at[place].set(rows).reshape(tile_count, size)
    return Tiles(tile_rows, timeline[tile_rows[:, 0]], place)


def choose_tile_size(rows: int, timelines: int) -> int:
    """Small tiles copy the timelines often, and large ones are left partly empty. Returns the cheapest size."""
    return min(range(1, rows + 1), key=lambda size: _count_tiles(rows, timelines, size) * (size + _COST_OF_A_TILE))


def _count_tiles(rows: int, timelines: int, size: int) -> int:
    """At worst, each timeline's last tile has just one row."""
    return (rows + min(timelines, rows) * (size - 1)) // size
