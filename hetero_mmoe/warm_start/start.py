"""A run that starts from a trained model: its settings, its data, and whether the two go together."""

import dataclasses
import functools
import json
import math
import os
import shutil
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xxhash

from hetero_mmoe import plugins
from hetero_mmoe.config import Config, Settings, as_dict, flatten, resolve
from hetero_mmoe.config.keys import LONGEST_WINDOW
from hetero_mmoe.config.resolving import load_imports
from hetero_mmoe.data.description import Description
from hetero_mmoe.data.fitted import Fitted
from hetero_mmoe.data.fitting import list_store_fields
from hetero_mmoe.data.heavy_users import cap_events
from hetero_mmoe.data.prepare.leaky_features import write_keep
from hetero_mmoe.data.prepare.row_source import find_row_source
from hetero_mmoe.data.store import Store
from hetero_mmoe.devices import cluster
from hetero_mmoe.errors import InputError
from hetero_mmoe.next_item.catalogue import find_training_events
from hetero_mmoe.storage import checksums, files
from hetero_mmoe.storage.changes import describe_config_change
from hetero_mmoe.storage.saved_model import MODELS, find_best_step, list_saved_steps
from hetero_mmoe.storage.workdir import NEXT_ITEM, Workdir, open_workdir
from hetero_mmoe.training.job import Job
from hetero_mmoe.warm_start.broken_labels import refuse_broken_labels
from hetero_mmoe.warm_start.carried_fields import read_in_parts
from hetero_mmoe.warm_start.differences import list_differences
from hetero_mmoe.warm_start.earlier import Earlier
from hetero_mmoe.warm_start.erasure import UserList, read_users
from hetero_mmoe.warm_start.job import WarmJob
from hetero_mmoe.warm_start.refit import extend_fitted, remove_ids

_WARM_RATE = 0.3  # the learning rate of the carried parameters over one epoch, as a share of the usual one
_STEPS_FOR_NEW_PARTS = 300  # that a new feature or task needs
_MOST_EPOCHS = 40
_KEYS_NOT_INHERITED = ("imports", "train.epochs", "train.steps", "train.eval_every", "train.warm_rate")
_FIXED_PREFIXES = ("model.", "data.select.", "data.max_ids", "train.restart_tables")  # of keys that shape the model
_FREE_KEYS: tuple[str, ...] = ("model.dropout", "model.dtype")  # which may change despite their prefix


def make_earlier(workdir: Workdir, all_rows: bool = False, forget: UserList | None = None) -> Earlier:
    """Returns what preparing new data needs to know of a model."""
    step = find_best_step(workdir.path)
    users = np.zeros(0, np.uint64) if forget is None else read_users(forget, workdir.store)
    model_checksums = json.dumps(checksums.hash_folder(workdir.path / MODELS / str(step)))
    # A recommender counts the transitions of all its training rows before the first step.
    has_transitions = bool(workdir.store.description.next_item and workdir.config.model.aggregates)
    return Earlier(
        store=workdir.store,
        model=xxhash.xxh3_128_hexdigest(model_checksums.encode() + users.astype("<u8").tobytes()),
        has_learned=step > 0 or has_transitions,
        all_rows=all_rows,
        features=tuple(field.name for field in workdir.fitted.fields),
        forget=users,
    )


def hide_learned_rows(workdir: Workdir, store: Store) -> tuple[Store, list[str]]:
    """Returns other data without the labels that the model was trained on, and a line that says so if there are any."""
    if store.manifest["fingerprint"] == workdir.store.manifest["fingerprint"]:
        return store, []
    learned = make_earlier(workdir).learned(store.description, store.sides)
    is_hidden = learned.recognise(read_in_parts(store.impressions), store.pools).may_be_learned
    is_hidden[store.rows("train")] = False
    if is_hidden[store.rows("test")].all():
        raise InputError(
            f"The model in {workdir.path} was trained on all the test rows of this data, so they cannot evaluate it. "
            "Give it newer rows."
        )
    if not is_hidden.any():
        return store, []
    impressions = store.impressions | {"final": store.impressions["final"] & ~is_hidden}
    note = f"{is_hidden.any(axis=1).sum():,} rows are left out of the metrics, as the model was trained on them."
    return dataclasses.replace(store, impressions=impressions), [note]


