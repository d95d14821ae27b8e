"""Multi-hash embedding: ids without a vocabulary."""

import functools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, Integer, UInt32

from hetero_mmoe.config import Combiner, EmbeddingConfig

INITIAL_SCALE = 0.1


class MultiHashEmbed(nn.Module):
    """Each of k hashes of an id picks a row r_j of one table, and the rows are combined:

        sum       r_1 + ... + r_k
        concat    [r_1, ..., r_k], each of width / k
        weighted  w_1 r_1 + ... + w_k r_k

    Each id has its weights: w - 1 is the sum of k extra columns of its rows. Two ids share an
    embedding only if all their rows coincide, and an id that was never seen has one at once.

    Ids are integers of any shape. JAX has no 64-bit integers by default, so `uint32` is reserved for 64-bit ids in
    halves: its last axis has the low and the high one. The id 7 and the pair [7, 0] are the same.

    Attributes:
        buckets: The table's number of rows.
        width: That of an embedding.
        hashes: k.
        combiner: One of the three above.

    Example:
        >>> embed, ids = MultiHashEmbed(buckets=1024, width=16), jnp.array([[7, 0], [8, 0], [9, 5]])
        >>> embed.init_with_output(jax.random.key(0), ids)[0].shape
        (3, 2, 16)
        >>> embed.init_with_output(jax.random.key(0), ids.astype(jnp.uint32))[0].shape
        (3, 16)
    """

    buckets: int
    width: int
    hashes: int = 2
    combiner: Combiner = "sum"

    def __call__(self, ids: Integer[ArrayLike, "..."]) -> Float[Array, "... width"]:
        """Returns an embedding for each integer, or for each pair of `uint32`."""
        return self.combine(self.look_up(ids))

    def look_up(self, ids: Integer[ArrayLike, "..."]) -> Float[Array, "... k columns"]:
        """Returns the table's rows that each id picks."""
        row_numbers = hash_buckets(_split_ids(ids), self.buckets, self.hashes)
        return jnp.take(self.get_table(), row_numbers, axis=0, mode="clip")

    @nn.compact
    def get_table(self) -> Float[Any, "buckets columns"]:
        if self.combiner == "concat" and self.width % self.hashes:
            raise ValueError(f"A width of {self.width} cannot be shared among {self.hashes} hashes.")
        columns = {"sum": self.width, "concat": self.width // self.hashes, "weighted": self.width + self.hashes}
        return self.param("table", nn.initializers.normal(INITIAL_SCALE), (self.buckets, columns[self.combiner]))

    def combine(self, rows: Float[Array, "*shape k columns"]) -> Float[Array, "*shape width"]:
        """Returns the embedding that an id's k table rows make."""
        if self.combiner == "concat":
            return rows.reshape(*rows.shape[:-2], self.width)
        if self.combiner == "weighted":
            weights = 1 + rows[..., self.width :].sum(axis=-2)
            rows = weights[..., None] * rows[..., : self.width]
        return functools.reduce(jnp.add, jnp.unstack(rows, axis=-2))  # on a CPU, faster than a sum over that axis


def _split_ids(given: Integer[ArrayLike, "..."]) -> UInt32[Array, "... 2"]:
    """Returns each id's low and high half. An id is the same in every integer type that holds it."""
    ids = given if isinstance(given, jax.Array) else np.asarray(given)  # JAX would cut NumPy's integers to 32 bits
    if not np.issubdtype(ids.dtype, np.integer):
        raise TypeError(f"Ids must be integers, and these are {ids.dtype}.")
    if ids.dtype == np.uint32:
        if ids.shape[-1:] != (2,):
            raise ValueError(
                f"Ids of type uint32 are pairs of halves, and these have the shape {ids.shape}. "
                "For plain ids, pass `ids.astype('int32')`."
            )
        return jnp.asarray(ids)
    sign_extension = -(ids < 0).astype(np.int32)
    high = ids >> 32 if ids.dtype.itemsize == 8 else sign_extension
    return jnp.stack([ids.astype(np.uint32), high.astype(np.uint32)], axis=-1)


class VocabularyEmbed(nn.Module):
    """The baseline: each known id has a row to itself, and all others share row 0. The host looks the rows up."""

    rows: int
    width: int

    def look_up(self, ids: UInt32[Array, "*shape 2"]) -> Float[Array, "*shape 1 width"]:
        return jnp.take(self.get_table(), _find_vocabulary_rows(ids, self.rows), axis=0, mode="clip")

    @nn.compact
    def get_table(self) -> Float[Any, "rows width"]:
        return self.param("table", nn.initializers.normal(INITIAL_SCALE), (self.rows, self.width))

    def combine(self, rows: Float[Array, "*shape 1 width"]) -> Float[Array, "*shape width"]:
        return rows[..., 0, :]


def find_concatenated_rows(
    ids: UInt32[Any, "F *shape 2"], sizes: Sequence[int], config: EmbeddingConfig
) -> Int[Array, "F *shape k"]:
    """Returns the row numbers that F fields' ids pick in the concatenation of their tables, which have these sizes."""
    buckets = np.expand_dims(np.array(sizes, np.uint32), tuple(range(1, ids.ndim)))
    offsets = (buckets.cumsum(axis=0) - buckets).astype(np.int32)
    if config.vocabulary:
        return offsets + _find_vocabulary_rows(ids, buckets)
    return offsets + hash_buckets(ids, buckets, config.hashes)


def _find_vocabulary_rows(ids: UInt32[ArrayLike, "*shape 2"], rows: int | np.ndarray) -> Int[Array, "*shape 1"]:
    """With a vocabulary, the host has put each id's row number into its low half."""
    return jnp.minimum(jnp.asarray(ids)[..., :1], rows - 1).astype(jnp.int32)


def hash_buckets(ids: UInt32[ArrayLike, "*shape 2"], buckets: int | np.ndarray, hashes: int) -> Int[Array, "*shape k"]:
    """Returns the row numbers that each id picks. Saved tables depend on this function: it must never change."""
    low, high = jnp.moveaxis(jnp.asarray(ids), -1, 0)
    seeds = (0x9E3779B9 * np.arange(1, hashes + 1)).astype(np.uint32)
    seeds = np.expand_dims(seeds, tuple(range(low.ndim)))
    mixed = mix_bits(mix_bits(low[..., None] + seeds) ^ high[..., None])
    return (mixed % np.uint32(buckets)).astype(jnp.int32)


def mix_bits(x: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """MurmurHash3's finaliser: each input bit flips about half of the output bits."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
