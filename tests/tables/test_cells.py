import uuid

import numpy as np
import pyarrow as pa
import pytest

from hetero_mmoe.tables import cells
from hetero_mmoe.tables.times import as_time, hour_and_weekday


@pytest.mark.parametrize(
    "column", [[7, None], [7.0, None], ["7", ""], ["7.0", "NaN"], [" 7 ", "NULL"], ["7.0e0", None]]
)
def test_seven_is_one_id(column):
    assert cells.as_id(pa.array(column)).to_pylist() == ["7", None]


@pytest.mark.parametrize(
    "column", [[5, 2**32 + 5], [2**53, 2**53 + 1], ["007", "7"], ["12e345", "12e346"], ["1", "1,000"]]
)
def test_distinct_ids_stay_distinct(column):
    assert cells.as_id(pa.array(column)).to_pylist() == [str(cell) for cell in column]


@pytest.mark.parametrize("column", [[1.0, 2.0**53], ["1", "9007199254740992.0"], ["1", "1.2e+18"]])
def test_a_float_that_has_lost_digits_is_no_id(column):
    with pytest.raises(cells.BadCell) as refused:
        cells.as_id(pa.array(column))
    assert refused.value.row == 1


def test_unicode_spellings_of_one_text_are_one_id():
    assert cells.as_id(pa.array(["cafe\u0301\u00a01"])).to_pylist() == ["caf\u00e9 1"]


def test_numbers():
    np.testing.assert_array_equal(cells.as_number(pa.array(["1.5", "", "-2e3"])), [1.5, np.nan, -2000])


@pytest.mark.parametrize(
    ("cast", "bad"), [(cells.as_number, "cheap"), (cells.as_number, "1,200"), (cells.as_label, "2")]
)
def test_the_bad_cell_is_found(cast, bad):
    with pytest.raises(cells.BadCell) as refused:
        cast(pa.array(["1"] * 37 + [bad] + ["0"] * 9))
    assert refused.value.row == 37


def test_labels():
    assert cells.as_label(pa.array(["1", "0.0", "True", "no"])).tolist() == [1, 0, 1, 0]
    assert cells.as_label(pa.array(["a", "b"]), positive=["b"]).tolist() == [0, 1]
    assert cells.as_label(pa.array([3.5, 4.0]), at_least=4).tolist() == [0, 1]


@pytest.mark.parametrize(
    "column",
    [
        ["a|7", "", "c"],
        ["['a' '7']", "[]", "('c',)"],
        ["{a, 7}", "()", "[c]"],
        ["['a', 7.0]", "[]", "c"],
        [["a", "7"], None, ["c"]],
    ],
)
def test_several_ids_in_a_cell(column):
    items, counts = cells.as_ids(pa.array(column))
    assert (items.to_pylist(), counts.tolist()) == (["a", "7", "c"], [2, 0, 1])


def test_printed_lists_keep_their_items_whole():
    items, _ = cells.as_ids(pa.array(["['Bar, Grill', \"Joe's\"]", "[1 2]", "[New York]"]))
    assert items.to_pylist() == ["Bar, Grill", "Joe's", "1", "2", "New York"]


def test_typed_booleans_and_uuids_are_the_ids_that_their_text_is():
    key = uuid.UUID(int=5)
    for typed, text in ((pa.array([True]), "True"), (pa.array([key.bytes], pa.uuid()), str(key))):
        assert cells.as_id(typed) == cells.as_id(pa.array([text]))


@pytest.mark.parametrize("column", [["[1, 2.5]", ""], ["[1.  2.5]", None], [[1, 2.5], None]])
def test_vectors(column):
    items, counts = cells.as_vector(pa.array(column))
    assert (items.tolist(), counts.tolist()) == ([1, 2.5], [2, 0])


@pytest.mark.parametrize(
    "cell",
    [1700000000, 1700000000000, 1700000000.0, "1700000000", "2023-11-14 16:13:20", "2023-11-14T22:13:20Z"],
)
def test_spellings_of_one_time(cell):
    assert as_time(pa.array([cell]), "America/Chicago").tolist() == [1700000000 * 10**6]


@pytest.mark.parametrize(
    "cell", ["03/04/2024", "20240304", "202403101830", "2024031018", "14102100", "45364.4375", "", "2024-02-31"]
)
def test_doubtful_times_are_refused(cell):
    with pytest.raises(cells.BadCell):
        as_time(pa.array([cell]))


def test_local_hours_follow_daylight_saving():
    times = as_time(pa.array(["2024-03-09T12:00Z", "2024-03-10T12:00Z"]))
    hours, weekdays = hour_and_weekday(times, "America/Chicago")
    assert (hours.tolist(), weekdays.tolist()) == ([6, 7], [5, 6])


def test_positive_values_are_met_as_ids_and_a_missing_cell_meets_none():
    column = pa.array(["won", " 7.0", "NA", None])
    assert cells.not_in(column, ["7", "Won", "won", "NA"]) == ["Won", "NA"]
