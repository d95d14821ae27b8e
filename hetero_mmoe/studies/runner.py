"""Prepares an experiment's data once, and does the runs that are not finished."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from hetero_mmoe import datasets
from hetero_mmoe.config import Config, as_dict, flatten, resolve
from hetero_mmoe.data import description
from hetero_mmoe.data.prepare.cache import prepare
from hetero_mmoe.data.prepare.row_source import find_row_source
from hetero_mmoe.data.store import Store
from hetero_mmoe.data.strict_yaml import as_loaded
from hetero_mmoe.errors import InputError, check_choice
from hetero_mmoe.storage import files
from hetero_mmoe.storage.changes import list_code_changes, list_config_changes, refuse_changes
from hetero_mmoe.storage.migrations import read_given_keys, read_saved_settings
from hetero_mmoe.storage.workdir import check_same_data, check_usable, holds_run, list_changes, list_edited_code
from hetero_mmoe.studies import learners
from hetero_mmoe.studies.distinct import check_variants
from hetero_mmoe.studies.experiment import Experiment, Variant, with_settings
from hetero_mmoe.studies.pool import WorkerPool
from hetero_mmoe.studies.runs import Run, claimed, runs_of
from hetero_mmoe.studies.search_space import extremes
from hetero_mmoe.studies.trials import Trial, Tuning
from hetero_mmoe.studies.worker import Worker


def load_data(experiment: Experiment, beside: Path, data_dir: Path | None) -> Store:
    """Paths start from `beside`, the experiment's folder."""
    data = experiment.data
    origin = "The experiment's `data`"
    if callable(data):
        return datasets.generated(data, origin)
    if isinstance(data, Mapping):
        return prepare(description.parse(as_loaded(data), origin, data_dir or beside))
    simulator = experiment.variants[experiment.reference].config.simulator
    return datasets.load(data if data in datasets.NAMES else str(beside / str(data)), data_dir, simulator)


def list_tasks(variant: Variant, store: Store) -> list[str]:
    """Returns the names of the variant's scores. Refuses one that does not fit the data, whatever its search tries."""
    if variant.learner != "ranker" and find_row_source(store.description).is_events:
        raise InputError(f"Variant {variant.name!r} needs impressions, and a `next_item` task has none.")
    learner = learners.named(variant.learner)
    for key, values in variant.search.items():
        for value in extremes(values):
            learner.tasks(with_settings(variant, {key: value}), store)
    return learner.tasks(variant, store)


def check(experiment: Experiment, runs: Sequence[Run], store: Store) -> list[str]:
    """Refuses, before any run starts, what does not fit the data. Returns the names of the variants' scores."""
    tasks = {name: list_tasks(variant, store) for name, variant in experiment.variants.items()}
    for contrast in experiment.primary:
        for name in contrast[:2]:
            check_choice(f"A task of {name!r} in `primary`", contrast.task, tasks[name])
        for kind in (kind for kind in store.description.tasks if kind.name == contrast.task):
            check_choice(f"The metric of {kind.name!r} in `primary`", contrast.metric, kind.compared)
        if contrast.metric == "gauc":
            _check_gauc(store, [run for run in runs if run.variant.name in contrast[:2]])
    for name, figures in experiment.published.items():
        for task in figures:
            check_choice(f"A task of {name!r} in `published`", task, tasks[name])
    check_variants(experiment, store, {run.variant.name for run in runs if run.status in ("started", "finished")})
    for run in runs:
        if run.status == "started":
            check_same_data(run.folder, store)
        elif run.status == "finished" and run.record()["data"] != store.manifest["fingerprint"]:
            refuse_changes(run.folder, "other data", ["the tables or their description have changed"])
    _check_same_rules(runs, store)
    return list(dict.fromkeys(task for names in tasks.values() for task in names))


def list_metrics(store: Store) -> list[str]:
    """Returns those by which variants can be compared on this data."""
    metrics = dict.fromkeys(metric for task in store.description.tasks for metric in task.compared)
    return [metric for metric in metrics if metric != "gauc" or store.description.user]


def _check_gauc(store: Store, runs: Sequence[Run]) -> None:
    if not store.description.user:
        raise InputError("GAUC is in `primary`, and needs a description with `user`.")
    for run in runs:
        tasks = run.record().get("valid", {}) if run.status == "finished" else {}  # a trial has none
        if tasks and not any("gauc" in metrics for metrics in tasks.values()):
            raise InputError(
                f"GAUC is in `primary`, and {run.folder} is of a release that did not record it. Remove its "
                "record.json, and run again: a finished ranker is only scored again."
            )


def _check_same_rules(runs: Sequence[Run], store: Store) -> None:
    """Refuses to add runs to those of an earlier release, if today's rules against leaks change what a model sees."""
    manifest = store.manifest
    tick = store.description.clock.tick if store.description.clock else 0
    rounded = sum(count for span, count in manifest["coarse_times"] if span > tick)
    is_split_otherwise = manifest["has_copies"] or manifest["is_split_by_user"]
    is_changed = is_split_otherwise or manifest["left_out"] or rounded > manifest["summary"]["events"] / 1000
    earlier = [run for run in runs if run.status == "finished" and "store_version" not in run.record()]
    if is_changed and earlier and any(run.status != "finished" for run in runs):
        raise InputError(
            f"{earlier[0].folder} was run by an earlier release, which prepared this log in another way, so new runs "
            "would not compare with it. Choose a new --workdir."
        )


