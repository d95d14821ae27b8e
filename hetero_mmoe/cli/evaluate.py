"""Scores a trained ranker on validation and test rows, and writes an HTML report."""

from absl import flags

from hetero_mmoe import files
from hetero_mmoe.cli import settings

EXAMPLE = "evaluate --workdir=runs/first"
REQUIRED = ("workdir",)


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("workdir", None, "The folder that `train` wrote.", flag_values=values)
    settings.define_data(values, None)
    values["data"].help += " Default: the data that the model was trained on."


def run(values: flags.FlagValues) -> None:
    from hetero_mmoe import datasets
    from hetero_mmoe.cli import display
    from hetero_mmoe.errors import InputError
    from hetero_mmoe.workdir import open_workdir

    if values.data_dir and not values.data:
        raise InputError("--data_dir needs --data. Leave both out to use the data that the model was trained on.")
    workdir = open_workdir(files.expanded(values.workdir))
    store = workdir.store
    if values.data:
        store = datasets.load(values.data, settings.path(values.data_dir), workdir.config.simulator, store)

    from hetero_mmoe.devices import runtime
    from hetero_mmoe.evaluation.report import write_report

    runtime.set_up()
    results, report = write_report(workdir, store)
    display.metrics(results)
    for warning in results["warnings"]:
        print(f"Warning: {warning}")
    print(f"The report is {report}.")
