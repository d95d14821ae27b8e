"""The fast layers against Flax's own, and the softmax against SciPy's."""

import functools

import flax.linen as nn
import jax
import numpy as np
import pytest
from scipy.special import softmax

from hetero_mmoe.model import LatentAttention, TargetAttention
from hetero_mmoe.model.cpu_layers import Linear, Norm
from hetero_mmoe.model.softmax import masked_softmax
from tests.batches import random_parameters

TOKENS = np.random.default_rng(0).normal(size=(2, 5, 8)).astype(np.float32)


def test_a_norm_and_a_linear_layer_give_the_values_and_gradients_of_flaxs():
    ours, theirs = nn.Sequential([Norm(), Linear(3)]), nn.Sequential([nn.RMSNorm(), nn.Dense(3)])
    params = random_parameters(theirs, TOKENS)
    found, expected = (
        jax.jit(jax.value_and_grad(lambda *a, layers=layers: (layers.apply(*a) ** 2).sum(), (0, 1)))(params, TOKENS)
        for layers in (ours, theirs)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), found, expected)


@pytest.mark.parametrize("layer", [LatentAttention(), TargetAttention()], ids=type)
def test_a_gain_acts_as_if_the_tokens_were_multiplied_by_it(layer):
    target = [TOKENS[:, 0]] if isinstance(layer, TargetAttention) else []
    mask = TOKENS[..., 0] > -1
    params, gain, apply = random_parameters(layer, *target, TOKENS, mask), TOKENS[0, 0], jax.jit(layer.apply)
    found, expected = (
        jax.jit(functools.partial(layer.apply, method="attend_with_gain"))(params, *target, TOKENS, mask, gain),
        apply(params, *target, TOKENS * gain, mask),
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), found, expected)


@pytest.mark.parametrize("length", [63, 64, 65, 100])
def test_the_softmax_survives_a_huge_logit_at_any_place(length):
    logits = np.float32(1e4) * np.eye(length, dtype=np.float32)
    found = jax.jit(masked_softmax)(logits, np.ones(logits.shape, bool), None)
    np.testing.assert_allclose(found, softmax(logits, axis=1), atol=1e-6)
