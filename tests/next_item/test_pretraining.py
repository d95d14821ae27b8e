"""A ranker that reads the scores of a next-item model, and a description with both kinds of task."""

import json
import shutil

import numpy as np
import pytest

from hetero_mmoe import serving
from hetero_mmoe.cli.main import main
from hetero_mmoe.config import resolve
from hetero_mmoe.data.fitting import fit
from hetero_mmoe.errors import InputError
from hetero_mmoe.next_item import pretraining
from hetero_mmoe.next_item.catalogue import find_training_events
from hetero_mmoe.next_item.event_store import as_next_item
from hetero_mmoe.next_item.ranker_scores import add_next_item_scores
from hetero_mmoe.storage.workdir import open_workdir
from tests.logs import START, describe, prepared, read_csv, write_csv

DAY = 86_400
KEYS = {"features": {"item": "id"}, "item": "item", "calendar": [], "history": {"events": "events.csv"}}
BOTH = KEYS | {"tasks": {"click": {"label": "click"}, "next": {"kind": "next_item"}}}


def log(users=300, days=10, first_ad=0):
    """Each user goes from an item to its successor every day, and clicks on the ad for that one and not on another."""
    random = np.random.default_rng(0)
    successor, item = random.permutation(300), random.integers(300, size=users)
    events, ads = [], []
    for day in range(days):
        for user in range(users):
            time = START + day * DAY + 60 * user
            events.append({"user": f"u{user}", "time": time + 30, "item": f"i{item[user]}"})
            for click, shown in enumerate([random.integers(300), item[user]] if day >= first_ad else []):
                ads.append({"user": f"u{user}", "time": time, "item": f"i{shown}", "click": click})
        item = successor[item]
    return events, ads


def tables(events, ads):
    return {
        name: {key: [x[key] for x in rows] for key in rows[0]}
        for name, rows in {"events": events, "shown": ads}.items()
    }


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    folder, (events, ads) = tmp_path_factory.mktemp("both"), log()
    settings = {"model.encoder": "streaming", "model.experts": "mlp", "model.width": 8, "model.window": 4}
    settings |= {"train.steps": 80, "train.eval_every": 80, "train.length_classes": 1, "train.learning_rate": 0.02}
    arguments = ["train", f"--data={describe(folder, tables(events, ads), **BOTH)}", f"--workdir={folder}/run"]
    main(arguments := arguments + [f"--config.{key}={value}" for key, value in settings.items()])
    return folder / "run", events, ads, arguments


def test_the_ranker_learns_from_the_scores_and_both_tasks_are_judged(both):
    results = json.loads((both[0] / "metrics.json").read_text())
    assert results["test"]["click"]["auc"] > 0.9
    assert results["test"]["next"]["hr@10"] > 0.6 > 0.1 > results["baselines"]["test"]["popularity"]["next"]["hr@10"]
    main(["evaluate", f"--workdir={both[0]}"])
    assert json.loads((both[0] / "evaluation.json").read_text())["test"] == results["test"]
    assert all(x in (both[0] / "report.html").read_text() for x in ("next-item scores", "HR@10", "popularity"))


def test_no_row_has_a_score_that_is_earlier_than_an_event_that_was_learned(both):
    run = open_workdir(both[0])
    learned = run.store.events["time"][find_training_events(pretraining.open_next_item_workdir(run).store)]
    rows = add_next_item_scores(run, run.store).impressions
    has_score = np.isfinite(rows["next_item_lift"])
    assert learned.max() < rows["time"][has_score].min() < rows["time"][run.store.rows("valid")].min()
    assert has_score[run.store.rows("valid").start :].all()
    assert has_score[run.store.rows("train")].mean() == pytest.approx(0.5, abs=0.02)


def test_the_commands_a_state_and_an_export_agree(both, tmp_path):
    workdir, events, ads, _ = both
    events, ads = ([row for row in rows if row["user"] == "u7"] for rows in (events, ads))
    table = write_csv(tmp_path / "ads.csv", tables(events, ads)["shown"])
    main(["predict", f"--workdir={workdir}", f"--input={table}", f"--output={tmp_path}/scores.csv"])
    main(["recommend", f"--workdir={workdir}", f"--users={table}", f"--output={tmp_path}/top.csv", "--k=3"])
    main(["export", f"--workdir={workdir}", f"--output={tmp_path}/export"])
    expected, top = np.float64(read_csv(tmp_path / "scores.csv")["p_click"]), read_csv(tmp_path / "top.csv")["item"]
    live, exported = serving.load(workdir), serving.load(tmp_path / "export")
    for at in (slice(2, 4), slice(18, 20)):  # before and after the next-item model's last event
        state = exported.load_state(live.update(live.new_state(), events, before=ads[at][0]["time"]).to_bytes())
        for found in (live.score(ads[at], events=events), exported.score(ads[at], state=state)):
            np.testing.assert_allclose(found["p_click"], expected[at], atol=1e-4)
    state = exported.update(state, events, late="skip")
    assert live.recommend(3, events=events)["item"].to_pylist() == top
    assert exported.recommend(3, state=state)["item"].to_pylist() == top


