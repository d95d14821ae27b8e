"""The rules that can be checked while a model is traced: what a class returns, stores and sows."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from hetero_mmoe.config import ModelConfig
from hetero_mmoe.model.encoders.base import Encoder

ANY = None  # as the size of an axis


class BrokenRule(Exception):
    """`rule` goes on from "the class cannot be used:". `cls` is the class at fault, where that is known."""

    def __init__(self, rule: str, cls: type | None = None) -> None:
        super().__init__(rule)
        self.rule = rule
        self.cls = cls


@contextlib.contextmanager
def checking_shapes(config: ModelConfig, rows: int) -> Iterator[None]:
    """Inside this, each call of one of the user's classes is checked as it returns, on its real inputs."""
    classes = {kind.cls for kind in config.users_kinds}

    def check_call(method: Callable[..., Any], args: tuple, kwargs: dict[str, Any], context: Any) -> Any:
        result = method(*args, **kwargs)
        module = context.module
        if type(module) in classes and context.method_name in ("__call__", "read_state", "predict_by_expert"):
            inputs = (*args, *kwargs.values())
            rule = _check_variables(module, rows) or _check_result(module, context.method_name, inputs, result, config)
            if rule:
                raise BrokenRule(rule, type(module))
        return result

    with nn.intercept_methods(check_call):
        yield


@contextlib.contextmanager
def checking_layer_names() -> Iterator[None]:
    """Inside this, an encoder may not make like unnamed layers in both `update_state` and `read_state`.

    Flax numbers the layers afresh in each compact method, so those would share their weights without a word.
    """
    method_by_encoder: dict[tuple[str, ...], str] = {}  # the one that is running, by the encoder's path
    method_by_layer: dict[tuple[str, ...], str] = {}  # the one that first called the layer, by its path

    def check_call(method: Callable[..., Any], args: tuple, kwargs: dict[str, Any], context: Any) -> Any:
        module = context.module
        if module.scope is None:
            return method(*args, **kwargs)
        if context.method_name in ("update_state", "read_state"):
            method_by_encoder[module.path] = context.method_name
        running = method_by_encoder.get(module.path[:-1])
        is_unnamed = re.fullmatch(rf"{type(module).__name__}_\d+", module.name or "")
        if running and is_unnamed and method_by_layer.setdefault(module.path, running) != running:
            rule = f"`update_state` and `read_state` would share the layer {module.name}, so it must name its layers"
            raise BrokenRule(rule, type(module.parent))
        return method(*args, **kwargs)

    with nn.intercept_methods(check_call):
        yield


def _check_variables(module: nn.Module, rows: int) -> str | None:
    """Returns the rule that the module's variables break, if any."""
    others = sorted(set(module.variables) - {"params", "losses", "intermediates"})
    if others:
        advice = ". LayerNorm needs no running statistics" if "batch_stats" in others else ""
        return f"it must keep only `params`, and it has `{others[0]}`{advice}"
    if any(jnp.shape(loss) not in ((), (rows,)) for loss in jax.tree.leaves(module.variables.get("losses", {}))):
        return "an auxiliary loss must be a scalar, or have one value for each row, and not for each timeline"
    return None


def _check_result(module: Any, method_name: str, inputs: tuple, result: Any, config: ModelConfig) -> str | None:
    """Returns the rule that the result of a call breaks, if any."""
    match module.role:
        case "expert":
            is_right = _has_shape(result, len(inputs[0]), ANY)
            rule = "it must return [batch, features]"
        case "attention":
            is_right = _has_shape(result, *inputs[0].shape)
            rule = "it must return [batch, tokens, width], like its input"
        case "mixture" if method_name == "predict_by_expert":
            shape = (len(inputs[0]), module.tasks, len(inputs[1]))
            is_right = _is_pair(result, shape, shape) and result[1] is not None
            rule = "`predict_by_expert` must return the logits and the gates, each [batch, tasks, experts]"
        case "mixture":
            logits_shape = (len(inputs[0]), module.tasks)
            is_right = _is_pair(result, logits_shape, (*logits_shape, ANY))
            rule = "it must return the logits [batch, tasks], and the gates [batch, tasks, experts] or None"
        case _:
            rows, events = _count_rows_and_events(module, method_name, inputs)
            is_right = _is_pair(result, (rows, ANY, config.width), (rows, ANY, events))
            rule = "it must return the intent [batch, any, width], and the weights [batch, heads, events] or None"
    return None if is_right else rule


def _count_rows_and_events(encoder: Any, method_name: str, inputs: tuple) -> tuple[int, int | None]:
    """With a state, the weights may be of any number of events."""
    if method_name == "read_state":
        _, candidates = inputs
        return len(candidates.cutoff), ANY
    if isinstance(encoder, Encoder):
        return inputs[1].shape[:2]
    candidates, timelines, _ = inputs
    return len(candidates.cutoff), ANY if encoder.keeps_state else timelines.time.shape[1]


def _is_pair(result: Any, first_shape: tuple, second_shape: tuple) -> bool:
    """Returns whether the result is an array, and then an array or None."""
    if not isinstance(result, tuple) or len(result) != 2:
        return False
    first, second = result
    return _has_shape(first, *first_shape) and (second is None or _has_shape(second, *second_shape))


def _has_shape(array: Any, *sizes: int | None) -> bool:
    shape = getattr(array, "shape", ())
    return len(shape) == len(sizes) and all(size in (ANY, actual) for size, actual in zip(sizes, shape, strict=True))
