"""Losses for each impression and task. The caller weights and reduces them."""

import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from hetero_mmoe.batch import Targets, Task
from hetero_mmoe.tasks import conditions

__all__ = ["conditional_loss", "esmm_loss"]

Loss = Callable[[Float[Array, "B tasks"], Targets, tuple[Task, ...]], Float[Array, "B tasks"]]


def conditional_loss(
    logits: Float[Array, "B tasks"], targets: Targets, tasks: tuple[Task, ...]
) -> Float[Array, "B tasks"]:
    """Returns each task's own loss times the row's weight, where all that the task is given is positive."""
    _check_shapes(logits, targets)
    is_given = np.array([np.isin(range(len(tasks)), conditions(tasks, task.name)) for task in tasks])
    defined = ((targets.labels > 0)[:, None] | ~is_given[None]).all(axis=2)
    losses = Task.loss(tasks[0], logits, targets.labels)  # all binary tasks at once
    for i, task in enumerate(tasks):
        if type(task).loss is not Task.loss:
            losses = losses.at[:, i].set(task.loss(logits[:, i], targets.labels[:, i]))
    return jnp.where(defined & targets.final, losses, 0) * targets.weight[:, None]


def esmm_loss(logits: Float[Array, "B tasks"], targets: Targets, tasks: tuple[Task, ...]) -> Float[Array, "B tasks"]:
    """Cross entropy, times the row's weight, of the product of probabilities on every impression.

    For an order given a click, the outcome is "clicked and ordered", and its probability pCTR * pCTO.
    An amount keeps its conditional loss.
    """
    _check_shapes(logits, targets)
    losses = []
    for i, task in enumerate(tasks):
        chain = [*conditions(tasks, task.name), i]
        if not task.is_binary:
            losses.append(_all_positive(targets, chain[:-1]) * task.loss(logits[:, i], targets.labels[:, i]))
            continue
        passes, fails = jax.nn.log_sigmoid(logits[:, chain]), jax.nn.log_sigmoid(-logits[:, chain])
        # 1 - product is the sum over the link that fails first, which loses no precision.
        log_no = jax.nn.logsumexp(jnp.cumsum(passes, axis=1) - passes + fails, axis=1)
        losses.append(-jnp.where(_all_positive(targets, chain), passes.sum(axis=1), log_no))
    return jnp.where(targets.final, jnp.stack(losses, axis=1), 0) * targets.weight[:, None]


LOSSES: dict[str, Loss] = {"conditional": conditional_loss, "esmm": esmm_loss}
"""By the values of `train.loss`."""


def expert_correlation(outputs: Float[Array, "B E W"], is_real: Bool[Array, " B"]) -> Float[Array, ""]:
    """The mean squared correlation, over the real rows, between a feature of one expert and a feature of another.

    The products of a row with itself are left out. With them, unrelated features would score 1 / rows.
    """
    (_, experts, width), rows, mask = outputs.shape, is_real.sum(), is_real[:, None, None]
    outputs = jnp.where(mask, outputs.astype(jnp.float32), 0)
    centred = jnp.where(mask, outputs - outputs.sum(axis=0, keepdims=True) / rows.clip(min=1), 0)
    scaled = centred * jax.lax.rsqrt((centred**2).sum(axis=0, keepdims=True) + 1e-3)
    lengths, total = (scaled**2).sum(axis=2), jnp.float32(0)
    for one, other in itertools.combinations(range(experts), 2):
        total += ((scaled[:, one].T @ scaled[:, other]) ** 2).sum() - lengths[:, one] @ lengths[:, other]
    return total / (max(math.comb(experts, 2), 1) * width**2)


def _all_positive(targets: Targets, positions: list[int]) -> Array:
    return (targets.labels[:, positions] > 0).all(axis=1)


def _check_shapes(logits: Float[Array, "B tasks"], targets: Targets) -> None:
    if logits.shape != targets.labels.shape:
        raise ValueError(f"Logits of shape {logits.shape} do not fit labels of shape {targets.labels.shape}.")
