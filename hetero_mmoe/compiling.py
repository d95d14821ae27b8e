"""The compiler options that training, scoring and serving share."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax

from hetero_mmoe.cores import usable_cores

Use = Literal["once", "briefly", "long"]

_LONG: dict[str, Any] = {
    # XLA's CPU library is faster than its own code at matrix products, and slower at the reductions here.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    # This pass drops the optimization barriers before loops are fused. See `cpu_layers.materialise`.
    "xla_disable_hlo_passes": "cse_barrier_expander",
    "xla_cpu_prefer_vector_width": 512,  # where the processor has such vectors
}
# These take about 60% as long to compile, and their code takes up to a third longer to run.
_BRIEFLY = _LONG | {
    "xla_cpu_use_fusion_emitters": False,
    "xla_llvm_disable_expensive_passes": True,
    "xla_backend_optimization_level": 1,
}
_CPU_OPTIONS: dict[Use, dict[str, Any]] = {
    "long": _LONG,
    "briefly": _BRIEFLY,
    "once": _BRIEFLY | {"xla_backend_optimization_level": 0},
}
_FEW_STEPS = 10
_MANY_STEPS = 300


def options(use: Use = "long") -> dict[str, Any] | None:
    """Optimising a program that runs only for a short while takes longer than it saves."""
    if jax.default_backend() != "cpu":
        return None
    if jax.config.values["jax_disable_most_optimizations"]:
        use = "once"
    return {key: value for key, value in _CPU_OPTIONS[use].items() if _is_known(key, value)}


def choose_spread_options(use: Use) -> dict[str, Any] | None:
    """Returns the options of a program that all devices run at once."""
    chosen = options(use)
    if chosen and "xla_disable_hlo_passes" in chosen and jax.local_device_count() >= usable_cores():
        # No core is idle, so a loop that is split among threads only waits for them.
        chosen["xla_disable_hlo_passes"] += ",cpu-parallel-task-assigner"
    return chosen


def choose_step_options(steps: int) -> dict[str, Any] | None:
    """Returns the options that finish a run of so many steps soonest."""
    if steps <= _FEW_STEPS:
        return choose_spread_options("once")
    return choose_spread_options("briefly" if steps < _MANY_STEPS else "long")


@functools.cache
def _is_known(key: str, value: Any) -> bool:
    """These options are experimental, and may go."""
    try:
        jax.jit(jax.lax.optimization_barrier).lower(0).compile({key: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True


def exact(function: Callable[..., Any]) -> Callable[..., Any]:
    """Scores must agree however they are computed. By default, a GPU or a TPU rounds the factors of a product."""
    return jax.default_matmul_precision("highest")(function)


def jit(function: Callable[..., Any]) -> Any:
    """Compiles a function whose results are scores, or lead to them."""
    return jax.jit(exact(function), compiler_options=options())
