"""Each kind of attention against loops written from its formula, with no projection absorbed."""

import jax
import numpy as np
import pytest

from hetero_mmoe.model import LatentAttention, SelfAttention, TargetAttention
from hetero_mmoe.model.softmax import masked_softmax
from tests.batches import random_parameters

LENGTHS = [0, 1, 4, 7]
MASK = np.arange(7) < np.array(LENGTHS)[:, None]
TOKENS = np.random.default_rng(1).normal(size=(4, 7, 6)).astype(np.float32)
TARGET = np.random.default_rng(2).normal(size=(4, 6)).astype(np.float32)


def attend(queries, tokens, query, key, value, out, null=None):
    result = np.zeros((len(queries), len(out)))
    for i, source in enumerate(queries):
        for head in range(query.shape[1]):
            q = source @ query[:, head]
            scores = [np.exp(q @ (token @ key[:, head]) / np.sqrt(len(q))) for token in tokens]
            total = sum(scores) + (0 if null is None else np.exp(null.ravel()[head]))
            for score, token in zip(scores, tokens, strict=True):
                result[i] += out[:, head] @ (score / total * (token @ value[:, head]))
    return result


def projections(p, prefix=""):
    return [p[prefix + name] for name in ("query", "key", "value", "out")]


def check(found, expected):
    np.testing.assert_allclose(found, expected, atol=3e-5)


@pytest.mark.parametrize("null_slot", [True, False])
def test_latent_attention(null_slot):
    layer = LatentAttention(heads=3, latents=4, null_slot=null_slot)
    variables = random_parameters(layer, TOKENS, MASK)
    found, p = jax.jit(layer.apply)(variables, TOKENS, MASK), variables["params"]
    for row, length in enumerate(LENGTHS):
        x = TOKENS[row, :length]
        z = p["latents"] + attend(p["latents"], x, *projections(p), p.get("null"))
        check(found[row, :length], attend(x, z, *projections(p, "back_")))


@pytest.mark.parametrize(("rank", "null_slot"), [(None, True), (None, False), (2, True)])
def test_self_attention(rank, null_slot):
    layer = SelfAttention(heads=3, kv_rank=rank, null_slot=null_slot)
    variables = random_parameters(layer, TOKENS, MASK)
    found, p = jax.jit(layer.apply)(variables, TOKENS, MASK), variables["params"]
    for row, length in enumerate(LENGTHS):
        x = TOKENS[row, :length]
        source = x @ p["compress"]["kernel"] if rank else x
        expected = attend(x, source, p["query"], p["key"]["kernel"], p["value"]["kernel"], p["out"], p.get("null"))
        check(found[row, :length], expected)


@pytest.mark.parametrize("null_slot", [True, False])
def test_target_attention(null_slot):
    layer = TargetAttention(heads=2, null_slot=null_slot)
    variables = random_parameters(layer, TARGET, TOKENS, MASK)
    (found, weights), p = jax.jit(layer.apply)(variables, TARGET, TOKENS, MASK), variables["params"]
    for row, length in enumerate(LENGTHS):
        check(found[row], attend(TARGET[row, None], TOKENS[row, :length], *projections(p), p.get("null"))[0])
        assert not weights[row, :, length:].any()


@pytest.mark.parametrize("layer", [LatentAttention(), SelfAttention(), SelfAttention(kv_rank=2, null_slot=False)])
def test_gradients_reach_every_real_token_and_no_padding(layer):
    variables = random_parameters(layer, TOKENS, MASK)
    tokens = np.where(MASK[..., None], TOKENS, np.nan)
    of_params, of_tokens = jax.jit(
        jax.grad(lambda v, x: layer.apply(v, x, jax.numpy.asarray(MASK))[:, 0].sum(), (0, 1))
    )(variables, tokens)
    np.testing.assert_array_equal((of_tokens != 0).any(axis=-1), MASK)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(of_params))


def test_the_null_slot_counts_events():
    totals = masked_softmax(jax.numpy.zeros((4, 7)), jax.numpy.asarray(MASK), jax.numpy.zeros((1, 1))).sum(axis=-1)
    check(totals, [n / (n + 1) for n in LENGTHS])


def test_large_logits_do_not_overflow():
    logits = jax.numpy.array([[1e30, -1e30], [-1e30, -1e30]])
    check(masked_softmax(logits, jax.numpy.ones((2, 2), bool), jax.numpy.zeros((1, 1))), [[1, 0], [0, 0]])
