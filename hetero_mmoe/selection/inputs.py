"""Whatever holds a user's table, opened as column names and a way to load some of them as blocks."""

import fnmatch
import itertools
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Float, Shaped

from hetero_mmoe.cores import map_on_cores, read_ahead, usable_cores
from hetero_mmoe.errors import InputError, suggest
from hetero_mmoe.selection import spark as on_spark
from hetero_mmoe.selection.blocks import TARGET, Block, Blocks, iterate_columns, labelled
from hetero_mmoe.selection.cells import as_block, read_columns
from hetero_mmoe.selection.local import LocalBlocks
from hetero_mmoe.selection.settings import SelectionSettings, as_list
from hetero_mmoe.storage import files
from hetero_mmoe.tables import objects
from hetero_mmoe.tables.chunk import Chunk
from hetero_mmoe.tables.header import folded
from hetero_mmoe.tables.notation import Notation
from hetero_mmoe.tables.reader import INDEX_NAME, Reader, Source
from hetero_mmoe.tables.survey import Survey
from hetero_mmoe.tables.totals import find_totals

_BLOCK_CELLS, _FEWEST_CELLS_TO_SHARE = 1 << 23, 1 << 19
_ROWS_IN_THE_CACHE = 1024


class OpenedTable(NamedTuple):
    """`load` takes the positions of the features, and those among them, or `TARGET`, that are categories."""

    names: list[Any]
    target: int | None  # its position, if it is a column
    load: Callable[[Sequence[int], Collection[int]], Blocks]
    unnamed: Sequence[int] = ()  # the positions of a saved index
    treatment: int | None = None  # its position, if it is a column


def open_table(table: Any, target: Any, settings: SelectionSettings, spark: Any = None) -> OpenedTable:
    """Opens a file, a DataFrame or an array. `target` is a column's name, or else its values."""
    if target is None:
        raise InputError("Selection requires y to be passed, but the target y is None.")
    is_name = np.isscalar(target)
    notation = settings.notation
    treatment = settings.treatment
    if isinstance(table, str | os.PathLike) or is_spark(table):
        if not is_name:
            raise InputError("For a file or a Spark DataFrame, give the target as the name of a column.")
        if _has_values(treatment):
            raise InputError("For a file or a Spark DataFrame, give the treatment as the name of a column.")
        if not is_spark(table) and not (spark and "://" in str(table)):
            expected = [str(name) for name in (target, treatment) if name is not None]
            return open_files(
                source_of(str(files.expand_path(table)), settings, expected), str(target), spark, treatment
            )
        frame = table if is_spark(table) else on_spark.open_uri(spark, str(table), notation)
        return _open_spark(frame, target, notation, treatment)
    if spark:
        raise InputError("A table in memory is selected from locally. For Spark, pass a file or a Spark DataFrame.")
    for name, values in {"y": target, "treatment": treatment}.items():
        if hasattr(table, "iloc") and hasattr(values, "iloc") and not table.index.equals(values.index):
            raise InputError(
                f"X and {name} have different pandas indexes. Pass {name}.loc[X.index] to match rows by label, "
                f"or {name}.to_numpy() to match them by position."
            )
    if not isinstance(table, np.ndarray):
        return _open_columns(objects.columns_of(table, "X"), target, is_name, notation, treatment)
    if table.ndim != 2:
        raise InputError(f"X has {table.ndim} axes. It needs two: rows and columns.")
    if is_name or np.isscalar(treatment) or table.dtype.kind not in "biuf":
        return _open_columns(list(enumerate(table.T)), target, is_name, notation, treatment)
    return _open_matrix(table, target, notation, treatment)


def source_of(location: str, settings: SelectionSettings, expected: Sequence[str]) -> Source:
    """Returns a file as the reader takes it. `expected` are columns besides those that the settings name."""
    columns, *named = (as_list(getattr(settings, key)) for key in ("columns", "categorical", "keep", "exclude"))
    names = (*expected, *(str(name) for own in named for name in own))
    return Source(location, tuple(map(str, columns)), settings.notation, names)


def is_spark(table: Any) -> bool:
    return hasattr(table, "sparkSession") and type(table).__module__.startswith("pyspark")


def positions(names: Sequence[Any], wanted: Any, what: str) -> list[int]:
    """Returns the positions of `wanted`. A name may differ in case or outer spaces, or be a pattern like `f_*`."""
    wanted = as_list(wanted)
    exact, found = {name: i for i, name in enumerate(names)} if wanted else {}, []
    for name in wanted:
        matches = [exact[name]] if name in exact else _alike(names, folded(str(name)))
        if not matches:
            raise InputError(f"{what} names {name!r}, which is no column. {suggest(name, map(str, names))}")
        found += matches
    return list(dict.fromkeys(found))


