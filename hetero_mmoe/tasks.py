"""The kinds of task. Each class has its label, its loss, its link from a logit to a score, and its metrics."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from scipy.special import expit

from hetero_mmoe import metrics
from hetero_mmoe.errors import InputError

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Shaped

    from hetero_mmoe.metrics import Values

NOT_A_NUMBER = (
    "The model gives a score that is not a number. Its files are damaged, or its training diverged: "
    "restore it from a copy, or train it again with a lower train.learning_rate."
)
_LARGEST_LOGIT = 20  # a tanh bounds the logit of an amount, so that its score is at most e^20 times the mean


@dataclass(frozen=True)
class Task:
    """A binary outcome. One that is `given` another is defined only where that one is positive."""

    name: str
    given: str | None = None

    is_binary: ClassVar[bool] = True
    loss_metric: ClassVar[str] = "logloss"  # the one that validation minimises
    compared: ClassVar[tuple[str, ...]] = ("auc", "logloss", "gauc")  # in ablations

    @property
    def column(self) -> str:
        """The name of its scores in `predict`."""
        return f"p_{self.name}"

    def read(self, chunk: Any, label: Any) -> Values:
        """Returns the labels of a chunk of a table, with NaN where there is none."""
        return chunk.labels(label.column, label.positive, label.at_least)

    def with_mean(self, mean: float) -> Task:
        """Returns the task as a model takes it, given the mean of its training labels."""
        return self

    def loss(self, logits: Float[Array, " B"], labels: Float[Array, " B"]) -> Float[Array, " B"]:
        import optax  # preparing data does without JAX

        return optax.sigmoid_binary_cross_entropy(logits, labels)

    def link(self, logits: Values) -> Values:
        return expit(logits)

    def measure(
        self, labels: Values, scores: Values, weights: Values, users: np.ndarray, requests: np.ndarray | None
    ) -> dict[str, float | None]:
        """Returns the task's entry of metrics.json."""
        entry = metrics.task_metrics(labels, scores, weights, users)
        if requests is not None:
            entry |= metrics.ranking_metrics(labels, scores, requests)
        return entry


@dataclass(frozen=True)
class NumberTask(Task):
    """An amount of 0 or more, such as a basket's value. Its score is the expected amount: mean * exp(logit).

    The loss is Tweedie's deviance of power 1.5. Like the squared error, it is least at the true mean, but it suits
    exact zeros, and its gradient grows far more slowly in a heavy tail.
    """

    mean: float = 1.0

    is_binary: ClassVar[bool] = False
    loss_metric: ClassVar[str] = "deviance"
    compared: ClassVar[tuple[str, ...]] = ("rmse", "mae")

    @property
    def column(self) -> str:
        return self.name

    def read(self, chunk: Any, label: Any) -> Values:
        amounts = chunk.numbers(label.column)
        is_invalid = (amounts < 0) | (amounts > 1e30)
        if is_invalid.any():
            problem = (
                "is not an amount, which is finite and at least 0. Mend the cell, or predict gains and losses apart."
            )
            raise chunk.refuse(label.column, int(is_invalid.argmax()), problem)
        return amounts

    def with_mean(self, mean: float) -> Task:
        return dataclasses.replace(self, mean=mean or 1.0)

    def loss(self, logits: Float[Array, " B"], labels: Float[Array, " B"]) -> Float[Array, " B"]:
        import jax.numpy as jnp

        root_of_score = jnp.exp(_LARGEST_LOGIT * jnp.tanh(logits / _LARGEST_LOGIT) / 2)  # in units of the mean
        return 2 * (jnp.sqrt(labels / self.mean) - root_of_score) ** 2 / root_of_score

    def link(self, logits: Values) -> Values:
        return self.mean * np.exp(_LARGEST_LOGIT * np.tanh(logits / _LARGEST_LOGIT))

    def measure(
        self, labels: Values, scores: Values, weights: Values, users: np.ndarray, requests: np.ndarray | None
    ) -> dict[str, float | None]:
        return metrics.number_metrics(labels, scores, weights)


@dataclass(frozen=True)
class NextItemTask(Task):
    """Which item a user's next event has. A row's score is the rank of that item, from 1, or NaN if not evaluated."""

    engagement: tuple[str, ...] = ()  # the kinds of event to predict; with none, all
    repeats: bool = True  # whether an item that the user has had may come again
    joined: tuple[str, ...] = ()  # the kinds of event from impressions that include one of those: `click+order`

    compared: ClassVar[tuple[str, ...]] = ("ndcg@10", "hr@10", "mrr")

    def measure(
        self, labels: Values, scores: Values, weights: Values, users: np.ndarray, requests: np.ndarray | None
    ) -> dict[str, Any]:
        return self.measure_ranks(scores[~np.isnan(scores)])

    @property
    def may_recommend_past_items(self) -> bool:
        """Otherwise every item that a user has met is barred."""
        return self.repeats or bool(self.engagement)

    def measure_ranks(self, ranks: Values) -> dict[str, Any]:
        means: dict[str, Any] = {"rows": len(ranks)}
        for name, gains in metrics.rank_gains(ranks).items():
            means[name] = float(gains.mean()) if len(ranks) else None
        return means


ANY_EVENT = NextItemTask("next_item")  # what a next-item model predicts where no task says otherwise


def list_conditions(tasks: tuple[Task, ...], name: str) -> list[int]:
    """Returns the positions of all the tasks that must be positive for the task `name` to be defined."""
    position = {task.name: i for i, task in enumerate(tasks)}
    given = tasks[position[name]].given
    return [] if given is None else [*list_conditions(tasks, given), position[given]]


def compute_scores(tasks: tuple[Task, ...], logits: Shaped[Any, "rows tasks"]) -> Float[np.ndarray, "rows tasks"]:
    """Returns each task's link of its logits. All scores come through here, so none is NaN."""
    logits = np.asarray(logits, np.float64)
    if np.count_nonzero(np.isnan(logits)):
        raise InputError(NOT_A_NUMBER)
    scores = np.empty(logits.shape)
    for number, task in enumerate(tasks):
        scores[:, number] = task.link(logits[:, number])
    return scores
