"""The sparse, sharded, micro-batched step against a dense one on whole batches."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict

from hetero_mmoe import compiling
from hetero_mmoe.batch import Batch, Examples, Field, Task
from hetero_mmoe.config import resolve
from hetero_mmoe.devices.placement import Placement
from hetero_mmoe.errors import InputError
from hetero_mmoe.model import fields as fields_module
from hetero_mmoe.model import mixture
from hetero_mmoe.training import optimizers, row_adagrad
from hetero_mmoe.training.gradients import compute_losses
from hetero_mmoe.training.losses import conditional_loss
from hetero_mmoe.training.objective import build_ranking_trainer
from hetero_mmoe.training.packing import pack, pack_like, unpack
from hetero_mmoe.training.random_keys import make_key
from tests.batches import FIELDS, TASKS, random_batch, targets_of, tiny_ranker

ROWS, STEPS, TABLE = 16, 6, "field_0/ids/table"


def example(seed):
    random = np.random.default_rng(seed)
    batch = random_batch(random.integers(np.repeat([3, 5], ROWS // 2)), 4, seed, FIELDS[:3])
    batch.impressions.fields["store"][:, 1] += 100 * (seed % 3)  # rows that are read only now and then
    targets = targets_of(random.integers(2, size=(ROWS, 2)), random.random(ROWS).tolist())
    return Examples(batch, targets, random.integers(2**32, size=ROWS, dtype=np.uint32))


def spread(examples):
    """The first half of the rows has short histories, and is padded less."""

    def group(rows, length):
        batch, targets, seeds, *_ = jax.tree.map(lambda x: x[rows], examples)
        timelines = jax.tree.map(lambda x: x[:, :length], batch.timelines)
        batch = Batch(timelines, batch.impressions._replace(timeline=np.arange(ROWS // 2, dtype=np.int32) % 2))
        shape = (jax.local_device_count(), -1, 2)
        return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), Examples(batch, targets, seeds))

    return [group(slice(ROWS // 2), 2), group(slice(ROWS // 2, None), 4)]


def trainer_with(buckets=64, restarts=True, model=None, **changes):
    settings = {"batch_size": ROWS, "warmup": 0.3, "clip_norm": 0.2, "average": 0.2} | changes
    settings |= {"table_l2": 0.2, "table_learning_rate": 0.03}
    fields = (dataclasses.replace(FIELDS[0], restarts=restarts), *FIELDS[1:3])
    model = model or tiny_ranker(fields=fields, experts="mlp", blocks=0, **{"embedding.buckets": buckets})
    return build_ranking_trainer(model, resolve({"train": settings}).train, STEPS, training_rows=100)


def first_state(trainer, batch=None):
    return jax.device_get(jax.jit(trainer.init_state)(np.uint32(0), batch or example(0).batch))


def first_params(trainer):
    return jax.jit(trainer.init_params)(np.uint32(0), example(0).batch)


def placed(trainer, state, groups=None):
    placement = Placement(trainer.config, trainer.model)
    state = placement.from_host(state)
    step = placement.lower_step(trainer.step, state, placement.put(groups or spread(example(0))))
    step = step.compile(compiling.choose_step_options(STEPS))
    return state, lambda state, groups: step(state, placement.put(groups))


def losses_of(trainer, params, examples):
    return jax.jit(functools.partial(compute_losses, trainer.model, trainer.objective))(params, {}, examples)


@pytest.mark.slow
@pytest.mark.parametrize("use", ["briefly", "long"])
def test_the_compilers_options_change_no_result(use, monkeypatch):
    """The other tests compile with next to no optimisation."""
    trainer = trainer_with(4096, False)
    start = first_state(trainer)

    def take_step():
        state, step = placed(trainer, start)
        return jax.device_get(step(state, spread(example(0)))[1])

    expected = take_step()
    monkeypatch.setitem(
        compiling._CPU_OPTIONS, "once", {"xla_backend_optimization_level": 3} | compiling._CPU_OPTIONS[use]
    )
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4), take_step(), expected)


@pytest.mark.parametrize(
    ("buckets", "restarts", "sharded"),
    [(64, True, False), (4096, False, False), (4096, False, True)],
    ids=["few rows", "more rows than look-ups", "sharded"],
)
def test_the_step_equals_a_dense_reference(buckets, restarts, sharded):
    trainer = trainer_with(buckets, restarts, shard_tables=sharded, parallel="mesh" if sharded else "pmap")
    config, start, rate = (
        trainer.config,
        first_state(trainer),
        optimizers.build_learning_rate_schedule(trainer.config, STEPS),
    )

    @jax.jit
    @jax.grad
    def gradient_of(params, batch, targets, seeds, _):
        logits = trainer.model.apply({"params": unflatten_dict(params, sep="/")}, batch, seeds=seeds).logits
        return conditional_loss(logits, targets, TASKS).sum() / ROWS

    dense = average = flatten_dict(unpack(start.params), sep="/")
    decayed = {path: not path.endswith(("/bias", "/scale", "/null")) for path in dense}
    adam = optax.adamw(lambda i: config.learning_rate * rate(i), weight_decay=config.weight_decay, mask=decayed)
    adam = optax.chain(optax.clip_by_global_norm(config.clip_norm), adam)
    moments, update = adam.init(dense), jax.jit(adam.update)
    table, squares, _ = start.tables.arrays[TABLE]
    state, step = placed(trainer, start)
    for i in range(STEPS):
        state, _ = step(donated := state, spread(example(i)))
        assert donated.tables.arrays[TABLE].weights.is_deleted()

        gradient = jax.device_get(gradient_of(dense | {TABLE: table}, *example(i)))
        squares = squares + (gradient[TABLE] ** 2).mean(axis=1)
        share = 1 if restarts else round(float(rate(i)) * row_adagrad.TICKS) / row_adagrad.TICKS
        eta = (share * config.table_learning_rate / np.sqrt(squares))[:, None]
        table = (table - eta * gradient.pop(TABLE)) * np.exp(-2 * config.table_l2 / 100 * eta)
        updates, moments = update(gradient, moments, dense)
        dense = jax.jit(optax.apply_updates)(dense, updates)
        keep = min(config.average, i / (i + 9))
        average = {name: keep * average[name] + (1 - keep) * np.asarray(dense[name]) for name in dense}

    held = {len(shard.data) for part in state.tables.arrays[TABLE] for shard in part.addressable_shards}
    assert held == {buckets // jax.device_count() if sharded else buckets}
    found = trainer.read_averaged_params(state)
    assert np.abs(table).max() > 0.02
    for name, expected in (average | {TABLE: table}).items():
        np.testing.assert_allclose(found[name], expected, atol=2e-4, err_msg=name)


def wide(count):
    """A trainer with so many fields of each kind and tasks, and a step's inputs."""
    kinds = [("number", 1), ("id", 5), ("id", 500), ("ids", 9)]
    fields = [
        Field(f"{kind} {size} {-i}", kind, size + i * (kind == "id") * 9) for i in range(count) for kind, size in kinds
    ]
    fields = [
        dataclasses.replace(
            x, levels=(0.5,) * (1 + i % 3) * (x.kind == "number"), buckets=64 * (1 + i % 3), columns=4 * x.is_large
        )
        for i, x in enumerate(fields)
    ]
    tasks, batch = tuple(Task(str(i)) for i in range(count)), random_batch([0] * ROWS, 0, 0, fields)
    for field in (x for x in fields if x.levels):
        batch.impressions.fields[field.name][::2] = 0.5
    trainer = trainer_with(model=tiny_ranker(tasks, tuple(fields), experts="mlp", encoder="none"))
    labels = np.random.default_rng(0).integers(2, size=(ROWS, count))
    examples = Examples(batch, targets_of(labels, [1.0] * ROWS), np.arange(ROWS, dtype=np.uint32))
    shape = (jax.local_device_count(), 2, ROWS // 2 // jax.local_device_count())
    return trainer, batch, [jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), examples)]


