"""Latency from raw rows to scores, through the public API, with default models on the simulator's fields.

The weights are untrained, which makes no difference to the time.
"""

import importlib.util
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
import pyarrow as pa
from flax.traverse_util import flatten_dict

from hetero_mmoe import datasets
from hetero_mmoe.benchmarks import http, measure
from hetero_mmoe.config import SimulatorConfig, fill_defaults, resolve
from hetero_mmoe.cores import machine
from hetero_mmoe.data.batching.batches import Batcher
from hetero_mmoe.data.chosen_settings import choose_ranker_settings
from hetero_mmoe.data.fitting import fit
from hetero_mmoe.data.store import Store
from hetero_mmoe.datasets import simulated
from hetero_mmoe.scoring.scorer import build_ranker
from hetero_mmoe.serving import Server
from hetero_mmoe.serving.export.writer import write_export
from hetero_mmoe.serving.live import build_server
from hetero_mmoe.storage import files
from hetero_mmoe.storage.workdir import Workdir
from hetero_mmoe.training.random_keys import make_key

WAYS = ("joint", "streaming from events", "streaming from a state")
_SIMULATOR = SimulatorConfig(users=300)
_NOW_MS = 1_710_000_000_000
_TURNS = 3


def run(
    lengths: Sequence[int], counts: Sequence[int], requests: int, seconds: float, say: Callable[[str], None]
) -> Iterator[dict[str, Any]]:
    """Yields the content of serve.json after each round."""
    joint_calls = 4 * 3.5e-7 * sum(lengths) * sum(counts)  # the longest outlast `seconds`
    say(measure.estimate(40 + len(lengths) * (3 * len(counts) + 1) * (seconds + 1) + joint_calls + requests / 80))
    say("Making two models")
    store = datasets.load("simulator", None, _SIMULATOR)
    joint = _build_untrained_server(store, "joint", max(lengths))
    streaming = _build_untrained_server(store, "streaming", max(lengths))
    stores = list(store.names(store.sides[0]["key"]).values())
    random = np.random.default_rng(0)
    context = {"user_id": "someone", "time_ms": _NOW_MS}

    def some_events(count: int, last_ms: int) -> dict[str, list[Any]]:
        times = last_ms - 600_000 * np.arange(count)
        cells = {"store_id": random.choice(stores, count).tolist(), "time_ms": times.tolist()}
        return cells | {"user_id": ["someone"] * count, "action": ["click"] * count}

    def some_ads(count: int) -> dict[str, list[Any]]:
        return {"store_id": random.choice(stores, count).tolist(), "distance_km": random.random(count).tolist()}

    calls: dict[tuple[str, int, int], Callable[[], object]] = {}
    state_bytes = 0  # of the longest history
    for length in lengths:
        events = some_events(length, _NOW_MS - 2000)
        state = streaming.update(streaming.new_state(), events)
        state_bytes = max(state_bytes, len(state.to_bytes()))
        calls["update", length, 0] = partial(streaming.update, state, some_events(1, _NOW_MS - 1000))
        for count in counts:
            ads = some_ads(count)
            calls[WAYS[0], length, count] = partial(joint.score, ads, context, events=events)
            calls[WAYS[1], length, count] = partial(streaming.score, ads, context, events=events)
            calls[WAYS[2], length, count] = partial(streaming.score, ads, context, state=state)
    about = {
        "format_version": measure.FORMAT_VERSION,
        "machine": machine() | {"device": jax.local_devices()[0].device_kind, "jax": jax.__version__},
        "state_bytes": state_bytes,
    }
    for times in _in_turns(calls, seconds, say):
        records = []
        for (way, length, count), latencies in times.items():
            p50, p99 = np.percentile(latencies, (50, 99)).tolist()
            sizes = {"events": length, "candidates": count, "repeats": len(latencies)}
            records.append({"way": way, **sizes, "p50_s": p50, "p99_s": p99})
        yield about | {"records": records}
    if requests and importlib.util.find_spec("fastapi"):
        candidates = pa.table(some_ads(500)).to_pylist()
        past = pa.table(some_events(1024, _NOW_MS - 2000)).to_pylist()
        with files.scratch() as scratch:
            export = scratch / "export"
            write_export(streaming, export)
            # An export holds no table of users, so it is given that of the log.
            users = simulated.write(_SIMULATOR, scratch / "log", "parquet").with_name("users.parquet")
            request = {"candidates": candidates, "context": context}
            http_record = http.run(export, users, request, past, seconds, requests, say)
        yield about | {"records": [*records, http_record]}


def _build_untrained_server(store: Store, encoder: str, length: int) -> Server:
    config = resolve({"model.encoder": encoder, "data.history_length": length})
    config = fill_defaults(config, choose_ranker_settings(store, config) | {"model.window": length})
    workdir = Workdir(store.path, config, fit(store, config), store)
    example = Batcher(store, workdir.fitted, config).gather_batch(np.zeros(1, int), 8)
    params = jax.jit(lambda seed: build_ranker(workdir).init(make_key(seed), example))(np.uint32(0))["params"]
    return build_server(workdir, flatten_dict(params, sep="/"))


def _in_turns(
    calls: dict[Any, Callable[[], object]], seconds: float, say: Callable[[str], None]
) -> Iterator[dict[Any, list[float]]]:
    """Goes round all calls several times, so that a machine whose speed drifts slows them alike."""
    times: dict[Any, list[float]] = {key: [] for key in calls}
    say("Compiling each request")
    for call in calls.values():
        call()
    for turn in range(1, _TURNS + 1):
        say(f"Measuring round {turn} of {_TURNS}")
        for key in sorted(calls, key=lambda key: (key[2], key[0])):  # those that are compared are close in time
            while len(times[key]) < turn or sum(times[key]) < seconds * turn / _TURNS:
                started = time.perf_counter()
                calls[key]()
                times[key].append(time.perf_counter() - started)
        yield times
