"""`--table`: a newer copy of a side table. tests/next_item/test_next_item.py has its part in recommending."""

import numpy as np
import pytest

from hetero_mmoe import serving
from hetero_mmoe.cli.main import main
from tests.logs import START, read_csv, write_csv
from tests.runs import refusal
from tests.serving.shop import NO_PAST, numbers


def test_a_new_item_is_scored_by_its_attributes_in_predict_python_and_an_export(shop, counting, tmp_path):
    items, opened = read_csv(shop.folder / "items.csv"), {"item": "opened", "tags": "1|2|3|4|5", "photo": "3 -2 1"}
    table = write_csv(tmp_path / "today.csv", {name.upper(): [opened[name], *cells] for name, cells in items.items()})
    ads = {"user": ["zoe"] * 2, "time": [START] * 2, "item": ["opened", "5"], "price": [0.5] * 2}
    expected = numbers(counting[1].score(ads | {"tags": [opened["tags"], None], "photo": [opened["photo"], None]}))
    assert abs(numbers(counting[1].score(ads)) - expected)[0].max() > 1e-5

    flags = [f"--workdir={counting[0]}", f"--table=items={table}"]
    main(["predict", *flags, f"--input={write_csv(tmp_path / 'ads.csv', ads)}", f"--output={tmp_path}/scores.csv"])
    np.testing.assert_allclose(np.array([*read_csv(tmp_path / "scores.csv").values()], float).T, expected, atol=1e-6)
    main(["export", *flags, f"--output={tmp_path}/export"])
    for server in (serving.load(counting[0], {"items.csv": table}), serving.load(tmp_path / "export")):
        np.testing.assert_allclose(numbers(server.score(ads, **NO_PAST)), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("itemss", {}, "Did you mean 'items'"),
        ("items", {"photo": None}, "no column 'photo', which the model's copy of items has"),
        ("items", {"photo": ["1 2", "1 2"]}, "row 1, column 'photo'"),
        ("items", {"item": [1, 1]}, "is a repeated key"),
        ("", {}, "must be NAME=FILE"),
    ],
)
def test_a_table_that_does_not_fit_the_description_is_refused(shop, counting, tmp_path, capsys, name, changes, message):
    columns = {"item": [1, 2], "tags": ["1", ""], "photo": ["1 2 3", ""]} | changes
    table = write_csv(tmp_path / "today.csv", {key: cells for key, cells in columns.items() if cells})
    flags = [f"--input={shop.folder}/shown.csv", f"--output={tmp_path}/scores.csv", f"--table={name}={table}"]
    assert message in refusal(["predict", f"--workdir={counting[0]}", *flags], capsys)
