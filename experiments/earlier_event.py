"""Writes a made-up log in which a click depends on the ad's cuisine matching that of one earlier event.

    python experiments/earlier_event.py runs/earlier --rule=third_latest
    python run.py train --data=runs/earlier/dataset.yaml --workdir=runs/earlier/work
    python run.py evaluate --workdir=runs/earlier/work

`evaluate` shows the best attainable AUC beside the model's. With --rule=none, clicks ignore the past, and
both must be at chance. tests/training uses it as a floor.
"""

import argparse
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

RULES = ("latest", "third_latest", "latest_order", "none")
DESCRIPTION = """\
impressions: impressions.parquet
user: user
time: time
features: {store: id, cuisine: id}
history: {events: events.parquet, engagement: action, features: [store, cuisine]}
tasks: {click: {label: clicked, truth: p}}
"""
STORES, CUISINES, EVENTS, ADS = 600, 8, 40, 25


def write_log(folder: Path, rule: str, users: int = 4000, seed: int = 0) -> Path:
    """Each user has 40 events at random times, and sees 25 ads at random times after the fifth."""
    random, user = np.random.default_rng(seed), np.arange(users)[:, None]
    times = 1_700_000_000 + 2 * np.cumsum(random.integers(60, 40_000, (users, EVENTS)), axis=1)
    stores = random.integers(STORES, size=(users, EVENTS))
    is_order = (random.random((users, EVENTS)) < 0.2) | (np.arange(EVENTS) == 0)

    ads = random.integers(STORES, size=(users, ADS))
    ad_times = 1 + 2 * random.integers(times[:, 4:5] // 2, times[:, -1:] // 2, (users, ADS))
    latest = (times[:, None] < ad_times[..., None]).sum(axis=-1) - 1
    latest_order = np.maximum.accumulate(np.where(is_order, np.arange(EVENTS), 0), axis=1)[user, latest]
    event = {"third_latest": latest - 2, "latest_order": latest_order}.get(rule, latest)
    matches = ads % CUISINES == stores[user, event] % CUISINES
    p = np.full(ads.shape, 0.15) if rule == "none" else np.where(matches, 0.7, 0.08)

    folder.mkdir(parents=True, exist_ok=True)
    for name, (time, store, rest) in {
        "events": (times, stores, {"action": np.where(is_order, "order", "click")}),
        "impressions": (ad_times, ads, {"clicked": random.random(p.shape) < p, "p": p}),
    }.items():
        columns = {"user": np.broadcast_to(user, time.shape), "time": time, "store": store, "cuisine": store % CUISINES}
        pq.write_table(pa.table({key: x.ravel() for key, x in (columns | rest).items()}), folder / f"{name}.parquet")
    (folder / "dataset.yaml").write_text(DESCRIPTION)
    return folder / "dataset.yaml"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rule", choices=RULES, default="third_latest", help="which event the ad must match")
    arguments = parser.parse_args()
    print(write_log(arguments.folder, arguments.rule))
