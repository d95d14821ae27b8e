"""What is due at which step of a run. A step's number is that of the updates made so far."""

import math
from dataclasses import dataclass

from hetero_mmoe.config import TrainConfig

_AUTOMATIC_EPOCHS, _AUTOMATIC_STEPS = 4, 1000
_FEWEST_STEPS_BETWEEN_VALIDATIONS = 50


@dataclass(frozen=True)
class Timetable:
    config: TrainConfig
    epoch: int  # in steps
    has_large_tables: bool

    @property
    def last(self) -> int:
        epochs = self.config.epochs or max(_AUTOMATIC_EPOCHS, math.ceil(_AUTOMATIC_STEPS / self.epoch))
        return min(epochs * self.epoch, self.config.steps or epochs * self.epoch)

    def next_pause(self, step: int) -> int:
        """The first step after `step` at which anything is due."""
        periods = [self.config.log_every, self.config.checkpoint_every, self._eval_every]
        periods += [self.epoch] if self._restarting else []
        return min(self.last, *(step - step % period + period for period in periods))

    def restarts_tables(self, step: int) -> bool:
        return self._restarting and step > 0 and step % self.epoch == 0

    def validates(self, step: int) -> bool:
        return step % self._eval_every == 0 or step == self.last or (self._by_epoch and step % self.epoch == 0)

    def counts_for_patience(self, step: int) -> bool:
        """Tables that have just restarted are no sign of overfitting, so of a later epoch only the end counts."""
        return not self._by_epoch or step < self.epoch or step % self.epoch == 0

    def saves(self, step: int) -> bool:
        return self.validates(step) or step % self.config.checkpoint_every == 0

    @property
    def _restarting(self) -> bool:
        return self.config.restart_tables and self.has_large_tables

    @property
    def _eval_every(self) -> int:
        return self.config.eval_every or self.epoch * math.ceil(_FEWEST_STEPS_BETWEEN_VALIDATIONS / self.epoch)

    @property
    def _by_epoch(self) -> bool:
        return self._restarting and self._eval_every < self.epoch
