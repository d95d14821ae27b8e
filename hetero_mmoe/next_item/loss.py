"""The sampled softmax that a next-item model is trained with."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, UInt32

from hetero_mmoe.config import Config
from hetero_mmoe.model.fields import FieldModel, TableRows
from hetero_mmoe.next_item.batch import NextItemExamples
from hetero_mmoe.training.gradients import ObjectiveValue
from hetero_mmoe.training.step import Trainer

_LARGEST_MARGIN = 60  # e^60 times thousands still fits a float32


def sampled_softmax_loss(
    users: Float[Array, "B D"],
    items: Float[Array, "B_and_S D"],
    skipped: Bool[Array, "B S"],
    log_draws: Float[Array, " S"],
    offsets: Float[Array, "B S"] | None = None,
) -> Float[Array, " B"]:
    """Returns the cross entropy of each user's own item, which is among the first B, against S shared negatives.

    A negative counts 1 / its expected draws, so that the sum estimates the one over all items. Those that are
    `skipped` for a row, such as its own item, do not count. `offsets` are added to the negatives' scores.
    """
    count = len(users)
    negatives = jax.lax.optimization_barrier(items[count:].T)  # or their gradient would transpose the whole B x S
    positive_scores = (users * items[:count]).sum(axis=1, keepdims=True)
    margins = users @ negatives - positive_scores - log_draws[None]
    if offsets is not None:
        margins += offsets
    odds = jnp.where(skipped, 0, jnp.exp(jnp.minimum(margins, _LARGEST_MARGIN)))
    return jnp.log1p(jnp.dot(odds, jnp.ones(len(log_draws)), precision="highest"))


def next_item_objective(model: FieldModel, rows: TableRows, examples: NextItemExamples) -> ObjectiveValue:
    users, items = model(examples.batch, rows, examples.seeds)
    skipped = _unpack_bits(examples.skipped, len(examples.log_draws))
    total = sampled_softmax_loss(users, items, skipped, examples.log_draws, examples.offsets) @ examples.weight
    return ObjectiveValue(total, total[None], is_real=examples.weight > 0)


def build_trainer(model: FieldModel, config: Config, steps: int, rows: int) -> Trainer:
    return Trainer(model, next_item_objective, config.train, steps, rows)


def _unpack_bits(words: UInt32[Array, "B words"], count: int) -> Bool[Array, "B count"]:
    bits = (words[..., None] >> jnp.arange(32, dtype=jnp.uint32)[None, None]) & 1
    return bits.reshape(len(words), -1)[:, :count] > 0
