import numpy as np
import pyarrow as pa
import pytest

from hetero_mmoe.errors import InputError
from hetero_mmoe.tables.chunk import Chunk
from hetero_mmoe.tables.survey import Survey
from tests.tables.reading import chunk, chunks


def numbers_in(folder, *others, **texts):
    for name, text in texts.items():
        (folder / name.replace("_", ".")).write_text(text)
    return [x for part in chunks(folder, "x", *others) for x in part.numbers("x")]


@pytest.mark.parametrize(
    ("column", "settings", "numbers"),
    [
        (["1,5", "2,250", "NA", "-1,5e2"], {}, [1.5, 2.25, np.nan, -150]),
        (["1.234", "1.234.567,5"], {}, [1234, 1234567.5]),
        (["1,234", "2.5", "12,34,567"], {}, [1234, 2.5, 1234567]),
        (["1 234,5", "2\u202f000"], {}, [1234.5, 2000]),
        (["1'234.5", " 7 "], {}, [1234.5, 7]),
        (["0,123", "1,234"], {}, [0.123, 1.234]),
        (["1.234", "987"], {}, [1.234, 987]),
        (["1.234", "987"], {"decimal": "comma"}, [1234, 987]),
        (["1,234", "987"], {"decimal": "comma"}, [1.234, 987]),
        (["1,234", "987"], {"decimal": "point"}, [1234, 987]),
        (["1.234", "1.234.567", "950"], {}, [1234, 1234567, 950]),
    ],
)
def test_numbers(column, settings, numbers):
    np.testing.assert_array_equal(chunk(column, **settings).numbers("x"), numbers)
    np.testing.assert_array_equal(chunk(column, **settings).inferred("x", False).values, numbers)


@pytest.mark.parametrize(
    ("column", "settings", "first"),
    [
        (["03/04/2024", "13/04/2024"], {}, "2024-04-03"),
        (["3/4/2024 6:30 PM", "4/13/2024 1:00 AM"], {}, "2024-03-04T18:30"),
        (["03.04.2024 12:05:09 am"], {"dates": "day_first"}, "2024-04-03T00:05:09"),
        (["03-04-2024 18:30 +02:00"], {"dates": "month_first"}, "2024-03-04T16:30"),
        (["3-Apr-2024", "2024-04-05"], {}, "2024-04-03"),
        (["April 3, 2024 12 PM"], {}, "2024-04-03T12:00"),
        (["2024/4/3 7:05"], {}, "2024-04-03T07:05"),
    ],
)
def test_dates(column, settings, first):
    assert chunk(column, **settings).times("x").earliest[0] == np.datetime64(first, "us").astype(int)
    assert chunk(column, **settings).inferred("x", False).values[0] == np.datetime64(first, "s").astype(int)


@pytest.mark.parametrize(
    ("column", "kind", "message"),
    [
        (["7", "1,234"], "numbers", "row 2, column 'x': '1,234' may have decimals .* `decimal` to point or comma"),
        (["03/04/2024"], "times", "may start with the day .* `dates` to day_first or month_first"),
        (["1,5", "2.5"], "numbers", "row 2.* not written like '1,5'"),
        (["13/04/2024", "04/13/2024"], "times", "row 2.* not written like '13/04/2024'"),
        (["13/04/2024", "31/04/2024"], "times", "row 2.* no day of the calendar"),
        (["1,5", "cheap"], "numbers", "row 2.* not a number"),
    ],
)
def test_what_nothing_settles_is_refused(column, kind, message):
    with pytest.raises(InputError, match=message):
        getattr(chunk(column), kind)("x")


def test_decimal_commas_in_another_column_or_in_training_cast_doubt_on_points(tmp_path):
    with pytest.raises(InputError, match="Set `decimal`"):
        numbers_in(tmp_path, "other", a_csv="x\tother\n1.234\t1", b_csv="x;other\n7;0,5")
    with pytest.raises(InputError, match="Set `decimal`"):
        chunk(["1.234"], doubt_points=True).numbers("x")


