import numpy as np
import pyarrow as pa
import pytest

from hetero_mmoe.errors import InputError
from tests.tables.reading import chunk


def lists(column, kind="id_lists", **settings):
    items, counts, _ = getattr(chunk(column, **settings), kind)("x")
    return [part.tolist() for part in np.split(np.array(items.tolist(), object), counts.cumsum()[:-1])]


@pytest.mark.parametrize(
    "column",
    [
        ["a|7", "", "c"],
        ["a\x027", "\\N", "c"],
        ["['a' '7']", "[]", "('c',)"],
        ["{a, 7}", "()", "[c]"],
        ["['a', 7.0, None]", "[]", "c"],
        ['["a","7",null]', "[]", '["\\u0063"]'],
        ["[np.str_('a'), np.int64(7)]", "[]", "array(['c'], dtype='<U1')"],
        ["WrappedArray(a, 7)", "WrappedArray()", "c"],
        [["a", "7"], None, ["c"]],
        pa.array([["a", "7"], None, ["c"]], pa.list_view(pa.string())),
        pa.array([["a", "7"], [], ["c"]], pa.large_list(pa.binary())),
    ],
)
def test_several_ids_in_a_cell(column):
    assert lists(column) == [["a", "7"], [], ["c"]]


def test_floats_and_flags_as_numpy_prints_them():
    column = [*(str(np.array(x)) for x in ([1, np.nan], [1e9, 2], [True, False])), str(set())]
    assert lists(column) == [["1"], ["1000000000", "2"], ["true", "false"], []]


def test_an_item_stays_whole():
    column = ["['Bar, Grill', \"Joe's\"]", "[1 2]", "[New York]", "['wait...', '...']", "Nonesuch (2)", "['a\\'b']"]
    expected = [["Bar, Grill", "Joe's"], ["1", "2"], ["New York"], ["wait...", "..."], ["Nonesuch (2)"], ["a'b"]]
    assert lists(column) == expected
    assert lists(["New York"] * 9) == [["New York"]] * 9


@pytest.mark.parametrize(("cell", "separator"), [("c1^c2", "^"), ("c1 c2", "space"), ("c1:c2", ":")])
def test_another_separator_must_be_named(cell, separator):
    with pytest.raises(InputError, match=r"Set `list_separator` to what is between them, or to ','"):
        lists([cell] * 3)
    assert lists([cell] * 3, list_separator=separator) == [["c1", "c2"]] * 3
    assert lists([cell] * 3, list_separator=",") == [[cell]] * 3


@pytest.mark.parametrize("kind", ["id_lists", "vectors"])
@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (str(np.arange(2000)), "cut short"),
        (str(np.arange(2000).astype(str)), "cut short"),
        ("[1, 2, 3, ...]", "cut short"),
        ("[1, 2, 3...", "cut short"),
        ("[[1, 2], [3]]", "holds lists"),
        ('[{"id": 1}]', "holds lists or records"),
    ],
)
def test_a_list_that_cannot_be_read_whole_is_refused(kind, cell, message):
    with pytest.raises(InputError, match=f"(?s)row 2.*{message}"):
        lists(["[1, 2]", cell], kind)


@pytest.mark.parametrize(
    "column",
    [
        ["[0, 2.5]", ""],
        ["[0.  2.5]", None],
        ["0|2,5", "NA"],
        [[0, 2.5], None],
        pa.ExtensionArray.from_storage(
            pa.fixed_shape_tensor(pa.float32(), [2]), pa.array([[0, 2.5], None], pa.list_(pa.float32(), 2))
        ),
    ],
)
def test_vectors(column):
    assert lists(column, "vectors") == [[0, 2.5], []]


def test_dense_and_sparse_vectors_of_spark():
    cells = [(0, 3, [2], [5.0]), (1, None, None, [1.0, 2.0, 3.0]), None, (0, 3, [], [])]
    fields = {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
    assert lists(pa.array(cells, pa.struct(fields)), "vectors") == [[0, 0, 5], [1, 2, 3], [], [0, 0, 0]]


def test_a_map_is_refused_as_ids_and_skipped_by_selection():
    maps = chunk(pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())))
    for cast in (maps.ids, maps.id_lists, maps.vectors, maps.numbers):
        with pytest.raises(InputError, match="is not a single value"):
            cast("x")
    assert maps.inferred("x", False).kind == "nested"


@pytest.mark.parametrize(
    ("cell", "expected"),
    [("['90s, New York, '80s]", ["'90s", "New York", "'80s"]), ('{a,"New York",b c}', ["a", "New York", "b c"])],
)
def test_a_quote_in_one_item_splits_no_other(cell, expected):
    assert chunk([cell]).id_lists("x").items.to_pylist() == expected


def test_one_cell_with_carets_is_enough_to_ask_for_the_separator():
    with pytest.raises(InputError, match="list_separator"):
        chunk(["1"] * 20 + ["4^5^6"]).id_lists("x")
