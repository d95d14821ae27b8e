import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

from hetero_mmoe.batch import Batch, Timelines
from hetero_mmoe.data.batching.batches import split_time
from hetero_mmoe.model import EventEmbedder
from hetero_mmoe.model.encoders.causal import CausalEncoder
from hetero_mmoe.model.encoders.causal_attention import CausalAttention
from hetero_mmoe.model.encoders.inputs import Cuts
from hetero_mmoe.model.encoders.running_latents import Latents, RunningLatents
from hetero_mmoe.model.encoders.running_softmax import NOTHING, run_softmax
from tests.batches import FIELDS, random_batch, random_parameters, tiny_ranker

START, SECOND, YEAR = 1_700_000_000 * 10**6, 10**6, 365 * 86_400
MODEL = tiny_ranker(encoder="streaming", blocks=2, window=5, experts="mlp")


def event_times(count, seed=0):
    """Instants of one event or several, seconds to days apart. One has 40 events, and so spans three chunks."""
    random = np.random.default_rng(seed)
    gaps = np.exp(random.uniform(0, 12, count)) * (random.random(count) < 0.7)
    gaps[11:50] = 0
    return START + (gaps * SECOND).astype(np.int64).cumsum()


def one_user(times, cutoffs):
    """All impressions read one timeline, a minute after the last event that they see."""
    timelines = random_batch([0], len(times)).timelines._replace(time=split_time(times)[None])
    when = split_time(np.r_[START, times][cutoffs] + 60 * SECOND)
    impressions = random_batch(cutoffs, 1, seed=1).impressions
    return Batch(timelines, impressions._replace(time=when, timeline=np.zeros(len(cutoffs), np.int32)))


@pytest.fixture(scope="module")
def params():
    return random_parameters(MODEL, one_user(event_times(4), [4]))


@pytest.mark.parametrize("null_slot", [True, False])
def test_running_latents_follow_their_formula(null_slot):
    layer, seconds = RunningLatents(2, 3, 4, null_slot), event_times(64) // SECOND
    x, times = np.random.default_rng(0).normal(size=(64, 4)), split_time(seconds * SECOND)
    cuts, blank = np.array([0, 5, 16, 50, 64], np.int32), np.zeros((1, 2, 3, 2, 2))
    times = np.concatenate([times[:1], times])[None]
    inputs = x[None], np.ones(4), times, Cuts(0 * cuts, cuts), Latents(blank[..., 0] + NOTHING, blank)

    def run(layer, *inputs):
        latents, read = layer(*inputs, attend=True)
        return layer.decay_latents(latents, jnp.full(len(cuts), 100.0)), read

    variables = jax.jit(functools.partial(layer.init, method=run))(jax.random.key(0), *inputs)
    variables = jax.tree.map(lambda p: np.random.default_rng(p.size).normal(0, 0.5, p.shape).astype("f4"), variables)
    faded, read = jax.jit(functools.partial(layer.apply, method=run))(variables, *inputs)

    p = variables["params"]
    rate = np.minimum(np.exp(4 * p["decay"]) / np.geomspace(3600, YEAR, 3), 1)
    logits, values = (x @ p["query"]["kernel"]).reshape(64, 2, 3), (x @ p["value"]["kernel"]).reshape(64, 2, 2)

    def latents(seen, now):
        found = np.zeros((2, 3, 2))
        for h, latent in np.ndindex(2, 3) if len(seen) else ():
            scores = logits[seen, h, latent] - rate[h, latent] * (now - seconds[seen])
            weights = softmax(np.r_[p["null"][h] if null_slot else -np.inf, scores])[1:]
            found[h, latent] = weights @ values[seen, h]
        return found

    for n in range(64):
        choice = softmax((x[n] @ p["choice"]["kernel"] + p["choice"]["bias"]).reshape(2, 3), axis=1)
        mixed = (choice[..., None] * latents(np.flatnonzero(seconds < seconds[n]), seconds[n])).sum(axis=1)
        np.testing.assert_allclose(read.reshape(64, 4)[n], mixed.ravel() @ p["out"]["kernel"], atol=1e-5)
    for cut, found in zip(cuts, faded, strict=True):
        expected = latents(np.arange(cut), seconds[cut - 1] + 100).swapaxes(0, 1).reshape(3, 4)
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_a_running_softmax_and_its_gradients_equal_those_of_a_masked_softmax(backend, monkeypatch):
    random = np.random.default_rng(0)
    inputs = 3 * random.normal(size=(11, 2)), random.exponential(size=(11, 2)), random.normal(size=(11, 2, 3))

    def run(logits, decay, values):
        running = run_softmax(logits, decay)
        return running.mass, running.average(running.share[..., None] * values)

    def run_slowly(logits, decay, values):
        decay_since = decay.cumsum(axis=0)[:, None] - decay.cumsum(axis=0)[None]
        scores = jnp.where(np.tri(11, dtype=bool)[..., None], logits[None] - decay_since, -jnp.inf)
        return jax.nn.logsumexp(scores, axis=1), jnp.einsum("nmh,mhd->nhd", jax.nn.softmax(scores, axis=1), values)

    def differentiate(function):
        return jax.jit(lambda *inputs: (function(*inputs), jax.jacrev(function, (0, 1, 2))(*inputs)))(*inputs)

    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), *map(differentiate, (run, run_slowly)))


