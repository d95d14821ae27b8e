"""The cores that this process may use, and work that runs ahead on them."""

import atexit
import collections
import contextlib
import functools
import gc
import os
import platform
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


@functools.cache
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


def use_fewer_cores(cores: int) -> None:
    """Leaves the other cores to other processes. It must come before JAX is first used."""
    for variable in ("LOKY_MAX_CPU_COUNT", "OMP_NUM_THREADS", "PJRT_NPROC"):  # the first is joblib's
        limit = os.environ.get(variable, "")
        os.environ[variable] = str(min(cores, int(limit)) if limit.isdecimal() else cores)
    usable_cores.cache_clear()
    limit_thread_pools()


def collect_garbage_rarely() -> None:
    """Importing and tracing make millions of objects, and few of them are garbage. It acts on the whole process."""
    gc.set_threshold(100_000, 50, 100)
    atexit.register(gc.freeze)  # or Python would search them all again on its way out


def machine() -> dict[str, Any]:
    processor = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    return {"processor": processor, "cores": usable_cores(), "python": platform.python_version()}


def map_on_cores(work: Callable[[Item], Result], items: Iterable[Item], most_threads: int = 0) -> list[Result]:
    """Returns `work` of each item, with a thread on each core. That pays where `work` is mostly NumPy's or the like."""
    with ThreadPoolExecutor(min(usable_cores(), most_threads or usable_cores())) as pool:
        return list(pool.map(work, items))


def read_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """Yields the `items`, none of which may be None, while a thread makes the next one."""
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(next, items, None)
        while (item := pending.result()) is not None:
            pending = pool.submit(next, items, None)
            yield item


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
