"""Says in words how a config, the user's code or the data differ from those that a run has saved."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hetero_mmoe import registry
from hetero_mmoe.config import Config, as_dict, fill_defaults, flatten
from hetero_mmoe.config.sections import list_values
from hetero_mmoe.data.prepare.cache import meaning
from hetero_mmoe.errors import InputError
from hetero_mmoe.storage.migrations import list_saved_codes, read_saved_choices, read_saved_settings

_FREE_TO_CHANGE = (
    "imports",  # the code is compared, and not its path
    "train.checkpoint_every",
    "train.log_every",
    "train.parallel",
    "train.shard_tables",
    "train.micro_batch_tokens",
)
_MOST_LISTED = 5


def serialise_config(config: Config) -> dict[str, Any]:
    """Returns the config as a run, a record or an export keeps it.

    `given` lists the keys that the user or the preset set, and `kinds` has a checksum of each of the user's classes.
    """
    return {
        "config": as_dict(config),
        "given": sorted(config.given | config.from_preset),
        "kinds": {f"{role} {name}": kind.code for (role, name), kind in config.users_kinds.items()},
    }


def list_config_changes(saved: dict[str, Any], config: Config, among: tuple[str, ...] = ("",)) -> list[str]:
    """Compares every key that starts with one of `among`. Those that the data chose for the run get the same choice."""
    config = fill_defaults(config, read_saved_choices(saved))
    before = read_saved_settings(saved)
    now = flatten(as_dict(config))
    # The keys of a kind count only if the model has that kind. One that the run did not save had its default.
    keys = [key for key in now if key in before or key in list_values(config)]
    keys += [key for key in before if key.startswith("train.task_weights.") and key not in now]
    if not before["preset"]:  # a run that set a preset's keys one by one has the same model
        keys.remove("preset")
    keys = [key for key in keys if key.startswith(among) and key not in _FREE_TO_CHANGE]
    changed = [key for key in keys if before.get(key) != now.get(key)]
    if "preset" not in changed and any(key in config.from_preset and key not in config.given for key in changed):
        changed.insert(0, "preset")  # it is the cause, and what the user has to undo
    return [describe_config_change(key, before.get(key, ""), now.get(key, "")) for key in changed]


def describe_config_change(key: str, before: Any, now: Any) -> str:
    return f"{key} was {_show(before)} and is now {_show(now)}"


def _show(value: Any) -> Any:
    return "not set" if value == "" else value


def list_code_changes(
    saved: dict[str, Any], config: Config, load_saved_kinds: Callable[[], registry.Kinds] = dict
) -> list[str]:
    """Compares the user's classes with their saved checksums.

    Runs from before format 4 have a checksum of whole files, which any comment changes. So where the checksums
    differ, the copy of the code that the run saved has the last word.
    """
    changes = []
    for (role, name), code in list_saved_codes(saved).items():
        kind = config.users_kinds.get((role, name))
        if kind is None or code in (kind.code, kind.file_checksum):
            continue
        with contextlib.suppress(InputError):  # the copy is damaged
            if load_saved_kinds().get((role, name)) == kind:
                continue
        changes.append(f"the code of the {role} {name} has changed")
    return changes


def list_data_changes(saved_identity: dict[str, Any], identity: dict[str, Any]) -> list[str]:
    before = _join_keep(meaning(saved_identity))
    now = _join_keep(meaning(identity))
    keys = [key for key in before | now if before.get(key) != now.get(key)]
    return [_describe_data_change(key, before.get(key), now.get(key)) for key in keys]


def _join_keep(identity: dict[str, Any]) -> dict[str, Any]:
    """Returns the identity with `keep` as the list that the user wrote, and not as a key for each entry."""
    kept = [name for key, name in identity.items() if key.startswith("keep.")]
    others = {key: value for key, value in identity.items() if not key.startswith("keep.")}
    return others | {"keep": json.dumps(kept, ensure_ascii=False) if kept else None}


def _describe_data_change(key: str, before: Any, now: Any) -> str:
    if key == "history.outcome_wait":
        return f"an impression's outcomes {'were known at once (`history.delay: 0s`)' if now else 'waited a day'}"
    if str(before).startswith("content ") and str(now).startswith("content "):
        return f"the content of `{key.removesuffix('.source')}` has changed"
    return f"`{key}` was {'not set' if before is None else before} and is now {'not set' if now is None else now}"


def refuse_changes(path: Path, what: str, changes: list[str], other_way: str = "") -> None:
    """Raises an error if there are `changes`. `other_way` is a sentence about another way to go on."""
    if not changes:
        return
    listed = "; ".join(changes[:_MOST_LISTED])
    if len(changes) > _MOST_LISTED:
        listed += f"; and {len(changes) - _MOST_LISTED} more"
    message = f"{path} holds a run with {what}: {listed}. Undo that to resume, or choose a new workdir. {other_way}"
    raise InputError(message.strip())
