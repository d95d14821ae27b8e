"""A shop's log, and ways to use the service's parts without compiling a model or opening a port."""

import contextlib
import functools
from pathlib import Path

import numpy as np

from hetero_mmoe import datasets, serving
from hetero_mmoe.data.catalogue import LATEST
from hetero_mmoe.data.fitting import fit
from hetero_mmoe.service.database import open_database
from hetero_mmoe.service.histories import UserHistories
from hetero_mmoe.serving.featuriser import Featuriser
from tests.logs import START, describe, fingerprints, read_csv, write_csv

RELEASED = Path(__file__).parents[1] / "released/v5/shop"
SMALL = {"model.encoder": "none", "model.experts": "mlp", "train.steps": 2}


def describe_shop(folder, seed=0, start=START, prefix="", **keys):
    """Its times are in milliseconds, and few are round."""
    random = np.random.default_rng(seed)

    def log(rows):
        return {
            "user": random.choice(["ann", "bob", "7777", *(f"u{i}" for i in range(17))], rows),
            "time": 1000 * start + random.integers(12_000_000, size=rows),
            "item": [f"{prefix}{i}" for i in random.integers(40, size=rows)],
        }

    outcomes = {name: random.integers(2, size=400) for name in ("click", "order")}
    files = {
        "shown": log(400) | outcomes | {"price": random.random(400).round(2)},
        "events": log(600) | {"action": random.choice(["view", "buy"], 600)},
        "items": {"item": [f"{prefix}{i}" for i in range(4000)], "tags": ["a|b", "c"] * 2000},
    }
    usual = {
        "tables": [{"path": "items.csv", "key": "item"}],
        "features": {"item": "id", "tags": "ids", "price": "number"},
        "history": {"events": "events.csv", "engagement": "action", "from_impressions": True, "delay": "0s"},
        "tasks": {"click": {"label": "click"}, "order": {"label": "order", "window": "1m"}},
    }
    return describe(folder, files, **usual | keys)


def featuriser_of(data):
    store = datasets.load(str(data))
    return Featuriser(store.description, fit(store), store.sides, store.pools, 16, store)


def rewritten(data, change):
    for name in ("shown", "events"):
        path = data.parent / f"{name}.csv"
        write_csv(path, change(read_csv(path)))
    return data


@functools.cache
def server_of(path):
    return serving.load(path)


@contextlib.contextmanager
def joined(path, states):
    """Yields a model's histories, and their database."""
    with contextlib.closing(open_database(str(states))) as database:
        histories = UserHistories(server_of(path), database)
        histories.join_database()
        yield histories, database


def history_length(histories, user):
    state, _ = histories.fetch_state(fingerprints(user)[0], LATEST)
    return state.events


def files_with(folder, text):
    return [path.name for path in folder.rglob("*") if path.is_file() and text in path.read_bytes()]