def test_a_cell_may_not_contradict_the_setting():
    with pytest.raises(InputError, match=r"row 2.* does not fit the setting `decimal`"):
        chunk(["1,234", "12,50"], decimal="point").numbers("x")


def test_the_order_of_files_does_not_matter_and_each_may_have_its_own_way(tmp_path):
    assert numbers_in(tmp_path, a_csv="x;y\n1.234;0", b_csv="x;y\n1.234,5;0") == [1234, 1234.5]
    assert numbers_in(tmp_path, a_csv="x;y\n1.234;0\n1.5;0") == [1.234, 1.5, 1234.5]


def test_a_file_may_not_change_its_way_between_chunks():
    survey = Survey()
    first, second = (Chunk({"x": pa.array([x])}, "t.csv", survey=survey) for x in ("25/03/2024", "03/25/2024"))
    first.times("x")
    with pytest.raises(InputError, match="not written like '25/03/2024'"):
        second.times("x")


def test_what_may_have_been_stored_as_a_number_is_never_taken_for_thousands():
    assert chunk(["1.234", "N/A"], "sheet", decimal="comma").numbers("x")[0] == 1.234
    with pytest.raises(InputError, match="among decimal commas"):
        chunk(["1.234", "2,5"], "sheet").numbers("x")


def test_a_dictionary_of_text_and_a_vector_may_have_decimal_commas():
    assert chunk(pa.array(["1,5"]).dictionary_encode()).numbers("x") == [1.5]
    assert chunk(["0,5|-1", "0,5 0,25", "1,2"]).vectors("x").items.tolist() == [0.5, -1, 0.5, 0.25, 1, 2]


@pytest.mark.parametrize(
    "column", [["1,5", "big"], ["03/04/2024", "never"], ["a, b"], ["10-20-3000", "40-50-6000"], ["10.0.0.1", "1 2"]]
)
def test_other_text_stays_as_it_is(column):
    assert chunk(column).inferred("x", False).values.to_pylist() == column


def test_a_later_file_of_the_table_settles_an_earlier_one(tmp_path):
    (tmp_path / "a.csv").write_text("day;x\n03/04/2024;1,234\n")
    (tmp_path / "b.csv").write_text("day;x\n13/04/2024;1,5\n")
    first, _ = chunks(tmp_path, "day", "x")
    assert first.times("day").earliest == np.datetime64("2024-04-03", "us").astype(int)
    assert first.numbers("x") == [1.234]
    with pytest.raises(InputError, match="Set `dates`"):
        chunks(tmp_path / "a.csv", "day")[0].times("day")


def test_semicolons_cast_doubt_on_points(tmp_path):
    with pytest.raises(InputError, match="Set `decimal`"):
        numbers_in(tmp_path, a_csv="x;unread\n1.200;2,5\n950;3\n")
    assert chunks(tmp_path, "x", decimal="comma")[0].numbers("x").tolist() == [1200, 950]


def test_a_lone_point_says_nothing_about_decimals():
    with pytest.raises(InputError, match=r"row 2.*is not a number"):
        chunk(["1,5", "."]).numbers("x")


def test_dates_that_a_spreadsheet_half_converted_are_refused():
    with pytest.raises(InputError, match=r"row 2.* may be swapped"):
        chunk(["2024-12-03 00:00:00", "13/03/2024"], "sheet").times("x")
    assert np.diff(chunk(["2024-03-14 00:00:00", "13/03/2024"], "sheet").times("x").earliest) == -86400e6


@pytest.mark.parametrize(
    ("kind", "column", "message"),
    [
        ("ids", ["7", "1.23457E+11"], "rounded by a spreadsheet"),
        ("ids", ["7", "1,23457E+11"], "rounded by a spreadsheet"),
        ("times", ["1710000000000", "1.71E+12"], "rounded by a spreadsheet"),
        ("times", ["2024-03-10", "45380.0"], "stands among dates"),
    ],
)
def test_cells_that_a_spreadsheet_damaged_are_refused(kind, column, message):
    with pytest.raises(InputError, match=f"row 2.*{message}"):
        getattr(chunk(column), kind)("x")
