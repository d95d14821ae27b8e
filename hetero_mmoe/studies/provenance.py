"""The code, the libraries and the hardware that a run had."""

import contextlib
import importlib.metadata
import subprocess
from pathlib import Path
from typing import Any

import xxhash

import hetero_mmoe
from hetero_mmoe.cores import machine

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "numpy", "scikit-learn", "lightgbm")


def provenance() -> dict[str, Any]:
    """Returns what a run was made with. `source` hashes the package, committed or not.

    The user's own kinds stay out of it, since variants use different ones. A record has their checksums as `kinds`.
    """
    package, digest, libraries = Path(hetero_mmoe.__file__).resolve().parent, xxhash.xxh3_64(), {}
    for file in sorted(package.rglob("*.py")):
        digest.update(file.read_bytes())
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            libraries[name] = importlib.metadata.version(name)
    code = {"release": hetero_mmoe.__version__, "commit": _commit(package.parent), "source": digest.hexdigest()}
    return {"code": code, "libraries": libraries, "machine": machine()}


def _commit(folder: Path) -> str | None:
    if (folder / ".git").exists():
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            command = ["git", "describe", "--always", "--dirty", "--abbrev=12"]
            return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout.strip()
    return None
