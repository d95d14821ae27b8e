"""Checkpoints and the best model, as Orbax folders that appear whole or not at all, and have checksums."""

import contextlib
import dataclasses
import json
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

from hetero_mmoe import checksums, files
from hetero_mmoe.errors import InputError
from hetero_mmoe.training import cluster
from hetero_mmoe.training.step import Params, State

FORMAT_VERSION = 1
_PROGRESS, _CHECKSUMS = "progress.json", "checksums.json"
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
    """The last two are kept while a run goes on, each with its best model. A model needs no checkpoint to be read."""

    def __init__(self, workdir: Path) -> None:
        self._workdir = workdir
        self._states, self._models = workdir.absolute() / "checkpoints", workdir.absolute() / "models"
        self.damage: list[str] = []  # what is wrong with the checkpoints that were passed over

    def progress(self) -> Progress:
        """That of the latest whole checkpoint, of a finished run's metrics.json, or of a run that has not started."""
        self.damage, found = [], Progress()
        for step in _steps(self._states):
            try:
                _verify(self._states / str(step), "")
                found = Progress(
                    **files.read_versioned(self._states / str(step) / _PROGRESS, FORMAT_VERSION)["progress"]
                )
                break
            except files.LaterFormatError:
                raise
            except InputError as error:
                self.damage.append(str(error).strip())
        return found if found.finished else self._finished() or found

    def _finished(self) -> Progress | None:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            run = json.loads((self._workdir / "metrics.json").read_bytes())["train"]
            if run["best_step"] in _steps(self._models):  # only the ratios of rows and seconds were kept
                return Progress(
                    run["steps"], run["rows_per_s"], 1.0, run["input_wait"], run["best_step"], finished=True
                )
        return None

    def to_resume(self) -> Progress:
        """As `progress`, but refuses to start again where that would delete a model."""
        progress = self.progress()
        if (
            not progress.step
            and _steps(self._models)
            and (self.damage or not any(map(files.is_leftover, self._states.glob("*"))))
        ):
            cause = self.damage[0] if self.damage else f"{self._states} is missing or empty."
            raise InputError(
                f"{cause} So the run cannot go on. Its best model so far still works, for `predict`, `evaluate` and "
                "`export`. To train again, use a new --workdir."
            )
        return progress

    def save(self, state: State, progress: Progress) -> None:
        saved = {"format_version": FORMAT_VERSION, "progress": dataclasses.asdict(progress)}
        cluster.by_leader(lambda: files.remove(self._states / str(progress.step)))  # a damaged one
        with cluster.atomic(self._states / str(progress.step)) as partial:
            _write(partial, _by_path(state))
            cluster.by_leader(lambda: files.write_json(partial / _PROGRESS, saved))
            cluster.by_leader(lambda: _write_checksums(partial))
        cluster.by_leader(lambda: self._prune(progress))

    def _prune(self, progress: Progress) -> None:
        states, models = {progress.step}, {progress.best_step}
        earlier = [step for step in _steps(self._states) if step < progress.step]
        if earlier and not progress.finished:
            with contextlib.suppress(InputError, KeyError):
                saved = files.read_versioned(self._states / str(earlier[0]) / _PROGRESS, FORMAT_VERSION)
                models.add(saved["progress"]["best_step"])
                states.add(earlier[0])
        for folder, kept in ((self._states, states), (self._models, models)):
            for path in folder.glob("*"):
                if (path.name.isdecimal() and int(path.name) not in kept) or files.is_leftover(path):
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
        # Until the next checkpoint prunes it, this mark tells a killed run from a copy that has no checkpoints.
        cluster.by_leader(lambda: files.write_text(self._states / f"{files.PARTIAL}due", ""))
        # A run that was killed before its checkpoint may have written it already.
        cluster.by_leader(lambda: files.remove(self._models / str(step)))
        with cluster.atomic(self._models / str(step)) as partial:
            _write(partial, params)
            cluster.by_leader(lambda: _write_checksums(partial))

    def best_step(self) -> int:
        """The latest model is the best, since only a better one is saved."""
        if not (steps := _steps(self._models)):
            if self.progress().best_step is not None:
                raise InputError(f"{self._models} is missing or damaged. Restore it from a copy.")
            raise InputError(f"{self._workdir} has no model yet. Run `train` until it has validated once.")
        return steps[0]

    def best_model(self, sharding: Shardings | None = None) -> Params:
        """On the devices, or with no `sharding` on the host."""
        _verify(folder := self._models / str(self.best_step()), "Restore it from a copy, or train in a new --workdir.")
        return _read(folder, sharding)


def _steps(folder: Path) -> list[int]:
    """The latest first."""
    return sorted((int(path.name) for path in folder.glob("*") if path.name.isdecimal()), reverse=True)


def _write_checksums(folder: Path) -> None:
    files.write_versioned(folder / _CHECKSUMS, {"format_version": FORMAT_VERSION, "files": checksums.of_folder(folder)})


def _verify(folder: Path, remedy: str) -> None:
    """The first release wrote no checksums."""
    if (folder / _CHECKSUMS).exists():
        checksums.verify(folder, files.read_versioned(folder / _CHECKSUMS, FORMAT_VERSION)["files"], remedy)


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
