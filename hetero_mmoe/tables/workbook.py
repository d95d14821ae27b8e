"""One sheet of an Excel workbook, through fastexcel. A formula is read as its last value."""

import re
import zipfile
from collections.abc import Iterator, Sequence, Set
from pathlib import Path

import fastexcel
import pyarrow as pa
import pyarrow.compute as pc

from hetero_mmoe import limits
from hetero_mmoe.errors import InputError, suggest
from hetero_mmoe.tables import header
from hetero_mmoe.tables.text import without_blank_rows

_UNCALCULATED = rb'<c (?![^<>]*t="str")[^<>]*><f[^<>]*>[^<]*</f>(<v ?/>|<v></v>)?</c>'


def split(location: str) -> tuple[str, str]:
    """Returns the file and the sheet of `book.xlsx#March`. Any other location has no sheet."""
    found = re.fullmatch(r"(?is)(.*\.xls[xm])#(.+)", location)
    return (found[1], found[2]) if found else (location, "")


class Sheet:
    storage = "sheet"

    def __init__(self, path: Path, name: str, names: Sequence[str], expected: Set[str]) -> None:
        _check(path)
        cells = _cells(path, name)
        sample = [[cell or "" for cell in row.values()] for row in cells[: header.SAMPLE_ROWS].to_pylist()]
        first = 0 if names else 1 - header.find(sample, expected).height
        self.columns, self._cells = list(names) or sample[first - 1], cells[first:]
        while not self.columns[-1]:
            self.columns.pop()
        if stray := [cell for column in self._cells.columns[len(self.columns) :] for cell in column.drop_null()[:1]]:
            raise InputError(f"{path} has {str(stray[0])[:60]!r} to the right of its header. Name that column.")

    def batches(self, positions: Sequence[int], blank_rows: bool) -> Iterator[list[pa.Array]]:
        cells = self._cells
        yield [cells[at] if at < cells.num_columns else pa.nulls(len(cells)) for at in positions]


def _check(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > limits.WORKBOOK_BYTES:
            raise InputError(f"{path} unpacks to over {limits.WORKBOOK_BYTES >> 20} MB. Save it as CSV.")
        for xml in (archive.read(name) for name in archive.namelist() if name.startswith("xl/worksheets/")):
            if b"</f>" in xml and re.search(_UNCALCULATED, xml):
                raise InputError(f"{path} has a formula with no saved value. Open it in a spreadsheet, and save it.")
            last = re.match(rb'(?s).*<c r="[A-Z]+(\d+)"[^<>]*[^/]>', xml)  # a sheet is loaded as a full rectangle
            names = set(re.findall(rb'<c r="([A-Z]{2,})\d+"[^<>]*[^/]>', xml))
            width = max((sum((x - 64) * 26**i for i, x in enumerate(name[::-1])) for name in names), default=0)
            if last and int(last[1]) * width > limits.WORKBOOK_CELLS:
                raise InputError(f"{path} spans more than {limits.WORKBOOK_CELLS:,} cells. Save it as CSV.")


def _cells(path: Path, name: str) -> pa.RecordBatch:
    """Returns a sheet's cells as text, without blank rows."""
    book = fastexcel.read_excel(path.read_bytes())
    sheets = [title for title in book.sheet_names if title == name or book.load_sheet(title, header_row=None).height]
    if not sheets:
        raise InputError(f"{path} is empty. It needs a header and rows.")
    if name and name not in sheets:
        raise InputError(f"{path} has no sheet {name!r} with cells. {suggest(name, sheets)}")
    if not name and len(sheets) > 1:
        example = f"{path.name}#{sheets[0]}"
        raise InputError(f"{path} has the sheets {', '.join(map(repr, sheets))}. Name one, as in {example!r}.")
    texts, numbers = (
        book.load_sheet(name or sheets[0], header_row=None, dtypes=kind, eager=True) for kind in ("string", "float")
    )
    return without_blank_rows(pa.record_batch(list(map(_exact, texts, numbers)), names=texts.schema.names))


def _exact(text: pa.Array, numbers: pa.Array) -> pa.Array:
    """Returns the text with its numbers in full. fastexcel writes only nine decimals."""
    read = pc.if_else(pc.match_substring_regex(text, r"^-?\d+(\.\d{1,9})?$"), text, None).cast(pa.float64())
    exact = pc.if_else(pc.not_equal(read, numbers).fill_null(False), numbers.cast(pa.string()), text)
    return pc.if_else(pc.equal(pc.utf8_trim_whitespace(exact), ""), None, exact)
