"""Runs an experiment's variants over several seeds, and writes tables that say which differences are real."""

import contextlib
import dataclasses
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
    from hetero_mmoe.data.store import Store
    from hetero_mmoe.studies.experiment import Experiment
    from hetero_mmoe.studies.logs import Log
    from hetero_mmoe.studies.runs import Run

EXAMPLE = "ablate --config=experiments/attention.py:quick --workdir=runs/attention"
REQUIRED = ("workdir",)
_PRINTED = ("primary", "auc", "rmse", "ndcg@10", "tuning")


def _say(line: str) -> None:
    print(f"{line}\n", end="", flush=True)  # in one piece, since several threads say how their runs go


def define(values: flags.FlagValues) -> None:
    text = "The folder for the runs, results.json, tables and figures. Alone, it rebuilds those from results.json."
    flags.DEFINE_string("workdir", None, text, flag_values=values)
    settings.define_config(values)
    settings.define_data(values, None)
    values["data"].help += " It replaces the experiment's `data` or `logs`."
    text = "Runs only these variants: A,B. For a name with a comma, repeat the flag."
    flags.DEFINE_multi_string("variants", None, text, flag_values=values)
    flags.DEFINE_multi_string("logs", None, "Runs only on these of the experiment's logs: A,B.", flag_values=values)
    text = "The leaderboard's columns, such as auc,gauc,flops,mean_rank. Without --config, nothing is trained."
    flags.DEFINE_list("columns", None, text, flag_values=values)
    text = "The number of seeds for every variant, in place of `seeds` and `primary_seeds`."
    flags.DEFINE_integer("seeds", None, text, flag_values=values)
    flags.DEFINE_integer("trials", None, "The number of tuning trials for each variant.", flag_values=values)
    flags.DEFINE_string("split", None, "The rows to evaluate on: test or valid.", flag_values=values)
    text = "I/N: does every Nth run, or with a `search` every Nth variant, from number I. The first is 0."
    flags.DEFINE_string("shard", None, text, flag_values=values)
    text = "How many runs to do at a time. Default: up to 4 for a small log on a CPU, and otherwise 1."
    flags.DEFINE_integer("workers", None, text, lower_bound=1, flag_values=values)
    flags.DEFINE_bool("dry_run", False, "Lists the runs and their state, and does nothing.", flag_values=values)


def run(values: flags.FlagValues) -> None:
    workdir = files.expand_path(values.workdir)
    if workdir.is_file():
        raise InputError(f"--workdir={workdir} is a file. Name a folder.")
    if not values.config:
        _rebuild(values, workdir)
        return

    from hetero_mmoe.studies import outputs, results

    whole, logs = _read_experiment(values, workdir)
    if values.trials and not any(log.tunings for log in logs):
        raise InputError("--trials needs an experiment with a `search`. docs/experiments.md shows one.")
    results.check_replaceable(workdir, has_logs=bool(whole.logs))
    outputs.check_outputs(workdir)
    logs = [_recall_unsuited(log, workdir) for log in logs]
    log_names = _choose_names("--logs", values.logs, list(whole.logs)) or [""]
    names = _choose_names("--variants", values.variants, list(whole.variants))
    for log in logs:
        for name in _check_folder(log, names if log.name in log_names else []):
            _say(f"Warning: the code of {name!r} has changed. The tables show it as it was.")
    chosen = [log for log in logs if log.name in log_names]
    if values.dry_run:
        for log in chosen:
            _list_runs(log, _choose_runs(values, log, names))
        print("The names of tasks, features and options are checked when the data is read.")
        return

    loaded = [_load_data(values, log, names) for log in chosen]
    _check_data(whole, loaded)
    failures = [line for log, store in loaded for line in _run_log(values, log, store, names)]
    with files.locked(workdir / ("logs" if whole.logs else "runs"), wait=True):
        files.sweep(workdir)
        latest = {log.name: _recall_unsuited(log, workdir) for log in logs}  # another process may have read their data
        latest |= {log.name: log for log, _ in loaded}
        by_log = {name: results.collect(*log.plan_runs(), log.tunings) for name, log in latest.items()}
        _show(workdir, results.combine(whole, by_log))
    if failures:
        sys.exit("\n".join([*failures, "The same command tries those again."]))


