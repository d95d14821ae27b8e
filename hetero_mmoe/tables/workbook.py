"""One sheet of an Excel workbook. A formula is read as its last value."""

import contextlib
import functools
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from hetero_mmoe import files, limits
from hetero_mmoe.errors import InputError, suggest
from hetero_mmoe.tables import header
from hetero_mmoe.tables.objects import as_array

_CELLS_AT_A_TIME = 1 << 20
_UNCALCULATED = rb'<c (?![^<>]*t="str")[^<>]*><f[^<>]*>[^<]*</f>(<v ?/>|<v></v>)?</c>'


def split(location: str) -> tuple[str, str]:
    """`book.xlsx#March` names a sheet. Any other location comes back with none."""
    found = re.fullmatch(r"(?is)(.*\.xls[xm])#(.+)", location)
    return (found[1], found[2]) if found else (location, "")


class Sheet:
    def __init__(self, path: Path, name: str, names: Sequence[str]) -> None:
        self.columns, self._batches = _parsed(path, name, tuple(names), files.stamp(path))

    def batches(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        return (batch.select(list(columns)) for batch in self._batches)


@functools.lru_cache(maxsize=2)
def _parsed(path: Path, name: str, names: tuple[str, ...], stamp: object) -> tuple[list[str], list[pa.RecordBatch]]:
    """Parsing is slow, and a command reads its table several times. Another `stamp` is another content."""
    with _opened(path) as book:
        rows = _rows(_chosen(book, path, name))
        sample = list(itertools.islice(rows, header.SAMPLE_ROWS))
        texts = [["" if cell is None else str(cell) for cell in row] for row in sample]
        first = 0 if names else header.position(texts) + 1
        columns, batches = list(names) or header.names(texts[first - 1]), []
        rest = itertools.chain(sample[first:], rows)
        while part := list(itertools.islice(rest, _CELLS_AT_A_TIME // len(columns) + 1)):
            for row in (row for row in part if len(row) > len(columns)):
                raise InputError(f"{path} has {str(row[-1])[:60]!r} to the right of its header. Name that column.")
            cells = zip(*(row + [None] * (len(columns) - len(row)) for row in part), strict=True)
            batches.append(pa.record_batch([as_array(list(column)) for column in cells], names=columns))
    return columns, batches


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import openpyxl  # slow to import

    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > limits.WORKBOOK_BYTES:
            raise InputError(f"{path} unpacks to over {limits.WORKBOOK_BYTES >> 20} MB. Save it as CSV.")
        sheets = (name for name in archive.namelist() if name.startswith("xl/worksheets/"))
        if any(re.search(_UNCALCULATED, archive.read(name)) for name in sheets):
            raise InputError(f"{path} has a formula with no saved value. Open it in a spreadsheet, and save it.")
    try:
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:  # it warns of styles and extensions
            yield openpyxl.load_workbook(file, read_only=True, data_only=True)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # from openpyxl or its XML parser
        raise InputError(f"{path} cannot be read ({str(error)[:200]}). Is it whole, and a workbook?") from None


def _chosen(book: Any, path: Path, name: str) -> Any:
    sheets = {sheet.title: sheet for sheet in book.worksheets if next(_rows(sheet), None)}
    if not sheets:
        raise InputError(f"{path} is empty. It needs a header and rows.")
    if name and name not in sheets:
        raise InputError(f"{path} has no sheet {name!r} with cells. {suggest(name, sheets)}")
    if not name and len(sheets) > 1:
        example = f"{path.name}#{next(iter(sheets))}"
        raise InputError(f"{path} has the sheets {', '.join(map(repr, sheets))}. Name one, as in {example!r}.")
    return sheets[name or next(iter(sheets))]


def _rows(sheet: Any) -> Iterator[list[Any]]:
    """Those that are not blank, up to their last cell."""
    sheet.reset_dimensions()  # some programs write wrong ones, which would cut the table short
    for cells in sheet.iter_rows(values_only=True):
        row = list(cells)
        while row and (row[-1] is None or not str(row[-1]).strip()):
            row.pop()
        if row:
            yield row
