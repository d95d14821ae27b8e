"""Files and folders that appear whole or not at all, and say which format they are in."""

import contextlib
import fcntl
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import xxhash

from hetero_mmoe.errors import InputError

PARTIAL = ".partial-"


class LaterFormatError(InputError):
    """A file is from a later release. It is not damaged, so nothing may replace it."""


def expanded(path: str | os.PathLike[str]) -> Path:
    """Returns the path with `~` as the home folder. Pathlib would raise for a name such as `~$book.xlsx`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def stamp(path: Path) -> tuple[int, int]:
    """Changes when the file is written, so that it can be part of a cache's key."""
    status = path.stat()
    return status.st_mtime_ns, status.st_size


def cache_root() -> Path:
    """The private folder for everything that can be made again: stores, downloads, compiled steps."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hetero_mmoe"
    root = Path(os.environ.get("HETERO_MMOE_CACHE") or default).absolute()
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    return root


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a free name beside `path`. The file or folder made there becomes `path` on success."""
    if path.parent == Path("/dev") or (path.exists() and not (path.is_file() or path.is_dir())):
        raise InputError(f"{path} is a device or a pipe, which writing would replace. Name an ordinary file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{PARTIAL}{secrets.token_hex(4)}-{path.name}")
    try:
        yield partial
        for written in [partial, *partial.rglob("*")]:
            _flush(written)
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):  # a failed writer's threads may still add to it, and its error matters more
            remove(partial)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def sweep(folder: Path) -> None:
    """Removes what killed writers left half done in `folder`. The caller holds its lock."""
    for partial in folder.glob(f"{PARTIAL}*"):
        remove(partial)


def is_leftover(path: Path) -> bool:
    return path.name.startswith(PARTIAL)


@contextlib.contextmanager
def locked(folder: Path, *, wait: bool) -> Iterator[None]:
    """Keeps other writers out of `folder`. The lock ends with the process, however that ends.

    If the block fails, the folders that were made for it and are still empty are removed.
    """
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    while (descriptor := _lock(folder, wait)) is None:
        pass
    try:
        yield
    except BaseException:
        with contextlib.suppress(OSError):
            for path in made:
                path.rmdir()
        raise
    finally:
        os.close(descriptor)


def _lock(folder: Path, wait: bool) -> int | None:
    """The locked folder's descriptor, or None if the lock's last holder has removed the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as unless_locked:
        unless_locked.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise InputError(f"Another run is using {folder}. Wait for it, or choose another folder.") from None
        if os.path.samestat(os.fstat(descriptor), folder.stat()):
            unless_locked.pop_all()
            return descriptor
    return None


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """An empty folder in the cache for the length of the block. Those of killed processes are removed first."""
    with contextlib.ExitStack() as own:
        with locked(root := cache_root() / "scratch", wait=True):
            for other in root.iterdir():
                with contextlib.suppress(InputError, OSError), locked(other, wait=False):
                    remove(other)
            own.enter_context(locked(folder := Path(tempfile.mkdtemp(dir=root)), wait=False))
            own.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, allow_nan=False) + "\n")


def write_versioned(path: Path, content: dict[str, Any]) -> None:
    """Writes a JSON file that the project reads again, with a checksum of its content."""
    write_json(path, content | {"checksum": _checksum(json.loads(json.dumps(content)))})


def _checksum(content: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode())


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    """Reads one of the project's own JSON files, and refuses one that is damaged or from a later release."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        found = int(content["format_version"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is missing or damaged ({error}). Restore it from a copy.") from None
    check_version(str(path), found, version)
    if "checksum" in content and content.pop("checksum") != _checksum(content):
        raise InputError(f"{path} is damaged or was edited: its checksum does not fit. Restore it from a copy.")
    return content


def check_version(what: str, found: int, newest: int) -> None:
    if found > newest:
        raise LaterFormatError(
            f"{what} has format version {found}, and this release reads up to {newest}. Upgrade hetero_mmoe."
        )