def with_saved_defaults(experiment: Experiment, workdir: Path) -> Experiment:
    """Returns the experiment with the defaults that it began with, so that its later runs are like the first.

    That takes a finished run of every variant, or a new variant would have other defaults than those that it is
    compared with. Version 1 gave LightGBM other inputs, so from there it takes all its runs too. Short of that,
    `check_settings` names what has changed.
    """
    runs = list(runs_of(experiment, workdir))
    records = {run.variant.name: run.record() for run in runs if run.status == "finished"}
    has_trees_to_do = any(run.variant.learner == "lightgbm" and run.status != "finished" for run in runs)
    is_of_version_1 = any(record["format_version"] == 1 for record in records.values())
    if (has_trees_to_do and is_of_version_1) or len(records) < len(experiment.variants):
        return experiment
    variants = {
        name: dataclasses.replace(variant, config=inherit_defaults(variant.config, records[name]))
        for name, variant in experiment.variants.items()
    }
    return dataclasses.replace(experiment, variants=variants)


def list_begun_trials(tuning: Tuning) -> list[Trial]:
    """Returns the trials whose settings must be checked. Once the winner has runs, no trial is added to the others.

    So each may then keep the defaults of its time.
    """
    if tuning.has_only_failures:
        return []
    if not (tuning.is_over and tuning.has_runs):
        return tuning.trials
    trials = []
    for trial in tuning.trials:
        variant = dataclasses.replace(trial.variant, config=inherit_defaults(trial.variant.config, trial.record()))
        trials.append(dataclasses.replace(trial, variant=variant))
    return trials


def inherit_defaults(config: Config, record: dict[str, Any]) -> Config:
    """Returns the config with the record's value for each key that was left out then, and is left out now.

    A key that was set then keeps today's value. So a variant that has lost a key differs from its stored runs, and is
    not mistaken for them.
    """
    now = flatten(as_dict(config))
    set_keys = {*read_given_keys(record), *config.given, *config.from_preset}
    inherited = {
        key: value
        for key, value in read_saved_settings(record).items()
        if key not in set_keys and now.get(key, value) != value
    }
    return resolve(config.given, config.imported_kinds, inherited) if inherited else config


def check_settings(runs: Sequence[Run], to_run: Collection[str]) -> list[str]:
    """Refuses, with no need of the data, to mix runs with unlike settings in one table.

    A variant whose code has changed cannot go on, but the others can. Unless it is among those `to_run`, it is left as
    it is. Returns the names of such variants.
    """
    outdated = []
    for run in runs:
        if run.status not in ("started", "finished"):
            continue
        variant = run.variant
        edits = _list_edits(run)
        if edits and variant.name not in to_run:
            outdated.append(variant.name)
            continue
        other_way = f"To run {variant.name!r} anew and keep the other variants, remove {run.folder.parent}."
        if run.status == "started":
            check_usable(run.folder, run.config)  # which accepts mended code, if the run has nothing to lose
        if run.status == "finished" or not edits:
            refuse_changes(run.folder, "another config", _list_changes(run), other_way)
    return list(dict.fromkeys(outdated))


def _list_edits(run: Run) -> list[str]:
    """Returns the changes in the user's code that the run uses."""
    if holds_run(run.folder):
        return list_edited_code(run.folder, run.config)
    if run.status == "finished" and run.variant.learner == "ranker":
        return list_code_changes(run.record(), run.config)
    return []


def _list_changes(run: Run) -> list[str]:
    """Compares every key, and not only those given, since the file says all that there is to a variant."""
    changes = []
    if run.status == "finished":
        record = run.record()
        changes += list_config_changes(record, run.config, run.variant.reads)
        before = (record["learner"], record["options"])
        now = (run.variant.learner, run.variant.options)
        if before != now:
            changes.append(f"the learner was {before} and is now {now}")
    if not changes and holds_run(run.folder):  # only the workdir has the values that the data chose
        return list_changes(run.folder, run.config)
    return changes + _list_edits(run)


def do(runs: Sequence[Run], pool: WorkerPool, say: Callable[[str], object]) -> None:
    """Does the runs. Several processes may share one list and workdir: each takes the next run that is free."""
    waiting = [run for run in runs if run.status != "finished"]
    say(f"{len(runs) - len(waiting)} of {len(runs)} runs are finished already.")

    def do_if_free(number: int, worker: Worker) -> None:
        run = waiting[number]
        label = f"[{number + 1}/{len(waiting)}] {run}"
        with claimed(run.folder.with_name(f".claim-{run.seed}")) as is_ours:
            if not is_ours:
                say(f"{label}: another process has it.")
            elif run.status != "finished":
                say(label)
                _attempt(run, worker, say)

    pool.share_out(do_if_free, range(len(waiting)))


def _attempt(run: Run, worker: Worker, say: Callable[[str], object]) -> None:
    if run.status == "failed":
        try:
            check_usable(run.folder, run.config)
            refuse_changes(run.folder, "another config", _list_changes(run))
            check_same_data(run.folder, worker.store)
        except InputError:  # its settings or its data have been mended
            files.remove(run.folder)
    run.folder.mkdir(exist_ok=True)
    run.begin()
    reason = worker.perform(run)
    if reason:
        run.fail(reason)
        say(f"    {run} failed: {reason}")
    else:
        say(f"    {run} finished in {run.record()['seconds']:,.0f} s.")
