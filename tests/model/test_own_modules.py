"""What the model gives to a user's classes: events on demand, a state, the dropout key and auxiliary losses."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict

from hetero_mmoe.batch import Field
from hetero_mmoe.model import Encoder, Expert, Mixture, TimelineEncoder, scatter_weights, select_top_k
from hetero_mmoe.model.dropout import dropout_follows_key
from hetero_mmoe.model.together import apply_vectorised
from tests.batches import FIELDS, random_batch, random_parameters, registered, tiny_ranker

KEY = jax.random.key(0)
close = functools.partial(np.testing.assert_allclose, atol=1e-5)


def ranker_with(*classes, fields=FIELDS, **changes):
    with registered(*classes):
        return tiny_ranker(fields=fields, **{"experts": "mlp"} | changes)


@pytest.mark.parametrize("k", [1, 4, 12])
def test_top_k_against_sorting(k):
    random = np.random.default_rng(0)
    scores = random.integers(3, size=(20, 9)).astype(np.float32)
    mask = random.random((20, 9)) < 0.5
    position = jax.jit(select_top_k, static_argnums=2)(scores, mask, k)
    weights = jax.jit(scatter_weights, static_argnums=2)(jnp.ones((20, 1, k)), position, 9)
    for row in range(20):
        best = sorted(sorted(np.flatnonzero(mask[row]), key=lambda i, row=row: (scores[row, i], i))[-k:])
        assert position[row].tolist() == best + [9] * (k - len(best))
        assert np.flatnonzero(weights[row, 0]).tolist() == best


def test_some_events_are_embedded_as_they_are_among_all():
    numbers = [Field(f"n{i}", "number", on_candidate=i < 3, on_event=True) for i in range(4)]  # embedded together
    fields = (*FIELDS, *numbers)
    model = tiny_ranker(fields=fields, encoder="mean", experts="mlp")
    batch = random_batch([1, 2, 3], 5, fields=fields)
    variables = random_parameters(model, batch)
    timeline = jnp.array([[2], [0]])
    position = jnp.array([[4, 0, 9], [1, 1, 2]])

    @jax.jit
    def embed_both_ways(variables):
        bound = model.bind(variables)
        rows = variables["params"]["field_0"]["ids"]["table"][model.find_table_rows(["store"], batch)["events"][0]]
        some = bound.embed(batch, {"store": {"events": rows}}).events(timeline, position)
        return some, bound.embed(batch).events()[timeline, position.clip(max=4)]

    close(*embed_both_ways(variables))


class Latest(Encoder):
    """Relies on the order of the events, and on the padding coming last."""

    def __call__(self, candidate, events, mask):
        is_latest = jnp.arange(mask.shape[1])[None] == mask.sum(axis=1, keepdims=True) - 1
        weights = (mask + 2.0 * is_latest)[:, None]
        return weights @ jnp.where(mask[..., None], events, 0), weights


class KeptLatest(Latest):
    keeps_state = True


def test_a_simple_encoder_with_a_state_reads_what_it_would_without_one():
    batch = random_batch([0, 2, 4], 6)
    plain = ranker_with(Latest, encoder="latest", window_aggregates=True)
    kept = ranker_with(KeptLatest, encoder="keptlatest", window_aggregates=True, window=4)
    variables = random_parameters(plain, batch)

    @jax.jit
    def score(variables, batch):
        bound = kept.bind(variables)
        state = bound.update_state(batch.timelines, batch.impressions.timeline, batch.impressions.cutoff)
        from_state = bound.predict(bound.encode(batch, bound.embed(batch), state))
        return plain.apply(variables, batch), bound(batch), from_state

    without_state, one_pass, from_state = score(variables, batch)
    close(one_pass.logits, without_state.logits)
    close(from_state.logits, without_state.logits)
    assert from_state.attention[:, 0].tolist() == [[0, 0, 0, 0], [0, 0, 1, 3], [1, 1, 1, 3]]


class EchoesCandidate(TimelineEncoder):
    def __call__(self, candidates, timelines, embed):
        known_cells = (candidates.cells["store"] != 0).sum() + jnp.isfinite(candidates.cells["price"]).sum()
        return candidates.vectors + known_cells, None


def test_an_encoder_that_must_not_know_the_candidate_gets_neither_its_vectors_nor_its_cells():
    model = ranker_with(EchoesCandidate, encoder="echoescandidate", target_aware=False)
    batch = random_batch([1, 2], 2)
    variables = random_parameters(model, batch)
    assert "field_6" in variables["params"]  # of events only, which this encoder never embeds
    encode = functools.partial(model.apply, method=lambda bound: bound.encode(batch, bound.embed(batch)))
    fields, intent = np.split(jax.jit(encode)(variables).vectors, 2, axis=1)
    assert fields.any() and not intent.any()


class Dropping(nn.Module):
    @nn.compact
    def __call__(self, x):
        attention = nn.MultiHeadDotProductAttention(1, dropout_rate=0.5)
        return [
            nn.Dropout(0.5)(x),
            nn.Dropout(0.5, deterministic=False)(x),
            nn.Dropout(0.5)(x, False),
            nn.Dropout(0.5)(inputs=x, deterministic=not self.has_rng("dropout")),
            attention(x),
            nn.Dropout(0.5)(x, deterministic=True),
        ]


def test_every_spelling_of_dropout_drops_with_the_key_and_only_then():
    x = np.random.default_rng(0).normal(size=(2, 8, 4)).astype(np.float32)
    with dropout_follows_key():
        variables = random_parameters(Dropping(), x)
        scoring = jax.jit(Dropping().apply)(variables, x)
        training = jax.jit(Dropping().apply)(variables, x, rngs={"dropout": KEY})
    assert [np.array_equal(output, x) for output in scoring] == [True] * 4 + [False, True]
    assert [np.allclose(*pair) for pair in zip(scoring, training, strict=True)] == [False] * 5 + [True]


class Penalised(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dropout(0.5)(nn.Dense(16)(x))
        self.sow("losses", "size", jnp.square(x).mean())
        return x


class Noisy(Expert):
    @nn.compact
    def __call__(self, fields):
        return Penalised()(fields[:, 0])


class Together(Mixture):
    @nn.compact
    def __call__(self, fields):
        layers = [Noisy(name=f"layer_{i}") for i in range(4)]
        outputs = apply_vectorised(layers, jnp.stack([fields] * 4))
        self.sow("intermediates", "outputs", outputs)
        return nn.Dense(self.tasks)(outputs.sum(axis=0)), None


@pytest.mark.parametrize(
    ("changes", "copies"), [({"mixture": "together"}, 4), ({"mixture": "ple", "ple.own": "noisy", "ple.levels": 1}, 3)]
)
def test_each_copy_of_a_module_drops_and_sows_for_itself(changes, copies):
    model = ranker_with(Noisy, Together, fields=FIELDS[:1], encoder="none", experts="noisy", **changes)
    batch = random_batch([0, 0], 1, fields=FIELDS[:1])
    variables = {"params": random_parameters(model, batch)["params"]}
    train = functools.partial(model.apply, rngs={"dropout": KEY}, mutable=["losses", "intermediates"])
    output, sown = jax.jit(train)(variables, batch)

    losses = flatten_dict(sown["losses"])
    assert [path[-1] for path in losses] == ["size"] * copies
    assert len({float(value) for (value,) in losses.values()}) == copies
    assert not np.allclose(output.logits, jax.jit(model.apply)(variables, batch).logits)
    if "outputs" in sown["intermediates"]["mixture"]:
        (outputs,) = sown["intermediates"]["mixture"]["outputs"]
        assert len({mask.tobytes() for mask in np.asarray(outputs) == 0}) == copies


@pytest.mark.parametrize("mixture", ["together", "mmoe"])
def test_logits_can_be_shifted_whatever_the_mixture(mixture):
    model = ranker_with(Together, fields=FIELDS[:1], encoder="none", mixture=mixture)
    batch = random_batch([0, 0], 1, fields=FIELDS[:1])
    params = random_parameters(model, batch)["params"]
    shifted = unflatten_dict(model.shift_logits(flatten_dict(params, sep="/"), np.array([1.0, -2.0])), sep="/")
    apply = jax.jit(model.apply)
    close(apply({"params": shifted}, batch).logits - apply({"params": params}, batch).logits, [[1, -2]] * 2)
