"""Scores a trained ranker on validation and test rows, and writes an HTML report."""

from absl import flags

from hetero_mmoe.cli import settings
from hetero_mmoe.storage import files

EXAMPLE = "evaluate --workdir=runs/first"
REQUIRED = ("workdir",)


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("workdir", None, "The folder that `train` wrote.", flag_values=values)
    settings.define_data(values, None)
    values["data"].help += " Default: the data that the model was trained on."
    text = "Judges every row of --data, whatever its split, with the model's own events in the histories too."
    flags.DEFINE_bool("all_rows", False, text, flag_values=values)


def run(values: flags.FlagValues) -> None:
    from hetero_mmoe import datasets
    from hetero_mmoe.cli import display
    from hetero_mmoe.data.known_ids import known_to
    from hetero_mmoe.data.unknown_ids import describe_log
    from hetero_mmoe.errors import InputError
    from hetero_mmoe.storage.workdir import open_workdir
    from hetero_mmoe.warm_start.start import earlier_of

    for name in ("data_dir", "all_rows"):
        if values[name].value and not values.data:
            raise InputError(f"--{name} needs --data. Leave both out to use the data that the model was trained on.")
    workdir = open_workdir(files.expanded(values.workdir))
    store = workdir.store
    if values.data:
        earlier = earlier_of(workdir, all_rows=True) if values.all_rows else None
        store = datasets.load(values.data, settings.path(values.data_dir), workdir.config.simulator, store, earlier)
        # With --all_rows, the store has counted its unknown ids itself.
        unknown = [] if earlier else describe_log(store, known_to(store.description, workdir.store))
        for notice in [*store.manifest.get("id_notices", ()), *unknown]:
            print(notice)

    from hetero_mmoe.devices import runtime
    from hetero_mmoe.evaluation.report import write_report

    runtime.set_up()
    results, report = write_report(workdir, store)
    display.metrics(results)
    for warning in results["warnings"]:
        print(f"Warning: {warning}")
    print(f"The report is {report}.")
