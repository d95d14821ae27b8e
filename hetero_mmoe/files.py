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

from hetero_mmoe.errors import InputError

_PARTIAL = ".partial-"


def expanded(path: str | os.PathLike[str]) -> Path:
    """With `~` as the home folder. Pathlib's own would raise for a name such as `~$book.xlsx`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def stamp(path: Path) -> tuple[int, int]:
    """Changes when the file is written, so that it can be part of a cache's key."""
    status = path.stat()
    return status.st_mtime_ns, status.st_size


def first_line(path: Path) -> str:
    """Enough to tell whose file it is. A folder has none."""
    if not path.is_file():
        return ""
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.readline(1 << 16).rstrip("\n")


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
    partial = path.with_name(f"{_PARTIAL}{secrets.token_hex(4)}-{path.name}")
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
    for partial in folder.glob(f"{_PARTIAL}*"):
        remove(partial)


def is_leftover(path: Path) -> bool:
    return path.name.startswith(_PARTIAL)


@contextlib.contextmanager
def locked(folder: Path, *, wait: bool) -> Iterator[None]:
    """Keeps other writers out of `folder`. The lock ends with the process, however that ends."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise InputError(f"Another run is using {folder}. Wait for it, or choose another folder.") from None
        yield
    finally:
        os.close(descriptor)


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


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    """Reads one of the project's own JSON files, and refuses one that a later release wrote."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        found = int(content["format_version"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is missing or damaged ({error}). Restore it from a copy.") from None
    check_version(str(path), found, version)
    return content


def check_version(what: str, found: int, newest: int) -> None:
    if found > newest:
        raise InputError(
            f"{what} has format version {found}, and this release reads up to {newest}. Upgrade hetero_mmoe."
        )
