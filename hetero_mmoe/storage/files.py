"""Files and folders that appear whole or not at all, and say which format they are in."""

import contextlib
import errno
import fcntl
import json
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import xxhash

from hetero_mmoe.errors import InputError

PARTIAL = ".partial-"
_LOCK = ".hetero_mmoe.lock"
_LOCK_ATTEMPTS = 10_000
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+:-]+):/")  # with one slash, since a Path drops the second


class LaterFormatError(InputError):
    """A file is from a later release. It is not damaged, so nothing may replace it."""


def is_url(path: str | os.PathLike[str]) -> bool:
    return _URL.match(os.fspath(path)) is not None


def check_not_url(path: str | os.PathLike[str]) -> None:
    """Refuses an address such as s3://bucket/key, which would otherwise be taken for a local folder called `s3:`."""
    url = _URL.match(os.fspath(path))
    if url is None:
        return
    rest = re.sub(r"^/?([^/]*@)?|\?.*", "", os.fspath(path)[url.end() :])  # a password or a signature is not shown
    advice = "Copy the files to or from a folder here, or mount the store, and name that path."
    if url[1] == "file":
        advice = "Leave out file://."
    raise InputError(f"{url[1]}://{rest} is a URL, and only local files and folders can be used here. {advice}")


def expand_path(path: str | os.PathLike[str]) -> Path:
    """Returns the path with `~` as the home folder. Pathlib would raise for a name such as `~$book.xlsx`."""
    check_not_url(path)
    return Path(os.path.expanduser(path))  # noqa: PTH111


def read_stamp(path: Path) -> tuple[int, int]:
    """Changes when the file is written, so that it can be part of a cache's key."""
    status = path.stat()
    return status.st_mtime_ns, status.st_size


def find_cache_root() -> Path:
    """The private folder for everything that can be made again: stores, downloads, compiled steps."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hetero_mmoe"
    root = expand_path(os.environ.get("HETERO_MMOE_CACHE") or default).absolute()
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    return root


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a free name beside `path`. The file or folder made there becomes `path` on success."""
    check_not_url(path)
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


def is_lock(path: Path) -> bool:
    return path.name == _LOCK


@contextlib.contextmanager
def locked(folder: Path, *, wait: bool) -> Iterator[None]:
    """Keeps other writers out of `folder`. The lock ends with the process, however that ends.

    The lock is on a file in the folder, since NFS shares no other kind among hosts. The file is removed afterwards,
    and if the block fails, so are the folders that were made for it and are still empty.
    """
    check_not_url(folder)
    if folder.is_dir() and not os.access(folder, os.W_OK, effective_ids=True):  # this process can only read there
        yield
        return
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        with _locked_file(folder / _LOCK, wait):
            yield
    except BaseException:
        with contextlib.suppress(OSError):
            for path in made:
                path.rmdir()
        raise


@contextlib.contextmanager
def _locked_file(path: Path, wait: bool) -> Iterator[None]:
    attempts = (_try_to_lock(path, wait) for _ in range(_LOCK_ATTEMPTS))
    descriptor = next((attempt for attempt in attempts if attempt is not None), None)
    if descriptor is None:
        raise OSError(f"no file can be made in {path.parent}")
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # a file that stays does no harm
            path.unlink()
        os.close(descriptor)


def _try_to_lock(path: Path, wait: bool) -> int | None:
    """Returns the locked file's descriptor, or None if the lock's last holder has just removed the file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as unless_locked:
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)  # NFS locks only a file that is open for writing
            unless_locked.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                unless_locked.pop_all()
                return descriptor
        except BlockingIOError:
            raise InputError(f"Another run is using {path.parent}. Wait for it, or choose another folder.") from None
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE):
                raise
    return None


def remove_unless_locked(folder: Path) -> None:
    with contextlib.suppress(InputError):
        with locked(folder, wait=False):
            for entry in folder.iterdir():
                if not is_lock(entry):
                    remove(entry)
        with contextlib.suppress(OSError):  # another process has just taken it
            folder.rmdir()


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """An empty folder in the cache for the length of the block. Those of killed processes are removed first."""
    root = find_cache_root() / "scratch"
    with contextlib.ExitStack() as cleanup:
        with locked(root, wait=True):
            for other in filter(Path.is_dir, root.iterdir()):
                with contextlib.suppress(OSError):
                    remove_unless_locked(other)
            holder = Path(tempfile.mkdtemp(dir=root))
            cleanup.callback(shutil.rmtree, holder, ignore_errors=True)
            cleanup.enter_context(locked(holder, wait=False))
        folder = holder / "files"  # apart from the lock's file
        folder.mkdir()
        yield folder


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, allow_nan=False) + "\n")


def write_versioned(path: Path, content: dict[str, Any]) -> None:
    """Writes a JSON file that the project reads again, with a checksum of its content."""
    write_json(path, content | {"checksum": _compute_checksum(json.loads(json.dumps(content)))})


def _compute_checksum(content: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode())


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    """Reads one of the project's own JSON files, and refuses one that is damaged or from a later release."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        found = int(content["format_version"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is missing or damaged ({error}). Restore it from a copy.") from None
    check_version(str(path), found, version)
    if "checksum" in content and content.pop("checksum") != _compute_checksum(content):
        raise InputError(f"{path} is damaged or was edited: its checksum does not fit. Restore it from a copy.")
    return content


def check_version(what: str, found: int, newest: int) -> None:
    if found > newest:
        raise LaterFormatError(
            f"{what} has format version {found}, and this release reads up to {newest}. Upgrade hetero_mmoe."
        )
