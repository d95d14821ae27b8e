"""What is stored of a posted row, and when two posts are one event."""

import contextlib
import dataclasses
import json
import shutil
import sqlite3
import tracemalloc

import pandas as pd
import pytest

from hetero_mmoe.data import description
from hetero_mmoe.service.database import open_database
from hetero_mmoe.service.journal import events_of
from hetero_mmoe.service.old_journals import convert_old_journals
from hetero_mmoe.service.posted import PostedTable, as_entries
from hetero_mmoe.service.spellings import regroup_journals
from hetero_mmoe.serving.featuriser import Featuriser
from hetero_mmoe.tables.objects import ObjectTable
from tests.logs import START, fingerprints
from tests.service.shop import RELEASED, describe_shop, featuriser_of, files_with, rewritten, server_of
from tests.services import event, request_of


def added(client, *rows):
    return [client("/events", {"events": [row]})["added"] for row in rows]


def test_an_event_is_one_however_it_is_spelled(client):
    row = {"user": 8888, "time": 1_700_000_040, "item": 7, "action": "buy", "tags": "a|b", "id": 5}
    changes = [{"user": "8888"}, {"user": 8888.0}, {"user": " 8888.0"}, {"item": "7"}, {"item": 7.0}, {"id": "5"}]
    changes += [{"tags": ["a", "b"]}, {"note": None}, {"note": ""}, {"id": 5.0}]
    times = ["1700000040", 1_700_000_040_000, 1_700_000_040.0, "2023-11-14 22:14", "2023-11-14T23:14:00.000+01:00"]
    changes += [{"time": time} for time in [*times, "14/11/2023 22:14:00"]]
    assert added(client, row, *(row | change for change in changes)) == [1] + [0] * len(changes)
    assert added(client, {name.upper(): cell for name, cell in row.items()}) == [0]
    assert client("/score", request_of(8888))["history"] == 1


def test_other_columns_tell_rows_apart_and_are_not_stored(client, database_file):
    row = event("ida", 1, "kept-item") | {"email": "ida@example.com", "device": {"ip": "203.0.113.9"}}
    assert added(client, *(row | {"event_id": f"event-{i}"} for i in (1, 2, 1))) == [1, 1, 0]
    assert client("/score", request_of("ida"))["history"] == 2
    assert files_with(database_file.parent, b"kept-item")
    for text in (b"example.com", b"email", b"203.0.113", b"event-1"):
        assert not files_with(database_file.parent, text)


def test_a_retry_is_one_event_to_a_model_with_more_columns(workdir):
    before = server_of(workdir).featuriser
    history = dataclasses.replace(before.description.history, features=("item", "tags", "price"))
    after = dataclasses.replace(before, description=dataclasses.replace(before.description, history=history))
    old, new = (next(PostedTable(x, "events", [event("a", 1) | {"price": 2}]).posts()) for x in (before, after))
    assert old.entry(1).key == new.entry(1).key and new.cells == old.cells | {"price": 2}


def test_described_fields_of_records_are_kept_without_their_siblings(tmp_path):
    features = {"item": "id", "shop.City": "id", "cart.sku": "ids"}
    described = Featuriser(description.load(describe_shop(tmp_path, features=features, tables=None)), None, [], {}, 16)
    rows = [
        event("a", 1) | {"shop": {"city": "Rome", "phone": 1}, "cart": [{"note": "x"}, {"sku": 4}]},
        event("a", 1) | {"cart": []},
    ]
    full, empty = (post.cells for post in PostedTable(described, "events", rows).posts())
    assert full == empty | {"shop.city": "Rome", "cart.sku": ["4"]} and empty["cart.sku"] == []


def test_a_row_means_the_same_whatever_rows_it_is_read_with(workdir):
    featuriser = server_of(workdir).featuriser
    times = ["2023-11-15 12:00", "2023-11-15 12:00:10.123", "2023-11-15", START, START + 0.5, 1000 * START + 1]
    times += ["2023-11-15T13:05:00+01:00", "25/11/2023 10:00", 1_701_010_112]
    cells = [{"item": 1, "tags": "a|b"}, {"item": "x", "Tags": ["c"]}, {"item": 2.0, "tags": []}]
    rows = [event("a", 0) | {"time": time} | cells[i % 3] for i, time in enumerate(times)]
    (together,) = as_entries(featuriser, rows, []).values()
    apart = [entry for row in rows for (entry,) in as_entries(featuriser, [row], []).values()]
    assert [entry.key for entry in together] == [entry.key for entry in apart]

    def meanings(entries):
        events = events_of(featuriser, [entry.row for entry in entries])
        tags = events.fields["tags"].sum(axis=(1, 2))
        return sorted(zip(events.time.tolist(), events.key.tolist(), tags.tolist(), strict=True))

    assert meanings(together) == meanings(apart) == sorted(x for entry in apart for x in meanings([entry]))
    assert featuriser.read_events(rows, []).select(slice(2)).key is None


def test_a_minute_is_not_known_before_its_end_though_another_event_has_milliseconds(client):
    asked = request_of("max", "2023-11-15 12:00:30.000")
    added(client, event("max", 0) | {"time": "2023-11-15 12:00"})
    assert client("/score", asked)["history"] == 0
    added(client, event("max", 0) | {"time": "2023-11-15 11:00:00.123"})
    assert client("/score", asked)["history"] == 1
    assert client("/score", request_of("max", "2023-11-15 12:01:00.001"))["history"] == 2


