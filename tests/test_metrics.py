import numpy as np
import pytest
from sklearn import metrics as reference

from hetero_mmoe import metrics


def sample(seed, rows=500):
    random = np.random.default_rng(seed)
    scores = random.random(rows).round(1 + seed % 3).clip(0.01, 0.99)  # with many ties
    return random.random(rows) < scores, scores, random.exponential(size=rows), random.integers(1, 60, rows)


@pytest.mark.parametrize("seed", range(6))
def test_auc_and_logloss_equal_scikit_learns(seed):
    labels, scores, weights, users = sample(seed)
    found = metrics.task_metrics(labels, scores, weights, users)
    assert found["auc"] == pytest.approx(reference.roc_auc_score(labels, scores, sample_weight=weights), abs=1e-12)
    assert found["logloss"] == pytest.approx(reference.log_loss(labels, scores, sample_weight=weights))


@pytest.mark.parametrize("seed", range(3))
def test_gauc_weights_users_by_impressions_and_counts_those_with_one_class(seed):
    labels, scores, weights, users = sample(seed, rows=200)
    groups = [users == user for user in np.unique(users)]
    mixed = [at for at in groups if 0 < labels[at].mean() < 1]
    each = [reference.roc_auc_score(labels[at], scores[at], sample_weight=weights[at]) for at in mixed]
    value, skipped = metrics.gauc(labels, scores, weights, users)
    assert value == pytest.approx(np.average(each, weights=[weights[at].sum() for at in mixed]))
    assert skipped == len(groups) - len(mixed) > 0


def test_known_values():
    labels, scores = np.array([1, 0, 0, 0, 1, 1, 1, 0]), np.array([0.25] * 4 + [0.5] * 4)
    found = metrics.task_metrics(labels, scores, np.ones(8), np.ones(8))
    assert (found["calibration"], found["ece"]) == (0.75, 0.125)
    assert found["ne"] == pytest.approx(found["logloss"] / np.log(2))


def test_a_weight_of_two_is_a_repeated_row():
    labels, scores, _, users = sample(1)
    times = 1 + np.arange(len(labels)) % 2
    weighted = metrics.task_metrics(labels, scores, times.astype(float), users)
    repeated = metrics.task_metrics(*(x.repeat(times) for x in (labels, scores, np.ones(len(labels)), users)))
    assert weighted | {"rows": 0} == pytest.approx(repeated | {"rows": 0})


@pytest.mark.parametrize("rows", [0, 3])
def test_undefined_metrics_are_none(rows):
    found = metrics.task_metrics(np.zeros(rows), np.full(rows, 0.2), np.ones(rows), np.ones(rows))
    assert [found[name] for name in ("rows", "auc", "gauc", "ne", "calibration")] == [rows, None, None, None, None]
