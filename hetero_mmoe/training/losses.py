"""The losses that `train.loss` names. Each gives a value for every row and task, which the caller sums."""

import dataclasses
from typing import Annotated, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from hetero_mmoe.batch import Targets, Task
from hetero_mmoe.config import Range, TrainConfig
from hetero_mmoe.model.kinds import build
from hetero_mmoe.registry import register_loss
from hetero_mmoe.tasks import list_conditions
from hetero_mmoe.training.loss_contract import find_broken_rule, find_dependence_on_other_rows

__all__ = ["conditional_loss", "esmm_loss", "listwise_loss"]

Logits = Float[Array, "B tasks"]
RowLosses = Float[Array, "B tasks"]


def conditional_loss(logits: Logits, targets: Targets, tasks: tuple[Task, ...]) -> RowLosses:
    """Returns each task's own loss times the row's weight, or 0 where the row has no label for the task.

    A task that is `given` another has a label only where that one is positive: an order's loss counts only on clicks.
    """
    _check_shapes(logits, targets)
    # This is `Task.loss` for all columns at once. Those of tasks with another loss are then replaced.
    losses = optax.sigmoid_binary_cross_entropy(logits, targets.labels)
    for index, task in enumerate(tasks):
        if type(task).loss is not Task.loss:
            losses = losses.at[:, index].set(task.loss(logits[:, index], targets.labels[:, index]))
    return jnp.where(_is_labelled(targets, tasks), losses, 0) * targets.weight[:, None]


def esmm_loss(logits: Logits, targets: Targets, tasks: tuple[Task, ...]) -> RowLosses:
    """Returns the cross entropy, times the row's weight, of the product of probabilities on every impression.

    For an order given a click, the outcome is "clicked and ordered", and its probability pCTR * pCTO.
    An amount keeps its conditional loss.
    """
    _check_shapes(logits, targets)
    losses = []
    for index, task in enumerate(tasks):
        given = list_conditions(tasks, task.name)
        if not task.is_binary:
            losses.append(_are_all_positive(targets, given) * task.loss(logits[:, index], targets.labels[:, index]))
            continue
        chain = [*given, index]
        log_passes = jax.nn.log_sigmoid(logits[:, chain])
        log_fails = jax.nn.log_sigmoid(-logits[:, chain])
        log_positive = log_passes.sum(axis=1)
        # 1 - product is the sum over the link that fails first, which loses no precision.
        log_negative = jax.nn.logsumexp(jnp.cumsum(log_passes, axis=1) - log_passes + log_fails, axis=1)
        losses.append(-jnp.where(_are_all_positive(targets, chain), log_positive, log_negative))
    return jnp.where(targets.final, jnp.stack(losses, axis=1), 0) * targets.weight[:, None]


def listwise_loss(logits: Logits, targets: Targets, tasks: tuple[Task, ...]) -> RowLosses:
    """Returns, for each positive row i, the cross entropy of a softmax over the rows j of its request:

        -w_i log(w_i p_i / sum_j w_j p_j),   with the rows' weights w and probabilities p = sigmoid(logit)

    The softmax is of log p and not of the logit, so the true probabilities minimise it however many rows are positive.
    So do their multiples: it needs a pointwise loss beside it, to fix the level. Only rows that have the task's label
    take part. An amount gets zeros.
    """
    _check_shapes(logits, targets)
    if targets.request is None:
        raise ValueError("A listwise loss needs `targets.request`. A Loss gets that if it sets reads_requests = True.")
    weight = targets.weight[:, None]
    is_binary = np.array([[task.is_binary for task in tasks]])
    takes_part = _is_labelled(targets, tasks) & (weight > 0) & is_binary
    scores = jax.nn.log_sigmoid(logits) + jnp.log(jnp.where(weight > 0, weight, 1))
    log_shares = _log_softmax_by_request(scores, takes_part, targets.request)
    return jnp.where(takes_part & (targets.labels > 0), -weight * log_shares, 0)


