"""Runs an experiment's variants over several seeds, and writes tables that say which differences are real."""

import functools
import re
import sys
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import flags

from hetero_mmoe.cli import settings
from hetero_mmoe.errors import InputError, check_choice
from hetero_mmoe.storage import files
from hetero_mmoe.text_tables import TextTable, print_table

if TYPE_CHECKING:
    from hetero_mmoe.studies.experiment import Experiment
    from hetero_mmoe.studies.runs import Run
    from hetero_mmoe.studies.trials import Tuning

EXAMPLE = "ablate --config=experiments/attention.py:quick --workdir=runs/attention"
REQUIRED = ("workdir",)
_PRINTED = ("primary", "auc", "rmse", "ndcg@10", "tuning")


def define(values: flags.FlagValues) -> None:
    text = "The folder for the runs, results.json, tables and figures. Alone, it rebuilds those from results.json."
    flags.DEFINE_string("workdir", None, text, flag_values=values)
    settings.define_config(values)
    settings.define_data(values, None)
    values["data"].help += " Default: the experiment's."
    flags.DEFINE_multi_string("variants", None, "Runs only these: A,B, or the flag again.", flag_values=values)
    flags.DEFINE_integer("seeds", None, "How many, for every variant. --config.seed is the first.", flag_values=values)
    flags.DEFINE_integer("trials", None, "How many, for every variant that is tuned.", flag_values=values)
    flags.DEFINE_string("split", None, "The rows to judge by: test or valid.", flag_values=values)
    flags.DEFINE_string("shard", None, "I/N: does every Nth run, from number I. The first is 0.", flag_values=values)
    flags.DEFINE_bool("dry_run", False, "Lists the runs and their state, and does nothing.", flag_values=values)


def run(values: flags.FlagValues) -> None:
    workdir = files.expand_path(values.workdir)
    if workdir.is_file():
        raise InputError(f"--workdir={workdir} is a file. Name a folder.")
    if not values.config:
        others = [name for name in values if values[name].present and name != "workdir"]
        if others or not (workdir / "results.json").exists():
            raise InputError(f"`ablate` needs --config, unless it only rebuilds tables. For example: {EXAMPLE}")
        _show(workdir)
        return

    from hetero_mmoe import config_file
    from hetero_mmoe.studies import outputs, results, runner
    from hetero_mmoe.studies.trials import tunings_of

    say = functools.partial(print, flush=True)
    written = _read_experiment(values)
    tunings = tunings_of(written, workdir)
    if values.trials and not tunings:
        raise InputError("--trials needs an experiment with a `search`. docs/experiments.md shows one.")
    for tuning in tunings:
        tuning.check()
    experiment, runs = _plan_runs(written, tunings, workdir)
    begun = [*runs, *(trial for tuning in tunings for trial in runner.list_begun_trials(tuning))]
    chosen = _choose_runs(values, experiment, runs, tunings)
    chosen_names = {run.variant.name for run in chosen}
    results.check_replaceable(workdir)
    outputs.check_outputs(workdir)
    for name in runner.check_settings(begun, to_run=chosen_names):
        say(f"Warning: the code of {name!r} has changed. The tables show it as it was.")
    if values.dry_run:
        _list_runs(chosen, tunings)
        return

    store = runner.load_data(experiment, config_file.file_of(values.config).parent, settings.path(values.data_dir))
    runner.check(experiment, begun, store)
    chosen_tunings = [tuning for tuning in tunings if tuning.variant.name in chosen_names]
    for tuning in chosen_tunings:
        from hetero_mmoe.studies.tuning import tune  # an experiment with no search does without Optuna

        tune(tuning, store, values.config, say)
    experiment, runs = _plan_runs(written, tunings, workdir)
    chosen = [run for run in _choose_runs(values, experiment, runs, tunings) if not run.variant.search]
    runner.do(chosen, store, values.config, say)
    with files.locked(workdir / "runs", wait=True):
        files.sweep(workdir)
        _show(workdir, results.collect(*_plan_runs(written, tunings, workdir), tunings))
    _exit_if_any_failed(chosen, chosen_tunings)


