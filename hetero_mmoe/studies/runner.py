"""Prepares an experiment's data once, and does the runs that are not finished."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from hetero_mmoe import datasets
from hetero_mmoe.data import description
from hetero_mmoe.data.prepare.cache import prepare
from hetero_mmoe.data.store import Store
from hetero_mmoe.data.strict_yaml import as_loaded
from hetero_mmoe.errors import InputError, check_choice
from hetero_mmoe.storage import files
from hetero_mmoe.storage.migrations import as_meant
from hetero_mmoe.storage.workdir import check_same_data, check_usable, config_changes, refuse_changes
from hetero_mmoe.studies import learners, worker
from hetero_mmoe.studies.distinct import check_variants
from hetero_mmoe.studies.experiment import Experiment, with_settings
from hetero_mmoe.studies.runs import Run, claimed, runs_of
from hetero_mmoe.studies.search_space import extremes


def load_data(experiment: Experiment, beside: Path, data_dir: Path | None) -> Store:
    """Paths start from `beside`, the experiment's folder."""
    data, origin = experiment.data, "The experiment's `data`"
    if callable(data):
        return datasets.generated(data, origin)
    if isinstance(data, Mapping):
        return prepare(description.parse(as_loaded(data), origin, data_dir or beside))
    simulator = experiment.variants[experiment.reference].config.simulator
    return datasets.load(data if data in datasets.NAMES else str(beside / str(data)), data_dir, simulator)


def check(experiment: Experiment, runs: Sequence[Run], store: Store) -> None:
    """Refuses, before any run starts, what does not fit the data."""
    others = [name for name, variant in experiment.variants.items() if variant.learner != "ranker"]
    if others and store.description.next_item:
        raise InputError(f"Variant {others[0]!r} needs impressions, and a `next_item` task has none.")
    for variant in experiment.variants.values():
        for key, values in variant.search.items():
            for value in extremes(values):
                learners.named(variant.learner).tasks(with_settings(variant, {key: value}), store)
    tasks = {name: learners.named(v.learner).tasks(v, store) for name, v in experiment.variants.items()}
    for contrast in experiment.primary:
        for name in contrast[:2]:
            check_choice(f"A task of {name!r} in `primary`", contrast.task, tasks[name])
        for kind in (kind for kind in store.description.tasks if kind.name == contrast.task):
            check_choice(f"The metric of {kind.name!r} in `primary`", contrast.metric, kind.compared)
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


def as_started(experiment: Experiment, workdir: Path) -> Experiment:
    """The experiment with the defaults of the release that started it, so that all its runs are alike.

    That takes a finished run of every variant, and all those of LightGBM, whose inputs differ between
    releases. Short of that, `check_settings` names what has changed.
    """
    runs = list(runs_of(experiment, workdir))
    records = {run.variant.name: run.record() for run in runs if run.status == "finished"}
    trees_to_do = any(run.variant.learner == "lightgbm" and run.status != "finished" for run in runs)
    if trees_to_do or len(records) < len(experiment.variants):
        return experiment
    variants = {
        name: dataclasses.replace(variant, config=as_meant(variant.config, records[name]))
        for name, variant in experiment.variants.items()
    }
    return dataclasses.replace(experiment, variants=variants)


def check_settings(runs: Sequence[Run]) -> None:
    """Refuses, with no need of the data, to mix runs with unlike settings in one table."""
    for run in runs:
        if run.status == "started":
            check_usable(run.folder, run.config)
        elif run.status == "finished":
            record, variant = run.record(), run.variant
            changes = config_changes(record, run.config, variant.reads)
            if (before := (record["learner"], record["options"])) != (now := (variant.learner, variant.options)):
                changes.append(f"the learner was {before} and is now {now}")
            refuse_changes(run.folder, "another config", changes)


def do(runs: Sequence[Run], store: Store, location: str, say: Callable[[str], object]) -> None:
    """Does the runs. Several processes may share one list and workdir: each takes the next run that is free."""
    waiting = [run for run in runs if run.status != "finished"]
    say(f"{len(runs) - len(waiting)} of {len(runs)} runs are finished already.")
    for number, run in enumerate(waiting, 1):
        with claimed(run.folder.with_name(f".claim-{run.seed}")) as is_ours:
            if not is_ours:
                say(f"[{number}/{len(waiting)}] {run}: another process has it.")
                continue
            if run.status != "finished":
                say(f"[{number}/{len(waiting)}] {run}")
                _attempt(run, store, location, say)


def _attempt(run: Run, store: Store, location: str, say: Callable[[str], object]) -> None:
    if run.status == "failed":
        try:
            check_usable(run.folder, run.config)
            check_same_data(run.folder, store)
        except InputError:  # its settings or its data have been mended
            files.remove(run.folder)
    run.folder.mkdir(exist_ok=True)
    run.begin()
    if reason := worker.in_new_process(run, store, location):
        run.fail(reason)
        say(f"    Failed: {reason}")
    else:
        say(f"    Finished in {run.record()['seconds']:,.0f} s.")