def test_like_fields_and_tasks_learn_together_as_they_would_one_by_one(monkeypatch):
    trainer, batch, groups = wide(4)
    packed, found = first_state(trainer, batch), []
    plain = unpack(packed)
    for start in (packed, plain._replace(tables=pack(plain.tables, ()))):
        state, step = placed(trainer, start, groups)
        for _ in range(3):
            state, _ = step(state, groups)
        found.append(unpack(jax.device_get(state)))
        for module in (fields_module, mixture):
            monkeypatch.setattr(module, "FEWEST_TO_VECTORISE", 99)
    assert len(packed.tables.arrays) == 1
    assert len(jax.tree.leaves(packed.params)) < len(jax.tree.leaves(plain.params)) / 3
    assert len({plain.params["mixture"][f"tower_{i}"]["layer_0"]["kernel"].tobytes() for i in range(4)}) == 4
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-4), *found)
    jax.tree.map(np.testing.assert_array_equal, pack_like(plain, packed), packed)


def test_more_fields_and_tasks_add_no_arithmetic_to_the_step():
    def operations(count):
        trainer, batch, groups = wide(count)
        placement, state = Placement(trainer.config, trainer.model), trainer.compute_state_shapes(batch)
        text = placement.spread(trainer.step, state, True).lower(state, placement.put(groups)).as_text()
        return len(re.findall(r"stablehlo\.(dot_general|multiply|gather|scatter|reduce)\b", text))

    assert operations(12) <= operations(4) * 1.05


