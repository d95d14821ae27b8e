"""Delimited text and JSON Lines. Every cell comes out as text: nothing is typed by a guess."""

import bz2
import codecs
import csv
import functools
import gzip
import io
import itertools
import json
import lzma
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from hetero_mmoe import files, limits
from hetero_mmoe.errors import InputError
from hetero_mmoe.tables import header
from hetero_mmoe.tables.cells import has_any

_BLOCK_BYTES = limits.ROW_BYTES  # Arrow needs a row to fit in one
_DELIMITERS = "\t;,|"  # of two that fit equally, the earlier is less likely to be inside cells
_NOT_UTF8 = re.compile("[\udc80-\udcff]")  # as `surrogateescape` decodes it
# By chance, Windows-1252's "JOSÉ®" is UTF-8 too. Not so these: a small letter, a sign, a BOM, a word of another script.
_SURELY_UTF8 = re.compile("[\xdf-\xff\u2010-\u20ac\ufeff]|[^\x00-\x7f]{2}")


def _open_zip(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
        if len(members) != 1:
            raise InputError(f"{path} holds {len(members)} files. Unpack it and name the one to read.")
        return archive.open(members[0])


DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: io.BufferedReader(pa.input_stream(path, compression="zstd")),
    ".zip": _open_zip,
}


def _open(path: Path) -> Any:
    return DECOMPRESSORS.get(path.suffix.lower(), lambda plain: plain.open("rb"))(path)


@functools.lru_cache(maxsize=1024)  # it reads the whole file, and a command opens its table several times
def _encoding(path: Path, stamp: object) -> str:
    """UTF-16 by its byte-order mark or zeros, else UTF-8 if the whole file is valid as that, else Windows-1252."""
    decoder = codecs.getincrementaldecoder("utf-8")()
    with _open(path) as stream:
        block = stream.read(_BLOCK_BYTES)
        if block.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return "utf-16"
        for encoding, high_bytes in (("utf-16-le", block[1:4:2]), ("utf-16-be", block[:4:2])):
            if high_bytes == b"\0\0" and block[:4].count(0) == 2:
                return encoding
        try:
            while block:
                decoder.decode(block)
                block = stream.read(_BLOCK_BYTES)
        except UnicodeDecodeError:
            _refuse_mixed_encodings(path)
            return "cp1252"
    return "utf-8-sig"


def _refuse_mixed_encodings(path: Path) -> None:
    """Read as Windows-1252, the lines in UTF-8 would be garbled. Joining two exports makes such a file."""
    utf8, other = 0, 0  # the first such lines
    with io.TextIOWrapper(_open(path), "utf-8", errors="surrogateescape") as text:
        for number, line in enumerate(_lines(text, path), start=1):
            if line.isascii():
                continue
            if _NOT_UTF8.search(line):
                other = other or number
            elif _SURELY_UTF8.search(line):
                utf8 = utf8 or number
            if utf8 and other:
                raise InputError(f"{path}, line {other} is not UTF-8, but line {utf8} is. Save it all as UTF-8.")


def _lines(text: io.TextIOWrapper, path: Path) -> Iterator[str]:
    while line := text.readline(limits.ROW_BYTES + 1):
        if len(line) > limits.ROW_BYTES:
            raise _long_row(path)
        yield line


def _long_row(path: Path) -> InputError:
    return InputError(
        f"{path} has a row of over {limits.ROW_BYTES >> 20} MB, which is the limit. Is a quote left open, "
        "or are its line ends missing?"
    )