class WarmStart:
    """The model in the workdir at `path`, which is only ever read.

    Args:
        path: The workdir.
        forget: The users to erase from both logs: a table with the user column, or a list of ids.
        insist: Whether to train even on labels that the model finds wildly unlikely.
    """

    def __init__(self, path: str | os.PathLike[str], forget: UserList | None = None, insist: bool = False) -> None:
        self.workdir = open_workdir(files.expand_path(path), verify=False)
        self._forget = forget
        self._insists = insist

    @functools.cached_property
    def earlier(self) -> Earlier:
        """For `datasets.load`, which then adds the model's events to the new data's. Those are verified here."""
        return make_earlier(open_workdir(self.workdir.path), forget=self._forget)

    def config(self, settings: Settings = None) -> Config:
        """Returns the model's own config with `settings`. Those that would reshape the model are refused."""
        trained = self.workdir.config
        saved = flatten(as_dict(trained))
        given = settings.given if isinstance(settings, Config) else flatten(settings or {})
        inherited = {key: value for key, value in saved.items() if key not in _KEYS_NOT_INHERITED}
        kinds = trained.imported_kinds | trained.users_kinds | load_imports(given)
        config = resolve(given, kinds, inherited)
        free_keys = _FREE_KEYS
        is_ranker = not self.workdir.store.description.next_item
        if is_ranker and trained.model.is_one_pass:  # none of its weights depends on the window
            free_keys += ("model.window",)
            length = config.data.history_length
            if length > 0 and length != trained.data.history_length:
                config = resolve(given, kinds, inherited | {"model.window": min(length, LONGEST_WINDOW)})
        preset_change = describe_config_change("preset", trained.preset, config.preset)
        if trained.preset and config.preset != trained.preset:  # the model would keep that preset's keys all the same
            raise self._make_refusal(preset_change)
        for key, value in flatten(as_dict(config)).items():
            if key.startswith(_FIXED_PREFIXES) and key not in free_keys and value != saved.get(key):
                change = f"{key} was {saved.get(key)} and is now {value}"
                is_from_preset = key in config.from_preset and key not in given
                raise self._make_refusal(f"{preset_change}, so {change}" if is_from_preset else change)
        for kind in config.model.users_kinds:
            if kind not in trained.model.users_kinds:
                raise self._make_refusal(f"the code of the {kind.role} {kind.name} has changed")
        return config

    def check_apart(self, workdir: Path) -> None:
        if workdir.resolve().is_relative_to(self.workdir.path.resolve()):
            raise InputError(f"The workdir {workdir} is in the starting model's, which stays as it is. Name a new one.")

    def check(self, store: Store, config: Config, folder: Path) -> None:
        """Refuses a folder or data with which the model cannot go on."""
        self.check_apart(folder)
        if self.earlier.model != store.manifest.get("earlier_model"):
            raise InputError("The data of a warm start must be loaded with `earlier=start.earlier`.")
        self._refuse_leaks(store.description)
        difference = next(list_differences(self.workdir, store, config), None)
        if difference:
            raise self._make_refusal(difference)
        if jax.process_count() == 1 and not list_saved_steps(folder / MODELS):
            self._check_labels(store, config)

    def build_job(self, workdir: Workdir) -> Job:
        # Scoring takes all processes, and those besides the leader have the data only now.
        if jax.process_count() > 1 and not list_saved_steps(workdir.path / MODELS):
            self._check_labels(workdir.store, workdir.config)
        cluster.run_on_leader(lambda: self._copy_next_item(workdir.path))
        job_class = plugins.find_job_class(workdir.store.description)
        return WarmJob(job_class(workdir), self.workdir)

    def _check_labels(self, store: Store, config: Config) -> None:
        """Refuses a day that the model finds wildly unlikely. It scores on the devices of the new `config`."""
        if self._insists:
            return
        trained_config = self.workdir.config
        model = dataclasses.replace(self.workdir, config=dataclasses.replace(trained_config, train=config.train))
        weights = [*trained_config.train.task_weights.items(), *config.train.task_weights.items()]
        untrained_tasks = {name for name, weight in weights if not weight}
        refuse_broken_labels(model, store, untrained_tasks)

    def choose_settings(self, store: Store, config: Config) -> dict[str, Any]:
        """Returns the schedule: one epoch, or as many as a new feature or task needs.

        The carried parameters are slowed by the number of epochs, so that they move no further than in one.
        """
        epochs = 1
        if self._list_new_features(store, config) or self._list_new_tasks(store):
            steps_per_epoch = math.ceil(_count_epoch_rows(store) / config.train.batch_size)
            epochs = min(math.ceil(_STEPS_FOR_NEW_PARTS / steps_per_epoch), _MOST_EPOCHS)
        return {"train.epochs": epochs, "train.warm_rate": _WARM_RATE / (config.train.epochs or epochs)}

    def fit(self, store: Store, config: Config, folder: Path) -> Fitted:
        """Returns the model's fitted fields, with what is new in the data and without the erased ids."""
        new_features = self._list_new_features(store, config)
        fitted = remove_ids(self.workdir.fitted, self.earlier.erased_ids)
        fitted = extend_fitted(fitted, new_features, store, config)
        record = {
            "earlier_rows": self._count_earlier_rows(),
            "new_features": new_features,
            "new_tasks": self._list_new_tasks(store),
        }
        return dataclasses.replace(fitted, warm_start=record)

    def _count_earlier_rows(self) -> int:
        """Returns how many rows the model and those before it were trained on, which the new data does not repeat."""
        trained = self.workdir
        if trained.store.description.next_item:  # whose rows are all trained on again
            return 0
        rows: int = trained.fitted.warm_start.get("earlier_rows", 0)
        if self.earlier.has_learned:
            rows += trained.store.rows("train").stop
        return rows

    def _copy_next_item(self, workdir: Path) -> None:
        """Copies the frozen next-item model, if the ranker has one."""
        if self.workdir.fitted.pretraining and not (workdir / NEXT_ITEM).exists():
            with files.atomic(workdir / NEXT_ITEM) as partial:
                shutil.copytree(self.workdir.path / NEXT_ITEM, partial)

    def _list_new_features(self, store: Store, config: Config) -> list[str]:
        """A feature that `data.select` dropped from the trained model is not new, but one that was excluded is."""
        trained = self.workdir
        read = {field.name for field in trained.fitted.fields} | set(trained.fitted.training_only)
        offered = {field.name for field in list_store_fields(trained.store)}
        offered -= {*trained.config.data.exclude, *trained.store.description.left_out}
        unwanted = {*config.data.exclude, *store.description.left_out}
        names = [*(field.name for field in list_store_fields(store)), *store.description.training_only]
        return [name for name in names if name not in read | offered | unwanted]

    def _list_new_tasks(self, store: Store) -> list[str]:
        trained_names = {task.name for task in self.workdir.tasks}
        tasks = find_row_source(store.description).labelled_tasks
        return [task.name for task in tasks if task.name not in trained_names]

    def _refuse_leaks(self, description: Description) -> None:
        names = [field.name for field in self.workdir.fitted.fields if field.name in description.left_out]
        if names:
            listed = " and ".join(map(repr, names))
            raise InputError(
                f"The model in {self.workdir.path} cannot carry over: it reads {listed}, which gives away a label in "
                "the new log. To do without it, train from nothing. If it is known before the outcome, "
                f"write {write_keep(description, *names)} in the description."
            )

    def _make_refusal(self, difference: str) -> InputError:
        return InputError(
            f"The model in {self.workdir.path} cannot carry over: {difference}. Undo that, or train from nothing."
        )


def _count_epoch_rows(store: Store) -> int:
    if store.description.next_item:
        return len(cap_events(store, find_training_events(store)))
    return int(store.rows("train").stop)
