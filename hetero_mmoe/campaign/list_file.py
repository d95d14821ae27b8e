"""A ranked list of people as CSV or as a workbook. It replaces an earlier list, and no other file."""

from collections.abc import Sequence
from pathlib import Path

import fastexcel
import pyarrow as pa
import xlsxwriter

from hetero_mmoe import files, outputs
from hetero_mmoe.campaign.pipeline import Listing
from hetero_mmoe.errors import InputError
from hetero_mmoe.table_writer import table_writer, without_formula
from hetero_mmoe.tables.reader import Reader, Source

_MOST_SHEET_ROWS, _WIDEST = 2**20 - 1, 60
_SHEET = "list"


def columns(target: str, id_column: str | None, listing: Listing) -> list[str]:
    """The first four are in every list."""
    own, reasons = (
        [id_column or "row", "rank", "decile", f"p_{target}"],
        [f"reason_{i + 1}" for i in range(listing.reasons)],
    )
    if clash := [name for name in listing.carry if name.casefold() in map(str.casefold, own + reasons)]:
        raise InputError(f"`carry` names {clash[0]!r}, which is one of the list's own columns. Leave it out.")
    return [*own, *listing.carry, *reasons]


def check(path: Path, names: Sequence[str], people: str) -> None:
    """An earlier list may have carried fewer columns, and given any number of reasons."""
    outputs.check_not_input(path, people)
    if path.is_file() and path.stat().st_size:
        found = _header(path)
        own = {*names, *map(without_formula, names), *(f"reason_{i + 1}" for i in range(len(found)))}
        if not (found[1:4] == list(names[1:4]) and own.issuperset(found)):
            raise outputs.would_be_lost(path, "has other columns or rows than")
        names = found
    if path.suffix == ".csv" or path.is_dir():
        outputs.check_table(path, names, numbers=names[1:4])


def _header(path: Path) -> list[str]:
    """Returns nothing for what is no table, or is a workbook with a further sheet or with notes among its numbers."""
    try:
        reader = Reader(Source(str(path), expected=("rank", "decile")))
        if path.suffix == ".xlsx":
            book = fastexcel.read_excel(path)
            first, ranks = book.load_sheet(0, header_row=0, n_rows=1), reader.read(reader.columns[1:4])
            if book.sheet_names != [_SHEET] or first.available_columns()[1].name != "rank":
                return []
            [chunk.numbers(name) for chunk in ranks for name in chunk.cells]
        return reader.columns
    except (InputError, IndexError):
        return []


def write(path: Path, table: pa.Table) -> None:
    if path.suffix == ".xlsx":
        _write_workbook(path, table)
        return
    guarded = [
        pa.array([x and without_formula(x) for x in own.to_pylist()], pa.string()) if own.type == pa.string() else own
        for own in table.columns
    ]
    table = pa.table(guarded, names=list(map(without_formula, table.column_names)))
    with files.atomic(path) as partial, table_writer(partial, table.schema) as write_batch:
        for batch in table.to_batches():
            write_batch(batch)


def _write_workbook(path: Path, table: pa.Table) -> None:
    """Text is stored as text, so an id keeps its zeros and nothing becomes a formula or a link."""
    if len(table) > _MOST_SHEET_ROWS:
        raise InputError(f"A sheet holds {_MOST_SHEET_ROWS:,} people, and the list has {len(table):,}. Use CSV.")
    with files.atomic(path) as partial, xlsxwriter.Workbook(partial, {"constant_memory": True}) as book:
        sheet, bold, percent = (
            book.add_worksheet(_SHEET),
            book.add_format({"bold": True}),
            book.add_format({"num_format": "0.0%"}),
        )
        for at, (name, own) in enumerate(zip(table.column_names, table.columns, strict=True)):
            widest = max((len(x or "") for x in own[:1000].to_pylist()), default=0) if own.type == pa.string() else 7
            sheet.set_column(at, at, min(max(widest, len(name) + 3), _WIDEST) + 1, percent if at == 3 else None)
            sheet.write_string(0, at, name, bold)
        sheet.freeze_panes(1, 1)
        sheet.autofilter(0, 0, len(table), table.num_columns - 1)
        for row, cells in enumerate(zip(*(own.to_pylist() for own in table.columns), strict=True), 1):
            for at, cell in enumerate(cells):
                if cell is not None:
                    (sheet.write_string if isinstance(cell, str) else sheet.write_number)(row, at, cell)
