"""Runs a model's forward pass on all devices, and brings the results back to every process."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from hetero_mmoe.data.batching.batches import PADDING
from hetero_mmoe.devices.packed_inputs import scan
from hetero_mmoe.devices.placement import AXIS, Placement
from hetero_mmoe.storage.saved_model import Params

Programs = dict[Hashable, Any]
"""One model's compiled forward passes, by the shapes of their inputs. Sharing it saves compiling them again."""


class ParallelForward:
    """Applies `forward(params, micro_batch, state) -> (results, state)` to every micro-batch, on all devices.

    It compiles once for each shape of inputs. A pass that carries nothing from batch to batch has None as its state.
    """

    def __init__(
        self, forward: Callable[[Params, Any, Any], tuple[Any, Any]], placement: Placement, programs: Programs
    ) -> None:
        self._forward = forward
        self._placement = placement
        self._programs = programs

    def __call__(self, params: Params, inputs: Any, states: Any = None) -> tuple[Any, Any]:
        """Returns the results on the host, and the next states, which stay on the devices.

        All arrays lead with (devices, micro-batches). Only the `inputs` have just this process's devices.
        """
        packed = self._placement.put(inputs)
        shapes = (packed.structure, packed.contents)
        if shapes not in self._programs:
            self._programs[shapes] = self._placement.compile_forward(self._run_on_device, (params, states), packed)
        results, states = self._programs[shapes]((params, states), packed)
        return jax.device_get(results), states

    def _run_on_device(self, resident: tuple[Params, Any], micro_batches: Any) -> tuple[Any, Any]:
        params, all_states = resident
        states = jax.tree.map(lambda leaf: leaf[jax.lax.axis_index(AXIS)], all_states)

        def run_one(_: None, inputs: tuple[Any, Any]) -> tuple[None, tuple[Any, Any]]:
            return None, self._forward(params, *inputs)

        _, results_and_states = scan(run_one, None, (micro_batches, states))
        return jax.lax.all_gather(results_and_states, AXIS)


def collect_in_order(parts: Iterable[tuple[Int[np.ndarray, "devices micro B"], Any]]) -> Any:
    """Joins results that each come with their rows' numbers, in the order of those numbers and without padding."""
    unpadded = [_drop_padding(rows, results) for rows, results in parts]
    rows, results = jax.tree.map(lambda *arrays: np.concatenate(arrays), *unpadded)
    order = rows.argsort()
    return jax.tree.map(lambda array: array[order], results)


def _drop_padding(rows: Int[np.ndarray, "devices micro B"], results: Any) -> tuple[Int[np.ndarray, " rows"], Any]:
    is_real = rows != PADDING
    return jax.tree.map(lambda array: array[is_real], (rows, results))
