"""Attention over padded tokens. Whatever the padding holds, it reaches no output and no gradient.

In the einsums, b is the row, n a token, l a latent and h a head. d and e are the model's width, and c a head's.
"""

import dataclasses
from typing import Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from hetero_mmoe.model import quadratic
from hetero_mmoe.model.cpu_layers import matmul
from hetero_mmoe.model.softmax import masked_softmax
from hetero_mmoe.registry import register_attention

_Gain = Float[Array, " D"] | None
"""The gain of the norm before a layer. Multiplying the layer's weights by it costs less than multiplying each token."""

_SHARPNESS = 1.5  # of the first queries and keys, so that one match can outweigh hundreds of other events


class _MultiHead(nn.Module):
    """What all kinds of attention have: heads, their projections, and a null slot for each."""

    heads: int = 2
    null_slot: bool = True
    dtype: DTypeLike = jnp.float32

    def make_projection(
        self, name: str, width: int, gain: _Gain = None, init: nn.initializers.Initializer | None = None
    ) -> Float[Array, "D H d"]:
        """Returns a parameter that projects a token to the heads, with the `gain` of its inputs folded in."""
        if width % self.heads:
            raise ValueError(f"A width of {width} cannot be shared among {self.heads} heads.")
        shape = (width, self.heads, width // self.heads)
        init = init or nn.initializers.normal(width**-0.5)
        projection = jnp.asarray(self.param(name, init, shape), self.dtype)
        return projection if gain is None else projection * gain[:, None, None].astype(self.dtype)

    def make_null_logits(self) -> Float[Array, " H"] | None:
        return jnp.asarray(self.param("null", nn.initializers.ones, (self.heads,))) if self.null_slot else None

    def softmax_over_tokens(self, logits: Float[Array, "B H Q N"], mask: Bool[Array, "B N"]) -> Float[Array, "B H Q N"]:
        null = self.make_null_logits()
        return masked_softmax(logits, mask[:, None, None], None if null is None else null[None, :, None, None])

    def zero_padding(self, tokens: Float[Array, "B N D"], mask: Bool[Array, "B N"]) -> Float[Array, "B N D"]:
        """A weight of zero is not enough, since zero times a NaN in the padding is a NaN."""
        return jnp.where(mask[..., None], tokens, 0).astype(self.dtype)


class Attention(_MultiHead):
    """Lets tokens read each other: `(tokens, mask) -> tokens`. Its own fields are config keys, `model.KIND.FIELD`.

    Attributes:
        heads: The number of heads, which divides the width.
        null_slot: Whether each head has a learned slot that lets it attend to nothing.
        dtype: The type that it computes in.
        out_init: How the encoder asks the last projection to start, or None for at random. With zeros, a block
            begins as the identity.
    """

    out_init: nn.initializers.Initializer | None = dataclasses.field(default=None, kw_only=True)
    role: ClassVar = "attention"
    shared_keys: ClassVar[tuple[str, ...]] = ("heads", "null_slot", "dtype")

    def __call__(self, tokens: Float[Array, "B N D"], mask: Bool[Array, "B N"]) -> Float[Array, "B N D"]:
        """Returns what each token read. Those where `mask` is false are padding, and may hold any numbers."""
        raise NotImplementedError(f"{type(self).__name__} must define `__call__`.")


def attend_with_gain(
    layer: Attention, tokens: Float[Array, "B N D"], mask: Bool[Array, "B N"], gain: Float[Array, " D"]
) -> Float[Array, "B N D"]:
    """Returns `layer(tokens * gain, mask)`. Latent attention folds the gain into its weights instead."""
    if type(layer) is LatentAttention:  # not a subclass, whose `__call__` may do more
        return layer.attend_with_gain(tokens, mask, gain)
    scaled = (tokens * gain[None, None]).astype(tokens.dtype)
    return layer(scaled, mask).astype(tokens.dtype)


@register_attention("mla")
class LatentAttention(Attention):
    """MLA: L learned latents attend to the N tokens, then the tokens attend to the latents. O(N L).

        Z = latents + Attention(queries: latents, keys and values: X)
        Y = Attention(queries: X, keys and values: Z)

    No token is ever projected. Each projection is absorbed into the side of the latents, which
    gives the same result with four thin products for each token.

    Attributes:
        latents: L. The others are those of `Attention`.

    Example:
        >>> tokens, mask = jnp.ones((2, 100, 8)), jnp.ones((2, 100), bool)
        >>> LatentAttention(heads=2, latents=4).init_with_output(jax.random.key(0), tokens, mask)[0].shape
        (2, 100, 8)
    """

    latents: int = 8
    shared_keys: ClassVar = (*Attention.shared_keys, "latents")

    def __call__(self, tokens: Float[Array, "B N D"], mask: Bool[Array, "B N"]) -> Float[Array, "B N D"]:
        return self.attend_with_gain(tokens, mask, None)

    @nn.compact
    def attend_with_gain(
        self, tokens: Float[Array, "B N D"], mask: Bool[Array, "B N"], gain: _Gain
    ) -> Float[Array, "B N D"]:
        """Returns what the call does for `tokens * gain`."""
        rows, _, width = tokens.shape
        tokens = self.zero_padding(tokens, mask)
        scale = (width // self.heads) ** -0.5
        latents = self.param("latents", nn.initializers.normal(1.0), (self.latents, width)).astype(self.dtype)

        # The latents attend to the tokens.
        query = self.make_projection("query", width)
        key = self.make_projection("key", width, gain)
        value = self.make_projection("value", width, gain)
        out = self.make_projection("out", width)
        absorbed_queries = scale * jnp.einsum("le,ehc,dhc->hld", latents, query, key)
        absorbed_queries = jnp.broadcast_to(absorbed_queries, (rows, *absorbed_queries.shape))
        weights = self.softmax_over_tokens(_dot_with_tokens(absorbed_queries, tokens), mask)
        pooled = (_merge_heads(weights) @ tokens).reshape(absorbed_queries.shape)
        z = latents[None] + jnp.einsum("bhld,dhc,ehc->ble", pooled, value, out)

        # The tokens attend to the latents.
        query = self.make_projection("back_query", width, gain)
        key = self.make_projection("back_key", width)
        value = self.make_projection("back_value", width)
        out = self.make_projection("back_out", width, init=self.out_init)
        absorbed_keys = scale * jnp.einsum("ble,ehc,dhc->bhld", z, key, query)
        absorbed_values = jnp.einsum("ble,ehc,dhc->bhld", z, value, out)
        weights = nn.softmax(_dot_with_tokens(absorbed_keys, tokens), axis=2)
        return matmul(_merge_heads(weights).mT, _merge_heads(absorbed_values))


def _dot_with_tokens(vectors: Float[Array, "B H L D"], tokens: Float[Array, "B N D"]) -> Float[Array, "B H L N"]:
    return jnp.einsum("bqd,bnd->bqn", _merge_heads(vectors), tokens).reshape(*vectors.shape[:3], -1)


def _merge_heads(x: Float[Array, "B H L C"]) -> Float[Array, "B HL C"]:
    """Merges the axes of heads and latents. With three axes, a product's gradients need no transposed copies."""
    return x.reshape(len(x), -1, x.shape[-1])


@register_attention("mha")
class SelfAttention(Attention):
    """MHA: every token attends to every token. O(N^2).

    Attributes:
        kv_rank: If given, keys and values are projected from a compression of each token to that rank, as in
            DeepSeek's method that is also called MLA. That saves memory in a cache, and stays O(N^2).

    Example:
        >>> tokens, mask = jnp.ones((2, 10, 8)), jnp.ones((2, 10), bool)
        >>> SelfAttention(heads=2).init_with_output(jax.random.key(0), tokens, mask)[0].shape
        (2, 10, 8)
    """

    kv_rank: int | None = None
    supplied: ClassVar = ("kv_rank",)  # a config sets it through `LowRankAttention`

    @nn.compact
    def __call__(self, tokens: Float[Array, "B N D"], mask: Bool[Array, "B N"]) -> Float[Array, "B N D"]:
        tokens = self.zero_padding(tokens, mask)
        width = tokens.shape[-1]
        head_width = width // self.heads
        query = self.make_projection("query", width)
        out = self.make_projection("out", width, init=self.out_init)

        compressed = tokens
        if self.kv_rank is not None:
            compressed = nn.Dense(self.kv_rank, use_bias=False, dtype=self.dtype, name="compress")(tokens)
        to_heads: dict[str, Any] = {"features": (self.heads, head_width), "use_bias": False, "dtype": self.dtype}
        keys = nn.DenseGeneral(**to_heads, name="key")(compressed)
        values = nn.DenseGeneral(**to_heads, name="value")(compressed)
        queries = jnp.einsum("bnd,dhc->bnhc", tokens, query) * head_width**-0.5

        attended = quadratic.attend(queries, keys, values, mask, self.make_null_logits())
        return jnp.einsum("bnhc,dhc->bnd", attended, out)


@register_attention("mha_lowrank")
class LowRankAttention(SelfAttention):
    """`SelfAttention` with the rank of `model.kv_rank`."""

    shared_keys: ClassVar = (*Attention.shared_keys, "kv_rank")


class TargetAttention(_MultiHead):
    """One query, the candidate, attends to the tokens. Projections are absorbed as in `LatentAttention`.

    Attributes:
        heads, null_slot, dtype: As for `Attention`.
        starts_as_dot_product: Whether the projections start as the identity. The weights then follow the dot products
            of the target with the tokens, so a token that equals the target is found from the first step.

    Example:
        >>> inputs = jnp.ones((2, 8)), jnp.ones((2, 10, 8)), jnp.ones((2, 10), bool)
        >>> (read, weights), _ = TargetAttention(heads=4).init_with_output(jax.random.key(0), *inputs)
        >>> read.shape, weights.shape
        ((2, 8), (2, 4, 10))
    """

    starts_as_dot_product: bool = False

    def __call__(
        self, target: Float[Array, "B D"], tokens: Float[Array, "B N D"], mask: Bool[Array, "B N"]
    ) -> tuple[Float[Array, "B D"], Float[Array, "B H N"]]:
        """Returns what was read, and the weight of each token."""
        return self.attend_with_gain(target, tokens, mask, None)

    @nn.compact
    def attend_with_gain(
        self, target: Float[Array, "B D"], tokens: Float[Array, "B N D"], mask: Bool[Array, "B N"], gain: _Gain
    ) -> tuple[Float[Array, "B D"], Float[Array, "B H N"]]:
        """Returns what the call does for `tokens * gain`."""
        tokens = self.zero_padding(tokens, mask)
        width = tokens.shape[-1]
        logit_init = make_identity_init(_SHARPNESS) if self.starts_as_dot_product else None
        value_init = make_identity_init(1.0) if self.starts_as_dot_product else None
        query = self.make_projection("query", width, init=logit_init)
        key = self.make_projection("key", width, gain, logit_init)
        value = self.make_projection("value", width, gain, value_init)
        out = self.make_projection("out", width, init=value_init)

        queries = jnp.einsum("be,ehc->bhc", target.astype(self.dtype), query) * (width // self.heads) ** -0.5
        absorbed_queries = jnp.einsum("bhc,dhc->bhd", queries, key)
        logits = jnp.einsum("bhd,bnd->bhn", absorbed_queries, tokens)
        weights = self.softmax_over_tokens(logits[:, :, None], mask)[:, :, 0]
        pooled = jnp.einsum("bhn,bnd->bhd", weights, tokens)
        values = jnp.einsum("bhd,dhc->bhc", pooled, value)
        return jnp.einsum("bhc,ehc->be", values, out), weights


def make_identity_init(scale: float) -> Any:
    """Returns an initializer that gives each head its own slice of a token, times `scale`."""

    def init(key: Array, shape: tuple[int, ...], dtype: DTypeLike = jnp.float32) -> Float[Array, "D H d"]:
        return scale * jnp.eye(shape[0], dtype=dtype).reshape(shape)

    return init
