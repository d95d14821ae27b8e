import datetime

import openpyxl
import pytest

from hetero_mmoe.errors import InputError
from hetero_mmoe.tables import cells, reader
from hetero_mmoe.tables.reader import Source
from hetero_mmoe.tables.times import as_time

ROWS = [
    ["Customers", "March"],
    [],
    [" ID", "since", "spend", "a", "b"],
    [7, datetime.date(1970, 1, 2), 1.5],
    [],
    ["007"],
]


def saved(path, **sheets):
    book = openpyxl.Workbook()  # its first sheet stays empty
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return str(path)


def test_the_one_sheet_with_cells_is_read_below_its_title(tmp_path):
    (chunk,) = reader.read(Source(saved(tmp_path / "a.xlsx", data=ROWS)), ["id", "since", "spend"])
    assert chunk.cast("id", cells.as_id).to_pylist() == ["7", "007"]
    assert as_time(chunk.cells["since"][:1]).tolist() == [86400 * 10**6]
    assert chunk.cells["spend"].to_pylist() == [1.5, None]


def test_a_title_as_wide_as_the_table_and_a_stray_space_are_passed_over(tmp_path):
    rows = [["Customers", None, None, "March"], ["a", "b", "c", "y"], [1, 2, 3, 0, " "]]
    (chunk,) = reader.read(Source(saved(tmp_path / "a.xlsx", data=rows)), ["a", "y"])
    assert chunk.cells.to_pylist() == [{"a": 1, "y": 0}]


def test_one_of_several_sheets_must_be_named(tmp_path):
    path = saved(tmp_path / "a.xlsx", March=ROWS, April=[["x", "y"], [1, 2]])
    with pytest.raises(InputError, match=r"Name one, as in 'a\.xlsx#March'"):
        reader.header(Source(path))
    with pytest.raises(InputError, match="Did you mean 'April'"):
        reader.header(Source(f"{path}#Apri"))
    assert [reader.header(part) for part in reader.parts(f"{path}#April")] == [["x", "y"]]
    assert reader.digest(Source(f"{path}#April")) != reader.digest(Source(f"{path}#March"))


def test_a_file_that_was_saved_again_is_read_again(tmp_path):
    for name in ("x", "longer"):
        assert reader.header(Source(saved(tmp_path / "a.xlsx", data=[[name, "y"]]))) == [name, "y"]


def test_a_cell_with_no_header_and_a_damaged_file_are_refused(tmp_path):
    with pytest.raises(InputError, match="'note' to the right of its header"):
        reader.header(Source(saved(tmp_path / "a.xlsx", data=[["x", "y"], [1, 2, "note"]])))
    (tmp_path / "a.xlsx").write_bytes((tmp_path / "a.xlsx").read_bytes()[:-50])
    with pytest.raises(InputError, match="cannot be read"):
        reader.header(Source(f"{tmp_path}/a.xlsx"))


def test_a_formula_that_was_never_calculated_is_refused(tmp_path):
    with pytest.raises(InputError, match="formula with no saved value"):
        reader.header(Source(saved(tmp_path / "a.xlsx", data=[["x", "y"], [1, "=1+1"]])))
