"""All that one training step hands to the next."""

from typing import Any, NamedTuple

import optax
from jaxtyping import Array, Int, UInt32

ParamTree = Any
"""Nested parameters, as `model.init` gives them."""


class TrainState(NamedTuple):
    """For speed, a tree in here may be held as a `PackedTree`. `packing.unpack(state)` has plain dicts throughout."""

    step: Int[Array, ""]  # the number of updates so far
    total_steps: Int[Any, ""]  # that the schedule spans. As an array, it lets runs of any length share a compiled step
    params: ParamTree  # without the large tables
    average: ParamTree  # a moving average of `params`, which is what is validated and saved
    optimizer_state: optax.OptState
    tables: Any  # the large tables, each a `TableState` at its parameter's path
    clock: UInt32[Array, ""]  # of the large tables' decay, in the ticks of `row_adagrad`
