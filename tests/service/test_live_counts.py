"""Posted events move the item counts of every user, on every replica."""

import contextlib
import itertools
import random
import threading

import numpy as np
import pytest
import redis

from hetero_mmoe.cli.main import main
from hetero_mmoe.data.item_counts.counts import ITEMS, PAIRS, pair
from hetero_mmoe.service import live_counts
from hetero_mmoe.service.database import Entry, UnavailableError
from hetero_mmoe.service.live_counts import LiveCounts
from hetero_mmoe.service.metrics import Metrics
from hetero_mmoe.service.posted import as_entries, compact_json
from hetero_mmoe.service.spellings import regroup_journals
from hetero_mmoe.serving.predict import predict
from hetero_mmoe.tables.times import DAY, SECOND
from tests.logs import START, describe, fingerprints, read_csv, write_csv
from tests.runs import train_arguments
from tests.service.shop import RELEASED, SMALL, joined, server_of
from tests.services import ADS, LATER, event, in_a_process, in_a_thread, redis_url, request_of, scores

ITEM_IDS = [str(item) for item in range(12)]
NOW = np.array([LATER * SECOND])


@pytest.fixture(scope="module")
def recommender(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recommender")
    draw = random.Random(0)
    events = {
        "user": [f"u{draw.randrange(20)}" for _ in range(600)],
        "time": [START + 20 * number for number in range(600)],
        "item": draw.choices(ITEM_IDS[:10], k=600),
    }
    keys = {"item": "item", "history": {"events": "events.csv"}, "tasks": {"next": {"kind": "next_item"}}}
    data = describe(folder, {"events": events}, impressions=None, features=None, **keys)
    main(train_arguments(data, folder / "run", **{"train.steps": 2, "train.negatives": 4}))
    return folder / "run"


@pytest.fixture(scope="module")
def successor(tmp_path_factory):
    """A model with item counts, on the log of the released databases."""
    path = tmp_path_factory.mktemp("successor") / "run"
    main(train_arguments(RELEASED / "dataset.yaml", path, **SMALL))
    return path


class Replica:
    """The counting part of a service, which needs no compiled model."""

    def __init__(self, histories, database):
        self.histories = histories
        self.database = database
        self.metrics = Metrics()
        self.live = LiveCounts(histories, database, self.metrics)

    def post(self, events=(), impressions=()):
        self.database.append(as_entries(self.histories.server.featuriser, list(events), list(impressions)))

    def catch_up(self):
        self.live.catch_up()
        return self.histories.server.item_counts


@contextlib.contextmanager
def replica_of(path, states):
    with joined(path, states) as (histories, database):
        replica = Replica(histories, database)
        with contextlib.closing(replica.live):
            replica.live.start()
            yield replica


def impression(user, minute, item=1, click=0):
    return {"user": user, "time": START + 60 * minute, "item": item, "price": 0.5, "click": click, "order": click}


def count_at_once(path, events, impressions=()):
    """The slow twin: the counts of the model's log and of some rows that are read together."""
    return server_of(path).count_items(events, impressions=list(impressions)).item_counts


def count_of(counts, item):
    """The number of an item's events, of any age."""
    sums, _ = counts.look_up(ITEMS, np.array(fingerprints(item), np.uint64), NOW + 9 * DAY)
    return round(float(sums[0, 0, -1]))


def assert_same_counts(found, expected):
    items = np.array(fingerprints(*ITEM_IDS), np.uint64)
    keys = {ITEMS: items}
    if expected.settings.counts_pairs:
        keys[PAIRS] = pair(items[:, None], items).ravel()
    for index, key in keys.items():
        np.testing.assert_allclose(found.look_up(index, key, NOW)[0], expected.look_up(index, key, NOW)[0], atol=1e-3)
    np.testing.assert_array_equal(found.look_up(ITEMS, items, NOW)[1], expected.look_up(ITEMS, items, NOW)[1])
    assert found.present == expected.present


def as_columns(rows):
    return {name: [row[name] for row in rows] for name in rows[0]}


def test_after_any_posts_corrections_and_erasures_all_replicas_count_what_the_journals_have(workdir, states):
    draw = random.Random(0)
    events = {}
    impressions = {}
    with replica_of(workdir, states) as first, replica_of(workdir, states) as second:
        for step in range(60):
            replica = draw.choice([first, second])
            key = (draw.choice(["ann", "kim", "lee"]), draw.randrange(210, 214), draw.choice(ITEM_IDS[:2]))
            if step % 20 == 10:
                replica.histories.erase(fingerprints(key[0]))
                events = {other: row for other, row in events.items() if other[0] != key[0]}
                impressions = {other: row for other, row in impressions.items() if other[0] != key[0]}
            elif step % 3:  # so few keys make for many retries and corrections
                impressions[key] = impression(*key, click=draw.randrange(2))
                replica.post(impressions=[impressions[key]])
            else:
                events[key] = event(*key)
                replica.post([events[key]])
            replica.catch_up()
        expected = count_at_once(workdir, list(events.values()), impressions.values())
        with replica_of(workdir, states) as restarted:
            for replica in (first, second, restarted):
                assert_same_counts(replica.catch_up(), expected)
    assert count_of(expected, "0") > count_of(server_of(workdir).item_counts, "0")


def test_a_pair_follows_the_users_whole_history_also_after_late_events_and_an_erasure(recommender, states):
    draw = random.Random(0)
    log = read_csv(recommender.parent / "events.csv")
    logged = [dict(zip(log, cells, strict=True)) for cells in zip(*log.values(), strict=True)]
    posted = [event(user, minute, draw.choice(ITEM_IDS)) for user in ("u1", "u2", "kim") for minute in range(210, 216)]
    posted.append(event("u1", 212, "new"))  # an instant with two items
    draw.shuffle(posted)
    with replica_of(recommender, states) as replica:
        for row in [*posted, *logged[-3:]]:
            replica.post([row])
            replica.catch_up()
        assert_same_counts(replica.catch_up(), count_at_once(recommender, logged + posted))

        replica.histories.erase(fingerprints("u2"))
        replica.post([event("u2", 220, "3")])  # which then follows nothing
        remaining = [row for row in logged + posted if row["user"] != "u2"]
        expected = count_at_once(recommender, [*remaining, event("u2", 220, "3")])
        assert_same_counts(replica.catch_up(), expected)
    with replica_of(recommender, states) as restarted:
        assert_same_counts(restarted.catch_up(), expected)


def test_an_erased_user_leaves_no_item_and_no_time_behind(recommender, tmp_path):
    def recommend(server):
        return server.recommend(99, user="u1").to_pydict()

    kept = [event("kim", 220, "10"), event("kim", 221, "3")]
    with replica_of(recommender, tmp_path / "s.sqlite") as replica:
        replica.post([*kept, event("lee", 210, "10"), event("lee", 211, "11")])
        replica.catch_up()
        assert "11" in recommend(replica.histories.server)["item"]
        replica.histories.erase(fingerprints("lee"))
        assert_same_counts(replica.catch_up(), count_at_once(recommender, kept))
        assert recommend(replica.histories.server) == recommend(server_of(recommender).count_items(kept))


def test_an_export_finds_the_items_that_posted_ones_follow_in_its_copy_of_the_log(recommender, tmp_path):
    states = tmp_path / "s.sqlite"
    main(["export", f"--workdir={recommender}", f"--output={tmp_path}/export"])
    main(["rebuild", f"--workdir={recommender}", f"--states={states}"])
    with replica_of(recommender, states) as whole, replica_of(tmp_path / "export", states) as exported:
        whole.post([event("u1", 210, "11"), event("u2", 210, "11")])
        assert_same_counts(exported.catch_up(), whole.catch_up())


def test_a_row_that_is_unreadable_or_under_another_user_stops_no_other(workdir, states):
    (kim,) = fingerprints("kim")
    times = [LATER - 60, 1000 * (LATER - 50), "2023-11-15 01:00", "15/11/2023 01:30"]
    with replica_of(workdir, states) as replica:
        for number, time in enumerate(times):
            replica.post([event(f"user{number}", 0, "new") | {"time": time}])
        replica.database.append({kim: [Entry("unreadable", "", compact_json(["events", {"user": "kim"}]))]})
        (misfiled,) = as_entries(replica.histories.server.featuriser, [event("user0", 210, "new")], []).values()
        replica.database.append({kim: misfiled})
        assert count_of(replica.catch_up(), "new") == 5
        with replica_of(workdir, states) as restarted:
            assert count_of(restarted.catch_up(), "new") == 5
            assert restarted.metrics.registry.get_sample_value("hetero_mmoe_item_counts_unreadable_rows_total") == 1
            regroup_journals(restarted.histories.server.featuriser, restarted.database)
            assert count_of(restarted.catch_up(), "new") == count_of(replica.catch_up(), "new") == 5
            replica.histories.erase(fingerprints("user0"))
            assert count_of(restarted.catch_up(), "new") == count_of(replica.catch_up(), "new") == 3


def test_a_large_post_waits_for_the_counts_and_small_ones_leave_that_to_the_next_reader(workdir, tmp_path, monkeypatch):
    for name in ("POLL_SECONDS", "_PAUSE_SECONDS", "_MOST_READER_WAIT_SECONDS"):
        monkeypatch.setattr(live_counts, name, 600)
    with replica_of(workdir, str(tmp_path / "states")) as replica:

        def post(minutes):
            replica.post([event("kim", minute, "new") for minute in minutes])
            replica.live.note_post(len(minutes))
            return count_of(replica.histories.server.item_counts, "new")

        assert [post([210]), post([211])] == [0, 0]
        replica.live.wait_for_posts()
        assert count_of(replica.histories.server.item_counts, "new") == 2
        assert post(range(212, 252)) == 42


def test_a_replica_that_nobody_calls_catches_up_by_itself(workdir, states, monkeypatch):
    monkeypatch.setattr(live_counts, "POLL_SECONDS", 0.01)
    with replica_of(workdir, states) as busy, replica_of(workdir, states) as idle:
        busy.post([event("kim", 210, "new")])
        polls = threading.Semaphore(0)
        read_position = idle.database.feed_position
        monkeypatch.setattr(idle.database, "feed_position", lambda: polls.release() or read_position())
        assert all(polls.acquire(timeout=60) for _ in range(2))  # the second begins once the first has ended
        assert count_of(idle.histories.server.item_counts, "new") == 1


@pytest.mark.parametrize("method", ["feed_position", "changed_users", "revisions", "journals"])
def test_while_the_database_is_down_the_last_counts_stay_and_grow_old(workdir, tmp_path, monkeypatch, method):
    def fail(*_):
        raise UnavailableError("It is down.")

    clock = itertools.count()
    monkeypatch.setattr(live_counts, "monotonic", lambda: next(clock))
    monkeypatch.setattr(live_counts, "POLL_SECONDS", 600)
    with replica_of(workdir, tmp_path / "s.sqlite") as replica:
        replica.post([event("kim", 210, "new")])
        replica.catch_up()
        usual_age = replica.live.measure_age()
        with monkeypatch.context() as outage:
            outage.setattr(replica.database, method, fail)
            replica.post([event("kim", 211, "new")])
            assert count_of(replica.catch_up(), "new") == 1
            assert replica.live.measure_age() > usual_age
        assert count_of(replica.catch_up(), "new") == 2
        assert replica.live.measure_age() == usual_age


def test_a_redis_that_comes_back_without_its_last_writes_is_read_anew(workdir, tmp_path):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
    with (
        redis_url(tmp_path / "first") as first,
        redis_url(tmp_path / "second") as second,
        replica_of(workdir, first) as replica,
        replica_of(workdir, second) as other,
        redis.Redis.from_url(second) as client,
        pytest.MonkeyPatch.context() as failover,
    ):
        replica.post([event("kim", 210, "lost")])
        assert count_of(replica.catch_up(), "lost") == 1
        other.post([event("kim", 210, "kept")])  # so the numbers of the two feeds are equal
        failover.setattr(replica.database, "_redis", client)
        counts = replica.catch_up()
        assert [count_of(counts, item) for item in ("lost", "kept")] == [0, 1]


@pytest.mark.parametrize("released_shop", ["v5", "v8"], indirect=True, ids=["format 1", "format 2"])
def test_the_journals_of_earlier_releases_count(successor, released_states):
    logged = server_of(successor).item_counts
    with replica_of(successor, released_states) as replica:
        replica.post([{"user": "0004", "time": START + 120_000, "item": "005", "action": "order"}])
        counts = replica.catch_up()
    added = [count_of(counts, item) - count_of(logged, item) for item in ("000", "001", "004", "005")]
    assert added == [2, 1, 2, 2]  # see `shop` in released/make.py. Its impression of 004 was corrected


def test_a_model_without_item_counts_reads_no_journal(tmp_path, monkeypatch):
    with joined(RELEASED / "run", tmp_path / "s.sqlite") as (histories, database):
        for method in ("feed_position", "users"):
            monkeypatch.setattr(database, method, None)
        threads = set(threading.enumerate())
        live = LiveCounts(histories, database, Metrics())
        live.start()
        live.catch_up()
        assert set(threading.enumerate()) <= threads
        assert live.measure_age() == 0


@pytest.mark.slow
def test_over_http_scores_are_those_of_predict_after_a_retry_a_kill_a_reload_and_an_erasure(workdir, states, tmp_path):
    def predict_with(events, impressions):
        candidates = as_columns([ad | request_of("ann")["context"] for ad in ADS])
        tables = [workdir.parent / "events.csv", workdir.parent / "shown.csv"]
        tables += [write_csv(tmp_path / "e.csv", as_columns(events))]
        tables += [write_csv(tmp_path / "i.csv", as_columns(impressions))]
        predict(workdir, write_csv(tmp_path / "c.csv", candidates), tmp_path / "p.csv", tables)
        return np.array(list(read_csv(tmp_path / "p.csv").values()), float).T

    def score(client):
        return scores(client("/score", request_of("ann")))

    events = [event(user, 280 + minute, item) for user, item in [("kim", 1), ("lee", "new")] for minute in range(15)]
    shown = [impression("kim", 280 + minute, 2) for minute in range(15)]
    clicked = [impression("kim", 280 + minute, 2, click=1) for minute in range(15)]
    expected = predict_with(events, clicked)
    with in_a_process(["serve", f"--workdir={workdir}", f"--states={states}"]) as killed:
        assert np.abs(score(killed) - expected).max(axis=1).min() > 1e-4  # though Ann herself does nothing
        for impressions in (shown, clicked, clicked):
            killed("/events", {"events": events, "impressions": impressions})
        np.testing.assert_allclose(score(killed), expected, atol=1e-5)
    with in_a_thread(workdir, states) as client:
        np.testing.assert_allclose(score(client), expected, atol=1e-5)
        client("/reload", "")
        np.testing.assert_allclose(score(client), expected, atol=1e-5)
        client("/forget", {"users": ["lee"]})
        np.testing.assert_allclose(score(client), predict_with(events[:15], clicked), atol=1e-5)
        assert client.metric("item_counts_age_seconds") > 0
        assert [thread.name for thread in threading.enumerate()].count("item counts") <= 2  # the fixture has one


def test_over_http_recommendations_are_those_of_the_command(recommender, tmp_path):
    posted = [event(f"u{user}", 205 + user, item) for user, item in enumerate([3, "new", "new", 7, "new"])]
    posted = [{name: row[name] for name in ("user", "time", "item")} for row in posted]
    tables = [recommender.parent / "events.csv", write_csv(tmp_path / "e.csv", as_columns(posted))]
    flags = [f"--workdir={recommender}", f"--users={write_csv(tmp_path / 'u.csv', {'user': ['u9']})}", "--k=99"]
    main(["recommend", *flags, *(f"--events={table}" for table in tables), f"--output={tmp_path}/top.csv"])
    expected = read_csv(tmp_path / "top.csv")
    with in_a_thread(recommender, tmp_path / "s.sqlite") as client:
        for row in reversed(posted):
            client("/events", {"events": [row]})
        rows = client("/recommend", {"user": "u9", "k": 99})["rows"]
    assert "new" in expected["item"]
    assert [row["item"] for row in rows] == expected["item"]
    np.testing.assert_allclose([row["score"] for row in rows], np.float32(expected["score"]), rtol=1e-3)
