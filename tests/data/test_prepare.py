import os

import numpy as np
import pytest

from hetero_mmoe import datasets
from hetero_mmoe.data import ids
from hetero_mmoe.errors import InputError
from tests.logs import START, describe, fingerprints, prepared, shown, write_csv

TWO_TASKS = {"click": {"label": "click"}, "order": {"label": "order", "given": "click"}}
SIDE = {"tables": [{"path": "items.csv", "key": "item"}], "features": {"item": "id", "price": "number"}}


def sizes(store):
    return [split["rows"] for split in store.manifest["summary"]["splits"].values()]


def test_fingerprints_never_change():
    assert fingerprints("7", None) == [0x6EED105B82285FA, 0]


def test_alike_ids_reach_the_device_distinct():
    halves = ids.halves(np.array(fingerprints("5", str(2**32 + 5), str(2**53), str(2**53 + 1), "007", "7", "0"), "u8"))
    assert halves.dtype == np.uint32
    assert len(np.unique(halves, axis=0)) == 7
    assert halves.any(axis=1).all()


def test_the_default_split_is_the_last_two_tenths_by_time(tmp_path):
    store = prepared(tmp_path, {"shown": {name: cells[::-1] for name, cells in shown(100).items()}})
    assert sizes(store) == [80, 10, 10]
    assert (np.diff(store.impressions["time"]) > 0).all()


def test_split_times_are_local(tmp_path):
    split = {"valid": "2023-11-14 16:20", "test": "2023-11-14 16:30"}  # START is 16:13:20 in Chicago
    store = prepared(tmp_path, {"shown": shown()}, timezone="America/Chicago", split=split)
    assert sizes(store) == [7, 10, 3]
    assert (store.impressions["hour"][0], store.impressions["weekday"][0]) == (16, 1)


def test_a_per_user_split_holds_out_each_users_latest_rows(tmp_path):
    store = prepared(tmp_path, {"shown": shown(user=["a"] * 10 + ["b"] * 10)}, split={"per_user": True})
    assert set(store.impressions["f0"][store.rows("test")].tolist()) == set(fingerprints("i9", "i19"))


def test_tables_without_time_are_split_by_file(tmp_path):
    files = {"shown": shown(9), "v": shown(4), "t": shown(3)}
    assert sizes(prepared(tmp_path, files, time=None, user=None, split={"valid": "v.csv", "test": "t.csv"})) == [
        9,
        4,
        3,
    ]


def test_an_empty_split_is_refused_with_the_period_of_the_log(tmp_path):
    with pytest.raises(InputError, match=r"no valid rows.*from 2023-11-14"):
        prepared(tmp_path, {"shown": shown()}, split={"valid": "2030-01-01", "test": "2031-01-01"})


def test_rows_too_recent_for_their_label_are_left_out_of_that_task_alone(tmp_path):
    tasks = TWO_TASKS | {"order": TWO_TASKS["order"] | {"window": "2m"}}
    store = prepared(tmp_path, {"shown": shown(order=[0] * 20)}, tasks=tasks)
    assert np.flatnonzero(~store.impressions["final"][:, 1]).tolist() == [15, 18, 19]  # validation starts at 16
    assert store.impressions["final"][:, 0].all()


def test_an_order_without_a_click_is_counted_and_does_not_count(tmp_path):
    store = prepared(tmp_path, {"shown": shown(order=[1, 1] + [0] * 18)}, tasks=TWO_TASKS)
    order = store.manifest["summary"]["splits"]["train"]["tasks"]["order"]
    assert (order["orphans"], order["rows"], order["rate"]) == (1, 8, 1 / 8)


def test_a_label_may_be_empty_only_where_its_task_is_undefined(tmp_path):
    assert len(prepared(tmp_path, {"shown": shown(order=["", 1] * 10)}, tasks=TWO_TASKS)) == 20
    with pytest.raises(InputError, match="row 2, column 'order'"):
        prepared(tmp_path, {"shown": shown(order=[0, ""] * 10)}, tasks=TWO_TASKS)


def test_a_repeated_key_in_a_side_table_is_refused_by_name(tmp_path):
    with pytest.raises(InputError, match=r"items\.csv, row 3, column 'item': '7\.0' is a repeated key"):
        prepared(tmp_path, {"shown": shown(), "items": {"item": [7, 8, "7.0"], "price": [1, 2, 3]}}, **SIDE)


def test_a_key_with_no_match_gives_counted_missing_values(tmp_path):
    store = prepared(tmp_path, {"shown": shown(), "items": {"item": ["i1", "other"], "price": [5, 6]}}, **SIDE)
    np.testing.assert_array_equal(store.impressions["f1"], [np.nan, 5] + [np.nan] * 18)
    assert store.manifest["summary"]["unmatched"] == [{"impressions": 19}]
    assert store.manifest["summary"]["missing"]["impressions"] == {"item": 0, "price": 19}


