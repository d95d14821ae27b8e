"""Side tables that know people by another key than `user`: they are not exported, and their rows are erased."""

import dataclasses

import numpy as np
import pytest

from hetero_mmoe import datasets
from hetero_mmoe.data import ids
from hetero_mmoe.data.personal import personal_tables
from hetero_mmoe.warm_start.earlier import Earlier
from tests.logs import START, describe, prepared, shown
from tests.next_item.test_next_item import NEXT
from tests.runs import contents

ROWS = 600
RANDOM = np.random.default_rng(0)
USERS = RANDOM.integers(100, size=ROWS)
KEYS = {
    "one each": USERS,
    "a few each": 3 * USERS + RANDOM.integers(3, size=ROWS),
    "shared": USERS % 7,
    "long tail": RANDOM.zipf(1.1, ROWS) % 10**5,
    "all differ": np.arange(ROWS),
}


def files_with(keys, key="code", table="side"):
    log = shown(ROWS, user=USERS, **{key: keys})
    distinct = np.unique(keys)
    side = {key: distinct, "score": distinct / 7, "tier": distinct % 2, "since": [START - 60] * len(distinct)}
    return {"shown": log, "events": log, table: side}


@pytest.mark.parametrize(
    ("keys", "settings", "is_personal"),
    [
        ("one each", {}, True),
        ("one each", {"tables": [{"path": "side.csv", "key": "code", "time": "since"}]}, True),
        ("one each", NEXT | {"features": {"score": "number"}}, True),
        ("one each", {"features": {"code": "id", "tier": "id"}, "item": "code"}, False),
        ("a few each", {}, True),
        ("shared", {}, False),
        ("long tail", {}, False),
        ("all differ", {}, False),
        ("all differ", {"user": None}, True),
        ("long tail", {"user": None}, False),
    ],
)
def test_a_table_is_personal_if_its_keys_belong_to_users(tmp_path, keys, settings, is_personal):
    usual = {"tables": [{"path": "side.csv", "key": "code"}], "features": {"item": "id", "tier": "id"}}
    store = prepared(tmp_path, files_with(KEYS[keys]), **usual | settings)
    assert personal_tables(store) == ([0] if is_personal else [])


def test_a_store_that_kept_no_keys_shows_them_by_its_cells(tmp_path):
    tables = [{"path": "side.csv", "key": "code"}]
    store = prepared(tmp_path, files_with(USERS), tables=tables, features={"score": "number"})
    impressions = {slot: cells for slot, cells in store.impressions.items() if slot != "key0"}
    assert personal_tables(dataclasses.replace(store, impressions=impressions)) == [0]


@pytest.mark.parametrize(
    ("key", "table", "is_personal"),
    [("CustomerID", "side", True), ("id", "customers", True), ("id", "ads", False), ("user_segment", "side", False)],
)
def test_with_no_user_names_say_that_a_table_is_of_people(tmp_path, key, table, is_personal):
    settings = {"user": None, "tables": [{"path": f"{table}.csv", "key": key}], "features": {"tier": "id"}}
    store = prepared(tmp_path, files_with(USERS + len(table), key, table), **settings)
    assert personal_tables(store) == ([0] if is_personal else [])


@pytest.mark.parametrize("last_seen", [0, 1, 2])
def test_a_users_rows_are_erased_whichever_day_showed_their_keys(tmp_path, last_seen):
    logins = [f"login {user}" for user in range(101)]
    sides = {
        "side": {"login": [*logins, "family"], "home": [f"home {user}" for user in range(102)], "tier": [1] * 102},
        "homes": {"home": [f"home {user}" for user in range(102)], "rooms": [3] * 102},
    }
    tables = [{"path": "side.csv", "key": "login"}, {"path": "homes.csv", "key": "home"}]
    store = None
    for day in range(4):
        rows = [(user, logins[user]) for user in USERS] + [(100, logins[100]), (100, "family")] * (day == last_seen)
        users, used = zip((0, "family"), *rows, strict=True)
        log = shown(len(users), user=users, login=used, time=START + 86400 * day + np.arange(len(users)))
        features = {"tier": "id", "rooms": "number"}
        data = describe(tmp_path / str(day), {"shown": log} | sides, tables=tables, features=features)
        gone = ids.of_texts(["100"] if day == 2 else [])
        store = datasets.load(str(data), earlier=store and Earlier(store, str(day), True, forget=gone))
        everything = b"".join(contents(store.path).values())
        traces = [key.tobytes() in everything for key in ids.of_texts(["login 100", "home 100"])]
        assert traces == [day < 2] * 2
        assert [len(side["key"]) for side in store.sides] == [102 - (day >= 2)] * 2
