"""The one reader: finds a table's files, matches column names, and says where a bad cell is."""

import collections
import contextlib
import csv
import dataclasses
import fnmatch
import functools
import glob
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash

from hetero_mmoe import files, limits
from hetero_mmoe.errors import InputError, suggest
from hetero_mmoe.tables import tfds, workbook
from hetero_mmoe.tables.cells import BadCell, is_numeric, is_text
from hetero_mmoe.tables.notation import Notation
from hetero_mmoe.tables.objects import ObjectTable
from hetero_mmoe.tables.rewriter import Kind, Place, Rewriter
from hetero_mmoe.tables.text import DECOMPRESSORS, DelimitedFile, JsonLinesFile

Cast = TypeVar("Cast")
_DAMAGE = (OSError, EOFError, UnicodeError, csv.Error, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


@dataclass(frozen=True)
class Source:
    """A file, a glob, `tfds:NAME`, or the name of a `table` in memory. `columns` are a headerless text file's."""

    path: str
    columns: tuple[str, ...] = ()
    blank_rows: bool = False  # whether a row of empty cells is a row
    table: ObjectTable | None = None
    rewriter: Rewriter | None = dataclasses.field(default=None, compare=False)  # that of the table it is a part of


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of one file. `offset` rows of that file come before them."""

    cells: pa.RecordBatch
    origin: str
    offset: int = 0
    rewriter: Rewriter = dataclasses.field(default_factory=Rewriter)
    is_typed: bool = True  # whether its text may have been stored as numbers
    has_semicolons: bool = False  # between its cells, as where decimals are written with commas

    def __len__(self) -> int:
        return self.cells.num_rows

    def __contains__(self, column: object) -> bool:
        return column in self.cells.schema.names

    def plain(self, kinds: Mapping[str, Kind], notation: Notation) -> "Chunk":
        """With the numbers and dates of these columns as the casts take them."""
        columns, changed = dict(zip(self.cells.schema.names, self.cells.columns, strict=True)), {}
        texts = [name for name in kinds if name in columns and not is_numeric(columns[name])]
        self.rewriter.expect(texts)
        notation = dataclasses.replace(notation, doubt_points=True) if self.has_semicolons else notation
        for name in texts:
            place = Place(self.origin, name, self.is_typed)
            changed[name] = self.cast(name, self.rewriter.rewritten, place, kinds[name], notation)
        return dataclasses.replace(self, cells=pa.record_batch(columns | changed)) if changed else self

    def cast(self, column: str, cast: Callable[..., Cast], *arguments: Any) -> Cast:
        try:
            return cast(self.cells.column(column), *arguments)
        except BadCell as bad:
            raise self.refuse(column, bad.row, bad.problem) from None

    def refuse(self, column: str, row: int, problem: str) -> InputError:
        value = self.cells.column(column)[row].as_py()
        shown = "an empty cell" if value in (None, "") else repr(str(value)[:60])
        return InputError(f"{self.origin}, row {self.offset + row + 1}, column {column!r}: {shown} {problem}")


class _File(Protocol):
    columns: list[str]

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]: ...


class _ParquetFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.columns: list[str] = pq.read_schema(path).names

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Each column has a buffer, so those of a wide table get smaller ones."""
        share = max(len(columns) // 128, 1)
        with pq.ParquetFile(self._path, pre_buffer=False, buffer_size=(1 << 20) // share) as file:
            for batch in file.iter_batches(max((1 << 16) // share, 1), columns=list(columns)):
                yield batch.select(list(columns))


def read(source: Source, required: Sequence[str], optional: Sequence[str] = ()) -> Iterator[Chunk]:
    """Yields the named columns, with text as text and typed cells as they were stored."""
    rewriter = source.rewriter or Rewriter(functools.partial(_batches, source))
    for origin, file in _open(source):
        with _reporting_damage(origin):
            found = _match(origin, file.columns, required, optional)
            distinct, offset = list(dict.fromkeys(found.values())) or file.columns[:1], 0
            is_typed = not isinstance(file, DelimitedFile | _ParquetFile)
            has_semicolons = isinstance(file, DelimitedFile) and file.delimiter == ";"
            for batch in file.batches(distinct):
                cells = batch.select(list(found.values())).rename_columns(list(found))
                if batch.num_rows:
                    yield _within_limits(Chunk(cells, origin, offset, rewriter, is_typed, has_semicolons))
                offset += batch.num_rows


def _batches(source: Source, columns: list[str]) -> Iterator[pa.RecordBatch]:
    return (chunk.cells for chunk in read(source, [], columns))


def _within_limits(chunk: Chunk) -> Chunk:
    for name, column in zip(chunk.cells.schema.names, chunk.cells.columns, strict=True):
        if is_text(column) and column.get_total_buffer_size() > limits.CELL_BYTES:
            row = pc.index(pc.greater(pc.binary_length(column), limits.CELL_BYTES), True).as_py()
            if row >= 0:
                raise chunk.refuse(name, row, f"goes on for over {limits.CELL_BYTES >> 20} MB, which is the limit.")
    return chunk


def header(source: Source) -> list[str]:
    """The column names of the table's first file."""
    return next(_open(source))[1].columns


def parts(location: str) -> list[Source]:
    """A source for each of the table's files."""
    if location.startswith(tfds.PREFIX):
        return [Source(location)]
    sheet = location.removeprefix(workbook.split(location)[0])
    rewriter = Rewriter(functools.partial(_batches, Source(location)))
    return [Source(f"{path}{sheet}", rewriter=rewriter) for path in _files(location)]


def check_not_input(output: Path, table: str) -> None:
    location = files.expanded(table).resolve()
    if location == output.resolve() or _fits(output.resolve().parts, location.parts):
        raise InputError(f"The output {output} would overwrite or join the input {table}. Choose another name.")


def _fits(path: tuple[str, ...], pattern: tuple[str, ...]) -> bool:
    """Whether a glob would find the path, which need not exist: only `**` crosses folders."""
    if not (path and pattern):
        return path == pattern
    if pattern[0] == "**":
        return any(_fits(path[skipped:], pattern[1:]) for skipped in range(len(path) + 1))
    return fnmatch.fnmatch(path[0], pattern[0]) and _fits(path[1:], pattern[1:])


def located(path: str, folder: Path) -> str:
    """A path or a glob that is written in a file in `folder`."""
    plain = folder / files.expanded(path)
    is_glob = re.search(r"[*?\[]", path) and not plain.is_file()
    return str(Path(glob.escape(str(folder))) / files.expanded(path) if is_glob else plain)


def present(source: Source, names: Sequence[str]) -> list[str]:
    """Those of `names` that the table's first file has."""
    return list(_match(source.path, header(source), (), names))


def digest(source: Source) -> str:
    """A hash of the table's content, whatever its files are called and whenever they were written."""
    is_tfds = source.path.startswith(tfds.PREFIX)
    state = xxhash.xxh3_128(repr((source.columns, source.path if is_tfds else workbook.split(source.path)[1])).encode())
    for path in tfds.TfdsTable(source.path).files if is_tfds else _files(source.path):
        with _reporting_damage(str(path)), path.open("rb") as file:
            while block := file.read(1 << 22):
                state.update(block)
            state.update(b"end of file at %d" % file.tell())
    return state.hexdigest()


def _files(location: str) -> list[Path]:
    location, _ = workbook.split(location)
    if Path(location).is_file():
        return [Path(location)]
    if Path(location).is_dir():
        raise InputError(f"{location} is a folder. Name its files, as in {Path(location) / '*.parquet'}.")
    paths = [Path(name) for name in sorted(glob.glob(location, recursive=True))]  # noqa: PTH207
    if found := [path for path in paths if path.is_file()]:
        return found
    raise InputError(f"There is no file {location}. Check the path, and --data_dir if you use it.")


def _open(source: Source) -> Iterator[tuple[str, _File]]:
    if source.table or source.path.startswith(tfds.PREFIX):
        yield source.path, source.table or tfds.TfdsTable(source.path)
        return
    for path in _files(source.path):
        plain = path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path
        file: _File
        with _reporting_damage(str(path)):
            match plain.suffix.lower():
                case ".parquet" | ".pq":
                    file = _ParquetFile(path)
                case ".jsonl" | ".ndjson" | ".json":
                    file = JsonLinesFile(path)
                case ".xlsx" | ".xlsm":
                    file = workbook.Sheet(path, workbook.split(source.path)[1], source.columns)
                case ".xls" | ".xlsb" | ".ods" | ".feather" | ".arrow" | ".orc" | ".pkl":
                    raise InputError(f"{path} is not CSV, TSV, Parquet, JSON Lines or xlsx. Save it as one of those.")
                case _:
                    file = DelimitedFile(path, source.columns, source.blank_rows)
        if len(file.columns) > limits.COLUMNS:
            raise InputError(f"{path} has more than {limits.COLUMNS:,} columns, which is the limit.")
        yield str(path), file


def _match(origin: str, columns: list[str], required: Sequence[str], optional: Sequence[str]) -> dict[str, str]:
    """Maps wanted names to the file's: the same name, else the same but for case and outer spaces."""
    found, spellings = {}, collections.defaultdict(list)
    for column in columns:
        spellings[column.strip().casefold()].append(column)
    for name in [*required, *optional]:
        alike = spellings[name.strip().casefold()]
        matches = [column for column in alike if column == name] or alike
        if len(matches) > 1:
            raise InputError(f"{origin} has {len(matches)} columns called {name!r}. Rename all but one.")
        if matches:
            found[name] = matches[0]
        elif name in required:
            raise InputError(f"{origin} has no column {name!r}. {suggest(name, columns)}")
    return found


@contextlib.contextmanager
def _reporting_damage(origin: str) -> Iterator[None]:
    try:
        yield
    except (*_DAMAGE, pa.ArrowException) as error:
        raise InputError(f"{origin} cannot be read ({str(error)[:200]}). Is it whole, and of this type?") from None
