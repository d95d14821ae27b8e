"""A run's folder: opening it, making it, and resuming it. docs/training.md shows the layout."""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hetero_mmoe import __version__, imports, registry
from hetero_mmoe.config import Config, Settings, as_dict, fill_defaults, resolve
from hetero_mmoe.config.resolving import list_given, load_imports
from hetero_mmoe.data.fitted import Fitted
from hetero_mmoe.data.prepare.cache import fingerprint_of
from hetero_mmoe.data.store import Store, open_store
from hetero_mmoe.errors import InputError
from hetero_mmoe.storage import files, outputs
from hetero_mmoe.storage.changes import (
    list_code_changes,
    list_config_changes,
    list_data_changes,
    refuse_changes,
    serialise_config,
)
from hetero_mmoe.storage.migrations import (
    list_saved_codes,
    read_saved_choices,
    read_saved_config,
    read_saved_fitted,
    read_saved_settings,
)
from hetero_mmoe.tasks import Task

FORMAT_VERSION = 5
NEXT_ITEM = "next_item"  # the folder of a ranker's next-item model
_RUN = "run.json"
_CONFIG = "config.json"
_DATA = "data"
_CODE = "imports"
_PROGRESS = ("checkpoints", "models", "metrics.json")  # a run that has none of these has nothing to lose
_REPORTS = ("decisions.json", "log.jsonl", "tensorboard", "evaluation.json", "report.html")


@dataclass(frozen=True)
class Workdir:
    """An opened run. It has the prepared data too, so that it works wherever it is moved, without the cache."""

    path: Path
    config: Config
    fitted: Fitted
    store: Store

    @property
    def tasks(self) -> tuple[Task, ...]:
        return self.fitted.tasks(self.store.description)


def open_workdir(path: Path, verify: bool = True) -> Workdir:
    saved = _read_run_json(path)
    config = read_saved_config(saved, _load_saved_kinds(path, saved))
    edits = list_edited_code(path, config)  # of a kind that a script or a config file has registered
    if edits:
        raise InputError(f"{path} was trained with other code: {edits[0]}. Undo that edit, or train again.")
    return Workdir(path, config, read_saved_fitted(saved), open_store(path / _DATA, verify))


def holds_run(path: Path) -> bool:
    return (path / _RUN).exists()


def list_fields(path: Path) -> list[str]:
    """Returns the names of the fields that the run at `path` reads, if there is a run."""
    return [field.name for field in read_saved_fitted(_read_run_json(path)).fields] if holds_run(path) else []


def open_saved_store(path: Path) -> Store:
    """Returns the run's own copy of its data, so that it can resume without being told the data again."""
    try:
        return open_store(path / _DATA)
    except files.LaterFormatError:
        raise
    except InputError:
        raise InputError(
            f"The data in {path / _DATA} is missing or damaged. Name the data, to prepare it again."
        ) from None


def is_warm_start(path: Path) -> bool:
    return holds_run(path) and bool(read_saved_fitted(_read_run_json(path)).warm_start)


def find_starting_model(path: Path) -> Path | None:
    """Returns the folder that the run at `path` started from, if it has recorded one. That may be gone by now."""
    relative = _read_run_json(path).get("init_from")
    return (path / relative).resolve() if relative else None


def identify_run(path: Path) -> tuple[int, bytes] | None:
    """Returns what tells the run at `path` from any that takes its place later, or None if there is no run."""
    try:
        return (path / _RUN).stat().st_mtime_ns, (path / _RUN).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None


def resolve_for_workdir(path: Path, settings: Settings) -> Config:
    """Returns the config to train with in `path`.

    For a new folder, that is `resolve(settings)`. A run that is there keeps its saved config, so `settings` need not
    repeat it. A key that they do give must agree with it, unless it has no effect on the model.
    """
    if not holds_run(path):
        return resolve(settings)
    saved = _read_run_json(path)
    given = list_given(settings)
    if isinstance(settings, Config):
        settings = resolve(settings)
        kinds = settings.imported_kinds | settings.users_kinds
    else:
        kinds = load_imports(given)

    inherited = read_saved_settings(saved)
    saved_codes = list_saved_codes(saved)
    for label, kind in kinds.items():
        if saved_codes.get(label, kind.code) != kind.code:  # the class may have been mended, and its defaults with it
            for key in _list_defaulted_keys(saved, kind):
                inherited.pop(key, None)
    if not saved_codes.keys() <= kinds.keys():
        kinds = _load_saved_kinds(path, saved) | kinds
    config = fill_defaults(resolve(given, kinds, inherited), read_saved_choices(saved))
    if not _is_mended(path, config):
        refuse_changes(path, "another config", list_changes(path, config))
    return config


def _list_defaulted_keys(saved: dict[str, Any], kind: registry.Kind) -> list[str]:
    """Returns the saved keys of a kind that the user had not set. Runs from before format 4 do not tell."""
    keys = [key for key in read_saved_settings(saved) if key.split(".")[1:-1] == [kind.name]]
    return [key for key in keys if key not in saved.get("given", keys)]


