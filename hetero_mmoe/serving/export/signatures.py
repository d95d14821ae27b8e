"""The arguments that an export's functions take after the weights. Stored exports depend on them."""

from typing import Any, Literal

import jax
import numpy as np

from hetero_mmoe.data.batching.cells import Cells
from hetero_mmoe.data.batching.counts import find_counts_shape
from hetero_mmoe.data.fitted import Fitted
from hetero_mmoe.serving.cells import COUNTS, DTYPES, repeat_rows
from hetero_mmoe.serving.runtime import split_name
from hetero_mmoe.serving.state import StateArrays


def describe_arguments(name: str, fitted: Fitted, blank_event: Cells, initial_state: StateArrays) -> tuple[Any, ...]:
    """Returns example arrays, or their shapes. The number of candidates is symbolic, so one function takes any."""
    method, events = split_name(name)
    event_times = np.zeros((events, 2), np.int32)
    event_count = np.int32(0)
    if method == "user_vector":
        return (initial_state,)
    if method == "advance":
        return initial_state, repeat_rows(blank_event, events), event_times, event_count

    scope = jax.export.SymbolicScope()
    candidates = _describe_cells(fitted, "on_candidate", "candidates", scope)
    if fitted.has_counts:
        (rows,) = jax.export.symbolic_shape("candidates", scope=scope)
        candidates[COUNTS] = jax.ShapeDtypeStruct((rows, *find_counts_shape(fitted)), np.float32)
    if method == "item_vectors":
        return (candidates,)

    history: Any = initial_state
    if events:
        history = _describe_cells(fitted, "on_event", events, scope), event_times, event_count
    request_time = np.zeros(2, np.int32)
    return history, candidates, request_time


def _describe_cells(
    fitted: Fitted, side: Literal["on_candidate", "on_event"], rows: int | str, scope: jax.export.SymbolicScope
) -> dict[str, jax.ShapeDtypeStruct]:
    """The number of ids in a cell is symbolic too."""
    shapes = {}
    for number, field in enumerate(fitted.fields):
        if getattr(field, side):
            cell_axes = {"id": "2", "ids": f"ids_{side}_{number}, 2", "vector": str(field.size)}.get(field.kind, "")
            shape = jax.export.symbolic_shape(f"{rows}, {cell_axes}", scope=scope)
            shapes[field.name] = jax.ShapeDtypeStruct(shape, DTYPES[field.kind])
    return shapes
