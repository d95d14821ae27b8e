"""The sampled softmax that a next-item model is trained with."""

from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import unflatten_dict
from jaxtyping import Array, Bool, Float

from hetero_mmoe.config import Config
from hetero_mmoe.model.fields import FieldModel, Rows
from hetero_mmoe.storage.saved_model import Params
from hetero_mmoe.training.step import Trainer

_LARGEST_MARGIN = 60  # e^60 times thousands still fits a float32


def sampled_softmax_loss(
    users: Float[Array, "B D"],
    items: Float[Array, "B_and_S D"],
    skipped: Bool[Array, "B S"],
    log_draws: Float[Array, " S"],
) -> Float[Array, " B"]:
    """Returns the cross entropy of each user's own item, which is among the first B, against S shared negatives.

    A negative counts 1 / its expected draws, so that the sum estimates the one over all items. Those that are
    `skipped` for a row, such as its own item, do not count.
    """
    count = len(users)
    negatives = jax.lax.optimization_barrier(items[count:].T)  # or their gradient would transpose the whole B x S
    margins = users @ negatives - (users * items[:count]).sum(axis=1, keepdims=True) - log_draws[None]
    odds = jnp.where(skipped, 0, jnp.exp(jnp.minimum(margins, _LARGEST_MARGIN)))
    return jnp.log1p(jnp.dot(odds, jnp.ones(len(log_draws)), precision="highest"))


class NextItemTrainer(Trainer):
    def _loss(self, dense: Params, rows: Rows, examples: Any) -> tuple[Float[Array, ""], Float[Array, " tasks"]]:
        passes, weight, bits, log_draws, seeds = examples
        users, items = self.model.apply({"params": unflatten_dict(dense, sep="/")}, passes, rows, seeds)
        skipped = (bits[..., None] >> jnp.arange(32, dtype=jnp.uint32)[None, None]) & 1 > 0
        skipped = skipped.reshape(weight.size, -1)[:, : len(log_draws)]
        losses = self.loss(users.reshape(weight.size, -1), items, skipped, log_draws)
        total = losses @ weight.ravel() / self.config.batch_size
        return total, total[None]


def build_trainer(model: FieldModel, config: Config, steps: int, rows: int) -> Trainer:
    return NextItemTrainer(model, config.train, steps, rows, sampled_softmax_loss)
