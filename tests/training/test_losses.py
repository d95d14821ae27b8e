import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

from hetero_mmoe.batch import NumberTask, Targets, Task
from hetero_mmoe.training.losses import Conditional, Esmm, Listwise, Loss, conditional_loss, esmm_loss, listwise_loss
from hetero_mmoe.training.objective import compute_expert_correlation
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


def test_the_listwise_loss_equals_a_slow_loop():
    random, rows = np.random.default_rng(0), 60
    tasks = (*TASKS, NumberTask("basket"))
    logits = random.normal(0, 3, (rows, 3)).astype(np.float32)
    labels = (random.random((rows, 3)) < 0.6).astype(np.float32)
    weight = random.choice(np.float32([0, 0.5, 1, 3]), rows)
    targets = Targets(labels, random.random((rows, 3)) < 0.9, weight, random.integers(12, size=rows))
    expected = np.zeros((rows, 3))
    for row, task in itertools.product(range(rows), range(2)):
        has_label = targets.final[:, task] & (weight > 0) & ((labels[:, 0] == 1) | (task == 0))
        rivals = np.flatnonzero(has_label & (targets.request == targets.request[row]))
        if has_label[row] and labels[row, task]:
            mass = weight * expit(logits[:, task])
            expected[row, task] = -weight[row] * np.log(mass[row] / mass[rivals].sum())
    assert np.count_nonzero(expected, axis=0)[:2].min() > 3
    np.testing.assert_allclose(jax.jit(listwise_loss, static_argnums=2)(logits, targets, tasks), expected, atol=1e-5)
    gradient = jax.jit(jax.grad(lambda x: listwise_loss(x, targets, tasks).sum()))(100 * logits)
    assert np.isfinite(gradient).all()


def test_the_true_probabilities_minimise_the_listwise_loss():
    """Every outcome of one request is there, weighted by its chance: those with no positive and with several too."""
    chances = np.array([0.1, 0.5, 0.8])
    outcomes = np.array(list(itertools.product([0, 1], repeat=3)), np.float32)
    weight = np.where(outcomes, chances, 1 - chances).prod(axis=1).repeat(3)
    targets = Targets(outcomes.reshape(-1, 1), np.ones((24, 1), bool), weight, np.arange(24) // 3)
    slope = jax.jit(jax.grad(lambda x: Listwise(weight=5)(jnp.tile(x, 8)[:, None], targets, TASKS[:1]).sum()))
    np.testing.assert_allclose(slope(np.log(chances / (1 - chances))), 0, atol=1e-5)


@pytest.mark.parametrize("loss", [Conditional(), Esmm(), Listwise()])
def test_the_built_in_losses_keep_the_contract(loss):
    loss.check_contract()


@pytest.mark.parametrize(
    ("compute", "rule"),
    [
        (lambda x, targets: x.sum(), "must return"),
        (lambda x, targets: jnp.log(x), "must be finite"),
        (lambda x, targets: x**2 * targets.final, "padding"),
        (lambda x, targets: x**2 * targets.weight[:, None], "not final"),
        (lambda x, targets: conditional_loss(x, targets, TASKS) / len(x), "the rest of its micro-batch"),
    ],
)
def test_the_contract_names_the_rule_that_a_loss_breaks(compute, rule):
    class Broken(Loss):
        def __call__(self, logits, targets, tasks):
            return compute(logits, targets)

    with pytest.raises(AssertionError, match=f"Broken breaks the contract: .*{rule}"):
        Broken().check_contract()


def test_the_experts_correlation_is_that_of_the_real_rows_and_zero_for_unrelated_ones_however_few():
    random = np.random.default_rng(0)
    outputs = random.normal(size=(2000, 2, 4)).astype(np.float32)
    outputs[:, 1, :2] += outputs[:, 0, :2]
    expected = (np.corrcoef(outputs[:, 0].T, outputs[:, 1].T)[:4, 4:] ** 2).mean()
    padded = np.concatenate([outputs, np.full((9, 2, 4), np.nan, np.float32)])
    assert compute_expert_correlation(padded, np.arange(2009) < 2000) == pytest.approx(expected, abs=0.001)
    few = random.normal(size=(32, 3, 64)).astype(np.float32)
    assert abs(compute_expert_correlation(few, np.ones(32, bool))) < 0.1 / 32
    assert not np.any(jax.grad(compute_expert_correlation)(few, np.zeros(32, bool)))
