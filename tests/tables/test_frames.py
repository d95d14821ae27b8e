"""A DataFrame gives the store that the same data gives in a Parquet file."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest

from hetero_mmoe import datasets
from hetero_mmoe.config import default_config
from hetero_mmoe.errors import InputError

ROWS = 40
FEATURES = {"store": "id", "zone": "id", "zip": "id", "7": "number", "tags": "ids", "photo": "vector", "size": "number"}


def make_frames(zone=None):
    rng = np.random.default_rng(0)
    times = pd.date_range("2024-03-01", periods=ROWS, freq="1h", tz=zone)
    shown = {
        "user": rng.choice(["ann", "bo", "cy"], ROWS),
        "at": times,
        "store": pd.Categorical(rng.choice(["a", "b", None], ROWS), categories=["unused", "b", "a"]),
        "zone": pd.array([1, None, 3, 2**60 + 1] * 10, "Int64"),
        "zip": [94110.0, np.nan] * 20,
        7: pd.array([0.5, None] * 20, "Float32"),
        "tags": [["x", "y"], np.nan, [np.str_("z")], np.array(["x"], object)] * 10,
        "photo": [rng.normal(size=3).astype(np.float32) if i % 5 else np.nan for i in range(ROWS)],
        "clicked": rng.random(ROWS) < 0.5,
    }
    events = {"user": ["ann", "bo"] * 20, "at": times - pd.Timedelta("90min"), "store": ["a", "b", "b", "a"] * 10}
    stores = pd.DataFrame({"store": ["a", "b"], "size": [1, 2]}).set_index("store")
    return pd.DataFrame(shown).set_index(["user", "at"]), pd.DataFrame(events), stores


def describe(shown, events, stores, **keys):
    return {
        "impressions": shown,
        "user": "user",
        "time": "at",
        "tables": [{"path": stores, "key": "store"}],
        "features": FEATURES,
        "history": {"events": events, "features": ["store"]},
        "tasks": {"click": {"label": "clicked"}},
    } | keys


def assert_same_arrays(one, other):
    np.testing.assert_equal(one.impressions, other.impressions)
    np.testing.assert_equal(one.events, other.events)
    np.testing.assert_equal(one.sides, other.sides)
    for slot in one.pools:
        cells = one.impressions[slot]
        np.testing.assert_equal(one.pools[slot].take(cells, 3), other.pools[slot].take(cells, 3))
    assert one.manifest["clock"] == other.manifest["clock"]


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_frames_give_the_store_of_their_parquet_files(zone, tmp_path):
    frames = make_frames(zone)
    paths = [tmp_path / f"{i}.parquet" for i in range(3)]
    for frame, path in zip(frames, paths, strict=True):
        frame.rename(columns=str).to_parquet(path)
    from_files = datasets.load(describe(*paths))
    assert from_files.history_lengths(slice(None)).any()
    assert_same_arrays(datasets.load(describe(*frames)), from_files)
    if zone:
        assert_same_arrays(datasets.load(describe(*map(pl.read_parquet, paths))), from_files)
        assert_same_arrays(datasets.load(describe(*map(pq.read_table, paths))), from_files)


def test_a_mixed_column_is_read_as_text_and_an_edit_is_other_data():
    shown, events, stores = make_frames()
    shown["zip"] = [94110, "94110", 94110.0, None] * 10
    before = datasets.load(describe(shown, events, stores))
    assert len(set(before.impressions[before.description.slot("zip")])) == 2
    assert datasets.load(describe(shown.copy(), events, stores)).path == before.path
    shown["store"] = shown["store"].cat.rename_categories({"a": "c"})  # which leaves the codes as they are
    assert datasets.load(describe(shown, events, stores)).path != before.path


def test_errors_name_the_frame():
    shown, events, stores = make_frames()
    with pytest.raises(InputError, match=r"^the frame `tables\[0\]`, row 2, column 'size': 'big' is not a number"):
        datasets.load(describe(shown, events, stores.assign(size=["1", "big"])))
    with pytest.raises(InputError, match=r"^the frame `history.events`, row 1, column 'at': .* has a zone"):
        datasets.load(describe(shown, make_frames("UTC")[1], stores))
    with pytest.raises(InputError, match="`split` names the table of `impressions`"):
        datasets.load(describe(shown, events, stores, split={"valid": shown, "test": shown}))
    with pytest.raises(InputError, match=r"The data cannot be a DataFrame\. Pass a description"):
        datasets.load(shown)


def test_load_takes_a_path_or_text_and_any_form_of_config(example):
    assert datasets.load(example, str(example.parent)).path == datasets.load(str(example)).path
    config = default_config()
    config.simulator.update(users=20, stores=50, days=5)
    stores = [datasets.load("simulator", simulator=settings) for settings in (config, config.simulator)]
    assert stores[0].path == stores[1].path
    assert len(set(stores[0].impressions["user"])) <= 20
