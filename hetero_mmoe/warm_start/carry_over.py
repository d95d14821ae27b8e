"""Moves a trained model's arrays into a new run's first state. Tasks go by name, and a vocabulary's rows by id."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from hetero_mmoe import compiling
from hetero_mmoe.data import ids
from hetero_mmoe.errors import InputError
from hetero_mmoe.storage.saved_model import load_best_model
from hetero_mmoe.storage.workdir import Workdir
from hetero_mmoe.training import packing
from hetero_mmoe.training.checkpoint import Checkpoints
from hetero_mmoe.training.row_adagrad import TableState
from hetero_mmoe.training.state import TrainState
from hetero_mmoe.training.step import Trainer

_TASK_MODULE = re.compile(r"(?<=^mixture/tower_)\d+(?=/)|(?<=^mixture/logit_)\d+(?=/)")
# The parameters that all tasks share, with the axis that has an entry for each task.
_TASK_AXES = {r"mixture/gate/kernel": 2, r"mixture/gate/bias": 0, r"fm/kernel": 1, r"training_only/\d+/bias": 1}
_NEW_TASK = -1


def list_new_modules(workdir: Workdir) -> tuple[str, ...]:
    """Returns how the paths begin of the parameters that belong to a new feature or task."""
    fitted = workdir.fitted
    new_features = fitted.warm_start["new_features"]
    prefixes = []
    for index, field in enumerate(fitted.fields):
        if field.name in new_features:
            prefixes += [f"field_{index}/", f"levels_{index}/"]
    for index, name in enumerate(fitted.training_only):
        if name in new_features:
            prefixes.append(f"training_only/{index}/")
    for index, task in enumerate(workdir.tasks):
        if task.name in fitted.warm_start["new_tasks"]:
            prefixes += [f"mixture/tower_{index}/", f"mixture/logit_{index}/"]
    return tuple(prefixes)


def describe_changes(trained: Workdir, workdir: Workdir) -> Iterator[str]:
    """Yields lines that say what a warm start keeps of the model in `trained`."""
    record = workdir.fitted.warm_start
    new_parts = [f"feature {name.lstrip('@')}" for name in record["new_features"]]
    new_parts += [f"task {name}" for name in record["new_tasks"]]
    kept = f"New, and so fresh: {', '.join(new_parts)}. All else is kept." if new_parts else "All of it is kept."
    yield f"Starting from the model in {trained.path}. {kept}"

    task_names = {task.name for task in workdir.tasks}
    dropped_tasks = [task.name for task in trained.tasks if task.name not in task_names]
    if dropped_tasks:
        yield f"Left behind: task {', '.join(dropped_tasks)}."
    if not Checkpoints(trained.path).list_steps():
        yield "That workdir has no checkpoint, so its tables' optimizer starts anew."
    added = len(np.setdiff1d(workdir.store.recommended, trained.store.recommended))
    removed = len(np.setdiff1d(trained.store.recommended, workdir.store.recommended))
    if added or removed:
        yield f"{added:,} items join the catalogue and {removed:,} leave it, whichever weights validate best."
    if workdir.fitted.pretraining:
        yield "Its next-item model stays frozen."


def build_state(trained: Workdir, workdir: Workdir, trainer: Trainer, example: Any) -> TrainState:
    """Returns the state of step 0, on the host. It gives the scores of `trained`, since a new feature starts as zeros.

    The large tables keep their Adagrad sums. The optimizer of all else starts anew, so it may be another one.
    """
    shapes = trainer.compute_state_shapes(example)
    plain_shapes = jax.eval_shape(packing.unpack, shapes)
    source = _TrainedArrays(trained, workdir, trainer, example)

    params = {}
    for path, like in flatten_dict(plain_shapes.params, sep="/").items():
        params[path] = source.carry_parameter(path, like.shape)
    tables = {}
    for path, like in flatten_dict(plain_shapes.tables, sep="/").items():
        weights = source.carry_parameter(path, like.weights.shape)
        squares = source.carry_squares(path, len(weights))
        stamps = np.zeros(len(weights), np.uint32)
        tables[path] = TableState(weights, squares, stamps)  # type: ignore[arg-type]

    first_params = packing.pack_like(unflatten_dict(params, sep="/"), shapes.params)
    init_optimizer = jax.jit(trainer.init_optimizer, compiler_options=compiling.options("once"))
    return TrainState(
        step=np.zeros((), np.int32),  # type: ignore[arg-type]
        total_steps=shapes.total_steps,
        params=first_params,
        average=first_params,
        optimizer_state=jax.device_get(init_optimizer(first_params)),
        tables=packing.pack_like(unflatten_dict(tables, sep="/"), shapes.tables),
        clock=np.zeros((), np.uint32),  # type: ignore[arg-type]
    )


def read_squares(folder: Path) -> dict[str, Any]:
    """Returns the Adagrad sums of a workdir's latest checkpoint, by the paths of their tables."""
    squares = {}
    for name, array in Checkpoints(folder).read_latest_arrays().items():
        if name.startswith("tables/") and name.endswith("/squares"):
            squares[name.removeprefix("tables/").removesuffix("/squares")] = array
    return squares


