import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict

from hetero_mmoe import datasets, registry
from hetero_mmoe.config import resolve
from hetero_mmoe.storage.saved_model import read_arrays
from hetero_mmoe.training import Optimizer, register_optimizer
from hetero_mmoe.training.loop import train
from hetero_mmoe.training.optimizers import AdamW, Muon, build_learning_rate_schedule
from hetero_mmoe.training.run import Run
from hetero_mmoe.training.warm_start import WarmStart
from tests.batches import random_batch, tiny_ranker
from tests.logs import START, describe, shown


@pytest.mark.parametrize(("kind", "end"), [("cosine", 0), ("constant", 1)])
def test_the_schedule_warms_up_and_ends_where_it_should(kind, end):
    rates = build_learning_rate_schedule(resolve({"train.schedule": kind, "train.warmup": 0.1}).train, 100)(
        np.arange(100)
    )
    np.testing.assert_allclose(rates[:11], np.arange(1, 12) / 11, rtol=1e-6)
    assert rates[-1] == pytest.approx(end, abs=1e-3)


@pytest.mark.parametrize("optimizer", [AdamW(), Muon()])
def test_the_built_in_optimizers_keep_the_contract(optimizer):
    optimizer.check_contract()


@pytest.mark.parametrize(
    ("transformation", "rule"),
    [
        (optax.adam, "must return an optax transformation"),
        (optax.scale_by_adam(), "must lower the loss"),
        (optax.stateless_with_tree_map(lambda g, _: -0.01 * g / abs(g)), "must be finite"),
        (optax.stateless_with_tree_map(lambda g, _: g.sum()), "the parameters' shapes"),
        (optax.GradientTransformation(lambda _: 0, lambda g, state, _: (g, state + 0.5)), "state must keep"),
    ],
)
def test_the_contract_names_the_rule_that_an_optimizer_breaks(transformation, rule):
    class Broken(Optimizer):
        def build(self, learning_rate, weight_decay):
            return transformation

    with pytest.raises(AssertionError, match=f"Broken breaks the contract: .*{rule}"):
        Broken().check_contract()


def test_muon_takes_the_hidden_matrices_and_no_other_parameter():
    model = tiny_ranker(encoder="joint", attention="mha")
    shapes = flatten_dict(jax.eval_shape(model.init, jax.random.key(0), random_batch([1], 2))["params"], sep="/")
    taken = {path for path, x in shapes.items() if Muon().find_matrix_axes(path, x.shape)}
    assert {"encoder/read/query", "mixture/experts_1/cross_0/kernel", "mixture/tower_0/layer_0/kernel"} <= taken
    assert any(path.endswith("attention/key/kernel") and shapes[path].ndim == 3 for path in taken)
    assert not [path for path in taken if not path.startswith(("encoder/", "mixture/"))]
    assert not [path for path in taken if any(x in path for x in ("bias", "scale", "gate", "logit", "marker", "null"))]


@pytest.mark.parametrize(("shape", "matrix"), [((24, 2, 8), (24, 16)), ((2, 8, 24), (16, 24))])
def test_muon_orthogonalises_a_kernel_of_heads_as_one_matrix_and_leaves_biases_to_adamw(shape, matrix):
    random = np.random.default_rng(0)
    params = {"layer": {"kernel": jnp.zeros(shape), "bias": jnp.ones(shape[1:])}}
    gradients = jax.tree.map(lambda x: jnp.asarray(random.normal(size=x.shape), jnp.float32), params)
    muon = Muon().build(optax.constant_schedule(1.0), 0.5)
    updates, _ = jax.jit(muon.update)(gradients, muon.init(params), params)
    update = np.reshape(updates["layer"]["kernel"], matrix)
    singular_values = np.linalg.svd(update, compute_uv=False)
    assert singular_values.max() / singular_values.min() < 1.8
    assert np.sqrt((update**2).mean()) == pytest.approx(0.2, rel=0.2)
    np.testing.assert_allclose(updates["layer"]["bias"], -np.sign(gradients["layer"]["bias"]), rtol=1e-4)


