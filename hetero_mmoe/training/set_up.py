"""Before the first step: checks the config against the data, makes or reopens the workdir, and builds the job."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

import jax

from hetero_mmoe import plugins
from hetero_mmoe.config import Config, TrainConfig
from hetero_mmoe.data.batching.counts import find_counts_shape
from hetero_mmoe.data.fitted import Fitted
from hetero_mmoe.data.id_tables import FEWEST_BUCKETS
from hetero_mmoe.data.idle_keys import find_idle_keys, list_set_keys, refuse_idle_keys
from hetero_mmoe.data.store import Store
from hetero_mmoe.data.unsuited_presets import refuse_unsuited_preset
from hetero_mmoe.devices import cluster
from hetero_mmoe.errors import InputError, suggest
from hetero_mmoe.model.contract import check_user_classes
from hetero_mmoe.storage import files
from hetero_mmoe.storage.workdir import (
    Workdir,
    find_starting_model,
    holds_run,
    is_warm_start,
    open_saved_store,
    reopen,
    start_or_resume,
)
from hetero_mmoe.training.job import Job, Recipe, Start
from hetero_mmoe.training.loss_contract import find_broken_rule
from hetero_mmoe.training.losses import build_loss
from hetero_mmoe.training.shared_counts import share_counts


def check_keys(config: Config, store: Store | None, folder: Path, start: Start | None) -> None:
    """Refuses the keys of a new run that can have no effect, and a preset that does not suit its log."""

    def check() -> None:
        if store is not None and not holds_run(folder):
            refuse_unsuited_preset(config.preset, store.description)
            refuse_idle_keys(list_set_keys(config), find_idle_keys(config, store.description, start is not None))

    cluster.run_on_leader(check)


@contextlib.contextmanager
def open_job(config: Config, store: Store | None, folder: Path, start: Start | None = None) -> Iterator[Job]:
    """Yields the job of the workdir in `folder`, which stays locked meanwhile. All processes of a run call this."""
    _check_devices(config)
    with contextlib.ExitStack() as stack:
        fingerprint = cluster.run_on_leader(lambda: _make_workdir(config, store, folder, start, stack))
        workdir = _open_in_every_process(config, store, folder, fingerprint)
        workdir = stack.enter_context(share_counts(workdir))
        if start:
            yield start.build_job(workdir)
        else:
            job_class = plugins.find_job_class(workdir.store.description)
            yield job_class(workdir)


def _make_workdir(
    config: Config, store: Store | None, folder: Path, start: Start | None, stack: contextlib.ExitStack
) -> str:
    """Locks the folder, and makes a workdir there or checks the one that it holds. Returns the data's fingerprint."""
    if store is None:
        if not holds_run(folder):
            raise InputError("A new run needs the store, in process 0 if there are several.")
        store = open_saved_store(folder)
    if not start and is_warm_start(folder):
        raise InputError(_describe_missing_start(folder))
    _check_tasks(config.train, store)
    if start:
        start.check(store, config, folder)
    recipe: Recipe = start or plugins.find_job_class(store.description)
    stack.enter_context(files.locked(folder, wait=False))
    start_or_resume(
        folder,
        config,
        store,
        fit=functools.partial(_fit_and_check, recipe, store, folder),
        choose_settings=functools.partial(recipe.choose_settings, store),
        init_from=start.workdir.path if start else None,
    )
    return store.manifest["fingerprint"]


def _describe_missing_start(folder: Path) -> str:
    """Says how to resume a warm start that was not given its starting model."""
    starting_model = find_starting_model(folder)
    if starting_model is None:
        where = ""
    elif holds_run(starting_model):
        where = f", which is in {starting_model}"
    else:
        where = f", which was not found in {starting_model}"
    return (
        f"{folder} began from another model{where}. To resume it, name that model's folder: as --init_from of "
        "`train`, or as the `WarmStart` of `hetero_mmoe.training.loop.train`. Loading it and scoring need neither."
    )


def _fit_and_check(recipe: Recipe, store: Store, folder: Path, config: Config) -> Fitted:
    """Fits a new run's fields, and tries the user's own classes on them before anything is written."""
    fitted = recipe.fit(store, config, folder=folder)
    if config.model.users_kinds:
        counts_shape = find_counts_shape(fitted) if fitted.has_counts else None
        check_user_classes(config, fitted.fields, fitted.tasks(store.description), counts_shape)
    for kind in config.train.users_kinds:
        if kind.role == "loss":
            broken_rule = find_broken_rule(build_loss(config.train), fitted.tasks(store.description))
            if broken_rule:
                raise InputError(f"{kind.cls.__name__}, the loss {kind.name!r}, cannot be used: {broken_rule}.")
    return fitted


def _open_in_every_process(config: Config, store: Store | None, folder: Path, fingerprint: str) -> Workdir:
    workdir = reopen(folder, config, fingerprint)
    has_other_data = store is not None and store.manifest["fingerprint"] != fingerprint
    if cluster.is_set_anywhere(workdir is None or has_other_data) or workdir is None:
        raise InputError(f"Every process needs the same config and data, and must see the same {folder}.")
    return workdir


def _check_devices(config: Config) -> None:
    if jax.process_count() > 1 and config.train.parallel != "mesh":
        raise InputError("Several processes need train.parallel=mesh.")
    buckets = config.model.embedding.buckets or FEWEST_BUCKETS  # any automatic number is this times a power of two
    if config.train.shard_tables and buckets % jax.device_count():
        raise InputError(
            f"To be sharded, model.embedding.buckets must be a multiple of the {jax.device_count()} devices."
        )


def _check_tasks(config: TrainConfig, store: Store) -> None:
    tasks = store.manifest["summary"]["splits"]["train"]["tasks"]
    for name in config.task_weights:
        if name not in tasks:
            raise InputError(f"Config key train.task_weights.{name} names no task. {suggest(name, tasks)}")
    labelled = [name for name, summary in tasks.items() if summary["rate"] is not None]
    if not any(config.task_weights.get(name, 1) for name in labelled):
        raise InputError("No training row has a final label and a weight above 0. Check `window` and the weights.")