def _rebuild(values: flags.FlagValues, workdir: Path) -> None:
    others = [name for name in values if values[name].present and name not in ("workdir", "columns")]
    if others or not (workdir / "results.json").exists():
        raise InputError(f"`ablate` needs --config, unless it only rebuilds tables. For example: {EXAMPLE}")
    from hetero_mmoe.studies.outputs import choose_columns

    _show(workdir, None if values.columns is None else choose_columns(workdir, values.columns))


def _read_experiment(values: flags.FlagValues, workdir: Path) -> tuple["Experiment", list["Log"]]:
    from hetero_mmoe import config_file, datasets
    from hetero_mmoe.studies.logs import parse_logs

    file = config_file.file_of(values.config)
    written = config_file.read(values.config)
    data_dir = settings.path(values.data_dir)
    replaced = {"split": values.split} if values.split else {}
    if values.trials is not None:
        replaced |= {"trials": values.trials}
    if values.seeds is not None:
        replaced |= {"seeds": values.seeds, "primary_seeds": 0}
    if values.data:  # its words and others' figures are about the experiment's own data
        data = values.data if values.data in datasets.NAMES else str(files.expand_path(values.data).absolute())
        replaced |= {"title": f"{file.stem} on {Path(data).name}", "note": "", "published": {}, "columns": ()}
        if written.get("logs"):  # then a variant that does not suit the data is still left out, and not refused
            entry = {"data": data, "data_dir": data_dir.absolute() if data_dir else ""}
            replaced |= {"title": file.stem, "logs": {Path(data).stem: entry}}
        else:
            replaced |= {"data": data}
    if values.columns is not None:
        replaced |= {"columns": values.columns}
    return parse_logs(written, settings.overrides(values), replaced, workdir, data_dir, file.parent)


def _recall_unsuited(log: "Log", workdir: Path) -> "Log":
    """Returns the log with the variants that did not suit it last time, which holds until its data is read again."""
    from hetero_mmoe.studies.results import read_unsuited

    optional = log.written.variants.keys() - log.required
    unsuited = {name: reason for name, reason in read_unsuited(workdir, log.name).items() if name in optional}
    return log if unsuited.keys() == log.written.variants.keys() else dataclasses.replace(log, unsuited=unsuited)


def _choose_names(flag: str, given: list[str] | None, names: list[str]) -> list[str]:
    """Returns the `names` that a flag asks for, by name or by folder. Without the flag, that is all of them."""
    from hetero_mmoe.studies.experiment import folders_of

    known = {spelling: name for name, folder in folders_of(names).items() for spelling in (folder, name)}
    asked = []
    for text in given or ():
        asked += [text] if text in known else [part.strip() for part in text.split(",")]  # a name may have commas
    chosen = {known.get(name) or check_choice(flag, name, names) for name in asked}
    return [name for name in names if name in chosen or not chosen]


def _choose_runs(values: flags.FlagValues, log: "Log", names: list[str]) -> list["Run"]:
    """Returns this shard's runs of those variants. With tuning, a shard has whole variants, so each is tuned once."""
    shard = re.fullmatch(r"(\d+)/(\d+)", values.shard or "0/1")
    if not shard or int(shard[1]) >= int(shard[2]):
        raise InputError(f"--shard={values.shard} must be I/N with I below N, such as 0/4 to 3/4.")
    share = slice(int(shard[1]), None, int(shard[2]))
    experiment, runs = log.plan_runs()
    wanted = [name for name in experiment.variants if name in names]
    if log.tunings:
        return [run for run in runs if run.variant.name in wanted[share]]
    return [run for run in runs if run.variant.name in wanted][share]


def _check_folder(log: "Log", to_run: list[str]) -> list[str]:
    """Refuses what would not go with the log's stored runs. Returns the variants that stand despite edited code."""
    from hetero_mmoe.studies import outputs, runner

    for tuning in log.tunings:
        tuning.check()
    if log.name:
        outputs.check_outputs(log.folder)
    return runner.check_settings(log.list_begun(), to_run)


def _load_data(values: flags.FlagValues, log: "Log", names: list[str]) -> tuple["Log", "Store"]:
    """Returns the log's data, and the log without the variants that do not suit that, if it is one of several."""
    from hetero_mmoe import config_file
    from hetero_mmoe.studies import runner
    from hetero_mmoe.studies.logs import naming_log
    from hetero_mmoe.studies.suitability import leave_out_unsuited

    with naming_log(log.name):
        store = runner.load_data(log.written, config_file.file_of(values.config).parent, log.data_dir)
        if log.name:
            log = leave_out_unsuited(log, store)
            _check_folder(log, names)  # again, since a variant may have come to suit it
    return log, store