class DelimitedFile:
    """CSV or TSV."""

    def __init__(self, path: Path, names: Sequence[str], blank_rows: bool) -> None:
        self._path, self._encoding, self._blank_rows = path, _encoding(path, files.stamp(path)), blank_rows
        sample, size = [], 0
        with self._text() as text:
            for line in itertools.islice(_lines(text, path), header.SAMPLE_ROWS):
                sample.append(line)
                if (size := size + len(line)) > limits.ROW_BYTES:
                    break
        # Under a wrong delimiter, a line is one field.
        csv.field_size_limit(max(csv.field_size_limit(), limits.ROW_BYTES))
        layouts = {delimiter: _layout(sample, delimiter) for delimiter in _DELIMITERS}
        self.delimiter = max(layouts, key=lambda delimiter: layouts[delimiter][0])
        _, cells, end = layouts[self.delimiter]
        if not cells:
            raise InputError(f"{path} is empty. It needs a header and rows.")
        self.columns, self._skip = (list(names), 0) if names else (header.names(cells), end)

    def _text(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(_open(self._path), self._encoding, newline="")

    def _check_quotes(self) -> None:
        """After a quote that is left open, Arrow takes the following rows for one cell without a word."""
        with self._text() as text:
            rows = csv.reader(
                itertools.islice(_lines(text, self._path), self._skip, None), delimiter=self.delimiter, strict=True
            )
            done = 0
            try:
                for _ in rows:
                    done = rows.line_num
            except csv.Error:
                raise InputError(
                    f"{self._path}, line {self._skip + done + 1}: a quote opens a cell and does not close it. "
                    "Quote the whole cell, and double the quotes inside it."
                ) from None

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        names = [str(position) for position in range(len(self.columns))]
        named = dict(zip(self.columns, names, strict=True))
        chosen = [named[column] for column in columns]
        ragged, checked = [], False

        def on_ragged(row: Any) -> str:
            if not row.text.strip(f" \t{self.delimiter}"):
                return "skip"
            ragged.append(row)
            return "error"

        with self._text() as text:
            for _ in range(self._skip):
                text.readline()
            try:
                for batch in pyarrow.csv.open_csv(
                    _Utf8(text),
                    pyarrow.csv.ReadOptions(column_names=names, block_size=_BLOCK_BYTES, use_threads=False),
                    pyarrow.csv.ParseOptions(
                        delimiter=self.delimiter,
                        newlines_in_values=True,
                        invalid_row_handler=on_ragged,
                        ignore_empty_lines=len(names) > 1 or not self._blank_rows,
                    ),
                    pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
                ):
                    if not checked and any(has_any(column, "\n\r") for column in batch.columns):
                        self._check_quotes()
                        checked = True
                    rows = batch if self._blank_rows else _without_blank_rows(batch)
                    yield rows.select(chosen).rename_columns(list(columns))
            except pa.ArrowInvalid as error:
                if ragged:
                    raise InputError(
                        f"{self._path}, row {ragged[0].number}: {ragged[0].actual_columns} cells where the "
                        f"header has {len(names)}: {ragged[0].text[:80]!r}. Mend the row, and quote cells "
                        f"that contain {self.delimiter!r}."
                    ) from None
                if "straddl" in str(error):
                    raise _long_row(self._path) from None
                if "Empty CSV file" not in str(error):
                    raise


def _layout(lines: list[str], delimiter: str) -> tuple[tuple[bool, bool, int], list[str], int]:
    """How well `delimiter` fits the sample, the header under it, and the lines up to the first row."""
    reader = csv.reader(lines, delimiter=delimiter)
    rows = [(row, reader.line_num) for row in reader if any(cell.strip() for cell in row)]
    if not rows:
        return (False, False, 0), [], 0
    position = header.position([row for row, _ in rows])
    cells, end = rows[position]
    alike = [len(row) == len(cells) > 1 for row, _ in rows[position:]]
    return (all(alike[:2]) and sum(alike) > len(alike) / 2, len(cells) > 1, -position), cells, end


def _without_blank_rows(batch: pa.RecordBatch) -> pa.RecordBatch:
    filled = pc.not_equal(batch.column(0), "")
    if batch.num_columns == 1 or pc.all(filled).as_py():
        return batch
    for column in batch.columns[1:]:
        filled = pc.or_(filled, pc.not_equal(column, ""))
    return batch.filter(filled)


class _Utf8(io.RawIOBase):
    """The rest of a text stream, as the UTF-8 bytes that Arrow parses."""

    def __init__(self, text: io.TextIOWrapper) -> None:
        self._text, self._rest = text, b""

    def readable(self) -> bool:
        return True

    def read(self, size: int = _BLOCK_BYTES) -> bytes:
        data = self._rest + self._text.read(max(size - len(self._rest), 0)).encode()
        self._rest = data[size:]
        return data[:size]


class JsonLinesFile:
    """One JSON object on each line. A key that an object lacks is a missing cell."""

    def __init__(self, path: Path) -> None:
        self._path, self.columns = path, list(_json_keys(path, files.stamp(path)))

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        rows = _json_rows(self._path)
        while chunk := list(itertools.islice(rows, 1 << 14)):
            yield pa.record_batch({name: _json_column([row.get(name) for row in chunk]) for name in columns})


@functools.lru_cache(maxsize=1024)  # as for the encoding
def _json_keys(path: Path, stamp: object) -> tuple[str, ...]:
    keys: dict[str, None] = {}
    for row in _json_rows(path):
        keys.update(dict.fromkeys(row))
        if len(keys) > limits.COLUMNS:  # which the reader refuses
            break
    return tuple(keys)


def _json_rows(path: Path) -> Iterator[dict[str, Any]]:
    decode = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str).decode
    with io.TextIOWrapper(_open(path), _encoding(path, files.stamp(path))) as text:
        for number, line in enumerate(_lines(text, path), start=1):
            if not line.strip():
                continue
            try:
                row = decode(line)
            except (ValueError, RecursionError):
                row = None
            if not isinstance(row, dict):
                raise InputError(
                    f"{path}, line {number}: {line.strip()[:60]!r} is not a JSON object. Write one object on each line."
                )
            yield row


def _json_column(cells: list[Any]) -> pa.Array:
    def text(cell: Any) -> str | None:
        return cell if cell is None or isinstance(cell, str) else json.dumps(cell)

    if all(cell is None or isinstance(cell, list) for cell in cells) and any(cells):
        return pa.array([cell and [text(item) for item in cell] for cell in cells], pa.list_(pa.string()))
    return pa.array(map(text, cells), pa.string())
