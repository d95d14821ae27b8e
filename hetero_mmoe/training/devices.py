"""Sets up the process for JAX, and spreads work over the local devices."""

import contextlib
import ctypes
import os
from collections.abc import Callable
from typing import Any

import jax

from hetero_mmoe import files

AXIS = "devices"
_MOST_CPU_DEVICES = 8


def set_up() -> None:
    """For a program's entry point, before JAX is first used. Settings that the user has made are kept."""
    if jax.config.values["jax_num_cpu_devices"] < 0 and "device_count" not in os.environ.get("XLA_FLAGS", ""):
        # The products here are too small for XLA to share among cores, so each core gets its own rows.
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        with contextlib.suppress(RuntimeError):  # JAX has been used, and has its devices
            jax.config.update("jax_num_cpu_devices", min(cores, _MOST_CPU_DEVICES))
    if jax.config.values["jax_compilation_cache_dir"] is None:
        compiled = files.cache_root() / "compiled"
        compiled.mkdir(mode=0o700, exist_ok=True)
        jax.config.update("jax_compilation_cache_dir", str(compiled))
    _keep_freed_memory()


def _keep_freed_memory() -> None:
    """XLA allocates its scratch space on every call, and glibc would fetch it anew from the kernel."""
    trim_threshold, mmap_threshold = -1, -3
    with contextlib.suppress(OSError, AttributeError):  # another C library
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 256 << 20)
        libc.mallopt(mmap_threshold, 32 << 20)


def replicated(tree: Any) -> Any:
    mesh = jax.sharding.Mesh(jax.local_devices(), AXIS)
    return jax.device_put(tree, jax.NamedSharding(mesh, jax.P()), may_alias=False)


def parallel_step(step: Callable[..., Any]) -> Any:
    """`step(state, inputs)` on every device. The state is replicated, and updated in place."""
    return jax.pmap(step, AXIS, in_axes=(None, 0), out_axes=None, donate_argnums=0)


def layout(rows: int, length: int, micro_batch_tokens: int) -> tuple[int, int, int]:
    """The shape (devices, micro-batches, rows) that holds `rows` with histories of `length` events."""
    devices = jax.local_device_count()
    share = -(-rows // devices)
    most = max(micro_batch_tokens // max(length, 8), 1) if jax.default_backend() == "cpu" else share
    micro_batches = -(-share // most)
    return devices, micro_batches, -(-share // micro_batches)