def _alike(names: Sequence[Any], pattern: str) -> list[int]:
    """The name of a record stands for all its fields."""
    plain = [folded(str(name)) for name in names]
    same = [i for i, name in enumerate(plain) if name == pattern]
    return same or [
        i for i, name in enumerate(plain) if fnmatch.fnmatchcase(name, pattern) or name.startswith(f"{pattern}.")
    ]


def _target_among(names: Sequence[Hashable], target: Any, origin: str) -> int | None:
    for name, count in Counter(names).most_common(1):
        if count > 1:
            raise InputError(f"{origin} has {count} columns called {name!r}. Rename all but one.")
    if target is None:
        return None
    first, *others = positions(names, [target], f"{origin}: the target")
    if others:
        raise InputError(f"{origin}: the target {target!r} fits several columns. Give its exact name.")
    return first


def _has_values(treatment: Any) -> bool:
    return treatment is not None and not np.isscalar(treatment)


def _treatment_among(names: Sequence[Hashable], treatment: Any, target: int | None) -> int | None:
    if not np.isscalar(treatment):
        return None
    first, *others = positions(names, [treatment], "`treatment`")
    if others:
        raise InputError(f"The treatment {treatment!r} fits several columns. Give its exact name.")
    if first == target:
        raise InputError(f"{names[first]!r} cannot be both the target and the treatment.")
    return first


def open_files(source: Source, target: str | Sequence[np.ndarray], spark: Any, treatment: Any = None) -> OpenedTable:
    """Opens a table of files. `target` is a column, or an array for each file, with NaN in rows to leave out."""
    reader = Reader(source)
    names, count = reader.columns, len(reader.parts)
    if isinstance(target, str) and not _alike(names, folded(target)):
        raise reader.lacks(target, ". If it has no header, name its `columns`")
    if isinstance(target, str) and not source.columns and _are_cells(target, names):
        raise InputError(f"The first row of {source.path} looks like data. If it has no header, name its `columns`.")
    at = _target_among(names, target if isinstance(target, str) else None, source.path)
    treatment_at = _treatment_among(names, treatment, at)
    treatment_name = None if treatment_at is None else names[treatment_at]

    def load(features: Sequence[int], categorical: Collection[int]) -> Blocks:
        wanted = [names[i] for i in features]
        numbers = {name for i, name in enumerate(wanted) if i not in categorical}
        # The first column may be excluded, and still have the caption of a row of totals.
        required = wanted if at is None else list(dict.fromkeys([names[0], *wanted, names[at]]))
        if treatment_name is not None and treatment_name not in required:
            required = [*required, treatment_name]

        def read(part: int) -> Iterator[Block]:
            for chunk in read_ahead(reader.read(required, (), numbers, part)):
                yield as_block(
                    chunk, wanted, target[part] if at is None else names[at], categorical, part, treatment_name
                )

        if spark:
            return on_spark.from_parts(spark, count, read)
        return LocalBlocks(_never_empty((b for part in range(count) for b in read(part)), source.path), spill=True)

    return OpenedTable(names, at, load, [i for i, name in enumerate(names) if name in reader.index], treatment_at)


def _are_cells(target: str, names: Sequence[str]) -> bool:
    """Returns whether a header is really a row: its target is called 0 or 1, and its columns are not numbered."""
    numbers = [float(name) for name in names if re.fullmatch(r"-?\d+(\.\d+)?", name)]
    return bool(re.fullmatch(r"-?[01](\.0)?", target)) and (len(numbers) < 2 or set(np.diff(numbers)) != {1})


def _never_empty(blocks: Iterator[Block], origin: str) -> Iterator[Block]:
    try:
        yield next(blocks)
    except StopIteration:
        raise InputError(f"{origin} has no rows.") from None
    yield from blocks


def _open_spark(frame: Any, target: str, notation: Notation, treatment: Any) -> OpenedTable:
    names = list(frame.columns)
    at = _target_among(names, target, "The DataFrame") or 0
    treatment_at = _treatment_among(names, treatment, at)
    treatment_name = None if treatment_at is None else names[treatment_at]

    def load(features: Sequence[int], categorical: Collection[int]) -> Blocks:
        return on_spark.from_frame(
            frame, [names[i] for i in features], names[at], categorical, notation, treatment_name
        )

    return OpenedTable(names, at, load, _unnamed(names), treatment_at)