class _TrainedArrays:
    """The arrays of the model in `trained`, as the model of the new `workdir` needs them."""

    def __init__(self, trained: Workdir, workdir: Workdir, trainer: Trainer, example: Any) -> None:
        self._trained = trained
        self._workdir = workdir
        self._trainer = trainer
        self._example = example
        self._params = load_best_model(trained.path)
        self._squares = read_squares(trained.path)
        self._new_modules = list_new_modules(workdir)
        old_indices = {task.name: index for index, task in enumerate(trained.tasks)}
        self._old_tasks = [old_indices.get(task.name, _NEW_TASK) for task in workdir.tasks]
        self._old_rows = {}
        for index, field in enumerate(trained.fitted.fields):
            if field.name in trained.fitted.vocabularies:
                self._old_rows[f"field_{index}/ids/table"] = _find_old_rows(trained, workdir, field.name)

    def carry_parameter(self, path: str, shape: tuple[int, ...]) -> np.ndarray:
        if path.startswith(self._new_modules):
            # A new field's vectors start at zero. If the layer that widens them did too, neither would get a gradient.
            if path.startswith("field_") and "/widen/" not in path:
                return np.zeros(shape, np.float32)
            return self._random_params[path]

        old_path = _TASK_MODULE.sub(lambda match: str(self._old_tasks[int(match[0])]), path)
        array: Any = self._params.get(old_path)
        if array is not None:
            if path in self._old_rows:
                array = array[self._old_rows[path]]
            array = self._reorder_tasks(path, array)
        if array is None or array.shape != shape:
            raise InputError(
                f"The model in {self._trained.path} cannot carry over: its {path} does not fit. Train from nothing."
            )
        return array

    def carry_squares(self, path: str, rows: int) -> np.ndarray:
        """Returns a table's Adagrad sums. A row that has none gets those of a new row."""
        squares = np.zeros(rows, np.float32)
        if path in self._squares and not path.startswith(self._new_modules):
            squares = self._squares[path]
            if path in self._old_rows:
                old_rows = self._old_rows[path]
                squares = np.where(old_rows > 0, squares[old_rows], 0)
        return squares.clip(min=self._trainer.tables.build_optimizer(path).initial_squares)

    def _reorder_tasks(self, path: str, array: np.ndarray) -> np.ndarray:
        """Returns the array with its entries for each task in the new order, and with zeros for a new task."""
        if self._old_tasks == list(range(len(self._trained.tasks))):
            return array
        if "/gate/" in path and self._workdir.config.model.mixture == "one_gate":
            return array
        for pattern, axis in _TASK_AXES.items():
            if re.fullmatch(pattern, path):
                zeros = np.zeros_like(array.take([0], axis))
                return np.concatenate([array, zeros], axis).take(self._old_tasks, axis)  # _NEW_TASK takes the zeros
        return array

    @functools.cached_property
    def _random_params(self) -> dict[str, np.ndarray]:
        init_params = jax.jit(self._trainer.init_params, compiler_options=compiling.options("once"))
        params = init_params(np.uint32(self._workdir.config.seed), self._example)
        return flatten_dict(jax.device_get(params), sep="/")


def _find_old_rows(trained: Workdir, workdir: Workdir, name: str) -> np.ndarray:
    """Returns the old row of each row of a vocabulary's table. A new id starts from row 0, that of unknown ids."""
    old_ids = np.array(trained.fitted.vocabularies[name], np.uint64)
    new_ids = np.array(workdir.fitted.vocabularies[name], np.uint64)
    (buckets,) = (field.buckets for field in workdir.fitted.fields if field.name == name)
    return np.pad(ids.positions(old_ids, new_ids) + 1, (1, buckets - 1 - len(new_ids)))
