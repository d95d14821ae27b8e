"""Delimited text. Every cell comes out as text: nothing is typed by a guess."""

import bz2
import csv
import functools
import gzip
import io
import itertools
import lzma
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from hetero_mmoe import limits
from hetero_mmoe.errors import InputError
from hetero_mmoe.tables import header
from hetero_mmoe.tables.cells import has_any

_USUAL = "\t;,|\x01"  # of two separators that fit equally, the earlier is less likely to be inside cells
_RARER = re.compile(r"[ ~^:#!$%&*/@`\x02-\x08\x1c-\x1f\xa6\xa7\xfe]")
_SPARK_CELL = re.compile(r'(?s)("[^"\\]*(?:\\.[^"\\]*)*(?:"|\Z))')
# One cell. Spark escapes only quotes and backslashes, and quotes each cell that has a quote.
_AS_STANDARD, _AS_SPARK = r'"(?:[^"]++|"")*+"|[^"{end}]*+', r'"(?:[^"\\]++|\\["\\])*+"|[^"{end}]*+'
_AS_ESCAPED = r'"(?:[^"\\]++|\\.)*+"|(?!")[^{end}]*+'
_COLUMNS_FOR_A_BLOCK = 64
_MOST_BLOCKS_IN_A_BATCH = 6
_LONG_ROW = f"has a row of over {limits.ROW_BYTES >> 20} MB, which is the limit. Is a quote left open?"


def _unzipped(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
        if len(members) != 1:
            raise InputError(f"{path} holds {len(members)} files. Unpack it, and name the folder or one of them.")
        return archive.open(members[0])


_UNPACKERS: dict[bytes, Callable[[Path], Any]] = {  # by a pattern for the file's first bytes
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d(1AY&SY|\x17rE8)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd": lambda path: io.BufferedReader(pa.input_stream(path, compression="zstd")),
    rb"PK\x03\x04": _unzipped,
    rb"": lambda path: path.open("rb"),
}


def first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(64)


def lines(path: Path, encoding: str | None, size: int = 0) -> Iterator[str]:
    """Yields each line, or with `size` blocks of whole lines that have about as many characters."""
    magic = first_bytes(path)
    unpack = next(unpack for pattern, unpack in _UNPACKERS.items() if re.match(pattern, magic))
    with io.TextIOWrapper(unpack(path), encoding or "utf-8", newline="") as text:
        for number in itertools.count():
            start, end = text.read(size), text.readline(limits.ROW_BYTES + 1)
            if len(end) > limits.ROW_BYTES:
                raise InputError(f"{path} {_LONG_ROW}")
            if not (block := start + end):
                return
            if not number and "\0" in block[:4]:
                raise UnicodeError("it has the zeros of UTF-16")
            yield block if number else block.removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}")


