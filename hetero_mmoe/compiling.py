"""The compiler options that training, scoring and serving share."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax

Use = Literal["once", "briefly", "long"]

# XLA's CPU library is faster than its own code at matrix products, and slower at the reductions here.
_LONG = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
# The older emitters take a third less time to compile, and their code runs about a tenth slower.
_BRIEFLY = _LONG | {"xla_cpu_use_fusion_emitters": False}
_CPU_OPTIONS: dict[Use, dict[str, Any]] = {
    "long": _LONG,
    "briefly": _BRIEFLY,
    "once": _BRIEFLY | {"xla_backend_optimization_level": 0},
}


def options(use: Use = "long") -> dict[str, Any] | None:
    """Optimising a program that runs only for a short while takes longer than it saves."""
    if jax.default_backend() != "cpu":
        return None
    return {key: value for key, value in _CPU_OPTIONS[use].items() if _is_known(key, value)}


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
