"""Attention over padded tokens. Whatever the padding holds, it reaches no output and no gradient."""

from typing import Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from hetero_mmoe.model import quadratic
from hetero_mmoe.model.cpu_layers import product
from hetero_mmoe.model.softmax import masked_softmax
from hetero_mmoe.registry import register_attention

_Gain = Float[Array, " D"] | None
"""Multiplies every token. It is that of the norm before a layer, which costs less on the layer's weights."""


def _gained(gain: _Gain, *projections: Float[Array, "D H d"]) -> list[Float[Array, "D H d"]]:
    return [p if gain is None else p * gain[:, None, None].astype(p.dtype) for p in projections]


class _Heads(nn.Module):
    """What all kinds of attention have: heads, their projections, and a null slot for each."""

    heads: int = 2
    null_slot: bool = True
    dtype: DTypeLike = jnp.float32

    def projections(self, width: int, *names: str) -> list[Float[Array, "D H d"]]:
        if width % self.heads:
            raise ValueError(f"A width of {width} cannot be shared among {self.heads} heads.")
        shape = (width, self.heads, width // self.heads)
        return [jnp.asarray(self.param(name, nn.initializers.normal(width**-0.5), shape), self.dtype) for name in names]

    def weights(self, logits: Float[Array, "B H Q N"], mask: Bool[Array, "B N"]) -> Float[Array, "B H Q N"]:
        null = self.null()
        return masked_softmax(logits, mask[:, None, None], None if null is None else null[None, :, None, None])

    def null(self) -> Float[Array, " H"] | None:
        return jnp.asarray(self.param("null", nn.initializers.ones, (self.heads,))) if self.null_slot else None

    def unpadded(self, tokens: Float[Array, "B N D"], mask: Bool[Array, "B N"]) -> Float[Array, "B N D"]:
        return jnp.where(mask[..., None], tokens, 0).astype(self.dtype)


class Attention(_Heads):
    """Lets tokens read each other: `(tokens, mask) -> tokens`. Its own fields are config keys, `model.KIND.FIELD`.

    Attributes:
        heads: The number of heads, which divides the width.
        null_slot: Whether each head has a learned slot that lets it attend to nothing.
        dtype: The type that it computes in.
    """

    role: ClassVar = "attention"
    shared_keys: ClassVar[tuple[str, ...]] = ("heads", "null_slot", "dtype")

    def __call__(self, tokens: Float[Array, "B N D"], mask: Bool[Array, "B N"]) -> Float[Array, "B N D"]:
        """Returns what each token read. Those where `mask` is false are padding, and may hold any numbers."""
        raise NotImplementedError


def attend_with_gain(
    layer: Attention, unit: Float[Array, "B N D"], mask: Bool[Array, "B N"], gain: Float[Array, " D"]
) -> Float[Array, "B N D"]:
    """Returns `layer(unit * gain, mask)`. Latent attention folds the norm's gain into its weights instead."""
    if type(layer) is LatentAttention:
        return layer._folded(unit, mask, gain)
    return layer((unit * gain[None, None]).astype(unit.dtype), mask).astype(unit.dtype)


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
        return self._folded(tokens, mask, None)

    @nn.compact
    def _folded(self, tokens: Float[Array, "B N D"], mask: Bool[Array, "B N"], gain: _Gain) -> Float[Array, "B N D"]:
        x, width = self.unpadded(tokens, mask), tokens.shape[-1]
        scale = (width // self.heads) ** -0.5
        latents = self.param("latents", nn.initializers.normal(1.0), (self.latents, width)).astype(self.dtype)

        query, key, value, out = self.projections(width, "query", "key", "value", "out")
        key, value = _gained(gain, key, value)
        probes = scale * jnp.einsum("le,ehc,dhc->hld", latents, query, key)
        weights = self.weights(_scores(jnp.broadcast_to(probes, (len(x), *probes.shape)), x), mask)
        pooled = (_flat(weights) @ x).reshape(len(x), *probes.shape)
        z = latents[None] + jnp.einsum("bhld,dhc,ehc->ble", pooled, value, out)

        query, key, value, out = self.projections(width, "back_query", "back_key", "back_value", "back_out")
        (query,) = _gained(gain, query)
        probes = scale * jnp.einsum("ble,ehc,dhc->bhld", z, key, query)
        weights = nn.softmax(_scores(probes, x), axis=2)
        return product(_flat(weights).mT, _flat(jnp.einsum("ble,ehc,dhc->bhld", z, value, out)))


def _scores(probes: Float[Array, "B H L D"], tokens: Float[Array, "B N D"]) -> Float[Array, "B H L N"]:
    return jnp.einsum("bqd,bnd->bqn", _flat(probes), tokens).reshape(*probes.shape[:3], -1)


def _flat(x: Float[Array, "B H L C"]) -> Float[Array, "B HL C"]:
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
    supplied: ClassVar = ("kv_rank",)  # the config sets it through `LowRankAttention`

    @nn.compact
    def __call__(self, tokens: Float[Array, "B N D"], mask: Bool[Array, "B N"]) -> Float[Array, "B N D"]:
        x, width = self.unpadded(tokens, mask), tokens.shape[-1]
        query, out = self.projections(width, "query", "out")
        source = x
        if self.kv_rank is not None:
            source = nn.Dense(self.kv_rank, use_bias=False, dtype=self.dtype, name="compress")(x)
        project: dict[str, Any] = {"features": query.shape[1:], "use_bias": False, "dtype": self.dtype}
        keys, values = (nn.DenseGeneral(**project, name=name)(source) for name in ("key", "value"))
        queries = jnp.einsum("bnd,dhc->bnhc", x, query) * query.shape[-1] ** -0.5
        return jnp.einsum("bnhc,dhc->bnd", quadratic.attend(queries, keys, values, mask, self.null()), out)


@register_attention("mha_lowrank")
class LowRankAttention(SelfAttention):
    """`SelfAttention` with the rank of `model.kv_rank`."""

    shared_keys: ClassVar = (*Attention.shared_keys, "kv_rank")


class TargetAttention(_Heads):
    """One query, the candidate, attends to the tokens. Projections are absorbed as in `LatentAttention`.

    Attributes:
        heads, null_slot, dtype: As for `Attention`.

    Example:
        >>> inputs = jnp.ones((2, 8)), jnp.ones((2, 10, 8)), jnp.ones((2, 10), bool)
        >>> (read, weights), _ = TargetAttention(heads=4).init_with_output(jax.random.key(0), *inputs)
        >>> read.shape, weights.shape
        ((2, 8), (2, 4, 10))
    """

    def __call__(
        self, target: Float[Array, "B D"], tokens: Float[Array, "B N D"], mask: Bool[Array, "B N"]
    ) -> tuple[Float[Array, "B D"], Float[Array, "B H N"]]:
        """Returns what was read, and the weight of each token."""
        return self.attend_with_gain(target, tokens, mask, None)

    @nn.compact
    def attend_with_gain(
        self, target: Float[Array, "B D"], tokens: Float[Array, "B N D"], mask: Bool[Array, "B N"], gain: _Gain
    ) -> tuple[Float[Array, "B D"], Float[Array, "B H N"]]:
        """Returns what the call does for `tokens * gain`, with a `Norm`'s gain folded into the weights."""
        x = self.unpadded(tokens, mask)
        query, key, value, out = self.projections(tokens.shape[-1], "query", "key", "value", "out")
        key, value = _gained(gain, key, value)
        queries = jnp.einsum("be,ehc->bhc", target.astype(self.dtype), query) * query.shape[-1] ** -0.5
        probes = jnp.einsum("bhc,dhc->bhd", queries, key)
        weights = self.weights(jnp.einsum("bhd,bnd->bhn", probes, x)[:, :, None], mask)[:, :, 0]
        pooled = jnp.einsum("bhn,bnd->bhd", weights, x)
        return jnp.einsum("bhc,ehc->be", jnp.einsum("bhd,dhc->bhc", pooled, value), out), weights
