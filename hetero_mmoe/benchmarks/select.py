"""mRMR against its peers on the same tables, and its time and memory on Parquet files of growing length."""

import importlib.metadata
import importlib.util
import multiprocessing
import re
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy.special import expit

from hetero_mmoe import spark_session
from hetero_mmoe.benchmarks import measure
from hetero_mmoe.cores import machine
from hetero_mmoe.selection import select
from hetero_mmoe.storage import files

Picks = Callable[[], list[int]]
_MODULES = {"mrmrs": "mrmrs", "mrmr_selection": "mrmr", "fast-select": "fast_select"}
_FACTORS, _LEVELS, _GROUP_ROWS, _FEWEST_TURNS = 10, 10, 25_000, 3


class Work(NamedTuple):
    method: str
    rows: int
    columns: int
    k: int
    peers: tuple[str, ...] = ()
    source: str = "memory"  # or "Spark", or "Parquet"

    @property
    def name(self) -> str:
        return f"{self.method}, {self.source}, {self.rows:,} x {self.columns:,}, K={self.k}"


WORKS = (
    Work("FCQ", 100_000, 500, 30, ("mrmrs", "mrmr_selection")),
    Work("FCQ", 1_000, 5_000, 50, ("mrmrs",)),
    Work("MID", 100_000, 200, 20, ("fast-select",)),
    Work("FCQ", 20_000, 30, 5, ("mrmr_selection",), "Spark"),
    *(
        Work(method, rows, 1_000, 30, (), "Parquet")
        for rows in (250_000, 500_000, 1_000_000)
        for method in ("FCQ", "MID")
    ),
)


def run(works: Sequence[Work], seconds: float, say: Callable[[str], None]) -> Iterator[dict[str, Any]]:
    """Yields the content of select.json, as it grows. Each work is measured in a new process."""
    say(measure.estimate(sum(5 + seconds + 6e-8 * x.rows * x.columns + 60 * len(_installed(x)) for x in works)))
    records = []
    with files.scratch() as scratch:
        for work in works:
            say(f"Measuring {work.name}")
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                if work.source == "Parquet":
                    found = process.submit(_from_parquet, work, _parquet(work, scratch)).result()
                else:
                    found = process.submit(_compared, work, seconds).result()
            records.append(work._asdict() | {"name": work.name} | found)
            yield {"format_version": measure.FORMAT_VERSION, "machine": machine(), "records": list(records)}


def _table(rows: int, columns: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Returns columns and a binary target. A third are noisy views of ten factors that drive it, the rest noise."""
    random, shown = np.random.default_rng([seed, 1]), columns // 3
    factors, values = random.normal(size=(rows, _FACTORS)), random.normal(size=(rows, columns))
    values[:, :shown] += factors[:, np.arange(shown) % _FACTORS] * np.random.default_rng(0).uniform(0.2, 2, (1, shown))
    return values, (random.random(rows) < expit(factors @ np.linspace(1, 0.2, _FACTORS))).astype(int)


def _compared(work: Work, seconds: float) -> dict[str, Any]:
    warnings.simplefilter("ignore")  # the peers'
    values, target = _table(work.rows, work.columns)
    if work.source == "memory":
        if work.method == "MID":  # the peer takes discrete columns only
            values = np.searchsorted(np.linspace(-2, 2, _LEVELS - 1), values).astype(np.int8)
        calls = {"ours": lambda: select(values, target, work.k, method=work.method).features}
        return _in_turns(calls | {peer: _peer(peer, values, target, work) for peer in _installed(work)}, seconds)
    if not importlib.util.find_spec("pyspark"):
        return {"skipped": "needs `pip install 'hetero-mmoe[spark]'`"}
    with spark_session.session(None) as session:
        table = pa.table({str(i): column for i, column in enumerate(values.T)} | {"y": target})
        (frame := session.createDataFrame(table).repartition(2).cache()).count()
        calls = {"ours": lambda: list(map(int, select(frame, "y", work.k).features))}
        return _in_turns(calls | {peer: _spark_peer(frame, work) for peer in _installed(work)}, seconds)


def _installed(work: Work) -> list[str]:
    return [peer for peer in work.peers if importlib.util.find_spec(_MODULES[peer])]


def _peer(name: str, values: np.ndarray, target: np.ndarray, work: Work) -> Picks:
    """Returns a call of the peer's selection, on its own kind of table, which is made beforehand."""
    module = importlib.import_module(_MODULES[name])
    if name == "fast-select":
        return lambda: module.mRMR(work.k, work.method, "cpu").fit(values, target).top_features_.tolist()
    if name == "mrmrs":
        import polars as pl

        frame, series = pl.DataFrame(values, [str(i) for i in range(work.columns)], orient="row"), pl.Series(target)
        return lambda: [int(pick.name) for pick in module.mrmr(frame, series, work.k, "classification")]
    import pandas as pd

    inputs = pd.DataFrame(values), pd.Series(target)
    return lambda: module.mrmr_classif(*inputs, work.k, show_progress=False)


def _spark_peer(frame: Any, work: Work) -> Picks:
    module = importlib.import_module("mrmr.spark")
    return lambda: list(map(int, module.mrmr_classif(frame, work.k, "y", show_progress=False)))


def _in_turns(calls: dict[str, Picks], seconds: float) -> dict[str, Any]:
    """A first call, which compiles or starts workers, is not timed."""
    picks, times = {name: call() for name, call in calls.items()}, {name: list[float]() for name in calls}
    for turn in range(1, _FEWEST_TURNS + 1):
        for name, own in times.items():
            while len(own) < turn or sum(own) < seconds * turn / _FEWEST_TURNS:
                started = time.perf_counter()
                calls[name]()
                own.append(time.perf_counter() - started)
    ours = statistics.median(times["ours"])
    peers = {
        name: measure.quartiles(own)
        | {"ratio": statistics.median(own) / ours, "same_picks": picks[name] == picks["ours"]}
        | {"version": importlib.metadata.version(name)}
        for name, own in times.items()
        if name != "ours"
    }
    return {"ours": measure.quartiles(times["ours"]), "against": peers, "picks": picks["ours"]}


def _parquet(work: Work, folder: Path) -> Path:
    """Returns a Parquet file of 32-bit floats. Works of one size share it."""
    if not (path := folder / f"{work.rows}x{work.columns}.parquet").exists():
        schema = pa.schema([*((str(i), pa.float32()) for i in range(work.columns)), ("y", pa.int64())])
        with pq.ParquetWriter(path, schema, use_dictionary=False) as writer:
            for start in range(0, work.rows, _GROUP_ROWS):
                values, target = _table(min(_GROUP_ROWS, work.rows - start), work.columns, seed=start)
                writer.write_batch(pa.record_batch([*values.T.astype(np.float32, order="C"), target], schema))
    return path


def _from_parquet(work: Work, path: Path) -> dict[str, Any]:
    started = time.perf_counter()
    picks = select(path, "y", work.k, method=work.method).features
    found = {"ours": {"median_s": time.perf_counter() - started, "repeats": 1}, "picks": list(map(int, picks))}
    if (status := Path("/proc/self/status")).exists():  # `getrusage` would count the parent's peak too
        return found | {"peak_bytes": 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status.read_text())[0])}
    return found
