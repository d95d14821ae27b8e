import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

from hetero_mmoe.batch import Task
from hetero_mmoe.training.losses import conditional_loss, esmm_loss, expert_correlation
from tests.batches import TASKS, targets_of

LOGITS = jnp.array([[0.5, -1.0], [-2.0, 0.3], [1.0, 2.0], [0.2, 0.4]])
LABELS = [[1, 1], [1, 0], [0, 0], [0, 1]]  # the last is an order without a click
CLICK, ORDER = expit(np.asarray(LOGITS)).T


def test_conditional_loss():
    likelihoods = [[CLICK[0], ORDER[0]], [CLICK[1], 1 - ORDER[1]], [1 - CLICK[2], 1], [1 - CLICK[3], 1]]
    found = conditional_loss(LOGITS, targets_of(LABELS, weight=[1, 2, 3, 4]), TASKS)
    np.testing.assert_allclose(found, -np.log(likelihoods) * [[1], [2], [3], [4]], rtol=1e-5)


def test_esmm_loss():
    both = CLICK * ORDER
    found = esmm_loss(LOGITS, targets_of(LABELS), TASKS)
    np.testing.assert_allclose(found[:, 0], conditional_loss(LOGITS, targets_of(LABELS), TASKS)[:, 0], rtol=1e-5)
    np.testing.assert_allclose(found[:, 1], -np.log([both[0], *(1 - both[1:])]), rtol=1e-5)


def test_a_chain_of_three_tasks():
    tasks, logits = (Task("c", "b"), Task("a"), Task("b", "a")), jnp.zeros((2, 3))
    targets = targets_of([[0, 1, 1], [1, 0, 1]])
    np.testing.assert_allclose(conditional_loss(logits, targets, tasks)[:, 0], [np.log(2), 0], rtol=1e-5)
    np.testing.assert_allclose(esmm_loss(logits, targets, tasks)[:, 0], -np.log([7 / 8] * 2), rtol=1e-5)


def test_without_a_click_the_conditional_task_has_no_loss_and_no_gradient():
    targets = targets_of([[0, 0], [0, 1], [0, 0], [0, 0]])
    loss, gradient = jax.value_and_grad(lambda x: conditional_loss(x, targets, TASKS)[:, 1].sum())(LOGITS)
    assert loss == 0
    assert not gradient.any()


@pytest.mark.parametrize("loss", [conditional_loss, esmm_loss])
class TestEveryLoss:
    def test_extreme_logits_are_finite(self, loss):
        logits = jnp.array([[200.0, 200], [200, 200], [-200, 200], [-200, -200]])
        value, gradient = jax.value_and_grad(lambda x: loss(x, targets_of(LABELS), TASKS).sum())(logits)
        assert np.isfinite([value, *gradient.ravel()]).all()

    def test_labels_that_are_not_final_do_not_count(self, loss):
        found = loss(LOGITS, targets_of(LABELS)._replace(final=np.array([[True, False]] * 4)), TASKS)
        assert found[:, 0].all()
        assert not found[:, 1].any()

    def test_shapes_are_not_broadcast(self, loss):
        with pytest.raises(ValueError, match="do not fit"):
            loss(LOGITS[:, :1], targets_of(LABELS), TASKS)


def test_the_experts_correlation_is_that_of_the_real_rows_and_zero_for_unrelated_ones_however_few():
    random = np.random.default_rng(0)
    outputs = random.normal(size=(2000, 2, 4)).astype(np.float32)
    outputs[:, 1, :2] += outputs[:, 0, :2]
    expected = (np.corrcoef(outputs[:, 0].T, outputs[:, 1].T)[:4, 4:] ** 2).mean()
    padded = np.concatenate([outputs, np.full((9, 2, 4), np.nan, np.float32)])
    assert expert_correlation(padded, np.arange(2009) < 2000) == pytest.approx(expected, abs=0.001)
    few = random.normal(size=(32, 3, 64)).astype(np.float32)
    assert abs(expert_correlation(few, np.ones(32, bool))) < 0.1 / 32
    assert not np.any(jax.grad(expert_correlation)(few, np.zeros(32, bool)))
