"""A database takes the models of its own log, and no others."""

import contextlib
from pathlib import Path

import pytest
import redis

from hetero_mmoe.cli.main import main
from hetero_mmoe.errors import InputError
from hetero_mmoe.service.database import open_database
from hetero_mmoe.service.signature import claim_database
from tests.logs import START
from tests.runs import refusal
from tests.service.shop import describe_shop, featuriser_of, joined, rewritten

DAY = 86_400
HISTORY = {"events": "events.csv", "engagement": "action"}


def only(data, keeps):
    def change(table):
        rows = [i for i, row in enumerate(zip(table["user"], map(int, table["time"]), strict=True)) if keeps(*row)]
        return {name: [cells[i] for i in rows] for name, cells in table.items()}

    return rewritten(data, change)


def renamed(data, old, new):
    return rewritten(data, lambda table: {new if name == old else name: cells for name, cells in table.items()})


def test_the_daily_routine_is_one_log(states, tmp_path):
    middle = 1000 * START + 6_000_000
    logs = [
        only(describe_shop(tmp_path / "monday"), lambda _, time: time < middle),
        only(describe_shop(tmp_path / "tuesday"), lambda _, time: time >= middle),
        describe_shop(tmp_path / "both", features={"item": "id"}, history=HISTORY),
        only(describe_shop(tmp_path / "sample"), lambda user, _: user in ("ann", "bob", "u1")),
        describe_shop(tmp_path / "next_year", seed=1, start=START + 365 * DAY),
    ]
    featurisers = [featuriser_of(data) for data in logs]
    with contextlib.closing(open_database(states)) as database:
        signatures = set()
        for featuriser in featurisers + featurisers[::-1]:
            claim_database(featuriser, database)
            signatures.add(database.signature())
        assert len(signatures) == len(logs) and not database.replace_signature("", "another replica's")


OTHERS = {
    "its `user` is 'user'": lambda folder: renamed(describe_shop(folder, user="customer"), "user", "customer"),
    "its events have item, tags": lambda folder: renamed(
        describe_shop(folder, features={"film": "id"}, tables=None), "item", "film"
    ),
    "of the kind id": lambda folder: describe_shop(
        folder, features={"item": "number"}, tables=None, history=HISTORY | {"features": ["item"]}
    ),
    "in this model's period": lambda folder: describe_shop(folder, seed=1),
    "no 'item' in common": lambda folder: describe_shop(folder, start=START - 365 * DAY, prefix="film"),
}


@pytest.mark.parametrize("reason", OTHERS)
def test_another_log_is_refused(workdir, reason, tmp_path):
    with joined(workdir, tmp_path / "s.sqlite") as (_, database):
        before = database.signature()
        with pytest.raises(InputError, match=f"another log: .*{reason}.*--states=other.sqlite"):
            claim_database(featuriser_of(OTHERS[reason](tmp_path / "other")), database)
        assert database.signature() == before


def test_the_user_may_vouch_for_a_log(workdir, tmp_path, capsys):
    path = tmp_path / "s.sqlite"
    with contextlib.closing(open_database(str(path))) as database:
        claim_database(featuriser_of(describe_shop(tmp_path / "other", seed=1)), database)
    flags = [f"--workdir={workdir}", f"--states={path}"]
    for command in (["serve", "--port=0"], ["rebuild"]):
        assert "`rebuild --same_log`" in refusal([*command, *flags], capsys)
    main(["rebuild", "--same_log", *flags])
    with joined(workdir, path) as (histories, _):
        assert histories.has_log()


def stored_content(states):
    if "://" not in states:
        return Path(states).read_bytes()
    with redis.Redis.from_url(states) as client:
        return {key: client.dump(key) for key in client.scan_iter()}


def test_a_database_of_an_earlier_release_goes_by_its_posted_rows_and_a_refusal_leaves_it(released_states, tmp_path):
    before = stored_content(released_states)
    other = featuriser_of(OTHERS["its `user` is 'user'"](tmp_path / "other"))
    with contextlib.closing(open_database(released_states)) as database, pytest.raises(InputError, match="'customer'"):
        claim_database(other, database)
    assert stored_content(released_states) == before
