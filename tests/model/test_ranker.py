import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hetero_mmoe.batch import Batch, Field, Task
from hetero_mmoe.config import resolve
from hetero_mmoe.model import JointEncoder, LatentAttention, Ranker, TargetAttention
from tests.batches import FIELDS, TASKS, random_batch, random_parameters, tiny_ranker

CUTOFFS = [0, 1, 3, 6]
VARIANTS = [
    {"attention": "mla", "blocks": 2},
    {"attention": "mha", "null_slot": False, "embedding.combiner": "weighted"},
    {"encoder": "joint", "blocks": 2},
    {"encoder": "joint", "attention": "mha", "null_slot": False},
    {"attention": "mha_lowrank", "heads": 4, "embedding.combiner": "concat"},
    {"encoder": "din", "window_aggregates": True, "experts": "mlp"},
    {"encoder": "mean", "embedding.vocabulary": True, "mixture": "ple", "experts": "mlp"},
]


def with_padding(batch, extra, floats, integers):
    """More padding, and all of it filled with the given values."""
    length = batch.timelines.time.shape[1] + extra
    is_padding = np.arange(length) >= batch.impressions.cutoff[:, None]

    def fill(cells):
        cells = np.pad(cells, [(0, 0), (0, extra)] + [(0, 0)] * (cells.ndim - 2))
        cells[is_padding] = floats if cells.dtype.kind == "f" else integers
        return cells

    return batch._replace(timelines=jax.tree.map(fill, batch.timelines))


@pytest.mark.parametrize("variant", VARIANTS)
def test_padding_reaches_no_score_and_no_gradient(variant):
    model, batch = tiny_ranker(**variant), random_batch(CUTOFFS, 6)
    variables = random_parameters(model, batch)
    both = jax.jit(jax.value_and_grad(lambda v, b: model.apply(v, b).logits.sum()))
    clean = both(variables, with_padding(batch, 2, 0, 0))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(clean))
    for floats, integers in ((np.nan, 2**31 - 1), (np.inf, 5), (3e38, 99)):
        padded = both(variables, with_padding(batch, 2, floats, integers))
        # On a GPU, other ids in the padding can change the last bit of a table's gradient.
        jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-6, atol=1e-8), padded, clean)


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_row_scores_as_it_does_alone(variant):
    model, batch = tiny_ranker(**variant), random_batch(CUTOFFS, 6)
    variables, apply = random_parameters(model, batch), jax.jit(model.apply)
    together = apply(variables, with_padding(batch, 5, 1, 1)).logits
    for row in range(len(CUTOFFS)):
        alone = jax.tree.map(lambda x, row=row: x[row, None], batch)
        alone = alone._replace(impressions=alone.impressions._replace(timeline=np.zeros(1, np.int32)))
        np.testing.assert_allclose(apply(variables, alone).logits[0], together[row], atol=1e-5)


def test_impressions_that_share_a_timeline_see_only_their_own_past():
    model, batch = tiny_ranker(), random_batch(CUTOFFS, 6)
    variables = jax.device_put(random_parameters(model, batch))
    impressions = batch.impressions._replace(timeline=np.zeros(4, np.int32))
    np.nan_to_num(impressions.fields["photo"], copy=False, nan=0.5)
    timeline = jax.tree.map(lambda x: x[:1], batch.timelines)

    def logits(photos):
        return model.apply(
            variables, Batch(timeline._replace(fields=timeline.fields | {"photo": photos}), impressions)
        )[0]

    jacobian = jax.jit(jax.jacobian(logits))(np.nan_to_num(timeline.fields["photo"], nan=0.5))
    np.testing.assert_array_equal((jacobian != 0).any(axis=(1, 2, 4)), np.arange(6) < np.array(CUTOFFS)[:, None])


def test_the_encoder_follows_its_formula():
    def norm(p, x):
        return x / np.sqrt((x**2).mean(axis=-1, keepdims=True) + 1e-6) * p["scale"]

    tokens, mask = np.random.default_rng(0).normal(size=(1, 5, 8)).astype(np.float32), np.ones((1, 5), bool)
    encoder, inputs = JointEncoder(tiny_ranker(blocks=2).config), (tokens[:, 0], tokens[:, 1:], mask[:, 1:])
    variables = random_parameters(encoder, *inputs)
    x, p = tokens.copy(), variables["params"]
    x[:, 0] += p["marker"]
    for block in (p["block_0"], p["block_1"]):
        attend = jax.jit(LatentAttention(latents=2).apply)
        x += attend({"params": block["attention"]}, norm(block["attention_norm"], x), mask).__array__()
        hidden = (norm(block["ffn_norm"], x) @ block["up"]["kernel"] + block["up"]["bias"]).clip(0)
        x += hidden @ block["down"]["kernel"] + block["down"]["bias"]
    x = norm(p["norm"], x)
    read, _ = jax.jit(TargetAttention().apply)({"params": p["read"]}, x[:, 0], x[:, 1:], mask[:, 1:])
    np.testing.assert_allclose(jax.jit(encoder.apply)(variables, *inputs)[0][0], [x[0, 0], read[0]], atol=1e-5)


def test_gates_and_attention_come_back_on_request():
    model, batch = tiny_ranker(), random_batch(CUTOFFS, 6)
    variables = random_parameters(model, batch)
    assert jax.eval_shape(model.apply, variables, batch)[1:] == (None, None)
    output = jax.jit(lambda v: model.apply(v, batch, explain=True))(variables)
    np.testing.assert_allclose(output.gates.sum(axis=-1), np.ones((4, 2)), rtol=1e-6)
    assert (output.attention > 0).any(axis=1).sum(axis=-1).tolist() == list(CUTOFFS)


@pytest.mark.parametrize(
    "changes", [{"experts": "cin"}, {"encoder": "none", "experts": "dcn"}, {"blocks": 0, "tower": ""}]
)
def test_one_row_and_one_task_keep_their_axes(changes):
    model = tiny_ranker(tasks=(Task("click"),), **changes)
    output, _ = jax.eval_shape(lambda: model.init_with_output(jax.random.key(0), random_batch([1], 1), explain=True))
    assert output.logits.shape == (1, 1)
    assert output.gates.shape == (1, 1, len(model.config.experts))


@pytest.mark.parametrize("changes", [{"attention": "mla"}, {"attention": "mha"}, {"encoder": "streaming"}])
def test_bfloat16_keeps_float32_parameters_and_stays_close(changes):
    batch, half = random_batch(CUTOFFS, 6), tiny_ranker(dtype="bfloat16", **changes)
    variables = random_parameters(half, batch)
    found, exact = (jax.jit(m.apply)(variables, batch).logits for m in (half, tiny_ranker(**changes)))
    assert {leaf.dtype for leaf in jax.tree.leaves(jax.eval_shape(half.init, jax.random.key(0), batch))} == {
        found.dtype
    }
    assert found.dtype == jnp.float32
    assert 0 < np.abs(found - exact).max() < 0.1


def test_only_fields_with_many_ids_get_all_the_buckets():
    fields = (*FIELDS, Field("user", "id", 10**6))
    model = Ranker(fields, TASKS, resolve({"model.embedding.buckets": 2**30}).model)
    params = jax.eval_shape(model.init, jax.random.key(0), random_batch([1], 4, fields=fields))["params"]
    rows = {name: p["ids"]["table"].shape[0] for name, p in params.items() if "ids" in p}
    assert rows == {"field_0": 2**30, "field_1": 320, "field_5": 256, "field_6": 256, "field_7": 2**30}
