"""Runs a user's config file, F.py or F.py:ARG."""

import runpy
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from hetero_mmoe.errors import InputError
from hetero_mmoe.imports import users_error
from hetero_mmoe.storage import files


def file_of(location: str) -> Path:
    name, colon, _ = location.partition(".py:")
    return files.expanded(f"{name}.py" if colon else name)


def read(location: str) -> ConfigDict | Mapping[str, Any]:
    """What its `get_config` returns. Like a script, it may import the files beside it."""
    file, (_, colon, argument) = file_of(location), location.partition(".py:")
    if not file.is_file() or file.suffix != ".py":
        raise InputError(f"--config={location} is not a Python file. A dataset description goes to --data.")
    if (folder := str(file.resolve().parent)) not in sys.path:
        sys.path.append(folder)
    try:
        get_config = runpy.run_path(str(file)).get("get_config")
        found = get_config(*[argument] * bool(colon)) if get_config else None
    except Exception as error:  # the user's own code
        raise users_error(error, [str(file)]) or InputError(f"{file}: {type(error).__name__}: {error}") from None
    if not isinstance(found, ConfigDict | Mapping):
        raise InputError(f"{file} must define get_config(), which returns a ConfigDict.")
    return found
