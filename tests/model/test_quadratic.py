import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hetero_mmoe.model import SelfAttention, quadratic
from tests.batches import random_parameters

NULLS = [None, np.float32([0.5, -1])]


def gradients_and_values(attend, null, dtype=jnp.float32):
    """On an empty, a half-full and a full history."""
    random = np.random.default_rng(0)
    inputs, mask = random.normal(size=(3, 3, 71, 2, 4)).astype(np.float32), random.random((3, 71)) < [[0], [0.5], [1]]

    def total(inputs, null):
        mixed = attend(*inputs.astype(dtype), jnp.asarray(mask), null).astype(jnp.float32)
        return jnp.sin(mixed).sum(), mixed

    return jax.tree.leaves(jax.jit(jax.grad(total, (0, 1), has_aux=True))(inputs, null))


def plain(null):
    return gradients_and_values(functools.partial(quadratic.attend_in_chunks, most_logits=2**30), null)


@pytest.mark.parametrize("null", NULLS)
@pytest.mark.parametrize(
    "path", [("attend_in_chunks", {"most_logits": 1}), ("attend_fused", {"kernel": "xla"})], ids=["chunked", "fused"]
)
def test_each_fast_path_has_the_values_and_gradients_of_the_plain_one(path, null):
    found = gradients_and_values(functools.partial(getattr(quadratic, path[0]), **path[1]), null)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), found, plain(null))


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="cuDNN needs a GPU")
@pytest.mark.parametrize("null", NULLS)
def test_cudnn_agrees_with_the_plain_path_as_far_as_bfloat16_can(null):
    for found, expected in zip(gradients_and_values(quadratic.attend, null, jnp.bfloat16), plain(null), strict=True):
        assert np.linalg.norm(found - expected) < 0.03 * np.linalg.norm(expected)


def test_the_compiled_backward_pass_reserves_memory_linear_in_the_length():
    def reserved(length):
        inputs = jax.ShapeDtypeStruct((1, length, 8), jnp.float32), jax.ShapeDtypeStruct((1, length), bool)
        gradient = jax.jit(jax.grad(lambda v, x, mask: (SelfAttention().apply(v, x, mask) ** 2).sum()))
        return gradient.lower(random_parameters(SelfAttention(), *inputs), *inputs).compile().memory_analysis()

    assert reserved(2**17).temp_size_in_bytes < 5 * reserved(2**15).temp_size_in_bytes
