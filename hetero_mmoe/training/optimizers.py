"""The learning-rate schedule, and the optimizers of all parameters but the large tables."""

import dataclasses
import math
import re
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from hetero_mmoe.config import Range, TrainConfig
from hetero_mmoe.devices.placement import format_path
from hetero_mmoe.model.kinds import build
from hetero_mmoe.registry import register_optimizer
from hetero_mmoe.training.random_keys import unwrap_keys, wrap_keys
from hetero_mmoe.training.state import ParamTree

_NOT_DECAYED = ("bias", "scale", "null")
# What Muon leaves to AdamW: the modules at either end of the model, and the names of parameters that list vectors.
_INPUT_LAYERS = re.compile(r"(.*/)?(field_\d+|levels_\d+|counts|aggregates|recency|matches)/")
_OUTPUT_HEADS = re.compile(r"fm/|mixture/(logit_\d+|\w*gate)/")
_VECTOR_LISTS = (*_NOT_DECAYED, "table", "embedding", "positions", "latents", "decay", "relations")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Optimizer:
    """The base of what `train.optimizer` names. A subclass's fields become the config keys `train.NAME.FIELD`.

    It is given the model's own tree of parameters, without the large tables, and gradients that are already clipped.

    Attributes:
        total_steps: The length of the run, for a schedule of your own. It may be a traced array.

    Example:
        >>> class Lion(Optimizer):
        ...     b1: float = 0.9
        ...
        ...     def build(self, learning_rate, weight_decay):
        ...         return optax.lion(learning_rate, self.b1, weight_decay=weight_decay, mask=self.decay_mask)
        >>> Lion(b1=0.95).check_contract()
    """

    total_steps: Any = 1000
    role: ClassVar = "optimizer"
    shared_keys: ClassVar[tuple[str, ...]] = ()  # fields that take the value of the key `train.FIELD`

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls, frozen=True, kw_only=True)

    def build(self, learning_rate: optax.Schedule, weight_decay: float) -> optax.GradientTransformation:
        """Returns the transformation. Its updates are added to the parameters, and its state may be any pytree."""
        raise NotImplementedError(f"{type(self).__name__} needs a method build(learning_rate, weight_decay).")

    def read_eval_params(self, state: optax.OptState, params: ParamTree) -> ParamTree:
        """Returns the parameters to average and evaluate. A schedule-free optimizer has others than it trains."""
        return params

    @staticmethod
    def decay_mask(params: ParamTree) -> Any:
        """Returns, as a mask for optax, what AdamW decays: all but biases, norms' scales and `null` logits."""
        return jax.tree.map_with_path(lambda path, _: is_decayed(format_path(path)), params)

    def check_contract(self) -> None:
        """Raises an AssertionError that says which rule the optimizer breaks."""

        def require(is_kept: Any, rule: str) -> None:
            if not is_kept:
                raise AssertionError(f"{type(self).__name__} breaks the contract: {rule}.")

        def describe(tree: Any) -> Any:
            return jax.tree.map(lambda array: (jnp.shape(array), jnp.result_type(array)), tree)

        def compute_loss(params: ParamTree) -> jax.Array:
            return optax.tree.norm(params["used"], squared=True)

        @jax.jit
        def take_step(params: ParamTree, state: optax.OptState) -> tuple[ParamTree, optax.OptState]:
            loss, gradients = jax.value_and_grad(compute_loss)(params)
            updates, state = transformation.update(gradients, state, params, value=loss)
            require(describe(updates) == describe(params), "its updates must have the parameters' shapes and types")
            return optax.apply_updates(params, updates), state

        transformation = self.build(optax.constant_schedule(0.01), 0.01)
        is_transformation = hasattr(transformation, "init") and hasattr(transformation, "update")
        require(is_transformation, "`build` must return an optax transformation")
        transformation = optax.with_extra_args_support(transformation)

        random = np.random.default_rng(0)
        shapes = {"kernel": (4, 3), "bias": (3,), "query": (4, 2, 2)}
        layer = {name: jnp.asarray(random.normal(size=shape), jnp.float32) for name, shape in shapes.items()}
        first_params = {"used": layer, "unused": optax.tree.zeros_like(layer)}
        first_state = transformation.init(first_params)
        params = first_params
        state = first_state
        for _ in range(20):
            params, state = take_step(params, state)
            require(describe(state) == describe(first_state), "its state must keep its structure, shapes and types")
        require(np.isfinite(optax.tree.norm(params)), "its updates must be finite, also where a gradient is zero")
        require(compute_loss(params) < compute_loss(first_params), "adding its updates must lower the loss")


@register_optimizer("adamw")
class AdamW(Optimizer):
    """Adam with decoupled weight decay.

    Attributes:
        b1: The decay of the gradients' moving average.
        b2: The decay of the squared gradients' moving average.
    """

    b1: Annotated[float, Range(0, 0.99999)] = 0.9
    b2: Annotated[float, Range(0, 0.99999)] = 0.999

    def build(self, learning_rate: optax.Schedule, weight_decay: float) -> optax.GradientTransformation:
        return optax.adamw(learning_rate, self.b1, self.b2, weight_decay=weight_decay, mask=self.decay_mask)


