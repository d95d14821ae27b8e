"""The training loop: steps, validation, early stopping, checkpoints and resuming."""

import contextlib
import dataclasses
import itertools
import math
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from hetero_mmoe import files
from hetero_mmoe.config import Config, TrainConfig
from hetero_mmoe.data.batches import prefetched
from hetero_mmoe.data.store import Store
from hetero_mmoe.errors import InputError, suggest
from hetero_mmoe.training import cluster
from hetero_mmoe.training.checkpoint import Checkpoints
from hetero_mmoe.training.feed import Feed
from hetero_mmoe.training.journal import Journal, journal
from hetero_mmoe.training.scoring import Scorer, judge, ranker
from hetero_mmoe.training.step import Learner, Report, State
from hetero_mmoe.workdir import Workdir, is_workdir_of, open_workdir, start_or_resume

__all__ = ["train"]

_AUTOMATIC_EPOCHS, _AUTOMATIC_STEPS = 4, 1000
_FEWEST_STEPS_BETWEEN_VALIDATIONS = 50


def train(config: Config, store: Store, workdir: Path) -> dict[str, Any]:
    """Trains, or goes on from the last checkpoint, and returns what it writes to metrics.json."""
    _check_tasks(config.train, store)
    _check_devices(config)
    with contextlib.ExitStack() as lock:
        cluster.by_leader(lambda: lock.enter_context(files.locked(workdir, wait=False)))
        cluster.by_leader(lambda: start_or_resume(workdir, config, store))
        if cluster.anyone(not is_workdir_of(workdir, config, store)):
            raise InputError(f"Every process needs the same config and data, and must see the same {workdir}.")
        run = _Run(dataclasses.replace(open_workdir(workdir), config=config))
        if not run.progress.finished:
            with journal(workdir, run.progress.step, run.total_steps) as log, _stop_requests() as stop:
                run.fit(log, stop)
        results = run.results()
        cluster.by_leader(lambda: files.write_json(workdir / "metrics.json", results))
    return results


def _check_devices(config: Config) -> None:
    if jax.process_count() > 1 and config.train.parallel != "mesh":
        raise InputError("Several processes need --config.train.parallel=mesh.")
    if config.train.shard_tables and config.model.embedding.buckets % jax.device_count():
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


