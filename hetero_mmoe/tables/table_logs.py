"""The logs that say which of a folder's files hold its table's rows: Delta's, a streaming sink's and Databricks'."""

import json
import re
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.compute as pc

from hetero_mmoe.errors import InputError

DELTA_LOG = "_delta_log"
SINK_LOG = "_spark_metadata"
DATABRICKS_COMMITS = "_committed_[0-9]*"
UNREAD_LOGS = (".hoodie", "metadata/*.metadata.json")  # Hudi's and Iceberg's

Partition = dict[str, str | None]


def listed_files(folder: Path) -> dict[Path, Partition] | None:
    """Returns the files that the log in `folder` lists, with the partition values that it gives. None without a log."""
    if any(any(folder.glob(pattern)) for pattern in UNREAD_LOGS):
        raise InputError(f"{folder} is an Iceberg or Hudi table, with stale files. Export its rows as Parquet.")
    for name, read in ((DELTA_LOG, _delta_files), (SINK_LOG, _sink_files)):
        if (folder / name).is_dir():
            listed = read(folder)
            absent = [path for path in listed if not path.is_file()]
            if absent:
                raise InputError(f"{min(absent)} is missing, though {name} lists it. Copy the whole table.")
            return listed
    return None


def removed_names(commit: str) -> list[str]:
    """Returns the names of the files that one of Databricks' writes has replaced, from the text of its record."""
    removed = re.search(r'"removed"\s*:\s*\[(.*?)]', commit, re.S)
    return re.findall('"(.*?)"', removed[1]) if removed else []


def _delta_files(folder: Path) -> dict[Path, Partition]:
    try:
        import deltalake
    except ImportError:
        raise InputError(f"{folder} has a {DELTA_LOG}, which needs: pip install 'hetero-mmoe[delta]'.") from None
    try:
        table = deltalake.DeltaTable(folder.resolve())
        is_mapped = table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none"
        has_other_rows = is_mapped or table.deletion_vectors().read_all().num_rows
        added = pa.table(table.get_add_actions(flatten=True))
        partitions = table.partitions()
    except (deltalake.exceptions.DeltaError, OSError) as error:
        raise InputError(f"{folder / DELTA_LOG} cannot be read ({str(error)[:200]}). Is it whole?") from None
    if has_other_rows:
        raise InputError(f"{folder / DELTA_LOG} has deletion vectors or mapped columns. Export the rows as Parquet.")
    if not len(added):
        return {}
    values = {
        key: _as_written(added[f"partition.{key}"], {partition[key] for partition in partitions})
        for key in table.metadata().partition_columns
    }
    paths = [folder / unquote(re.sub("^file:/*", "/", path)) for path in added["path"].to_pylist()]
    return {path: {key: column[row] for key, column in values.items()} for row, path in enumerate(paths)}


def _as_written(values: pa.ChunkedArray, spellings: set[str | None]) -> list[str | None]:
    """Returns parsed partition values as the log spells them, so that 1.0 stays 1.0 and a local time gets no zone."""
    written = pa.array(filter(None, spellings), pa.string())
    parsed = written
    if pa.types.is_timestamp(values.type):
        parsed = pc.utf8_rtrim(written, "Z").cast(pa.timestamp(values.type.unit))
    return written.take(pc.index_in(values, parsed.cast(values.type))).to_pylist()


def _sink_files(folder: Path) -> dict[Path, Partition]:
    """A streaming query logs each batch in a file of that number. NUMBER.compact holds all the earlier ones too."""
    log = folder / SINK_LOG
    batches = {int(path.stem): path for path in log.iterdir() if re.fullmatch(r"[0-9]+(\.compact)?", path.name)}
    first = max((number for number, path in batches.items() if path.suffix), default=0)
    is_live: dict[str, bool] = {}
    for number in range(first, max(batches, default=-1) + 1):
        if number not in batches:
            raise InputError(f"{log} lacks batch {number}. Copy the whole table.")
        is_live |= _sink_batch(batches[number])
    return {_moved_to(folder, uri): {} for uri in is_live if is_live[uri]}


def _sink_batch(path: Path) -> dict[str, bool]:
    """Returns whether each file that the batch names was added, and not deleted."""
    try:
        version, *lines = path.read_text(encoding="utf-8").splitlines()
        if version != "v1":
            raise ValueError(f"its version is {version[:20]!r}")
        return {entry["path"]: entry["action"] == "add" for entry in map(json.loads, lines)}
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} cannot be read ({error}). Is it whole?") from None


def _moved_to(folder: Path, uri: str) -> Path:
    """The log has the addresses at which files were written. In a copy, only their partitions and names still hold."""
    steps = PurePosixPath(unquote(urlsplit(uri).path)).parts
    start = len(steps) - 1
    while start > 0 and "=" in steps[start - 1]:
        start -= 1
    candidates = [folder.joinpath(*steps[skipped:]) for skipped in range(start, len(steps))]  # a sink may be `day=1`
    return next(filter(Path.is_file, candidates), candidates[0])
