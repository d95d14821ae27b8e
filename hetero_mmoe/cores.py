"""The cores that this process may use, and work that runs ahead on them."""

import collections
import contextlib
import os
import platform
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def usable_cores() -> int:
    """Counts the cores that the process's affinity and its container's CPU quota leave it."""
    import joblib  # slow to import

    return joblib.cpu_count()


def limit_thread_pools() -> None:
    """Sizes the thread pools of libraries that would count the host's cores. Settings that the user has made are kept.

    It acts on the whole process and its children, and must come before those libraries are imported.
    """
    from threadpoolctl import ThreadpoolController

    cores = usable_cores()
    os.environ.setdefault("OMP_NUM_THREADS", str(cores))  # OpenMP, OpenBLAS and Arrow
    os.environ.setdefault("PJRT_NPROC", str(cores))  # XLA
    for library in ThreadpoolController().lib_controllers:  # joblib has already imported NumPy, with its BLAS
        library.set_num_threads(min(library.num_threads or cores, cores))


def machine() -> dict[str, Any]:
    processor = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    return {"processor": processor, "cores": usable_cores(), "python": platform.python_version()}


def prefetched(load: Callable[[Item], Result], items: Iterable[Item], threads: int = 1) -> Iterator[Result]:
    """Yields `map(load, items)`, with threads that work a few items ahead."""
    with ThreadPoolExecutor(threads) as pool:
        pending: collections.deque[Future[Result]] = collections.deque()
        for item in items:
            pending.append(pool.submit(load, item))
            if len(pending) > threads + 2:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
