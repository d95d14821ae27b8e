"""Trains what a description asks for, in a workdir."""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax

from hetero_mmoe.config import Config, TrainConfig
from hetero_mmoe.data.clock import format_time
from hetero_mmoe.data.fitted import Fitted, fit
from hetero_mmoe.data.id_tables import FEWEST_BUCKETS
from hetero_mmoe.data.idle_keys import find_idle_keys, find_set_keys, refuse_idle_keys
from hetero_mmoe.data.store import Store
from hetero_mmoe.devices import cluster
from hetero_mmoe.errors import InputError, suggest
from hetero_mmoe.model.contract import check_shapes
from hetero_mmoe.next_item.job import NextItemJob
from hetero_mmoe.next_item.pretraining import with_pretraining
from hetero_mmoe.next_item.pretraining_job import PretrainingJob
from hetero_mmoe.scoring.task_metrics import Scores
from hetero_mmoe.storage import files, outputs
from hetero_mmoe.storage.saved_model import MODELS, saved_steps
from hetero_mmoe.storage.workdir import NEXT_ITEM, Workdir, holds_run, reopen, start_or_resume
from hetero_mmoe.training.ranking import RankingJob
from hetero_mmoe.training.run import Run
from hetero_mmoe.training.shared_counts import with_shared_counts
from hetero_mmoe.training.step_schedule import StepSchedule
from hetero_mmoe.warm_start.start import WarmStart

__all__ = ["train"]


def train(config: Config, store: Store | None, workdir: Path, start: WarmStart | None = None) -> dict[str, Any]:
    """Trains, or goes on from the last checkpoint, and returns what it writes to metrics.json.

    With a `start`, the config is its `config(...)`, and the store was loaded with its `earlier`.
    Of several processes, only process 0 needs the `store`: the others map its copy in the workdir.
    """
    check_keys(config, store, workdir, start)
    return train_and_score(config, store, workdir, start)[0]


def check_keys(
    config: Config, store: Store | None, workdir: Path, start: WarmStart | None, flags: Iterable[str] = ()
) -> None:
    """Refuses the keys of a new run that can have no effect. A warm start is not blamed for those that it inherits.

    A config does not show a key that was set to its default, so the command line adds the keys of its `flags`.
    """
    keys = find_set_keys(config, start.workdir.config) if start else [*flags, *find_set_keys(config, Config())]

    def check() -> None:
        if store is not None and not holds_run(workdir):
            refuse_idle_keys(keys, config, find_idle_keys(config, store.description, start is not None))

    cluster.by_leader(check)


def train_and_score(
    config: Config, store: Store | None, workdir: Path, start: WarmStart | None = None
) -> tuple[dict[str, Any], dict[str, Scores]]:
    """Trains as `train` does, and also returns the scores of the validation and the test rows."""
    with started(config, store, workdir, start) as run:
        run.finish()
        results, scores = run.results()
        cluster.by_leader(lambda: files.write_json(workdir / "metrics.json", results))
    return results, scores


@contextlib.contextmanager
def started(config: Config, store: Store | None, workdir: Path, start: WarmStart | None = None) -> Iterator[Run]:
    """Makes or resumes the workdir, holds its lock, and yields the run with its steps still to take."""
    if jax.process_count() > 1 and config.train.parallel != "mesh":
        raise InputError("Several processes need --config.train.parallel=mesh.")
    _check_shards(config)
    check_shapes(config.model)
    with contextlib.ExitStack() as lock:
        fingerprint = cluster.by_leader(lambda: _set_up(config, store, workdir, start, lock))
        opened = reopen(workdir, config, fingerprint)
        if store is not None and store.manifest["fingerprint"] != fingerprint:
            opened = None
        if cluster.anyone(opened is None) or opened is None:
            raise InputError(f"Every process needs the same config and data, and must see the same {workdir}.")
        if start and jax.process_count() > 1 and not saved_steps(workdir / MODELS):
            start.check_labels(opened.store, config)  # only now do all processes have the data, and scoring takes all
        if opened.fitted.pretraining and not (workdir / NEXT_ITEM / "metrics.json").exists():
            _pretrain(opened.next_item_run())
        opened = lock.enter_context(with_shared_counts(opened))
        job = (NextItemJob if opened.store.description.next_item else RankingJob)(opened)
        yield Run(opened, job, start.workdir if start else None)


def _set_up(
    config: Config, store: Store | None, workdir: Path, start: WarmStart | None, lock: contextlib.ExitStack
) -> str:
    """Does the leader's part of a start, and returns the fingerprint of the data."""
    if store is None:
        raise InputError("Process 0 needs the store.")
    _check_tasks(config.train, store)
    fitted, choices = functools.partial(_fitted, workdir, store), None
    if start:
        start.check_apart(workdir)
        fitted, choices = functools.partial(start.fitted, store), start.choices(store, config)
        if jax.process_count() == 1 and not saved_steps(workdir / MODELS):
            start.check_labels(store, config)
    lock.enter_context(files.locked(workdir, wait=False))
    start_or_resume(workdir, config, store, fitted, choices)
    if start:
        start.copy_next_item(workdir)
    return store.manifest["fingerprint"]


def _pretrain(workdir: Workdir) -> None:
    """Trains the next-item model whose scores the ranker reads. Its metrics.json marks it as finished."""
    cluster.by_leader(lambda: workdir.path.mkdir(exist_ok=True))
    run, count = Run(workdir, PretrainingJob(workdir)), workdir.store.rows("train").stop
    until = format_time(int(workdir.store.impressions["time"][:count].max()), workdir.store.description.timezone)
    run.finish(f"First, a next-item model learns from {count:,} events, up to {until}. The ranker follows.")
    cluster.by_leader(lambda: files.write_json(workdir.path / "metrics.json", {"train": run.record()}))


def _fitted(workdir: Path, store: Store, config: Config) -> Fitted:
    """Returns what a new run learns from the training rows."""
    epoch = math.ceil(store.rows("train").stop / config.train.batch_size)
    steps = StepSchedule(config.train, epoch, restarting=False).last
    return with_pretraining(_selected(workdir, config, store), store, config, steps)


def _selected(workdir: Path, config: Config, store: Store) -> Fitted:
    """Returns what is fitted, with only the fields that `data.select` picks."""
    if not config.data.select.k:
        return fit(store, config)
    from hetero_mmoe.selection.ranker_fields import select_fields  # few runs need mRMR

    fitted, selection = select_fields(store, fit(store, config), config.data)
    outputs.check_json(workdir / "selection.json", saved := selection.to_json())
    files.write_json(workdir / "selection.json", saved)
    return fitted


def _check_shards(config: Config) -> None:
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
    if not any(task["rate"] is not None and config.task_weights.get(name, 1) for name, task in tasks.items()):
        raise InputError("No training row has a final label and a weight above 0. Check `window` and the weights.")
