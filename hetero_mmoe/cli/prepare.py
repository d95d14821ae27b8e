"""Checks a dataset, stores it in the cache, and prints what it found. `train` does this when needed."""

import functools

from absl import flags

from hetero_mmoe.cli import engine, settings

EXAMPLE = "prepare --data=my_logs/dataset.yaml"
REQUIRED = ()


def define(values: flags.FlagValues) -> None:
    settings.define_data(values, "simulator")
    engine.define(values)
    settings.define_config(values)


def run(values: flags.FlagValues) -> None:
    config = settings.config(values)
    engine.check(values)

    from hetero_mmoe import datasets
    from hetero_mmoe.cli import display
    from hetero_mmoe.data.prepare.spark import build_store

    with engine.started(values) as spark:
        on_spark = spark and functools.partial(build_store, spark, config)
        store = datasets.load(values.data, settings.path(values.data_dir), config.simulator, engine=on_spark)
    display.print_summary(store, config)
    print(f"The prepared data is in {store.path}.")
