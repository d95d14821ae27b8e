"""The kinds of expert. A new kind is one registered subclass of `Expert`."""

from typing import Annotated, ClassVar, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from hetero_mmoe.config import NotEmpty, Range
from hetero_mmoe.model.cpu_layers import compute_inner_products, materialise
from hetero_mmoe.registry import register_expert

# Tables may start at zero. With zero biases too, no gradient would pass a ReLU or a norm.
INITIAL_BIAS = nn.initializers.normal(0.02)


class Expert(nn.Module):
    """Maps F field vectors to features of any width. It computes in the type of its input.

    A subclass's fields are its config keys, `model.KIND.FIELD`.
    """

    role: ClassVar = "expert"
    shared_keys: ClassVar[tuple[str, ...]] = ()  # fields that take the value of `model`'s key of that name instead

    def __call__(self, fields: Float[Array, "B F D"]) -> Float[Array, "B features"]:
        raise NotImplementedError(f"{type(self).__name__} must define `__call__`.")


@register_expert("mlp")
class Mlp(Expert):
    """x' = relu(W x + b), from the concatenated fields.

    Attributes:
        hidden: The width of each layer.
        activation: The activation. `prelu` learns each layer's slope below zero, and `leaky_relu` has 0.01 there.
        dropout: The rate of dropout after each layer, in training.

    Example:
        >>> Mlp(hidden=(16, 4)).init_with_output(jax.random.key(0), jnp.ones((2, 5, 8)))[0].shape
        (2, 4)
    """

    hidden: tuple[Annotated[int, Range(1)], ...] = (128,)
    activation: Literal["relu", "prelu", "leaky_relu"] = "relu"
    dropout: Annotated[float, Range(0, 0.9)] = 0.0

    @nn.compact
    def __call__(self, fields: Float[Array, "B F D"]) -> Float[Array, "B features"]:
        x = fields.reshape(fields.shape[0], -1)
        for depth, size in enumerate(self.hidden):
            x = nn.Dense(size, dtype=x.dtype, bias_init=INITIAL_BIAS, name=f"layer_{depth}")(x)
            if self.activation == "prelu":
                x = nn.PReLU(negative_slope_init=0.25, name=f"prelu_{depth}")(x)
            else:
                x = nn.relu(x) if self.activation == "relu" else nn.leaky_relu(x)
            if self.dropout and self.has_rng("dropout"):
                x = nn.Dropout(self.dropout, deterministic=False)(x)
        return x


class Dcn(Expert):
    """DCN-v2's cross network: x' = x0 * (W x + b) + x.

    Attributes:
        layers: The number of cross layers.
        rank: W is U V of this rank, or a full matrix if it is 0. That is this class's default, but
            `model.experts=dcn` builds the subclass `LowRankDcn`, whose default is 32.

    Example:
        >>> Dcn(rank=4).init_with_output(jax.random.key(0), jnp.ones((2, 5, 8)))[0].shape
        (2, 40)
    """

    layers: Annotated[int, Range(1)] = 2
    rank: Annotated[int, Range(0)] = 0

    @nn.compact
    def __call__(self, fields: Float[Array, "B F D"]) -> Float[Array, "B features"]:
        x0 = fields.reshape(fields.shape[0], -1)
        x = x0
        for depth in range(self.layers):
            reduced = x
            if self.rank:
                reduced = nn.Dense(self.rank, use_bias=False, dtype=x.dtype, name=f"reduce_{depth}")(x)
            x = x0 * nn.Dense(x0.shape[-1], dtype=x.dtype, name=f"cross_{depth}")(reduced) + x
        return x


@register_expert("dcn")
class LowRankDcn(Dcn):
    """The ranker's cross network. Its input is all the fields, so by default its matrices have a low rank.

    Attributes:
        rank: The rank of each cross layer's matrix. 0 is a full matrix.
    """

    rank: Annotated[int, Range(0)] = 32


