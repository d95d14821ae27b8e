"""A workdir's best model, and any named arrays, as Orbax folders with checksums."""

import os
import re
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from jaxtyping import Array

from hetero_mmoe.activity import doing
from hetero_mmoe.errors import InputError
from hetero_mmoe.storage import checksums, files

FORMAT_VERSION = 1
MODELS = "models"
_CHECKSUMS = "checksums.json"
Params = dict[str, Array]
"""Parameters by path, such as "encoder/read/query"."""
Shardings = Callable[[str], jax.sharding.Sharding]


def find_best_step(workdir: Path) -> int:
    """Returns the step of the latest model, which is the best, since only a better one is saved."""
    steps = list_saved_steps(workdir / MODELS)
    if steps:
        return steps[0]
    if (workdir / "metrics.json").exists():
        raise InputError(f"{workdir / MODELS} is missing or damaged. Restore it from a copy.")
    raise InputError(f"{workdir} has no model yet. Run `train` until it has validated once.")


def load_best_model(workdir: Path, sharding: Shardings | None = None) -> Params:
    """Returns the best model's parameters: on the devices, or with no `sharding` on the host."""
    folder = workdir.absolute() / MODELS / str(find_best_step(workdir))
    verify(folder, "Restore it from a copy, or train in a new workdir.")
    return read_arrays(folder, sharding)


def list_saved_steps(folder: Path) -> list[int]:
    """Returns the steps that `folder` has a subfolder for, the latest first."""
    return sorted((int(path.name) for path in folder.glob("*") if path.name.isdecimal()), reverse=True)


def write_checksums(folder: Path) -> None:
    files.write_versioned(
        folder / _CHECKSUMS, {"format_version": FORMAT_VERSION, "files": checksums.hash_folder(folder)}
    )


def verify(folder: Path, remedy: str) -> None:
    """Refuses a folder whose files do not fit its checksums. The first release wrote none."""
    if (folder / _CHECKSUMS).exists():
        checksums.verify(folder, files.read_versioned(folder / _CHECKSUMS, FORMAT_VERSION)["files"], remedy)


def write_arrays(folder: Path, arrays: dict[str, Any]) -> None:
    """Saves the arrays with Orbax. Each process writes the shards that it holds."""
    try:
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(folder / "arrays", {name.replace("/", "."): array for name, array in arrays.items()})
    except ValueError as error:  # as TensorStore reports a full disk
        match = re.search(r"os_error_code='(\d+)'", str(error))
        if match:
            code = int(match[1])
            raise OSError(code, os.strerror(code), str(folder.parent)) from None
        raise


@doing("Reading the model")
def read_arrays(folder: Path, sharding: Shardings | None = None) -> dict[str, Any]:
    """Returns the arrays in the shapes and types that were saved. Orbax would cast to others without a word."""

    def make_target(name: str, saved: Any) -> Any:
        if sharding is None:
            return np.empty(saved.shape, saved.dtype)
        return jax.ShapeDtypeStruct(saved.shape, saved.dtype, sharding=sharding(name.replace(".", "/")))

    try:
        with ocp.StandardCheckpointer() as checkpointer:
            saved = checkpointer.metadata(folder / "arrays").item_metadata.tree
            targets = {name: make_target(name, saved[name]) for name in saved}
            arrays = checkpointer.restore(folder / "arrays", targets)
    except Exception as error:  # Orbax and TensorStore raise many kinds, and wrap them in plain ones
        cause = textwrap.shorten(str(error.__cause__ or error), 120)
        raise InputError(f"{folder} is missing or damaged ({cause}). Restore it from a copy.") from None
    return {name.replace(".", "/"): array for name, array in arrays.items()}