@register_optimizer("muon")
class Muon(Optimizer):
    """Orthogonalised momentum for the hidden layers' matrices, and AdamW for embeddings, vectors and output heads.

    Attributes:
        momentum: The decay of the gradients' moving average.
        iterations: The number of Newton-Schulz iterations that orthogonalise the momentum.
        rms: The root mean square of a matrix's update, in learning rates. AdamW's is about 0.2, so one rate suits both.
    """

    momentum: Annotated[float, Range(0, 0.99999)] = 0.95
    iterations: Annotated[int, Range(1)] = 5
    rms: Annotated[float, Range(0)] = 0.2

    def build(self, learning_rate: optax.Schedule, weight_decay: float) -> optax.GradientTransformation:
        def find_all_axes(params: ParamTree) -> Any:
            return jax.tree.map_with_path(lambda path, x: self.find_matrix_axes(format_path(path), x.shape), params)

        def assign(params: ParamTree) -> Any:
            return jax.tree.map(lambda _, axes: "adamw" if axes is None else "muon", params, find_all_axes(params))

        muon = optax.contrib.muon(
            learning_rate,
            ns_steps=self.iterations,
            beta=self.momentum,
            weight_decay=weight_decay,
            muon_weight_dimension_numbers=find_all_axes,
            consistent_rms=self.rms,
        )
        # optax's Muon has an AdamW of its own for the other parameters, but that cannot spare biases from decay.
        return optax.partition({"muon": muon, "adamw": AdamW().build(learning_rate, weight_decay)}, assign)

    def find_matrix_axes(self, path: str, shape: tuple[int, ...]) -> optax.contrib.MuonDimensionNumbers | None:
        """Returns which axes are a hidden matrix's rows and which its columns, or None for any other parameter.

        A kernel such as (width, heads, head width) does not say which of its axes are inputs. It is cut where that
        gives the squarest matrix. Muon treats a matrix and its transpose alike.
        """
        name = path.rpartition("/")[2]
        if name in _VECTOR_LISTS or _INPUT_LAYERS.match(path) or _OUTPUT_HEADS.match(path):
            return None

        shorter_sides = {cut: min(math.prod(shape[:cut]), math.prod(shape[cut:])) for cut in range(1, len(shape))}
        if max(shorter_sides.values(), default=1) == 1:
            return None
        cut = max(shorter_sides, key=shorter_sides.__getitem__)
        axes = tuple(range(len(shape)))
        return optax.contrib.MuonDimensionNumbers(axes[:cut], axes[cut:])


def build_learning_rate_schedule(config: TrainConfig, total_steps: int | jax.Array) -> optax.Schedule:
    """Returns the share of the full learning rate at each step: a linear warm-up, then a cosine or a constant."""
    warmup_steps = config.warmup * total_steps

    def schedule(step: jax.typing.ArrayLike) -> jax.Array:
        warming_up = (step + 1) / (warmup_steps + 1)
        if config.schedule == "constant":
            return jnp.minimum(warming_up, 1.0)
        progress = jnp.clip((step - warmup_steps) / (total_steps - warmup_steps), 0, 1)
        return jnp.minimum(warming_up, (1 + jnp.cos(jnp.pi * progress)) / 2)

    return schedule


class ClippedOptimizer:
    """Clipping, followed by `train.optimizer`.

    An optimizer may keep a random key, and only plain arrays can go into a checkpoint. So keys are stored unwrapped.
    """

    def __init__(self, config: TrainConfig, total_steps: int | jax.Array) -> None:
        schedule = build_learning_rate_schedule(config, total_steps)
        self._optimizer: Optimizer = build("optimizer", config.optimizer, config, total_steps=total_steps)
        self._chain = optax.chain(
            optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity(),
            self._optimizer.build(lambda step: config.learning_rate * schedule(step), config.weight_decay),
        )

    def init(self, params: ParamTree) -> optax.OptState:
        return unwrap_keys(self._chain.init(params))

    def update(self, gradients: ParamTree, state: optax.OptState, params: ParamTree, **extra: Any) -> Any:
        updates, state = self._chain.update(gradients, wrap_keys(state), params, **extra)
        return updates, unwrap_keys(state)

    def read_eval_params(self, state: optax.OptState, params: ParamTree) -> ParamTree:
        _, state_after_clipping = wrap_keys(state)
        return self._optimizer.read_eval_params(state_after_clipping, params)


def uses_adamw(config: TrainConfig) -> bool:
    """A subclass does not count, since it may look at shapes."""
    return type(build("optimizer", config.optimizer, config)) is AdamW


def is_decayed(path: str) -> bool:
    return path.rpartition("/")[2] not in _NOT_DECAYED
