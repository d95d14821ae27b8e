"""Attention of every token to every token, in memory that is linear in their number."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from hetero_mmoe.model.softmax import softmax_parts

Heads = Float[Array, "B N H d"]
_SCORES_AT_A_TIME = {"cpu": 2**20}  # elsewhere, 2^26
_FEWEST_QUERIES, _WIDEST_HEAD = 32, 128
_is_portable = contextvars.ContextVar("is_portable", default=False)


def attend(
    queries: Heads, keys: Heads, values: Heads, mask: Bool[Array, "B N"], null: Float[Array, " H"] | None
) -> Heads:
    """Returns softmax(q k) v, for queries that are already scaled."""
    if _fits_cudnn(queries):
        return fused(queries, keys, values, mask, null, "cudnn")
    return chunked(queries, keys, values, mask, null, _SCORES_AT_A_TIME.get(jax.default_backend(), 2**26))


@contextlib.contextmanager
def portable() -> Iterator[None]:
    """What is traced here does without cuDNN, whose kernel can be neither exported nor mapped over one history."""
    token = _is_portable.set(True)
    try:
        yield
    finally:
        _is_portable.reset(token)


def _fits_cudnn(queries: Heads) -> bool:
    """Its kernel takes half precision, on Ampere or later. `fused` makes a head wider."""
    if _is_portable.get() or queries.dtype != jnp.bfloat16 or queries.shape[-1] >= _WIDEST_HEAD:
        return False
    return _compute_capability() >= 8


def _compute_capability() -> float:
    """Returns that of an NVIDIA GPU, and 0 for any other device."""
    device = jax.local_devices()[0]
    return float(device.compute_capability) if "cuda" in device.client.platform_version.lower() else 0.0


def chunked(
    queries: Heads, keys: Heads, values: Heads, mask: Bool[Array, "B N"], null: Float[Array, " H"] | None, scores: int
) -> Heads:
    """Holds about `scores` scores at a time. The backward pass computes them again instead of keeping them."""
    rows, length, heads, size = queries.shape
    queries, keys, values = (x.swapaxes(1, 2) for x in (queries, keys, values))
    slot = None if null is None else null[None, :, None, None]

    def some(chunk: Array) -> Array:
        weights, total = softmax_parts(jnp.einsum("bhqc,bhnc->bhqn", chunk, keys), mask[:, None, None], slot)
        return (jnp.einsum("bhqn,bhnc->bhqc", weights.astype(values.dtype), values) / total).astype(values.dtype)

    chunks = -(-length // max(scores // (rows * heads * length), _FEWEST_QUERIES))
    if chunks == 1:
        return some(queries).swapaxes(1, 2)
    queries = jnp.pad(queries, ((0, 0), (0, 0), (0, -length % chunks), (0, 0)))
    parts = jax.lax.map(jax.checkpoint(some), jnp.moveaxis(queries.reshape(rows, heads, chunks, -1, size), 2, 0))
    return jnp.moveaxis(parts, 0, 2).reshape(queries.shape)[:, :, :length].swapaxes(1, 2)


def fused(
    queries: Heads,
    keys: Heads,
    values: Heads,
    mask: Bool[Array, "B N"],
    null: Float[Array, " H"] | None,
    kernel: Literal["cudnn", "xla"],
) -> Heads:
    """The kernel wants real keys first, an even length and a head size in eights, and knows no null slot.

    So the slot becomes a first key with no value, whose score comes from an extra feature that is 1 in each query.
    """
    rows, length, _, size = queries.shape
    order = jnp.argsort(~mask, axis=1, stable=True)[:, :, None, None]
    keys, values = (jnp.take_along_axis(x, order, axis=1) for x in (keys, values))
    padding = ((0, 0), (1, 1 - length % 2), (0, 0), (0, 8 - size % 8))
    queries, keys, values = (jnp.pad(x, padding) for x in (queries, keys, values))
    score = -1e4 if null is None else null.astype(keys.dtype)[None]
    mixed = jax.nn.dot_product_attention(
        queries.at[..., size].set(1),
        keys.at[:, 0, :, size].set(score),
        values,
        scale=1.0,
        query_seq_lengths=jnp.full(rows, queries.shape[1], jnp.int32),
        key_value_seq_lengths=1 + mask.sum(axis=1, dtype=jnp.int32),
        implementation=kernel,
    )
    return mixed[:, 1 : length + 1, :, :size]
