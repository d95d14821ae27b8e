"""Finds the data that `--data` names: a made-up log, a public set, or a description file."""

import functools
import importlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hetero_mmoe.config import SimulatorConfig
from hetero_mmoe.data import description
from hetero_mmoe.data.prepare.cache import Earlier, Engine, prepare
from hetero_mmoe.data.store import Store
from hetero_mmoe.data.strict_yaml import as_loaded
from hetero_mmoe.datasets import made_up, public, simulated
from hetero_mmoe.errors import InputError, suggest
from hetero_mmoe.storage import files
from hetero_mmoe.tables import tfds

__all__ = ["load"]

NAMES = ("simulator", *public.DATASETS, *made_up.GENERATORS)


def load(
    data: str,
    data_dir: Path | None = None,
    simulator: SimulatorConfig | None = None,
    trained: Store | None = None,
    earlier: Earlier | None = None,
    engine: Engine | None = None,
) -> Store:
    """The prepared store of a dataset's name or a description's path. It is built if the cache lacks it.

    For a model that was `trained` on another store, a description file gets the defaults of that store.
    The events of an `earlier` store join those of the data.
    """
    prepared = functools.partial(prepare, earlier=earlier, engine=engine, trained=trained)
    path = files.expanded(data)
    if engine:  # its executors work in other folders
        path, data_dir = path.absolute(), data_dir and data_dir.absolute()
    if data == "simulator":
        if data_dir:
            raise InputError("--data_dir needs --data: the default data is simulated, and reads no files.")
        with files.scratch() as scratch:
            written = simulated.write(simulator or SimulatorConfig(), scratch / "tables", "parquet")
            return prepared(description.load(written))
    if data in public.DATASETS:
        return public.load(data, data_dir, prepared)
    if data in made_up.GENERATORS:
        if data_dir:
            raise InputError(f"--data={data} is made up, and reads no files. Leave out --data_dir.")
        return generated(made_up.GENERATORS[data], data, prepared)
    if not path.is_file():
        raise InputError(f"--data={data} is neither a description file nor a dataset's name. {suggest(data, NAMES)}")
    if re.search(r"(?i)\.(csv|tsv|parquet|jsonl|xlsx)(\.(?!ya?ml)\w+)?$", data):
        raise InputError(f"--data={data} is a table. Pass a YAML file that describes it: `simulate` writes an example.")
    described = description.load(path, data_dir, trained.manifest if trained else None)
    if tfds.PREFIX in str(described.written):
        importlib.import_module("hetero_mmoe.datasets.tfds_builder")  # which registers `food_delivery`
    return prepared(described)


def generated(
    write: Callable[[Path], Any], origin: str, prepared: Callable[[description.Description], Store] = prepare
) -> Store:
    """The store of the tables that `write` puts into a folder. It returns their description."""
    with files.scratch() as scratch:
        return prepared(description.parse(as_loaded(write(scratch)), origin, scratch))
