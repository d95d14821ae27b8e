"""Over random logs and tables whose labels are coin flips, with mistakes mixed in, no run beats chance.

Each seed makes one mistake for sure, so that all are made, and each of the others with a chance of a quarter.
"""

import lightgbm
import numpy as np
import pandas as pd
import pytest
import yaml

from hetero_mmoe import datasets
from hetero_mmoe.cli.main import main
from hetero_mmoe.config import resolve
from hetero_mmoe.data.fitting import fit
from hetero_mmoe.errors import InputError
from hetero_mmoe.metrics import auc
from hetero_mmoe.studies.learners.lightgbm import design
from hetero_mmoe.warm_start.earlier import Earlier
from tests.campaign.pipelines import results
from tests.logs import START

OF_COLUMNS = ("filled in afterwards", "rate over all rows")
OF_TIMED_LOGS = ("rounded orders", "local events", *OF_COLUMNS)
OF_UNTIMED_LOGS = ("copies", "snapshots", "warm start on old rows", *OF_COLUMNS)
OF_TABLES = ("copies", "snapshots", "split by month", *OF_COLUMNS)
ROWS = 2000
TREES = {"objective": "binary", "learning_rate": 0.3, "num_leaves": 127, "min_data_in_leaf": 2, "max_bin": 1023}
TREES |= {"num_threads": 1, "verbose": -1}


def seeds_for(mistakes):
    quick = 2 * len(mistakes)
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, 100))]


def draw(seed, mistakes):
    random = np.random.default_rng(seed)
    return random, {mistakes[seed % len(mistakes)], *(name for name in mistakes if random.random() < 0.25)}


