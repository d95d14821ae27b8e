"""What is due at which step of a run. A step's number is that of the updates made so far."""

import math
from dataclasses import dataclass

from hetero_mmoe.config import TrainConfig

_AUTOMATIC_EPOCHS, _AUTOMATIC_STEPS = 4, 1000
_FEWEST_STEPS_BETWEEN_VALIDATIONS = 50


@dataclass(frozen=True)
class StepSchedule:
    config: TrainConfig
    epoch: int  # in steps
    restarting: bool  # whether any table starts each epoch anew

    @property
    def last(self) -> int:
        epochs = self.config.epochs or max(_AUTOMATIC_EPOCHS, math.ceil(_AUTOMATIC_STEPS / self.epoch))
        return min(epochs * self.epoch, self.config.steps or epochs * self.epoch)

    def next_pause(self, step: int) -> int:
        """The first step after `step` at which anything is due."""
        periods = [self.config.log_every, self.config.checkpoint_every, self._eval_every]
        periods += [self.epoch] if self.restarting or self.validates(step - step % self.epoch + self.epoch) else []
        return min(self.last, *(step - step % period + period for period in periods))

    def restarts_tables(self, step: int) -> bool:
        return self.restarting and step > 0 and step % self.epoch == 0

    def validates(self, step: int) -> bool:
        """Returns whether to validate. Before a validation inside an epoch, the last whole epoch gets one too."""
        following = min(self.last, step - step % self._eval_every + self._eval_every)
        return self._is_scheduled(step) or (step % self.epoch == 0 and following < step + self.epoch)

    def counts_for_patience(self, step: int) -> bool:
        """Tables that have just restarted are no sign of overfitting, so of a later epoch only the end counts."""
        return step < self.epoch or step % self.epoch == 0 if self.restarting else self._is_scheduled(step)

    def saves(self, step: int) -> bool:
        return self.validates(step) or step % self.config.checkpoint_every == 0

    def _is_scheduled(self, step: int) -> bool:
        return step % self._eval_every == 0 or step == self.last

    @property
    def _eval_every(self) -> int:
        return self.config.eval_every or self.epoch * math.ceil(_FEWEST_STEPS_BETWEEN_VALIDATIONS / self.epoch)
