"""The layers that every token goes through, arranged so that their gradients are plain matrix products.

They compute what Flax's Dense and RMSNorm do. With those, a CPU spends much of a step on
transposing the tokens' gradients, and on summing them for the biases and the norms' gains.
"""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


class Norm(nn.Module):
    """RMSNorm in two parts: x / rms(x), and the gain, which the next layer folds into its weights."""

    @nn.compact
    def __call__(self, x: Float[Array, "*shape D"]) -> tuple[Float[Array, "*shape D"], Float[Array, " D"]]:
        gain = self.param("scale", nn.initializers.ones, x.shape[-1:])
        return divide_by_rms(x).astype(x.dtype), jnp.asarray(gain)


class Linear(nn.Module):
    """(x * gain) W + b, in the type of x."""

    features: int
    use_bias: bool = True
    kernel_init: nn.initializers.Initializer = nn.linear.default_kernel_init

    @nn.compact
    def __call__(self, x: Float[Array, "*shape D"], gain: Float[Array, " D"] | None = None) -> Float[Array, "*shape F"]:
        kernel = self.param("kernel", self.kernel_init, (x.shape[-1], self.features))
        if gain is not None:
            kernel = gain[:, None] * kernel
        rows = x.reshape(-1, x.shape[-1])
        y = matmul(rows, jnp.asarray(kernel, x.dtype))
        if self.use_bias:
            bias = self.param("bias", nn.initializers.zeros, (self.features,))
            # Added as a product with ones, so that its gradient is a product too, and not a sum over the rows.
            y += jnp.dot(jnp.ones_like(rows[:, :1]), bias[None].astype(x.dtype), precision="highest")
        return y.reshape(*x.shape[:-1], self.features)


def divide_by_rms(x: Float[Array, "*shape D"]) -> Float[Array, "*shape D"]:
    """Returns x / rms(x), in float32."""
    x32 = x.astype(jnp.float32)
    return x32 * jax.lax.rsqrt(jnp.square(x32).mean(axis=-1, keepdims=True) + 1e-6)


def matmul(rows: Float[Array, "*B N D"], kernel: Float[Array, "*B D F"]) -> Float[Array, "*B N F"]:
    """Returns a batched matrix product. The barrier keeps XLA from computing its gradient again, transposed."""
    return materialise(rows @ kernel)


@jax.custom_jvp
def compute_inner_products(left: Float[Array, "B I D"], right: Float[Array, "B J D"]) -> Float[Array, "B I J"]:
    """Returns left @ right.T. Its usual gradient has a transposed first factor, which is slow on a CPU."""
    return left @ right.mT


@compute_inner_products.defjvp
def _differentiate_inner_products(factors: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    left, right = factors
    left_tangent, right_tangent = tangents
    return left @ right.mT, left_tangent @ right.mT + materialise(right_tangent @ left.mT).mT


def apply_flat(function: Callable[[Array], Array], x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Applies an elementwise function. A CPU vectorises only the last axis, so a short one would waste most lanes."""
    return materialise(function(materialise(x.ravel()))).reshape(x.shape)


def materialise(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Makes XLA write out x and its gradient in this shape. A loop that is fused with a reshape is not vectorised."""
    return jax.lax.optimization_barrier(x)
