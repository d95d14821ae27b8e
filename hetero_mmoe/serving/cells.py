"""The arrays in which a network takes its candidates and events. batch.py says what a cell of each kind is."""

import numpy as np

from hetero_mmoe.data.batching.cells import Cells
from hetero_mmoe.data.batching.counts import find_counts_shape
from hetero_mmoe.data.fitted import Fitted

COUNTS = "@counts"
"""The candidates' lifelong counts travel among their cells, under this name."""
COUNTED_IDS = "@counted_ids"
"""So do the ids by which their item counts are looked up, until the server has done that."""
DTYPES = {"id": np.uint32, "ids": np.uint32, "index": np.int32, "number": np.float32, "vector": np.float32}


def make_blank_candidate(fitted: Fitted) -> Cells:
    """Returns one candidate whose cells are all zero."""
    cells = {}
    for field in fitted.fields:
        if field.on_candidate:
            shapes_by_kind = {"id": (2,), "ids": (1, 2), "vector": (field.size,)}
            cell_shape = shapes_by_kind.get(field.kind, ())
            cells[field.name] = np.zeros((1, *cell_shape), DTYPES[field.kind])
    if fitted.has_counts:
        cells[COUNTS] = np.zeros((1, *find_counts_shape(fitted)), np.float32)
    return cells


def repeat_rows(cells: Cells, times: int) -> Cells:
    return {name: column.repeat(times, axis=0) for name, column in cells.items()}


def pad_to(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Returns the array in this shape. Each axis is cut, or padded with zeros."""
    if array.shape == shape:
        return array
    padded = np.zeros(shape, array.dtype)
    overlap = tuple(map(slice, map(min, array.shape, shape)))
    padded[overlap] = array[overlap]
    return padded
