"""The trials that tune a variant, as its folder in `runs` holds them. Nothing here has seen a test row.

tuning.json             the search space, and the settings of each trial that has begun
trial-N/                a run's folder. Trial 0 has the variant's own settings
trial-N/losses.json     the best validation loss so far, by the percent of the steps taken
"""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hetero_mmoe.config import as_dict
from hetero_mmoe.storage import files
from hetero_mmoe.storage.changes import refuse_changes
from hetero_mmoe.studies.experiment import Experiment, Variant, with_settings
from hetero_mmoe.studies.runs import Run, variant_folder

FORMAT_VERSION = 1
_PLAN, _LOSSES = "tuning.json", "losses.json"


@dataclass(frozen=True)
class Trial(Run):
    number: int
    settings: dict[str, Any]
    earlier: tuple["Trial", ...] = dataclasses.field(repr=False, compare=False)

    def __str__(self) -> str:
        return f"{self.variant.name}, trial {self.number}"

    @property
    def is_over(self) -> bool:
        return self.status == "finished"

    @property
    def outcome(self) -> str:
        """One that `failed` met an error in learning, which its settings may have caused. That trial is spent."""
        if not self.is_over:
            return "unfinished"
        if self.error:
            return "failed"
        return "stopped early" if self.record()["stopped_early"] else "complete"

    @property
    def error(self) -> str | None:
        return self.record().get("error") if self.is_over else self.failure

    @property
    def config_in_force(self) -> dict[str, Any]:
        """The config with the defaults that a ranker chose from the data."""
        path = self.folder / "config.json"
        return json.loads(path.read_text(encoding="utf-8")) if path.exists() else as_dict(self.config)

    @property
    def losses(self) -> dict[int, float]:
        path = self.folder / _LOSSES
        if not path.exists():
            return {}
        return {int(percent): loss for percent, loss in files.read_versioned(path, FORMAT_VERSION)["losses"].items()}

    @property
    def loss(self) -> float | None:
        return min(self.losses.values(), default=None)

    def report(self, percent: int, loss: float) -> None:
        losses = {str(at): value for at, value in (self.losses | {percent: loss}).items()}
        files.write_versioned(self.folder / _LOSSES, {"format_version": FORMAT_VERSION, "losses": losses})


@dataclass(frozen=True)
class Tuning:
    variant: Variant  # before tuning
    folder: Path
    budget: int

    @property
    def trials(self) -> list[Trial]:
        """Those within the budget that have begun."""
        trials = list[Trial]()
        for number, settings in enumerate(self._plan()["settings"][: self.budget]):
            variant, folder = with_settings(self.variant, settings), self.folder / f"trial-{number}"
            trials.append(Trial(variant, variant.seeds[0], folder, number, settings, tuple(trials)))
        return trials

    @property
    def is_over(self) -> bool:
        trials = self.trials
        return (len(trials) == self.budget or self._plan()["exhausted"]) and all(trial.is_over for trial in trials)

    @property
    def winner(self) -> Trial | None:
        """The complete trial with the lowest loss, once all are over. A tie goes to the earlier."""
        complete = [trial for trial in self.trials if trial.outcome == "complete"] if self.is_over else []
        return min(complete, key=lambda trial: trial.loss or 0, default=None)

    def check(self) -> None:
        """Refuses another search than the one begun, and more trials once the winner's runs may have read test rows."""
        before = self._plan()["search"]
        if before != self.variant.search and not self.has_only_failures:
            refuse_changes(self.folder, "another search", [f"it was {before} and is now {self.variant.search}"])
        done = len(self._plan()["settings"])
        if self.has_runs and not done:
            refuse_changes(self.folder, "no tuning", ["the variant would now be tuned, unless `untuned` lists it"])
        if self.has_runs and (done > self.budget or not self.is_over):
            refuse_changes(self.folder, "another budget", [f"it was chosen from {done} trials, and not {self.budget}"])

    @property
    def has_only_failures(self) -> bool:
        return not self.has_runs and all(trial.error for trial in self.trials)

    @property
    def has_runs(self) -> bool:
        return any(self.folder.glob("seed-*/*"))

    def forget(self) -> None:
        for path in [*self.folder.glob("trial-*"), self.folder / _PLAN]:
            files.remove(path)

    def add(self, settings: dict[str, Any] | None) -> None:
        """Plans the next trial. None says that the space has no more settings to try."""
        plan = self._plan()
        plan |= {"exhausted": True} if settings is None else {"settings": [*plan["settings"], settings]}
        files.write_versioned(self.folder / _PLAN, plan)

    def _plan(self) -> dict[str, Any]:
        path = self.folder / _PLAN
        if not path.exists():
            return {"format_version": FORMAT_VERSION, "search": self.variant.search, "settings": [], "exhausted": False}
        return files.read_versioned(path, FORMAT_VERSION)


def tunings_of(experiment: Experiment, workdir: Path) -> list[Tuning]:
    variants = (variant for variant in experiment.variants.values() if variant.search)
    return [Tuning(variant, variant_folder(workdir, variant.folder), experiment.trials) for variant in variants]


def with_winners(experiment: Experiment, tunings: list[Tuning]) -> Experiment:
    """Returns the experiment with each winner's settings. A variant whose `search` remains is not ready to run."""
    winners = filter(None, (tuning.winner for tuning in tunings))
    tuned = {winner.variant.name: dataclasses.replace(winner.variant, search={}) for winner in winners}
    return dataclasses.replace(experiment, variants=experiment.variants | tuned)
