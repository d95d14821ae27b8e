"""The rules that a loss must keep, tried on a few made-up rows."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from hetero_mmoe.batch import Targets, Task

# Requests with one, no and two positives. The last two rows are padding.
_REQUEST = np.array([0, 0, 0, 3, 3, 5, 5, 5, 8, 9], np.int32)
_WEIGHT = np.array([1, 1, 2, 1, 1, 1, 0.5, 1, 0, 0], np.float32)
_LABELS_OF_PLAIN_TASKS = [1, 0, 0, 0, 0, 1, 1, 0, 1, 0]
_LABELS_OF_CONDITIONAL_TASKS = [1, 0, 0, 0, 0, 1, 0, 0, 1, 0]
_ADVICE = "Multiply it by `targets.weight[:, None] * targets.final`, or build on `conditional_loss`"


def find_broken_rule(loss: Any, tasks: tuple[Task, ...]) -> str | None:
    """Returns, in words, a rule without which the loss would train a wrong model, if it breaks one."""
    logits, targets = _make_rows(loss, tasks)
    losses = jax.eval_shape(lambda logits, targets: loss(logits, targets, tasks), logits, targets)
    if getattr(losses, "shape", None) != logits.shape:
        return "it must return [rows, tasks], like the logits"
    differentiate = jax.jit(jax.value_and_grad(lambda logits, targets: loss(logits, targets, tasks).sum()))
    total, gradient = differentiate(logits, targets)
    if not np.isfinite([total, *gradient.ravel()]).all():
        return "it and its gradient must be finite"
    if gradient[_WEIGHT == 0].any():
        return f"a row of weight 0, which is padding, must not count. {_ADVICE}"
    _, gradient = differentiate(logits, targets._replace(final=~targets.final))
    if gradient.any():
        return f"a label that is not final must not count. {_ADVICE}"
    return None


def find_dependence_on_other_rows(loss: Any, tasks: tuple[Task, ...]) -> str | None:
    """Returns the rule, in words, if the loss depends on how a batch is cut into micro-batches."""
    logits, targets = _make_rows(loss, tasks)

    def compute_total(rows: slice) -> Float[Array, ""]:
        part = jax.tree.map(lambda column: jnp.asarray(column[rows]), targets)
        if loss.reads_requests:
            part = part._replace(request=part.request - rows.start)
        return loss(jnp.asarray(logits[rows]), part, tasks).sum()

    in_halves = compute_total(slice(0, 5)) + compute_total(slice(5, 10))
    if np.isclose(in_halves, compute_total(slice(0, 10)), rtol=1e-4):
        return None
    return "a row's loss must not depend on the rest of its micro-batch, but for its request if `reads_requests`"


def _make_rows(loss: Any, tasks: tuple[Task, ...]) -> tuple[Float[np.ndarray, "rows tasks"], Targets]:
    columns = [_LABELS_OF_CONDITIONAL_TASKS if task.given else _LABELS_OF_PLAIN_TASKS for task in tasks]
    labels = np.array(columns, np.float32).T
    logits = np.random.default_rng(0).normal(size=labels.shape).astype(np.float32)
    return logits, Targets(labels, np.ones(labels.shape, bool), _WEIGHT, _REQUEST if loss.reads_requests else None)
