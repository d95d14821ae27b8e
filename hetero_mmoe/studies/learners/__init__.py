"""What a variant can train. Each kind is a module with the functions of `Learner`."""

import importlib
from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Float

from hetero_mmoe.config import Config
from hetero_mmoe.data.store import Store
from hetero_mmoe.errors import InputError, suggest
from hetero_mmoe.studies.experiment import Variant
from hetero_mmoe.studies.runs import Run

Named = dict[str, tuple[int, Float[np.ndarray, " rows"]]]
"""Scores by their name in the tables, each with the position of the task whose labels judge it."""


class Learned(NamedTuple):
    scores: dict[str, Named]  # by split
    facts: dict[str, Any]  # for the record
    earlier_seconds: float = 0  # of training, by the attempts that this one resumed


class Learner(Protocol):
    def tasks(self, variant: Variant, store: Store) -> list[str]:
        """The names of its scores. It refuses settings that do not fit the data."""

    def learn(self, run: Run, store: Store) -> Learned: ...


def named(kind: str) -> Learner:
    return importlib.import_module(f"{__name__}.{kind}")


def trained_tasks(config: Config, store: Store) -> dict[str, int]:
    """Returns the positions of the tasks by name, without those of weight 0, which are not trained."""
    names, weights = [task.name for task in store.description.tasks], config.train.task_weights
    if (name := next((name for name in weights if name not in names), None)) is not None:
        raise InputError(f"Config key train.task_weights.{name} names no task. {suggest(name, names)}")
    return {name: i for i, name in enumerate(names) if weights.get(name, 1)}
