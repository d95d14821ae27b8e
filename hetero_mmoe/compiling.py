"""The compiler options that training, scoring and serving share."""

import functools
from collections.abc import Callable
from typing import Any

import jax

# XLA's CPU library is faster than its own code at matrix products, and slower at the reductions here.
_CPU_OPTIONS: dict[str, Any] = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}


@functools.cache
def options() -> dict[str, Any] | None:
    if jax.default_backend() != "cpu":
        return None
    try:
        jax.jit(abs).lower(0).compile(_CPU_OPTIONS)
    except jax.errors.JaxRuntimeError:  # the option is experimental, and may go
        return None
    return _CPU_OPTIONS


def jit(function: Callable[..., Any]) -> Any:
    return jax.jit(function, compiler_options=options())