def list_changes(path: Path, config: Config) -> list[str]:
    """Returns how every key of `config`, given or not, and the user's code differ from those of the run."""
    return list_config_changes(_read_run_json(path), config) + list_edited_code(path, config)


def list_edited_code(path: Path, config: Config) -> list[str]:
    saved = _read_run_json(path)
    return list_code_changes(saved, config, lambda: _load_saved_kinds(path, saved))


def _is_mended(path: Path, config: Config) -> bool:
    """Returns whether only the user's code has changed, in a run that stopped before it had anything to lose."""
    if any((path / name).exists() for name in _PROGRESS) or not list_edited_code(path, config):
        return False
    saved = _read_run_json(path)
    defaulted = tuple(f"{key} " for kind in config.users_kinds.values() for key in _list_defaulted_keys(saved, kind))
    return all(change.startswith(defaulted) for change in list_config_changes(saved, config))


def check_usable(path: Path, config: Config) -> None:
    """Refuses a folder that holds something else: other files, or a run with other settings than those given."""
    if path.exists() and not path.is_dir():
        raise InputError(f"The workdir {path} is a file. Name a folder.")
    if holds_run(path):
        resolve_for_workdir(path, config)
        return
    names = [_CONFIG, _DATA, NEXT_ITEM, *_PROGRESS, *_REPORTS]
    if config.imports and not (path / _CODE / "0").is_dir():  # which a killed start may have left
        names.append(_CODE)
    outputs.check_drawn((path / name for name in names), has_record=False)


def check_same_data(path: Path, store: Store) -> None:
    if holds_run(path):
        refuse_changes(path, "other data", list_data_changes(_read_run_json(path)["data"], store.manifest["identity"]))


def start_or_resume(
    path: Path,
    config: Config,
    store: Store,
    fit: Callable[[Config], Fitted],
    choose_settings: Callable[[Config], dict[str, Any]] = lambda config: {},
    init_from: Path | None = None,
) -> None:
    """Makes the workdir, or checks the one that is there. The caller holds its lock.

    Args:
        fit: Is called for a new run, with its final config.
        choose_settings: Returns values for the keys of a new run that the user has left out.
        init_from: The workdir that a warm start begins from.
    """
    check_usable(path, config)
    check_same_data(path, store)
    files.sweep(path)
    config = resolve_for_workdir(path, config)
    if not holds_run(path) or _is_mended(path, config):
        given = set(serialise_config(config)["given"])
        if holds_run(path):
            given.update(_read_run_json(path).get("given", ()))
            files.remove(path / _CODE)
        choices = choose_settings(config)
        config = fill_defaults(config, choices)
        saved = {"format_version": FORMAT_VERSION, "release": __version__, **serialise_config(config)}
        saved |= {"given": sorted(given), "chosen": choices, "data": store.manifest["identity"]}
        saved["fitted"] = fit(config).to_json()
        saved["imports"] = imports.save(list(config.users_kinds.values()), path / _CODE)
        if init_from:
            saved["init_from"] = os.path.relpath(init_from.resolve(), path.resolve())  # so both can be moved together
        files.write_versioned(path / _RUN, saved)
    files.write_json(path / _CONFIG, as_dict(config))
    if store.path != path / _DATA:
        _keep_copy(store, path / _DATA)


def _keep_copy(store: Store, folder: Path) -> None:
    """Copies the store into `folder`, unless a whole copy is there."""
    try:
        open_store(folder)
    except files.LaterFormatError:
        raise
    except InputError:  # absent or damaged
        files.remove(folder)
        with files.atomic(folder) as partial:
            partial.mkdir()
            for file in store.path.iterdir():
                _link_or_copy(file, partial / file.name)
        open_store(folder)  # which verifies the copy


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def reopen(path: Path, config: Config, fingerprint: str) -> Workdir | None:
    """Returns the workdir to train in, or None if this process sees no run of `config` and of that data there.

    `start_or_resume` has verified its store, in this process or in the leader.
    """
    if not holds_run(path):
        return None
    saved = _read_run_json(path)
    try:
        config = resolve_for_workdir(path, config)
    except InputError:
        return None
    if list_edited_code(path, config) or fingerprint_of(saved["data"]) != fingerprint:
        return None
    return Workdir(path, config, read_saved_fitted(saved), open_store(path / _DATA, verify=False))


def _read_run_json(path: Path) -> dict[str, Any]:
    if not holds_run(path):
        raise InputError(f"{path} is not a workdir: it has no {_RUN}. Name the folder that `train` wrote.")
    saved = files.read_versioned(path / _RUN, FORMAT_VERSION)
    if not {"config", "data", "fitted"} <= set(saved):
        raise InputError(f"{path / _RUN} is damaged. Restore it from a copy.")
    return saved


def _load_saved_kinds(path: Path, saved: dict[str, Any]) -> registry.Kinds:
    return imports.load_saved(saved.get("imports", ()), path / _CODE)
