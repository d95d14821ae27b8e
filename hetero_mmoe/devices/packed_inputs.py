"""A step's inputs as one array. Sending an array costs about 0.1 ms however small it is, and a step has dozens."""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, UInt32


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedInputs:
    words: UInt32[Array, "*devices words"]
    structure: Any = field(metadata={"static": True})
    contents: tuple[tuple[tuple[int, ...], np.dtype], ...] = field(metadata={"static": True})  # shapes and types


def pack(inputs: Any) -> PackedInputs:
    """Returns a tree of arrays as one array. Each has the devices as its first axis, and is boolean or has 32 bits."""
    arrays, structure = jax.tree.flatten(inputs)
    assert all(x.dtype == bool or x.itemsize == 4 for x in arrays)
    words = [(x.astype(np.uint32) if x.dtype == bool else x.view(np.uint32)).reshape(len(x), -1) for x in arrays]
    return PackedInputs(np.concatenate(words, axis=1), structure, tuple((x.shape[1:], x.dtype) for x in arrays))  # type: ignore[arg-type]


def unpack(packed: PackedInputs) -> Any:
    """Returns one device's inputs as the tree that was packed."""
    arrays, words, end = [], packed.words.ravel(), 0
    for shape, dtype in packed.contents:
        part = words[end : (end := end + math.prod(shape))].reshape(shape)
        arrays.append(part > 0 if dtype.kind == "b" else jax.lax.bitcast_convert_type(part, dtype))
    return jax.tree.unflatten(packed.structure, arrays)
