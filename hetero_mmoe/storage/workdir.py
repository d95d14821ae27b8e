"""A run's folder: what it holds, and what may be written into it. docs/training.md shows the layout."""

import json
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hetero_mmoe import __version__, imports
from hetero_mmoe.config import Config, as_dict, filled, flatten
from hetero_mmoe.data.fitted import Fitted
from hetero_mmoe.data.prepare.cache import fingerprint_of, meaning
from hetero_mmoe.data.store import Store, open_store
from hetero_mmoe.errors import InputError
from hetero_mmoe.storage import files, outputs
from hetero_mmoe.storage.migrations import as_meant, saved_config, saved_fitted, saved_settings
from hetero_mmoe.tasks import Task

FORMAT_VERSION = 3
_RUN, _CONFIG, _DATA, _CODE = "run.json", "config.json", "data", "imports"
NEXT_ITEM = "next_item"  # the folder of a ranker's next-item model
_FREE_TO_CHANGE = (
    "imports",  # the code is compared, not its path
    "train.checkpoint_every",
    "train.log_every",
    "train.parallel",
    "train.shard_tables",
    "train.micro_batch_tokens",
)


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
    run = _read_run(path)
    config = saved_config(run, imports.load_saved(run.get("imports", ()), path / _CODE))
    if edited := _code_changes(run, config):  # a kind that a script or a config file has registered
        raise InputError(f"{path} was trained with other code: {edited[0]}. Undo that edit, or train again.")
    return Workdir(path, config, saved_fitted(run), open_store(path / _DATA, verify))


def holds_run(path: Path) -> bool:
    return (path / _RUN).exists()


def list_fields(path: Path) -> list[str]:
    """Returns the names of the fields that the run at `path` reads, if there is a run."""
    return [field.name for field in saved_fitted(_read_run(path)).fields] if holds_run(path) else []


def saved_form(config: Config) -> dict[str, Any]:
    """The config as a run or a record keeps it, with a checksum for the code of each of the user's kinds."""
    return {
        "config": as_dict(config),
        "kinds": {f"{kind.role} {kind.name}": kind.code for kind in config.model.outside + config.train.outside},
    }


def check_usable(path: Path, config: Config) -> None:
    """Refuses a folder that holds something else: other files, or a run with other settings."""
    if path.exists() and not path.is_dir():
        raise InputError(f"--workdir={path} is a file. Name a folder.")
    if (path / _RUN).exists():
        if not _was_mended(path, config):
            refuse_changes(path, "another config", config_changes(run := _read_run(path), as_meant(config, run)))
        return
    own: tuple[str, ...] = (
        _CONFIG,
        _DATA,
        NEXT_ITEM,
        "checkpoints",
        "models",
        "metrics.json",
        "decisions.json",
        "log.jsonl",
        "tensorboard",
    )
    own += (_CODE,) * bool(config.imports and not (path / _CODE / "0").is_dir())  # which a killed start may have left
    outputs.check_drawn((path / name for name in (*own, "evaluation.json", "report.html")), has_record=False)


def _was_mended(path: Path, config: Config) -> bool:
    """Returns whether only the user's code has changed, in a run that stopped before it had anything to lose."""
    edits = _code_changes(run := _read_run(path), config)
    has_begun = any((path / name).exists() for name in ("checkpoints", "models", "metrics.json"))
    return bool(edits) and not has_begun and config_changes(run, as_meant(config, run)) == edits


def kept_settings(path: Path, config: Config) -> dict[str, Any]:
    """Returns the keys for which a run of an earlier release keeps its own value over today's default."""
    if not (path / _RUN).exists() or "chosen" in _read_run(path):
        return {}
    given, meant = (flatten(as_dict(c)) for c in (config, as_meant(config, _read_run(path))))
    return {key: value for key, value in meant.items() if value != given[key]}


def check_same_data(path: Path, store: Store) -> None:
    if (path / _RUN).exists():
        before = _with_keep_as_list(meaning(_read_run(path)["data"]))
        now = _with_keep_as_list(meaning(store.manifest["identity"]))
        changes = [_data_change(key, before.get(key), now.get(key)) for key in before | now]
        refuse_changes(path, "other data", [change for change in changes if change])


