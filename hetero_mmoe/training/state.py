"""All that one training step hands to the next."""

from typing import Any, NamedTuple

import optax
from jaxtyping import Array, Int, UInt32

ParamTree = Any
"""Nested parameters, as `model.init` gives them."""


class TrainState(NamedTuple):
    """The parameters, and all else that a checkpoint needs to go on from a step.

    Some of these trees are a `PackedTree`, which joins many small arrays into a few long ones. `tables` always is.
    Under AdamW, so are `params`, `average` and the moments in `optimizer_state`: with nested dicts, a step on
    Census-Income was 19% slower, and took twice as long to compile. Any other optimizer gets the model's own tree.
    `packing.unpack(state)` has plain dicts throughout.
    """

    step: Int[Array, ""]  # the number of updates so far
    total_steps: Int[Any, ""]  # of the learning-rate schedule. As an array, it lets all runs share a compiled step
    params: ParamTree  # without the large tables
    average: ParamTree  # a moving average of `params`, which is what is validated and saved
    optimizer_state: optax.OptState
    tables: Any  # the large tables, as a `TableState` for each pack of them
    clock: UInt32[Array, ""]  # of the large tables' decay, in the ticks of `row_adagrad`
