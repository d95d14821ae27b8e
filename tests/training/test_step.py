"""The sparse, sharded, micro-batched step against a dense one on whole batches."""

import dataclasses
import re

import jax
import numpy as np
import optax
import pytest
from flax.traverse_util import unflatten_dict

from hetero_mmoe.batch import Batch, Examples, Field, Task
from hetero_mmoe.config import resolve
from hetero_mmoe.devices.placement import Placement
from hetero_mmoe.model import fields as fields_module
from hetero_mmoe.model import mixture
from hetero_mmoe.training import optimizer, sparse
from hetero_mmoe.training.losses import LOSSES, conditional_loss
from hetero_mmoe.training.random_keys import key_of
from hetero_mmoe.training.step import Trainer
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


def learner_with(buckets=64, restarts=True, **changes):
    settings = {"batch_size": ROWS, "warmup": 0.3, "clip_norm": 0.2, "average": 0.2} | changes
    settings |= {"table_l2": 0.2, "table_learning_rate": 0.03}
    fields = (dataclasses.replace(FIELDS[0], restarts=restarts), *FIELDS[1:3])
    model = tiny_ranker(fields=fields, experts="mlp", blocks=0, **{"embedding.buckets": buckets})
    config = resolve({"train": settings}).train
    return Trainer(model, config, STEPS, training_rows=100, loss=LOSSES[config.loss])


def bundled_state(trainer, batch=None):
    return jax.device_get(jax.jit(trainer.initial)(np.uint32(0), batch or example(0)[0]))


def first_state(trainer):
    return bundled_state(trainer).by_path()


def placed(trainer, state):
    placement = Placement(trainer.config, trainer.model)
    state = jax.device_put(state, placement.shardings(state))
    step = placement.training_step(trainer.step, state, placement.put(spread(example(0))), trainer.total_steps)
    return state, lambda state, groups: step(state, placement.put(groups))


