import functools

import jax
import numpy as np
import pytest

from hetero_mmoe.batch import TIME_SHIFT, Field, Timelines
from hetero_mmoe.data.batching.batches import split_time
from hetero_mmoe.model import Candidates, Mlp
from hetero_mmoe.model.encoders.pooling import DinEncoder, MeanEncoder
from hetero_mmoe.model.mixture import OneGateMoE, Ple, SharedBottom
from hetero_mmoe.model.window_aggregates import WINDOWS, compute_window_aggregates
from tests.batches import random_batch, random_parameters, tiny_ranker

TOKENS = np.random.default_rng(0).normal(size=(1, 5, 8)).astype(np.float32)
POOLED = TOKENS[:, 0], TOKENS[:, 1:], np.array([[True, True, True, False]])


def dense(p, x):
    return x @ p["kernel"] + p.get("bias", 0)


def norm(p, x):
    return x / np.sqrt((x**2).mean() + 1e-6) * p["scale"]


def applied(module, *inputs):
    variables = random_parameters(module, *inputs)
    return jax.jit(module.apply)(variables, *inputs), variables["params"]


@functools.partial(jax.jit, static_argnums=0)
def aggregate(fields, timelines, candidates):
    return compute_window_aggregates(fields, candidates.gather_history(timelines), candidates.cells)


def test_the_mean():
    (intent, _), p = applied(MeanEncoder(tiny_ranker().config), *POOLED)
    rows = [
        norm(p["norm"], x + dense(p["down"], dense(p["up"], norm(p["ffn_norm"], x)).clip(0))) for x in TOKENS[0, 1:4]
    ]
    np.testing.assert_allclose(intent[0, 0], dense(p["out"], sum(rows) / (3 + np.exp(p["null"].item()))), atol=1e-5)


def test_din():
    (intent, _), p = applied(DinEncoder(tiny_ranker().config), *POOLED)
    c, total = TOKENS[0, 0], 0
    for x in TOKENS[0, 1:4]:
        total += x * dense(p["weight"], (dense(p["events"], np.r_[x, x * c]) + dense(p["candidate"], c)).clip(0))
    np.testing.assert_allclose(intent[0, 0], np.arcsinh(total), atol=1e-5)


def test_aggregates_against_counting_by_hand():
    random, now = np.random.default_rng(0), 40 << TIME_SHIFT << 10
    ages = np.sort(random.choice([10, 5000, 10**5, 10**6], 30))[::-1]
    stores, actions = random.integers(1, 4, 30), random.integers(4, size=30)  # action 0 is missing, and 3 is rare
    spend = np.where(random.random(30) < 0.3, np.nan, random.random(30)).astype(np.float32)
    outcome = {"on_candidate": False, "on_event": True}
    fields = Field("store", "id", on_event=True), Field("action", "id", **outcome, common=(1, 2))
    fields += (Field("spend", "number", **outcome),)

    def ids(low):
        return np.stack([low, 0 * low], axis=-1).astype(np.uint32)[None]

    events = Timelines(
        {"store": ids(stores), "action": ids(actions), "spend": spend[None]}, split_time(now - ages[None] * 10**6)
    )
    candidate = Candidates(
        None, {"store": ids(np.array(2))}, split_time(np.array([now])), np.zeros(1, int), np.full(1, 25)
    )
    seen = np.arange(30) < 25
    found = aggregate(fields, events, candidate)
    outcomes = [(actions == 1, actions > 0), (actions == 2, actions > 0), (np.nan_to_num(spend), np.isfinite(spend))]
    for group, matches in zip(found[0].reshape(2, len(WINDOWS), -1), [seen, seen & (stores == 2)], strict=True):
        for features, window in zip(group, WINDOWS, strict=True):
            at, rates = matches & (ages < window), []
            for value, known in outcomes:
                overall = value[seen].sum() / (known[seen].sum() + 2)
                rates.append((value[at].sum() + 2 * overall) / (known[at].sum() + 2))
            sums = [at.sum(), *(value[at].sum() for value, _ in outcomes)]
            np.testing.assert_allclose(features, [*np.log1p(sums) / 4, *rates], atol=1e-5)


def test_an_event_whose_vector_points_away_from_the_candidates_counts_as_no_match():
    photos, times = np.array([[[1, 0], [-1, 0], [-1, 0], [-1, 0]]], np.float32), np.zeros((1, 4, 2), np.int32)
    candidate = Candidates(None, {"photo": photos[:, 0]}, times[:, 0], np.zeros(1, int), np.full(1, 4))
    found = aggregate((Field("photo", "vector", 2, on_event=True),), Timelines({"photo": photos}, times), candidate)
    np.testing.assert_allclose(found[0, :, -1], np.log1p([4, 1]) / 4, atol=1e-6)


def test_one_gate_is_shared_and_a_shared_bottom_has_none():
    (_, gates), _ = applied(OneGateMoE((Mlp((3,)), Mlp((3,))), 2, 4), TOKENS)
    assert gates[0, 0, 0] == gates[0, 1, 0] != 0.5
    (_, gates), p = applied(SharedBottom((Mlp((3,)), Mlp((3,))), 2, 4), TOKENS)
    assert (gates == 0.5).all() and "gate" not in p


def test_in_ple_a_task_reaches_anothers_experts_only_through_the_shared_ones_of_a_later_level():
    layer = Ple((Mlp((9,)),), tasks=2, width=6, tower=(9,), own=("mlp", "mlp"))
    variables = random_parameters(layer, TOKENS)
    gradient = jax.jit(jax.grad(lambda v, x: layer.apply(v, x)[0][0, 0]))(variables, TOKENS)["params"]
    experts = {name: p["layer_0"]["kernel"].any() for name, p in gradient.items() if "expert" in name}
    assert len(experts) == 10
    assert [name for name, used in experts.items() if not used] == ["1_task_1_expert_0", "1_task_1_expert_1"]
    assert jax.eval_shape(layer.apply, variables, TOKENS)[1].shape == (1, 2, 3)


def test_without_the_candidate_every_ad_gets_the_same_attention():
    model, batch = tiny_ranker(target_aware=False), random_batch([5, 5], 5)
    batch = batch._replace(impressions=batch.impressions._replace(timeline=np.zeros(2, np.int32)))
    output = jax.jit(lambda v: model.apply(v, batch, explain=True))(random_parameters(model, batch))
    np.testing.assert_allclose(output.attention[0], output.attention[1], atol=1e-6)
    assert output.logits[0, 0] != output.logits[1, 0]


@pytest.mark.parametrize("recency", [True, False])
def test_without_recency_the_order_of_events_does_not_matter(recency):
    model, batch = tiny_ranker(encoder="joint", recency=recency, experts="mlp"), random_batch([5], 5)
    turned = batch._replace(timelines=jax.tree.map(lambda x: x[:, ::-1], batch.timelines))
    variables, apply = random_parameters(model, batch), jax.jit(model.apply)
    assert np.allclose(apply(variables, batch).logits, apply(variables, turned).logits, atol=1e-5) != recency
