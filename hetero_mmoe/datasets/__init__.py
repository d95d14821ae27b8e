"""Finds the data that `--data` names: a made-up log, a public set, or a description file."""

import functools
import importlib
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from hetero_mmoe.config import Config, SimulatorConfig, flatten, resolve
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
Data = str | os.PathLike[str] | Mapping[str, Any]
"""A dataset's name, a description's path, or a description as a mapping, whose tables may be DataFrames."""


def load(
    data: Data,
    data_dir: str | os.PathLike[str] | None = None,
    simulator: SimulatorConfig | Config | Mapping[str, Any] | None = None,
    trained: Store | None = None,
    earlier: Earlier | None = None,
    engine: Engine | None = None,
    *,
    frame_cache: Path | None = None,
) -> Store:
    """Returns the prepared store of a dataset. It is built if the cache lacks it.

    Args:
        data: A name from docs/datasets.md, a description's path, or a description as a mapping.
        data_dir: The folder of the data's files. By default that of the description, or for a mapping the current one.
        simulator: For the name `simulator`: a config, or its `simulator` section.
        trained: The store of a model that is to be evaluated on this data, which then gets that store's defaults.
        earlier: A store whose events join those of the data.
        engine: Builds the store in place of this process.
        frame_cache: Stands in for the cache if the description has DataFrames.
    """
    prepared = functools.partial(prepare, earlier=earlier, engine=engine, trained=trained)
    folder = files.expand_path(data_dir) if data_dir else None
    if engine and folder:  # its executors work in other folders
        folder = folder.absolute()
    manifest = trained.manifest if trained else None
    if isinstance(data, Mapping):
        described = description.from_mapping(data, folder or Path(), manifest)
    elif not isinstance(data, str | os.PathLike):
        raise InputError(
            f"The data cannot be a {type(data).__name__}. Pass a description, such as "
            '{"impressions": frame, "features": {"store": "id"}, "tasks": {"click": {"label": "clicked"}}}.'
        )
    elif _is_name(data):
        return _load_by_name(os.fspath(data), folder, simulator, prepared)
    else:
        path = _find_description(os.fspath(data))
        described = description.load(path.absolute() if engine else path, folder, manifest)
    if tfds.PREFIX in str(described.written):
        importlib.import_module("hetero_mmoe.datasets.tfds_builder")  # which registers `food_delivery`
    return prepared(described, frame_cache if described.has_frames else None)


def _is_name(data: str | os.PathLike[str]) -> bool:
    """A `Path` is a name only where no file is called so."""
    return os.fspath(data) in NAMES and (isinstance(data, str) or not Path(data).is_file())


def _load_by_name(
    name: str, folder: Path | None, simulator: Any, prepared: Callable[[description.Description], Store]
) -> Store:
    if name in public.DATASETS:
        return public.load(name, folder, prepared)
    if name in made_up.GENERATORS:
        if folder:
            raise InputError(f"The data {name} is made up, and reads no files. Leave out `data_dir`.")
        return generated(made_up.GENERATORS[name], name, prepared)
    if folder:
        raise InputError("`data_dir` needs `data`: the default data is simulated, and reads no files.")
    with files.scratch() as scratch:
        written = simulated.write(_resolve_simulator(simulator), scratch / "tables", "parquet")
        return prepared(description.load(written))


def _resolve_simulator(settings: Any) -> SimulatorConfig:
    if isinstance(settings, SimulatorConfig):
        return settings
    if isinstance(settings, Config):
        return settings.simulator
    given = flatten(settings or {})
    is_whole_config = any("." in key for key in given)
    return resolve(given if is_whole_config else {"simulator": given}).simulator


def _find_description(data: str) -> Path:
    path = files.expand_path(data)
    if not path.is_file():
        raise InputError(f"The data {data} is neither a description file nor a dataset's name. {suggest(data, NAMES)}")
    if re.search(r"(?i)\.(csv|tsv|parquet|jsonl|xlsx)(\.(?!ya?ml)\w+)?$", data):
        raise InputError(f"The data {data} is a table. Pass a description of it: `simulate` writes an example.")
    return path


def generated(
    write: Callable[[Path], Any], origin: str, prepared: Callable[[description.Description], Store] = prepare
) -> Store:
    """The store of the tables that `write` puts into a folder. It returns their description."""
    with files.scratch() as scratch:
        return prepared(description.parse(as_loaded(write(scratch)), origin, scratch))
