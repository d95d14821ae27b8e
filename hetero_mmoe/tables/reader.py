"""The one reader: opens a table's parts, and finds the columns that are asked for in each.

Each part is opened on its own, and not as one Arrow dataset. So parts may differ in format and type, an error can
name its file and row, and each of Spark's tasks can read one part.
"""

import collections
import contextlib
import csv
import dataclasses
import functools
import lzma
import re
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb
import fastexcel
import pyarrow as pa
import xxhash

from hetero_mmoe import limits
from hetero_mmoe.errors import InputError, suggest
from hetero_mmoe.storage import files
from hetero_mmoe.tables import text, tfds, workbook
from hetero_mmoe.tables.chunk import Chunk
from hetero_mmoe.tables.frames import FrameTable, Location
from hetero_mmoe.tables.header import folded
from hetero_mmoe.tables.jsonl import JsonLinesFile
from hetero_mmoe.tables.notation import Notation
from hetero_mmoe.tables.objects import ObjectTable
from hetero_mmoe.tables.parquet import ParquetFile
from hetero_mmoe.tables.parts import Part, find_parts
from hetero_mmoe.tables.survey import Survey

INDEX_NAME = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__")  # as pandas saves an index with no name
_IN_MEMORY = Part(Path(), {})
_DAMAGE = (OSError, EOFError, csv.Error, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


@dataclass(frozen=True)
class Source:
    """Where a table is and how it is written. `path` is a file, a folder, a glob or `tfds:NAME`."""

    path: str
    columns: tuple[str, ...] = ()  # those of a file with no header
    notation: Notation = dataclasses.field(default_factory=Notation)
    expected: tuple[str, ...] = ()  # names that its header may have, which tell it from a title
    blank_rows: bool = False  # whether a row of empty cells is a row
    table: ObjectTable | None = None  # one in memory, which `path` then only names

    def at(self, location: Location) -> "Source":
        """Returns the table at another location, which is written like this one."""
        if isinstance(location, FrameTable):
            return dataclasses.replace(self, path=location.name, table=location)
        return dataclasses.replace(self, path=location, table=None)


class Reader:
    """A table has the columns of all its parts. Where a part lacks one, its cells are missing."""

    def __init__(self, source: Source) -> None:
        self.source, self._is_files = source, not (source.table or source.path.startswith(tfds.PREFIX))
        self.parts = find_parts(workbook.split(source.path)[0]) if self._is_files else [Part(Path(source.path), {})]
        self._survey = Survey(lambda names: (chunk.cells for chunk in self.read([], names)))
        spellings, self.index = dict[str, list[str]](), set[str]()
        for part in self.parts:
            written, alike = self._open(part).columns, collections.defaultdict(list)
            for name in (names := _names(written, part)):
                alike[folded(name)].append(name)
            if (
                written
                and spellings
                and not set(map(folded, written)) & (spellings.keys() - set(map(folded, part.partition)))
            ):
                raise InputError(
                    f"{part.path} shares no column with {self.parts[0].path}. Is it a part, with a header?"
                )
            spellings |= {key: own for key, own in alike.items() if len(own) > len(spellings.get(key, ()))}
            unnamed = next((i for i, name in enumerate(written) if name), len(names))  # the blank ones at the start
            self.index |= {name for i, name in enumerate(names) if i < unnamed or INDEX_NAME.fullmatch(name)}
        self.columns = [name for own in spellings.values() for name in own]
        if self.columns and (unused := [name for name in source.columns if folded(name) not in spellings]):
            raise InputError(f"No row of {source.path} has a cell for {unused[0]!r}. Check `columns` and `separator`.")
        if not self.columns and self._is_files:
            raise InputError(f"{source.path} is empty. It needs a header and rows.")

    def present(self, names: Iterable[str]) -> list[str]:
        return list(_positions(self.source.path, self.columns, names))

    def read(
        self, required: Sequence[str], optional: Sequence[str] = (), numbers: Collection[str] = (), only: int = -1
    ) -> Iterator[Chunk]:
        """The named columns, of all parts or `only` of one. `numbers` are those that may be numbers or dates."""
        positions = _positions(self.source.path, self.columns, [*required, *optional])
        for name in required:
            if name not in positions:
                raise self.lacks(name)
        yield from self._read_chunks(positions, positions.keys() & numbers, only)

    def _read_chunks(self, wanted: dict[str, int], numbers: set[str], only: int) -> Iterator[Chunk]:
        """`wanted` has the position of each name among the table's `columns`."""
        source = self.source
        self._survey.expect(numbers)
        for part in self.parts if only < 0 else [self.parts[only]]:
            file, origin, offset = self._open(part), str(part.path), 0
            found = _positions(origin, names := _names(file.columns, part), wanted)
            stored = sorted({at for at in found.values() if at < len(file.columns)}) or [0]
            notation = Notation(doubt_points=getattr(file, "separator", "") == ";").over(source.notation)
            with _reporting_damage(origin, notation):
                for arrays in file.batches(stored, source.blank_rows) if file.columns else ():
                    own, rows = dict(zip(stored, arrays, strict=True)), len(arrays[0])
                    cells = {name: own[at] for name, at in found.items() if at in own}
                    for name in (name for name in wanted if name not in cells):
                        value = part.partition.get(names[found[name]]) if name in found else None
                        cells[name] = pa.repeat(pa.scalar(value, pa.string()), rows)
                    if rows:
                        yield Chunk(cells, origin, offset, notation, file.storage, self._survey)
                    offset += rows

    def lacks(self, name: str, more: str = "") -> InputError:
        """The error for a column that is not there. `more` goes on with its first sentence."""
        is_unsplit = len(self.columns) == 1 and self._is_files
        advice = " If that is several, set `separator` to the one character between them." * is_unsplit
        return InputError(f"{self.source.path} has no column {name!r}{more}. {suggest(name, self.columns)}{advice}")

    def _open(self, part: Part) -> Any:
        source = self.source
        if not self._is_files:
            return source.table or tfds.TfdsTable(source.path)
        with _reporting_damage(str(part.path), source.notation):
            file = _opened(part.path, files.read_stamp(part.path), source)
        if len(file.columns) > limits.COLUMNS:
            raise InputError(f"{part.path} has more than {limits.COLUMNS:,} columns, which is the limit.")
        return file


class RequestReader(Reader):
    """Reads a request's rows, which are one part and one chunk. `Reader` would spend longer on setting up."""

    def __init__(self, source: Source) -> None:
        assert source.table is not None
        self.source = source
        self.parts = [_IN_MEMORY]
        self.columns = _names(source.table.columns, _IN_MEMORY)
        self._table = source.table
        self._is_files = False

    def _read_chunks(self, wanted: dict[str, int], numbers: set[str], only: int) -> Iterator[Chunk]:
        source = self.source
        if not (self.columns and self._table.length):
            return
        with _reporting_damage(source.path, source.notation):
            (arrays,) = self._table.batches(list(wanted.values()), source.blank_rows)
        cells = dict(zip(wanted, arrays, strict=True))
        survey = Survey(lambda names: [{name: cells[name] for name in names}])
        survey.expect(numbers)
        yield Chunk(cells, source.path, 0, source.notation, "objects", survey)


def open_reader(source: Source) -> Reader:
    is_request = source.table is not None and source.table.storage == "objects"
    return RequestReader(source) if is_request else Reader(source)


@functools.lru_cache(maxsize=4)  # a sheet or a JSON file is read whole, and a command opens its table several times
def _opened(path: Path, stamp: object, source: Source) -> Any:
    """The format is told by the file's content, and text by its name first. Another `stamp` is another content."""
    start, suffixes, encoding = (
        text.first_bytes(path),
        {x.lower() for x in path.suffixes[-2:]},
        source.notation.encoding,
    )
    expected = frozenset(map(folded, source.expected))
    if start.startswith(b"PAR1") or (start and path.suffix.lower() in (".parquet", ".pq")):
        return ParquetFile(path)
    if suffixes & {".xlsx", ".xlsm"} or re.match(rb"(?s)PK\x03\x04.{26}(\[Content_T|docProps|_rels|xl/)", start):
        return workbook.Sheet(path, workbook.split(source.path)[1], source.columns, expected)
    if re.match(rb"ORC[^ -~]|Obj\x01|ARROW1|\xd0\xcf\x11\xe0", start) or suffixes & {".ods", ".xlsb", ".pkl"}:
        raise InputError(f"{path} is not delimited text, Parquet, JSON Lines or xlsx. Save it as one of those.")
    if path.suffix.lower() in (".deflate", ".snappy", ".lz4", ".lzo"):
        raise InputError(f"{path} has Hadoop's {path.suffix[1:]} compression. Export it with gzip, or as Parquet.")
    sample = next(text.lines(path, encoding, 1 << 16), "")
    if encoding and "utf" not in encoding.lower() and _is_utf8(sample.encode(encoding)):
        raise InputError(f"{path} is UTF-8, which {encoding} would garble. Set its `encoding` to utf-8.")
    if suffixes & {".jsonl", ".ndjson", ".json"} or (
        re.match(r'\s*\{\s*"', sample) and not suffixes & {".csv", ".tsv"}
    ):
        return JsonLinesFile(path, encoding)
    return text.DelimitedFile(path, source.columns, expected, encoding, source.notation.separator)


def _is_utf8(data: bytes) -> bool:
    return not data.isascii() and data.decode(errors="ignore").encode() == data


def _names(written: Sequence[str], part: Part) -> list[str]:
    """Returns a part's column names, trimmed unless that makes two alike. Several blank ones are numbered."""
    if sum(not name.strip() for name in written) > 1:
        written = [name if name.strip() else f"column {i}" for i, name in enumerate(written, 1)]
    trimmed = [name.strip() for name in written]
    names = trimmed if len(set(trimmed)) == len(set(written)) else list(written)
    return names + [key for key in part.partition if names and folded(key) not in map(folded, names)]


def _positions(origin: str, columns: list[str], names: Iterable[str]) -> dict[str, int]:
    """Returns the positions of the `names` that are there: exactly, else but for case and outer spaces."""
    spellings: dict[str, list[int]] = {}
    for at, column in enumerate(columns):
        spellings.setdefault(folded(column), []).append(at)
    found = {}
    for name in dict.fromkeys(names):
        matches = spellings.get(folded(name), [])
        if len(matches) > 1:
            matches = [at for at in matches if columns[at] == name] or matches
        if len(matches) > 1:
            raise InputError(f"{origin} has {len(matches)} columns called {name!r}. Rename all but one.")
        if matches:
            found[name] = matches[0]
    return found


def column_of(table: ObjectTable, name: str, notation: Notation) -> Chunk:
    (chunk,) = open_reader(Source(table.name, notation=notation, table=table)).read([name])
    return chunk


def digest(source: Source, among: frozenset[str] | None = None) -> str:
    """A hash of the table's content, whatever its files are called and whenever they were written.

    Of a frame, only the columns `among` these folded names count. A file is hashed whole, without being parsed.
    """
    if isinstance(source.table, FrameTable):
        with _reporting_damage(source.path, source.notation):
            return source.table.digest(among)
    location, sheet = workbook.split(source.path)
    is_tfds = source.path.startswith(tfds.PREFIX)
    state = xxhash.xxh3_128(repr((source.columns, source.path if is_tfds else sheet)).encode())
    for path, partition in [Part(x, {}) for x in tfds.TfdsTable(location).files] if is_tfds else find_parts(location):
        with _reporting_damage(str(path), source.notation), path.open("rb") as file:
            while block := file.read(1 << 22):
                state.update(block)
            state.update(f"end of file at {file.tell()}{partition or ''}".encode())
    return state.hexdigest()


@contextlib.contextmanager
def _reporting_damage(origin: str, notation: Notation) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise InputError(
            f"{origin} is not {notation.encoding or 'UTF-8'} text. Set `encoding` to the one that it was saved in, "
            "such as cp1252 (Western European), cp1251 (Cyrillic) or utf-16, or save it as UTF-8."
        ) from None
    except (*_DAMAGE, pa.ArrowException, duckdb.Error, fastexcel.FastExcelError) as error:
        raise InputError(f"{origin} cannot be read ({str(error)[:200]}). Is it whole, and of this type?") from None