def _exit_if_any_failed(runs: list["Run"], tunings: list["Tuning"]) -> None:
    failed = [(run, run.failure) for run in runs if run.status == "failed"]
    for tuning in tunings:
        if tuning.trials and not tuning.winner and tuning.trials[-1].error:
            failed.append((tuning.trials[-1], tuning.trials[-1].error))
    if failed:
        lines = (f"Failed: {run}. {reason} See {run.log}." for run, reason in failed)
        sys.exit("\n".join([*lines, "The same command tries those again."]))


def _plan_runs(written: "Experiment", tunings: list["Tuning"], workdir: Path) -> tuple["Experiment", list["Run"]]:
    """Returns the experiment with what the workdir has settled, and its runs."""
    from hetero_mmoe.studies import runner
    from hetero_mmoe.studies.runs import runs_of
    from hetero_mmoe.studies.trials import with_winners

    experiment = runner.with_saved_defaults(with_winners(written, tunings), workdir)
    return experiment, list(runs_of(experiment, workdir))


def _read_experiment(values: flags.FlagValues) -> "Experiment":
    from hetero_mmoe import config_file, datasets
    from hetero_mmoe.studies.experiment import parse

    replaced = {"split": values.split} if values.split else {}
    if values.trials is not None:
        replaced |= {"trials": values.trials}
    if values.seeds is not None:
        replaced |= {"seeds": values.seeds, "primary_seeds": 0}
    if values.data:  # its words and others' figures are about the experiment's own data
        data = values.data if values.data in datasets.NAMES else str(files.expand_path(values.data).absolute())
        title = f"{config_file.file_of(values.config).stem} on {Path(data).name}"
        replaced |= {"title": title, "data": data, "note": "", "published": {}}
    return parse(config_file.read(values.config), settings.overrides(values), **replaced)


def _choose_runs(
    values: flags.FlagValues, experiment: "Experiment", runs: list["Run"], tunings: list["Tuning"]
) -> list["Run"]:
    """Returns the runs that the flags ask for. With tuning, a shard has whole variants, so each is tuned once."""
    known = {spelling: name for name, variant in experiment.variants.items() for spelling in (variant.folder, name)}
    asked = []
    for text in values.variants or ():
        asked += [text] if text in known else [part.strip() for part in text.split(",")]  # a name may have commas
    names = {known.get(name) or check_choice("--variants", name, experiment.variants) for name in asked}
    shard = re.fullmatch(r"(\d+)/(\d+)", values.shard or "0/1")
    if not shard or int(shard[1]) >= int(shard[2]):
        raise InputError(f"--shard={values.shard} must be I/N with I below N, such as 0/4 to 3/4.")
    share = slice(int(shard[1]), None, int(shard[2]))
    wanted = [name for name in experiment.variants if name in names or not names]
    if tunings:
        return [run for run in runs if run.variant.name in wanted[share]]
    return [run for run in runs if run.variant.name in wanted][share]


def _list_runs(runs: list["Run"], tunings: list["Tuning"]) -> None:
    rows = [
        [run.variant.name, str(run.seed), run.status, " ".join(f"{k}={v}" for k, v in run.variant.changes.items())]
        for run in runs
    ]
    print_table(TextTable(["variant", "seed", "state", "changes"], rows))
    print(f"{len(runs)} runs, of which {sum(run.status == 'finished' for run in runs)} are finished.")
    names = {run.variant.name for run in runs}
    for tuning in tunings:
        if not tuning.is_over and tuning.variant.name in names:
            done = sum(trial.is_over for trial in tuning.trials)
            print(f"{tuning.variant.name} is tuned first: {done} of {tuning.budget} trials are done.")
    print("The names of tasks, features and options are checked when the data is read.")


def _show(workdir: Path, new: dict[str, Any] | None = None) -> None:
    from hetero_mmoe.studies.outputs import write_outputs

    for table in (table for table in write_outputs(workdir, new) if table.name in _PRINTED):
        print(f"\n{table.caption}")
        print_table(table.to_text(), width=170)
        print(textwrap.fill(table.note.replace("Bold marks", "* marks"), 120))
    print(f"\nAll tables are in {workdir / 'tables.md'}, with LaTeX, CSV and figures beside it.")
