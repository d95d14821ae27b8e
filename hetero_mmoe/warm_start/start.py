"""A run that starts from a trained model: its settings, its data, and whether the two go together."""

import dataclasses
import functools
import json
import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xxhash

from hetero_mmoe import plugins
from hetero_mmoe.config import Config, Settings, as_dict, flatten, resolve
from hetero_mmoe.config.resolving import load_imports
from hetero_mmoe.data.description import Description
from hetero_mmoe.data.fitted import Fitted, fields_of
from hetero_mmoe.data.heavy_users import cap_events
from hetero_mmoe.data.prepare.leaky_features import write_keep
from hetero_mmoe.data.refit import misfits
from hetero_mmoe.data.store import Store
from hetero_mmoe.devices import cluster
from hetero_mmoe.errors import InputError
from hetero_mmoe.next_item.catalogue import find_training_events
from hetero_mmoe.storage import checksums, files
from hetero_mmoe.storage.saved_model import MODELS, best_step, saved_steps
from hetero_mmoe.storage.workdir import NEXT_ITEM, Workdir, open_workdir
from hetero_mmoe.training.job import Job
from hetero_mmoe.warm_start.broken_labels import refuse_broken_labels
from hetero_mmoe.warm_start.carried_fields import read_in_parts
from hetero_mmoe.warm_start.earlier import Earlier
from hetero_mmoe.warm_start.erasure import UserList, read_users
from hetero_mmoe.warm_start.job import WarmJob
from hetero_mmoe.warm_start.refit import extended, without_ids

_RATE, _STEPS_FOR_NEW_PARTS, _MOST_EPOCHS = 0.3, 300, 40
_NOT_INHERITED = ("imports", "train.epochs", "train.steps", "train.eval_every", "train.warm_rate")
_FREE = ("model.dropout", "model.dtype")
_FIXED = ("model.", "data.select.", "data.max_ids", "train.restart_tables")


def earlier_of(workdir: Workdir, all_rows: bool = False, forget: UserList | None = None) -> Earlier:
    """Returns what preparing new data needs to know of a model."""
    step = best_step(workdir.path)
    users = np.zeros(0, np.uint64) if forget is None else read_users(forget, workdir.store)
    content = (
        json.dumps(checksums.of_folder(workdir.path / MODELS / str(step))).encode() + users.astype("<u8").tobytes()
    )
    has_transitions = bool(workdir.store.description.next_item and workdir.config.model.aggregates)  # of all its rows
    features = tuple(field.name for field in workdir.fitted.fields)
    has_learned = step > 0 or has_transitions
    return Earlier(workdir.store, xxhash.xxh3_128_hexdigest(content), has_learned, all_rows, features, users)


def hide_learned_rows(workdir: Workdir, store: Store) -> tuple[Store, list[str]]:
    """Returns other data without the labels that the model was trained on, and a line that says so if there are any."""
    if store.manifest["fingerprint"] == workdir.store.manifest["fingerprint"]:
        return store, []
    learned = earlier_of(workdir).learned(store.description, store.sides)
    is_hidden = learned.recognise(read_in_parts(store.impressions), store.pools).may_be_learned
    is_hidden[store.rows("train")] = False
    if is_hidden[store.rows("test")].all():
        raise InputError(
            f"The model in {workdir.path} was trained on all the test rows of --data, so they cannot judge it. "
            "Give it newer rows."
        )
    if not is_hidden.any():
        return store, []
    impressions = store.impressions | {"final": store.impressions["final"] & ~is_hidden}
    said = f"{is_hidden.any(axis=1).sum():,} rows are left out of the metrics, as the model was trained on them."
    return dataclasses.replace(store, impressions=impressions), [said]