def _open_columns(
    columns: list[tuple[Any, Any]], target: Any, is_name: bool, notation: Notation, treatment: Any
) -> OpenedTable:
    names = [name for name, _ in columns]
    at = _target_among(names, target if is_name else None, "X")
    treatment_at = _treatment_among(names, treatment, at)

    def load(features: Sequence[int], categorical: Collection[int]) -> Blocks:
        arrays = [objects.as_array(columns[i][1]) for i in features]
        if len({len(array) for array in arrays}) > 1:
            raise InputError("The columns of X differ in length. Make them equal.")
        arrays.append(_target_cells(target if at is None else columns[at][1], len(arrays[0])))
        shown = [str(names[i]) for i in features]
        shown = shown if len(set(shown)) == len(shown) else [f"number {i}" for i in features]
        label = _unused_name("target", shown)
        whole = dict(zip([*shown, label], arrays, strict=True))
        group = None
        if treatment is not None:
            group = _unused_name("treatment", shown)
            cells = treatment if treatment_at is None else columns[treatment_at][1]
            whole[group] = _target_cells(cells, len(arrays[0]), "treatment")
        survey = Survey(lambda names: [{name: whole[name] for name in names}])
        survey.expect(name for i, name in enumerate(shown) if i not in categorical)
        chunks = (
            Chunk({name: cells[rows] for name, cells in whole.items()}, "X", rows.start, notation, survey=survey)
            for rows in _cut(len(arrays[0]), len(arrays))
        )
        return LocalBlocks((as_block(chunk, shown, label, categorical, 0, group) for chunk in chunks), spill=False)

    return OpenedTable(names, at, load, _unnamed(names), treatment_at)


def _unused_name(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name += "'"
    return name


def _unnamed(names: Sequence[Any]) -> list[int]:
    return [i for i, name in enumerate(names) if INDEX_NAME.fullmatch(str(name))]


def _open_matrix(matrix: np.ndarray, target: Any, notation: Notation, treatment: Any) -> OpenedTable:
    """Opens a NumPy matrix. The blocks of a float one are views of it."""

    def load(features: Sequence[int], categorical: Collection[int]) -> Blocks:
        if set(categorical) - {TARGET} or notation.missing or treatment is not None:
            return _open_columns(list(enumerate(matrix.T)), target, False, notation, treatment).load(
                features, categorical
            )
        chunk = Chunk({"y": _target_cells(target, len(matrix))}, "y", notation=notation)
        labels, reading = read_columns(chunk, {TARGET: "y"}, categorical)
        chosen = matrix if len(features) == matrix.shape[1] else matrix[:, features]

        def block(rows: slice) -> Block:
            values = _as_float_columns(chosen[rows])
            targets = labels[TARGET].values[rows].astype(float)
            target_cells = Chunk({"y": chunk.cells["y"][rows]}, "y", rows.start)
            is_total = find_totals(target_cells, itertools.chain([targets], iterate_columns(values)))
            return labelled(values, targets, 0, rows.start, reading, is_total)

        return LocalBlocks(map_on_cores(block, _cut(*chosen.shape)), spill=False)

    return OpenedTable(list(range(matrix.shape[1])), None, load)


def _as_float_columns(matrix: Shaped[np.ndarray, "rows columns"]) -> Float[np.ndarray, "columns rows"]:
    """Floats are not copied. Integers must be, so each column is put in one piece, which is quicker to read."""
    dtype = np.result_type(np.float32, matrix.dtype)
    if matrix.dtype == dtype:
        return matrix.T
    columns = np.empty(matrix.shape[::-1], dtype)
    for start in range(0, len(matrix), _ROWS_IN_THE_CACHE):
        rows = slice(start, start + _ROWS_IN_THE_CACHE)
        columns[:, rows] = matrix[rows].T
    return columns


def _target_cells(target: Any, rows: int, name: str = "y") -> pa.Array:
    if not isinstance(target, pa.Array | pa.ChunkedArray) and getattr(target, "ndim", 1) != 1:
        target = np.asarray(target)
        if target.shape[1:] != (1,):
            raise InputError(f"{name} has the shape {target.shape}. It needs one value for each row.")
        target = target[:, 0]
    if len(cells := objects.as_array(target)) != rows:
        raise InputError(f"X has {rows:,} rows, and {name} has {len(cells):,}.")
    if not rows:
        raise InputError("X has no rows.")
    return cells


def _cut(rows: int, columns: int) -> list[slice]:
    """Returns slices of the rows that give each core equally many blocks."""
    cores = usable_cores() if rows * columns >= _FEWEST_CELLS_TO_SHARE else 1
    size = -(-rows // (cores * -(-rows * columns // (_BLOCK_CELLS * cores))))
    return [slice(start, start + size) for start in range(0, rows, size)]