class Loss:
    """The base of what `train.loss` names. A subclass's fields become the config keys `train.NAME.FIELD`.

    Attributes:
        reads_requests: Whether the rows that were ranked together must arrive together, with `targets.request`.
        max_request_rows: A larger request is then cut into parts, which count as requests.

    Example:
        >>> class Focal(Loss):
        ...     gamma: float = 2.0
        ...
        ...     def __call__(self, logits, targets, tasks):
        ...         errors = jnp.abs(targets.labels - jax.nn.sigmoid(logits))
        ...         return errors**self.gamma * conditional_loss(logits, targets, tasks)
        >>> Focal(gamma=3).check_contract()
    """

    role: ClassVar = "loss"
    shared_keys: ClassVar[tuple[str, ...]] = ()  # fields that take the value of the key `train.FIELD`
    reads_requests: bool = False
    max_request_rows: int = 128

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls, frozen=True, kw_only=True)

    def __call__(self, logits: Logits, targets: Targets, tasks: tuple[Task, ...]) -> RowLosses:
        """Returns each row's loss for each task. It must be 0 where the row's weight is, or its label is not final."""
        raise NotImplementedError(f"{type(self).__name__} needs a method __call__(logits, targets, tasks).")

    def check_contract(self) -> None:
        """Raises an AssertionError that says which rule the loss breaks, on a click and an order given the click."""
        tasks = (Task("click"), Task("order", given="click"))
        broken_rule = find_broken_rule(self, tasks) or find_dependence_on_other_rows(self, tasks)
        if broken_rule:
            raise AssertionError(f"{type(self).__name__} breaks the contract: {broken_rule}.")


@register_loss("conditional")
class Conditional(Loss):
    def __call__(self, logits: Logits, targets: Targets, tasks: tuple[Task, ...]) -> RowLosses:
        return conditional_loss(logits, targets, tasks)


@register_loss("esmm")
class Esmm(Loss):
    def __call__(self, logits: Logits, targets: Targets, tasks: tuple[Task, ...]) -> RowLosses:
        return esmm_loss(logits, targets, tasks)


@register_loss("listwise")
class Listwise(Loss):
    """The conditional loss, which keeps the scores calibrated, plus `weight` times a softmax over each request.

    Attributes:
        weight: The weight of the softmax over each request, beside the pointwise loss.
        max_request_rows: A request with more rows than this is split.
    """

    weight: Annotated[float, Range(0)] = 1.0
    max_request_rows: Annotated[int, Range(2)] = 128
    reads_requests = True

    def __call__(self, logits: Logits, targets: Targets, tasks: tuple[Task, ...]) -> RowLosses:
        return conditional_loss(logits, targets, tasks) + self.weight * listwise_loss(logits, targets, tasks)


def build_loss(config: TrainConfig) -> Loss:
    return build("loss", config.loss, config)


def _is_labelled(targets: Targets, tasks: tuple[Task, ...]) -> Bool[Array, "B tasks"]:
    """Returns where a task's label is final, and all the tasks that it is given are positive."""
    is_given = np.array([np.isin(range(len(tasks)), list_conditions(tasks, task.name)) for task in tasks])
    is_defined = ((targets.labels > 0)[:, None] | ~is_given[None]).all(axis=2)
    return is_defined & targets.final


def _are_all_positive(targets: Targets, task_indices: list[int]) -> Bool[Array, " B"]:
    return (targets.labels[:, task_indices] > 0).all(axis=1)


def _log_softmax_by_request(
    scores: Float[Array, "B tasks"], takes_part: Bool[Array, "B tasks"], request: Int[Array, " B"]
) -> Float[Array, "B tasks"]:
    """Returns the log-softmax over those rows of each request that take part. The others' values mean nothing."""
    rows = len(scores)
    masked = jnp.where(takes_part, jax.lax.stop_gradient(scores), -jnp.inf)
    maxima = jax.ops.segment_max(masked, request, rows)[request]
    shifted = jnp.where(takes_part, scores - maxima, 0)
    sums = jax.ops.segment_sum(jnp.where(takes_part, jnp.exp(shifted), 0), request, rows)[request]
    return shifted - jnp.log(jnp.where(takes_part, sums, 1))


def _check_shapes(logits: Logits, targets: Targets) -> None:
    if logits.shape != targets.labels.shape:
        raise ValueError(f"Logits of shape {logits.shape} do not fit labels of shape {targets.labels.shape}.")
