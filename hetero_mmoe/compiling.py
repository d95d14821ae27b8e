"""The compiler options that training, scoring and serving share."""

import functools
from collections.abc import Callable
from typing import Any

import jax

_CPU_OPTIONS: dict[str, Any] = {
    # XLA's CPU library is faster than its own code at matrix products, and slower at the reductions here.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    "xla_cpu_use_fusion_emitters": False,  # the older ones take a third less time to compile
}


@functools.cache
def options(runs_once: bool = False) -> dict[str, Any] | None:
    """Optimising a small program that runs once takes longer than it saves."""
    if jax.default_backend() != "cpu":
        return None
    known = {key: value for key, value in _CPU_OPTIONS.items() if _is_known(key, value)}
    return known | ({"xla_backend_optimization_level": 0} if runs_once else {})


@functools.cache
def _is_known(key: str, value: Any) -> bool:
    """These options are experimental, and may go."""
    try:
        jax.jit(lambda x: x).lower(0).compile({key: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True


def exact(function: Callable[..., Any]) -> Callable[..., Any]:
    """Scores must agree however they are computed. By default, a GPU or a TPU rounds the factors of a product."""
    return jax.default_matmul_precision("highest")(function)


def jit(function: Callable[..., Any]) -> Any:
    """Compiles a function whose results are scores, or lead to them."""
    return jax.jit(exact(function), compiler_options=options())
