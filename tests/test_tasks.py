"""Tasks that are numbers, requests, and features that only training has."""

import json

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import mean_tweedie_deviance, ndcg_score

from hetero_mmoe import datasets, metrics, serving
from hetero_mmoe.batch import NumberTask, Task
from hetero_mmoe.cli.main import main
from hetero_mmoe.config import resolve
from hetero_mmoe.errors import InputError
from hetero_mmoe.serving.predict import predict
from hetero_mmoe.studies.resampling import resampled_errors, times_drawn
from hetero_mmoe.training.loop import train
from hetero_mmoe.training.losses import conditional_loss, esmm_loss
from tests.batches import targets_of
from tests.logs import describe, prepared, shown
from tests.runs import refusal, tiny

TASKS = {"click": {"label": "click"}, "value": {"kind": "number", "label": "spent", "given": "click"}}
ROWS = 40_000


def true_value(size):
    return 2000 * np.exp(size)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """Large ads are put on top, which alone gets them clicked. A basket is often empty, and has a heavy tail."""
    random, folder = np.random.default_rng(0), tmp_path_factory.mktemp("shop")
    size = random.uniform(-1, 1, ROWS).round(3)
    on_top = random.random(ROWS) < 0.5 + 0.35 * size
    click = random.random(ROWS) < np.where(on_top, 0.6, 0.2)
    spent = true_value(size) * (random.random(ROWS) < 0.5) * 2 * random.lognormal(-0.5, 1, ROWS)
    log = {"size": size, "position": np.where(on_top, 1, 2), "page": np.arange(ROWS) // 4, "click": 1 * click}
    log["spent"] = np.where(click, spent.round(2).astype(str), "")
    keys = {"features": {"size": "number"}, "training_only": ["position"], "request": "page", "tasks": TASKS}
    data = describe(folder, {"shown": log}, user=None, time=None, **keys)
    config = tiny(
        data, **{"model.experts": "mlp", "train.steps": 300, "train.batch_size": 512, "train.eval_every": 300}
    )
    found = train(resolve(config | {"train.checkpoint_every": 300}), datasets.load(str(data)), folder / "w")
    pd.DataFrame({"size": np.linspace(-1, 1, 101)}).to_csv(folder / "new.csv", index=False)
    predict(folder / "w", f"{folder}/new.csv", folder / "p.csv")
    return folder, found, pd.read_csv(folder / "p.csv")


def test_a_number_is_predicted_as_its_mean_in_its_own_units(shop):
    _, found, scores = shop
    truth = true_value(np.linspace(-1, 1, 101))
    assert list(scores) == ["p_click", "value"]
    assert scores["value"].sum() / truth.sum() == pytest.approx(1, abs=0.05)
    assert np.corrcoef(scores["value"], truth)[0, 1] > 0.95
    assert {"rows", "rmse", "mae", "calibration"} <= set(found["test"]["value"])


def test_a_training_only_feature_takes_its_effect_out_of_the_scores(shop):
    """Without it, the largest ads would score .51 and the smallest .29."""
    small, large = shop[2]["p_click"][:20].mean(), shop[2]["p_click"][-20:].mean()
    assert abs(large - small) < 0.07
    assert (small + large) / 2 == pytest.approx(0.4, abs=0.02)


def test_a_random_split_keeps_requests_whole_and_ranks_them(shop):
    click = shop[1]["test"]["click"]
    assert click["rows"] % 4 == 0 and 0 < click["requests"] <= click["rows"] / 4
    assert 0.25 < click["mrr"] <= click["ndcg@10"] + 0.1 < 1


def test_a_number_is_ranked_by_and_reported(shop, capsys):
    folder, _, scores = shop
    server, ads = serving.load(folder / "w"), {"size": [-1.0, 1.0], "bid": [2, 1]}
    ranked = server.rank(ads, by="value")
    assert ranked.column_names == ["row", "value", "p_click", "expected_value"]
    np.testing.assert_allclose(ranked["value"], scores["value"].iloc[[-1, 0]], rtol=1e-4)
    np.testing.assert_allclose(
        server.rank(ads, bid="bid")["value"], scores["p_click"].iloc[[0, -1]] * [2, 1], rtol=1e-4
    )
    main(["evaluate", f"--workdir={folder}/w"])
    assert all(title in (folder / "w/report.html").read_text() for title in ("RMSE", "NDCG@10"))


@pytest.mark.slow
def test_an_ablation_compares_numbers_by_their_errors(shop, tmp_path, capsys):
    trees = {"num_iterations": 20, "learning_rate": 0.2}
    variants = {"trees": {"lightgbm": trees}, "stump": {"lightgbm": {"num_iterations": 1}}}
    experiment = {"data": f"{shop[0]}/dataset.yaml", "seeds": 2, "variants": variants}
    arguments = ["ablate", f"--config={tmp_path}/e.py", f"--workdir={tmp_path}/a"]
    for metric in ("auc", "rmse"):
        primary = {"primary": [("stump", "trees", "value", metric)]}
        (tmp_path / "e.py").write_text(f"def get_config():\n    return {experiment | primary!r}")
        assert metric == "rmse" or "'rmse', 'mae'" in refusal(arguments, capsys)
    main(arguments)
    contrast = json.loads((tmp_path / "a/results.json").read_text())["comparisons"][0]
    assert contrast["low"] > 0 > contrast["gain"]
    assert (tmp_path / "a/rmse.csv").exists()


@pytest.mark.parametrize("loss", [conditional_loss, esmm_loss])
def test_the_loss_of_a_number_is_least_at_the_mean_and_needs_its_condition(loss):
    tasks = Task("click"), NumberTask("value", "click", mean=25.0)
    targets = targets_of([[1, 0], [1, 0], [1, 10], [1, 90], [0, 1e6]])
    gradient = jax.grad(lambda logit: loss(logit * np.ones((5, 2), np.float32), targets, tasks)[:, 1].sum())
    assert gradient(0.0) == pytest.approx(0, abs=1e-5)
    assert gradient(-0.1) < 0 < gradient(0.1)
    assert np.isfinite([gradient(1e9), gradient(-1e9), *tasks[1].link(np.array([np.inf]))]).all()


def test_the_metrics_of_a_number_and_their_resamples():
    random = np.random.default_rng(0)
    labels, scores, weights = random.exponential(size=(3, 50)) * [[3], [2], [1]]
    found, mean = metrics.number_metrics(labels, scores, weights), np.average(labels, weights=weights)
    deviance = mean_tweedie_deviance(labels / mean, scores / mean, sample_weight=weights, power=1.5)
    assert found["deviance"] == pytest.approx(deviance / 2)
    users = random.integers(1, 9, 50).astype(np.uint64)
    first = metrics.number_metrics(labels, scores, weights * times_drawn(users, np.zeros(1, int))[0])
    assert resampled_errors(labels, scores, weights, users)[:, 0] == pytest.approx([first["rmse"], first["mae"]])
    assert set(metrics.number_metrics(labels[:0], scores[:0], weights[:0]).values()) == {0, None}


def test_ndcg_and_mrr_equal_a_slow_loop_and_count_ties_against_the_model():
    random = np.random.default_rng(0)
    labels, scores, requests = random.random(600) < 0.2, random.random(600), random.geometric(0.04, 600) - 1
    own = [requests == x for x in set(requests) - {0} if (requests == x).sum() > 1 and labels[requests == x].any()]
    ndcg = np.mean([ndcg_score([labels[at]], [scores[at]], k=10) for at in own])
    mrr = np.mean([1 / (1 + labels[at][np.argsort(-scores[at])].argmax()) for at in own])
    assert metrics.ranking_metrics(labels, scores, requests) == pytest.approx(
        {"requests": len(own), "ndcg@10": ndcg, "mrr": mrr}
    )
    assert metrics.ranking_metrics(np.array([1, 0, 0]), np.ones(3), np.ones(3))["mrr"] == 1 / 3
    assert metrics.ranking_metrics(labels[:0], scores[:0], requests[:0])["mrr"] is None


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tasks": {"a": {"kind": "amount", "label": "spent"}}}, "cannot be 'amount'"),
        ({"tasks": {"a": {"kind": "number", "label": "refund"}}}, "row 1, column 'refund'.*at least 0"),
        ({"tasks": {"a": {"kind": "number", "label": "spent", "at_least": 1}}}, "is for a binary task"),
        ({"tasks": TASKS | {"b": {"label": "click", "given": "value"}}}, "must be a binary task"),
        ({"tasks": {"=a": {"kind": "number", "label": "spent"}}}, "names a column"),
        ({"training_only": ["click"]}, "would leak"),
        ({"features": {"item": "id", "spent": "ids"}, "training_only": ["spent"]}, "neither an id nor a number"),
        ({"request": "page"}, "no column 'page'"),
    ],
)
def test_mistakes_are_named(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        prepared(tmp_path, {"shown": shown(spent=[2.5] * 20, refund=[-1] * 20)}, **keys)