@pytest.mark.parametrize(("window", "from_state"), [(7, 1), (150, 20), (400, 1)])
def test_causal_attention_follows_its_formula(window, from_state):
    seconds = event_times(300) // SECOND
    x = np.random.default_rng(0).normal(size=(300, 4)).astype(np.float32)
    layer = CausalAttention(2, window, null_slot=True, reads_ages=True, out_init=jax.nn.initializers.zeros)
    inputs = jnp.array(x[None]), jnp.ones(4), jnp.array(split_time(seconds * SECOND)[None])
    variables = layer.init(jax.random.key(0), *inputs, 300 - from_state)
    variables = jax.tree.map(lambda p: np.random.default_rng(1).normal(0, 0.5, p.shape).astype("f4"), variables)
    (read,) = layer.apply(variables, *inputs, 300 - from_state)

    p = variables["params"]
    queries, keys, values = ((x @ p[name]["kernel"]).reshape(300, 2, 2) for name in ("query", "key", "value"))
    for n in range(from_state, 300):
        seen = np.array([m for m in range(max(n - window, 0), n) if seconds[m] < seconds[n]], int)
        heads = []
        for h in range(2):
            logits = keys[seen, h] @ queries[n, h] / 2**0.5 - p["slope"].flat[h] * np.log1p(seconds[n] - seconds[seen])
            heads.append(softmax(np.r_[p["null"].flat[h], logits])[1:] @ values[seen, h])
        np.testing.assert_allclose(read[n - from_state], np.concatenate(heads) @ p["out"]["kernel"], atol=1e-4)


def test_one_event_at_a_time_agrees_with_one_pass_after_ten_thousand(params):
    batch = one_user(event_times(10_000), [10_000])
    update_state, first = functools.partial(MODEL.apply, params, method="update_state"), jnp.zeros(1, jnp.int32)

    @jax.jit
    def both(batch):
        def step(memory, event):
            return update_state(event, first, first + 1, memory), None

        events = jax.tree.map(lambda x: x[0, :, None, None], batch.timelines)
        recurrent, _ = jax.lax.scan(step, MODEL.initial_state(batch.timelines), events)
        parallel = update_state(batch.timelines, first, first + 10_000)
        model = MODEL.bind(params)
        outputs = (model.predict(model.encode(batch, model.embed(batch), m)) for m in (recurrent, parallel))
        return [
            (m.window.tokens, m.gap, output.logits) for m, output in zip((recurrent, parallel), outputs, strict=True)
        ]

    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4, rtol=0), *both(batch))


@pytest.mark.parametrize("attention", ["mla", "mha"])
def test_no_output_has_a_gradient_to_a_later_or_simultaneous_event(attention):
    times, config = event_times(64), tiny_ranker(encoder="streaming", attention=attention, blocks=2, window=64).config
    encoder, cuts = CausalEncoder(config), np.array([64, 11 + 39, 7], np.int32)
    events = np.random.default_rng(0).normal(size=(1, 64, 8)).astype(np.float32)

    def outputs(encoder, events):
        timelines = Timelines({}, jnp.array(split_time(times)[None]))
        state = encoder.initial_state(timelines)
        embed = mock.Mock(EventEmbedder, return_value=events)
        memory = encoder.update_state(state, timelines, embed, 0 * jnp.array(cuts), jnp.array(cuts))
        return memory.window.tokens[0].sum(axis=-1), sum(
            x.reshape(3, -1).sum(axis=1) for x in jax.tree.leaves(memory.blocks)
        )

    variables = jax.jit(functools.partial(encoder.init, method=outputs))(jax.random.key(0), events)
    variables = jax.tree.map(lambda p: np.random.default_rng(p.size).normal(0, 0.3, p.shape).astype("f4"), variables)
    jacobians = jax.jit(jax.jacrev(functools.partial(encoder.apply, variables, method=outputs)))(events)
    of_tokens, of_latents = (np.asarray(jacobian)[:, 0].any(axis=-1) for jacobian in jacobians)
    np.testing.assert_array_equal(of_tokens, (times[None] < times[:, None]) | np.eye(64, dtype=bool))
    np.testing.assert_array_equal(of_latents, np.arange(64)[None] < cuts[:, None])


@pytest.fixture(scope="module")
def logits_and_gradient():
    def total(params, batch):
        logits = MODEL.apply(params, batch).logits
        return logits.sum(), logits

    function = jax.jit(jax.grad(total, has_aux=True))
    return lambda params, batch: jax.device_get(function(params, batch))[::-1]


