"""Tables of different people who look alike. They lose no row, and none of their columns is taken for a person."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from hetero_mmoe.campaign.equal_rows import count_repeats
from hetero_mmoe.campaign.study import read_and_split
from tests.campaign.test_people_and_copies import draw_people, load, oversample, split

ROWS = 3000
SPLITS = [{}, {"id": "ref"}, {"split": {"time": "day"}}, {"id": "ref", "split": {"group": "branch"}}]


def draw_customers(random, dormant_rate, levels):
    """A quarter of them are dormant, and differ only in some coarse columns."""
    is_dormant = random.random(ROWS) < 0.25
    table = pd.DataFrame({f"c{i}": random.integers(count, size=ROWS) for i, count in enumerate(levels)})
    table["fee"] = table.c0 * 1.5
    table["spend"] = np.where(is_dormant, 0, random.gamma(2, 50, ROWS).round(2))
    table["visits"] = np.where(is_dormant, 0, random.poisson(9, ROWS))
    return table.assign(y=1 * (random.random(ROWS) < np.where(is_dormant, dormant_rate, 0.03)))


def split_with(folder, random, table, keys):
    """Adds the columns that the keys name."""
    if "id" in keys:
        table = table.assign(ref=[f"r{i}" for i in table.index])
    if "time" in keys.get("split", ()):
        table = table.assign(day=np.datetime64("2024-01-01") + random.integers(8, size=len(table)))
    if "group" in keys.get("split", ()):
        table = table.assign(branch=random.integers(100, size=len(table)))
    return split(folder, table, **keys)


@pytest.mark.parametrize("keys", SPLITS)
@pytest.mark.parametrize(
    ("dormant_rate", "levels"), [(0.6, (3, 8, 10)), (1.0, (3, 8, 10)), (0.9, (30, 25)), (1.0, (300,))]
)
def test_dormant_customers_all_stay(dormant_rate, levels, keys, tmp_path):
    random = np.random.default_rng(0)
    rows = split_with(tmp_path, random, draw_customers(random, dormant_rate, levels), keys)
    assert (rows.part >= 0).all()
    assert not any("Warning" in notice or "one person" in notice for notice in rows.notices)


def test_the_equal_months_of_dormant_customers_all_stay(tmp_path):
    random = np.random.default_rng(0)
    people = draw_people(600)
    is_dormant = people.index < 200
    people["y"] = 1 * (random.random(600) < np.where(is_dormant, 0.8, 0.02))
    table = pd.concat([people.assign(calls=np.where(is_dormant, 0, random.integers(999, size=600))) for _ in range(4)])
    assert (split(tmp_path, table, id="who").part >= 0).all()


def test_rows_that_differ_in_an_excluded_id_all_stay(tmp_path):
    table = oversample(draw_people(800, 0.1)).assign(who=lambda rows: [f"r{i}" for i in rows.index])
    rows = split(tmp_path, table, exclude="who")
    assert (rows.part >= 0).all() and len(np.unique(rows.clusters)) == 800


@pytest.mark.parametrize("levels", [(3, 8, 10), (2,) * 10, (60, 70), (500,)])
def test_chance_explains_the_equal_rows_of_coarse_columns_but_no_copies(levels):
    random = np.random.default_rng(0)
    cells = np.stack([random.binomial(count - 1, 0.3, 1000) for count in levels]) * 1.0
    assert not count_repeats(cells).are_copies
    rich = np.vstack([cells, random.random((2, 1000))])
    assert count_repeats(np.hstack([rich, rich[:, :100]])).are_copies


@pytest.mark.parametrize(
    ("count", "keys"), [(25, {}), (25, {"id": "who"}), (200, {"id": "who"}), (25, {"exclude": "employee_id"})]
)
def test_sales_reps_are_not_the_customers_even_if_the_table_is_sorted_by_label(count, keys, tmp_path):
    random = np.random.default_rng(0)
    reps = random.integers(count, size=ROWS)
    labels = 1 * (random.random(ROWS) < expit(random.normal(-1, 1, count)[reps]))
    table = draw_people(ROWS).assign(y=labels, employee_id=reps).sort_values("y")
    loaded, rows = read_and_split(load(tmp_path, table, **keys))
    assert len(np.unique(rows.clusters)) > ROWS - 5 and not loaded.training.left_out


@pytest.mark.parametrize(("count", "keys"), [(80, {}), (200, {"id": "who"}), (200, {"keep": "zone"})])
def test_zones_with_very_different_rates_are_no_people(count, keys, tmp_path):
    random = np.random.default_rng(0)
    zones = random.integers(count, size=ROWS)
    labels = 1 * (random.random(ROWS) < np.where(random.random(count) < 0.2, 0.93, 0.02)[zones])
    table = draw_people(ROWS).assign(y=labels, zone=[f"Z{i}" for i in zones])
    assert len(np.unique(split(tmp_path, table, **keys).clusters)) > ROWS - 5


def test_excluded_outcomes_and_scores_are_no_people(tmp_path):
    random = np.random.default_rng(0)
    score = random.integers(300, size=ROWS)
    table = draw_people(ROWS).assign(y=1 * (random.random(ROWS) < expit((score - 200) / 10)), out_score=score)
    table["out_share"] = score / 300
    table["out_day"] = np.datetime64("2024-01-01") + score
    table["out_reason"] = np.where(table.y, [f"r{i}" for i in random.integers(80, size=ROWS)], "none")
    assert len(np.unique(split(tmp_path, table, exclude="out_*").clusters)) > ROWS - 5


def test_excluded_columns_need_not_be_readable(tmp_path):
    table = draw_people(300).assign(tags=[[1, 2]] * 300, photo=[bytes([255, i % 256]) for i in range(300)])
    table.assign(meta=[{"a": [{"b": i}]} for i in range(300)]).to_parquet(tmp_path / "t.parquet")
    campaign = load(tmp_path, table, exclude=["tags", "photo", "meta"], table="t.parquet")
    assert (read_and_split(campaign)[1].part >= 0).all()


@pytest.mark.parametrize("columns", [3, 6])
def test_a_sharp_rule_over_numbers_makes_no_near_copies(columns, tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(1000, columns))).add_prefix("x")
    assert not split(tmp_path, table.assign(y=1 * (table.x0 + table.x1 > 2))).notices