def test_initial_weights_are_normal_and_unrelated():
    keys = [make_key(np.uint32(0)), make_key(np.uint32(1)), *jax.random.split(make_key(np.uint32(0)))]
    draws = np.stack([jax.random.normal(key, (40_000,)) for key in [*keys, jax.random.fold_in(keys[0], 0)]])
    np.testing.assert_allclose(np.cov(np.r_[draws, np.roll(draws, 1, axis=1)]), np.eye(10), atol=0.025)
    np.testing.assert_allclose((draws**4).mean(axis=1), 3, atol=0.2)


def test_a_step_writes_only_the_rows_that_it_reads():
    trainer = trainer_with(4096)
    start = first_state(trainer)
    state, step = placed(trainer, start)
    state, _ = step(state, spread(example(0)))
    before, after = (np.asarray(x.tables.arrays[TABLE].weights) for x in (start, state))
    assert 0 < (before != after).any(axis=1).sum() <= 60


def test_a_checkpoint_whose_clock_began_at_the_last_restart_owes_no_more_decay():
    """Format version 1 stored them so."""
    trainer = trainer_with()
    start = first_state(trainer)
    table = start.tables.arrays[TABLE]
    start.tables.arrays[TABLE] = table._replace(weights=np.ones_like(table.weights))
    assert (trainer.read_averaged_params(start._replace(step=np.int32(5)))[TABLE] == 1).all()


def test_in_one_model_a_kept_table_follows_the_schedule_and_the_other_does_not():
    trainer = trainer_with()
    fields = (*trainer.model.fields[::2], dataclasses.replace(FIELDS[1], size=1000))
    trainer = trainer_with(model=trainer.model.clone(fields=fields))
    state, step = placed(trainer, first_state(trainer))
    for i in range(3):
        state, _ = step(state, spread(example(i)))
    scheduled = np.round(
        optimizers.build_learning_rate_schedule(trainer.config, STEPS)(np.arange(2)) * row_adagrad.TICKS
    ).sum()
    assert [int(table.stamps.max()) for table in state.tables.arrays.values()] == [2 * row_adagrad.TICKS, scheduled]
    restarted = trainer.restart_tables(state).tables.arrays
    assert [bool(table.weights.any()) for table in restarted.values()] == [False, True]


def test_doubling_a_tasks_weight_doubles_its_term():
    params = first_params(trainer_with())
    for weight in (0, 2):
        losses = losses_of(trainer_with(**{"task_weights.order": weight}), params, example(0))
        assert losses.total == pytest.approx(losses.tasks[0] + weight * losses.tasks[1])


