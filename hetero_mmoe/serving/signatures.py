"""The arguments that an export's functions take after the weights. Stored exports depend on them."""

from typing import Any

import jax
import numpy as np

from hetero_mmoe.data.batching.counts import UserCounter
from hetero_mmoe.data.fitted import Fitted
from hetero_mmoe.serving.engine import COUNTS, Cells, MemoryArrays
from hetero_mmoe.serving.requests import DTYPES


def split_name(name: str) -> tuple[str, int]:
    """Returns a stored function's kind and its number of events: score_64 -> (score, 64), score -> (score, 0)."""
    kind, _, events = name.rpartition("_")
    return (kind, int(events)) if events.isdecimal() else (name, 0)


def arguments_of(name: str, fitted: Fitted, blank: MemoryArrays, no_events: Cells) -> tuple[Any, ...]:
    """Returns arrays or their shapes. The numbers of candidates, and of ids outside a memory, are symbolic."""
    kind, events = split_name(name)
    times = np.zeros((events, 2), np.int32)
    count = np.int32(0)
    if kind == "user_vector":
        return (blank,)
    if kind == "advance":
        return blank, {field: cell.repeat(events, axis=0) for field, cell in no_events.items()}, times, count

    scope = jax.export.SymbolicScope()
    candidates = _cells(fitted, "on_candidate", "candidates", scope)
    if fitted.has_counts:
        (rows,) = jax.export.symbolic_shape("candidates", scope=scope)
        candidates[COUNTS] = jax.ShapeDtypeStruct((rows, *UserCounter(fitted).shape), np.float32)
    if kind == "item_vectors":
        return (candidates,)
    past = (_cells(fitted, "on_event", events, scope), times, count) if events else blank
    return past, candidates, np.zeros(2, np.int32)


def _cells(
    fitted: Fitted, side: str, rows: int | str, scope: jax.export.SymbolicScope
) -> dict[str, jax.ShapeDtypeStruct]:
    specs = {}
    for i, field in enumerate(fitted.fields):
        if getattr(field, side):
            axes = {"id": "2", "ids": f"ids_{side}_{i}, 2", "vector": str(field.size)}.get(field.kind, "")
            shape = jax.export.symbolic_shape(f"{rows}, {axes}", scope=scope)
            specs[field.name] = jax.ShapeDtypeStruct(shape, DTYPES[field.kind])
    return specs
