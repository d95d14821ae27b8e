"""What a ranker is trained to minimise."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from hetero_mmoe.batch import Examples
from hetero_mmoe.config import TrainConfig
from hetero_mmoe.model.fields import TableRows
from hetero_mmoe.model.ranker import Ranker
from hetero_mmoe.training.gradients import ObjectiveValue
from hetero_mmoe.training.losses import build_loss
from hetero_mmoe.training.offsets import CategoryShares, compute_offsets, init_offsets
from hetero_mmoe.training.step import Trainer


def build_ranking_trainer(
    model: Ranker, config: TrainConfig, total_steps: int, training_rows: int, category_shares: CategoryShares = ()
) -> Trainer:
    objective = functools.partial(ranking_objective, config=config, category_shares=category_shares)
    offsets = init_offsets(category_shares, len(model.tasks))
    return Trainer(model, objective, config, total_steps, training_rows, extra_params=offsets)


def ranking_objective(
    model: Ranker, table_rows: TableRows, examples: Examples, *, config: TrainConfig, category_shares: CategoryShares
) -> ObjectiveValue:
    """Returns the weighted sum of the tasks' losses.

    With `model.own_losses` that trains only the gates. All else is trained by the mean of the experts' own losses,
    which is sown. So no expert can lean on another to undo its errors.
    """
    embedded = model.embed(examples.batch, table_rows)
    encoded = model.encode(examples.batch, embedded)
    task_weights = jnp.array([config.task_weights.get(task.name, 1.0) for task in model.tasks])
    offsets = jnp.zeros((1, 1))
    if examples.categories is not None:
        offsets = compute_offsets(model.variables["params"], category_shares, examples.categories)

    def compute_row_losses(logits: Float[Array, "B tasks"]) -> Float[Array, "B tasks"]:
        return build_loss(config)(logits, examples.targets, model.tasks)

    if model.config.has_own_losses:
        expert_logits, gates = model.predict_by_expert(encoded, examples.seeds)
        expert_logits += offsets[:, :, None]
        own_losses = jax.vmap(compute_row_losses, in_axes=2)(expert_logits)
        model.sow("losses", "own_losses", own_losses.mean(axis=0) @ task_weights)
        logits = (gates * jax.lax.stop_gradient(expert_logits)).sum(axis=2)
    else:
        logits = model.predict(encoded, examples.seeds).logits + offsets

    task_losses = compute_row_losses(logits).sum(axis=0)
    is_real = examples.targets.weight > 0
    if config.decorrelation:
        expert_outputs = model.variables["intermediates"]["mixture"]["expert_outputs"][-1]
        correlation = compute_expert_correlation(expert_outputs, is_real)
        model.sow("losses", "decorrelation", config.decorrelation * correlation)
    return ObjectiveValue(task_losses @ task_weights, task_losses, is_real)


def compute_expert_correlation(outputs: Float[Array, "B E W"], is_real: Bool[Array, " B"]) -> Float[Array, ""]:
    """Returns the mean squared correlation, over the real rows, between a feature of one expert and one of another.

    The products of a row with itself are left out. With them, unrelated features would score 1 / rows.
    """
    _, experts, width = outputs.shape
    mask = is_real[:, None, None]
    outputs = jnp.where(mask, outputs.astype(jnp.float32), 0)
    means = outputs.sum(axis=0, keepdims=True) / is_real.sum().clip(min=1)
    centred = jnp.where(mask, outputs - means, 0)
    standardised = centred * jax.lax.rsqrt((centred**2).sum(axis=0, keepdims=True) + 1e-3)
    squared_norms = (standardised**2).sum(axis=2)

    total = jnp.float32(0)
    for one, other in itertools.combinations(range(experts), 2):
        correlations = standardised[:, one].T @ standardised[:, other]
        total += (correlations**2).sum() - squared_norms[:, one] @ squared_norms[:, other]
    pairs = max(math.comb(experts, 2), 1)
    return total / (pairs * width**2)
