import numpy as np
import pytest
from scipy.special import expit

from hetero_mmoe.tabular.trees import LabelledRows, TreeFitter, Trees

RANDOM = np.random.default_rng(0)
INPUTS = np.c_[RANDOM.normal(size=2000), RANDOM.integers(12, size=2000)]
LABELS = RANDOM.random(2000) < expit(2 * INPUTS[:, 0])
ROWS = LabelledRows(INPUTS, LABELS)


def test_early_stopping_goes_back_to_the_best_round():
    validation = LabelledRows(INPUTS[1000:], LABELS[1000:])
    fitter = TreeFitter(LabelledRows(INPUTS[:1000], LABELS[:1000]), validation, [], 0, {"objective": "binary"})
    trees = fitter.fit({"num_iterations": 500, "early_stopping_round": 5})
    assert 1 < trees.count() == trees.best_round < 100
    rates = trees.predict(validation.inputs)
    assert trees.validation_loss == pytest.approx(-np.log(np.where(validation.targets, rates, 1 - rates)).mean())


def test_amounts_are_weighted_and_a_fold_sees_only_its_rows():
    is_first_half = np.arange(2000) < 1000
    rows = LabelledRows(INPUTS, np.where(is_first_half, 10.0, 50.0), np.where(is_first_half, 3.0, 1.0))
    fitter = TreeFitter(rows, rows, [], 0, {"objective": "l2", "num_iterations": 1, "learning_rate": 1e-6})
    np.testing.assert_allclose(fitter.fit().predict(INPUTS), 20, rtol=1e-4)
    np.testing.assert_allclose(fitter.fit(rows=range(1000, 2000)).predict(INPUTS), 50, rtol=1e-4)


def test_one_split_parts_categories_whatever_their_codes():
    is_odd = INPUTS[:, 1] % 2
    rows = LabelledRows(INPUTS, is_odd)
    trees = TreeFitter(rows, rows, [1], 0, {"objective": "binary", "num_iterations": 1, "num_leaves": 2}).fit()
    assert trees.list_splits()[0].tolist() == [1]
    np.testing.assert_array_equal(trees.predict(INPUTS) > is_odd.mean(), is_odd)


def test_stored_trees_give_log_odds_which_their_shapley_values_add_up_to():
    trees = TreeFitter(ROWS, ROWS, [], 0, {"objective": "binary", "num_iterations": 5}).fit()
    stored = Trees.load_without_link(trees.to_text())
    log_odds = stored.predict(INPUTS)
    np.testing.assert_allclose(expit(log_odds), trees.predict(INPUTS))
    np.testing.assert_allclose(stored.compute_shapley_values(INPUTS).sum(axis=1), log_odds - log_odds.mean(), atol=1e-6)


@pytest.mark.parametrize(
    "parameters", [{}, {"min_gain_to_split": 1e9}, {"boosting": "rf", "bagging_fraction": 0.5, "bagging_freq": 1}]
)
def test_many_rows_get_the_predictions_and_attributions_that_lightgbm_gives_few(parameters, monkeypatch):
    inputs = np.c_[INPUTS, np.where(INPUTS[:, 1] < 3, np.nan, INPUTS[::-1, 0]), INPUTS[::-1, 1] - 6].astype(np.float32)
    rows = LabelledRows(inputs, inputs[:, 1] % 3 + np.nan_to_num(inputs, nan=2)[:, [0, 2, 3]].sum(axis=1))
    fitter = TreeFitter(rows, rows, [1], 0, {"objective": "l2", "num_iterations": 40, "num_leaves": 12})
    trees = Trees.load_without_link(fitter.fit(parameters).to_text())
    new = np.where(RANDOM.random(inputs.shape) < 0.1, np.nan, inputs * np.float32([[1, 2, 1, 1]]))
    expected = trees.predict(new), trees.attribute_along_paths(new)
    monkeypatch.setattr("hetero_mmoe.tabular.trees._FEWEST_ROWS_BY_COLUMN", 0)
    monkeypatch.setattr(trees._booster, "predict", None)
    np.testing.assert_array_equal(trees.predict(new), expected[0])
    np.testing.assert_array_equal(trees.attribute_along_paths(new), expected[1])