class _Run:
    def __init__(self, workdir: Workdir) -> None:
        self._workdir, self._store, self._config = workdir, workdir.store, workdir.config.train
        config, rows = self._config, workdir.store.rows("train")
        self._scorer = Scorer(workdir, self._store)
        self._placement = self._scorer.placement
        self._feed = Feed(self._store, workdir.fitted, workdir.config, self._placement)
        self._checkpoints = Checkpoints(workdir.path)
        self.progress = self._checkpoints.progress()

        epoch = self._feed.plan.steps_per_epoch
        epochs = config.epochs or max(_AUTOMATIC_EPOCHS, math.ceil(_AUTOMATIC_STEPS / epoch))
        self.total_steps = min(epochs * epoch, config.steps or epochs * epoch)
        self._eval_every = config.eval_every or epoch * math.ceil(_FEWEST_STEPS_BETWEEN_VALIDATIONS / epoch)
        self._learner = Learner(ranker(workdir), config, self.total_steps, rows.stop - rows.start)
        self._parameters = jax.jit(self._learner.parameters)

    def fit(self, log: Journal, stop: threading.Event) -> None:
        progress, config = self.progress, self._config
        log.say(
            f"{f'Resuming at step {progress.step:,} of' if progress.step else 'Training for up to'} "
            f"{self.total_steps:,} steps on {jax.device_count()} {jax.default_backend()} device(s)."
        )
        state = self._first_state()
        step = self._placement.training_step(self._learner.step, state, self._feed.load(0))
        batches = prefetched(self._feed.load, range(progress.step, self.total_steps))
        epoch, restarts = self._feed.plan.steps_per_epoch, config.restart_tables and bool(state.tables)
        pauses = [config.log_every, config.checkpoint_every, self._eval_every, *[epoch] * restarts]
        restart = jax.jit(self._learner.restarted, out_shardings=self._placement.shardings(state))
        while not progress.finished:
            if restarts and progress.step and progress.step % epoch == 0:
                state = restart(state)
            until = min(self.total_steps, *(progress.step // every * every + every for every in pauses))
            state = self._advance(step, state, itertools.islice(batches, until - progress.step), stop, log)
            stops = cluster.anyone(stop.is_set())

            # Tables that have just restarted are no sign of overfitting, so then only an epoch's end counts.
            by_epoch, epoch_ends = restarts and self._eval_every < epoch, progress.step % epoch == 0
            validates = progress.step % self._eval_every == 0 or progress.step == self.total_steps
            validates |= by_epoch and epoch_ends
            if validates:
                self._validate(state, log, counts=not by_epoch or epoch_ends or progress.step < epoch)
            if validates or progress.step % config.checkpoint_every == 0 or stops:
                self._save(state)
            if stops and not progress.finished:
                raise KeyboardInterrupt(f"Saved at step {progress.step:,}. The same command resumes.")

    def results(self) -> dict[str, Any]:
        params, results = self._checkpoints.best_model(self._placement.sharding), dict[str, Any]()
        for split in ("valid", "test"):
            rows = self._store.rows(split)
            results[split] = judge(self._store, rows, self._scorer.scores(params, rows))
        progress = self.progress
        speed = progress.rows / progress.seconds
        return results | {
            "train": {
                "steps": progress.step,
                "rows_per_s": speed,
                "input_wait": progress.waiting_seconds / progress.seconds,
                "best_step": progress.best_step,
            }
        }

    def _first_state(self) -> State:
        arguments, step = (np.uint32(self._workdir.config.seed), self._feed.example()), self.progress.step
        if step:
            like = jax.eval_shape(self._learner.initial, *arguments)
            return self._checkpoints.restore(step, like, self._placement.sharding)
        return self._placement.placed(self._learner.initial, *arguments)

    def _advance(self, step: Any, state: State, batches: Iterator[Any], stop: threading.Event, log: Journal) -> State:
        """Takes a step for each batch. Several processes must stop at one step, so they go on to the last."""
        started, reports = time.perf_counter(), list[Report]()
        waiting_since = started
        for groups in batches:
            self.progress.waiting_seconds += time.perf_counter() - waiting_since
            state, report = step(state, groups)
            jax.block_until_ready(reports[-1:])  # the host stays one step ahead, and no more
            reports.append(report)
            if stop.is_set() and jax.process_count() == 1:
                break
            waiting_since = time.perf_counter()
        self._account(jax.device_get(reports), started, log)
        return state

    def _account(self, reports: list[Report], started: float, log: Journal) -> None:
        progress, seconds, rows = self.progress, time.perf_counter() - started, 0
        for report in reports:
            rows += self._feed.plan.size(progress.step)
            progress.step += 1
            self._check_finite("loss", [*report.losses, report.gradient_norm])
        progress.rows += rows
        progress.seconds += seconds
        losses = np.sum([report.losses for report in reports], axis=0, dtype=float) * self._config.batch_size / rows
        values = {
            "loss": dict(zip([task.name for task in self._store.description.tasks], losses.tolist(), strict=True)),
            "gradient_norm": float(reports[-1].gradient_norm),
            "learning_rate": float(reports[-1].rate),
            "rows_per_s": rows / seconds,
        }
        log.record(progress.step, "train", values)
        log.show(progress.step, f"loss {losses.sum():.4f}, {rows / seconds:,.0f} rows/s")

    def _validate(self, state: State, log: Journal, counts: bool) -> None:
        """Keeps the model if its loss, in which a task counts by its rows and its weight, is the lowest yet."""
        progress, config, rows = self.progress, self._config, self._store.rows("valid")
        params = self._parameters(state)
        scores = self._scorer.scores(params, rows)
        self._check_finite("validation score", scores)
        tasks = judge(self._store, rows, scores)
        terms = [
            config.task_weights.get(name, 1) * task["rows"] * (task["logloss"] or 0) for name, task in tasks.items()
        ]
        loss = sum(terms) / len(scores)
        progress.evaluations_since_best += counts
        # With no label to judge by, the loss stays 0, and the latest model is the best guess.
        if progress.best_loss is None or loss < progress.best_loss or loss == 0:
            self._checkpoints.save_model(progress.step, params)
            progress.best_step, progress.best_loss, progress.evaluations_since_best = progress.step, loss, 0
        progress.finished = progress.step == self.total_steps or 0 < config.patience <= progress.evaluations_since_best
        log.record(progress.step, "valid", tasks)
        aucs = "".join(f", {name} AUC {task['auc']:.4f}" for name, task in tasks.items() if task["auc"] is not None)
        best = " (best)" if progress.best_step == progress.step else ""
        log.say(f"Step {progress.step:,}: validation loss {loss:.4f}{best}{aucs}")

    def _save(self, state: State) -> None:
        self._check_finite("parameter", jax.device_get(_sums(state)))
        self._checkpoints.save(state, self.progress)

    def _check_finite(self, what: str, values: Any) -> None:
        if not np.isfinite(values).all():
            saved = self._checkpoints.progress().step
            kept = f"The checkpoint of step {saved:,} is kept." if saved else "No checkpoint was due before that."
            raise InputError(
                f"Training stopped: a {what} is not finite at step {self.progress.step:,}. {kept} "
                "Try a lower train.learning_rate, in a new --workdir."
            )


@jax.jit
def _sums(state: State) -> list[jax.Array]:
    """One number that is not finite spoils its array's sum, and no table has to come to the host."""
    return [array.sum(dtype=float) for array in jax.tree.leaves((state.average, state.tables))]


@contextlib.contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM sets the event, so that the loop can save. A second acts at once."""
    stop = threading.Event()
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()

    def restore() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def request(*_: Any) -> None:
        stop.set()
        restore()

    handlers = {number: signal.signal(number, request) for number in numbers}
    try:
        yield stop
    finally:
        restore()