@pytest.mark.parametrize(("gap", "scale"), [(30 * YEAR, 1), (1, 1e4), (30 * YEAR, 1e4)])
def test_years_between_events_and_large_logits_overflow_nothing(params, logits_and_gradient, gap, scale):
    def scaled(path, array):
        return array * np.float32(scale if "['query']" in jax.tree_util.keystr(path) else 1)

    batch = one_user(START + np.arange(40) // 2 * gap * SECOND, [0, 2, 40])
    found = logits_and_gradient(jax.tree.map_with_path(scaled, params), batch)
    assert all(np.isfinite(array).all() for array in jax.tree.leaves(found))


def test_what_follows_a_cut_reaches_no_score_and_no_gradient(params, logits_and_gradient):
    batch = one_user(event_times(40), [0, 2, 9])
    junk = random_batch([0], 40, seed=5, fields=FIELDS).timelines
    spoilt = jax.tree.map(lambda own, other: np.concatenate([own[:, :9], other[:, 9:]], axis=1), batch.timelines, junk)
    found, expected = (
        logits_and_gradient(params, Batch(Timelines(*t), batch.impressions)) for t in (spoilt, batch.timelines)
    )
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-6), found, expected)


def logits_every_way(model, params, batch, split):
    """In one pass, from a state for each row, and going on from the state of the first `split` events."""
    bound = model.bind(params)
    rows = batch.impressions
    first = jnp.zeros(1, jnp.int32)
    states = bound.update_state(batch.timelines, rows.timeline, rows.cutoff)
    rest = Batch(jax.tree.map(lambda x: x[:, split:], batch.timelines), rows._replace(cutoff=rows.cutoff - split))
    earlier = bound.update_state(batch.timelines, first, first + split)
    return (
        bound(batch).logits,
        bound.predict(bound.encode(batch, bound.embed(batch), states)).logits,
        bound.predict(bound.encode(rest, bound.embed(rest), earlier=earlier)).logits,
    )


@pytest.mark.parametrize(
    "changes",
    [
        {"window": 100, "blocks": 2},
        pytest.param({"window": 70, "attention": "mha", "blocks": 2}, marks=pytest.mark.slow),
        {"window": 9, "window_aggregates": True},  # so short that each row cuts out its own
        pytest.param(
            {"window": 256, "recency": False, "match_flags": False, "null_slot": False}, marks=pytest.mark.slow
        ),
        pytest.param({"window": 64, "blocks": 0, "target_aware": False}, marks=pytest.mark.slow),
        {"window": 8, "shared_window": False},
    ],
    ids=str,
)
def test_a_state_gives_the_scores_of_one_pass(changes):
    model = tiny_ranker(encoder="streaming", experts="mlp", **changes)
    batch = one_user(event_times(200), [60, 61, 130, 200])
    params = random_parameters(model, batch)
    one_pass, *others = jax.jit(functools.partial(logits_every_way, model, split=60))(params, batch)
    assert np.ptp(one_pass, axis=0).min() > 1e-3
    for logits in others:
        np.testing.assert_allclose(logits, one_pass, atol=1e-4)


def test_rows_score_the_same_on_shared_timelines_as_on_their_own(params):
    timeline = np.array([2, 0, 2, 2, 3, 2, 2, 0, 2, 2, 2], np.int32)
    impressions = random_batch([30, 0, 1, 30, 7, 12, 5, 22, 6, 29, 18], 1).impressions
    timelines = random_batch([0] * 4, 30).timelines
    explain = jax.jit(functools.partial(MODEL.apply, params, explain=True))
    shared = explain(Batch(timelines, impressions._replace(timeline=timeline)))
    apart = explain(Batch(jax.tree.map(lambda x: x[timeline], timelines), impressions))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), shared, apart)
    is_event = np.arange(5, 0, -1)[None] <= impressions.cutoff[:, None]
    np.testing.assert_array_equal(np.asarray(shared.attention).any(axis=1), is_event)


def test_training_copies_no_window_for_each_row():
    model = tiny_ranker(encoder="streaming", window=500, experts="mlp", width=16)
    batch = one_user(event_times(600), list(range(500, 537)))
    params = jax.eval_shape(model.init, jax.random.key(0), batch)
    program = jax.jit(jax.grad(lambda params: model.apply(params, batch).logits.sum())).lower(params).as_text()
    assert "x37x600xf32" in program
    assert not re.search(r"37x[56]00x(16|23)xf32", program)


def test_with_no_relations_there_is_no_empty_parameter_which_no_checkpoint_could_hold():
    model = tiny_ranker(recency=False, match_flags=False)
    shapes = jax.eval_shape(model.init, jax.random.key(0), random_batch([1], 2))
    assert all(leaf.size for leaf in jax.tree.leaves(shapes))
