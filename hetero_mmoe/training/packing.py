"""A tree of many small arrays, held as a few long ones. This changes no result, and is only for speed.

XLA compiles and launches a kernel for each operation on each array. A model has hundreds of small parameters, and a
step does several things to each. Whatever treats every number alike can do that to all of them at once.
"""

import collections
import itertools
import math
import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from flax.traverse_util import flatten_dict, unflatten_dict

from hetero_mmoe.devices.placement import SMALL_ARRAY
from hetero_mmoe.model.together import FEWEST_TO_VECTORISE
from hetero_mmoe.training.state import ParamTree

_MODULE_NUMBER = re.compile(r"(?:(?<=field_)|(?<=levels_)|(?<=tower_)|(?<=logit_))\d+")


class Member(NamedTuple):
    """One array of a pack. Its `leading_axes` are merged into one, along which the members are concatenated.

    So with all of its axes a member is flattened, with the first it is concatenated, and with none it is stacked.
    """

    path: str
    leading_axes: tuple[int, ...]


Layout = tuple[tuple[Member, ...], ...]
"""The members of each pack. An array that is in no pack stays as it is."""


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True)
class PackedTree:
    """A pytree whose leaves are the packs. A pack goes by the path of its first member."""

    arrays: dict[str, Any]
    layout: Layout

    def list_members(self, path: str) -> list[str]:
        for members in self.layout:
            if members[0].path == path:
                return [member.path for member in members]
        return [path]

    def tree_flatten_with_keys(self) -> tuple[list[Any], Any]:
        paths = tuple(sorted(self.arrays))
        children = [(jax.tree_util.DictKey(path), self.arrays[path]) for path in paths]
        return children, (paths, self.layout)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> "PackedTree":
        paths, layout = static
        return cls(dict(zip(paths, children, strict=True)), layout)


def pack(tree: ParamTree, layout: Layout) -> PackedTree:
    """Packs nested dicts of arrays, or of tuples of arrays. NumPy's arrays stay on the host."""
    arrays = flatten_dict(tree, sep="/")
    for members in layout:
        parts = [_merge_leading_axes(arrays.pop(member.path), len(member.leading_axes)) for member in members]
        arrays[members[0].path] = jax.tree.map(_concatenate, *parts)
    return PackedTree(arrays, layout)


def unpack(tree: Any) -> Any:
    """Returns any pytree with nested dicts in place of each `PackedTree`."""
    return jax.tree.map(lambda node: _unpack_one(node) if _is_packed(node) else node, tree, is_leaf=_is_packed)


def pack_like(tree: Any, like: Any) -> Any:
    """Undoes `unpack`: packs the parts of `tree` that are packed in `like`."""

    def pack_node(like_node: Any, node: Any) -> Any:
        return pack(node, like_node.layout) if _is_packed(like_node) else node

    return jax.tree.map(pack_node, like, tree, is_leaf=_is_packed)


def group_members(keys: Mapping[Member, Hashable]) -> Layout:
    """Returns the layout in which the members that have one key share a pack."""
    packs = collections.defaultdict(list)
    for member, key in keys.items():
        packs[key].append(member)
    return tuple(tuple(members) for members in packs.values() if len(members) > 1)


def pack_params(params: ParamTree, update_rule: Callable[[str], Hashable]) -> PackedTree:
    """Packs the parameters for whose paths `update_rule` gives the same value.

    The model stacks the parameters of like fields, and of like tasks, to run them as one. Such a family gets a pack of
    its own in the model's order, so that unpacking it and stacking it again cancel out.
    """
    shapes = {path: array.shape for path, array in flatten_dict(params, sep="/").items()}
    families = {path: _find_family(path, shape) for path, shape in shapes.items()}
    family_sizes = collections.Counter(families.values())

    keys: dict[Member, Hashable] = {}
    for path in sorted(shapes, key=lambda path: (_find_module_numbers(path), path)):
        shape = shapes[path]
        if family_sizes[families[path]] >= FEWEST_TO_VECTORISE:
            leading_axes = shape[:1] if _is_table(path) else ()
            keys[Member(path, leading_axes)] = (update_rule(path), families[path])
        elif math.prod(shape) < SMALL_ARRAY:
            keys[Member(path, shape)] = update_rule(path)
    return pack(params, group_members(keys))


def _find_family(path: str, shape: tuple[int, ...]) -> Hashable:
    """Returns what a parameter has in common with those of like fields or tasks."""
    shared_shape = shape[1:] if _is_table(path) else shape
    return _MODULE_NUMBER.sub("", path), shared_shape


def _find_module_numbers(path: str) -> list[int]:
    return [int(number) for number in _MODULE_NUMBER.findall(path)]


def _is_table(path: str) -> bool:
    """Returns whether the parameter's number of rows differs from field to field."""
    return path.endswith("ids/table") or path.startswith("levels_")


def _is_packed(node: Any) -> bool:
    return isinstance(node, PackedTree)


def _merge_leading_axes(arrays: Any, count: int) -> Any:
    return jax.tree.map(lambda array: array.reshape(-1, *array.shape[count:]), arrays)


def _concatenate(*arrays: Any) -> Any:
    return arrays[0].__array_namespace__().concat(arrays)


def _unpack_one(packed: PackedTree) -> ParamTree:
    arrays = dict(packed.arrays)
    for members in packed.layout:
        leaves, structure = jax.tree.flatten(arrays[members[0].path])
        leaf_parts = [_split(leaf, members) for leaf in leaves]
        for index, member in enumerate(members):
            arrays[member.path] = jax.tree.unflatten(structure, [parts[index] for parts in leaf_parts])
    return unflatten_dict(arrays, sep="/")


def _split(array: Any, members: tuple[Member, ...]) -> list[Any]:
    ends = list(itertools.accumulate(math.prod(member.leading_axes) for member in members))
    parts = array.__array_namespace__().split(array, ends[:-1])
    return [part.reshape(member.leading_axes + part.shape[1:]) for member, part in zip(members, parts, strict=True)]
