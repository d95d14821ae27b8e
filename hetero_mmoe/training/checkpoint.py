"""Checkpoints and the best model, as Orbax folders that appear whole or not at all."""

import dataclasses
import os
import re
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from hetero_mmoe import files
from hetero_mmoe.errors import InputError
from hetero_mmoe.training import cluster
from hetero_mmoe.training.step import Params, State

FORMAT_VERSION = 1
_PROGRESS = "progress.json"
Shardings = Callable[[str], jax.sharding.Sharding]


@dataclass
class Progress:
    """All that a resumed run needs besides the `State`."""

    step: int = 0
    rows: int = 0
    seconds: float = 0.0
    waiting_seconds: float = 0.0
    best_step: int | None = None
    best_loss: float | None = None
    evaluations_since_best: int = 0
    finished: bool = False


class Checkpoints:
    """A checkpoint names its best model, and nothing is removed until a later checkpoint is whole."""

    def __init__(self, workdir: Path) -> None:
        self._workdir = workdir
        self._states, self._models = workdir.absolute() / "checkpoints", workdir.absolute() / "models"

    def progress(self) -> Progress:
        """That of the latest checkpoint, or of a run that has not started."""
        steps = [int(path.name) for path in self._states.glob("*") if path.name.isdecimal()]
        if not steps:
            return Progress()
        saved = files.read_versioned(self._states / str(max(steps)) / _PROGRESS, FORMAT_VERSION)
        return Progress(**saved["progress"])

    def save(self, state: State, progress: Progress) -> None:
        saved = {"format_version": FORMAT_VERSION, "progress": dataclasses.asdict(progress)}
        with cluster.atomic(self._states / str(progress.step)) as partial:
            _write(partial, _by_path(state))
            cluster.by_leader(lambda: files.write_json(partial / _PROGRESS, saved))
        cluster.by_leader(lambda: self._prune(progress))

    def _prune(self, progress: Progress) -> None:
        for folder, kept in ((self._states, progress.step), (self._models, progress.best_step)):
            for path in folder.glob("*"):
                if path.name != str(kept) and (path.name.isdecimal() or files.is_leftover(path)):
                    files.remove(path)

    def restore(self, step: int, like: State, sharding: Shardings) -> State:
        """Onto today's devices, whichever saved it."""
        path, wanted = self._states / str(step), _by_path(like)
        found = _read(path, sharding)
        for name, array in wanted.items():
            if name not in found or (found[name].shape, found[name].dtype) != (array.shape, array.dtype):
                raise InputError(f"{path} does not fit the model at {name}. Is it from another run?")
        return jax.tree.unflatten(jax.tree.structure(like), [found[name] for name in wanted])

    def save_model(self, step: int, params: Params) -> None:
        # A run that was killed before its checkpoint may have written it already.
        cluster.by_leader(lambda: files.remove(self._models / str(step)))
        with cluster.atomic(self._models / str(step)) as partial:
            _write(partial, params)

    def best_model(self, sharding: Shardings | None = None) -> Params:
        """On the devices, or with no `sharding` on the host."""
        if (step := self.progress().best_step) is None:
            raise InputError(f"{self._workdir} has no model yet. Run `train` until it has validated once.")
        return _read(self._models / str(step), sharding)


def _by_path(state: State) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def _write(folder: Path, arrays: dict[str, Any]) -> None:
    """Each process writes the shards that it holds."""
    try:
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(folder / "arrays", {name.replace("/", "."): array for name, array in arrays.items()})
    except ValueError as error:  # as TensorStore reports a full disk
        if found := re.search(r"os_error_code='(\d+)'", str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1])), str(folder.parent)) from None
        raise


def _read(folder: Path, sharding: Shardings | None = None) -> dict[str, Any]:
    """With the shapes and types that were saved: Orbax would cast to others without a word."""

    def target(name: str, saved: Any) -> Any:
        if sharding is None:
            return np.empty(saved.shape, saved.dtype)
        return jax.ShapeDtypeStruct(saved.shape, saved.dtype, sharding=sharding(name.replace(".", "/")))

    try:
        with ocp.StandardCheckpointer() as checkpointer:
            saved = checkpointer.metadata(folder / "arrays").item_metadata.tree
            arrays = checkpointer.restore(folder / "arrays", {name: target(name, saved[name]) for name in saved})
    except Exception as error:  # Orbax and TensorStore raise many kinds, and wrap them in plain ones
        cause = textwrap.shorten(str(error.__cause__ or error), 120)
        raise InputError(f"{folder} is missing or damaged ({cause}). Restore it from a copy.") from None
    return {name.replace(".", "/"): array for name, array in arrays.items()}