def test_a_rows_own_cell_wins_over_a_side_tables_unless_it_is_missing(tmp_path):
    files = {"shown": shown(price=["", 1] * 10), "items": {"item": ["i0", "i1"], "price": [5, 6]}}
    np.testing.assert_array_equal(prepared(tmp_path, files, **SIDE).impressions["f1"][:3], [5, 1, np.nan])


def test_side_tables_reach_events_and_each_other(tmp_path):
    files = {
        "shown": shown(),
        "events": {"user": ["u"], "time": [START - 1], "item": ["old"]},
        "items": {"item": ["old"], "brand": ["b"]},
        "brands": {"brand": ["b"], "price": [3]},
    }
    keys = SIDE | {"tables": [*SIDE["tables"], {"path": "brands.csv", "key": "brand"}]}
    store = prepared(tmp_path, files, history={"events": "events.csv", "features": ["price"]}, **keys)
    assert store.events["f1"][1:].tolist() == [3]


def test_column_names_are_never_taken_for_sql_or_paths(tmp_path):
    name = "../a\"; DROP TABLE impressions; --'"
    store = prepared(tmp_path, {"shown": shown(**{name: range(20)})}, features={name: "number"})
    assert store.impressions["f0"].tolist() == list(range(20))


def test_the_cache_goes_by_content(tmp_path):
    first = prepared(tmp_path / "a", {"shown": shown(23)})
    written = (first.path / "manifest.json").stat().st_mtime_ns
    again = prepared(tmp_path / "b", {"shown": shown(23)})
    assert (again.path / "manifest.json").stat().st_mtime_ns == written

    before = (table := tmp_path / "a" / "shown.csv").stat()
    write_csv(table, shown(23, click=[1] * 23))  # of the same size, and then the same age
    os.utime(table, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert datasets.load(str(tmp_path / "a" / "dataset.yaml")).impressions["labels"].all()


def test_a_damaged_store_is_built_again(tmp_path):
    path = prepared(tmp_path, {"shown": shown(29)}).path
    (path / "impressions.time.bin").write_bytes(b"cut")
    assert prepared(tmp_path, {"shown": shown(29)}).impressions["time"][0] == START * 10**6


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"features": {"item": "id", "click": "number"}}, "`features.click` is the label of task 'click'"),
        ({"weight": "Time", "features": {"time": "number"}}, "`features.time` is the rows' `weight`"),
        ({"split": {"valid": 0.3, "test": 0}}, "`split.test` cannot be 0: a share is above 0"),
        ({"split": {"valid": "10%", "test": 0.1}}, "`split.valid` cannot be 10%: a share"),
        ({"features": {"CLICK": "id"}}, "would leak"),
        ({"history": {"outcomes": {"item": "id"}}}, "would leak"),
        ({"features": {"item": "idd"}}, "Did you mean 'ids?'"),
        ({"features": {"itemm": "id"}}, "no column 'itemm'. Did you mean 'item'"),
        ({"histroy": {}}, "Did you mean 'history'"),
        ({"tasks": None}, "`tasks` is required"),
        ({"tasks": {"a": {"label": "click", "given": "a"}}}, "circle"),
        ({"time_format": "%m %m"}, "does not fit `time_format`"),
        ({"split": {"valid": "shown.csv", "test": "shown.csv"}}, "which is for training"),
        ({"split": {"valid": "03/04/2024", "test": "05/04/2024"}}, "`split.valid` may start with the day.*`dates`"),
        ({"history": {"outcomes": {"photo": "id"}}, "tasks": {"a": {"label": "click", "window": "2d"}}}, "give away"),
        (
            {"history": {"events": "events.csv", "from_impressions": True}},
            "none of the other `history.features`.*'items'",
        ),
        ({"timezone": "Chicago"}, "IANA"),
        ({"history": {"delay": "5"}}, "duration"),
        ({"history": {"delay": "5s"}, "user": None}, "needs `user`"),
        ({"impressions": "gone.csv"}, "no file .*gone.csv"),
        ({"weight": "user"}, "row 1, column 'user'"),
        ({"features": {"photo": "vector"}}, "row 2, column 'photo'.*has 3 numbers"),
    ],
)
def test_mistakes_in_a_description_are_named(tmp_path, keys, message):
    path = describe(
        tmp_path,
        {"shown": shown(photo=["1 2", "1 2 3"] * 10), "events": {"user": [1], "time": [1], "items": [1]}},
        **keys,
    )
    with pytest.raises(InputError, match=message):
        datasets.load(str(path))


def test_a_training_only_column_is_withheld_in_any_case_and_a_tilde_can_separate(tmp_path):
    keys = {"features": {"item": "ids", "pos": "number"}, "training_only": ["Pos"], "list_separator": "~"}
    store = prepared(tmp_path, {"shown": shown(item=["1~2"] * 20, pos=range(20))}, **keys)
    assert (store.description.features, store.description.training_only) == ({"item": "ids"}, {"pos": "number"})
    assert store.pools["f0"].longest == 2
