"""Which changes to a side table are losses."""

import pytest

from hetero_mmoe import datasets
from hetero_mmoe.data.prepare.newer_tables import newer_tables
from hetero_mmoe.data.prepare.table_losses import count_contents, describe_losses
from tests.logs import describe, shown, write_csv


def items(keys=range(100), **changes):
    rows = len(keys)
    columns = {"city": ["Rome"] * rows, "stars": [0] * rows, "badge": ["new"] * 3 + [""] * (rows - 3)}
    return {"item": list(keys)} | columns | changes


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    features = {"item": "id", "city": "id", "stars": "number", "badge": "id"}
    files = {"shown": shown(), "items": items()}
    folder = tmp_path_factory.mktemp("losses")
    return datasets.load(str(describe(folder, files, features=features, tables=[{"path": "items.csv", "key": "item"}])))


@pytest.mark.parametrize(
    ("table", "losses"),
    [
        (items(range(10, 110), city=[""] * 10 + ["Oslo"] * 90), []),
        (items(range(500)), []),
        (items(range(11, 111)), ["has lost 11 of 100 keys"]),
        (items(range(50)), ["has 50 rows, down from 100", "has lost 50 of 100 keys"]),
        (items(city=[""] * 11 + ["Oslo"] * 89), ["has 'city' in 89 of 100 rows, down from 100 of 100"]),
        (items(range(200), stars=[1, ""] * 100), ["has 'stars' in 100 of 200 rows, down from 100 of 100"]),
        (items(badge=[""] * 100), ["has 'badge' in 0 of 100 rows, down from 3 of 100"]),
    ],
)
def test_rows_keys_and_cells_are_counted(store, tmp_path, table, losses):
    newer = newer_tables(store, {"items": write_csv(tmp_path / "today.csv", table)})
    before, now = (count_contents(store.description, 0, sides[0]) for sides in (store.sides, newer.sides))
    assert describe_losses(before, now) == losses
    assert newer.notices[1:] == [f"The newer items {loss}. Is it whole?" for loss in losses if "'" in loss]
