"""Writes small logs from Python values, and prepares them."""

import csv

import numpy as np
import pyarrow as pa
import yaml

from hetero_mmoe import datasets
from hetero_mmoe.config import resolve
from hetero_mmoe.data import ids
from hetero_mmoe.data.batching.batches import Batcher
from hetero_mmoe.data.fitting import fit

START = 1_700_000_000
BASIC = {
    "impressions": "shown.csv",
    "user": "user",
    "time": "time",
    "features": {"item": "id"},
    "tasks": {"click": {"label": "click"}},
}


def write_csv(path, columns):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return path


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    return {name: [row[i] for row in rows] for i, name in enumerate(header)}


def shown(rows=20, **columns):
    """One user's impressions, a minute apart."""
    base = {"user": ["u"] * rows, "time": [START + 60 * i for i in range(rows)]}
    return base | {"item": [f"i{i}" for i in range(rows)], "click": [i % 2 for i in range(rows)]} | columns


def describe(folder, files, **keys):
    """A key set to None is left out of the description."""
    folder.mkdir(exist_ok=True)
    for name, columns in files.items():
        write_csv(folder / f"{name}.csv", columns)
    content = {key: value for key, value in (BASIC | keys).items() if value is not None}
    (folder / "dataset.yaml").write_text(yaml.safe_dump(content, sort_keys=False), encoding="utf-8")
    return folder / "dataset.yaml"


def prepared(folder, files, **keys):
    return datasets.load(str(describe(folder, files, **keys)))


def fingerprints(*texts):
    return ids.fingerprint(pa.array(texts, pa.string())).tolist()


def counts_of(store, settings=None):
    """The lifelong counts by row, group and channel. The last axis ends with the undecayed count and the age."""
    config = resolve(settings or {})
    return Batcher(store, fit(store, config), config).gather_batch(np.arange(len(store))).impressions.counts


def history(store, row, column="f0"):
    """The text of an id column of the events that one impression sees."""
    cells = store.events[column][store.impressions["start"][row] : store.impressions["end"][row]]
    names = store.names(np.append(cells, np.uint64(0)))
    return [names.get(cell) for cell in cells.tolist()]
