"""From a store and a config to a trained workdir."""

from hetero_mmoe.registry import register_loss, register_optimizer
from hetero_mmoe.training.losses import Loss
from hetero_mmoe.training.optimizers import Optimizer

__all__ = ["Loss", "Optimizer", "register_loss", "register_optimizer"]
