"""Random keys for initial weights and dropout. JAX's own generators take longer to compile than a short run trains."""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.extend.random
import jax.numpy as jnp
from jaxtyping import Array, UInt32

from hetero_mmoe.model.embedding import mix_bits

_GOLDEN_RATIO = 0x9E3779B9  # its fractional part, in 32 bits


def _hash_counters(key: UInt32[Array, " 1"], counters: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """The key enters twice, so that two keys' streams are no shifted copies of each other."""
    return mix_bits(mix_bits(counters * jnp.uint32(_GOLDEN_RATIO) + key[0]) ^ key[0])


def _draw_bits(key: UInt32[Array, " 1"], width: int, shape: tuple[int, ...]) -> Any:
    counters = jax.lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)
    return _hash_counters(key, counters).astype(f"uint{width}")


_HASH_GENERATOR = jax.extend.random.define_prng_impl(
    key_shape=(1,),
    seed=lambda seed: mix_bits(seed.astype(jnp.uint32) + jnp.uint32(_GOLDEN_RATIO))[None],
    split=lambda key, shape: _draw_bits(~key, 32, (*shape, 1)),
    random_bits=_draw_bits,
    fold_in=lambda key, data: _hash_counters(key + 1, jnp.uint32(data))[None],
    name="hashes",
)


def make_key(seed: UInt32[Array, ""]) -> Array:
    return jax.random.key(seed, impl=_HASH_GENERATOR)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _UnwrappedKey:
    bits: UInt32[Array, "..."]
    generator: Any = field(metadata={"static": True})


def unwrap_keys(tree: Any) -> Any:
    """Returns the tree with plain integers in place of its random keys, which NumPy cannot hold."""

    def unwrap(leaf: Any) -> Any:
        if jax.dtypes.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key):
            return _UnwrappedKey(jax.random.key_data(leaf), jax.random.key_impl(leaf))
        return leaf

    return jax.tree.map(unwrap, tree)


def wrap_keys(tree: Any) -> Any:
    """Undoes `unwrap_keys`."""

    def is_key(node: Any) -> bool:
        return isinstance(node, _UnwrappedKey)

    def wrap(node: Any) -> Any:
        return jax.random.wrap_key_data(node.bits, impl=node.generator) if is_key(node) else node

    return jax.tree.map(wrap, tree, is_leaf=is_key)