def _check_data(whole: "Experiment", loaded: list[tuple["Log", "Store"]]) -> None:
    from hetero_mmoe.studies import runner
    from hetero_mmoe.studies.columns import check_scopes, check_some_metric_exists
    from hetero_mmoe.studies.logs import naming_log
    from hetero_mmoe.studies.suitability import check_across_logs

    tasks_by_log = {}
    for log, store in loaded:
        with naming_log(log.name):
            tasks_by_log[log.name] = runner.check(log.suited, log.list_begun(), store)
    if len(loaded) < len(whole.logs):  # what is left takes all the logs' data
        return
    check_scopes(whole.columns, tasks_by_log)
    metrics_by_log = {log.name: runner.list_metrics(store) for log, store in loaded}
    check_some_metric_exists(whole.columns, tasks_by_log, metrics_by_log)
    if whole.logs:
        check_across_logs(loaded)


def _run_log(values: flags.FlagValues, log: "Log", store: "Store", names: list[str]) -> list[str]:
    """Tunes and runs the chosen variants. Returns a line for each failure."""
    from hetero_mmoe.studies import runner
    from hetero_mmoe.studies.pool import WorkerPool, choose_worker_count

    _introduce(log)
    chosen_names = {run.variant.name for run in _choose_runs(values, log, names)}
    tunings = [tuning for tuning in log.tunings if tuning.variant.name in chosen_names]
    _, all_runs = log.plan_runs()
    workers = values.workers or choose_worker_count(store, all_runs, len(log.tunings))
    with contextlib.closing(WorkerPool(store, values.config, workers)) as pool:
        if tunings:
            from hetero_mmoe.studies.tuning import tune  # an experiment with no search does without Optuna

            pool.share_out(functools.partial(tune, say=_say), tunings)
        runs = [run for run in _choose_runs(values, log, names) if not run.variant.search]
        runner.do(runs, pool, _say)

    failed = [(run, run.failure) for run in runs if run.status == "failed"]
    for tuning in tunings:
        if tuning.trials and not tuning.winner and tuning.trials[-1].error:
            failed.append((tuning.trials[-1], tuning.trials[-1].error))
    return [f"Failed: {run}. {reason} See {run.log}." for run, reason in failed]


def _introduce(log: "Log") -> None:
    if log.name:
        _say(f"\nOn {log.name}:")
    for name, reason in log.unsuited.items():
        _say(f"{name} is left out: {reason}")


def _list_runs(log: "Log", runs: list["Run"]) -> None:
    _introduce(log)
    rows = [
        [run.variant.name, str(run.seed), run.status, " ".join(f"{k}={v}" for k, v in run.variant.changes.items())]
        for run in runs
    ]
    print_table(TextTable(["variant", "seed", "state", "changes"], rows))
    print(f"{len(runs)} runs, of which {sum(run.status == 'finished' for run in runs)} are finished.")
    names = {run.variant.name for run in runs}
    for tuning in log.tunings:
        if not tuning.is_over and tuning.variant.name in names:
            done = sum(trial.is_over for trial in tuning.trials)
            print(f"{tuning.variant.name} is tuned first: {done} of {tuning.budget} trials are done.")


def _show(workdir: Path, new: dict[str, Any] | None = None) -> None:
    from hetero_mmoe.studies import leaderboard
    from hetero_mmoe.studies.outputs import write_outputs
    from hetero_mmoe.studies.tables import make_primary_table

    results, found = write_outputs(workdir, new)
    printed = [make_primary_table(own) for own in results.get("logs", {}).values()]
    printed += [table for table in found if table.name in _PRINTED]
    if "logs" in results or results.get("columns"):
        printed += [table for table in found if table.name == leaderboard.NAME]
    for table in (table for table in printed if table.rows):
        print(f"\n{table.caption}")
        print_table(table.to_text(), width=1000 if table.name == leaderboard.NAME else 170)
        note = f"{table.legend} {table.note}".strip()
        print(textwrap.fill(note.replace("Bold marks", "* marks").replace("Underlining marks", "~ marks"), 120))
    print(f"\nAll tables are in {workdir / 'tables.md'}, with LaTeX, CSV and figures beside it.")
    if "logs" in results:
        print(f"Each log's own are under {workdir / 'logs'}.")