@pytest.fixture
def odd_optimizer(monkeypatch):
    """Registers an optimizer whose state has a random key, an empty array, a dotted name and a constant."""
    monkeypatch.setitem(registry.registered(), ("optimizer", "odd"), None)  # so that it is taken out afterwards

    @register_optimizer("odd")
    class Odd(Optimizer):
        def build(self, learning_rate, weight_decay):
            def init(params):
                assert params["mixture"]["experts_0"]["layer_0"]["kernel"].ndim == 2
                return {"empty": jnp.zeros((0, 2)), "factor.1": 0.5, "key": jax.random.key(0)}

            def update(gradients, state, params=None):
                key, used = jax.random.split(state["key"])
                return optax.tree.scale(state["factor.1"] * jax.random.uniform(used), gradients), state | {"key": key}

            return optax.chain(optax.GradientTransformation(init, update), optax.sgd(learning_rate, momentum=0.9))


def write_day(folder, day, **keys):
    times = [START + 86400 * day + 60 * i for i in range(200)]
    log = shown(200, time=times, item=[f"i{i % 5}" for i in range(200)], like=[i % 3 // 2 for i in range(200)])
    return str(describe(folder / f"day{day}", {"shown": log}, **keys))


SMALL = {"model.width": 4, "model.experts": "mlp", "model.mlp.hidden": 4, "model.expert_width": 4, "model.tower": 4}
SMALL |= {"train.batch_size": 32, "train.steps": 4, "train.checkpoint_every": 2}


@pytest.mark.slow
def test_any_state_resumes_exactly_and_a_warm_start_may_change_the_optimizer(tmp_path, monkeypatch, odd_optimizer):
    config, store = resolve(SMALL | {"train.optimizer": "odd"}), datasets.load(write_day(tmp_path, 0))
    train(config, store, tmp_path / "whole")
    save = Run.save_checkpoint

    def save_and_stop(run, state):
        save(run, state)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Run, "save_checkpoint", save_and_stop)
        train(config, store, tmp_path / "resumed")
    train(config, store, tmp_path / "resumed")
    whole, resumed = (read_arrays(tmp_path / name / "checkpoints/4") for name in ("whole", "resumed"))
    jax.tree.map(np.testing.assert_array_equal, whole, resumed)

    start = WarmStart(tmp_path / "whole", insist=True)
    data = write_day(tmp_path, 1, tasks={"like": {"label": "like"}, "click": {"label": "click"}})
    config = start.config({"train.optimizer": "muon", "train.steps": 4})
    train(config, datasets.load(data, earlier=start.earlier), tmp_path / "warm", start)
    warm = read_arrays(tmp_path / "warm/checkpoints/4")
    (coefficients,) = (array for name, array in warm.items() if name.endswith("ns_coeffs"))
    assert coefficients.all()  # a state that began as zeros would never move a matrix
    kernel = "dense/mixture/experts_0/layer_0/kernel"
    assert 0 < np.abs(warm[kernel] - whole[kernel]).max() < 0.05


def test_what_is_saved_are_the_parameters_that_the_optimizer_evaluates(tmp_path):
    with registry.collected() as kinds:

        @register_optimizer("counting")
        class Counting(Optimizer):
            def build(self, learning_rate, weight_decay):
                return optax.MultiSteps(optax.sgd(learning_rate), 3)

            def read_eval_params(self, state, params):
                return jax.tree.map(lambda array: jnp.full_like(array, state.gradient_step / self.total_steps), params)

    assert Counting().check_contract() is None
    config = resolve(SMALL | {"train.optimizer": "counting", "train.average": 0}, kinds)
    train(config, datasets.load(write_day(tmp_path, 0)), tmp_path / "run")
    np.testing.assert_array_equal(read_arrays(tmp_path / "run/models/4")["mixture/gate/kernel"], 1 / 4)
