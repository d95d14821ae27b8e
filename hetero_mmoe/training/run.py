"""One model's run: steps, validation, early stopping, checkpoints and resuming."""

import dataclasses
import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from hetero_mmoe import compiling
from hetero_mmoe.activity import doing
from hetero_mmoe.cores import prefetched
from hetero_mmoe.data.chosen_settings import in_force
from hetero_mmoe.data.decisions import decisions, in_words
from hetero_mmoe.data.heavy_users import describe_cap
from hetero_mmoe.devices import cluster
from hetero_mmoe.devices.placement import on_host
from hetero_mmoe.devices.runtime import stop_requests
from hetero_mmoe.errors import InputError
from hetero_mmoe.scoring.task_metrics import Scores
from hetero_mmoe.storage import files
from hetero_mmoe.storage.saved_model import best_model
from hetero_mmoe.storage.workdir import Workdir
from hetero_mmoe.training.checkpoint import Checkpoints
from hetero_mmoe.training.job import Job
from hetero_mmoe.training.journal import Journal, journal
from hetero_mmoe.training.step import Report, State, Trainer
from hetero_mmoe.training.step_schedule import StepSchedule
from hetero_mmoe.warm_start import carry_over


class Run:
    def __init__(self, workdir: Workdir, job: Job, init_from: Workdir | None = None) -> None:
        self._init_from = init_from
        self._workdir, self._store, self._config, self._job = workdir, workdir.store, workdir.config.train, job
        self._placement, self._feed = self._job.placement, self._job.feed
        self._checkpoints = Checkpoints(workdir.path)
        self.progress = self._checkpoints.to_resume()
        restarts = not init_from and any(field.restarts for field in workdir.fitted.fields)
        self.step_schedule = StepSchedule(self._config, self._feed.steps_per_epoch, restarts)
        self._trainer = (
            _warm_trainer(workdir, job, self.step_schedule.last) if init_from else job.trainer(self.step_schedule.last)
        )
        self._parameters = jax.jit(self._trainer.parameters)

    def finish(self, *announced: str, goes_on: Callable[[], bool] = lambda: True) -> None:
        """Takes the steps that are left, if any. After each validation, `goes_on` may end it where it is."""
        if not self.progress.finished:
            with (
                journal(self._workdir.path, self.progress.step, self.step_schedule.last) as log,
                stop_requests() as stop,
            ):
                for line in announced:
                    log.say(line)
                self._fit(log, stop, goes_on)

    def _fit(self, log: Journal, stop: threading.Event, goes_on: Callable[[], bool]) -> None:
        progress, step_schedule = self.progress, self.step_schedule
        decided = decisions(self._workdir.fitted, self._workdir.config)
        if self._store.description.next_item:
            decided["settings"] = in_force(self._workdir.config)
        cluster.by_leader(lambda: files.write_json(self._workdir.path / "decisions.json", decided))
        lines = carry_over.in_words(self._workdir, self._init_from) if self._init_from else in_words(decided)
        for line in [
            *lines,
            *describe_cap(self._store),
            *(f"Passed over a checkpoint: {x}" for x in self._checkpoints.damage),
        ]:
            log.say(line)
        log.say(
            f"{f'Resuming at step {progress.step:,} of' if progress.step else 'Training for up to'} "
            f"{step_schedule.last:,} steps on {jax.device_count()} {jax.default_backend()} device(s)."
        )
        state, steps = self._first_state(), range(progress.step, step_schedule.last)
        if self._init_from and not progress.step:
            self._validate(state, log)
        batches = prefetched(lambda step: self._placement.put(self._feed.load(step)), steps)
        step = self._placement.training_step(self._trainer.step, state, first := next(batches), step_schedule.last)
        batches = itertools.chain([first], batches)
        restart = jax.jit(self._trainer.restarted, out_shardings=self._placement.shardings(state))
        while not progress.finished:
            if step_schedule.restarts_tables(progress.step):
                state = restart(state)
            count = step_schedule.next_pause(progress.step) - progress.step
            state = self._advance(step, state, itertools.islice(batches, count), stop, log)
            stops = cluster.anyone(stop.is_set())
            if step_schedule.validates(progress.step):
                self._validate(state, log)
                if not goes_on():
                    return
            if step_schedule.saves(progress.step) or stops:
                self._save(state)
            if stops and not progress.finished:
                raise KeyboardInterrupt(f"Saved at step {progress.step:,}. The same command resumes.")

    @doing("Judging the best model")
    def results(self) -> tuple[dict[str, Any], dict[str, Scores]]:
        """Returns the content of metrics.json, and the best model's scores."""
        results, scores = self._job.judged(best_model(self._workdir.path, self._placement.sharding))
        return results | {"train": self.record()}, scores

    def record(self) -> dict[str, Any]:
        """Returns the `train` of metrics.json."""
        progress = self.progress
        run: dict[str, Any] = {"steps": progress.step, "rows_per_s": progress.rows / progress.seconds}
        return run | {"input_wait": progress.waiting_seconds / progress.seconds, "best_step": progress.best_step}

    @doing("Setting up the model")
    def _first_state(self) -> State:
        arguments, step = (np.uint32(self._workdir.config.seed), self._feed.example()), self.progress.step
        if not (step or self._init_from):
            return self._placement.placed(self._trainer.initial, *arguments)
        like = jax.eval_shape(State.by_path, bundled := jax.eval_shape(self._trainer.initial, *arguments))
        if step or not self._init_from:
            state = on_host(self._checkpoints.restore(step, like, self._placement.sharding))
        else:

            def initial() -> State:
                return jax.device_get(
                    jax.jit(self._trainer.initial, compiler_options=compiling.options("once"))(*arguments)
                ).by_path()

            state = self._trainer.resumable(carry_over.carried_over(self._init_from, self._workdir, initial, like))
        if self._init_from:
            state = state._replace(total_steps=np.array(self.step_schedule.last, np.int32))
        return self._placement.from_host(state.bundled(bundled.bundles))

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
            rows += self._feed.size(progress.step)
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

    @doing("Validating")
    def _validate(self, state: State, log: Journal) -> None:
        """Keeps the model if its loss is the lowest yet."""
        progress, config = self.progress, self._config
        params = self._placement.from_host(state.bundles.split(on_host(self._parameters(state))))
        if self._init_from and not progress.step:
            validated = self._job.validate_start(params, self._init_from)
        else:
            validated = self._job.validated(params)
        params, tasks, loss, summary, counts = validated
        self._check_finite("validation score", loss)
        progress.evaluations_since_best += self.step_schedule.counts_for_patience(progress.step)
        # With no label to judge by, the loss stays 0, and the latest model is the best guess.
        if progress.best_loss is None or loss < progress.best_loss or loss == 0:
            self._checkpoints.save_model(progress.step, on_host(params), counts)
            progress.best_step, progress.best_loss, progress.evaluations_since_best = progress.step, loss, 0
        impatient = 0 < config.patience <= progress.evaluations_since_best
        progress.finished = progress.step == self.step_schedule.last or impatient
        log.record(progress.step, "valid", tasks)
        log.say(f"Step {progress.step:,}: {summary}{' (best)' * (progress.best_step == progress.step)}")

    @doing("Saving a checkpoint")
    def _save(self, state: State) -> None:
        self._check_finite("parameter", jax.device_get(_sums(state)))
        self._checkpoints.save(on_host(state).by_path(), self.progress)

    def _check_finite(self, what: str, values: Any) -> None:
        if not np.isfinite(values).all():
            saved = self._checkpoints.progress().step
            kept = f"The checkpoint of step {saved:,} is kept." if saved else "No checkpoint was due before that."
            raise InputError(
                f"Training stopped: a {what} is not finite at step {self.progress.step:,}. {kept} "
                "Try a lower train.learning_rate, in a new --workdir."
            )


def _warm_trainer(workdir: Workdir, job: Job, steps: int) -> Trainer:
    """Its number of rows is rounded, so that tomorrow's step is the same program and need not be compiled again."""
    trainer = job.trainer(steps)
    rows = trainer.training_rows + workdir.fitted.warm_start["earlier_rows"]  # the pull on the tables fades with all
    rows = round(2 ** (round(4 * math.log2(rows)) / 4))
    return dataclasses.replace(trainer, training_rows=rows, fresh=carry_over.new_paths(workdir))


@jax.jit
def _sums(state: State) -> list[jax.Array]:
    """Returns each array's sum, which shows a number that is not finite without bringing a table to the host."""
    return [array.sum(dtype=float) for array in jax.tree.leaves((state.average, state.tables))]
