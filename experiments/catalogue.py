"""Memory and time of recommending from a catalogue of a million items. Linux only: it reads /proc.

    python experiments/catalogue.py runs/catalogue

The made-up log has 2 million events, in which every item occurs. Training stops after 20 steps, which changes no
size. Memory is measured as in scale.py. docs/performance.md has the results.
"""

import argparse
import json
import resource
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scale import measured

from hetero_mmoe import serving
from hetero_mmoe.benchmarks.measure import timed

DESCRIPTION = """\
user: user
time: time
item: item
tables: [{path: items.parquet, key: item}]
features: {brand: id}
history: {events: events.parquet}
tasks: {next: {kind: next_item}}
split: {valid: 0.0005, test: 0.0005}
"""
START, MONTH = 1_700_000_000, 30 * 86_400
EVENTS_OF_A_USER, USERS_IN_A_BATCH = 50, 1000


def write_log(folder: Path, items: int) -> None:
    random = np.random.default_rng(0)
    item = np.r_[np.arange(items), (items * random.random(items) ** 3).astype(int)]
    user, time = random.integers(len(item) // EVENTS_OF_A_USER, size=len(item)), random.integers(MONTH, size=len(item))
    folder.mkdir(parents=True)
    pq.write_table(pa.table({"user": user, "time": START + time, "item": item}), folder / "events.parquet")
    pq.write_table(pa.table({"item": item[:items], "brand": item[:items] % 5000}), folder / "items.parquet")
    pq.write_table(pa.table({"user": np.arange(USERS_IN_A_BATCH)}), folder / "users.parquet")
    (folder / "dataset.yaml").write_text(DESCRIPTION)


def requests(export: Path) -> dict[str, float]:
    """Returns the median times of a request for ten items, and this process's peak memory, mapped files included."""
    server = serving.load(export)
    events = [{"user": 1, "time": START + i, "item": 7 * i} for i in range(EVENTS_OF_A_USER)]
    state = server.update(server.new_state(), events)
    return {
        "from_state_ms": 1000 * timed(lambda: server.recommend(10, state=state), 3)["median_s"],
        "from_events_ms": 1000 * timed(lambda: server.recommend(10, events=events), 3)["median_s"],
        "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
    }


def main(folder: Path, items: int) -> None:
    write_log(folder, items)
    workdir, results = f"--workdir={folder}/work", {}
    for arguments in (
        ("train", f"--data={folder}/dataset.yaml", workdir, "--config.train.steps=20"),
        ("recommend", workdir, f"--users={folder}/users.parquet", f"--output={folder}/top.parquet"),
        ("export", workdir, f"--output={folder}/export"),
    ):
        results[arguments[0]] = measured(folder, *arguments)
    print(json.dumps(results | {"requests": requests(folder / "export")}, indent=2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="a new folder")
    parser.add_argument("--items", type=int, default=10**6)
    main(**vars(parser.parse_args()))
