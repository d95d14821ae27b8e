"""A user's events follow the model in use, and an erasure reaches them, however they were spelled."""

import contextlib

import pytest

from hetero_mmoe.cli.main import main
from hetero_mmoe.service import redis_database, sqlite_database
from hetero_mmoe.service.database import Derived, open_database
from hetero_mmoe.service.posted import as_entries
from hetero_mmoe.service.spellings import keys_by_person, regroup_journals
from tests.logs import fingerprints
from tests.service.shop import describe_shop, featuriser_of, files_with, rewritten
from tests.services import event, in_a_thread, request_of


@pytest.fixture(scope="module")
def matching(tmp_path_factory):
    """Its users are in lower case."""
    return featuriser_of(describe_shop(tmp_path_factory.mktemp("matching")))


@pytest.fixture(scope="module")
def literal(tmp_path_factory):
    """Its users show no rule, like those of an earlier release's workdir."""

    def with_capitals(table):
        return table | {"user": [user.replace("u1", "U1") for user in table["user"]]}

    return featuriser_of(rewritten(describe_shop(tmp_path_factory.mktemp("literal")), with_capitals))


def test_journals_are_merged_and_split_again(matching, literal, states, monkeypatch):
    for module in (redis_database, sqlite_database):
        monkeypatch.setattr(module, "SPELLINGS_AT_A_TIME", 2)
    spellings = ["ann", "Ann", "ANN", "Bob"]
    rows = [event(user, minute) for minute, user in enumerate(spellings * 2)]
    users = fingerprints(*spellings)
    with contextlib.closing(open_database(states)) as database:
        database.append(as_entries(literal, rows, []))
        journals = [database.rows(user, 0) for user in users]
        database.put("old", "state", {users[1]: Derived(b"hers", 0)})

        regroup_journals(matching, database)
        assert [len(database.rows(user, 0)) for user in users] == [6, 0, 0, 0]
        assert database.get("old", "state", users[1]) is None
        assert database.append(as_entries(matching, rows, [])) == 0
        revisions = database.revisions(users[:1])

        regroup_journals(literal, database)
        assert [database.rows(user, 0) for user in users] == journals
        assert database.revisions(users[:1]) != revisions
        assert sorted(pair for lot in database.spellings() for pair in lot) == sorted(
            zip(users, spellings, strict=True)
        )


def test_an_email_address_is_one_person_and_an_id_in_base_62_is_not(literal, tmp_path):
    posted = ["Ann@Mail.com", "aB3x", "ab3x"]
    with contextlib.closing(open_database(str(tmp_path / "s.sqlite"))) as database:
        database.append(as_entries(literal, [event(user, 1) for user in posted], []))
        address, token = keys_by_person(literal, database, ["ann@mail.com", "ANN@mail.com", "aB3x"])
        assert fingerprints("Ann@Mail.com")[0] in address and token == set(fingerprints("aB3x"))
        exact = featuriser_of(describe_shop(tmp_path / "exact", exact_ids=["user"]))
        assert keys_by_person(exact, database, ["ann@mail.com"]) == [set(fingerprints("ann@mail.com"))]


def test_an_export_reads_and_erases_what_another_model_kept_under_other_spellings(workdir, literal, states, tmp_path):
    main(["export", f"--workdir={workdir}", f"--output={tmp_path}/export"])
    main(["rebuild", f"--workdir={workdir}", f"--states={states}"])
    logged = len(literal.read_logged_events(*fingerprints("ann")).time)
    with contextlib.closing(open_database(states)) as replica:
        replica.append(as_entries(literal, [event("aNn", 250, "her-item"), event("Bob", 250, "his-item")], []))
        with in_a_thread(tmp_path / "export", states) as client:
            assert [client("/score", request_of(user))["history"] for user in ("ann", "AnN")] == [logged + 1] * 2
            replica.append(as_entries(literal, [event("anN", 251, "her-item")], []))
            replica.put("old", "log", {fingerprints("ANN")[0]: Derived(b"her-item", 0)})
            assert client("/forget", {"users": ["Ann", "ann"]}) == {"forgotten": 1, "not_found": 0, "notices": []}
            assert client("/score", request_of("ann"))["history"] == 0
    assert not files_with(tmp_path / "states", b"her-item") and files_with(tmp_path / "states", b"his-item")
    assert not files_with(tmp_path / "states", b"aNn")
