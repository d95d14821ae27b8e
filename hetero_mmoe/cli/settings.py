"""The flags that several commands share: the config and its overrides, and the data."""

import runpy
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from absl import flags
from ml_collections import ConfigDict

from hetero_mmoe.config import Config, flatten, resolve
from hetero_mmoe.errors import InputError

_PREFIX = "config."
OVERRIDE_HELP = "Overrides one key, with or without --config. docs/configuration.md lists them."


def define_config(values: flags.FlagValues) -> None:
    text = "A Python file whose get_config() returns a ConfigDict. F.py:ARG passes it an argument."
    flags.DEFINE_string("config", None, text, flag_values=values)


def define_data(values: flags.FlagValues, default: str | None) -> None:
    text = "A description (F.yaml), or one of simulator, kuairand, census and movielens."
    flags.DEFINE_string("data", default, text, flag_values=values)
    flags.DEFINE_string("data_dir", None, "The folder that holds the data's files.", flag_values=values)


def define_overrides(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    """Any --config.KEY is taken as text, so that `resolve` can name the nearest valid key."""
    for argument in arguments:
        name = argument.lstrip("-").partition("=")[0]
        if argument.startswith("-") and name.startswith(_PREFIX) and name not in values:
            flags.DEFINE_string(name, None, OVERRIDE_HELP, flag_values=values)


def config(values: flags.FlagValues) -> Config:
    overrides = {name.removeprefix(_PREFIX): values[name].value for name in values if name.startswith(_PREFIX)}
    given = {key: value for key, value in overrides.items() if value is not None}
    return resolve((_from_file(values.config) if values.config else {}) | given)


def path(text: str | None) -> Path | None:
    return Path(text).expanduser() if text else None


def _from_file(location: str) -> dict[str, Any]:
    name, colon, argument = location.partition(".py:")
    file = Path(f"{name}.py" if colon else name).expanduser()
    if not file.is_file() or file.suffix != ".py":
        raise InputError(f"--config={location} is not a Python file. A dataset description goes to --data.")
    try:
        get_config = runpy.run_path(str(file)).get("get_config")
        found = get_config(*[argument] * bool(colon)) if get_config else None
    except Exception as error:  # the user's own code
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        where = f", line {lines[-1]}" if lines else ""
        raise InputError(f"{file}{where}: {type(error).__name__}: {error}") from None
    if not isinstance(found, ConfigDict | Mapping):
        raise InputError(f"{file} must define get_config(), which returns a ConfigDict.")
    return flatten(found)
