"""Seeded damage to what users write or keep. Each attempt is accepted or gets an InputError, and never a traceback."""

import random
from collections import Counter

import numpy as np
import pytest
import xxhash
import yaml

from hetero_mmoe.campaign import pipeline
from hetero_mmoe.data import description
from hetero_mmoe.errors import InputError
from hetero_mmoe.serving.state import UserState, read_state

DESCRIPTION = """
impressions: {path: shown.csv, columns: [a, b]}
user: user
time: at
time_format: "%Y%m%d"
timezone: UTC
decimal: comma
calendar: [hour]
tables: [{path: stores.csv, key: store}]
features: {store: id, tags: ids}
item: store
history: {events: e.csv, engagement: action, from_impressions: true, features: [store], outcomes: {x: id}, delay: 1s}
tasks: {click: {label: c, positive: [y], truth: p}, order: {label: o, given: click, window: 1h, at_least: 1}}
weight: w
split: {valid: 2024-03-10, test: 2024-03-12, per_user: false}
"""
PIPELINE = """
include: shared.yaml
people: week.csv
id: id
exclude: [a*]
dates: day_first
split: {time: day, valid: 0.1, test: 0.2}
selection: {method: MID, k: 3, floor: 0.1}
models: [naive_bayes]
downsample: 2
targets: {churn: {label: left, positive: [y], selection: {k: 2}}, buy: {label: b, at_least: 2, keep: [z], seed: 1}}
"""
ODD_VALUES = [
    "",
    "~",
    "no",
    "-1",
    "0.5",
    "1e99",
    "9" * 400,
    "0",
    "~$x",
    "*",
    "[",
    "%Q",
    "%d%d",
    "click",
    "x" * 5000,
]
ODD_VALUES += [
    "\0",
    "\ud800",
    "٣",
    "9999999d",
    "0000-01-01",
    "tfds:",
    "simulated:",
    ".",
    [],
    {},
    [[]],
    [{}],
    {"a": {"b": []}},
]
ODD_BYTES = [
    b"&a ",
    b"*a",
    b"!!python/object:os.system ",
    b"? ",
    b"<<: ",
    b'"\\U99999999"',
    b"\xff",
    b"\t",
    b"---\n",
    b"}",
]


def places(content):
    keys = content if isinstance(content, dict) else range(len(content)) if isinstance(content, list) else ()
    for key in list(keys):
        yield content, key
        yield from places(content[key])


def damaged(text, chance):
    if chance.random() < 0.3:
        at = chance.randrange(len(text))
        return text[:at].encode() + chance.choice(ODD_BYTES) + text[at + chance.randrange(9) :].encode()
    content = yaml.load(text, yaml.BaseLoader)
    for parent, key in chance.sample(list(places(content)), chance.randint(1, 2)):
        if isinstance(parent, dict) and chance.random() < 0.2:
            parent[chance.choice(ODD_VALUES[:20])] = parent.pop(key)
        else:
            parent[key] = chance.choice(ODD_VALUES)
    return yaml.safe_dump(content).encode()


@pytest.mark.parametrize(
    ("load", "text"), [(description.load, DESCRIPTION), (pipeline.load, PIPELINE)], ids=["data", "pipeline"]
)
def test_parsers(tmp_path, load, text):
    (tmp_path / "shared.yaml").write_text("{table: t.csv, exclude: [b], targets: {churn: {tolerance: 0.1}}}")
    outcomes = Counter()
    for seed in range(400):
        (tmp_path / "f.yaml").write_bytes(content := damaged(text, random.Random(seed)))
        try:
            load(tmp_path / "f.yaml")
            outcomes["accepted"] += 1
        except InputError as error:
            assert str(tmp_path) in str(error), content
            outcomes["refused"] += 1
    assert min(outcomes["accepted"], outcomes["refused"]) > 20


def test_the_loader_of_user_states():
    state = UserState(b"m" * 16, 5, 6, 7, (np.ones((1, 3), np.float32), np.ones(2, np.int32)))
    whole, chance = state.to_bytes(), random.Random(0)
    for _ in range(3000):
        at = chance.randrange(len(whole))
        data = whole[:at] + chance.randbytes(chance.choice([0, 1, 4])) + whole[at + chance.choice([1, 4, 99]) :]
        if data != whole:
            with pytest.raises(InputError):
                read_state(data, state)
        try:  # with a checksum that fits
            loaded = read_state(data[:-8] + xxhash.xxh3_64_digest(data[:-8]), state)
        except InputError:
            continue
        assert [array.shape for array in loaded.ranker_state] == [(1, 3), (2,)]
