"""Trains a ranker, and prints its metrics. Run again, it resumes."""

from pathlib import Path

from absl import flags

from hetero_mmoe.cli import settings

EXAMPLE = "train --workdir=runs/first --config.model.attention=mha"
REQUIRED = ("workdir",)


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("workdir", None, "The folder for checkpoints, logs and metrics.json.", flag_values=values)
    settings.define_data(values, "simulator")
    settings.define_config(values)


def run(values: flags.FlagValues) -> None:
    config, workdir = settings.config(values), Path(values.workdir).expanduser()

    from hetero_mmoe import datasets
    from hetero_mmoe.cli import display
    from hetero_mmoe.model.experts import expert_kind
    from hetero_mmoe.training import devices
    from hetero_mmoe.workdir import check_usable

    for kind in config.model.experts:
        expert_kind(kind)
    check_usable(workdir, config)
    store = datasets.load(values.data, settings.path(values.data_dir), config.simulator)
    display.summary(store, config)

    from hetero_mmoe.training.loop import train

    devices.set_up()
    results = train(config, store, workdir)
    display.metrics(results)
    speed, best = results["train"]["rows_per_s"], results["train"]["best_step"]
    print(f"Trained at {speed:,.0f} rows/s. The model of step {best:,} and metrics.json are in {workdir}.")
