import dataclasses
import json

import numpy as np
import pytest
from scipy.special import expit, logit

from hetero_mmoe.campaign import fitting
from hetero_mmoe.campaign.calibration import Predictions, calibrate
from hetero_mmoe.campaign.effects import effects_of
from hetero_mmoe.campaign.features import Examples, design, fitted_feature
from hetero_mmoe.campaign.model_file import load_model, save_model
from hetero_mmoe.campaign.shares import LabelRange
from hetero_mmoe.selection.settings import MODELS
from hetero_mmoe.tabular.estimators import limit_threads, make_estimator


def drawn(rows, seed):
    """Three of the columns repeat one trait, which makes naive Bayes overconfident. One has gaps, one 40 levels."""
    random = np.random.default_rng(seed)
    trait, level = random.normal(size=rows), random.integers(40, size=rows) * 1.0
    values = np.stack([*(trait + random.normal(0, 0.3, (3, rows))), level])
    values[0, is_gap := random.random(rows) < 0.2] = np.nan
    values[3, random.random(rows) < 0.1] = np.nan
    truth = expit(-2.5 + trait + is_gap + (level < 5) + np.isnan(values[3]))
    return values, 1.0 * (random.random(rows) < truth), truth


def features_of(values):
    return [fitted_feature(str(i), "categories" if i == 3 else "numbers", own) for i, own in enumerate(values)]


@pytest.mark.parametrize("kind", [*MODELS, "average"])
def test_each_model_is_calibrated_after_down_sampling_explains_itself_and_is_saved(kind, tmp_path):
    (values, labels, _), validation, (new, _, truth) = drawn(12_000, 0), drawn(4000, 1), drawn(4000, 2)
    kept = (labels == 1) | (np.arange(len(labels)) % 4 == 0)
    training = values[:, kept], labels[kept], {}
    clusters = np.flatnonzero(kept), np.arange(4000)
    examples = Examples(features_of(values), *training, *validation[:2], *clusters, np.ones(kept.sum()), np.ones(4000))
    model = fitting.fit_model(kind, examples)
    held_out = Predictions(model.logits(validation[0]), validation[1], np.arange(4000), np.ones(4000))
    level = Predictions(model.logits(values), labels, np.arange(12_000), np.ones(12_000))
    save_model(calibrate(model, held_out, level, LabelRange(0, 1)), tmp_path / "m.npz")
    scores = load_model(tmp_path / "m.npz").probabilities(new)
    for fifth in np.split(np.argsort(scores), 5):
        assert scores[fifth].mean() == pytest.approx(truth[fifth].mean(), rel=0.15, abs=0.012)
    outputs = expit(model.logits(new[:, :50])) if kind == "random_forest" else model.logits(new[:, :50])
    assert np.ptp(outputs - model.contributions(new[:, :50]).sum(axis=1)) < 1e-5


@pytest.mark.parametrize("kind", ["gradient_boosting", "random_forest"])
def test_the_reasons_of_a_long_list_add_up_as_shapley_values_do_and_are_close_to_them(kind, monkeypatch):
    values, labels, _ = drawn(3000, 0)
    rows = np.arange(3000)
    examples = Examples(features_of(values), values, labels, {}, values, labels, rows, rows, *np.ones((2, 3000)))
    model = fitting.fit_model(kind, examples, rounds=40)
    exact = model.contributions(values[:, :200])
    monkeypatch.setattr("hetero_mmoe.campaign.models._MOST_EXACT_LEAF_VISITS", 0)
    approximate = model.contributions(values[:, :200])
    np.testing.assert_allclose(approximate.sum(axis=1), exact.sum(axis=1), atol=1e-6)
    assert 0.9 < np.corrcoef(approximate.ravel(), exact.ravel())[0, 1] < 1 - 1e-6


def arrays_of_format_1(fitted):
    if hasattr(fitted, "coef_"):
        return {"weights": fitted.coef_[0], "intercept": fitted.intercept_}
    if is_forest := hasattr(fitted, "estimators_"):
        own = (tree.tree_ for tree in fitted.estimators_)
        trees = [(t.children_left, t.children_right, t.feature, t.threshold, t.value[:, 0, 1]) for t in own]
    else:
        keys = "left", "right", "feature_idx", "num_threshold", "value"
        trees = [tuple(predictor.nodes[key] for key in keys) for (predictor,) in fitted._predictors]
    sizes = [len(tree[0]) for tree in trees]
    left, right, column, threshold, value = map(np.concatenate, zip(*trees, strict=True))
    roots, is_leaf = np.cumsum(sizes) - sizes, left <= 0
    children = np.where(is_leaf[None], np.arange(len(left))[None], np.stack([left, right]) + roots.repeat(sizes)[None])
    arrays = {"roots": roots, "children": children, "column": column * ~is_leaf, "threshold": threshold, "value": value}
    return arrays if is_forest else arrays | {"intercept": fitted._baseline_prediction.ravel()}


@pytest.mark.parametrize("rows", [3, 3000])  # with three, a tree is a lone leaf
@pytest.mark.parametrize("kind", MODELS[1:])
def test_a_model_of_format_1_keeps_its_scores(kind, rows, tmp_path, monkeypatch):
    (values, labels, _), new = drawn(3000, 0), drawn(500, 1)[0]
    features, labels[:3] = features_of(values), (0, 1, 0)
    inputs, new_inputs = (design(features, x, False).inputs.astype(float) for x in (values, new))
    with limit_threads(inputs.size):
        fitted = make_estimator(kind, True, rows, 0).fit(inputs[:rows], labels[:rows])
    stored = [dict(list(dataclasses.asdict(feature).items())[:6]) for feature in features]
    about = {"format_version": 1, "kind": kind, "kept_share": 0.5, "id": None, "features": stored}
    np.savez(tmp_path / "m.npz", about=json.dumps(about), **arrays_of_format_1(fitted))
    expected = expit(logit(fitted.predict_proba(new_inputs)[:, 1]) + np.log(0.5))
    np.testing.assert_allclose(load_model(tmp_path / "m.npz").probabilities(new), expected, atol=2e-6)
    monkeypatch.setattr("hetero_mmoe.tabular.trees._FEWEST_ROWS_BY_COLUMN", 0)
    np.testing.assert_allclose(load_model(tmp_path / "m.npz").probabilities(new), expected, atol=2e-6)


def test_no_row_has_a_say_in_its_own_effect_and_noise_has_none():
    random, folds = np.random.default_rng(0), np.arange(6000) % 6
    rows = np.arange(6000)
    ones = np.ones(6000)
    level = random.integers(300, size=6000)
    labels = 1.0 * (random.random(6000) < expit(random.normal(size=300))[level])
    first, second = (
        effects_of(level * 1.0, x, rows, folds, True, ones) for x in (labels, np.r_[1 - labels[0], labels[1:]])
    )
    assert abs(first.out_of_fold[0] - second.out_of_fold[0]) < 0.01 < abs(first.effects - second.effects)[level[0]] / 5
    assert not any(
        effects_of(random.integers(1000, size=6000) * 1.0, labels, rows, folds, True, ones) for _ in range(50)
    )
    sloping = 1.0 * (random.random(6000) < level / 300)
    assert effects_of(level * 1.0, sloping, rows, folds, True, ones) and not effects_of(
        level * 1.0, sloping, rows, folds, False, ones
    )
