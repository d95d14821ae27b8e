"""The ranker's side of the tests for leaks: what `prepare` leaves out, and what a run doubts."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import yaml

from hetero_mmoe import datasets, serving
from hetero_mmoe.cli.main import main
from hetero_mmoe.config import resolve
from hetero_mmoe.data.fitting import fit
from hetero_mmoe.errors import InputError
from hetero_mmoe.scoring.suspects import warn_of_leaks
from hetero_mmoe.serving.predict import predict
from tests.logs import START, describe, prepared, shown, write_csv
from tests.runs import refusal, train_arguments

ROWS = 1500
RANDOM = np.random.default_rng(0)
CLICK = RANDOM.integers(2, size=ROWS)
AD = RANDOM.integers(600, size=ROWS)
LOG = shown(ROWS, user=RANDOM.integers(100, size=ROWS), item=AD, click=CLICK, price=RANDOM.random(ROWS).round(3))
FEATURES = {"item": "id", "price": "number"}


def read_features(store):
    return [field.name for field in fit(store, resolve({})).fields if not field.name.startswith("@")]


AFTER_THE_OUTCOME = {
    "a tip": ("number", np.where(CLICK, RANDOM.random(ROWS).round(2).astype(str), "")),
    "a tip or 0": ("number", CLICK * RANDOM.integers(9, size=ROWS)),
    "a status": ("id", np.where(CLICK, RANDOM.choice(["paid", "sent"], ROWS), "open")),
    "an order's number, or 0": ("id", CLICK * np.arange(1, ROWS + 1)),
    "a tag": ("ids", np.where(CLICK, "new|bought", RANDOM.choice(["new|hot", "hot|sale"], ROWS))),
    "a review's vector": ("vector", np.where(CLICK, "0.1 0.2", "")),
}


@pytest.mark.parametrize("case", AFTER_THE_OUTCOME)
def test_a_feature_that_is_filled_in_after_the_outcome_is_left_out_unless_it_is_kept(tmp_path, capsys, case):
    kind, cells = AFTER_THE_OUTCOME[case]
    files, features = {"shown": LOG | {"x": cells}}, FEATURES | {"x": kind}
    assert read_features(prepared(tmp_path, files, features=features)) == ["item", "price"]
    main(["prepare", f"--data={tmp_path}/dataset.yaml"])
    advice = re.search(r"Left out: 'x' gives away a label.*write `(.*)` in the description", capsys.readouterr().out)
    assert "x" in read_features(prepared(tmp_path, files, features=features, **yaml.safe_load(advice[1])))


def test_a_feature_that_gives_away_a_later_task_is_left_out(tmp_path):
    order = CLICK * (np.arange(ROWS) % 5 == 0)
    tasks = {"click": {"label": "click"}, "order": {"label": "order", "given": "click"}}
    files = {"shown": LOG | {"order": order, "fee": 2.5 * order}}
    assert prepared(tmp_path, files, features=FEATURES | {"fee": "number"}, tasks=tasks).description.left_out == (
        "fee",
    )


def test_a_log_whose_every_feature_gives_the_label_away_is_refused(tmp_path):
    with pytest.raises(InputError, match=r'Every feature gives away a label.*`keep: \["x"\]`'):
        prepared(tmp_path, {"shown": LOG | {"x": CLICK}}, features={"x": "number"})
    with pytest.raises(InputError, match=r"`keep` lists 'y', which is not in `features`"):
        prepared(tmp_path, {"shown": LOG}, keep=["y"])


def test_items_with_rates_of_their_own_and_a_strong_number_stay(tmp_path):
    strong = 2.5 * (AD % 2) + RANDOM.normal(size=ROWS)
    files = {"shown": LOG | {"item": AD % 50, "click": AD % 2, "price": strong}}
    assert read_features(prepared(tmp_path, files, features=FEATURES)) == ["item", "price"]


SHOWN = np.bincount(AD, minlength=600)
CLICKS = np.bincount(AD, CLICK, 600)


@pytest.mark.parametrize("key", ["item", "campaign"])
@pytest.mark.parametrize("rate", [CLICKS / np.maximum(SHOWN, 1), CLICKS, (CLICKS + 5) / (SHOWN + 10)])
def test_an_undated_table_with_each_ads_rate_over_the_log_is_left_out(tmp_path, key, rate):
    """The key `campaign` is no feature."""
    table = {key: range(600), "rate": rate, "budget": RANDOM.random(600)}
    files = {"shown": LOG | {"item": AD % 7} | {key: AD}, "ads": table}
    keys = {"features": FEATURES | {"rate": "number", "budget": "number"}, "tables": [{"path": "ads.csv", "key": key}]}
    assert prepared(tmp_path, files, **keys).description.left_out == ("rate",)


def test_so_is_a_users_rate_in_the_log_itself(tmp_path):
    clicks = np.bincount(LOG["user"], CLICK)[LOG["user"]]
    store = prepared(tmp_path, {"shown": LOG | {"clicks": clicks}}, features=FEATURES | {"clicks": "number"})
    assert store.description.left_out == ("clicks",)


TABLE = pd.DataFrame(LOG | {"campaign": RANDOM.integers(300, size=ROWS), "slot": RANDOM.integers(4, size=ROWS)})
BY_USER = TABLE.groupby("user").click
COMPUTED = {
    "by a column that is not described": TABLE.groupby("campaign").click.transform("sum"),
    "by two columns": TABLE.groupby(["user", "slot"]).click.transform("sum"),
    "up to and with the row": BY_USER.cumsum(),
    "without the row": (BY_USER.transform("sum") - CLICK) / BY_USER.transform("size"),
}


@pytest.mark.parametrize("case", COMPUTED)
def test_other_statistics_of_the_labels_are_left_out_and_those_of_earlier_rows_stay(tmp_path, case):
    log = TABLE.assign(x=COMPUTED[case], earlier=BY_USER.cumsum() - CLICK).to_dict("list")
    features = FEATURES | {"slot": "id", "x": "number", "earlier": "number"}
    assert prepared(tmp_path, {"shown": log}, features=features).description.left_out == ("x",)


def test_so_are_a_vector_of_rates_and_an_amounts_tax(tmp_path):
    stats = [f"{shown} {clicks}" for shown, clicks in zip(SHOWN[AD], CLICKS[AD], strict=True)]
    spend = RANDOM.lognormal(3, 1, ROWS).round(2)
    files = {
        "shown": LOG | {"stats": stats, "spend": spend, "tax": (0.08 * spend).round(2), "price": spend * LOG["price"]}
    }
    tasks = {"click": {"label": "click"}, "spend": {"label": "spend", "kind": "number"}}
    store = prepared(tmp_path, files, features=FEATURES | {"stats": "vector", "tax": "number"}, tasks=tasks)
    assert store.description.left_out == ("stats", "tax")


def test_nothing_asks_for_a_feature_that_was_left_out(tmp_path, capsys):
    features = FEATURES | {"tip": "number"}
    data = describe(tmp_path, {"shown": LOG | {"tip": CLICK}}, features=features)
    main(train_arguments(data, tmp_path / "w", **{"train.steps": 2}))
    main(["export", f"--workdir={tmp_path}/w", f"--output={tmp_path}/e"])
    assert predict(tmp_path / "w", str(write_csv(tmp_path / "new.csv", LOG)), tmp_path / "p.csv").rows == ROWS
    ads = [{"item": 1, "price": 1}, {"item": 1, "price": 1, "tip": 1}]
    assert len(set(serving.load(tmp_path / "e").score(ads, {"time": START})["p_click"].to_pylist())) == 1

    def next_day(rows, **columns):
        day = {name: cells[:rows] for name, cells in (LOG | {"tip": CLICK} | columns).items()}
        day["time"] = [time + 10**6 for time in day["time"]]
        data = describe(tmp_path / str(rows), {"shown": day}, features=features)
        return ["train", f"--data={data}", f"--workdir={tmp_path}/{rows}/w", f"--init_from={tmp_path}/w"]

    assert "it reads 'price', which gives away a label" in refusal(next_day(500, price=CLICK), capsys)
    main(next_day(20))  # too few rows to show it again
    assert "Left out: 'tip'" in capsys.readouterr().out


NO_TIME = {"time": None, "features": FEATURES}


def parts_of(store):
    """The parts of the split that each distinct row is in."""
    parts = {}
    for split in ("train", "valid", "test"):
        for row in zip(*(store.impressions[name][store.rows(split)] for name in ("user", "f0", "f1")), strict=True):
            parts.setdefault(row, set()).add(split)
    return list(parts.values())


@pytest.mark.parametrize("times", [1 + 4 * CLICK, 1 + CLICK * RANDOM.poisson(2, ROWS), 1 + (np.arange(ROWS) < 300)])
def test_copies_stay_in_one_part_of_a_random_split(tmp_path, times):
    rows = RANDOM.permutation(np.repeat(np.arange(ROWS), times))
    store = prepared(tmp_path, {"shown": {name: np.array(cells)[rows] for name, cells in LOG.items()}}, **NO_TIME)
    assert max(map(len, parts_of(store))) == 1
    assert len(store) == len(rows) and 0.05 < (store.rows("test").stop - store.rows("test").start) / len(rows) < 0.15


@pytest.mark.parametrize("kind", ["number", "id"])
def test_so_do_copies_that_were_numbered_anew(tmp_path, kind):
    rows = np.repeat(np.arange(ROWS), 1 + 4 * CLICK)
    log = {name: np.array(cells)[rows] for name, cells in LOG.items()}
    log["row"] = np.random.default_rng(1).permutation(len(rows))
    store = prepared(tmp_path, {"shown": log}, **NO_TIME | {"features": FEATURES | {"row": kind}})
    assert max(map(len, parts_of(store))) == 1


def test_a_users_rows_stay_in_one_part_only_if_they_share_their_label(tmp_path):
    def users_in_two_parts(log):
        store = prepared(tmp_path, {"shown": log}, **NO_TIME)
        return len(np.intersect1d(*(store.impressions["user"][store.rows(split)] for split in ("train", "test"))))

    assert users_in_two_parts(LOG | {"click": LOG["user"] % 2}) == 0
    assert users_in_two_parts(LOG) > 50


def test_an_ad_that_was_shown_again_is_no_copy(tmp_path):
    log = LOG | {"user": AD % 3, "price": AD / 600, "click": 1 * (RANDOM.random(ROWS) < 0.1 + 0.8 * (AD % 2))}
    assert max(map(len, parts_of(prepared(tmp_path, {"shown": log}, **NO_TIME)))) == 3


@pytest.mark.parametrize("time", ["time", None])
def test_rows_of_a_test_file_that_the_training_file_has_too_are_not_judged(tmp_path, time):
    parts = {"shown": slice(1000), "valid": slice(1000, 1200), "test": slice(900, 1500)}
    files = {name: {column: cells[rows] for column, cells in LOG.items()} for name, rows in parts.items()}
    store = prepared(tmp_path, files, **NO_TIME | {"time": time}, split={"valid": "valid.csv", "test": "test.csv"})
    assert store.rows("test").stop - store.rows("test").start == 300


def test_a_result_that_is_too_good_names_an_event_whose_clock_is_behind(tmp_path):
    log = LOG | {"user": range(ROWS)}
    orders = {name: np.array(log[name])[CLICK == 1] for name in ("user", "item", "time")}
    files = {"shown": log, "events": orders | {"time": orders["time"] - 7}}
    store = prepared(tmp_path, files, history={"events": "events.csv"})
    (doubt,) = warn_of_leaks(store, (), "test", {"click": {"auc": 1.0}})
    assert re.search("cause is the age of the user's latest event.*`history.delay`", doubt)
    assert (
        not prepared(tmp_path, files, history={"events": "events.csv", "delay": "10s"})
        .history_lengths(slice(None))
        .any()
    )


def test_and_a_user_whose_rows_share_their_label(tmp_path):
    store = prepared(tmp_path, {"shown": LOG | {"click": LOG["user"] % 2}}, features=FEATURES | {"user": "id"})
    assert "cause is who the user is" in warn_of_leaks(store, (), "test", {"click": {"auc": 1.0}})[0]


def test_but_not_items_that_differ_in_popularity(tmp_path):
    random = np.random.default_rng(0)
    items = random.integers(10, size=20_000)
    clicks = random.random(20_000) < np.where(items % 2, 0.91, 0.09)
    log = shown(20_000, item=items, click=clicks.astype(int))
    store = prepared(tmp_path, {"shown": log}, features={"item": "id"})
    assert not warn_of_leaks(store, (), "test", {"click": {"auc": 0.982}})
    assert warn_of_leaks(store, (), "test", {"click": {"auc": 0.999}})


def test_train_and_evaluate_doubt_a_leak_that_was_kept(tmp_path, capsys):
    data = describe(tmp_path, {"shown": LOG | {"tip": CLICK}}, features=FEATURES | {"tip": "number"}, keep=["tip"])
    main(train_arguments(data, tmp_path / "w"))
    assert "too good to be true. The likeliest cause is the feature 'tip'" in capsys.readouterr().out
    main(["evaluate", f"--workdir={tmp_path}/w"])
    assert "too good to be true" in (tmp_path / "w/report.html").read_text()
    assert "'tip'" in "".join(json.loads((tmp_path / "w/metrics.json").read_text())["warnings"])


@pytest.mark.parametrize(
    ("name", "folder"), [("census", "census_income_kdd"), ("kuairand", "kuairand_pure"), ("simulator", None)]
)
def test_the_public_sets_and_the_example_lose_no_feature(request, name, folder):
    store = datasets.load(name, folder and request.getfixturevalue("public_data") / folder)
    assert not store.description.left_out and not store.manifest["has_copies"]
