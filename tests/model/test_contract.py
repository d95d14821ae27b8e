import doctest
import importlib

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

from hetero_mmoe import model
from hetero_mmoe.model import Attention, Encoder, Expert, check_contract
from hetero_mmoe.registry import registered

KINDS = {key: kind for key, kind in registered().items() if kind.cls.__module__.startswith("hetero_mmoe.model.")}


@pytest.mark.slow  # test_ranker.py and test_streaming.py check the same rules, in fewer compilations
@pytest.mark.parametrize("key", KINDS, ids=lambda key: key[1])
def test_every_built_in_kind_keeps_the_contract(key):
    assert check_contract(KINDS[key].cls) is None


class Unflattened(Expert):
    def __call__(self, fields):
        return fields


class BatchNormed(Expert):
    def __call__(self, fields):
        return (fields - fields.mean(axis=0, keepdims=True)).reshape(len(fields), -1)


class Unmasked(Attention):
    def __call__(self, tokens, mask):
        return jnp.broadcast_to(tokens.mean(axis=1, keepdims=True), tokens.shape)


class Last(Encoder):
    def __call__(self, candidate, events, mask):
        return events[:, -1:], None


class Mean(Encoder):
    by_count: bool = True

    def __call__(self, candidate, events, mask):
        total = jnp.where(mask[..., None], events, 0).sum(axis=1, keepdims=True)
        return total / (mask.sum(axis=1)[:, None, None] if self.by_count else mask.shape[1]), None


@pytest.mark.parametrize(
    ("cls", "settings", "rule"),
    [
        (Unflattened, {}, "must return"),
        (Unmasked, {}, "more padding"),
        pytest.param(Last, {}, "masked out", marks=pytest.mark.slow),
        pytest.param(BatchNormed, {}, "other rows", marks=pytest.mark.slow),
        pytest.param(Mean, {}, "empty history", marks=pytest.mark.slow),
        pytest.param(Mean, {"by_count": False}, "more padding", marks=pytest.mark.slow),
    ],
)
def test_a_broken_rule_is_named(cls, settings, rule):
    with pytest.raises(AssertionError, match=f"{cls.__name__} breaks the contract.*{rule}"):
        check_contract(cls, **settings)


@pytest.mark.slow
def test_the_public_layers_have_examples_that_run():
    for name in sorted(set(model.__all__) - {"Attention", "Encoder", "Expert", "Output"}):
        if not name.startswith("register_"):
            names = vars(importlib.import_module(getattr(model, name).__module__))
            known = {"jax": jax, "jnp": jnp, "nn": nn} | vars(model) | names
            (example,) = doctest.DocTestFinder(recurse=False).find(getattr(model, name), name, globs=known)
            assert example.examples and not doctest.DocTestRunner().run(example).failed, name
