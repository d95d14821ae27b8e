"""Checksums of the files in a stored folder, so that damage is found before it can give wrong scores."""

import functools
import hashlib
from collections.abc import Mapping
from pathlib import Path

import xxhash

from hetero_mmoe.errors import InputError

_UNREAD = "commit_success.txt"  # Orbax writes the folder's first path there


def hash_folder(folder: Path) -> dict[str, str]:
    paths = sorted(path for path in folder.rglob("*") if path.is_file() and path.name != _UNREAD)
    return {path.relative_to(folder).as_posix(): _hash_file(path) for path in paths}


def verify(folder: Path, checksums: Mapping[str, str], remedy: str) -> None:
    for name, checksum in checksums.items():
        if not (folder / name).is_file() or _hash_file(folder / name) != checksum:
            raise InputError(f"{folder / name} is missing or damaged. {remedy}")


def _hash_file(path: Path) -> str:
    status = path.stat()
    return _read(path, status.st_ino, status.st_size, status.st_ctime_ns)


@functools.lru_cache(maxsize=4096)  # a command opens its store several times
def _read(path: Path, *version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()
