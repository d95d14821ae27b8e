"""The bookkeeping around the loop: resuming, logging, keeping the best model, early stopping and checkpoints."""

import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from hetero_mmoe import compiling
from hetero_mmoe.activity import doing
from hetero_mmoe.data.heavy_users import describe_cap
from hetero_mmoe.devices import cluster
from hetero_mmoe.devices.placement import to_host
from hetero_mmoe.devices.runtime import release_freed_memory
from hetero_mmoe.errors import InputError
from hetero_mmoe.scoring.task_metrics import Scores
from hetero_mmoe.storage import files
from hetero_mmoe.storage.saved_model import load_best_model
from hetero_mmoe.training.checkpoint import Checkpoints
from hetero_mmoe.training.job import Job, Validation
from hetero_mmoe.training.journal import Journal, open_journal
from hetero_mmoe.training.state import TrainState
from hetero_mmoe.training.step import Report


class Stopwatch:
    """Times some steps, and how much of that time they spent waiting for their batches."""

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self.waiting_seconds = 0.0

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._start

    def time_waits(self, batches: Iterator[Any]) -> Iterator[Any]:
        asked_at = time.perf_counter()
        for batch in batches:
            self.waiting_seconds += time.perf_counter() - asked_at
            yield batch
            asked_at = time.perf_counter()


