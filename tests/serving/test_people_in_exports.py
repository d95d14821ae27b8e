"""An export and a report hold nothing of any one user."""

import json
from collections import Counter

import numpy as np
import pytest

from hetero_mmoe import serving
from hetero_mmoe.cli.main import main
from hetero_mmoe.data.description import parse
from hetero_mmoe.data.personal import personal_columns, personal_tables
from hetero_mmoe.data.prepare.newer_tables import table_number
from hetero_mmoe.errors import InputError
from hetero_mmoe.serving.export.side_tables import describe_personal_data, name_table
from hetero_mmoe.serving.export.writer import strip_folders
from tests.logs import BASIC, START, describe, fingerprints, prepared, shown
from tests.runs import contents, train_arguments

USERS = [f"person-{i}" for i in range(8)]
HOMES = [f"home-{i // 2}" for i in range(8)]
REQUEST = {"candidates": [{"item": "i1", "device": "new"}], "context": {"user": USERS[3], "time": START + 10**5}}


@pytest.fixture(scope="module")
def people(tmp_path_factory):
    """A folder with a workdir and its export. Two tables describe users, and each user has a device."""
    folder = tmp_path_factory.mktemp("alices_folder")
    random = np.random.default_rng(0)
    user = random.integers(8, size=160)
    log = shown(160, user=[USERS[i] for i in user], item=[f"i{i % 5}" for i in range(160)])
    log |= {"device": [f"phone-{i}" for i in user], "click": random.integers(2, size=160)}
    log |= {"session": [f"visit-{i}" for i in user]}
    files = {
        "shown": log,
        "users": {"user": USERS, "home": HOMES, "likes": [f"secret-{i}|tea" for i in range(8)]}
        | {"taste": [f"{i}.015625 7" for i in range(8)]},
        "homes": {"home": sorted(set(HOMES)), "street": [f"street-{i}" for i in range(4)]},
        "items": {"item": [f"i{i}" for i in range(5)], "cuisine": ["thai", "greek", "thai", "swiss", "thai"]},
    }
    keys = {"users": "user", "homes": "home", "items": "item"}
    data = describe(
        folder,
        files,
        impressions=str(folder / "shown.csv"),
        tables=[{"path": str(folder / f"{name}.csv"), "key": key} for name, key in keys.items()],
        features=dict.fromkeys(("user", "item", "device", "street", "cuisine"), "id")
        | {"likes": "ids", "taste": "vector"},
        training_only=["session"],
        history={"delay": "1s", "features": ["user", "item", "device", "street", "likes", "cuisine"]},
    )
    small = {"train.steps": 2, "model.blocks": 0, "model.experts": "mlp", "data.history_length": 4}
    main(train_arguments(data, folder / "run", **small))
    main(["export", f"--workdir={folder}/run", f"--output={folder}/export"])
    return folder


def test_no_file_of_an_export_has_a_users_id_attributes_or_folder(people):
    everything = b"".join(contents(people / "export").values())
    private = [*USERS, *HOMES, "secret-3", "street-1", "phone-2", "visit-1"]
    for text, fingerprint in zip(private, fingerprints(*private), strict=True):
        for trace in (text.encode(), str(fingerprint).encode(), np.uint64(fingerprint).tobytes()):
            assert trace not in everything, text
    assert np.array([3.015625, 7], np.float32).tobytes() not in everything
    assert b"alices_folder" not in (people / "export/export.json").read_bytes()
    assert np.uint64(fingerprints("greek")[0]).tobytes() in everything  # the table of items is there


def test_an_export_asks_for_its_tables_of_users_and_then_gives_the_workdirs_scores(people):
    with pytest.raises(InputError, match="--table=users=FILE --table=homes=FILE"):
        serving.load(people / "export")
    with pytest.raises(InputError, match=r"Pass --table=homes=FILE, or in Python tables=\{'homes': 'FILE'\}"):
        serving.load(people / "export", {"users": people / "users.csv"})
    exported = serving.load(people / "export", {name: people / f"{name}.csv" for name in ("users", "homes")})
    past = [{"user": USERS[3], "time": START, "item": "i2", "device": "phone-3", "click": 1}]
    expected = serving.load(people / "run").score(**REQUEST, impressions=past)["p_click"]
    np.testing.assert_allclose(exported.score(**REQUEST, impressions=past)["p_click"], expected, atol=1e-6)


