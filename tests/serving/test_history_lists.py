"""A model of `history.lists` gives one score in every way that it can be asked."""

import numpy as np
import pandas as pd
import pytest
import yaml

import hetero_mmoe
from hetero_mmoe import datasets, serving
from hetero_mmoe.cli.main import main
from hetero_mmoe.errors import InputError
from hetero_mmoe.service.examples import make_examples
from tests.docs.pages import blocks, executed
from tests.listed import LISTS, make_rows
from tests.logs import describe, history
from tests.runs import tiny
from tests.services import in_a_thread

pytestmark = pytest.mark.slow
KEYS = {"features": {"item": "id", "cate": "id"}, "history": {"lists": LISTS}, "user": None, "time": None}
TIMED = {"user": "user", "time": "time", "item": "item"}


def as_text(rows, separator="^"):
    return rows.assign(**{name: [separator.join(map(str, cell)) for cell in rows[name]] for name in LISTS})


def write_log(folder, rows, **keys):
    return describe(folder, {"shown": as_text(rows).to_dict("list")}, **KEYS | keys)


def train(folder, rows, keys, settings):
    data = write_log(folder, rows, **keys)
    config = tiny(data, **{"train.steps": 150, "train.eval_every": 150, "train.checkpoint_every": 150} | settings)
    return hetero_mmoe.fit(data, config=config, workdir=folder / "run")


@pytest.mark.parametrize(
    ("keys", "settings"),
    [
        ({}, {}),
        (TIMED, {"model.encoder": "joint", "model.window_aggregates": True}),
        ({"user": "user"}, {"model.encoder": "none"}),
    ],
)
def test_it_learns_the_latest_id_and_serves_what_it_predicts(tmp_path, keys, settings):
    rows = make_rows(users=300)
    model = train(tmp_path, rows, keys, settings)
    metrics = model.metrics["test"]["click"]
    assert metrics["auc"] > 0.7
    assert (metrics.get("gauc") is not None) == ("user" in keys)

    some = rows.iloc[:40].drop(columns="click")
    assert (some["items"].map(len) == 0).any()
    predicted = model.predict(some)["p_click"].to_numpy()
    main(["export", f"--workdir={model.workdir}", f"--output={tmp_path / 'export'}"])
    for server in (serving.load(model.workdir), serving.load(tmp_path / "export")):
        np.testing.assert_allclose(server.score(some)["p_click"], predicted, atol=1e-5)
        with pytest.raises(InputError, match="reads each row's history from its 'items' and 'cates'"):
            server.score(some, events=[])
        with pytest.raises(InputError, match="has no column 'items'"):
            server.score(some.drop(columns="items"))

    context = some.iloc[[38]][["user", "time", *LISTS]].to_dict("records")[0]
    body = {"context": context, "candidates": some.iloc[38:][["item", "cate"]].to_dict("records")}
    with in_a_thread(tmp_path / "export", tmp_path / "states.sqlite") as client:
        np.testing.assert_allclose(
            [row["p_click"] for row in client("/score", body)["rows"]], predicted[38:], atol=1e-5
        )
        for path, example in make_examples(server.featuriser).items():
            if path != "/reload":
                client(path, example)

    explanation = model.explain(some.iloc[38:])
    np.testing.assert_allclose(explanation.scores["p_click"], predicted[38:], atol=1e-5)
    assert np.abs(explanation.effects["click"]["@history"]).max() > 0.1
    if explanation.events:
        latest = [event["item"] for event in explanation.events.to_pylist() if event["@back"] == 1]
        assert latest == [str(context["items"][-1])] * 2


def test_the_manuals_bars_folder_trains_and_scores(tmp_path):
    names = {"user": "user_id", "item": "item_id", "cate": "cate_id", "click": "label"}
    for seed, file in enumerate(("train.csv", "test.csv")):
        rows = as_text(make_rows(users=40, seed=seed))
        rows.rename(columns=names | {"items": "item_history", "cates": "cate_history"}).to_csv(tmp_path / file)
    data = tmp_path / "bars.yaml"
    data.write_text(blocks("data", "yaml")[1])
    model = hetero_mmoe.fit(data, config=tiny(data, **{"train.steps": 2, "model.encoder": "joint"}))
    assert model.metrics["test"]["click"]["gauc"] is not None
    scores = executed(blocks("data", "python")[0], server=serving.load(model.workdir))["scores"]
    assert len(scores) == 2


def test_the_manuals_atomic_files_are_read(tmp_path):
    rows = make_rows(users=20)
    inter = {"user_id:token": rows["user"], "item_id:token": rows["item"], "rating:float": 3 + rows["click"]}
    inter |= {"timestamp:float": rows["time"], "item_id_list:token_seq": as_text(rows, " ")["items"]}
    tables = {
        "inter": inter,
        "user": {"user_id:token": rows["user"].unique(), "age:token": 25},
        "item": {"item_id:token": range(1, 61), "genre:token_seq": ["Animation Children's Comedy", "Drama"] * 30},
    }
    for suffix, columns in tables.items():
        pd.DataFrame(columns).to_csv(tmp_path / f"ml-1m.{suffix}", sep="\t", index=False)
    keys = yaml.safe_load(blocks("data", "yaml")[2])
    with_lists = keys | {"history": {"lists": {"item_id_list:token_seq": "item_id:token"}}}
    for content, longest in ((keys, 8), (with_lists, 19)):
        (tmp_path / "recbole.yaml").write_text(yaml.safe_dump(content, sort_keys=False))
        store = datasets.load(tmp_path / "recbole.yaml")
        assert store.history_lengths(slice(None)).max() == longest
        assert set(store.pools["f1"].lengths(store.events["f1"][1:])) == {1, 3}


def test_a_warm_start_brings_the_lists_of_the_rows_that_it_has_yet_to_learn(tmp_path):
    rows = make_rows(users=100)
    is_early = rows["time"] < rows["time"].median()
    model = train(tmp_path / "first", rows[is_early], TIMED, {"train.steps": 5})
    data = write_log(tmp_path / "second", rows[~is_early], **TIMED)
    main(["train", f"--data={data}", f"--workdir={tmp_path / 'warm'}", f"--init_from={model.workdir}"])

    store = hetero_mmoe.load(tmp_path / "warm")._workdir.store
    assert store.manifest["carried"]["rows"] > 0
    by_time = dict(zip(rows["time"] * 10**6, rows["items"], strict=True))
    for row, time in enumerate(store.impressions["time"].tolist()):
        assert history(store, row) == list(map(str, by_time[time]))


def test_other_data_with_the_same_candidates_and_other_lists_is_evaluated_whole(tmp_path):
    model = train(tmp_path / "first", make_rows(users=100), {}, {"train.steps": 5, "data.exclude": "cate"})
    rows = make_rows(users=100, seed=1)
    rows = rows[rows["items"].map(len) > 2]
    results = model.evaluate(write_log(tmp_path / "second", rows), all_rows=True)
    assert results["test"]["click"]["rows"] == len(rows)
