"""Cells that pass for quantities and are none: totals, compact dates, padded codes and class codes."""

import itertools

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from hetero_mmoe.cli.main import main
from hetero_mmoe.selection import MRMR, inputs, select
from hetero_mmoe.tables.chunk import Chunk


@pytest.fixture
def table():
    random = np.random.default_rng(0)
    visits = random.poisson(5, 300)
    columns = {"name": [f"n{i}" for i in range(300)], "spend": random.gamma(2, 50, 300).round(2), "visits": visits}
    return pd.DataFrame(columns | {"age": random.integers(18, 80, 300), "y": 1 * (visits > random.normal(6, 2, 300))})


def with_totals(table, caption="Total"):
    sums = table.select_dtypes("number").sum().to_frame().T
    return pd.concat([table, sums.assign(name=caption)], ignore_index=True)


def summary(table, caption, statistic="sum", factor=1):
    return (table.select_dtypes("number").agg([statistic]) * factor).assign(name=caption)[table.columns]


def footer(table, *statistics):
    return pd.concat([table, *(summary(table, name.title(), name) for name in statistics)])


def groups(table, *ends):
    return [table[start:end] for start, end in itertools.pairwise([0, *ends, len(table)])]


def roll_up(table):
    regions = [
        pd.concat([*(with_totals(group, None) for group in groups(region, 1, 30)), summary(region, None)])
        for region in groups(table, 120)
    ]
    return pd.concat([*regions, summary(table, None)])


MORE_VARIANTS = {
    "a block of statistics": lambda table: footer(table, "sum", "mean", "max", "count"),
    "the sum last": lambda table: footer(table, "min", "max", "median", "sum"),
    "no sum": lambda table: footer(table, "max", "mean"),
    "both ends": lambda table: pd.concat([summary(table, None), with_totals(table, None)]),
    "both ends, captioned": lambda table: pd.concat([summary(table, "Total"), with_totals(table)]),
    "more than the sum": lambda table: pd.concat([table, summary(table, "Total customers", factor=1.3)]),
    "two levels with no caption": roll_up,
    "subtotals above": lambda table: pd.concat(
        part for group in groups(table, 80, 200) for part in (summary(group, "Total North"), group)
    ),
    "subtotals named after their groups": lambda table: pd.concat(
        with_totals(group, "North") for group in groups(table, 80, 200)
    ),
    "subtotals and a footer": lambda table: pd.concat(
        [*map(with_totals, groups(table, 80)), footer(table, "sum", "mean", "max")[300:]]
    ),
}
VARIANTS = {
    "last": with_totals,
    "no caption": lambda table: with_totals(table, None),
    "first": lambda table: with_totals(table, "Gesamt").iloc[np.r_[300, :300]],
    "shuffled": lambda table: with_totals(table).sample(frac=1, random_state=0),
    "means": lambda table: pd.concat([table, pd.DataFrame([{"name": "Grand Total", "spend": 99.5, "y": 0.4}])]),
    "subtotals": lambda table: pd.concat(with_totals(table[i : i + 100], f"{i} Total") for i in (0, 100, 200)),
}


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_rows_of_totals_are_left_out(table, variant, suffix, tmp_path):
    path = tmp_path / f"t.{suffix}"
    getattr(VARIANTS[variant](table), f"to_{suffix.replace('xlsx', 'excel')}")(path, index=False)
    found = select(path, "y", 3, exclude="name")
    assert found.rows == 300 and found.relevance == pytest.approx(select(table, "y", 3).relevance)
    assert ["of totals" in notice for notice in found.notices] == [True]


@pytest.mark.parametrize("variant", MORE_VARIANTS)
def test_blocks_and_levels_of_totals_are_left_out(table, variant, tmp_path):
    MORE_VARIANTS[variant](table).to_csv(tmp_path / "t.csv", index=False)
    found = select(tmp_path / "t.csv", "y", 3)
    assert found.rows == 300 and found.relevance == pytest.approx(select(table, "y", 3).relevance)


@pytest.mark.parametrize("variant", [None, "last", "subtotals", "a block of statistics", "two levels with no caption"])
@pytest.mark.parametrize("name", ["Total", "Total Wine", None])
def test_a_firm_called_total_stays(table, name, variant):
    table.loc[[0, 150, 299], "name"] = name
    assert select((VARIANTS | MORE_VARIANTS).get(variant, pd.DataFrame)(table), "y", 1).rows == 300


def test_subtotals_are_found_in_groups_that_blocks_cut(table, monkeypatch):
    monkeypatch.setattr(inputs, "_BLOCK_CELLS", 700)
    assert select(pd.concat(map(with_totals, groups(table, *range(20, 300, 20)))), "y", 1).rows == 300


