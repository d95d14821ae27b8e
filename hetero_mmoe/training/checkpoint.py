"""Saves a run's state and its best model so that each appears whole or not at all, and finds where to resume."""

import contextlib
import dataclasses
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from hetero_mmoe.devices import cluster
from hetero_mmoe.devices.placement import format_path, to_host
from hetero_mmoe.errors import InputError
from hetero_mmoe.storage import files
from hetero_mmoe.storage.saved_model import (
    MODELS,
    Params,
    Shardings,
    list_saved_steps,
    read_arrays,
    verify,
    write_arrays,
    write_checksums,
)
from hetero_mmoe.training import packing
from hetero_mmoe.training.state import TrainState

FORMAT_VERSION = 1
_PROGRESS = "progress.json"
_STORED_NAMES = {"params": "dense", "optimizer_state": "moments"}  # of the state's fields, where they differ


@dataclass
class Progress:
    """All that a resumed run needs besides the `TrainState`."""

    step: int = 0
    rows: int = 0
    seconds: float = 0.0
    waiting_seconds: float = 0.0
    best_step: int | None = None
    best_loss: float | None = None
    evaluations_since_best: int = 0
    finished: bool = False


class Checkpoints:
    """The last two are kept while a run goes on, each with its best model."""

    def __init__(self, workdir: Path) -> None:
        self._workdir = workdir
        self._states = workdir.absolute() / "checkpoints"
        self._models = workdir.absolute() / MODELS
        self.damage: list[str] = []  # what is wrong with the checkpoints that were passed over

    def list_steps(self) -> list[int]:
        """Returns the steps that have a checkpoint, the latest first."""
        return list_saved_steps(self._states)

    def read_progress(self) -> Progress:
        """Returns the progress of the latest whole checkpoint, of a finished run's metrics.json, or of a new run."""
        progress = self._read_latest_progress()
        if progress.finished:
            return progress
        return self._read_finished_progress() or progress

    def find_resume_point(self) -> Progress:
        """Returns `read_progress()`, but refuses to start again from step 0 where that would delete a model."""
        progress = self.read_progress()
        if progress.step or not list_saved_steps(self._models):
            return progress
        died_before_first_checkpoint = any(files.is_leftover(path) for path in self._states.glob("*"))
        if died_before_first_checkpoint and not self.damage:
            return progress
        cause = self.damage[0] if self.damage else f"{self._states} is missing or empty."
        raise InputError(
            f"{cause} So the run cannot go on. Its best model so far still works, for `predict`, `evaluate` and "
            "`export`. To train again, use a new workdir."
        )

    def save(self, state: TrainState, progress: Progress) -> None:
        folder = self._states / str(progress.step)
        arrays = _name_arrays(packing.unpack(to_host(state)))
        arrays = {name: array for name, array in arrays.items() if array.size}  # Orbax refuses empty ones
        record = {"format_version": FORMAT_VERSION, "progress": dataclasses.asdict(progress)}
        cluster.run_on_leader(lambda: files.remove(folder))  # a damaged one
        with cluster.atomic(folder) as partial:
            write_arrays(partial, arrays)
            cluster.run_on_leader(lambda: files.write_json(partial / _PROGRESS, record))
            cluster.run_on_leader(lambda: write_checksums(partial))
        cluster.run_on_leader(lambda: self._prune(progress))

    def restore(self, step: int, shapes: TrainState, sharding: Shardings) -> TrainState:
        """Fills `Trainer.compute_state_shapes` from a checkpoint. All is on the host, but for sharded tables."""
        folder = self._states / str(step)
        stored = to_host(read_arrays(folder, sharding))
        plain_shapes = jax.eval_shape(packing.unpack, shapes)._replace(total_steps=None)
        arrays = []
        for name, like in _name_arrays(plain_shapes).items():
            array = stored.get(name) if like.size else np.zeros(like.shape, like.dtype)
            if array is None or array.shape != like.shape or array.dtype != like.dtype:
                raise InputError(f"{folder} does not fit the model at {name}. Is it from another run?")
            arrays.append(array)
        state = jax.tree.unflatten(jax.tree.structure(plain_shapes), arrays)
        return packing.pack_like(state._replace(total_steps=shapes.total_steps), shapes)

    def read_latest_arrays(self) -> dict[str, Any]:
        """Returns the latest checkpoint's arrays by their stored names, for a warm start. There may be none."""
        steps = self.list_steps()
        if not steps:
            return {}
        folder = self._states / str(steps[0])
        verify(folder, "Restore it from a copy, or delete that folder to go without.")
        return read_arrays(folder)

    def save_model(self, step: int, params: Params, save_extras: Callable[[Path], None] | None = None) -> None:
        # Until the next checkpoint prunes it, this mark tells a killed run from a copy that has no checkpoints.
        cluster.run_on_leader(lambda: files.write_text(self._states / f"{files.PARTIAL}due", ""))
        # A run that was killed before its checkpoint may have written it already.
        cluster.run_on_leader(lambda: files.remove(self._models / str(step)))
        with cluster.atomic(self._models / str(step)) as partial:
            write_arrays(partial, params)
            if save_extras:
                cluster.run_on_leader(lambda: save_extras(partial))
            cluster.run_on_leader(lambda: write_checksums(partial))

    def _read_latest_progress(self) -> Progress:
        self.damage = []
        for step in self.list_steps():
            try:
                verify(self._states / str(step), "")
                return Progress(**self._read_progress_file(step))
            except files.LaterFormatError:
                raise
            except InputError as error:
                self.damage.append(str(error).strip())
        return Progress()

    def _read_progress_file(self, step: int) -> dict[str, Any]:
        return files.read_versioned(self._states / str(step) / _PROGRESS, FORMAT_VERSION)["progress"]

    def _read_finished_progress(self) -> Progress | None:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            summary = json.loads((self._workdir / "metrics.json").read_bytes())["train"]
            if summary["best_step"] in list_saved_steps(self._models):
                return Progress(  # the file has only rates, so this is the progress of one second
                    step=summary["steps"],
                    rows=summary["rows_per_s"],
                    seconds=1.0,
                    waiting_seconds=summary["input_wait"],
                    best_step=summary["best_step"],
                    finished=True,
                )
        return None

    def _prune(self, progress: Progress) -> None:
        kept_states = {progress.step}
        kept_models = {progress.best_step}
        earlier_steps = [step for step in self.list_steps() if step < progress.step]
        if earlier_steps and not progress.finished:
            with contextlib.suppress(InputError, KeyError):
                kept_models.add(self._read_progress_file(earlier_steps[0])["best_step"])
                kept_states.add(earlier_steps[0])
        for folder, kept in ((self._states, kept_states), (self._models, kept_models)):
            for path in folder.glob("*"):
                is_outdated = path.name.isdecimal() and int(path.name) not in kept
                if is_outdated or files.is_leftover(path):
                    files.remove(path)


def _name_arrays(state: TrainState) -> dict[str, Any]:
    """Returns an unpacked state's arrays by their names in a checkpoint. `total_steps` follows from the config."""
    arrays = {}
    for field, tree in state._replace(total_steps=None)._asdict().items():
        for path, array in jax.tree.leaves_with_path({_STORED_NAMES.get(field, field): tree}):
            arrays[format_path(path).replace(".", "/")] = array  # `read_arrays` cannot tell a dot from a slash
    return arrays
