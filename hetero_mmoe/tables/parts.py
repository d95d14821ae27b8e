"""Finds the files that hold a table's rows: one file, a glob, a folder of parts, or a table with a log."""

import functools
import glob
import itertools
import os
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from hetero_mmoe.errors import InputError
from hetero_mmoe.storage import files
from hetero_mmoe.tables import table_logs
from hetero_mmoe.tables.text import first_bytes

_WILDCARD = re.compile(r"[*?\[]")
# What Spark, Hive, Athena, Redshift and Excel leave beside the data, or have not finished writing.
_NOT_DATA = re.compile(
    r"_[^=]*|(\.|~\$).*|README(\.md|\.rst|\.txt)?|Thumbs\.db|.*(\.crc|\.metadata|\$folder\$|\.tmp|\._COPYING_)"
)


Partitions = dict[Path, table_logs.Partition]


class Part(NamedTuple):
    path: Path
    partition: table_logs.Partition  # from its `key=value` folders, or its table's log


def located(path: str, folder: Path) -> str:
    """The location of a path or a glob that is written in a file in `folder`."""
    plain = folder / files.expand_path(path)
    is_glob = _WILDCARD.search(path) and not plain.exists()
    return str(Path(glob.escape(str(folder))) / files.expand_path(path) if is_glob else plain)


def find_parts(location: str) -> list[Part]:
    files.check_not_url(location)
    if Path(location).is_file():
        return [Part(Path(location), {})]
    steps = (*Path(glob.escape(location)).parts, "**", "*") if Path(location).is_dir() else Path(location).parts
    depth = next((i for i, step in enumerate(steps) if _WILDCARD.search(re.sub(r"\[[*?\[]]", "", step))), len(steps))
    named = any(step.startswith(("_", ".")) for step in steps[depth:])  # then such names are wanted
    matches = [Path(name) for name in glob.glob(str(Path(*steps)), recursive=True)]  # noqa: PTH207

    def is_data(path: Path) -> bool:
        names = [name for name in path.parts[depth:-1] if not re.match(r"[^.][^=]*=", name)] + [path.name]
        return path.is_file() and (named or not any(map(_NOT_DATA.fullmatch, names))) and not _is_manifest(path)

    inside = (inner for path in matches if "**" not in steps for inner in path.rglob("*"))
    found = _current({path: _partition(path, depth) for path in filter(is_data, {*matches, *inside})}, Path(location))
    if not found:
        raise InputError(f"There is no file of data at {location}. Check the path, and `data_dir` if you use it.")
    return [Part(path, found[path]) for path in sorted(found, key=str)]


def _is_manifest(path: Path) -> bool:
    """Athena's or Redshift's list of the parts. The name alone would also fit a table of shipping manifests."""
    return "manifest" in path.name and bool(re.match(rb'\s*(\{\s*"entries"|s3://)', first_bytes(path)))


def _partition(path: Path, depth: int) -> table_logs.Partition:
    """Returns a part's `key=value` folders: those below the first `depth`, and those just above them."""
    above = list(itertools.takewhile(lambda name: "=" in name, reversed(path.parts[:depth])))
    pairs = (map(unquote, name.split("=", 1)) for name in (*above[::-1], *path.parts[depth:-1]) if "=" in name)
    return {key: None if value == "__HIVE_DEFAULT_PARTITION__" else value for key, value in pairs}


def _current(found: Partitions, location: Path) -> Partitions:
    """Corrects the files that were found at `location` by the logs of the tables that they are in."""
    # A link may lead into a table, or out of it to another disk. So a file is in the folders of both of its paths.
    folders_above = functools.cache(_real_folders)
    homes = {path: {*folders_above(path.parent), *folders_above(path.resolve().parent)} for path in found}
    entered = {folder for path in found for folder in folders_above(path.parent)}
    around = _real_folders(location) | _real_folders(location.resolve()) if location.is_dir() else {}
    for folder in sorted(set(around).union(*homes.values())):
        listed = table_logs.listed_files(folder)
        if listed is not None:
            unmet = {path.resolve(): values for path, values in listed.items()}
            inside = {path for path in found if folder in homes.get(path, ())}
            found = _as_listed(found, inside, unmet)
            if folder in around:
                found |= _in_partition(unmet, around[folder])
            elif location.is_dir() and folder in entered:  # the whole table lies below `location`
                found |= unmet
        for commit in folder.glob(table_logs.DATABRICKS_COMMITS):
            names = table_logs.removed_names(commit.read_text(errors="replace"))
            stale = {(folder / name).resolve() for name in names}
            found = {path: partition for path, partition in found.items() if path.resolve() not in stale}
    return found


def _real_folders(folder: Path) -> dict[Path, Path]:
    """Returns where a folder and those above it really are, each with the way from there down to `folder`."""
    folder = Path(os.path.normpath(folder.absolute()))
    return {above.resolve(): folder.relative_to(above) for above in (folder, *folder.parents)}


def _as_listed(found: Partitions, inside: set[Path], unmet: Partitions) -> Partitions:
    """Keeps those of the files `inside` a table that its log lists, and takes them out of `unmet`."""
    kept = {}
    for path, partition in found.items():
        if path not in inside:
            kept[path] = partition
        elif path.resolve() in unmet:
            kept[path] = partition | unmet.pop(path.resolve())
    return kept


def _in_partition(listed: Partitions, below: Path) -> Partitions:
    """Returns the files that belong to a table's folder by their partition values, wherever the log keeps them."""
    if not all("=" in name for name in below.parts):
        return {}
    wanted = _partition(below / "file", 0)
    return {path: values for path, values in listed.items() if wanted.items() <= values.items()}
