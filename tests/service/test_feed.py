"""How a database tells replicas whose journals have changed."""

import contextlib

from hetero_mmoe.service import redis_database, sqlite_database
from hetero_mmoe.service.database import Entry, Move, open_database

LARGE = 2**64 - 1


def test_every_kind_of_change_is_told_and_a_user_is_listed_once(states):
    def changed_by(write, argument):
        before = replica.feed_position()
        write(argument)
        after = replica.feed_position()
        users = replica.changed_users(before.number)
        assert (after != before) == bool(users) and not replica.changed_users(after.number)
        return sorted(users)

    with contextlib.closing(open_database(states)) as database, contextlib.closing(open_database(states)) as replica:
        entries = {1: [Entry("a", "", "first", "01"), Entry("b", "", "second", "1")], LARGE: [Entry("a", "", "third")]}
        assert changed_by(database.append, entries) == [1, LARGE]
        assert changed_by(database.append, entries) == []
        for label in "01":
            assert changed_by(database.append, {LARGE: [Entry("a", label, "corrected")]}) == [LARGE]
        assert changed_by(database.move, [Move(1, "01", 2)]) == [1, 2]
        assert changed_by(database.erase, {2: 5, 3: 5}) == [2, 3]  # so the feed does not tell who had a journal
        assert sorted(replica.changed_users(0)) == [1, 2, 3, LARGE]
        assert replica.journals({1: 0, 2: 0, LARGE: 1}) == {1: ["second"], 2: [], LARGE: []}


def test_all_users_with_a_journal_are_listed(states, monkeypatch):
    for module in (redis_database, sqlite_database):
        monkeypatch.setattr(module, "USERS_AT_A_TIME", 4)
    with contextlib.closing(open_database(states)) as database:
        database.append({user: [Entry(key, "", "row") for key in "ab"] for user in [*range(1, 11), LARGE]})
        database.erase({10: 1})
        assert {user for users in database.users() for user in users} == {*range(1, 10), LARGE}
