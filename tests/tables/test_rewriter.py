import numpy as np
import pyarrow as pa
import pytest

from hetero_mmoe.errors import InputError
from hetero_mmoe.tables import cells, reader
from hetero_mmoe.tables.notation import Notation
from hetero_mmoe.tables.reader import Chunk, Source
from hetero_mmoe.tables.rewriter import Rewriter
from hetero_mmoe.tables.times import as_time


def plain(column, kind, is_typed=False, **settings):
    return Chunk(pa.record_batch({"x": column}), "t.csv", is_typed=is_typed).plain({"x": kind}, Notation(**settings))


def numbers_in(folder, **texts):
    for name, text in texts.items():
        (folder / name.replace("_", ".")).write_text(text)
    chunks = (chunk for part in reader.parts(f"{folder}/*") for chunk in reader.read(part, ["x"], ["other"]))
    kinds = {"x": "number", "other": "any"}
    return [x for chunk in chunks for x in chunk.plain(kinds, Notation()).cast("x", cells.as_number)]


@pytest.mark.parametrize("kind", ["number", "any"])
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
def test_numbers(kind, column, settings, numbers):
    np.testing.assert_array_equal(plain(column, kind, **settings).cast("x", cells.as_number), numbers)


@pytest.mark.parametrize("kind", ["time", "any"])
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
def test_dates(kind, column, settings, first):
    assert plain(column, kind, **settings).cast("x", as_time)[0] == np.datetime64(first, "us").astype(int)


@pytest.mark.parametrize(
    ("column", "kind", "message"),
    [
        (["7", "1,234"], "number", "row 2, column 'x': '1,234' may have decimals .* `decimal` to point or comma"),
        (["03/04/2024"], "time", "may start with the day .* `dates` to day_first or month_first"),
        (["1,5", "2.5"], "number", "row 2.* not written like '1,5'"),
        (["13/04/2024", "04/13/2024"], "any", "row 2.* not written like '13/04/2024'"),
        (["13/04/2024", "31/04/2024"], "time", "row 2.* no day of the calendar"),
        (["1,5", "cheap"], "number", "row 2.* not a number"),
    ],
)
def test_what_nothing_settles_is_refused(column, kind, message):
    with pytest.raises(InputError, match=message):
        plain(column, kind).cast("x", cells.as_number)


def test_decimal_commas_in_another_column_or_in_training_cast_doubt_on_points(tmp_path):
    with pytest.raises(InputError, match="Set `decimal`"):
        numbers_in(tmp_path, a_csv="x;other\n1.234;1", b_csv="x;other\n7;0,5")
    with pytest.raises(InputError, match="Set `decimal`"):
        plain(["1.234"], "number", doubt_points=True)


def test_a_cell_may_not_contradict_the_setting():
    with pytest.raises(InputError, match=r"row 2.* does not fit the setting `decimal`"):
        plain(["1,234", "12,50"], "number", decimal="point")


def test_the_order_of_files_does_not_matter_and_each_may_have_its_own_way(tmp_path):
    assert numbers_in(tmp_path, a_csv="x;y\n1.234;0", b_csv="x;y\n1.234,5;0") == [1234, 1234.5]
    assert numbers_in(tmp_path, a_csv="x;y\n1.234;0\n1.5;0") == [1.234, 1.5, 1234.5]


def test_a_file_may_not_change_its_way_between_chunks():
    rewriter = Rewriter()
    first, second = (Chunk(pa.record_batch({"x": [x]}), "t.csv", 0, rewriter) for x in ("25/03/2024", "03/25/2024"))
    first.plain({"x": "time"}, Notation())
    with pytest.raises(InputError, match="not written like '25/03/2024'"):
        second.plain({"x": "time"}, Notation())


def test_what_may_have_been_stored_as_a_number_is_never_taken_for_thousands():
    assert plain(["1.234", "N/A"], "number", is_typed=True, decimal="comma").cells["x"][0].as_py() == "1.234"
    with pytest.raises(InputError, match="among decimal commas"):
        plain(["1.234", "2,5"], "number", is_typed=True)


def test_a_dictionary_of_text_and_a_vector_may_have_decimal_commas():
    assert plain(pa.array(["1,5"]).dictionary_encode(), "number").cast("x", cells.as_number) == [1.5]
    assert cells.as_vector(pa.array(["0,5|-1", "0,5 0,25", "1,2"]))[0].tolist() == [0.5, -1, 0.5, 0.25, 1, 2]


@pytest.mark.parametrize(
    "column", [["1,5", "big"], ["03/04/2024", "never"], ["a, b"], ["10-20-3000", "40-50-6000"], ["10.0.0.1", "1 2"]]
)
def test_other_text_stays_as_it_is(column):
    assert plain(column, "any").cells["x"].to_pylist() == column


def test_a_later_file_of_the_table_settles_an_earlier_one(tmp_path):
    (tmp_path / "a.csv").write_text("day;x\n03/04/2024;1,234\n")
    (tmp_path / "b.csv").write_text("day;x\n13/04/2024;1,5\n")
    (chunk,) = reader.read(reader.parts(f"{tmp_path}/*.csv")[0], ["day", "x"])
    assert chunk.plain({"day": "any", "x": "any"}, Notation()).cells.to_pylist() == [
        {"day": "2024-04-03", "x": "1.234"}
    ]
    with pytest.raises(InputError, match="Set `dates`"):
        next(reader.read(Source(f"{tmp_path}/a.csv"), ["day"])).plain({"day": "time"}, Notation())


def test_semicolons_cast_doubt_on_points(tmp_path):
    (tmp_path / "a.csv").write_text("x;unread\n1.200;2,5\n950;3\n")
    (chunk,) = reader.read(Source(f"{tmp_path}/a.csv"), ["x"])
    with pytest.raises(InputError, match="Set `decimal`"):
        chunk.plain({"x": "number"}, Notation())
    assert chunk.plain({"x": "number"}, Notation("comma")).cast("x", cells.as_number).tolist() == [1200, 950]


def test_a_lone_point_says_nothing_about_decimals():
    assert plain(["1,5", "."], "number").cells["x"].tolist() == ["1.5", "."]


def test_dates_that_a_spreadsheet_half_converted_are_refused():
    with pytest.raises(InputError, match=r"row 2.* may be swapped"):
        plain(["2024-12-03 00:00:00", "13/03/2024"], "time", is_typed=True)
    assert plain(["2024-03-14 00:00:00", "13/03/2024"], "time", is_typed=True).cells["x"][1].as_py() == "2024-03-13"


@pytest.mark.parametrize(
    ("cast", "column", "message"),
    [
        (cells.as_id, ["7", "1.23457E+11"], "rounded by a spreadsheet"),
        (cells.as_id, ["7", "1,23457E+11"], "rounded by a spreadsheet"),
        (as_time, ["1710000000000", "1.71E+12"], "rounded by a spreadsheet"),
        (as_time, ["2024-03-10", "45380.0"], "stands among dates"),
    ],
)
def test_cells_that_a_spreadsheet_damaged_are_refused(cast, column, message):
    with pytest.raises(InputError, match=f"row 2.*{message}"):
        Chunk(pa.record_batch({"x": column}), "t.csv").cast("x", cast)
