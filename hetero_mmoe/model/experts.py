"""The kinds of expert. A new kind is one registered subclass of `Expert`."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from hetero_mmoe.config import ModelConfig
from hetero_mmoe.errors import InputError, suggest

# Tables may start at zero. With zero biases too, no gradient would pass a ReLU or a norm.
INITIAL_BIAS = nn.initializers.normal(0.02)


class Expert(nn.Module):
    """Maps F field vectors to features of any width. It computes in the type of its input."""

    @classmethod
    def from_config(cls, config: ModelConfig) -> "Expert":
        """Override this if the expert has settings in the config."""
        return cls()

    def __call__(self, fields: Float[Array, "B F D"]) -> Float[Array, "B features"]:
        raise NotImplementedError


_KINDS: dict[str, type[Expert]] = {}
_FILES: dict[str, Path] = {}
_Kind = TypeVar("_Kind", bound=type[Expert])


def register_expert(name: str) -> Callable[[_Kind], _Kind]:
    """A class decorator that makes `name` a valid item of `model.experts`."""

    def register(kind: _Kind) -> _Kind:
        _KINDS[name] = kind
        if file := getattr(sys.modules.get(kind.__module__), "__file__", None):  # a config's module is soon gone
            _FILES[name] = Path(file).resolve()
        return kind

    return register


def expert_kind(name: str) -> type[Expert]:
    if name not in _KINDS:
        raise InputError(
            f"Config key model.experts or model.ple.own lists {name!r}, which is no kind of expert. "
            f"{suggest(name, _KINDS)} One of your own must be imported first: see docs/contributing.md."
        )
    return _KINDS[name]


def expert_files() -> list[Path]:
    """Those that define the registered kinds, in the order of the kinds' names."""
    return [file for _, file in sorted(_FILES.items()) if file.is_file()]


@register_expert("mlp")
class Mlp(Expert):
    """x' = relu(W x + b), from the concatenated fields."""

    hidden: tuple[int, ...] = (128,)

    @classmethod
    def from_config(cls, config: ModelConfig) -> Expert:
        return cls(config.mlp.hidden)

    @nn.compact
    def __call__(self, fields: Float[Array, "B F D"]) -> Float[Array, "B features"]:
        x = fields.reshape(len(fields), -1)
        for depth, size in enumerate(self.hidden):
            x = nn.relu(nn.Dense(size, dtype=x.dtype, bias_init=INITIAL_BIAS, name=f"layer_{depth}")(x))
        return x


@register_expert("dcn")
class Dcn(Expert):
    """DCN-v2's cross network: x' = x0 * (W x + b) + x. W is full if `rank` is 0, else U V of that rank."""

    layers: int = 2
    rank: int = 0

    @classmethod
    def from_config(cls, config: ModelConfig) -> Expert:
        return cls(config.dcn.layers, config.dcn.rank)

    @nn.compact
    def __call__(self, fields: Float[Array, "B F D"]) -> Float[Array, "B features"]:
        x = x0 = fields.reshape(len(fields), -1)
        for depth in range(self.layers):
            low = nn.Dense(self.rank, False, x.dtype, name=f"reduce_{depth}")(x) if self.rank else x
            x = x0 * nn.Dense(x0.shape[-1], dtype=x.dtype, name=f"cross_{depth}")(low) + x
        return x


@register_expert("cin")
class Cin(Expert):
    """xDeepFM's compressed interaction network: X'[h] = sum_ij W[h, i, j] (X[i] * X0[j]).

    Each map is summed over its width, and the sums of all layers are concatenated.
    """

    maps: tuple[int, ...] = (8, 8)

    @classmethod
    def from_config(cls, config: ModelConfig) -> Expert:
        return cls(config.cin.maps)

    @nn.compact
    def __call__(self, fields: Float[Array, "B F D"]) -> Float[Array, "B features"]:
        x, sums = fields, []
        for depth, size in enumerate(self.maps):
            pairs = (x.shape[1], fields.shape[1])
            initial = nn.initializers.normal((pairs[0] * pairs[1]) ** -0.5)
            kernel = self.param(f"kernel_{depth}", initial, (size, *pairs)).astype(x.dtype)
            # Summing over the width first needs only inner products, so the last maps are never formed.
            sums.append(jnp.einsum("bij,hij->bh", jnp.einsum("bid,bjd->bij", x, fields), kernel))
            if depth + 1 < len(self.maps):
                x = (jnp.einsum("hij,bid->bhjd", kernel, x) * fields[:, None]).sum(axis=2)
        return jnp.concatenate(sums, axis=-1)
