"""What the training loop needs of a model: ranking impressions and predicting the next item each have a `Job`."""

from typing import Any, NamedTuple, Protocol

from hetero_mmoe.devices.placement import Placement
from hetero_mmoe.next_item.catalogue_scorer import ItemCounts
from hetero_mmoe.scoring.task_metrics import Scores
from hetero_mmoe.storage.saved_model import Params
from hetero_mmoe.storage.workdir import Workdir
from hetero_mmoe.training.step import Trainer


class Validated(NamedTuple):
    params: Params  # as they would be saved, with what is fitted outside the steps
    metrics: dict[str, dict[str, Any]]  # by task
    loss: float  # the model with the lowest is kept; NaN if a score is not finite
    summary: str
    counts: ItemCounts | None = None  # of a next-item model


class Job(Protocol):
    placement: Placement
    feed: Any  # with `steps_per_epoch`, `size(step)`, `load(step)` and `example()`

    def trainer(self, steps: int) -> Trainer: ...

    def validated(self, params: Params) -> Validated: ...

    def validate_start(self, params: Params, start: Workdir) -> Validated:
        """Validates the model that a warm start has carried over from `start`, and fits no part of it anew."""

    def judged(self, params: Params) -> tuple[dict[str, Any], dict[str, Scores]]:
        """Returns metrics.json but for its `train`, and the scores of the validation and the test rows."""
