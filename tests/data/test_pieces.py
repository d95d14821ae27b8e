import numpy as np
import pytest

from hetero_mmoe.data.arrays import ArrayFolder
from hetero_mmoe.data.prepare.pieces import PieceWriter, join_pieces

ROWS = np.arange(40, dtype=np.float32).reshape(20, 2)


@pytest.fixture
def store(tmp_path):
    (tmp_path / "store").mkdir()
    store = ArrayFolder(tmp_path / "store")
    store.append("t", {"x": ROWS[:1]})
    return store


def write(store, *ranges):
    writer = PieceWriter(store, store.path.parent, ranges)
    for some in np.array_split(np.concatenate([ROWS[rows] for rows in ranges]), 3):
        writer.append("t", {"x": some})
    return writer.pieces()


def test_no_two_writers_share_a_file_and_any_task_may_run_twice(store):
    abandoned = write(store, range(1, 4), range(9, 15))
    pieces = write(store, range(4, 9), range(9, 9), range(15, 20)) + write(store, range(1, 4), range(9, 15))
    assert len({piece.path for piece in abandoned + pieces}) == 6
    np.testing.assert_array_equal(store.read("t")["x"], ROWS[:1])
    for _ in range(2):
        index = {"t": {"x": join_pieces(store, pieces)}}
        np.testing.assert_array_equal(ArrayFolder(store.path, index).read("t")["x"], ROWS)


@pytest.mark.parametrize("damage", [lambda data: bytes(8) + data[8:], lambda data: data[:-8]])
def test_a_piece_that_the_disk_has_damaged_is_never_joined(store, damage):
    pieces = write(store, range(1, 9)) + write(store, range(9, 20))
    pieces[1].path.write_bytes(damage(pieces[1].path.read_bytes()))
    with pytest.raises(OSError, match="does not hold what was written"):
        join_pieces(store, pieces)
    np.testing.assert_array_equal(store.read("t")["x"], ROWS[:1])