def test_a_corrected_impression_is_one_though_its_time_is_spelled_otherwise(client):
    shown = {"user": "zoe", "time": "2023-11-15 01:00:00.000", "item": 1, "price": 1, "click": 0, "order": 0}
    for row in (shown, shown | {"click": 1, "time": "2023-11-15 01:00"}):
        client("/events", {"impressions": [row]})
        assert client("/score", request_of("zoe"))["history"] == 1


def test_unknown_ids_are_counted_by_field(client):
    metric = 'unknown_ids_total{field="item"}'
    before = client.metric(metric)
    assert client("/events", {"events": [event("u3", 250, "unheard")]})["unknown_ids"] == {"item": 1}
    assert client("/rank", request_of("u3"))["unknown_ids"] == {"item": 1}
    brought = {"events": [event("u3", 1, "x"), event("u3", 2, "y")], "impressions": []}
    assert client("/score", request_of("u3") | brought)["unknown_ids"] == {"item": 3}
    assert client("/score", request_of("newcomer"))["unknown_ids"] == {"item": 1, "user": 3}
    assert client.metric(metric) == before + 6


def test_an_unknown_engagement_is_counted_and_kept_but_not_scored(client):
    disliked = event("u4", 250) | {"action": "dislike"}
    before = client("/score", request_of("u4"))
    assert client("/events", {"events": [disliked]}) == {"added": 1, "repeated": 0, "unknown_ids": {"action": 1}}
    assert client("/score", request_of("u4")) == before
    assert "dislike" in client.database.rows(*fingerprints("u4"), 0)[0]
    none, one = (client("/score", request_of("u4") | {"events": x, "impressions": []}) for x in ([], [disliked]))
    assert one == none | {"unknown_ids": {"item": 1, "action": 1}}
    client("/events", {"events": [disliked | {"action": "BUY"}]})
    assert client("/score", request_of("u4"))["history"] == before["history"] + 1


def test_ids_that_lost_their_zeros_are_the_same_user_and_event(tmp_path):
    def with_zeros(table):
        users = [f"{i % 20:04}" for i in range(len(table["user"]))]
        return table | {"user": users, "item": [item.zfill(3) for item in table["item"]]}

    data = describe_shop(tmp_path / "padded", features={"item": "id"}, tables=None)
    featuriser = featuriser_of(rewritten(data, with_zeros))
    padded = {"user": "0003", "time": START, "item": "007", "action": "buy"}
    bare = padded | {"user": 3, "item": 7}
    path = shutil.copy(RELEASED / "states.sqlite", tmp_path)
    with contextlib.closing(sqlite3.connect(path)) as old, old:
        entry = json.dumps(["events", 1, bare])
        old.execute("INSERT INTO journal VALUES (?, 0, '', ?)", [fingerprints("3")[0].to_bytes(8), entry])
    with contextlib.closing(open_database(path)) as database:
        database.upgrade()
        convert_old_journals(featuriser, database)
        regroup_journals(featuriser, database)
        assert [database.append(as_entries(featuriser, [row], [])) for row in (padded, bare)] == [0, 0]


def peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "extra", [lambda i: {f"k{i}": 1}, lambda i: {"x": {f"k{i}": 1}}, lambda i: {"x": [{"y": {f"k{i}": 1}}]}]
)
def test_keys_that_all_differ_cost_no_more_than_their_size(client, workdir, extra):
    rows = [event("wide", 1, i) | extra(i) for i in range(2000)]
    dense = 8 * len(rows) ** 2
    featuriser = server_of(workdir).featuriser
    assert peak_bytes(lambda: featuriser.read_events(rows, [])) < dense / 8
    assert peak_bytes(lambda: as_entries(featuriser, rows, [])) < dense / 4
    assert client("/events", {"events": rows})["added"] == 2000


def test_so_it_is_in_a_dataframe(workdir):
    frame = pd.DataFrame([event("a", 1) | {"x": {f"k{i}": i}} for i in range(2000)])
    assert peak_bytes(lambda: ObjectTable(frame, "events")) < 2000**2
    table = ObjectTable(frame, "events")
    assert table.cells(table.columns.index("x.k1"))[:3] == [None, 1, None]


def test_old_journals_keep_their_cells_and_know_a_retry(released_states, tmp_path):
    featuriser = server_of(RELEASED / "run").featuriser
    (user,) = fingerprints("0003")
    retry = {"user": "0003", "time": START + 100_000, "item": "000", "action": "order", "event_id": 99}
    with contextlib.closing(open_database(released_states)) as database:
        stale = next(database.old_journals())
        database.upgrade()
        convert_old_journals(featuriser, database)
        rows = database.rows(user, 0)
        assert len(stale[user]) > len(rows) >= 8 and sum("ann@example.com" in row for row in rows) == 6
        assert database.append(as_entries(featuriser, [retry], [])) == 0 and not list(database.old_journals())
        database.erase({user: 1})
        database.replace_old_journals(as_entries(featuriser, [retry], []))  # a slower replica's
        database.scrub()
        assert database.rows(user, 0) == [] and not files_with(tmp_path, b"ann@example.com")