def test_the_command_says_what_an_export_holds(people):
    assert list(describe_personal_data(serving.load(people / "run").featuriser)) == [
        "It leaves out the table users, which describes users. Serve it with --table=users=FILE.",
        "It leaves out the table homes, which describes users. Serve it with --table=homes=FILE.",
        "It holds the table items.",
        "Its weights have a vector for each 'user'. To do without, train with data.exclude.",
    ]


def test_an_export_counts_the_unknown_ids_of_what_is_not_personal(people):
    exported = serving.load(people / "export", {name: people / f"{name}.csv" for name in ("users", "homes")})
    ads = [{"item": item, "device": "new"} for item in ("i1", "new", "newer")]
    past = [{"user": USERS[3], "time": START, "item": "newest", "device": "phone-3", "click": 1}]
    counts = {"export": Counter(), "workdir": Counter()}
    exported.rank(ads, REQUEST["context"], impressions=past, unknown_ids=counts["export"])
    serving.load(people / "run").score(ads, REQUEST["context"], unknown_ids=counts["workdir"])
    assert counts["workdir"] == {"item": 2, "device": 3}
    assert list(counts["export"]) == ["item"] and counts["export"]["item"] > 2


def test_the_report_names_no_user(people):
    main(["evaluate", f"--workdir={people}/run"])
    record = (people / "run/evaluation.json").read_text()
    for text in (record, (people / "run/report.html").read_text()):
        assert not [word for word in ("person-", "phone-", "street-", "secret-") if word in text]
    example = json.loads(record)["attention"]
    assert example["candidate"]["cuisine"] in ("thai", "greek", "swiss")
    assert {event["cells"]["device"] for event in example["events"]} == {"(hidden)"}


@pytest.mark.parametrize(
    ("table", "key", "is_personal"),
    [
        ({"USER": ["u"], "size": [1]}, "USER", True),
        ({"item": ["i1"], "user": ["u"], "size": [1]}, ["item", "user"], True),
        ({"item": ["i1"], "user": ["u"], "size": [1]}, "item", True),  # the user is a feature, and this lists some
        ({"item": ["i1"], "size": [1]}, "item", False),
    ],
)
def test_a_table_is_personal_if_it_has_the_users_column(tmp_path, table, key, is_personal):
    keys = {"tables": [{"path": "side.csv", "key": key}], "features": {"item": "id", "user": "id", "size": "number"}}
    store = prepared(tmp_path, {"shown": shown(), "side": table}, **keys)
    assert personal_tables(store) == ([0] if is_personal else [])
    assert personal_columns(store) == ({"user", "size"} if is_personal else {"user"})


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        (["2024/users.csv", "shops/*"], ["users", "shops"]),
        (["users/part.csv", "shops/part.csv"], ["1", "2"]),
        (["users/*.csv", "~shops.csv"], ["1", "2"]),
    ],
)
def test_the_name_that_a_refusal_gives_a_table_is_one_that_the_flag_takes(tmp_path, paths, names):
    written = BASIC | {"tables": [{"path": f"data/{path}", "key": "user"} for path in paths]}
    description = parse(strip_folders(written), "an export", tmp_path)
    assert [name_table(description, number) for number in (0, 1)] == names
    assert [table_number(description, name) for name in names] == [0, 1]


def test_the_items_table_is_not_personal_where_a_users_favourite_is_an_item(tmp_path):
    files = {"shown": shown(), "users": {"user": ["u"], "item": ["i1"]}, "items": {"item": ["i1"], "size": [1]}}
    tables = [{"path": "users.csv", "key": "user"}, {"path": "items.csv", "key": "item"}]
    store = prepared(tmp_path, files, tables=tables, item="item", features={"item": "id", "size": "number"})
    assert personal_tables(store) == [0]
