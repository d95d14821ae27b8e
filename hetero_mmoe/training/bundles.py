"""Lays arrays that are updated alike end to end, so that a step has one operation for them all, not one for each."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

Shape = tuple[int, ...]


@jax.tree_util.register_static
@dataclass(frozen=True)
class Bundles:
    """A bundle goes by the path of its first member. Some leading axes of each become the bundle's first.

    With all of its axes a member is flattened, with one it is concatenated, and with none it is stacked. A path's value
    may be a tree of arrays, on the host or on a device.
    """

    groups: tuple[tuple[tuple[str, Shape], ...], ...] = ()

    @classmethod
    def of(cls, members: Iterable[tuple[Hashable, str, Shape]]) -> "Bundles":
        """Bundles the paths of one kind. Takes each one's kind, path and leading axes."""
        groups: dict[Hashable, list[tuple[str, Shape]]] = {}
        for kind, path, axes in members:
            groups.setdefault(kind, []).append((path, axes))
        return cls(tuple(tuple(group) for group in groups.values() if len(group) > 1))

    def members(self, path: str) -> list[str]:
        return next(([member for member, _ in group] for group in self.groups if group[0][0] == path), [path])

    def joined(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        found = dict(arrays)
        for group in self._among(arrays):
            found[group[0][0]] = jax.tree.map(_joiner(group), *[found.pop(path) for path, _ in group])
        return found

    def split(self, bundles: Mapping[str, Any]) -> dict[str, Any]:
        found = dict(bundles)
        for group in self._among(bundles):
            leaves, structure = jax.tree.flatten(bundles[group[0][0]])
            ends = np.cumsum([np.prod(axes, dtype=int) for _, axes in group])[:-1]
            pieces = zip(*(x.__array_namespace__().split(x, ends) for x in leaves), strict=True)
            for (path, axes), own in zip(group, pieces, strict=True):
                found[path] = jax.tree.unflatten(structure, [x.reshape((*axes, *x.shape[1:])) for x in own])
        return found

    def _among(self, arrays: Mapping[str, Any]) -> list[tuple[tuple[str, Shape], ...]]:
        return [group for group in self.groups if group[0][0] in arrays]


def _joiner(group: tuple[tuple[str, Shape], ...]) -> Callable[..., Any]:
    def join(*arrays: Any) -> Any:
        rows = [x.reshape(-1, *x.shape[len(axes) :]) for x, (_, axes) in zip(arrays, group, strict=True)]
        return rows[0].__array_namespace__().concat(rows)

    return join