@register_expert("cin")
class Cin(Expert):
    """xDeepFM's compressed interaction network: X'[h] = sum_ij W[h, i, j] (X[i] * X0[j]).

    Each map is summed over its width, and the sums of all layers are concatenated.

    Attributes:
        maps: The number of feature maps of each layer.

    Example:
        >>> Cin(maps=(6, 3)).init_with_output(jax.random.key(0), jnp.ones((2, 5, 8)))[0].shape
        (2, 9)
    """

    maps: Annotated[tuple[Annotated[int, Range(1)], ...], NotEmpty] = (8, 8)

    @nn.compact
    def __call__(self, fields: Float[Array, "B F D"]) -> Float[Array, "B features"]:
        kernels = []
        for depth, map_count in enumerate(self.maps):
            shape = (map_count, self.maps[depth - 1] if depth else fields.shape[1], fields.shape[1])
            initializer = nn.initializers.normal((shape[1] * shape[2]) ** -0.5)
            kernels.append(jnp.asarray(self.param(f"kernel_{depth}", initializer, shape), fields.dtype))
        inputs = [fields]  # of each layer
        for kernel in kernels[:-1]:
            inputs.append(_compute_next_maps(kernel, inputs[-1], fields))

        # Summing over the width first needs only inner products, so the last maps are never formed.
        # One product serves all layers, since a CPU is slow at a batch of tiny ones.
        inner_products = compute_inner_products(jnp.concatenate(inputs, axis=1), fields)
        by_layer = jnp.split(inner_products, np.cumsum([maps.shape[1] for maps in inputs[:-1]], dtype=int), axis=1)
        return jnp.concatenate([jnp.einsum("bij,hij->bh", *pair) for pair in zip(by_layer, kernels, strict=True)], 1)


def _compute_next_maps(
    kernel: Float[Array, "H I F"], maps: Float[Array, "B I D"], fields: Float[Array, "B F D"]
) -> Float[Array, "B H D"]:
    """Returns a CIN layer's maps. With the batch and the width as the last axis, no large array is transposed."""
    rows, _, width = fields.shape
    flat_fields = materialise(materialise(fields.swapaxes(0, 1)).reshape(-1, rows * width))
    if maps is fields:
        new_maps = _compute_quadratic_forms((kernel + kernel.mT) / 2, flat_fields)
    else:
        flat_maps = materialise(maps.swapaxes(0, 1)).reshape(-1, rows * width)
        new_maps = _sum_over_fields(_mix_maps(kernel, flat_maps), flat_fields)
    return new_maps.reshape(-1, rows, width).swapaxes(0, 1)


def _mix_maps(kernel: Float[Array, "H I F"], maps: Float[Array, "I N"]) -> Float[Array, "F H N"]:
    new_count, old_count, field_count = kernel.shape
    flat_kernel = kernel.transpose(2, 0, 1).reshape(field_count * new_count, old_count)
    return materialise((flat_kernel @ maps).reshape(field_count, new_count, -1))


def _sum_over_fields(mixed_maps: Float[Array, "F H N"], fields: Float[Array, "F N"]) -> Float[Array, "H N"]:
    return materialise((mixed_maps * fields[:, None]).sum(axis=0))


@jax.custom_jvp
def _compute_quadratic_forms(kernel: Float[Array, "H F F"], fields: Float[Array, "F N"]) -> Float[Array, "H N"]:
    """Returns x' W x for a symmetric W. Its gradient 2 W x is at hand from the forward pass, which saves a product."""
    return _sum_over_fields(_mix_maps(kernel, fields), fields)


@_compute_quadratic_forms.defjvp
def _differentiate_quadratic_forms(inputs: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    kernel, fields = inputs
    kernel_tangent, fields_tangent = tangents
    mixed_maps = _mix_maps(kernel, fields)
    by_kernel = _sum_over_fields(_mix_maps(kernel_tangent, fields), fields)
    return _sum_over_fields(mixed_maps, fields), by_kernel + _sum_over_fields(mixed_maps, 2 * fields_tangent)
