"""`fit` and `load`: the two ways to a `Model`."""

import contextlib
import logging
import os
import weakref
from pathlib import Path

from hetero_mmoe import config_file, datasets
from hetero_mmoe.api.model import LOGGER, Model
from hetero_mmoe.config import Settings
from hetero_mmoe.data.notes import Fact, list_notes, list_warnings
from hetero_mmoe.data.store import Store
from hetero_mmoe.devices import runtime
from hetero_mmoe.errors import InputError
from hetero_mmoe.serving.export import is_export
from hetero_mmoe.storage import files
from hetero_mmoe.storage.workdir import check_usable, list_fields, open_workdir, resolve_for_workdir
from hetero_mmoe.training.loop import train

PathLike = str | os.PathLike[str]


def fit(
    data: datasets.Data | Store,
    config: Settings | PathLike = None,
    workdir: PathLike | None = None,
    *,
    data_dir: PathLike | None = None,
) -> Model:
    """Trains a model, as the command `train` does.

    Args:
        data: A description as a mapping, in which any table may be a DataFrame or an Arrow table. Or the path of a
            description, the name of a dataset, or a store from `datasets.load`.
        config: The keys to set, such as {"model.blocks": 2}. Or a ConfigDict, a `Config`, or a config file's path.
        workdir: The folder that keeps the run. If it holds this run already, that resumes. Without one, the model's
            files last as long as the `Model` does, and `Model.save` keeps them.
        data_dir: The folder of the data's files.

    Raises:
        InputError: The data or the config is wrong, or `workdir` holds something else.
    """
    runtime.configure_jax()
    settings = config_file.read(os.fspath(config)) if isinstance(config, str | os.PathLike) else config
    if workdir is not None:
        return _train_in(files.expand_path(workdir), data, settings, data_dir)

    with contextlib.ExitStack() as cleanup:
        folder = cleanup.enter_context(files.scratch()) / "model"
        try:
            model = _train_in(folder, data, settings, data_dir)
        except KeyboardInterrupt:  # its message would say that the run can be resumed
            raise KeyboardInterrupt("Nothing is kept. With `workdir=`, a run can be resumed.") from None
        weakref.finalize(model, cleanup.pop_all().close)
    return model


def load(workdir: PathLike) -> Model:
    """Returns the best model of a folder that `fit`, `Model.save` or the command `train` wrote."""
    runtime.configure_jax()
    folder = files.expand_path(workdir).absolute()
    if is_export(folder):
        raise InputError(f"{folder} is an export, and no workdir. Open it with `hetero_mmoe.serving.load`.")
    return Model(open_workdir(folder))


def _train_in(folder: Path, data: datasets.Data | Store, settings: Settings, data_dir: PathLike | None) -> Model:
    config = resolve_for_workdir(folder, settings)
    check_usable(folder, config)
    # The workdir gets its own copy of the store. One of DataFrames would only fill the cache with a user's data.
    with files.scratch() as frame_cache:
        if isinstance(data, Store):
            store = data
        else:
            store = datasets.load(data, data_dir, config.simulator, frame_cache=frame_cache)
        for note in [*list_notes(store, config), *list_warnings(store, list_fields(folder))]:
            LOGGER.log(logging.INFO if isinstance(note, Fact) else logging.WARNING, note)
        metrics = train(config, store, folder)
    for warning in metrics["warnings"]:
        LOGGER.warning(warning)
    return load(folder)
