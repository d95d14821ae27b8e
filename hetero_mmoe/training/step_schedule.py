"""At which steps a run validates, saves, restarts its tables and ends.

A step's number is that of the updates made so far. The learning rate has another schedule, in optimizers.py.
"""

import math
from dataclasses import dataclass

from hetero_mmoe.config import TrainConfig

# Unless `train.epochs` is set, a run has at least so many epochs, and enough for so many steps.
_AUTOMATIC_EPOCHS = 4
_AUTOMATIC_STEPS = 1000
_FEWEST_STEPS_BETWEEN_VALIDATIONS = 50


@dataclass(frozen=True)
class StepSchedule:
    config: TrainConfig
    steps_per_epoch: int
    restarting: bool  # whether any table starts each epoch anew

    @property
    def last_step(self) -> int:
        epochs = self.config.epochs or max(_AUTOMATIC_EPOCHS, math.ceil(_AUTOMATIC_STEPS / self.steps_per_epoch))
        return min(epochs * self.steps_per_epoch, self.config.steps or epochs * self.steps_per_epoch)

    def next_pause(self, step: int) -> int:
        """Returns the first step after `step` at which anything is due."""
        periods = [self.config.log_every, self.config.checkpoint_every, self._eval_every]
        if self.restarting or self.validates(_next_multiple(step, self.steps_per_epoch)):
            periods.append(self.steps_per_epoch)
        return min(self.last_step, *(_next_multiple(step, period) for period in periods))

    def restarts_tables(self, step: int) -> bool:
        return self.restarting and step > 0 and step % self.steps_per_epoch == 0

    def validates(self, step: int) -> bool:
        """Returns whether to validate. Before a validation inside an epoch, the last whole epoch gets one too."""
        if self._is_scheduled(step):
            return True
        next_scheduled = min(self.last_step, _next_multiple(step, self._eval_every))
        return step % self.steps_per_epoch == 0 and next_scheduled < step + self.steps_per_epoch

    def counts_for_patience(self, step: int) -> bool:
        """Tables that have just restarted are no sign of overfitting, so of a later epoch only the end counts."""
        if self.restarting:
            return step < self.steps_per_epoch or step % self.steps_per_epoch == 0
        return self._is_scheduled(step)

    def saves(self, step: int) -> bool:
        return self.validates(step) or step % self.config.checkpoint_every == 0

    def _is_scheduled(self, step: int) -> bool:
        return step % self._eval_every == 0 or step == self.last_step

    @property
    def _eval_every(self) -> int:
        return self.config.eval_every or self.steps_per_epoch * math.ceil(
            _FEWEST_STEPS_BETWEEN_VALIDATIONS / self.steps_per_epoch
        )


def _next_multiple(step: int, period: int) -> int:
    return step - step % period + period
