"""Dropout: the model's own, which is seeded by row, and Flax's, for the classes that users write."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt32

from hetero_mmoe.model.embedding import mix_bits


def dropout(x: Float[Array, "B F D"], rate: float, seeds: UInt32[Array, " B"]) -> Float[Array, "B F D"]:
    """Zeroes each number with probability `rate`, and scales the others to keep the mean.

    A row's mask follows from its seed alone, so it does not depend on how a batch is split over devices.
    """
    hashed_positions = mix_bits(jnp.arange(x[0].size, dtype=jnp.uint32))
    hashed_positions = jax.lax.optimization_barrier(hashed_positions)  # or XLA would hash them again for each row
    is_kept = mix_bits(seeds[:, None] ^ hashed_positions[None]) >= jnp.uint32(rate * 2**32)
    return jnp.where(is_kept.reshape(x.shape), x / (1 - rate), 0)


def split_seeds(seeds: UInt32[Array, " B"], count: int) -> list[UInt32[Array, " B"]]:
    """Returns `count` new seeds for each row, whose masks are independent of each other and of the old seed's."""
    return [mix_bits(seeds + jnp.uint32(part + 1)) for part in range(count)]


@contextlib.contextmanager
def dropout_follows_key() -> Iterator[None]:
    """Inside this, Flax's dropout is on exactly when the "dropout" key is there, which is in training.

    So no class needs an argument that says whether it is training. It covers `nn.Dropout`, and the dropout of
    `nn.MultiHeadDotProductAttention`. An explicit `deterministic=True` still switches either off.
    """
    with nn.intercept_methods(_set_deterministic):
        yield


def _set_deterministic(method: Callable[..., Any], args: tuple, kwargs: dict[str, Any], context: Any) -> Any:
    module = context.module
    is_dropout = isinstance(module, nn.Dropout) and module.rng_collection == "dropout"
    if context.method_name != "__call__" or not (is_dropout or isinstance(module, nn.MultiHeadDotProductAttention)):
        return method(*args, **kwargs)

    is_training = module.has_rng("dropout")
    if is_dropout and not is_training:
        return args[0] if args else kwargs["inputs"]
    is_set_by_position = is_dropout and len(args) > 1
    if module.deterministic is None and not is_set_by_position:
        kwargs = kwargs | {"deterministic": kwargs.get("deterministic") or not is_training}
    return method(*args, **kwargs)