@pytest.mark.slow
def test_a_run_that_stopped_after_the_next_item_model_goes_on_from_there(both, tmp_path, capsys):
    workdir, _, _, arguments = both
    shutil.copytree(workdir, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    shutil.rmtree(tmp_path / "run/models")
    (tmp_path / "run/metrics.json").unlink()
    main([x.replace(str(workdir), f"{tmp_path}/run") for x in arguments])
    assert "First, a next-item model" not in "".join(capsys.readouterr())
    before, after = (json.loads((x / "metrics.json").read_text())["test"] for x in (workdir, tmp_path / "run"))
    assert after == before


@pytest.mark.parametrize(
    ("first_ad", "settings", "days_learned", "is_read"),
    [
        (6, {}, 6, True),
        (2, {}, None, False),
        (6, {"model.encoder": "none"}, None, False),
        (6, {"model.next_item_score": False}, None, False),
        (0, {"model.next_item_score": True}, 4, True),
    ],
)
def test_by_default_it_takes_enough_events_before_the_first_impression(
    tmp_path, monkeypatch, first_ad, settings, days_learned, is_read
):
    monkeypatch.setattr(pretraining, "_FEWEST_EVENTS", 100)
    store, config = prepared(tmp_path, tables(*log(20, first_ad=first_ad)), **KEYS), resolve(settings)
    fitted = pretraining.add_pretraining(fit(store, config), store, config, steps=7)
    assert fitted.reads_next_item_scores == is_read
    if own := pretraining.read_pretraining(fitted):
        assert own.config.train.steps == 7
    assert (own and as_next_item(store, own.until).rows("train").stop / 20) == days_learned


@pytest.mark.parametrize("follows_events", [True, False])
def test_by_default_it_is_trained_only_where_validation_rows_show_a_gain(tmp_path, monkeypatch, follows_events):
    monkeypatch.setattr(pretraining, "_FEWEST_EVENTS", 100)
    events, ads = log(1000, days=22, first_ad=6)
    if not follows_events:
        random = np.random.default_rng(0)
        ads = [row | {"click": random.integers(2)} for row in ads]
    store = prepared(tmp_path, tables(events, ads), **KEYS)
    fitted = pretraining.add_pretraining(fit(store), store, resolve({}), steps=7)
    assert fitted.reads_next_item_scores == follows_events != fitted.next_item_would_not_pay


def test_a_late_outcome_is_a_target_under_any_name_and_does_not_see_its_own_impression(tmp_path):
    ads = [row | {"order": row["click"] * (i % 4 == 1)} for i, row in enumerate(log(20, days=30)[1])]
    tasks = {"click": {"label": "click"}, "order": {"label": "order", "given": "click"}}
    tasks["next"] = {"kind": "next_item", "engagement": "click"}
    keys = KEYS | {"history": {"from_impressions": True}, "tasks": tasks}
    store = prepared(tmp_path, {"shown": tables(ads, ads)["shown"]}, **keys)
    rows = as_next_item(store, int(store.impressions["time"][store.rows("valid")].min())).impressions
    assert len(rows["time"]) == sum(row["click"] for row in ads)
    latest = store.events["time"][rows["end"] - 1]
    assert (latest < rows["time"] - DAY * 10**6)[rows["end"] > rows["start"]].all()
    assert not as_next_item(store, 0).rows("train").stop  # as for `evaluate --data` on a later log


def test_a_field_that_only_later_events_have_is_left_out(tmp_path):
    events, ads = log(20)
    events = [row | {"price": 3 if row["time"] > START + 6 * DAY else ""} for row in events]
    keys = KEYS | {"history": {"events": "events.csv", "outcomes": {"price": "number"}}}
    store, config = prepared(tmp_path, tables(events, ads), **keys), resolve({"model.next_item_score": True})
    own = pretraining.read_pretraining(pretraining.add_pretraining(fit(store, config), store, config, steps=7))
    assert [field.name for field in own.fitted.fields] == ["item"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"item": None}, "`item` is required"),
        ({"history": {"from_impressions": True}}, "is required where impressions are events"),
        ({"split": "leave_one_out"}, "and no impressions"),
        ({"split": {"valid": 0.1, "test": 0.1, "per_user": True}}, "does not go with"),
        ({"tasks": {"next": {"kind": "next_item"}}}, "needs a task with a `label`"),
        ({"tasks": BOTH["tasks"] | {"other": {"kind": "next_item"}}}, "is a second task"),
    ],
)
def test_mistakes_in_a_description_with_both_are_named(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        prepared(tmp_path, {}, **BOTH | keys)