def start_or_resume(
    path: Path,
    config: Config,
    store: Store,
    fit: Callable[[Config], Fitted],
    choose_settings: Callable[[Config], dict[str, Any]],
) -> None:
    """Makes the workdir, or checks the one that is there. The caller holds its lock.

    A new run calls `fit`. Its unset keys get the values that `choose_settings` returns.
    """
    check_usable(path, config)
    files.sweep(path)
    identity = store.manifest["identity"]
    if (path / _RUN).exists() and _was_mended(path, config):
        check_same_data(path, store)
        files.remove(path / _CODE)
    if not (path / _RUN).exists() or _was_mended(path, config):
        choices = choose_settings(config)
        config = filled(config, choices)
        run = {"format_version": FORMAT_VERSION, "release": __version__, **saved_form(config), "chosen": choices}
        run |= {"data": identity, "fitted": fit(config).to_json()}
        files.write_versioned(
            path / _RUN, run | {"imports": imports.save(config.model.outside + config.train.outside, path / _CODE)}
        )
    check_same_data(path, store)
    files.write_json(path / _CONFIG, as_dict(as_meant(config, _read_run(path))))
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
        open_store(path / _DATA)  # which verifies the copy


def reopen(path: Path, config: Config, fingerprint: str) -> Workdir | None:
    """The workdir with today's free settings. None if this process sees no run of `config` and that data there.

    `start_or_resume` has verified its store, in this process or in the leader.
    """
    if not (path / _RUN).exists():
        return None
    run = _read_run(path)
    if config_changes(run, as_meant(config, run)) or fingerprint_of(run["data"]) != fingerprint:
        return None
    return Workdir(path, as_meant(config, run), saved_fitted(run), open_store(path / _DATA, verify=False))


def _read_run(path: Path) -> dict[str, Any]:
    if not (path / _RUN).exists():
        raise InputError(f"{path} is not a workdir: it has no {_RUN}. Name the folder that `train` wrote.")
    run = files.read_versioned(path / _RUN, FORMAT_VERSION)
    if not {"config", "data", "fitted"} <= set(run):
        raise InputError(f"{path / _RUN} is damaged. Restore it from a copy.")
    return run


def config_changes(run: dict[str, Any], config: Config, among: tuple[str, ...] = ("",)) -> list[str]:
    """What differs from the run, in words: among the keys that start with one of `among`, and in the user's code."""
    before, now = saved_settings(run), flatten(as_dict(config))
    keys = before | now if "kinds" in run else before  # the first release saved no fields of a user's expert
    changes = [
        f"{key} was {before.get(key, 'not set')} and is now {now.get(key, 'not set')}"
        for key in keys
        if before.get(key) != now.get(key) and key.startswith(among) and key not in _FREE_TO_CHANGE
    ]
    return changes + (_code_changes(run, config) if "" in among else [])


def _code_changes(run: dict[str, Any], config: Config) -> list[str]:
    now = saved_form(config)["kinds"]
    return [
        f"the code of the {kind} has changed"
        for kind, code in run.get("kinds", {}).items()
        if now.get(kind, code) != code
    ]


def _with_keep_as_list(identity: dict[str, Any]) -> dict[str, Any]:
    """Returns it with `keep` as the user wrote it, and not as a key for each entry."""
    kept = [name for key, name in identity.items() if key.startswith("keep.")]
    others = {key: value for key, value in identity.items() if not key.startswith("keep.")}
    return others | {"keep": json.dumps(kept, ensure_ascii=False) if kept else None}


def _data_change(key: str, before: Any, now: Any) -> str | None:
    if before == now:
        return None
    if key == "history.outcome_wait":
        return f"an impression's outcomes {'were known at once (`history.delay: 0s`)' if now else 'waited a day'}"
    if str(before).startswith("content ") and str(now).startswith("content "):
        return f"the content of `{key.removesuffix('.source')}` has changed"
    before, now = ("not set" if value is None else value for value in (before, now))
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
