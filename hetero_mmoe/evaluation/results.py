"""Everything that the report shows, as plain numbers: the content of evaluation.json."""

import itertools
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from hetero_mmoe import metrics, plugins
from hetero_mmoe.data import ids
from hetero_mmoe.data.refit import misfits
from hetero_mmoe.data.store import Store
from hetero_mmoe.errors import InputError
from hetero_mmoe.evaluation.attended import attended
from hetero_mmoe.scoring import scorer as scoring
from hetero_mmoe.scoring.suspects import doubt_tasks
from hetero_mmoe.scoring.task_metrics import Scores, constant_warnings, counted_rows, metrics_by_task
from hetero_mmoe.storage.saved_model import best_model, best_step
from hetero_mmoe.storage.workdir import Workdir
from hetero_mmoe.tasks import scores_of
from hetero_mmoe.training.checkpoint import Checkpoints

FORMAT_VERSION = 1
_COLLAPSED = 0.9
_LENGTH_EDGES = (0, 1, 5, 17, 65, 257, 1025)


def evaluate(workdir: Workdir, store: Store) -> dict[str, Any]:
    """Metrics of the validation and test rows. Slices, reliability and gates are those of the test rows."""
    scorer = scoring.scorer(workdir, store, np.arange(store.rows("train").stop, len(store)))
    params = best_model(workdir.path)
    test = store.rows("test")
    parts, gates = [], np.zeros(())
    for output in scorer.outputs(params, test):
        parts.append(scores_of(workdir.tasks, output.logits))
        gates = gates + np.sum(np.asarray(output.gates), axis=0, dtype=float)
    scores = np.concatenate(parts)
    gate_use = _gate_use(workdir, gates / len(scores))
    found, warnings = {"test": metrics_by_task(store, test, scores)}, []
    if "valid" in store.judged:
        found = {"valid": metrics_by_task(store, valid := store.rows("valid"), scorer.scores(params, valid))} | found
        warnings += constant_warnings(store, found["valid"], workdir.config.train.task_weights)
    warnings += doubt_tasks(store, workdir.config.data.exclude, "test", found["test"])
    warnings += [
        f"The gate of {task} has collapsed: it gives {share:.0%} of its weight to expert {expert}."
        for task, shares in gate_use.items()
        for expert, share in shares.items()
        if share > _COLLAPSED and len(shares) > 1
    ]
    results = {
        "format_version": FORMAT_VERSION,
        "step": best_step(workdir.path),
        **found,
        "best_attainable": {split: _best_attainable(store, store.rows(split)) for split in found},
        "slices": {
            group: {name: metrics_by_task(store, test, scores, among) for name, among in masks.items() if among.any()}
            for group, masks in _slices(workdir.store, store, test).items()
        },
        "reliability": _reliability(store, test, scores),
        "gates": gate_use,
        "attention": attended(workdir, store, scorer, params, scores),
        "warnings": warnings,
    }
    return plugins.add_metrics(workdir, store, results)


def cautions(workdir: Workdir) -> list[str]:
    """Returns a warning if training has not finished."""
    progress = Checkpoints(workdir.path).progress()
    if progress.finished:
        return []
    step = max(progress.step, best_step(workdir.path))
    return [f"Training has not finished. This is the best model up to step {step:,}."]


def check_alike(workdir: Workdir, store: Store) -> None:
    def refuse(difference: str) -> InputError:
        return InputError(f"--data does not fit the model in {workdir.path}: {difference}. Describe it alike.")

    trained = workdir.store.description
    if store.description.next_item_beside not in (None, trained.next_item_beside):
        raise refuse("its `next_item` task is not that of the model")
    if store.description.tasks != (tasks := trained.tasks):
        wanted = ", ".join(task.name + (f" given {task.given}" if task.given else "") for task in tasks)
        raise refuse(f"the tasks must be {wanted}")
    if misfit := next(misfits(workdir.fitted, store), None):
        raise refuse(misfit)


def _best_attainable(store: Store, rows: slice) -> dict[str, Any]:
    """The metrics of the true probabilities, for the tasks whose log records them."""
    tasks, blank = store.description.tasks, np.zeros(len(store), np.float32)
    truth = np.stack([store.impressions.get(f"truth{i}", blank)[rows] for i in range(len(tasks))], axis=1)
    known = [task.name for i, task in enumerate(tasks) if f"truth{i}" in store.impressions]
    return (
        {name: values for name, values in metrics_by_task(store, rows, truth).items() if name in known} if known else {}
    )


def by_history_length(store: Store, rows: slice) -> dict[str, Bool[np.ndarray, " rows"]]:
    group = np.digitize(store.history_lengths(rows), _LENGTH_EDGES) - 1
    names = [f"{low}-{high - 1}" for low, high in itertools.pairwise(_LENGTH_EDGES[1:])]
    return {label: group == i for i, label in enumerate(["0", *names, f"{_LENGTH_EDGES[-1]} or more"])}


def _slices(trained: Store, store: Store, rows: slice) -> dict[str, dict[str, Bool[np.ndarray, " rows"]]]:
    slices = {"history length": by_history_length(store, rows)} if store.description.history else {}
    if item := trained.manifest["item"]:
        items = store.impressions[store.description.slot(item)][rows]
        seen, known = trained.has_trained_on(items), items != ids.MISSING
        slices[f"new {item}"] = {"seen in training": seen & known, "new": ~seen & known, "missing": ~known}
    return slices


def _reliability(store: Store, rows: slice, scores: Scores) -> dict[str, dict[str, list[float]]]:
    labels, weights, curves = store.outcomes(rows), store.impressions["weight"][rows], {}
    for i, (task, at) in enumerate(zip(store.description.tasks, counted_rows(store, rows).T, strict=True)):
        if weights[at].sum():
            predicted, observed, _ = metrics.reliability(labels[at, i], scores[at, i], weights[at])
            curves[task.name] = {"predicted": predicted.tolist(), "observed": observed.tolist()}
    return curves


def _gate_use(workdir: Workdir, means: Float[np.ndarray, "tasks E"]) -> dict[str, dict[str, float]]:
    tasks, names = workdir.store.description.tasks, workdir.config.model.expert_names
    return {task.name: dict(zip(names, row, strict=True)) for task, row in zip(tasks, means.tolist(), strict=True)}
