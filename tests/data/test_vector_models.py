import numpy as np
import pytest

from hetero_mmoe.data.prepare.newer_tables import newer_tables
from hetero_mmoe.errors import InputError
from tests.logs import prepared, shown, write_csv

FIRST, OTHER = np.random.default_rng(0).normal(size=(2, 20, 16))


def offer(folder, column, vectors):
    """Trains on the first model's vectors, and then offers these, in another order and with a key and a gap more."""
    items = {"item": range(20), column: [str(row.tolist()) for row in FIRST]}
    keys = {"tables": [{"path": "items.csv", "key": "item"}], "features": {column: "vector"}}
    store = prepared(folder, {"shown": shown(item=range(20)), "items": items}, **keys)
    today = {"item": range(20, -1, -1), column: ["", *(str(row.tolist()) for row in vectors[::-1])]}
    return newer_tables(store, {"items": write_csv(folder / "today.csv", today)})


def test_another_text_models_vectors_are_refused_in_a_newer_table(tmp_path):
    with pytest.raises(InputError, match="other 'menu_vector' than the model's copy, for 20 of 20 keys"):
        offer(tmp_path, "menu_vector", OTHER)


@pytest.mark.parametrize(
    ("column", "vectors"),
    [("menu_vector", np.r_[FIRST[:5], OTHER[5:]]), ("menu_vector", FIRST + OTHER / 5), ("sales_by_hour", OTHER)],
    ids=["most texts are new", "all are edited a little", "it is not from embed"],
)
def test_vectors_may_change_otherwise(tmp_path, column, vectors):
    assert "21 keys: 1 are new" in offer(tmp_path, column, vectors).notices[-1]