class WarmStart:
    """The model in the workdir at `path`, which is only ever read.

    Args:
        path: The workdir.
        forget: The users to erase from both logs: a table with the user column, or a list of ids.
        insist: Whether to train even on labels that the model finds wildly unlikely.
    """

    def __init__(self, path: str | os.PathLike[str], forget: UserList | None = None, insist: bool = False) -> None:
        self.workdir = open_workdir(files.expanded(path), verify=False)
        self._forget = forget
        self._insists = insist

    @functools.cached_property
    def earlier(self) -> Earlier:
        """For `datasets.load`, which then adds the model's events to the new data's. Those are verified here."""
        return earlier_of(open_workdir(self.workdir.path), forget=self._forget)

    def config(self, settings: Settings = None) -> Config:
        """Returns the model's own config with `settings`. Those that would reshape the model are refused."""
        trained = self.workdir.config
        saved = flatten(as_dict(trained))
        given = settings.given if isinstance(settings, Config) else flatten(settings or {})
        inherited = {key: value for key, value in saved.items() if key not in _NOT_INHERITED}
        config = resolve(given, trained.users_kinds | load_imports(given), inherited)
        for key, value in flatten(as_dict(config)).items():
            if key.startswith(_FIXED) and key not in _FREE and value != saved.get(key):
                raise self._refusal(f"{key} was {saved.get(key)} and is now {value}")
        for kind in config.model.outside:
            if kind not in trained.model.outside:
                raise self._refusal(f"the code of the {kind.role} {kind.name} has changed")
        return config

    def check_apart(self, workdir: Path) -> None:
        if workdir.resolve().is_relative_to(self.workdir.path.resolve()):
            raise InputError(f"--workdir={workdir} is in --init_from, which stays as it is. Name a new folder.")

    def check(self, store: Store, config: Config, folder: Path) -> None:
        """Refuses a folder or data with which the model cannot go on."""
        self.check_apart(folder)
        if self.earlier.model != store.manifest.get("earlier_model"):
            raise InputError("The data of a warm start must be loaded with `earlier=start.earlier`.")
        self._refuse_leaks(store.description)
        difference = next(self._differences(store, config), None)
        if difference:
            raise self._refusal(difference)
        if jax.process_count() == 1 and not saved_steps(folder / MODELS):
            self._check_labels(store, config)

    def build_job(self, workdir: Workdir) -> Job:
        # Scoring takes all processes, and those besides the leader have the data only now.
        if jax.process_count() > 1 and not saved_steps(workdir.path / MODELS):
            self._check_labels(workdir.store, workdir.config)
        cluster.by_leader(lambda: self._copy_next_item(workdir.path))
        job_class = plugins.find_job_class(workdir.store.description)
        return WarmJob(job_class(workdir), self.workdir)

    def _check_labels(self, store: Store, config: Config) -> None:
        """Refuses a day that the model finds wildly unlikely. It scores on the devices of the new `config`."""
        if not self._insists:
            model = dataclasses.replace(
                self.workdir, config=dataclasses.replace(self.workdir.config, train=config.train)
            )
            weights = [*self.workdir.config.train.task_weights.items(), *config.train.task_weights.items()]
            untrained = {name for name, weight in weights if not weight}
            refuse_broken_labels(model, store, untrained)

    def choose_settings(self, store: Store, config: Config) -> dict[str, Any]:
        """Returns the schedule: one epoch, or enough for new parts, with the rest slowed to move no further."""
        rows = store.rows("train").stop
        if store.description.next_item:
            rows = len(cap_events(store, find_training_events(store)))
        epoch, has_new_parts = math.ceil(rows / config.train.batch_size), any(self._new_parts(store, config))
        wanted = min(math.ceil(_STEPS_FOR_NEW_PARTS / epoch), _MOST_EPOCHS) if has_new_parts else 1
        return {"train.epochs": wanted, "train.warm_rate": _RATE / (config.train.epochs or wanted)}

    def fit(self, store: Store, config: Config, folder: Path) -> Fitted:
        old, (features, tasks) = self.workdir, self._new_parts(store, config)
        # The rows of a `next_item` task are all trained on again.
        before = 0 if store.description.next_item else old.fitted.warm_start.get("earlier_rows", 0)
        before += old.store.rows("train").stop * (self.earlier.has_learned and not store.description.next_item)
        record = {"earlier_rows": before, "new_features": features, "new_tasks": tasks}
        kept = without_ids(old.fitted, self.earlier.erased_ids)
        return dataclasses.replace(extended(kept, features, store, config), warm_start=record)

    def _copy_next_item(self, workdir: Path) -> None:
        """Copies the frozen next-item model, if the ranker has one."""
        if self.workdir.fitted.pretraining and not (workdir / NEXT_ITEM).exists():
            with files.atomic(workdir / NEXT_ITEM) as partial:
                shutil.copytree(self.workdir.path / NEXT_ITEM, partial)

    @property
    def _passed_over(self) -> set[str]:
        """The features that the model's `data.select` left out."""
        old = self.workdir
        had = {field.name for field in old.fitted.fields} | {*old.config.data.exclude, *old.store.description.left_out}
        return {field.name for field in fields_of(old.store)} - had

    def _new_parts(self, store: Store, config: Config) -> tuple[list[str], list[str]]:
        """Returns the names of the new features, and of the new tasks."""
        old = self.workdir
        known = {*(field.name for field in old.fitted.fields), *old.fitted.training_only}
        known |= self._passed_over | {*config.data.exclude, *store.description.left_out}
        names = [*(field.name for field in fields_of(store)), *store.description.training_only]
        tasks = [x.name for x in store.description.tasks if x.name not in (task.name for task in old.tasks)]
        return [name for name in names if name not in known], [] if store.description.next_item else tasks

    def _refuse_leaks(self, description: Description) -> None:
        names = [field.name for field in self.workdir.fitted.fields if field.name in description.left_out]
        if names:
            listed = " and ".join(map(repr, names))
            raise InputError(
                f"The model in {self.workdir.path} cannot carry over: it reads {listed}, which gives away a label in "
                "the new log. To train without it, leave out --init_from. If it is known before the outcome, "
                f"write {write_keep(description, *names)} in the description."
            )

    def _differences(self, store: Store, config: Config) -> Iterator[str]:
        old, new, model = self.workdir.store.description, store.description, config.model
        if bool(old.next_item) != bool(new.next_item) or old.next_item_beside != new.next_item_beside:
            yield "the `next_item` task is not that of the model"
        if bool(old.history) != bool(new.history):
            yield f"the model was trained {'with' if old.history else 'without'} `history`"
        if old.calendar and old.timezone != new.timezone:
            yield f"`timezone` was {old.timezone} and is now {new.timezone}"
        if old.recommends and old.item != new.item:
            yield f"`item` was {old.item!r} and is now {new.item!r}"
        before = {task.name: task for task in old.tasks}
        yield from (f"task {x.name!r} has another kind or `given`" for x in new.tasks if before.get(x.name, x) != x)
        if old.tasks != new.tasks and (model.mixture == "ple" or model.tables == "task"):
            yield "the tasks have changed, and with model.mixture=ple or model.tables=task each has its own experts"
        fitted, now = self.workdir.fitted, {field.name: field for field in fields_of(store)}
        yield from (f"the data does not fit, as {misfit}" for misfit in misfits(fitted, store))
        for field in fitted.fields:
            if field.name in config.data.exclude:
                yield f"data.exclude lists {field.name!r}, which the model reads"
            if (own := now.get(field.name, field)).on_event > field.on_event or own.on_candidate > field.on_candidate:
                yield f"{field.name!r} was a feature of the {'events' if field.on_event else 'candidates'} alone"
        for name in (x for x in fitted.training_only if new.training_only.get(x) != old.training_only[x]):
            yield f"`training_only` must have {name!r} as {old.training_only[name]}"

    def _refusal(self, difference: str) -> InputError:
        return InputError(
            f"The model in {self.workdir.path} cannot carry over: {difference}. Undo that, or leave out --init_from."
        )
