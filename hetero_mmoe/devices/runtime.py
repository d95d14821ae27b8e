"""Sets up the process for JAX, and for being asked to stop."""

import contextlib
import ctypes
import functools
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

import jax

from hetero_mmoe.cores import usable_cores
from hetero_mmoe.storage import files

_MOST_CPU_DEVICES = 8
_CACHE = {"jax_compilation_cache_max_size": 500_000_000, "jax_persistent_cache_min_compile_time_secs": 0.1}


def set_up() -> None:
    """Sets JAX's devices and cache, before JAX is first used. Settings that the user has made are kept."""
    if jax.config.values["jax_num_cpu_devices"] < 0 and "device_count" not in os.environ.get("XLA_FLAGS", ""):
        # The products here are too small for XLA to share among cores, so each core gets its own rows.
        with contextlib.suppress(RuntimeError):  # JAX has been used, and has its devices
            jax.config.update("jax_num_cpu_devices", min(usable_cores(), _MOST_CPU_DEVICES))
    if jax.config.values["jax_compilation_cache_dir"] is None:
        (compiled := files.cache_root() / "compiled").mkdir(mode=0o700, exist_ok=True)
        jax.config.update("jax_compilation_cache_dir", str(compiled / "bounded"))  # JAX evicts only what it wrote so
        for key, value in _CACHE.items():
            if key.upper() not in os.environ:
                jax.config.update(key, value)
    keep_freed_memory()
    _hide_orphaned_writes()


@functools.cache
def _hide_orphaned_writes() -> None:
    """A save that fails is reported once. TensorStore would add a traceback for each write that was under way."""
    usual = sys.unraisablehook
    sys.unraisablehook = lambda lost: None if str(lost.exc_value) == "Event loop is closed" else usual(lost)
    logging.getLogger("asyncio").setLevel(logging.CRITICAL)


def keep_freed_memory() -> None:
    """XLA allocates its scratch space on every call, and glibc would fetch it anew from the kernel."""
    trim_threshold, top_pad, most_mappings, most_arenas = -1, -2, -4, -8
    with contextlib.suppress(OSError, AttributeError):  # another C library
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 256 << 20)
        libc.mallopt(top_pad, 64 << 20)  # a whole heap of a thread's arena, which is then never given up
        libc.mallopt(most_mappings, 0)
        libc.mallopt(most_arenas, 1)  # only the main one keeps a large block


@contextlib.contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM sets the event, so that the loop can save. A second acts at once."""
    stop = threading.Event()
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()

    def restore() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def request(*_: Any) -> None:
        stop.set()
        restore()

    handlers = {number: signal.signal(number, request) for number in numbers}
    try:
        yield stop
    finally:
        restore()