def test_the_transformer_leaves_totals_out_of_a_matrix_in_several_blocks(table, monkeypatch):
    monkeypatch.setattr(inputs, "_BLOCK_CELLS", 400)
    matrix = with_totals(table).drop(columns="name").to_numpy(float)
    with pytest.warns(UserWarning, match="Row 301 is a row of totals"):
        assert MRMR(1).fit(matrix[:, :3], matrix[:, 3]).selected_ == [1]


def test_a_category_called_total_and_a_large_customer_stay(table):
    table["name"] = ["Partial", "None", "Total"] * 100
    table.loc[299, "spend"] = 1e6
    assert select(table, "y", 1).rows == 300


def infer(cells, name="x"):
    return Chunk({name: pa.array(cells)}, "t.csv", storage="text").inferred(name, False)


@pytest.mark.parametrize(
    "cells",
    [
        ["20240426", None, "19991231"],
        [20240426, 0, 19991231],
        [20240426.0, np.nan, 19991231.0],
        ["20240426.0", "-", "19991231.0"],
        ["20,240,426", None, "1.9991231E+07"],
        ["20240426", "00000000", "19991231"],
        [20240426000000.0, None, 19991231000000.0],
        ["20240426T000000", None, "19991231T000000Z"],
        ["20240426T020000+0200", None, "19991231 00:00:00"],
    ],
)
def test_compact_dates_are_dates(cells):
    found = infer(cells)
    assert found.kind == "times"
    np.testing.assert_array_equal(found.values, infer(["2024-04-26", None, "1999-12-31"]).values)


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (["08999", "87551"], "categories"),
        (["08999", "87551", "unknown", "10115-1234", *map(str, range(20000, 20020))], "categories"),
        (["01234", *map(str, range(10000, 10500))], "categories"),
        (["05", *map(str, range(500))], "numbers"),
        (["0", "10", "0.5"], "numbers"),
        (["007.50", "012.25"], "numbers"),
        ([20240426, 20241377, 19500000], "numbers"),
    ],
)
def test_padded_postcodes_are_categories_and_other_numbers_stay_numbers(cells, kind):
    assert infer(cells, "zip").kind == kind


def test_codes_are_categories_in_files_that_have_no_leading_zero(tmp_path):
    for name, codes in {"a": ["10115", "80331"], "b": ["01067", "10115"]}.items():
        pd.DataFrame({"code": codes * 20, "y": [code == "10115" for code in codes] * 20}).to_csv(
            tmp_path / f"{name}.csv", index=False
        )
    reading, leak = select(tmp_path, "y", 1).notices
    assert "is read as categories" in reading and "almost perfectly" in leak


@pytest.mark.parametrize("shape", ["codes", "codes of a category", "a line", "a curve", "noise"])
def test_many_whole_numbers_are_classes_where_the_columns_show_it(shape, tmp_path, capsys):
    random = np.random.default_rng(0)
    codes = np.arange(1, 27).repeat(30)
    means = {"codes": 2 * random.normal(size=27)[codes], "a line": codes / 5, "a curve": (codes / 12) ** 2}
    table = pd.DataFrame(random.normal(size=(780, 4)), columns=["a", "b", "c", "signal"]).assign(y=codes)
    table["signal"] += means.get(shape, 0)
    if shape == "codes of a category":
        table["signal"] = np.where(table.signal > 1, "other", random.choice(list("pqrs"), 27)[codes])
    table.to_csv(tmp_path / "t.csv", index=False)
    command = ["select", f"--input={tmp_path}/t.csv", "--target=y", "--k=1", f"--output={tmp_path}/s.json"]
    main(command)
    said = capsys.readouterr().out
    assert ("The target is read as 26 classes." in said) == shape.startswith("codes")
    assert "1  signal" in said or shape == "noise"
    main([*command, said.partition("(--")[2].partition(")")[0].join(["--", ""])])  # the notice's advice
    assert ("The target is read as continuous." in capsys.readouterr().out) == shape.startswith("codes")


@pytest.mark.parametrize("marks", [1, 2])
def test_a_quantity_stays_one_though_columns_mark_its_round_values(marks):
    random = np.random.default_rng(0)
    age = random.integers(18, 80, 3000)
    table = {f"round {i}": (age % (5 * i) == 0) & (random.random(3000) < 0.8) for i in range(1, marks + 1)}
    table["income"] = age + random.normal(0, 15, 3000)
    assert select(table, age, 1).target == "The target is read as continuous."


def test_codes_stay_classes_in_a_sorted_table_with_row_numbers():
    random = np.random.default_rng(0)
    codes = np.arange(26).repeat(30)
    table = {"row": np.arange(780), "signal": random.normal(2 * random.normal(size=26)[codes])}
    assert select(table, codes, 1).target == "The target is read as 26 classes."
