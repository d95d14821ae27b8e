"""The one rule for what a command may replace: only an earlier output of its own, and never one of its inputs.

A table is its own if it has exactly the columns that the command writes, and a JSON file if it has exactly the
keys. A page or a figure is its own only beside the record that it was drawn from. A folder must be new or empty.
"""

import fnmatch
import json
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from urllib.parse import unquote, urlsplit

from hetero_mmoe.errors import InputError
from hetero_mmoe.storage import files


def check_table(path: Path, columns: Sequence[str], numbers: Collection[str] = ()) -> None:
    """Refuses to replace a file unless it has exactly these columns, with nothing but numbers in `numbers`."""
    import pyarrow as pa  # slow to import
    import pyarrow.csv
    import pyarrow.parquet as pq

    from hetero_mmoe.tables.formulas import FormulaGuard

    if not _holds_something(path):
        return
    header = FormulaGuard().disarm(columns)
    types = {name: pa.float64() if name in numbers else pa.string() for name in header}
    options = pyarrow.csv.ParseOptions(newlines_in_values=True), pyarrow.csv.ConvertOptions(column_types=types)
    try:
        if path.suffix.lower() == ".parquet":
            is_own = pq.read_schema(path).names == list(columns)
        else:
            with pyarrow.csv.open_csv(path, None, *options) as rows:
                is_own = rows.schema.names in (header, list(columns)) and all(batch.num_columns for batch in rows)
    except (OSError, ValueError):
        is_own = False
    _refuse_unless(is_own, path, "has other columns or rows than")


def check_json(path: Path, keys: Collection[str], may_lack: Collection[str] = ()) -> None:
    if _holds_something(path):
        try:
            found = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError):
            found = None
        has_keys = isinstance(found, dict) and set(keys) - set(may_lack) <= set(found) <= set(keys)
        _refuse_unless(has_keys, path, "has other keys than")


def check_drawn(paths: Iterable[Path], has_record: bool) -> None:
    """Refuses to replace pages or figures, which have neither columns nor keys, unless their record is there."""
    for path in paths:
        _refuse_unless(has_record or not _holds_something(path), path, "is not one of the files that")


def check_folder(path: Path) -> None:
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise InputError(f"{path} exists already, and is not an empty folder. Name a new one.")


def check_not_input(output: Path, table: str) -> None:
    """An output inside an input's folder, or that its glob would find, would be read as rows next time."""
    if files.is_url(table):  # which `select` on Spark can read
        if not table.startswith("file:"):
            return
        table = unquote(urlsplit(table).path)
    location = files.expand_path(table).resolve()
    path = output.resolve()
    if location == path or location in path.parents or _fits(path.parts, location.parts):
        raise InputError(f"The output {output} would overwrite or join the input {table}. Choose another name.")


def _fits(path: tuple[str, ...], pattern: tuple[str, ...]) -> bool:
    """Whether a glob would find the path, which need not exist: only `**` crosses folders."""
    if not (path and pattern):
        return path == pattern
    if pattern[0] == "**":
        return any(_fits(path[skipped:], pattern[1:]) for skipped in range(len(path) + 1))
    return fnmatch.fnmatch(path[0], pattern[0]) and _fits(path[1:], pattern[1:])


def _holds_something(path: Path) -> bool:
    return path.is_dir() or (path.is_file() and path.stat().st_size > 0)


def _refuse_unless(is_own: bool, path: Path, difference: str) -> None:
    if not is_own:
        raise would_be_lost(path, difference)


def would_be_lost(path: Path, difference: str) -> InputError:
    return InputError(f"{path} {difference} this command writes, and would be lost. Move it, or name another output.")
