"""Temperature scaling: when it acts, what it leaves alone, and that the saved model has it."""

import json

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict
from scipy.special import expit

from hetero_mmoe.batch import Field, Task
from hetero_mmoe.training.calibration import fit_temperature
from hetero_mmoe.training.loop import train
from tests.batches import random_batch, random_parameters, tiny_ranker
from tests.logs import prepared, shown


def draw_rows(rows, level=-1.0, seed=0):
    """Returns true logits, labels that follow them, and weights of 1."""
    random = np.random.default_rng(seed)
    logits = random.normal(level, 1.5, rows)
    return logits, random.random(rows) < expit(logits), np.ones(rows)


def fit(logits, labels, weights):
    return fit_temperature(Task("click"), logits, labels, weights)


@pytest.mark.parametrize("level", [0, -7])
def test_the_scale_is_found_and_the_mean_score_stays_whatever_the_rows_rate(level):
    true_logits, labels, weights = draw_rows(100_000, level)
    logits = true_logits / 0.6 - 1
    scale, shift = fit(logits, labels, weights)
    assert scale == pytest.approx(0.6, abs=0.05)
    assert expit(scale * logits + shift).mean() == pytest.approx(expit(logits).mean(), rel=1e-4)


def test_a_weight_counts_as_copies_of_its_row():
    logits, labels, _ = draw_rows(5000)
    copies = np.where(labels == (logits > 0), 1, 2)  # the model's errors count double
    repeated = [np.repeat(column, copies) for column in (logits, labels, np.ones(5000))]
    assert fit(logits, labels, copies / 100) == pytest.approx(fit(*repeated), abs=0.01)
    assert fit(*repeated)[0] < 0.8


def test_nothing_is_scaled_without_clear_evidence_of_overconfidence():
    assert all(fit(*draw_rows(40, seed=seed)) == (1, 0) for seed in range(20))
    logits, labels, weights = draw_rows(5000)
    assert fit(logits + 1, labels, weights) == (1, 0)  # only the level is off
    assert fit(logits / 2, labels, weights) == (1, 0)  # too timid
    assert fit(2 * logits, labels, np.where(np.arange(5000) < 3, 1e6, 1)) == (1, 0)  # in effect three rows
    assert fit(logits, np.zeros(5000, bool), weights) == (1, 0)
    assert fit(logits[:0], labels[:0], weights[:0]) == (1, 0)


@pytest.mark.parametrize("changes", [{}, {"mixture": "ple", "ple.levels": 1, "fm": False}])
def test_scaling_the_parameters_scales_each_tasks_logits(changes):
    fields = (Field("store", "id", 5000), Field("user", "id", 5000))
    model = tiny_ranker(fields=fields, encoder="none", **changes)
    batch = random_batch([0] * 4, 1, fields=fields)
    params = random_parameters(model, batch)["params"]
    scaled = unflatten_dict(model.scale_logits(flatten_dict(params, sep="/"), np.array([0.5, 0.8])), sep="/")
    apply = jax.jit(model.apply)
    expected = np.asarray(apply({"params": params}, batch).logits) * [0.5, 0.8]
    np.testing.assert_allclose(apply({"params": scaled}, batch).logits, expected, atol=1e-5)


def test_a_run_that_overfits_saves_a_model_with_the_same_order_and_level_and_a_lower_log_loss(tmp_path):
    random = np.random.default_rng(0)
    items = random.integers(200, size=3000)
    log = shown(3000, item=items, click=(random.random(3000) < 0.4 + 0.2 * (items % 2)).astype(int))
    store = prepared(tmp_path, {"shown": log}, features={"item": "id"})
    config = {"model.experts": "mlp", "train.steps": 60, "train.eval_every": 60, "train.learning_rate": 0.02}
    plain = train(config | {"train.temperature_scaling": False}, store, tmp_path / "plain")["valid"]["click"]
    scaled = train(config, store, tmp_path / "scaled")["valid"]["click"]

    assert scaled["logloss"] < plain["logloss"] - 0.01
    assert scaled["auc"] == pytest.approx(plain["auc"], abs=1e-4)
    assert scaled["calibration"] == pytest.approx(plain["calibration"], abs=1e-4)
    last_record = json.loads((tmp_path / "scaled/log.jsonl").read_text().splitlines()[-1])
    assert last_record["valid"]["click"]["logloss"] == pytest.approx(scaled["logloss"])
