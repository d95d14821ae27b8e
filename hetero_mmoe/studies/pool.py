"""Does several of an experiment's runs at a time, each on its own share of the cores.

One run makes poor use of a second core: it starts on one thread, and its devices wait for each other in every step.
"""

import importlib.util
import os
import queue
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import TypeVar

from hetero_mmoe.cores import usable_cores
from hetero_mmoe.data.store import Store
from hetero_mmoe.studies.runs import Run
from hetero_mmoe.studies.worker import POLL_SECONDS, Worker

Item = TypeVar("Item")
_MOST_WORKERS = 4
_BYTES_OF_A_WORKER = 4 * 10**9
_MOST_ROWS_AND_EVENTS = 3 * 10**6  # of a log whose runs fit into that memory


def choose_worker_count(store: Store, runs: Sequence[Run], searches: int) -> int:
    """Returns how many of a log's `runs` to do at a time. It is 1 wherever they might crowd each other out.

    A table compares their speeds, so once a run has finished, the others get as many cores as it had.
    """
    most = searches or len(runs) // 2  # with only one run each, a quick worker's cores would idle beside a slow one
    finished = next((run for run in runs if run.status == "finished"), None)
    if finished:
        most = usable_cores() // finished.record()["machine"]["cores"]
    has_accelerator = any(importlib.util.find_spec(plugin) for plugin in ("jax_plugins", "libtpu"))
    has_chosen_devices = "JAX_NUM_CPU_DEVICES" in os.environ or "device_count" in os.environ.get("XLA_FLAGS", "")
    is_large = len(store) + store.manifest["summary"]["events"] > _MOST_ROWS_AND_EVENTS
    if has_accelerator or has_chosen_devices or is_large:
        return 1
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(min(most, usable_cores(), memory // _BYTES_OF_A_WORKER, _MOST_WORKERS), 1)


class WorkerPool:
    """So many workers for one log. Close it after the last run."""

    def __init__(self, store: Store, location: str, size: int) -> None:
        self._stop = threading.Event()
        cores = max(usable_cores() // size, 1) if size > 1 else None
        self._workers = [Worker(store, location, cores, self._stop) for _ in range(size)]

    def share_out(self, work: Callable[[Item, Worker], None], items: Iterable[Item]) -> None:
        """Calls `work` for each item in order, with the next free worker. On Ctrl-C, it waits for the runs to save."""
        if len(self._workers) == 1:
            for item in items:
                work(item, self._workers[0])
            return

        free_workers = queue.SimpleQueue[Worker]()
        for worker in self._workers:
            free_workers.put(worker)

        def work_with_free_worker(item: Item) -> None:
            worker = free_workers.get()
            try:
                if not self._stop.is_set():
                    work(item, worker)
            finally:
                free_workers.put(worker)

        with ThreadPoolExecutor(len(self._workers)) as threads:
            try:
                pending = {threads.submit(work_with_free_worker, item) for item in items}
                while pending:
                    done, pending = wait(pending, POLL_SECONDS, FIRST_EXCEPTION)  # an endless wait can miss a signal
                    for future in done:
                        future.result()
            except BaseException as error:
                self._stop.set()
                if isinstance(error, KeyboardInterrupt):
                    raise KeyboardInterrupt("The same command resumes.") from None
                raise

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
