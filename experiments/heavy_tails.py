"""Trains on heavy-tailed histories twice: with every row padded to the cap, and with classes of length.

    python experiments/heavy_tails.py runs/tails

The made-up users have log-normal numbers of events, with a mean of about 100 under the cap of 1,024. Each has
tastes in cuisines, which show in those events and set the chance of a click. docs/performance.md has the results.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hetero_mmoe import datasets
from hetero_mmoe.config import resolve
from hetero_mmoe.devices import runtime
from hetero_mmoe.training.loop import train

DESCRIPTION = """\
impressions: impressions.parquet
user: user
time: time
features: {store: id, cuisine: id}
history: {events: events.parquet, features: [store, cuisine]}
tasks: {click: {label: clicked}}
"""
USERS, ADS, STORES, CUISINES, CAP = 5000, 10, 600, 8, 1024
START, MONTH = 1_700_000_000, 30 * 86_400


def write_log(folder: Path) -> Path:
    random = np.random.default_rng(0)
    taste = random.dirichlet(np.full(CUISINES, 0.5), USERS)
    active = np.repeat(np.arange(USERS), random.lognormal(3.95, 1.2, USERS).astype(int))
    chosen = (random.random((len(active), 1)) > taste.cumsum(axis=1)[active, :-1]).sum(axis=1)
    shown, offered = np.repeat(np.arange(USERS), ADS), random.integers(CUISINES, size=USERS * ADS)
    clicked = random.random(len(shown)) < 0.05 + 0.9 * taste[shown, offered]

    folder.mkdir(parents=True, exist_ok=True)
    for name, (user, cuisine, start, rest) in {
        "events": (active, chosen, START, {}),
        "impressions": (shown, offered, START + MONTH, {"clicked": clicked}),
    }.items():
        store = cuisine + CUISINES * random.integers(STORES // CUISINES, size=len(user))
        columns = {"user": user, "time": start + random.integers(MONTH, size=len(user)), "store": store}
        pq.write_table(pa.table(columns | {"cuisine": cuisine} | rest), folder / f"{name}.parquet")
    (folder / "dataset.yaml").write_text(DESCRIPTION)
    return folder / "dataset.yaml"


def main(folder: Path) -> None:
    if folder.exists():
        raise SystemExit(f"{folder} exists, and a finished run would not be timed again. Name a new folder.")
    runtime.set_up()
    store = datasets.load(str(write_log(folder)))
    results: dict = {"mean_history": np.minimum(store.history_lengths(store.rows("train")), CAP).mean()}
    for name, changes in {"padded": {"train.length_classes": 1}, "default": {}}.items():
        found = train(resolve({"data.history_length": CAP, "train.epochs": 2} | changes), store, folder / name)
        results[name] = found["train"] | {key: found["test"]["click"][key] for key in ("auc", "logloss")}
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="a new folder")
    main(parser.parse_args().folder)
