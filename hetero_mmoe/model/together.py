"""Vectorises modules that differ only in their parameters, so that a program does not grow with their number."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

FEWEST_TO_VECTORISE = 4
"""With fewer modules than this, stacking their parameters costs more than one `vmap` saves."""


def apply_vectorised(modules: Sequence[nn.Module], *inputs: Any, without: str = "") -> Any:
    """Applies module i to slice i of the `inputs`, in one `vmap`, and returns the results stacked along the first axis.

    Each module keeps its own parameters, draws its own dropout, and sows its own auxiliary losses. Their parameters
    must have equal shapes, except those under the name `without`, which the call must not read.
    """
    template = modules[0].clone(parent=None, name=None)

    def get_params(module: nn.Module) -> dict[str, Any]:
        return {name: value for name, value in module.variables.get("params", {}).items() if name != without}

    if modules[0].is_initializing() and not all(get_params(module) for module in modules):
        keys = jax.random.split(modules[0].make_rng("params"), len(modules))
        initial = jax.vmap(template.init)(keys, *inputs).get("params", {})
        for module, params in zip(modules, _unstack(initial, len(modules)), strict=True):
            if not get_params(module):  # one that has been called before keeps its parameters
                _put_variables(module, "params", params)

    params = jax.tree.map(lambda *leaves: jnp.stack(leaves), *map(get_params, modules))
    rngs = {}
    if modules[0].has_rng("dropout"):
        rngs["dropout"] = jax.random.split(modules[0].make_rng("dropout"), len(modules))

    def apply(params: Any, rngs: Any, *inputs: Any) -> Any:
        return template.apply({"params": params}, *inputs, rngs=rngs, mutable="losses")

    outputs, sown = jax.vmap(apply)(params, rngs, *inputs)
    if modules[0].is_mutable_collection("losses"):
        for module, losses in zip(modules, _unstack(sown.get("losses", {}), len(modules)), strict=True):
            _sow_losses(module, losses)
    return outputs


def _unstack(tree: Any, count: int) -> list[Any]:
    """Splits a tree of stacked arrays into `count` trees."""
    leaves, structure = jax.tree.flatten(tree)
    slices = [jnp.unstack(leaf) for leaf in leaves]
    return [jax.tree.unflatten(structure, [of_leaf[i] for of_leaf in slices]) for i in range(count)]


def _put_variables(module: nn.Module, collection: str, variables: dict[str, Any]) -> None:
    for name, value in variables.items():
        module.put_variable(collection, name, value)


def _sow_losses(module: nn.Module, losses: dict[str, Any]) -> None:
    """Appends a nested dict of tuples, as `sow` makes it, to the losses that the module has sown before."""
    merged = flatten_dict(module.variables.get("losses", {}))
    for path, values in flatten_dict(losses).items():
        merged[path] = merged.get(path, ()) + values
    _put_variables(module, "losses", unflatten_dict(merged))
