"""Spends each variant's budget of trials, and hands the winner's model to the variant's first run."""

import shutil
from collections.abc import Callable
from pathlib import Path

from hetero_mmoe.storage import files
from hetero_mmoe.studies import search
from hetero_mmoe.studies.runs import claimed, run_folder
from hetero_mmoe.studies.trials import Trial, Tuning
from hetero_mmoe.studies.worker import Worker

_NOT_OF_THE_MODEL = ("record.json", "losses.json", "data")  # a run links its own copy of the data


def tune(tuning: Tuning, worker: Worker, say: Callable[[str], object]) -> None:
    """Does the trials that are left, one after another, unless another process is at them."""
    with claimed(tuning.folder / ".claim-tuning") as is_ours:
        if not is_ours:
            say(f"{tuning.variant.name}: another process is tuning it.")
            return
        if tuning.has_only_failures:  # their cause may have been mended
            tuning.forget()
        while not tuning.is_over:
            trial = next((trial for trial in tuning.trials if not trial.is_over), None)
            if trial:
                _attempt(trial, tuning, worker, say)
                if not trial.is_over:  # a crash or a full disk, which must not use up the budget
                    return
            else:
                tuning.add(search.proposed(tuning.variant, tuning.trials))
        winner = tuning.winner
        if winner and winner.variant.learner == "ranker":
            _hand_over(winner, run_folder(tuning.folder, winner.seed))


def _attempt(trial: Trial, tuning: Tuning, worker: Worker, say: Callable[[str], object]) -> None:
    settings = " ".join(f"{key}={value}" for key, value in trial.settings.items())
    say(f"[{trial.number + 1}/{tuning.budget}] {trial}: {settings or 'its own settings'}")
    trial.folder.mkdir(exist_ok=True)
    trial.begin()
    reason = worker.perform(trial)
    if reason:
        trial.fail(reason)
    if trial.error:
        say(f"    {trial} failed: {trial.error}")
    else:
        say(f"    {trial}: validation loss {trial.loss:.5f}, {trial.outcome} after {trial.record()['seconds']:,.0f} s.")


def _hand_over(winner: Trial, folder: Path) -> None:
    """The first seed would train the very same model again. With a copy, it only has to be evaluated."""
    if not folder.exists():
        with files.atomic(folder) as partial:
            shutil.copytree(
                winner.folder, partial, ignore=lambda at, _: _NOT_OF_THE_MODEL if at == str(winner.folder) else ()
            )
