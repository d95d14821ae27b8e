"""Random keys for initial weights. JAX's own generators take longer to compile than a short run takes to train."""

import math
from typing import Any

import jax
import jax.extend.random
import jax.numpy as jnp
from jaxtyping import Array, UInt32

from hetero_mmoe.model.embedding import mix_bits

_GOLDEN = 0x9E3779B9


def _hashed(key: UInt32[Array, " 1"], counters: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """The key enters twice, so that two keys' streams are no shifted copies of each other."""
    return mix_bits(mix_bits(counters * jnp.uint32(_GOLDEN) + key[0]) ^ key[0])


def _bits(key: UInt32[Array, " 1"], width: int, shape: tuple[int, ...]) -> Any:
    return _hashed(key, jax.lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)).astype(f"uint{width}")


_HASHES = jax.extend.random.define_prng_impl(
    key_shape=(1,),
    seed=lambda seed: mix_bits(seed.astype(jnp.uint32) + jnp.uint32(_GOLDEN))[None],
    split=lambda key, shape: _bits(~key, 32, (*shape, 1)),
    random_bits=_bits,
    fold_in=lambda key, data: _hashed(key + 1, jnp.uint32(data))[None],
    name="hashes",
)


def key_of(seed: UInt32[Array, ""]) -> Array:
    return jax.random.key(seed, impl=_HASHES)
