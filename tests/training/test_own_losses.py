"""`model.own_losses`: the logits and the objective against slow loops, and what each loss trains."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from hetero_mmoe.batch import Examples, Field
from hetero_mmoe.config import resolve
from hetero_mmoe.model import HeteroMMoE, Mixture, check_contract
from hetero_mmoe.model.dropout import dropout, split_seeds
from hetero_mmoe.model.ranker import Encoded
from hetero_mmoe.storage.migrations import read_saved_settings
from hetero_mmoe.tasks import NumberTask
from hetero_mmoe.training.gradients import compute_losses
from hetero_mmoe.training.losses import build_loss
from hetero_mmoe.training.objective import ranking_objective
from hetero_mmoe.training.offsets import compute_offsets
from tests.batches import TASKS, random_batch, random_parameters, registered, targets_of, tiny_ranker

ROWS = 6
FIELDS = (Field("store", "id", 5000), Field("user", "id", 5000), Field("price", "number"))
THREE_TASKS = (*TASKS, NumberTask("basket", given="order"))
BATCH = random_batch([0] * ROWS, 1, fields=FIELDS)
SEEDS = np.arange(ROWS, dtype=np.uint32)
SHARES = [[0.25, 0.75]]
TASK_WEIGHTS = np.array([1, 0.5, 1])


def build_model(**changes):
    return tiny_ranker(THREE_TASKS, FIELDS, encoder="none", **changes)


@pytest.mark.parametrize("changes", [{}, {"tables": "expert", "mixture": "one_gate"}])
def test_the_logits_mix_those_of_one_loss_models_whose_gates_choose_one_expert(changes):
    model = build_model(**changes)
    params = random_parameters(model, BATCH)["params"]
    output = jax.jit(functools.partial(model.apply, explain=True))({"params": params}, BATCH)

    apply_with_one_loss = jax.jit(build_model(own_losses=False, **changes).apply)
    gate = params["mixture"]["gate"]
    expected = np.zeros((ROWS, 3))
    for expert in range(3):
        gate["kernel"] = np.zeros_like(gate["kernel"])
        gate["bias"] = np.broadcast_to(100 * np.eye(3, dtype=np.float32)[expert], gate["bias"].shape)
        expected += np.asarray(output.gates)[:, :, expert] * apply_with_one_loss({"params": params}, BATCH).logits
    assert np.ptp(output.gates) > 0.1
    np.testing.assert_allclose(output.logits, expected, atol=1e-4)


def predict_by_expert(model, params):
    def predict(model, batch):
        return model.predict_by_expert(model.encode(batch, model.embed(batch)), jnp.asarray(SEEDS))

    return jax.jit(functools.partial(model.apply, method=predict))({"params": params}, BATCH)


@pytest.mark.parametrize("loss", ["esmm", "listwise"])
def test_the_mixtures_loss_trains_only_the_gates_and_the_experts_own_losses_all_else(loss):
    model = build_model()
    params = random_parameters(model, BATCH)["params"]
    params["training_only"] = {"0": {"bias": np.float32([[0.1, 0, -0.1], [0, 0.05, 0]])}}
    config = resolve({"train.loss": loss, "train.task_weights.order": 0.5}).train
    labels = [[1, 1, 2.5], [0, 0, 0], [1, 0, 0], [0, 0, 0], [1, 1, 0.5], [1, 1, 1]]
    targets = targets_of(labels, [1, 2, 0.5, 1, 1, 0])._replace(request=np.arange(ROWS) // 3)
    examples = Examples(BATCH, targets, SEEDS, categories=np.arange(ROWS)[:, None] % 2)
    examples = jax.tree.map(jnp.asarray, examples)
    objective = functools.partial(ranking_objective, config=config, category_shares=SHARES)

    def compute_parts(params):
        losses = compute_losses(model, objective, params, {}, examples)
        parts = jnp.stack([losses.total - losses.auxiliary["own_losses"], losses.auxiliary["own_losses"]])
        return parts, parts

    gradients, parts = jax.jit(jax.jacrev(compute_parts, has_aux=True))(params)

    @jax.jit
    def sum_losses(logits):
        offsets = compute_offsets(jax.tree.map(jnp.asarray, params), SHARES, examples.categories)
        return build_loss(config)(logits + offsets, examples.targets, THREE_TASKS).sum(axis=0) @ TASK_WEIGHTS

    logits, gates = jax.device_get(predict_by_expert(model, params))
    mixed = sum(gates[:, :, expert] * logits[:, :, expert] for expert in range(3))
    own_losses = [sum_losses(logits[:, :, expert]) for expert in range(3)]
    np.testing.assert_allclose(parts, [sum_losses(mixed), np.mean(own_losses)], rtol=1e-4)
    for path, gradient in flatten_dict(jax.device_get(gradients), sep="/").items():
        is_gate = "/gate/" in path
        assert [part.any() for part in gradient] == [is_gate, not is_gate], path


def test_each_expert_has_a_dropout_mask_of_its_own_in_training_only():
    model = build_model(experts="mlp,mlp,mlp")
    params = random_parameters(model, BATCH)["params"]
    for name in ("experts", "project", "norm"):
        params["mixture"] |= {f"{name}_{copy}": params["mixture"][f"{name}_0"] for copy in (1, 2)}
    encoded = Encoded(jax.random.normal(jax.random.key(0), (ROWS, 3, 8)), None)
    predict = jax.jit(functools.partial(model.apply, {"params": params}, encoded, method="predict_by_expert"))
    assert np.ptp(predict(None)[0], axis=2).max() < 1e-5
    assert np.ptp(predict(SEEDS)[0], axis=2).max() > 0.01

    seeds = jnp.arange(2000, dtype=np.uint32)
    masks = [np.ravel(dropout(jnp.ones((2000, 3, 8)), 0.5, part)) for part in [seeds, *split_seeds(seeds, 3)]]
    np.testing.assert_allclose(np.corrcoef(masks), np.eye(4), atol=0.02)


class Averaging(Mixture):
    @nn.compact
    def predict_by_expert(self, gate_input, expert_inputs):
        logits = self.run_towers_on_each(self.run_experts(expert_inputs))
        return logits, jnp.full(logits.shape, 1 / len(self.experts))


class Narrow(HeteroMMoE):
    gating: str = "one_gate"


class Doubled(HeteroMMoE):
    def __call__(self, fields):
        return super().__call__(2 * fields)


def test_a_users_mixture_gets_own_losses_unless_that_would_bypass_its_call():
    with registered(Averaging, Narrow, Doubled):
        names = ("averaging", "narrow", "doubled", "ple")
        assert [build_model(mixture=name).config.has_own_losses for name in names] == [True, True, False, False]
        model = build_model(mixture="averaging")
    assert jax.eval_shape(model.init_with_output, jax.random.key(0), BATCH)[0].logits.shape == (ROWS, 3)


def test_the_contract_checks_the_shapes_of_each_experts_logits():
    class Gateless(Averaging):
        def predict_by_expert(self, gate_input, expert_inputs):
            return super().predict_by_expert(gate_input, expert_inputs)[0][..., 0], None

    with pytest.raises(AssertionError, match="`predict_by_expert` must return"):
        check_contract(Gateless, fields=FIELDS)


def test_stored_runs_and_the_published_model_have_one_loss():
    settings = read_saved_settings({"format_version": 4, "config": {}})
    assert settings["model.own_losses"] is False
    assert settings["train.temperature_scaling"] is False
    assert not resolve({"preset": "published"}).model.has_own_losses