class Run:
    """A job, and how far it has come."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.step_schedule = job.plan_steps()
        self.trainer = job.build_trainer(self.step_schedule.last_step)
        self._folder = job.workdir.path
        self._config = job.workdir.config.train
        self._checkpoints = Checkpoints(self._folder)
        self.progress = self._checkpoints.find_resume_point()
        self._journal = Journal()
        self._best_scores: Scores | None = None  # of the validation rows, if this process has found the best model

    @contextlib.contextmanager
    def open_journal(self) -> Iterator[None]:
        """Opens the logs and the progress bar, and says what is about to be trained."""
        step = self.progress.step
        with open_journal(self._folder, step, self.step_schedule.last_step) as self._journal:
            cluster.run_on_leader(lambda: files.write_json(self._folder / "decisions.json", self.job.list_decisions()))
            for line in [*self.job.describe(), *describe_cap(self.job.workdir.store)]:
                self._journal.say(line)
            for damage in self._checkpoints.damage:
                self._journal.say(f"Passed over a checkpoint: {damage}")
            opening = f"Resuming at step {step:,} of" if step else "Training for up to"
            devices = f"{jax.device_count()} {jax.default_backend()} device(s)"
            self._journal.say(f"{opening} {self.step_schedule.last_step:,} steps on {devices}.")
            yield

    @doing("Setting up the model")
    def load_state(self) -> TrainState:
        """Returns the state of the last checkpoint, or else that of step 0."""
        if self.progress.step:
            return self.job.restore_state(self.trainer, self.progress.step)
        state = self.job.initialise_state(self.trainer)
        validation = self.job.validate_initial(lambda: self.trainer.read_averaged_params(state))
        if validation:
            self._keep_if_best(validation)
        return state

    @doing("Compiling the training step")
    def compile_step(self, state: TrainState, batch: Any) -> Callable[[TrainState, Any], tuple[TrainState, Report]]:
        """XLA leaves cores idle as it compiles, so the validation is traced and compiled meanwhile."""
        lowered = self.job.placement.lower_step(self.trainer.step, state, batch)
        with ThreadPoolExecutor(1) as thread:
            compiled = thread.submit(lowered.compile, compiling.choose_step_options(self.step_schedule.last_step))
            self.job.compile_validation(lambda: self.trainer.read_averaged_params(state))
        return compiled.result()

    def log_steps(self, reports: list[Report], stopwatch: Stopwatch) -> None:
        """Counts the steps that gave these reports, and logs their mean losses."""
        progress = self.progress
        seconds = stopwatch.seconds
        rows = 0
        for report in reports:
            rows += self.job.feed.count_rows(progress.step)
            progress.step += 1
            self._check_finite("loss", [*report.task_losses, *report.auxiliary_losses.values(), report.gradient_norm])
        progress.rows += rows
        progress.seconds += seconds
        progress.waiting_seconds += stopwatch.waiting_seconds

        summed_losses = np.sum([report.task_losses for report in reports], axis=0, dtype=float)
        losses = summed_losses * self._config.batch_size / rows
        tasks = [task.name for task in self.job.workdir.tasks]
        values: dict[str, Any] = {
            "loss": dict(zip(tasks, losses.tolist(), strict=True)),
            "gradient_norm": float(reports[-1].gradient_norm),
            "learning_rate": float(reports[-1].learning_rate),
            "rows_per_s": rows / seconds,
        }
        for name in reports[-1].auxiliary_losses:
            mean = np.mean([report.auxiliary_losses[name] for report in reports], dtype=float)
            values.setdefault("auxiliary_loss", {})[name] = float(mean)
        self._journal.record(progress.step, "train", values)
        self._journal.show(progress.step, f"loss {losses.sum():.4f}, {rows / seconds:,.0f} rows/s")

    @doing("Validating")
    def validate(self, state: TrainState) -> None:
        release_freed_memory()
        self._keep_if_best(self.job.validate(self.trainer.read_averaged_params(state)))

    @doing("Saving a checkpoint")
    def save_checkpoint(self, state: TrainState) -> None:
        self._check_finite("parameter", jax.device_get(_sum_each_array((state.average, state.tables))))
        release_freed_memory()
        self._checkpoints.save(state, self.progress)

    @doing("Evaluating the best model")
    def evaluate_best_model(self) -> tuple[dict[str, Any], dict[str, Scores]]:
        """Returns the content of metrics.json, and the scores of the validation and the test rows."""
        placement = self.job.placement
        release_freed_memory()
        params = load_best_model(self._folder, placement.sharding if placement.shards_tables else None)
        metrics, scores = self.job.evaluate(params, self._best_scores)
        return metrics | {"train": self.summarise()}, scores

    def summarise(self) -> dict[str, Any]:
        """Returns the `train` section of metrics.json."""
        progress = self.progress
        return {
            "steps": progress.step,
            "rows_per_s": progress.rows / progress.seconds,
            "input_wait": progress.waiting_seconds / progress.seconds,
            "best_step": progress.best_step,
        }

    def _keep_if_best(self, validation: Validation) -> None:
        """Saves the model if its loss is the lowest yet, and ends the run at its last step or by early stopping."""
        progress = self.progress
        self._check_finite("validation score", validation.loss)
        has_improved = progress.best_loss is None or validation.loss < progress.best_loss
        has_no_labels = validation.loss == 0  # in any validation row. The latest model is then the best guess
        is_best = has_improved or has_no_labels
        if is_best:
            release_freed_memory()  # saving copies the arrays
            self._checkpoints.save_model(progress.step, to_host(validation.params), validation.save_extras)
            self._best_scores = validation.scores
            progress.best_step = progress.step
            progress.best_loss = validation.loss
            progress.evaluations_since_best = 0
        elif self.step_schedule.counts_for_patience(progress.step):
            progress.evaluations_since_best += 1
        patience = self._config.patience  # 0 never stops early
        stops_early = patience > 0 and progress.evaluations_since_best >= patience
        progress.finished = stops_early or progress.step == self.step_schedule.last_step

        self._journal.record(progress.step, "valid", validation.metrics)
        mark = " (best)" if is_best else ""
        self._journal.say(f"Step {progress.step:,}: {validation.summary}{mark}")

    def _check_finite(self, what: str, values: Any) -> None:
        if np.isfinite(values).all():
            return
        saved_step = self._checkpoints.read_progress().step
        kept = f"The checkpoint of step {saved_step:,} is kept." if saved_step else "No checkpoint was due before that."
        raise InputError(
            f"Training stopped: a {what} is not finite at step {self.progress.step:,}. {kept} "
            "Try a lower train.learning_rate, in a new workdir."
        )


@jax.jit
def _sum_each_array(tree: Any) -> list[jax.Array]:
    """A sum shows a number that is not finite, with no need to bring a whole table to the host."""
    return [array.sum(dtype=float) for array in jax.tree.leaves(tree)]
