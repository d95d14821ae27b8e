"""Saves a run's state and its best model so that each appears whole or not at all, and finds where to resume."""

import contextlib
import dataclasses
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from hetero_mmoe.devices import cluster
from hetero_mmoe.errors import InputError
from hetero_mmoe.storage import files
from hetero_mmoe.storage.saved_model import (
    MODELS,
    Params,
    Shardings,
    read_arrays,
    saved_steps,
    verify,
    write_arrays,
    write_checksums,
)
from hetero_mmoe.training.step import State

FORMAT_VERSION = 1
_PROGRESS = "progress.json"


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
    """The last two are kept while a run goes on, each with its best model."""

    def __init__(self, workdir: Path) -> None:
        self._workdir = workdir
        self._states, self._models = workdir.absolute() / "checkpoints", workdir.absolute() / MODELS
        self.damage: list[str] = []  # what is wrong with the checkpoints that were passed over

    def progress(self) -> Progress:
        """Returns the progress of the latest whole checkpoint, of a finished run's metrics.json, or of a new run."""
        self.damage, found = [], Progress()
        for step in saved_steps(self._states):
            try:
                verify(self._states / str(step), "")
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
            if run["best_step"] in saved_steps(self._models):  # only the ratios of rows and seconds were kept
                return Progress(
                    run["steps"], run["rows_per_s"], 1.0, run["input_wait"], run["best_step"], finished=True
                )
        return None

    def to_resume(self) -> Progress:
        """Returns `progress`, but refuses to start again where that would delete a model."""
        progress = self.progress()
        if (
            not progress.step
            and saved_steps(self._models)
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
            write_arrays(partial, _by_path(state))
            cluster.by_leader(lambda: files.write_json(partial / _PROGRESS, saved))
            cluster.by_leader(lambda: write_checksums(partial))
        cluster.by_leader(lambda: self._prune(progress))

    def _prune(self, progress: Progress) -> None:
        states, models = {progress.step}, {progress.best_step}
        earlier = [step for step in saved_steps(self._states) if step < progress.step]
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
        found = read_arrays(path, sharding)
        for name, array in wanted.items():
            if name not in found or (found[name].shape, found[name].dtype) != (array.shape, array.dtype):
                raise InputError(f"{path} does not fit the model at {name}. Is it from another run?")
        return jax.tree.unflatten(jax.tree.structure(like), [found[name] for name in wanted])

    def steps(self) -> list[int]:
        return saved_steps(self._states)

    def squares(self) -> dict[str, Any]:
        """Returns the latest checkpoint's Adagrad sums, by the paths of their tables."""
        if not (steps := self.steps()):
            return {}
        verify(folder := self._states / str(steps[0]), "Restore it from a copy, or delete that folder to go without.")
        arrays = read_arrays(folder).items()
        return {x.removeprefix("tables/").removesuffix("/squares"): a for x, a in arrays if x.endswith("/squares")}

    def save_model(self, step: int, params: Params, save_extras: Callable[[Path], None] | None = None) -> None:
        # Until the next checkpoint prunes it, this mark tells a killed run from a copy that has no checkpoints.
        cluster.by_leader(lambda: files.write_text(self._states / f"{files.PARTIAL}due", ""))
        # A run that was killed before its checkpoint may have written it already.
        cluster.by_leader(lambda: files.remove(self._models / str(step)))
        with cluster.atomic(self._models / str(step)) as partial:
            write_arrays(partial, params)
            if save_extras:
                cluster.by_leader(lambda: save_extras(partial))
            cluster.by_leader(lambda: write_checksums(partial))


def _by_path(state: State) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}
