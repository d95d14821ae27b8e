import numpy as np
import pytest
from sklearn.metrics import f1_score

from hetero_mmoe.config import resolve
from hetero_mmoe.studies.learners.lightgbm import design, earlier_rates
from hetero_mmoe.studies.learners.ranker import compute_alignment
from hetero_mmoe.studies.learners.selection import best_threshold, f1
from tests.logs import START, prepared, shown


def test_an_items_rate_counts_only_earlier_training_rows(tmp_path):
    log = shown(item=["a", "a", "b", "a"] * 5, time=[START + i // 2 for i in range(20)], click=[1, 0, 0, 1] * 5)
    store = prepared(tmp_path, {"shown": log})
    items, times, labels = (store.impressions[name] for name in ("f0", "time", "labels"))
    counts, rates = earlier_rates(store, items)
    for row in range(20):
        earlier = (items == items[row]) & (times < times[row]) & (np.arange(20) < store.rows("train").stop)
        assert counts[row] == earlier.sum()
        assert rates[row] == pytest.approx((labels[earlier].sum() + 5) / (earlier.sum() + 10))


def test_without_times_a_held_out_row_counts_all_training_rows(tmp_path):
    store = prepared(tmp_path, {"shown": shown(100, item=["a"] * 100)}, time=None)
    (counts, _), training = earlier_rates(store, store.impressions["f0"]), store.rows("train").stop
    assert sorted(counts) == [*range(training), *[training] * (100 - training)]


def test_no_input_of_the_trees_depends_on_the_rows_own_label_or_a_later_one(tmp_path):
    random, inputs = np.random.default_rng(0), []
    log = shown(900, item=random.integers(400, size=900).tolist())
    for name, last in {"a": log["click"][800:], "b": [1] * 100}.items():
        files = {"shown": log | {"click": log["click"][:800] + last}}
        store = prepared(tmp_path / name, files, history={"delay": "0s", "features": ["item"]})
        inputs.append(design(store, resolve({"model.aggregates": True}))[0])
    np.testing.assert_array_equal(inputs[0][:801], inputs[1][:801])
    assert (inputs[0][801] != inputs[1][801]).any()


def test_alignment_is_one_for_a_rotation_and_near_zero_for_noise():
    random = np.random.default_rng(0)
    one, other = random.normal(size=(2, 2000, 4))
    assert compute_alignment(one, 3 * one @ np.linalg.qr(random.normal(size=(4, 4)))[0] + 1) == pytest.approx(1)
    assert compute_alignment(one, other) < 0.01


def test_the_threshold_has_the_best_f1():
    random = np.random.default_rng(0)
    scores = random.integers(10, size=300) / 10
    labels = random.random(300) < scores**2
    best = max(f1_score(labels, scores >= threshold) for threshold in np.unique(scores))
    assert f1(labels, scores >= best_threshold(labels, scores)) == pytest.approx(best)
