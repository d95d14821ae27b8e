import datetime

import openpyxl
import pytest

from hetero_mmoe.errors import InputError
from hetero_mmoe.tables.reader import Reader, Source, digest
from tests.tables.reading import chunks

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
    (chunk,) = chunks(saved(tmp_path / "a.xlsx", data=ROWS), "id", "since", "spend")
    assert chunk.ids("id").to_pylist() == ["7", "007"]
    assert chunk.times("since", False).earliest.tolist() == [86400 * 10**6, 0]
    assert chunk.numbers("spend")[0] == 1.5


def test_a_title_as_wide_as_the_table_and_a_stray_space_are_passed_over(tmp_path):
    rows = [["Customers", None, None, "March"], ["a", "b", "c", "y"], [1, 2, 3, 0, " "]]
    (chunk,) = chunks(saved(tmp_path / "a.xlsx", data=rows), "a", "y")
    assert (chunk.numbers("a"), chunk.numbers("y")) == ([1], [0])


def test_one_of_several_sheets_must_be_named(tmp_path):
    path = saved(tmp_path / "a.xlsx", March=ROWS, April=[["x", "y"], [1, 2]])
    with pytest.raises(InputError, match=r"Name one, as in 'a\.xlsx#March'"):
        Reader(Source(path))
    with pytest.raises(InputError, match="Did you mean 'April'"):
        Reader(Source(f"{path}#Apri"))
    assert Reader(Source(f"{path}#April")).columns == ["x", "y"]
    assert digest(Source(f"{path}#April")) != digest(Source(f"{path}#March"))


def test_a_file_that_was_saved_again_is_read_again(tmp_path):
    for name in ("x", "longer"):
        assert Reader(Source(saved(tmp_path / "a.xlsx", data=[[name, "y"]]))).columns == [name, "y"]


def test_a_cell_with_no_header_and_a_damaged_file_are_refused(tmp_path):
    with pytest.raises(InputError, match="'note' to the right of its header"):
        Reader(Source(saved(tmp_path / "a.xlsx", data=[["x", "y"], [1, 2, "note"]])))
    (tmp_path / "a.xlsx").write_bytes((tmp_path / "a.xlsx").read_bytes()[:-50])
    with pytest.raises(InputError, match="cannot be read"):
        Reader(Source(f"{tmp_path}/a.xlsx"))


def test_a_formula_that_was_never_calculated_is_refused(tmp_path):
    with pytest.raises(InputError, match="formula with no saved value"):
        Reader(Source(saved(tmp_path / "a.xlsx", data=[["x", "y"], [1, "=1+1"]])))


def test_numbers_keep_all_their_digits_and_a_name_is_not_needed(tmp_path):
    numbers = [1e-12, 0.1234567890123456, 1234567890123456, -2.5]
    (chunk,) = chunks(saved(tmp_path / "download", data=[["x", "y"], *([x, 1] for x in numbers)]), "x")
    assert chunk.numbers("x").tolist() == numbers


def test_a_cell_in_the_far_corner_is_refused_before_the_sheet_is_loaded(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["XFD1048576"] = "x"
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match="spans more than"):
        Reader(Source(f"{tmp_path}/a.xlsx"))