def test_the_penalty_on_the_experts_correlation_is_an_auxiliary_loss():
    model = tiny_ranker(fields=FIELDS[:3], experts="mlp,mlp", blocks=0, own_losses=False)
    params = first_params(trainer_with(model=model))
    once, twice = (losses_of(trainer_with(model=model, decorrelation=x), params, example(0)) for x in (10, 20))
    assert twice.auxiliary["decorrelation"] == pytest.approx(2 * once.auxiliary["decorrelation"]) != 0
    assert once.total == pytest.approx(once.tasks.sum() + once.auxiliary["decorrelation"])
    np.testing.assert_allclose(once.tasks, twice.tasks, rtol=1e-6)


def sowing(trainer, sow):
    """The trainer, whose objective also calls `sow(model, examples)`."""

    def objective(model, rows, examples):
        sow(model, examples)
        return trainer.objective(model, rows, examples)

    return dataclasses.replace(trainer, objective=objective)


def test_sown_losses_are_means_over_the_real_rows_and_each_micro_batch_has_its_own_dropout_key():
    def sow(model, examples):
        bias = model.variables["params"]["mixture"]["logit_0"]["bias"][0]
        model.sow("losses", "scalar", 1 - 100 * bias)
        model.mixture.sow("losses", "scalar", 2.0)
        model.sow("losses", "for_each_row", examples.targets.weight + 5)
        draw = jax.random.normal(model.make_rng("dropout"))
        model.sow("losses", "draw", draw)
        model.sow("losses", "squared_draw", draw**2)

    trainer, examples = sowing(trainer_with(**{"task_weights.click": 0, "task_weights.order": 0}), sow), example(0)
    weight = examples.targets.weight
    weight[[0, 1, 5, 15]] = 0  # padding, among it a whole micro-batch
    start = first_state(trainer)
    state, step = placed(trainer, start)
    state, report = step(state, spread(examples))
    _, later = step(state, spread(example(1)))
    _, again = step(Placement(trainer.config, trainer.model).from_host(start), spread(examples))

    found = jax.device_get(report.auxiliary_losses)
    assert found["scalar"] == pytest.approx(3)
    assert found["for_each_row"] == pytest.approx(weight[weight > 0].mean() + 5)
    assert report.gradient_norm == pytest.approx(100 * 12 / ROWS)
    assert found["squared_draw"] - found["draw"] ** 2 > 0.05
    assert again.auxiliary_losses["draw"] == found["draw"] != later.auxiliary_losses["draw"]


def test_a_sown_loss_of_another_shape_is_refused_by_name():
    trainer = sowing(trainer_with(), lambda model, _: model.mixture.sow("losses", "odd", jnp.ones(3)))
    with pytest.raises(InputError, match=r"'mixture/odd' has the shape \(3,\)"):
        losses_of(trainer, first_params(trainer), example(0))


def test_decay_survives_the_clocks_wrapping_round():
    rule = row_adagrad.RowAdagrad(0.1, 1e-6, 1e-10)
    table = rule.init(jnp.ones((1, 2)), jnp.uint32(0))
    late = table._replace(stamps=np.uint32([2**32 - 1000]))
    decayed = rule.catch_up(late, jnp.uint32(24)).weights
    np.testing.assert_array_equal(decayed, rule.catch_up(table, jnp.uint32(1024)).weights)
    assert 0 < decayed[0, 0] < 1


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="These options are for a CPU.")
@pytest.mark.parametrize(("idle_cores", "splits_loops"), [(0, False), (2, True)])
def test_loops_are_split_among_threads_only_if_cores_are_idle(monkeypatch, idle_cores, splits_loops):
    monkeypatch.setattr(compiling, "usable_cores", lambda: jax.local_device_count() + idle_cores)
    options = compiling.choose_spread_options("long")
    compiled = jax.jit(jnp.exp).lower(np.ones((1024, 1024), np.float32)).compile(options)
    assert ("cpu-parallel-task-assigner" not in options["xla_disable_hlo_passes"]) == splits_loops
    assert splits_loops or "outer_dimension_partitions" not in compiled.as_text()
