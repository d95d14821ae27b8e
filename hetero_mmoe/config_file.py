"""Runs a user's config file, F.py or F.py:ARG."""

import runpy
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from hetero_mmoe.config import Config
from hetero_mmoe.errors import InputError
from hetero_mmoe.imports import users_error
from hetero_mmoe.storage import files


def file_of(location: str) -> Path:
    name, colon, _ = location.partition(".py:")
    return files.expand_path(f"{name}.py" if colon else name)


def read(location: str) -> ConfigDict | Mapping[str, Any]:
    """Returns what the file's `get_config` does. Like a script, it may import the files beside it."""
    file = file_of(location)
    if not file.is_file() or file.suffix != ".py":
        raise InputError(f"The config {location} is not a Python file. A dataset description is given as `data`.")
    _, colon, argument = location.partition(".py:")
    arguments = [argument] if colon else []
    folder = str(file.resolve().parent)
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        get_config = runpy.run_path(str(file)).get("get_config")
        settings = get_config(*arguments) if get_config else None
    except Exception as error:  # the user's own code
        raise users_error(error, [str(file)]) or InputError(f"{file}: {type(error).__name__}: {error}") from None
    if isinstance(settings, Config):
        return settings.given
    if not isinstance(settings, ConfigDict | Mapping):
        raise InputError(f"{file} must define get_config(), which returns a ConfigDict.")
    return settings
