"""Erasing users: from the database, from its files, and from every model's log."""

import contextlib

import numpy as np
import pytest
import redis

from hetero_mmoe.cli.main import main
from hetero_mmoe.service.database import Derived, Entry, Revision, open_database
from hetero_mmoe.service.erasure import without_erased
from hetero_mmoe.serving.featuriser import Featurised
from hetero_mmoe.tables.times import DAY, HOUR, MINUTE
from tests.logs import fingerprints
from tests.service.shop import files_with, history_length, joined, server_of
from tests.services import event, in_a_thread, redis_url, request_of, scores


@pytest.fixture(scope="module")
def export(workdir, tmp_path_factory):
    path = tmp_path_factory.mktemp("forget") / "export"
    main(["export", f"--workdir={workdir}", f"--output={path}"])
    return path


def test_a_forgotten_user_is_a_stranger_to_every_model_and_replica(workdir, export, states, tmp_path):
    rebuild = ["rebuild", f"--workdir={workdir}", f"--states={states}"]
    main(rebuild)
    with in_a_thread(workdir, states) as client, joined(export, states) as (replica, database):
        client("/events", {"events": [event("bob", 250, "his-item")]})
        bob = client("/score", request_of("bob"))
        client("/events", {"events": [event(7777, 250, "her-item")]})
        assert client("/score", request_of(7777))["history"] == history_length(replica, "7777") > 20
        assert files_with(tmp_path / "states", b"her-item")

        answer = client("/forget", {"users": [7777.0, "7777", "nobody"]})
        assert answer == {"forgotten": 1, "not_found": 1, "notices": []}
        assert not files_with(tmp_path / "states", b"her-item")
        main(rebuild)
        client("/reload", "")
        found = client("/score", request_of("7777"))
        assert found["history"] == history_length(replica, "7777") == 0
        np.testing.assert_array_equal(scores(found), scores(client("/score", request_of("stranger"))))
        assert [database.get(found["model"], kind, *fingerprints("7777")) for kind in ("log", "state")] == [None] * 2
        np.testing.assert_allclose(scores(client("/score", request_of("bob"))), scores(bob), atol=1e-6)

        assert client("/events", {"events": [event(7777, 250, "her-item")]})["added"] == 1
        assert client("/score", request_of(7777))["history"] == history_length(replica, "7777") == 1
        client("/forget", {"users": [7777]})
        client("/events", {"events": [event(7777, 1), event(7777, 2)]})
        assert client("/score", request_of(7777))["history"] == history_length(replica, "7777") == 2


def test_no_file_keeps_a_byte_and_a_slow_request_cannot_put_one_back(states, tmp_path):
    random = np.random.default_rng(0)
    with contextlib.closing(open_database(states)) as database:
        for i in range(150):  # rows of all sizes, in no order, so that pages split and merge
            users = random.integers(1, 30, size=8).tolist()
            marks = {user: f"secret-{user % 2}-" * int(random.integers(1, 90)) for user in users}
            database.append({user: [Entry(f"{i % 70}", f"{i}", mark)] for user, mark in marks.items()})
            database.put(f"model{i % 5}", "state", {user: Derived(x.encode(), 0) for user, x in marks.items()})
        if "://" in states:
            with redis.Redis.from_url(states) as client:
                client.config_set("rdbcompression", "no")
                client.save()
        database.erase(dict.fromkeys(range(1, 30, 2), 5))
        database.put("model0", "state", {1: Derived(b"secret-1-", 0), 3: Derived(b"new", 5)})
        assert database.scrub() == []
        assert not files_with(tmp_path / "states", b"secret-1-") and files_with(tmp_path / "states", b"secret-0-")
        assert [database.get("model0", "state", user) for user in (1, 3)] == [None, b"new"]
        database.erase({1: 5})
        assert database.revisions([1]) == [Revision(6, 0)]


def test_a_redis_that_is_full_or_withholds_its_commands_still_erases(tmp_path):
    with (
        redis_url(tmp_path, "--rename-command", "BGREWRITEAOF", "") as url,
        contextlib.closing(open_database(url)) as database,
        redis.Redis.from_url(url) as client,
    ):
        database.append({1: [Entry("key", "", "row")]})
        client.config_set("maxmemory", 1)
        assert database.erase({1: 5, 2: 5}) == {1: 1, 2: 0} and database.revisions([2]) == [Revision(5, 0)]
        assert "BGREWRITEAOF" in database.scrub()[0]


def test_a_later_log_keeps_only_what_happened_after_the_erasure(workdir):
    now = 20_000 * DAY + 10 * HOUR + 500_000
    before = [now - 5000, now - 5000 + MINUTE]  # an impression, and its order when the window closes
    rounded = [20_000 * DAY + 10 * HOUR + MINUTE - 1000, 20_001 * DAY - 1000]  # written as 10:00, and as the date
    after = [now + 7000, now + 7000 + MINUTE, now + HOUR, 20_002 * DAY - 1000]
    times = np.sort(before + rounded + after)
    kept = without_erased(server_of(workdir).description, Featurised(times, times, {}, {}, times), now)
    assert kept.time.tolist() == after


@pytest.mark.parametrize("users", [[], ["ann", ""], ["ann", None], "ann"])
def test_a_bad_list_erases_nobody(client, users):
    assert client.send("/forget", {"users": users})[0] == 422
    assert client("/score", request_of("ann"))["history"] > 0
