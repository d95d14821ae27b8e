"""A step's inputs as one array. Sending an array costs about 0.1 ms however small it is, and a step has dozens.

Arrays of one shape and type are stacked. So a model that takes many fields at once finds them in one piece.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt32


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Stacks:
    """A tree of arrays, in which those of one shape and type are stacked."""

    arrays: list[Any]
    structure: Any = field(metadata={"static": True})
    leaf_stacks: tuple[int, ...] = field(metadata={"static": True})  # which of `arrays` each leaf is in

    @classmethod
    def from_tree(cls, tree: Any, stack: Callable[[list[Any]], Any]) -> "_Stacks":
        leaves, structure = jax.tree.flatten(tree)
        alike: dict[tuple, list[Any]] = {}
        for leaf in leaves:
            alike.setdefault((leaf.shape, leaf.dtype), []).append(leaf)
        keys = list(alike)
        leaf_stacks = tuple(keys.index((leaf.shape, leaf.dtype)) for leaf in leaves)
        return cls([stack(arrays) for arrays in alike.values()], structure, leaf_stacks)

    def to_tree(self) -> Any:
        """Returns the tree, from stacks that lie along the first axis."""
        unstacked = [iter(jnp.unstack(array)) for array in self.arrays]
        return self.structure.unflatten(next(unstacked[index]) for index in self.leaf_stacks)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedInputs:
    words: UInt32[Array, "*devices words"]
    structure: Any = field(metadata={"static": True})
    contents: tuple[tuple[tuple[int, ...], np.dtype], ...] = field(metadata={"static": True})  # shapes and types


def pack(inputs: Any) -> PackedInputs:
    """Returns a tree of arrays as one array. Each has the devices as its first axis, and is boolean or has 32 bits."""
    stacks = _Stacks.from_tree(inputs, lambda arrays: np.stack(arrays, axis=1))
    arrays, structure = jax.tree.flatten(stacks)
    parts = []
    for array in arrays:
        assert array.dtype == bool or array.itemsize == 4
        part = array.astype(np.uint32) if array.dtype == bool else array.view(np.uint32)
        parts.append(part.reshape(len(array), -1))
    words: Any = np.concatenate(parts, axis=1)
    return PackedInputs(words, structure, tuple((array.shape[1:], array.dtype) for array in arrays))


def unpack(packed: PackedInputs) -> Any:
    """Returns one device's inputs as the tree that was packed."""
    words = packed.words.ravel()
    arrays = []
    start = 0
    for shape, dtype in packed.contents:
        end = start + math.prod(shape)
        part = words[start:end].reshape(shape)
        arrays.append(part > 0 if dtype.kind == "b" else jax.lax.bitcast_convert_type(part, dtype))
        start = end
    return jax.tree.unflatten(packed.structure, arrays).to_tree()


def scan(function: Callable[[Any, Any], Any], carry: Any, micro_batches: Any) -> Any:
    """Returns `jax.lax.scan`'s result. It slices a few stacks, where that would slice each field."""
    stacks = _Stacks.from_tree(micro_batches, lambda arrays: jnp.stack(arrays).swapaxes(0, 1))
    return jax.lax.scan(lambda carry, micro_batch: function(carry, micro_batch.to_tree()), carry, stacks)
