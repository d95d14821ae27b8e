"""What it costs the HTTP service to keep item counts of the posted events.

    python experiments/posted_events.py runs/posted [--states=redis://localhost:6379/0]

A ranker and a recommender are trained for two steps on a made-up log, and 200,000 events are then posted for its
20,000 users. The service's parts are called without HTTP, which adds a constant. Give it an empty database.
docs/serving.md has the results.
"""

import argparse
import contextlib
import json
import time
import tracemalloc
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hetero_mmoe import serving
from hetero_mmoe.benchmarks.measure import timed
from hetero_mmoe.cli.main import main as run_command
from hetero_mmoe.service.database import Database, open_database
from hetero_mmoe.service.histories import UserHistories
from hetero_mmoe.service.live_counts import LiveCounts
from hetero_mmoe.service.metrics import Metrics
from hetero_mmoe.service.posted import as_entries

COMMON = "user: user\ntime: time\nitem: item\nhistory: {events: events.parquet}\n"
DESCRIPTIONS = {
    "ranker": COMMON + "impressions: shown.parquet\nfeatures: {item: id}\ntasks: {click: {label: click}}\n",
    "recommender": COMMON + "tasks: {next: {kind: next_item}}\nsplit: {valid: 0.01, test: 0.01}\n",
}
START = 1_700_000_000
WEEK = 7 * 86_400
USERS = 20_000
ITEMS = 5000
EVENTS = 200_000
RANDOM = np.random.default_rng(0)


def make_events(count: int, start: int) -> pa.Table:
    item = (ITEMS * RANDOM.random(count) ** 3).astype(int)
    times = start + RANDOM.integers(WEEK, size=count)
    return pa.table({"user": RANDOM.integers(USERS, size=count), "time": times, "item": item})


def train_models(folder: Path) -> None:
    folder.mkdir(parents=True)
    pq.write_table(make_events(EVENTS, START), folder / "events.parquet")
    shown = make_events(5000, START).append_column("click", [RANDOM.integers(2, size=5000)])
    pq.write_table(shown, folder / "shown.parquet")
    for name, description in DESCRIPTIONS.items():
        (folder / f"{name}.yaml").write_text(description)
        run_command(["train", f"--data={folder}/{name}.yaml", f"--workdir={folder}/{name}", "--config.train.steps=2"])


def make_histories(workdir: Path, database: Database) -> UserHistories:
    histories = UserHistories(serving.load(workdir), database)
    histories.join_database()
    return histories


def measure_start(workdir: Path, database: Database) -> dict[str, float]:
    histories = make_histories(workdir, database)
    server = histories.server
    started = time.perf_counter()
    LiveCounts(histories, database, Metrics())
    seconds = time.perf_counter() - started

    histories.server = server
    tracemalloc.start()  # which slows Python down, so the journals are read a second time
    live = LiveCounts(histories, database, Metrics())
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    live.close()
    return {"microseconds": 1e6 * seconds / EVENTS, "bytes": kept / EVENTS, "peak_bytes": peak / EVENTS}


def measure_requests(workdir: Path, database: Database) -> Iterator[tuple[str, float]]:
    """Yields median milliseconds."""
    histories = make_histories(workdir, database)
    logged = histories.server
    state = logged.update(logged.new_state(), make_events(50, START).to_pydict() | {"user": [1] * 50})
    request = {"candidates": [{"item": item} for item in range(500)], "context": {"user": 1, "time": START + 3 * WEEK}}

    def post(count: int) -> None:
        database.append(as_entries(logged.featuriser, make_events(count, START + 2 * WEEK).to_pylist(), []))
        live.catch_up()

    def ask(server: serving.Server) -> pa.Table:
        return server.score(**request, state=state) if server.ranker else server.recommend(10, state=state)

    live = LiveCounts(histories, database, Metrics())
    with contextlib.closing(live):
        for stage in ("stored", "counted"):  # until its thread starts, `catch_up` returns at once
            for count in (1, 100):
                yield f"post {count}, {stage}", 1000 * timed(lambda count=count: post(count), 1)["median_s"]
            if stage == "stored":
                live.start()
    yield "request, log alone", 1000 * timed(lambda: ask(logged), 1)["median_s"]
    yield "request, with posts", 1000 * timed(lambda: ask(histories.server), 1)["median_s"]


def main(folder: Path, states: str) -> None:
    if not folder.exists():
        train_models(folder)
    with contextlib.closing(open_database(states)) as database:
        featuriser = make_histories(folder / "ranker", database).server.featuriser
        for batch in make_events(EVENTS, START + WEEK).to_batches(10_000):
            database.append(as_entries(featuriser, batch.to_pylist(), []))
        results = {name: measure_start(folder / name, database) for name in DESCRIPTIONS}
        for name in DESCRIPTIONS:
            results[name] |= dict(measure_requests(folder / name, database))
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--states")
    arguments = parser.parse_args()
    main(arguments.folder, arguments.states or f"{arguments.folder}/states.sqlite")
