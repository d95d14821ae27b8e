"""The settings that follow from the size of a table, whichever library fits the model."""

import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np
from threadpoolctl import threadpool_limits

from hetero_mmoe.cores import map_on_cores, usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")
_FEWEST_CELLS_FOR_THREADS = 500_000
_MOST_FITS_AT_ONCE = 4  # each has a copy of its columns
_thread = threading.local()


def choose_threads(cells: int) -> int:
    """On few cells, more threads gain nothing, and can stall on a busy machine."""
    has_one_core = getattr(_thread, "has_one_core", False)
    return usable_cores() if cells >= _FEWEST_CELLS_FOR_THREADS and not has_one_core else 1


def fit_side_by_side(fit: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Returns `fit` of each item. Small fits finish sooner with a core each than with all cores in turn."""

    def fit_on_one_core(item: Item) -> Result:
        _thread.has_one_core = True
        return fit(item)

    with threadpool_limits(1):
        return map_on_cores(fit_on_one_core, items, _MOST_FITS_AT_ONCE)


def choose_leaf_size(rows: int) -> int:
    """Returns the fewest rows in a leaf: enough for a meaningful rate, yet few enough to split a tiny table."""
    return int(np.clip(rows // 50, 1, 20))
