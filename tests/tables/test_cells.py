import re
import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from hetero_mmoe.errors import InputError
from hetero_mmoe.tables import cells
from tests.tables.reading import chunk


@pytest.mark.parametrize(
    "column", [[7, None], [7.0, None], ["7", ""], ["7.0", "NaN"], [" 7 ", "NULL"], ["7.0e0", None]]
)
def test_seven_is_one_id(column):
    assert chunk(column).ids("x").to_pylist() == ["7", None]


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
    np.testing.assert_array_equal(chunk(["1.5", "", "-2e3"]).numbers("x"), [1.5, np.nan, -2000])


@pytest.mark.parametrize(
    ("cast", "bad"), [(cells.as_number, "cheap"), (cells.as_number, "1,200"), (cells.as_label, "2")]
)
def test_the_bad_cell_is_found(cast, bad):
    with pytest.raises(cells.BadCell) as refused:
        cast(pa.array(["1"] * 37 + [bad] + ["0"] * 9))
    assert refused.value.row == 37


def test_labels():
    assert cells.as_label(pa.array(["1", "0.0", "True", "no"])).tolist() == [1, 0, 1, 0]
    assert chunk(["a", "b"]).labels("x", ["b"], None).tolist() == [0, 1]
    assert chunk([3.5, 4.0]).labels("x", (), 4).tolist() == [0, 1]


def test_typed_booleans_uuids_and_decimals_are_the_ids_that_their_text_is():
    key = uuid.UUID(int=5)
    columns = [(pa.array([key.bytes], kind), str(key)) for kind in (pa.uuid(), pa.binary(16), pa.binary())]
    columns += [(pa.array([True]), "true"), (pa.array(["é".encode()]), "é"), (pa.array([b"\xff\x00"]), "ff00")]
    columns += [(pa.array([Decimal(x)], pa.decimal128(38, 18)), str(x)) for x in (0, 10, 2**60)]
    for typed, text in columns:
        assert chunk(typed, "parquet").ids("x").to_pylist() == [text]


def test_what_is_missing_depends_on_the_file_and_the_column():
    column = ["NA", "nan", "NULL", "", "?"]
    assert chunk(column).ids("x").to_pylist() == ["NA", None, None, None, "?"]
    assert chunk(column).ids("x", is_user=True).to_pylist() == [None, None, None, None, "?"]
    assert chunk(column, "parquet").ids("x", is_user=True).to_pylist() == ["NA", "nan", "NULL", None, "?"]
    assert chunk(column, missing=["?"]).ids("x").to_pylist() == ["NA", "nan", "NULL", None, None]
    assert chunk([float("nan"), 1.5], "parquet").ids("x").to_pylist() == [None, "1.5"]


@pytest.mark.parametrize("column", [["-999", "2"], ["-999.0", "2"], [-999, 2], [-999.0, 2.0]])
def test_a_number_can_be_listed_as_missing(column):
    np.testing.assert_array_equal(chunk(column, missing=["-999"]).numbers("x"), [np.nan, 2])


def test_a_missing_zero_leaves_labels_alone():
    assert chunk(["0", "1.0"], missing=["0"]).labels("x", (), None).tolist() == [0, 1]


def test_a_word_among_numbers_is_refused_until_it_is_listed_as_missing():
    with pytest.raises(InputError, match=r"row 2.*`missing`"):
        chunk(["1", "?", "NA"]).numbers("x")
    np.testing.assert_array_equal(chunk(["1", "?", "NA"], missing=["?"]).numbers("x"), [1, np.nan, np.nan])


def test_text_of_any_width_gives_the_same_values():
    columns = {"ids": ["é", "7.0", "True"], "numbers": ["1,5", "NA"], "times": ["25/03/2024 6 PM", "1710000000"]}
    for kind, column in (columns | {"id_lists": ["a|b", "['c']"], "vectors": ["[1 2]", None]}).items():
        usual, *others = (
            getattr(chunk(pa.array(column, x)), kind)("x") for x in (pa.string(), pa.large_string(), pa.string_view())
        )
        for other in others:
            assert re.sub(r"<pyarrow.*?>", "", repr(other)) == re.sub(r"<pyarrow.*?>", "", repr(usual))


def test_positive_values_are_met_as_ids_and_a_missing_cell_meets_none():
    classes = chunk(["won", " 7.0", "NA", None]).classes("x")
    assert cells.unmet(classes, ["7", "Won", "NA"]) == ["NA"]
    assert chunk(["Paid", "PAID", "open"]).labels("x", ["paid"], None).tolist() == [1, 1, 0]


def test_listing_another_missing_spelling_does_not_pool_the_strangers():
    assert chunk(["\\N", "?", "a"], missing=["?"]).ids("x", is_user=True).to_pylist() == [None, None, "a"]
    assert chunk(["NA"], missing=[]).ids("x", is_user=True).to_pylist() == ["NA"]


@pytest.mark.parametrize("odd", ["", " 7", "7\u00a0", "NA", "-", "\t", "1,200", "$1,200.50", "(3) €", "1 2 x 3", None])
def test_a_long_column_is_read_as_a_short_one_is(odd):
    short = ["12", odd, "-3.25"] * 20
    found, expected = (chunk(x, missing=["-"]).inferred("x", False) for x in (short * 50, short))
    assert found.kind == expected.kind
    np.testing.assert_array_equal(found.values[:60], expected.values)
