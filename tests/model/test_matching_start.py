import jax
import numpy as np
import pytest

from hetero_mmoe.batch import Field
from hetero_mmoe.config import ModelConfig
from hetero_mmoe.model import JointEncoder
from hetero_mmoe.model.signatures import compute_signatures
from hetero_mmoe.storage.migrations import read_saved_settings


@pytest.mark.parametrize("attention", ["mla", "mha", "mha_lowrank"])
def test_before_any_training_the_candidate_attends_most_to_its_equal(attention):
    events = np.random.default_rng(0).normal(0, 0.5, (4, 100, 32)).astype(np.float32)
    positions = np.array([0, 17, 50, 99])
    inputs = events[np.arange(4), positions], events, np.ones((4, 100), bool)
    encoder = JointEncoder(ModelConfig(attention=attention, blocks=2))
    (_, weights), _ = jax.jit(encoder.init_with_output)(jax.random.key(0), *inputs)
    np.testing.assert_array_equal(weights.mean(axis=1).argmax(axis=1), positions)


def mix_slowly(x):
    x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
    x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
    return x ^ x >> 16


def sign_slowly(low, high, width):
    return np.array([mix_slowly(low ^ mix_slowly(high + i // 32)) >> i % 32 & 1 for i in range(width)]) * 0.6 - 0.3


@pytest.mark.parametrize("width", [8, 32, 72])
def test_signatures_equal_a_slow_loop(width):
    cells = jax.numpy.array([[[7, 9], [4_000_000_000, 1], [0, 0]], [[0, 0]] * 3], np.uint32)
    first, second = sign_slowly(7, 9, width), sign_slowly(4_000_000_000, 1, width)
    zeros = np.zeros(width)
    np.testing.assert_allclose(compute_signatures(Field("a", "id"), cells[0], width), [first, second, zeros], 1e-6)
    lists = compute_signatures(Field("a", "ids"), cells, width)
    np.testing.assert_allclose(lists, [(first + second) / 2, zeros], atol=1e-6)


def test_a_run_from_before_the_key_gets_no_signatures():
    saved = {"format_version": 2, "config": {"model": {"match_flags": False}}}
    assert read_saved_settings(saved)["model.matching_start"] is False
