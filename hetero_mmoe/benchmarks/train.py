"""Whole training steps, ours against torch-rechub's. Each workload has a process and all the cores to itself."""

import dataclasses
import importlib
import importlib.util
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from hetero_mmoe.benchmarks import measure
from hetero_mmoe.benchmarks.workloads import Workload

_MODULES = {"hetero_mmoe": "hetero_mmoe.benchmarks.ours", "torch_rechub": "hetero_mmoe.benchmarks.rechub"}


def _against_rechub(**settings: Any) -> tuple[Workload, Workload]:
    ours = Workload("hetero_mmoe", **settings)
    return ours, dataclasses.replace(ours, library="torch_rechub", attention="mha")


COMPARISONS = {
    "MLA against BST, history 50": _against_rechub(history=50),
    "MLA against BST, history 256": _against_rechub(history=256),
    "MLA against BST, history 1,024": _against_rechub(history=1024, batch_size=128),
    "MHA against BST, history 256": _against_rechub(history=256, attention="mha"),
    "MMoE against MMoE, 1,000 ids": _against_rechub(ids=1_000),
    "MMoE against MMoE, 100,000 ids": _against_rechub(ids=100_000),
    "2^14 against 2^22 buckets": tuple(Workload("hetero_mmoe", 50, ids=2**power) for power in (14, 22)),
    "History 1,024 against 16,384": (
        Workload("hetero_mmoe", 1024, batch_size=128),
        Workload("hetero_mmoe", 16_384, batch_size=8),
    ),
}


def run(names: list[str], seconds: float, say: Callable[[str], None]) -> dict[str, Any]:
    """The ratio is the second's step time over the first's. Each pair has equally many events in a step."""
    timings: dict[Workload, dict[str, Any]] = {}
    comparisons = []
    for name in names:
        say(name)
        for workload in COMPARISONS[name]:
            if workload not in timings:
                timings[workload] = dataclasses.asdict(workload) | _in_own_process(workload, seconds)
        first, second = (timings[workload] for workload in COMPARISONS[name])
        ratio = second["median_s"] / first["median_s"] if "median_s" in first and "median_s" in second else None
        comparisons.append({"name": name, "first": first, "second": second, "ratio": ratio})
    return {"format_version": measure.FORMAT_VERSION, "machine": measure.machine(), "comparisons": comparisons}


def _in_own_process(workload: Workload, seconds: float) -> dict[str, Any]:
    if importlib.util.find_spec(workload.library) is None:
        return {"skipped": "needs the `peers` extra"}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            return process.submit(_time, workload, seconds).result()
        except (BrokenProcessPool, MemoryError):
            return {"skipped": "its process died, perhaps for lack of memory"}


def _time(workload: Workload, seconds: float) -> dict[str, Any]:
    module, started = importlib.import_module(_MODULES[workload.library]), time.perf_counter()
    (step := module.training_step(workload))()
    setup = time.perf_counter() - started
    timing = measure.timed(step, seconds)
    return timing | {
        "rows_per_s": workload.batch_size / timing["median_s"],
        "setup_s": setup,
        "versions": module.VERSIONS,
    }
