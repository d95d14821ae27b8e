"""The job of a warm start: that of its model, begun from trained weights and at a lower learning rate."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from hetero_mmoe import compiling
from hetero_mmoe.activity import doing
from hetero_mmoe.scoring.task_metrics import Scores
from hetero_mmoe.storage.saved_model import Params
from hetero_mmoe.storage.workdir import Workdir
from hetero_mmoe.training.job import Job, Validation
from hetero_mmoe.training.step import State, Trainer
from hetero_mmoe.training.step_schedule import StepSchedule
from hetero_mmoe.warm_start import carry_over


class WarmJob(Job):
    """Runs `job` from the best model of the workdir `trained`."""

    def __init__(self, job: Job, trained: Workdir) -> None:
        self._job = job
        self._trained = trained
        self.workdir = job.workdir
        self.placement = job.placement
        self.feed = job.feed

    def trainer(self, steps: int) -> Trainer:
        trainer = self._job.trainer(steps)
        rows = trainer.training_rows + self.workdir.fitted.warm_start["earlier_rows"]  # the tables' L2 fades with all
        # Rounded to a quarter of an octave, so that tomorrow's step is the same program and is not compiled again.
        rows = round(2 ** (round(4 * math.log2(rows)) / 4))
        return dataclasses.replace(trainer, training_rows=rows, fresh=carry_over.new_paths(self.workdir))

    def validate(self, params: Params) -> Validation:
        return self._job.validate(params)

    def evaluate(self, params: Params) -> tuple[dict[str, Any], dict[str, Scores]]:
        return self._job.evaluate(params)

    @doing("Validating")
    def validate_initial(self, params: Callable[[], Params]) -> Validation:
        return self._job.validate_trained(params(), self._trained)

    def plan_steps(self) -> StepSchedule:
        """No table restarts, since that would throw away what was carried over."""
        return dataclasses.replace(self._job.plan_steps(), restarting=False)

    def initialise_state(self, trainer: Trainer) -> State:
        arguments = (np.uint32(self.workdir.config.seed), self.feed.example())
        shapes = jax.eval_shape(trainer.initial, *arguments)

        def draw_state() -> State:
            initial = jax.jit(trainer.initial, compiler_options=compiling.options("once"))
            return jax.device_get(initial(*arguments)).by_path()

        state = carry_over.carried_over(self._trained, self.workdir, draw_state, jax.eval_shape(State.by_path, shapes))
        return self._add_total_steps(trainer.resumable(state).bundled(shapes.bundles))

    def restore_state(self, trainer: Trainer, step: int) -> State:
        return self._add_total_steps(self._job.restore_state(trainer, step))

    def list_decisions(self) -> dict[str, Any]:
        return self._job.list_decisions()

    def describe(self) -> Iterator[str]:
        return carry_over.in_words(self.workdir, self._trained)

    def _add_total_steps(self, state: State) -> State:
        """With the run's length in the state, days of any length share one compiled step."""
        total_steps = np.array(self.plan_steps().last, np.int32)
        return self.placement.from_host(state._replace(total_steps=total_steps))
