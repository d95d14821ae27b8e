"""The loss of a batch and its gradients, summed over micro-batches and devices.

A micro-batch is small enough to stay in a core's cache. The tasks' losses are sums over rows, divided by a constant, so
they do not depend on how the batch is cut. Two things do: the masks of a module that uses the `dropout` key, of which
each micro-batch has its own, and a scalar that a module sows as a loss, which it computes from one micro-batch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict
from jaxtyping import Array, Bool, Float

from hetero_mmoe.devices.packed_inputs import scan
from hetero_mmoe.devices.placement import sum_over_devices
from hetero_mmoe.errors import InputError
from hetero_mmoe.model.fields import FieldModel, TableRows
from hetero_mmoe.training.packing import unpack
from hetero_mmoe.training.random_keys import make_key
from hetero_mmoe.training.state import ParamTree
from hetero_mmoe.training.tables import LookedUp, Positions, TableWeights, WorkingTables


class ObjectiveValue(NamedTuple):
    """Sums over the rows of a micro-batch."""

    total: Float[Array, ""]  # what is minimised
    tasks: Float[Array, " tasks"]  # what is logged
    is_real: Bool[Array, "*rows"]  # false for the rows that do not count, such as padding


Objective = Callable[[Any, TableRows, Any], ObjectiveValue]
"""A function of the bound model, the rows that it looks up in the large tables, and a micro-batch of examples."""


class Losses(NamedTuple):
    total: Float[Array, ""]
    tasks: Float[Array, " tasks"]
    auxiliary: dict[str, Float[Array, ""]]
    real_rows: Float[Array, ""]


def compute_gradients(
    model: FieldModel,
    objective: Objective,
    params: ParamTree,
    working: WorkingTables,
    examples_by_length_class: list[Any],
    batch_size: int,
) -> tuple[Losses, ParamTree, TableWeights]:
    """Returns the losses, and the total's gradients for `params` and for the working copies of the large tables.

    The total and the tasks' losses are divided by `batch_size`. The auxiliary ones are means over the real rows.
    """

    def compute_total(params: ParamTree, looked_up: LookedUp, examples: Any) -> tuple[Float[Array, ""], Losses]:
        losses = compute_losses(model, objective, unpack(params), working.split_by_field(looked_up), examples)
        return losses.total / batch_size, losses

    def add_micro_batch(gradients: Any, micro_batch: tuple[Positions, Any]) -> tuple[Any, Losses]:
        dense_gradients, table_gradients = gradients
        positions, examples = micro_batch
        differentiate = jax.grad(compute_total, argnums=(0, 1), has_aux=True)
        (of_params, of_look_ups), losses = differentiate(params, working.look_up(positions), examples)
        dense_gradients = optax.tree.add(dense_gradients, of_params)
        table_gradients = working.add_gradients(table_gradients, positions, of_look_ups)
        return (dense_gradients, table_gradients), losses

    gradients = (optax.tree.zeros_like(params), working.zero_gradients())
    length_class_losses = []
    for index, examples in enumerate(examples_by_length_class):
        gradients, losses = scan(add_micro_batch, gradients, (working.find_positions(index), examples))
        length_class_losses.append(losses)

    sums = jax.tree.map(lambda *parts: jnp.concatenate(parts).sum(axis=0), *length_class_losses)
    sums, (dense_gradients, table_gradients) = sum_over_devices((sums, gradients))
    auxiliary = {name: value / sums.real_rows.clip(min=1) for name, value in sums.auxiliary.items()}
    losses = Losses(sums.total / batch_size, sums.tasks / batch_size, auxiliary, sums.real_rows)
    return losses, dense_gradients, table_gradients


def compute_losses(
    model: FieldModel, objective: Objective, params: ParamTree, table_rows: TableRows, examples: Any
) -> Losses:
    """Returns the sums over one micro-batch of the objective, and of the losses that the model's modules sow."""
    # A row's seed follows from the run's seed, the step and the row. So each micro-batch has a key of its own.
    dropout_key = make_key(examples.seeds[0])
    value: Any
    value, collections = model.apply(
        {"params": params},
        table_rows,
        examples,
        method=objective,
        rngs={"dropout": dropout_key},
        mutable=["losses", "intermediates"],
    )
    auxiliary = _sum_sown_losses(collections.get("losses", {}), value.is_real)
    total = value.total + sum(auxiliary.values())
    return Losses(total, value.tasks, auxiliary, value.is_real.sum(dtype=jnp.float32))


def _sum_sown_losses(sown: Any, is_real: Bool[Array, "*rows"]) -> dict[str, Float[Array, ""]]:
    """Sums each name's values over the real rows, and over the modules that sowed it. A scalar holds for every row."""
    sums: dict[str, Any] = {}
    for path, values in flatten_dict(sown).items():
        name = path[-1]
        for value in jax.tree.leaves(values):
            if jnp.shape(value) not in ((), is_real.shape):
                raise InputError(
                    f"The auxiliary loss {'/'.join(path)!r} has the shape {jnp.shape(value)}. "
                    f"Sow a scalar, or a value for each row, which here is the shape {is_real.shape}."
                )
            sums[name] = sums.get(name, 0) + jnp.where(is_real, value, 0).sum(dtype=jnp.float32)
    return sums
