"""Finds the files that hold a table's rows: one file, a glob, a folder of parts, or a Delta table."""

import glob
import itertools
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from hetero_mmoe import files
from hetero_mmoe.errors import InputError
from hetero_mmoe.tables.text import first_bytes

_WILDCARD = re.compile(r"[*?\[]")
# What Spark, Hive, Athena, Redshift and Excel leave beside the data, or have not finished writing.
_NOT_DATA = re.compile(
    r"_[^=]*|(\.|~\$).*|README(\.md|\.rst|\.txt)?|Thumbs\.db|.*(\.crc|\.metadata|\$folder\$|\.tmp|\._COPYING_)"
)


class Part(NamedTuple):
    path: Path
    partition: dict[str, str | None]  # from its `key=value` folders


def located(path: str, folder: Path) -> str:
    """The location of a path or a glob that is written in a file in `folder`."""
    plain = folder / files.expanded(path)
    is_glob = _WILDCARD.search(path) and not plain.exists()
    return str(Path(glob.escape(str(folder))) / files.expanded(path) if is_glob else plain)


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
    if not (found := _current(sorted(filter(is_data, {*matches, *inside}), key=str))):
        raise InputError(f"There is no file of data at {location}. Check the path, and --data_dir if you use it.")
    return [Part(path, _partition(path, depth)) for path in found]


def _is_manifest(path: Path) -> bool:
    """Athena's or Redshift's list of the parts. The name alone would also fit a table of shipping manifests."""
    return "manifest" in path.name and bool(re.match(rb'\s*(\{\s*"entries"|s3://)', first_bytes(path)))


def _partition(path: Path, depth: int) -> dict[str, str | None]:
    """Returns a part's `key=value` folders: those below the first `depth`, and those just above them."""
    above = list(itertools.takewhile(lambda name: "=" in name, reversed(path.parts[:depth])))
    pairs = (map(unquote, name.split("=", 1)) for name in (*above[::-1], *path.parts[depth:-1]) if "=" in name)
    return {key: None if value == "__HIVE_DEFAULT_PARTITION__" else value for key, value in pairs}


def _current(paths: list[Path]) -> list[Path]:
    """Leaves out the files that a table's log has replaced."""
    for folder in sorted({folder for path in paths for folder in path.absolute().parents}):
        if (folder / ".hoodie").is_dir() or any(folder.glob("metadata/*.metadata.json")):
            raise InputError(f"{folder} is an Iceberg or Hudi table, with stale files. Export its rows as Parquet.")
        if (folder / "_delta_log").is_dir():
            live = _delta_files(folder)
            paths = [path for path in paths if path.resolve() in live or folder not in path.absolute().parents]
        for commit in folder.glob("_committed_[0-9]*"):  # Databricks' record of a write
            removed = re.search(r'"removed"\s*:\s*\[(.*?)]', commit.read_text(errors="replace"), re.S)
            stale = {folder / name for name in re.findall('"(.*?)"', removed[1] if removed else "")}
            paths = [path for path in paths if path.absolute() not in stale]
    return paths


def _delta_files(folder: Path) -> set[Path]:
    try:
        import deltalake
    except ImportError:
        raise InputError(f"{folder} has a _delta_log, which needs: pip install 'hetero-mmoe[delta]'.") from None
    try:
        table = deltalake.DeltaTable(folder.resolve())
        live, masks = {Path(uri) for uri in table.file_uris()}, table.deletion_vectors().read_all().num_rows
    except (deltalake.exceptions.DeltaError, OSError) as error:
        raise InputError(f"{folder / '_delta_log'} cannot be read ({str(error)[:200]}). Is it whole?") from None
    if masks or table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
        raise InputError(f"{folder / '_delta_log'} has deletion vectors or mapped columns. Export the rows as Parquet.")
    if absent := sorted(path for path in live if not path.is_file()):
        raise InputError(f"{absent[0]} is missing, though _delta_log lists it. Copy the whole table.")
    return live
