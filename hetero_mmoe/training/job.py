"""What the loop needs to know of a model. `RankingJob` is the core's job, and the recommender has one too."""

import abc
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from hetero_mmoe.config import Config
from hetero_mmoe.data.decisions import describe_decisions, list_decisions
from hetero_mmoe.data.fitted import Fitted
from hetero_mmoe.data.item_counts.settings import describe_item_counts
from hetero_mmoe.data.store import Store
from hetero_mmoe.devices.placement import Placement
from hetero_mmoe.scoring.task_metrics import Scores
from hetero_mmoe.storage.saved_model import Params
from hetero_mmoe.storage.workdir import Workdir
from hetero_mmoe.training.checkpoint import Checkpoints
from hetero_mmoe.training.state import TrainState
from hetero_mmoe.training.step import Trainer
from hetero_mmoe.training.step_schedule import StepSchedule


class Validation(NamedTuple):
    params: Params  # as they would be saved, with whatever is fitted outside the steps, such as a calibration
    metrics: dict[str, dict[str, Any]]  # by task
    loss: float  # the model with the lowest is kept
    summary: str  # a line for the terminal
    save_extras: Callable[[Path], None] | None = None  # writes any other files into the model's folder
    scores: Scores | None = None  # of all validation rows, if `evaluate` can use them

    @classmethod
    def diverged(cls, params: Params) -> "Validation":
        return cls(params, {}, math.nan, "")


class Job(abc.ABC):
    """A model with its batches, its step and its validation.

    Attributes:
        workdir: The run, with its config and data.
        placement: How arrays and functions are spread over the devices.
        feed: The batches. It has `steps_per_epoch`, `count_rows(step)`, `load(step)` and `make_example()`.
    """

    workdir: Workdir
    placement: Placement
    feed: Any

    @abc.abstractmethod
    def build_trainer(self, steps: int) -> Trainer:
        """Returns the pure functions of a run of so many steps."""

    @abc.abstractmethod
    def validate(self, params: Params) -> Validation:
        """Measures the model on the validation rows."""

    @abc.abstractmethod
    def evaluate(self, params: Params, validation_scores: Scores | None) -> tuple[dict[str, Any], dict[str, Scores]]:
        """Returns the metrics and the scores of the validation and the test rows. The first may be known already."""

    def plan_steps(self) -> StepSchedule:
        restarts_tables = any(field.restarts for field in self.workdir.fitted.fields)
        return StepSchedule(self.workdir.config.train, self.feed.steps_per_epoch, restarts_tables)

    def initialise_state(self, trainer: Trainer) -> TrainState:
        seed = np.uint32(self.workdir.config.seed)
        return self.placement.initialise(trainer.init_state, seed, self.feed.make_example())

    def restore_state(self, trainer: Trainer, step: int) -> TrainState:
        """Returns the state of the checkpoint at `step`, on the devices."""
        shapes = trainer.compute_state_shapes(self.feed.make_example())
        state = Checkpoints(self.workdir.path).restore(step, shapes, self.placement.sharding)
        return self.placement.from_host(state)

    def compile_validation(self, params: Callable[[], Params]) -> None:  # noqa: B027
        """May compile what `validate` will need. It runs while another thread compiles the step."""

    def list_decisions(self) -> dict[str, Any]:
        """Returns the content of decisions.json: what the training rows have decided about the model."""
        return list_decisions(self.workdir.fitted, self.workdir.config)

    def describe(self) -> Iterator[str]:
        """Yields the lines that the terminal shows before the first step."""
        yield from describe_decisions(self.list_decisions())
        yield from describe_item_counts(self.workdir.store, self.workdir.fitted, self.workdir.config)

    # The next two exist for a warm start, which keeps the model that it began with if no step improves on that.
    # A job of your own can leave both as they are.

    def validate_initial(self, params: Callable[[], Params]) -> Validation | None:
        """Measures the model before its first step, if that could be the best one. Random weights cannot."""
        return None

    def validate_trained(self, params: Params, trained: Workdir) -> Validation:
        """Measures a model from another workdir as it is. `validate` may fit parts anew, such as a calibration."""
        return self.validate(params)


class Recipe(Protocol):
    """How a new workdir is made. The class of a job is a recipe, and so is a warm start."""

    def choose_settings(self, store: Store, config: Config) -> dict[str, Any]:
        """Returns values that suit the data, by dotted key. They apply to the keys that the user has not set."""

    def fit(self, store: Store, config: Config, folder: Path) -> Fitted:
        """Returns what is learned from the training rows before the first step: the fields and their scales."""


class Start(Recipe, Protocol):
    """A trained model that a run starts from, in place of random weights. `WarmStart` is one."""

    @property
    def workdir(self) -> Workdir: ...

    def check(self, store: Store, config: Config, folder: Path) -> None:
        """Refuses data that the model cannot go on from. Nothing has been written into `folder` yet."""

    def build_job(self, workdir: Workdir) -> Job: ...