class DelimitedFile:
    """`names` are the columns of a file with no header. `expected` are names that its header may have."""

    storage = "text"

    def __init__(
        self, path: Path, names: Sequence[str], expected: Set[str], encoding: str | None, separator: str | None
    ) -> None:
        self._path, self._encoding, sample, size = path, encoding, [], 0
        for line in itertools.islice(lines(path, encoding), header.SAMPLE_ROWS):
            sample.append(line)
            if (size := size + len(line)) > limits.ROW_BYTES >> 3 and len(sample) > 4:
                break
        csv.field_size_limit(max(csv.field_size_limit(), limits.ROW_BYTES))  # under a wrong separator, a line is a cell
        text = "".join(sample)
        usual = [*(separator or ""), *(x for x in _USUAL if x in text)]
        layouts = {x: _layout(sample, x, len(names), expected, True) for x in usual}
        if not any(all(merit[:-1]) for merit, _, _ in layouts.values()):
            others = [x for x in ["\t", *sorted(set(_RARER.findall(text)))] if x not in usual]
            layouts |= {x: _layout(sample, x, len(names), expected, x == "\t") for x in others}
        self.separator = max(layouts, key=lambda x: layouts[x][0])
        _, cells, self._skip = layouts[self.separator]
        if names and cells and len(cells) != len(names) and not 1 < len(cells) < len(names):
            raise InputError(
                f"{path} does not have {len(names)} cells in a row, as `columns` says: {text.lstrip()[:60]!r}. Check "
                "those, or set `separator` to one character. Replace a longer separator, such as '::', with a tab."
            )
        self.columns = list(names[: len(cells)]) or cells  # a part may be older than the last columns

    def _check_quotes(self) -> None:
        """Refuses a stray quote, after which Arrow would take the following rows for one cell without a word."""
        width, done = len(self.columns), 0
        physical = itertools.chain.from_iterable(io.StringIO(block, newline="") for block in self._blocks())
        rows = csv.reader(physical, delimiter=self.separator, strict=True)
        try:
            for row in rows:
                spanned = self.separator.join(row).splitlines() if rows.line_num > done + 1 else []
                whole = [line.count(self.separator) == width - 1 for line in spanned if line]
                if all(whole) and (len(whole) - 1) * (width - 1) >= 3:
                    raise csv.Error
                done = rows.line_num
        except csv.Error:
            raise InputError(
                f"{self._path}, line {self._skip + done + 1}: a quote opens a cell and does not close it. "
                "Quote the whole cell, and double the quotes inside it."
            ) from None

    def _blocks(self, unescape: bool = True) -> Iterator[str]:
        """The text below the header. With `unescape`, Spark's \\" and \\\\ are rewritten as the standard has them."""
        skip = sum(map(len, itertools.islice(lines(self._path, self._encoding), self._skip)))
        opened = ""  # a quote, if the last block ended inside a cell
        for block in lines(self._path, self._encoding, limits.ROW_BYTES):
            block, skip = block[skip:], max(skip - len(block), 0)
            if unescape and "\\" in block and self._has_escapes:
                block = _SPARK_CELL.sub(_unescaped, opened + block)[len(opened) :]
            opened = '"' * (block.count('"') % 2 != len(opened))
            yield block

    @functools.cached_property
    def _has_escapes(self) -> bool:
        is_from_spark = bool(re.match(r"part-\d{5}-", self._path.name))
        return has_backslash_escapes(lambda: self._blocks(unescape=False), self.separator, is_from_spark)

    def batches(self, positions: Sequence[int], blank_rows: bool) -> Iterator[list[pa.Array]]:
        """Joins several blocks of a wide file, since each column of a batch has a fixed cost for its reader."""
        blocks_in_a_batch = min(max(len(self.columns) // _COLUMNS_FOR_A_BLOCK, 1), _MOST_BLOCKS_IN_A_BATCH)
        blocks = (block.select(positions) for block in self._read_checked(blank_rows))
        while joined := list(itertools.islice(blocks, blocks_in_a_batch)):
            joined = [pa.concat_batches(joined)] if len(joined) > 1 else joined
            yield joined.pop().columns

    def _read_checked(self, blank_rows: bool) -> Iterator[pa.RecordBatch]:
        is_checked = False
        for batch in self._parsed(blank_rows):
            if not is_checked and any(has_any(column, "\n\r") for column in batch.columns):
                self._check_quotes()
                is_checked = True
            yield batch if blank_rows else without_blank_rows(batch)

    def _parsed(self, blank_rows: bool) -> Iterator[pa.RecordBatch]:
        names, ragged = [str(position) for position in range(len(self.columns))], []

        def on_ragged(row: Any) -> str:
            if not row.text.strip(f" \t{self.separator}"):
                return "skip"
            ragged.append(row)
            return "error"

        options = {"newlines_in_values": True, "ignore_empty_lines": len(names) > 1 or not blank_rows}
        try:
            yield from pyarrow.csv.open_csv(
                _Utf8(self._blocks(), self.separator),
                pyarrow.csv.ReadOptions(column_names=names, block_size=limits.ROW_BYTES, use_threads=False),
                pyarrow.csv.ParseOptions(delimiter=_ascii(self.separator), invalid_row_handler=on_ragged, **options),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
            )
        except pa.ArrowInvalid as error:
            if ragged:
                raise InputError(
                    f"{self._path}, row {ragged[0].number}: {ragged[0].actual_columns} cells where the header has "
                    f"{len(names)}: {ragged[0].text[:80]!r}. Mend the row, and quote cells that contain the "
                    f"`separator`, {self.separator!r}."
                ) from None
            if "Empty CSV file" not in str(error):
                raise InputError(f"{self._path} {_LONG_ROW}") if "straddl" in str(error) else error from None


def _layout(
    sample: list[str], separator: str, width: int, expected: Set[str], is_usual: bool
) -> tuple[tuple[int, ...], list[str], int]:
    """How well `separator` fits, the header under it, and the number of lines up to the first row.

    With a `width` there is no header, and the first row stands in for it.
    """
    reader = csv.reader(sample, delimiter=separator)
    numbered = [(row, reader.line_num) for row in reader if any(cell.strip() for cell in row)]
    if not (rows := [row for row, _ in numbered]):
        return (0, 0), [], 0
    if width and len(rows[0]) != width and any('\\"' in line for line in sample):
        return _layout([line.replace('\\"', "") for line in sample], separator, width, expected, is_usual)
    if width:
        alike = sum(1 < len(row) == len(rows[0]) <= width or len(row) == width for row in rows)
        return (len(rows[0]) == width, is_usual, alike, len(rows[0])), rows[0], 0
    held, fits, *shape, at = header.find(rows, expected)
    return (held * (is_usual or fits), fits, is_usual or held > 0, *shape, at), *numbered[-at]


def has_backslash_escapes(blocks: Callable[[], Iterable[str]], separator: str, is_from_spark: bool) -> bool:
    """Returns whether quoted cells are escaped as Spark's are.

    A standard file may have \\" too, as in "C:\\". Text that fits both ways is standard, unless Spark wrote it.
    """

    def fits(cell: str) -> bool:
        end, rest = re.escape(separator) + r"\r\n", ""
        cells = re.compile(rf"(?s)(?:(?:{cell.format(end=end)})(?:[{end}]|\Z))*+")
        for block in blocks():
            if len(rest := cells.sub("", rest + block, count=1)) > limits.ROW_BYTES:
                break
        return not rest

    if not any("\\" in block and ('\\"' in block or is_from_spark) for block in blocks()):
        return False
    return (is_from_spark and fits(_AS_SPARK)) or (not fits(_AS_STANDARD) and fits(_AS_ESCAPED))


def _unescaped(cell: re.Match[str]) -> str:
    return re.sub(r'\\(["\\])', lambda escape: escape[1].replace('"', '""'), cell[0])


def without_blank_rows(batch: pa.RecordBatch) -> pa.RecordBatch:
    filled = pc.not_equal(batch.column(0), "").fill_null(False)
    for column in () if pc.all(filled).as_py() else batch.columns[1:]:
        filled = pc.or_(filled, pc.not_equal(column, "").fill_null(False))
    return batch if pc.all(filled).as_py() else batch.filter(filled)


def _ascii(separator: str) -> str:
    """Returns the byte that Arrow splits at: a control character stands in for a separator such as §."""
    return separator if separator.isascii() else "\x1f"


class _Utf8(io.RawIOBase):
    """Blocks of text, as the stream of bytes that Arrow parses."""

    def __init__(self, blocks: Iterator[str], separator: str) -> None:
        self._blocks = (block.replace(separator, _ascii(separator)).encode() for block in blocks if block)

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        return next(self._blocks, b"")
