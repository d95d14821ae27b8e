"""Runs modules that differ only in their parameters as one, so that a program does not grow with their number."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

FEWEST = 4  # with fewer, the copies that stacking makes cost more than it saves


def together(modules: Sequence[nn.Module], *inputs: Any, without: str = "") -> Any:
    """Returns what each module gives for its own slice of the `inputs`, stacked likewise, along the first axis.

    Each keeps its own parameters. They may differ in shape under the name `without`, which the call must not read.
    """
    one = modules[0].clone(parent=None, name=None)
    if modules[0].is_initializing() and not set(modules[0].variables.get("params", {})) - {without}:
        keys = jax.random.split(modules[0].make_rng("params"), len(modules))
        for name, stacked in jax.vmap(one.init)(keys, *inputs).get("params", {}).items():
            for module, own in zip(modules, unstacked(stacked), strict=True):
                module.put_variable("params", name, own)
    params = [{name: x for name, x in m.variables.get("params", {}).items() if name != without} for m in modules]
    return jax.vmap(one.apply)({"params": jax.tree.map(lambda *own: jnp.stack(own), *params)}, *inputs)


def unstacked(tree: Any) -> list[Any]:
    leaves, structure = jax.tree.flatten(tree)
    return [jax.tree.unflatten(structure, own) for own in zip(*map(jnp.unstack, leaves), strict=True)]
