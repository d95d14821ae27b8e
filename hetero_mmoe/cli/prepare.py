"""Checks a dataset, stores it in the cache, and prints what it found. `train` does this when needed."""

from absl import flags

from hetero_mmoe.cli import settings

EXAMPLE = "prepare --data=my_logs/dataset.yaml"
REQUIRED = ()


def define(values: flags.FlagValues) -> None:
    settings.define_data(values, "simulator")
    settings.define_config(values)


def run(values: flags.FlagValues) -> None:
    config = settings.config(values)

    from hetero_mmoe import datasets
    from hetero_mmoe.cli import display

    store = datasets.load(values.data, settings.path(values.data_dir), config.simulator)
    display.summary(store, config)
    print(f"The prepared data is in {store.path}.")
