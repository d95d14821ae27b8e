"""Moves a trained model's arrays into a new run's first state. Tasks go by name, and a vocabulary's rows by id."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from hetero_mmoe.data import ids
from hetero_mmoe.errors import InputError
from hetero_mmoe.storage.saved_model import best_model
from hetero_mmoe.storage.workdir import Workdir
from hetero_mmoe.training.checkpoint import Checkpoints
from hetero_mmoe.training.step import State

_OF_A_TASK = re.compile(r"(mixture/(?:tower|logit)_)(\d+)(/.*)")
_TASK_AXES = {r"mixture/gate/kernel": 2, r"mixture/gate/bias": 0, r"fm/kernel": 1, r"training_only/\d+/bias": 1}


def new_paths(run: Workdir) -> tuple[str, ...]:
    """Returns how the paths of the parameters that start fresh begin."""
    features, tasks, fitted = *(run.fitted.warm_start[key] for key in ("new_features", "new_tasks")), run.fitted
    kinds = {
        ("field_", "levels_"): [field.name in features for field in fitted.fields],
        ("training_only/",): [name in features for name in fitted.training_only],
        ("mixture/tower_", "mixture/logit_"): [task.name in tasks for task in run.tasks],
    }
    return tuple(f"{start}{i}/" for starts, flags in kinds.items() for start in starts for i in np.flatnonzero(flags))


def in_words(run: Workdir, old: Workdir) -> Iterator[str]:
    record = run.fitted.warm_start
    fresh = [f"feature {name.lstrip('@')}" for name in record["new_features"]] + [
        f"task {x}" for x in record["new_tasks"]
    ]
    yield f"Starting from the model in {old.path}. " + (
        f"New, and so fresh: {', '.join(fresh)}. All else is kept." if fresh else "All of it is kept."
    )
    if gone := [task.name for task in old.tasks if task.name not in (own.name for own in run.tasks)]:
        yield f"Left behind: task {', '.join(gone)}."
    if not Checkpoints(old.path).steps():
        yield "That workdir has no checkpoint, so its tables' optimizer starts anew."
    added = len(np.setdiff1d(run.store.recommended, old.store.recommended))
    removed = len(np.setdiff1d(old.store.recommended, run.store.recommended))
    if added or removed:
        yield f"{added:,} items join the catalogue and {removed:,} leave it, whichever weights validate best."
    if run.fitted.pretraining:
        yield "Its next-item model stays frozen."


def carried_over(old: Workdir, run: Workdir, initial: Callable[[], State], like: State) -> State:
    """Returns the state of step 0, on the host. It gives `old`'s scores, since a new feature starts as zeros."""
    params, squares, fresh = best_model(old.path), Checkpoints(old.path).squares(), new_paths(run)
    state = jax.tree.map(np.array, initial()) if fresh else jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), like)
    before = [task.name for task in old.tasks]
    tasks = [before.index(task.name) if task.name in before else -1 for task in run.tasks]
    rows = {f"field_{i}/ids/table": _rows(old, run, field.name) for i, field in enumerate(old.fitted.fields)}

    def moved(path: str, array: np.ndarray) -> np.ndarray:
        if path.startswith(fresh):
            return array * (not path.startswith("field_") or "/widen/" in path)
        source = _OF_A_TASK.sub(lambda found: f"{found[1]}{tasks[int(found[2])]}{found[3]}", path)
        found: Any = params.get(source, np.zeros(0))
        if (own := rows.get(path)) is not None:
            found = found[own]
        axis = next((axis for pattern, axis in _TASK_AXES.items() if re.fullmatch(pattern, path)), None)
        if axis is not None and not ("/gate/" in path and run.config.model.mixture == "one_gate"):
            found = np.concatenate([found, np.zeros_like(found.take([0], axis))], axis).take(tasks, axis)
        if found.shape != array.shape:
            raise InputError(
                f"The model in {old.path} cannot carry over: its {path} does not fit. Train without --init_from."
            )
        return found

    tables = {}
    for path, table in state.tables.items():
        own = np.zeros_like(table.squares)  # the trainer raises these to where a new row starts
        if path in squares and not path.startswith(fresh):
            own = squares[path] if (at := rows[path]) is None else squares[path][at] * (at > 0)
        tables[path] = table._replace(weights=moved(path, table.weights), squares=own)
    dense = {path: moved(path, array) for path, array in state.dense.items()}
    return state._replace(dense=dense, average=dense, tables=tables)


def _rows(old: Workdir, run: Workdir, name: str) -> np.ndarray | None:
    """Returns the old row of each row of a vocabulary's table. A new id starts from the row of unknown ids."""
    if name not in old.fitted.vocabularies:
        return None
    before, now = (np.array(own.fitted.vocabularies[name], np.uint64) for own in (old, run))
    (buckets,) = (field.buckets for field in run.fitted.fields if field.name == name)
    return np.pad(ids.positions(before, now) + 1, (1, buckets - 1 - len(now)))