@pytest.mark.parametrize(
    ("buckets", "restarts", "sharded"),
    [(64, True, False), (4096, False, False), (4096, False, True)],
    ids=["few rows", "more rows than look-ups", "sharded"],
)
def test_the_step_equals_a_dense_reference(buckets, restarts, sharded):
    trainer = learner_with(buckets, restarts, shard_tables=sharded, parallel="mesh" if sharded else "pmap")
    config, start, rate = trainer.config, first_state(trainer), optimizer.schedule(trainer.config, STEPS)

    @jax.jit
    @jax.grad
    def gradient_of(params, batch, targets, seeds, _):
        logits = trainer.model.apply({"params": unflatten_dict(params, sep="/")}, batch, seeds=seeds).logits
        return conditional_loss(logits, targets, TASKS).sum() / ROWS

    adam = optimizer.dense_optimizer(config, rate)
    dense, average, moments, update = start.dense, start.dense, start.moments, jax.jit(adam.update)
    table, squares, _ = start.tables[TABLE]
    state, step = placed(trainer, bundled_state(trainer))
    for i in range(STEPS):
        state, _ = step(donated := state, spread(example(i)))
        assert donated.tables[TABLE].weights.is_deleted()

        gradient = jax.device_get(gradient_of(dense | {TABLE: table}, *example(i)))
        squares = squares + (gradient[TABLE] ** 2).mean(axis=1)
        share = 1 if restarts else round(float(rate(i)) * sparse.TICKS) / sparse.TICKS
        eta = (share * config.table_learning_rate / np.sqrt(squares))[:, None]
        table = (table - eta * gradient.pop(TABLE)) * np.exp(-2 * config.table_l2 / 100 * eta)
        updates, moments = update(gradient, moments, dense)
        dense = jax.jit(optax.apply_updates)(dense, updates)
        keep = min(config.average, i / (i + 9))
        average = {name: keep * average[name] + (1 - keep) * np.asarray(dense[name]) for name in dense}

    held = {len(shard.data) for part in state.tables[TABLE] for shard in part.addressable_shards}
    assert held == {buckets // jax.device_count() if sharded else buckets}
    found = trainer.parameters(jax.device_get(state).by_path())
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
    trainer = dataclasses.replace(
        learner_with(), model=tiny_ranker(tasks, tuple(fields), experts="mlp", encoder="none")
    )
    labels = np.random.default_rng(0).integers(2, size=(ROWS, count))
    examples = Examples(batch, targets_of(labels, [1.0] * ROWS), np.arange(ROWS, dtype=np.uint32))
    return (
        trainer,
        batch,
        [
            jax.tree.map(
                lambda x: x.reshape(jax.local_device_count(), 2, ROWS // 2 // jax.local_device_count(), *x.shape[1:]),
                examples,
            )
        ],
    )


def test_like_fields_and_tasks_learn_together_as_they_would_one_by_one(monkeypatch):
    trainer, batch, groups = wide(4)
    placement, found = Placement(trainer.config, trainer.model), []
    for start in (first := bundled_state(trainer, batch), first.by_path()):
        state, inputs = placement.from_host(start), placement.put(groups)
        step = placement.training_step(trainer.step, state, inputs, trainer.total_steps)
        for _ in range(3):
            state, _ = step(state, inputs)
        found.append(jax.device_get(state).by_path())
        for module in (fields_module, mixture):
            monkeypatch.setattr(module, "FEWEST", 99)
    assert len(first.tables) == 1 and len(first.dense) < len(found[0].dense) / 3
    assert (
        len({x.tobytes() for path, x in first.by_path().dense.items() if re.match("mixture/tower.*kernel", path)}) == 4
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-4), *found)


def test_more_fields_and_tasks_add_no_arithmetic_to_the_step():
    def operations(count):
        trainer, batch, groups = wide(count)
        placement, state = (
            Placement(trainer.config, trainer.model),
            jax.eval_shape(trainer.initial, np.uint32(0), batch),
        )
        text = placement._spread(trainer.step, state, None, ()).lower(state, placement.put(groups)).as_text()
        return len(re.findall(r"stablehlo\.(dot_general|multiply|gather|scatter|reduce)\b", text))

    assert operations(12) <= operations(4) * 1.05


def test_initial_weights_are_normal_and_unrelated():
    keys = [key_of(np.uint32(0)), key_of(np.uint32(1)), *jax.random.split(key_of(np.uint32(0)))]
    draws = np.stack([jax.random.normal(key, (40_000,)) for key in [*keys, jax.random.fold_in(keys[0], 0)]])
    np.testing.assert_allclose(np.cov(np.r_[draws, np.roll(draws, 1, axis=1)]), np.eye(10), atol=0.025)
    np.testing.assert_allclose((draws**4).mean(axis=1), 3, atol=0.2)


def test_a_step_writes_only_the_rows_that_it_reads():
    trainer = learner_with(4096)
    start = first_state(trainer)
    state, step = placed(trainer, start)
    state, _ = step(state, spread(example(0)))
    assert 0 < (np.asarray(state.tables[TABLE].weights) != start.tables[TABLE].weights).any(axis=1).sum() <= 60


def test_a_checkpoint_whose_clock_began_at_the_last_restart_owes_no_more_decay():
    """Format version 1 stored them so."""
    trainer = learner_with()
    start = first_state(trainer)
    table = start.tables[TABLE]._replace(weights=np.ones_like(start.tables[TABLE].weights))
    found = trainer.parameters(start._replace(step=np.int32(5), tables={TABLE: table}))
    np.testing.assert_array_equal(found[TABLE], table.weights)


def test_in_one_model_a_kept_table_follows_the_schedule_and_the_other_does_not():
    trainer = learner_with()
    fields = (*trainer.model.fields[::2], dataclasses.replace(FIELDS[1], size=1000))
    trainer = dataclasses.replace(trainer, model=trainer.model.clone(fields=fields))
    state, step = placed(trainer, first_state(trainer))
    for i in range(3):
        state, _ = step(state, spread(example(i)))
    scheduled = np.round(optimizer.schedule(trainer.config, STEPS)(np.arange(2)) * sparse.TICKS).sum()
    assert [int(table.stamps.max()) for table in state.tables.values()] == [2 * sparse.TICKS, scheduled]
    assert [bool(table.weights.any()) for table in trainer.restarted(state).tables.values()] == [False, True]


def test_doubling_a_tasks_weight_doubles_its_term():
    state, totals = first_state(learner_with()), []
    params = state.dense | {TABLE: state.tables[TABLE].weights}
    for weight in (0, 1, 2):
        total, each = jax.jit(learner_with(**{"task_weights.order": weight})._loss)(params, {}, example(0))
        totals.append(float(total))
    assert totals == pytest.approx([float(each[0] + weight * each[1]) for weight in (0, 1, 2)])


def test_the_penalty_on_the_experts_correlation_adds_to_the_total_and_to_no_tasks_loss():
    trainer = dataclasses.replace(learner_with(), model=tiny_ranker(fields=FIELDS[:3], experts="mlp,mlp", blocks=0))
    params = trainer.parameters(first_state(trainer))
    (plain, each), (once, same), (twice, _) = (
        jax.jit(dataclasses.replace(trainer, config=learner_with(decorrelation=x).config)._loss)(params, {}, example(0))
        for x in (0, 10, 20)
    )
    assert float(twice - once) == pytest.approx(float(once - plain), rel=0.01) != 0
    np.testing.assert_allclose(each, same, rtol=1e-6)


def test_decay_survives_the_clocks_wrapping_round():
    rule = sparse.RowAdagrad(0.1, 1e-6, 1e-10)
    table = rule.new(jax.numpy.ones((1, 2)), jax.numpy.uint32(0))
    late = table._replace(stamps=np.uint32([2**32 - 1000]))
    settled = rule.settled(late, jax.numpy.uint32(24)).weights
    np.testing.assert_array_equal(settled, rule.settled(table, jax.numpy.uint32(1024)).weights)
    assert 0 < settled[0, 0] < 1


@pytest.mark.parametrize(("kind", "end"), [("cosine", 0), ("constant", 1)])
def test_the_schedule_warms_up_and_ends_where_it_should(kind, end):
    rates = optimizer.schedule(resolve({"train.schedule": kind, "train.warmup": 0.1}).train, 100)(np.arange(100))
    np.testing.assert_allclose(rates[:11], np.arange(1, 12) / 11, rtol=1e-6)
    assert rates[-1] == pytest.approx(end, abs=1e-3)
