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
class Stacks:
    """A tree of arrays, in which those of one shape and type are stacked along the second axis."""

    arrays: list[Any]
    structure: Any = field(metadata={"static": True})
    places: tuple[int, ...] = field(metadata={"static": True})  # the stack of each leaf

    @classmethod
    def of(cls, tree: Any, stack: Callable[..., Any]) -> "Stacks":
        leaves, structure = jax.tree.flatten(tree)
        kinds = dict[tuple, int]()
        places = tuple(kinds.setdefault((x.shape, x.dtype), len(kinds)) for x in leaves)
        groups = ([x for x, place in zip(leaves, places, strict=True) if place == i] for i in kinds.values())
        return cls([stack(group, axis=1) for group in groups], structure, places)

    def tree(self, axis: int) -> Any:
        pieces = [iter(jnp.unstack(x, axis=axis)) for x in self.arrays]
        return self.structure.unflatten(next(pieces[place]) for place in self.places)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedInputs:
    words: UInt32[Array, "*devices words"]
    structure: Any = field(metadata={"static": True})
    contents: tuple[tuple[tuple[int, ...], np.dtype], ...] = field(metadata={"static": True})  # shapes and types


def pack(inputs: Any) -> PackedInputs:
    """Returns a tree of arrays as one array. Each has the devices as its first axis, and is boolean or has 32 bits."""
    arrays, structure = jax.tree.flatten(Stacks.of(inputs, np.stack))
    assert all(x.dtype == bool or x.itemsize == 4 for x in arrays)
    words = [(x.astype(np.uint32) if x.dtype == bool else x.view(np.uint32)).reshape(len(x), -1) for x in arrays]
    return PackedInputs(np.concatenate(words, axis=1), structure, tuple((x.shape[1:], x.dtype) for x in arrays))  # type: ignore[arg-type]


def unpack(packed: PackedInputs) -> Any:
    """Returns one device's inputs as the tree that was packed."""
    arrays, words, end = [], packed.words.ravel(), 0
    for shape, dtype in packed.contents:
        part = words[end : (end := end + math.prod(shape))].reshape(shape)
        arrays.append(part > 0 if dtype.kind == "b" else jax.lax.bitcast_convert_type(part, dtype))
    return jax.tree.unflatten(packed.structure, arrays).tree(axis=0)


def scan(function: Callable[[Any, Any], Any], carry: Any, micro_batches: Any) -> Any:
    """Returns `jax.lax.scan`'s result. It slices a few stacks, where that would slice each field."""
    stacks = Stacks.of(micro_batches, lambda group, axis: jnp.stack(group).swapaxes(0, axis))
    return jax.lax.scan(lambda carry, own: function(carry, own.tree(axis=0)), carry, stacks)
