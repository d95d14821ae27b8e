"""The settings that follow from the size of a table, whichever library fits the model."""

import numpy as np

from hetero_mmoe.cores import usable_cores

_FEWEST_CELLS_FOR_THREADS = 500_000


def choose_threads(cells: int) -> int:
    """On few cells, more threads gain nothing, and can stall on a busy machine."""
    return usable_cores() if cells >= _FEWEST_CELLS_FOR_THREADS else 1


def choose_leaf_size(rows: int) -> int:
    """Returns the fewest rows in a leaf: enough for a meaningful rate, yet few enough to split a tiny table."""
    return int(np.clip(rows // 50, 1, 20))
