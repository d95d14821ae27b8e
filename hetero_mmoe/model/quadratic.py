"""Attention of every token to every token, in memory that is linear in their number."""

import contextlib
import contextvars
import math
from collections.abc import Iterator
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from hetero_mmoe.model.softmax import compute_softmax_parts

Heads = Float[Array, "B N H d"]
_LOGITS_IN_A_CHUNK_ON_CPU = 2**20
_LOGITS_IN_A_CHUNK_ELSEWHERE = 2**26
_FEWEST_QUERIES_IN_A_CHUNK = 32
_CUDNN_WIDEST_HEAD = 128
_is_portable = contextvars.ContextVar("is_portable", default=False)


def attend(
    queries: Heads, keys: Heads, values: Heads, mask: Bool[Array, "B N"], null: Float[Array, " H"] | None
) -> Heads:
    """Returns softmax(q k) v, for queries that are already scaled."""
    if _fits_cudnn(queries):
        return attend_fused(queries, keys, values, mask, null, "cudnn")
    most_logits = _LOGITS_IN_A_CHUNK_ON_CPU if jax.default_backend() == "cpu" else _LOGITS_IN_A_CHUNK_ELSEWHERE
    return attend_in_chunks(queries, keys, values, mask, null, most_logits)


@contextlib.contextmanager
def portable() -> Iterator[None]:
    """What is traced here does without cuDNN, whose kernel can be neither exported nor mapped over one history."""
    token = _is_portable.set(True)
    try:
        yield
    finally:
        _is_portable.reset(token)


def _fits_cudnn(queries: Heads) -> bool:
    """Its kernel takes half precision, on Ampere or later. A head must have room for the feature that we add."""
    if _is_portable.get() or queries.dtype != jnp.bfloat16 or queries.shape[-1] >= _CUDNN_WIDEST_HEAD:
        return False
    return _compute_capability() >= 8


def _compute_capability() -> float:
    """Returns that of an NVIDIA GPU, and 0 for any other device."""
    device = jax.local_devices()[0]
    return float(device.compute_capability) if "cuda" in device.client.platform_version.lower() else 0.0


def attend_in_chunks(
    queries: Heads,
    keys: Heads,
    values: Heads,
    mask: Bool[Array, "B N"],
    null: Float[Array, " H"] | None,
    most_logits: int,
) -> Heads:
    """Takes the queries in chunks of about `most_logits` logits. The backward pass computes those again."""
    rows, length, heads, head_width = queries.shape
    queries = queries.swapaxes(1, 2)
    keys = keys.swapaxes(1, 2)
    values = values.swapaxes(1, 2)
    null_logits = None if null is None else null[None, :, None, None]

    def attend_chunk(chunk: Float[Array, "B H Q d"]) -> Float[Array, "B H Q d"]:
        logits = jnp.einsum("bhqc,bhnc->bhqn", chunk, keys)
        numerators, denominator = compute_softmax_parts(logits, mask[:, None, None], null_logits)
        weighted_sum = jnp.einsum("bhqn,bhnc->bhqc", numerators.astype(values.dtype), values)
        return (weighted_sum / denominator).astype(values.dtype)

    queries_in_a_chunk = max(most_logits // (rows * heads * length), _FEWEST_QUERIES_IN_A_CHUNK)
    chunk_count = math.ceil(length / queries_in_a_chunk)
    if chunk_count == 1:
        return attend_chunk(queries).swapaxes(1, 2)
    padded = jnp.pad(queries, ((0, 0), (0, 0), (0, -length % chunk_count), (0, 0)))
    chunks = jnp.moveaxis(padded.reshape(rows, heads, chunk_count, -1, head_width), 2, 0)
    attended = jax.lax.map(jax.checkpoint(attend_chunk), chunks)
    return jnp.moveaxis(attended, 0, 2).reshape(padded.shape)[:, :, :length].swapaxes(1, 2)


def attend_fused(
    queries: Heads,
    keys: Heads,
    values: Heads,
    mask: Bool[Array, "B N"],
    null: Float[Array, " H"] | None,
    kernel: Literal["cudnn", "xla"],
) -> Heads:
    """The kernel wants unmasked keys first, an even length and a head's width in eights, and knows no null slot.

    So the slot becomes a first key with no value, whose logit comes from an extra feature that is 1 in each query.
    """
    rows, length, _, head_width = queries.shape
    unmasked_first = jnp.argsort(~mask, axis=1, stable=True)[:, :, None, None]
    padding = ((0, 0), (1, 1 - length % 2), (0, 0), (0, 8 - head_width % 8))
    queries = jnp.pad(queries, padding)
    keys = jnp.pad(jnp.take_along_axis(keys, unmasked_first, axis=1), padding)
    values = jnp.pad(jnp.take_along_axis(values, unmasked_first, axis=1), padding)

    null_logits = -1e4 if null is None else null.astype(keys.dtype)[None]
    attended = jax.nn.dot_product_attention(
        queries.at[..., head_width].set(1),
        keys.at[:, 0, :, head_width].set(null_logits),
        values,
        scale=1.0,
        query_seq_lengths=jnp.full(rows, queries.shape[1], jnp.int32),
        key_value_seq_lengths=1 + mask.sum(axis=1, dtype=jnp.int32),
        implementation=kernel,
    )
    return attended[:, 1 : length + 1, :, :head_width]
