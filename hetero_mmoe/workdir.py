"""A run's folder: what it holds, and what may be written into it. docs/training.md shows the layout."""

import dataclasses
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hetero_mmoe import __version__, files, outputs
from hetero_mmoe.config import Config, flatten
from hetero_mmoe.data.fitted import Fitted, fit
from hetero_mmoe.data.prepare import meaning
from hetero_mmoe.data.store import Store, open_store
from hetero_mmoe.errors import InputError
from hetero_mmoe.migrations import as_meant, saved_config, saved_fitted
from hetero_mmoe.selection.mrmr import KEYS as SELECTION_KEYS
from hetero_mmoe.selection.ranker_fields import select_fields

FORMAT_VERSION = 2
_RUN, _CONFIG, _DATA = "run.json", "config.json", "data"
_FREE_TO_CHANGE = (
    "train.checkpoint_every",
    "train.log_every",
    "train.parallel",
    "train.shard_tables",
    "train.micro_batch_tokens",
)


@dataclass(frozen=True)
class Workdir:
    """It has the prepared data too, so that it works wherever it is moved, and without the cache."""

    path: Path
    config: Config
    fitted: Fitted
    store: Store


def open_workdir(path: Path) -> Workdir:
    run = _read_run(path)
    return Workdir(path, saved_config(run), saved_fitted(run), open_store(path / _DATA))


def check_usable(path: Path, config: Config) -> None:
    """Refuses a folder that holds something else: other files, or a run with other settings."""
    if path.exists() and not path.is_dir():
        raise InputError(f"--workdir={path} is a file. Name a folder.")
    if (path / _RUN).exists():
        refuse_changes(path, "another config", config_changes(run := _read_run(path), as_meant(config, run)))
        return
    own = (_CONFIG, _DATA, "checkpoints", "models", "metrics.json", "decisions.json", "log.jsonl", "tensorboard")
    outputs.check_drawn((path / name for name in (*own, "evaluation.json", "report.html")), has_record=False)
    if config.data.select.k:
        outputs.check_json(path / "selection.json", SELECTION_KEYS)


def kept_settings(path: Path, config: Config) -> dict[str, Any]:
    """Where a run of an earlier release goes on with its own value, in place of today's default."""
    if not (path / _RUN).exists():
        return {}
    given, meant = (flatten(dataclasses.asdict(c)) for c in (config, as_meant(config, _read_run(path))))
    return {key: value for key, value in meant.items() if value != given[key]}


def check_same_data(path: Path, store: Store) -> None:
    if (path / _RUN).exists():
        before, now = meaning(_read_run(path)["data"]), meaning(store.manifest["identity"])
        changes = [_data_change(key, before.get(key), now.get(key)) for key in before | now]
        refuse_changes(path, "other data", [change for change in changes if change])


def start_or_resume(path: Path, config: Config, store: Store) -> None:
    """The caller holds the folder's lock."""
    check_usable(path, config)
    files.sweep(path)
    identity = store.manifest["identity"]
    if not (path / _RUN).exists():
        run = {"format_version": FORMAT_VERSION, "release": __version__, "config": dataclasses.asdict(config)}
        files.write_versioned(path / _RUN, run | {"data": identity, "fitted": _fitted(path, config, store).to_json()})
    check_same_data(path, store)
    files.write_json(path / _CONFIG, dataclasses.asdict(as_meant(config, _read_run(path))))
    try:
        open_store(path / _DATA)
    except files.LaterFormatError:
        raise
    except InputError:  # absent or damaged
        files.remove(path / _DATA)
        with files.atomic(path / _DATA) as partial:
            partial.mkdir()
            for file in store.path.iterdir():
                _link_or_copy(file, partial / file.name)


def _fitted(path: Path, config: Config, store: Store) -> Fitted:
    fitted = fit(store, config)
    if not config.data.select.k:
        return fitted
    fitted, selection = select_fields(store, fitted, config.data)
    files.write_json(path / "selection.json", selection.to_json())
    return fitted


def reopen(path: Path, config: Config, store: Store) -> Workdir | None:
    """The workdir with today's free settings. None if this process sees no run of `config` and `store` there."""
    if not (path / _RUN).exists():
        return None
    run = _read_run(path)
    if config_changes(run, as_meant(config, run)) or meaning(run["data"]) != meaning(store.manifest["identity"]):
        return None
    return Workdir(path, as_meant(config, run), saved_fitted(run), open_store(path / _DATA))


def _read_run(path: Path) -> dict[str, Any]:
    if not (path / _RUN).exists():
        raise InputError(f"{path} is not a workdir: it has no {_RUN}. Name the folder that `train` wrote.")
    run = files.read_versioned(path / _RUN, FORMAT_VERSION)
    if not {"config", "data", "fitted"} <= set(run):
        raise InputError(f"{path / _RUN} is damaged. Restore it from a copy.")
    return run


def config_changes(run: dict[str, Any], config: Config, among: tuple[str, ...] = ("",)) -> list[str]:
    """Of the keys that start with one of `among`."""
    before, now = (flatten(dataclasses.asdict(c)) for c in (saved_config(run), config))
    return [
        f"{key} was {before.get(key, 'not set')} and is now {now.get(key, 'not set')}"
        for key in before | now
        if before.get(key) != now.get(key) and key.startswith(among) and key not in _FREE_TO_CHANGE
    ]


def _data_change(key: str, before: Any, now: Any) -> str | None:
    if before == now:
        return None
    if key == "history.outcome_wait":
        return f"an impression's outcomes {'were known at once (`history.delay: 0s`)' if now else 'waited a day'}"
    if str(before).startswith("content ") and str(now).startswith("content "):
        return f"the content of `{key.removesuffix('.source')}` has changed"
    return f"`{key}` was {before} and is now {now}"


def refuse_changes(path: Path, what: str, changes: list[str]) -> None:
    if changes:
        listed = "; ".join(changes[:5]) + (f"; and {len(changes) - 5} more" if len(changes) > 5 else "")
        raise InputError(f"{path} holds a run with {what}: {listed}. Undo that to resume, or choose a new --workdir.")


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
