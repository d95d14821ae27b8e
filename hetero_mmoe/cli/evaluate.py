"""Evaluates a trained model on validation and test rows, and writes an HTML report."""

from absl import flags

from hetero_mmoe.cli import settings
from hetero_mmoe.errors import InputError
from hetero_mmoe.storage import files

EXAMPLE = "evaluate --workdir=runs/first"
REQUIRED = ("workdir",)


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("workdir", None, "The folder that `train` wrote.", flag_values=values)
    settings.define_data(values, None)
    values["data"].help += " Default: the data that the model was trained on."
    text = "Evaluates every row of --data, whatever its split, with the model's own events in the histories too."
    flags.DEFINE_bool("all_rows", False, text, flag_values=values)


def run(values: flags.FlagValues) -> None:
    for name in ("data_dir", "all_rows"):
        if values[name].value and not values.data:
            raise InputError(f"--{name} needs --data. Leave both out to use the data that the model was trained on.")

    from hetero_mmoe.api.evaluation import evaluate_workdir
    from hetero_mmoe.cli import display
    from hetero_mmoe.devices import runtime
    from hetero_mmoe.storage.workdir import open_workdir

    runtime.set_up()
    workdir = open_workdir(files.expand_path(values.workdir))
    data_dir = settings.path(values.data_dir)
    results, report = evaluate_workdir(workdir, values.data or None, data_dir, values.all_rows, print)
    display.print_metrics(results)
    print(f"The report is {report}.")