def draw_rows(random, mistakes, count=ROWS):
    """Returns rows whose label `y` is a coin flip, with the features' kinds."""
    rows = pd.DataFrame({"user": random.integers(count, size=count), "item": random.integers(count // 4, size=count)})
    rows["price"] = random.random(count).round(4)
    rows["y"] = 1 * (random.random(count) < random.choice([0.2, 0.5]))
    kinds = {"user": "id", "item": "id", "price": "number"}
    if "filled in afterwards" in mistakes:
        is_filled = (rows.y == 1) & (random.random(count) < random.uniform(0.5, 1.2))
        otherwise = random.choice([np.nan, 0])
        rows["tip"] = np.where(is_filled, random.integers(1, 6, count), otherwise)
        kinds["tip"] = str(random.choice(["number", "id"]))
    if "rate over all rows" in mistakes:
        rows["rate"] = rows.groupby("item").y.transform("mean").round(3)
        kinds["rate"] = "number"
    return rows, kinds


def oversample(random, rows):
    copies = rows[rows.y == 1].sample(frac=random.uniform(1, 4), replace=True, random_state=0)
    return pd.concat([rows, copies]).sample(frac=1, random_state=0)


def load_log(folder, rows, kinds, earlier=None, **keys):
    folder.mkdir(exist_ok=True)
    if "rate" in rows:
        rows[["item", "rate"]].drop_duplicates().to_csv(folder / "items.csv", index=False)
        keys["tables"] = [{"path": "items.csv", "key": "item"}]
    rows.drop(columns="rate", errors="ignore").to_csv(folder / "shown.csv", index=False)
    keys |= {"impressions": "shown.csv", "user": "user", "features": kinds, "tasks": {"click": {"label": "y"}}}
    (folder / "dataset.yaml").write_text(yaml.safe_dump(keys | {"split": {"valid": 0.1, "test": 0.3}}))
    return datasets.load(str(folder / "dataset.yaml"), earlier=earlier)


def assert_chance(found, positives, negatives):
    """The counts are those of the independent rows."""
    standard_error = ((positives + negatives + 1) / (12 * positives * negatives)) ** 0.5
    assert abs(found - 0.5) < 4 * standard_error


def assert_trees_find_nothing(store, learned=None):
    """Trees on all that a ranker reads stand in for it: they find a leak sooner, and need no compiling."""
    teacher = learned or store
    names = [field.name for field in fit(teacher).fields if field.name in teacher.description.features]

    def inputs(log):
        cells = [log.impressions[log.description.slot(name)] for name in names]
        counts = [design(log, resolve({}))[0]] if log.description.history else []
        return np.column_stack([*(x % 10**6 if x.dtype == np.uint64 else x for x in cells), *counts])

    training = teacher.rows("train")
    rows = lightgbm.Dataset(inputs(teacher)[training], teacher.impressions["labels"][training, 0], params=TREES)
    test = store.rows("test")
    labels = store.impressions["labels"][test, 0]
    found = auc(labels, lightgbm.train(TREES, rows, 30).predict(inputs(store)[test]), np.ones(len(labels)))
    _, distinct = np.unique(store.impressions[store.description.slot("price")][test], return_index=True)
    assert_chance(found, labels[distinct].sum(), (~labels[distinct]).sum())


@pytest.mark.parametrize("seed", seeds_for(OF_TIMED_LOGS))
def test_a_log_with_a_history(tmp_path, seed):
    random, mistakes = draw(seed, OF_TIMED_LOGS)
    rows, kinds = draw_rows(random, mistakes)
    unit = str(random.choice(["s", "ms"]))
    rows["time"] = pd.to_datetime(START + random.random(ROWS) * 30 * 86400, unit="s", utc=True).floor(unit)
    orders = rows[rows.y == 1][["user", "item", "time"]].assign(action="order")
    orders["time"] += pd.Timedelta(seconds=2)
    if "rounded orders" in mistakes:
        orders["time"] = orders.time.dt.floor(random.choice(["min", "15min", "h", "D"]))
    views = rows[["user", "item"]].sample(int(len(orders) / 0.03), replace=True, random_state=0)
    views["item"] = random.permutation(views.item)
    views["time"] = pd.to_datetime(START + random.random(len(views)) * 30 * 86400, unit="s", utc=True).floor(unit)
    events = pd.concat([orders, views.assign(action="view")]).sample(frac=1, random_state=0)
    keys = {"time": "time", "history": {"events": "events.parquet", "engagement": "action", "features": ["item"]}}
    if "local events" in mistakes:
        events["time"] = events.time.dt.tz_convert("America/Chicago").dt.tz_localize(None)
    events.to_parquet(tmp_path / "events.parquet")
    try:
        store = load_log(tmp_path, rows, kinds, **keys)
    except InputError as refusal:
        assert "local events" in mistakes and "`timezone: America/Chicago`" in str(refusal)
        store = load_log(tmp_path, rows, kinds, timezone="America/Chicago", **keys)
    assert_trees_find_nothing(store)


@pytest.mark.parametrize("seed", seeds_for(OF_UNTIMED_LOGS))
def test_a_log_with_no_time(tmp_path, seed):
    random, mistakes = draw(seed, OF_UNTIMED_LOGS)
    rows, kinds = draw_rows(random, mistakes)
    if "snapshots" in mistakes:
        rows["user"] = rows.index
        rows = pd.concat([rows.assign(balance=random.normal(size=ROWS).round(2)) for _ in range(3)])
        kinds["balance"] = "number"
    if "copies" in mistakes:
        rows = oversample(random, rows)
    if "warm start on old rows" not in mistakes:
        assert_trees_find_nothing(load_log(tmp_path, rows, kinds))
        return
    is_old = rows.index < 0.7 * ROWS
    monday = load_log(tmp_path / "monday", rows[is_old], kinds)
    features = tuple(name for name in kinds if name not in monday.description.left_out)
    earlier = Earlier(monday, f"model {seed}", has_learned=True, features=features)
    tuesday = load_log(tmp_path / "tuesday", pd.concat([rows[~is_old], rows[is_old]]), kinds, earlier)
    if set(features) & set(tuesday.description.left_out):
        return  # `train` refuses to go on from a model that reads a leak
    assert_trees_find_nothing(tuesday, learned=monday)


@pytest.mark.parametrize("seed", seeds_for(OF_TABLES))
def test_a_campaign(tmp_path, capsys, seed):
    random, mistakes = draw(seed, OF_TABLES)
    has_months = bool({"snapshots", "split by month"} & mistakes)
    people, _ = draw_rows(random, mistakes, 1200)
    people = people.drop(columns="user").rename(columns={"item": "postcode"})
    people["age"] = random.integers(18, 80, len(people))
    people["customer"] = [f"c{i}" for i in random.permutation(len(people))]
    table = people.drop(columns="customer")
    keys = {"table": "t.csv", "resamples": 0, "models": "random_forest", "targets": {"churn": {"label": "y"}}}
    if has_months:
        table = people.merge(pd.DataFrame({"month": [f"2024-0{i}-01" for i in range(1, 6)]}), "cross")
        table["balance"] = random.normal(size=len(table)).round(2)
    if "split by month" in mistakes:
        keys |= {"id": "customer", "split": {"time": "month"}}
    if "copies" in mistakes:
        table = oversample(random, table)
    table.to_csv(tmp_path / "t.csv", index=False)
    (tmp_path / "p.yaml").write_text(yaml.safe_dump(keys))
    try:
        main(["campaign", f"--pipeline={tmp_path}/p.yaml", f"--workdir={tmp_path}/w"])
    except SystemExit as refusal:
        assert refusal.code == 2 and "`" in capsys.readouterr().err  # it names a key
        return
    positives = people.y.sum()
    assert_chance(results(tmp_path)["test"]["auc"], 0.2 * positives, 0.2 * (len(people) - positives))
