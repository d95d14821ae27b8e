"""Writes a simulated food-delivery log and its description: the example for your own data."""

from absl import flags

from hetero_mmoe.cli import settings
from hetero_mmoe.storage import files

EXAMPLE = "simulate --output=example --config.simulator.users=500"
REQUIRED = ("output",)


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("output", None, "A new folder for the tables and dataset.yaml.", flag_values=values)
    flags.DEFINE_enum("format", "csv", ["csv", "parquet"], "The tables' format.", flag_values=values)
    settings.define_config(values)


def run(values: flags.FlagValues) -> None:
    config = settings.config(values)

    from hetero_mmoe.datasets import simulated

    description = simulated.write(config.simulator, files.expand_path(values.output), values.format)
    print(f"Wrote four tables and {description}. To train on them, pass --data={description}.")
