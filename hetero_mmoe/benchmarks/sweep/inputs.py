"""The made-up files that the sweep's commands read. Each function fills a new folder."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import yaml
from scipy.special import expit

from hetero_mmoe.config import SimulatorConfig
from hetero_mmoe.datasets import simulated

_START = 1_700_000_000
_DAY = 86_400
_EVENTS_OF_A_USER = 50
_MOST_HELD_OUT_EVENTS = 1000  # in each split
_RECOMMENDED_USERS = 1000
_EXPERIMENT = """\
def get_config():
    variants = {"the mix": {}, "only MLPs": {"model.experts": "mlp,mlp,mlp"}}
    return {"base": {"model.encoder": "none", "train.epochs": 2}, "variants": variants}
"""


def write_wide_log(folder: Path) -> None:
    """Has 60 numbers, 40 small and 20 large id fields, and 10 tasks."""
    rows = 5000
    random = np.random.default_rng(0)
    columns: dict[str, Any] = {f"number_{i}": random.normal(size=rows) for i in range(60)}
    columns |= {f"small_{i}": random.integers(5 + 4 * i, size=rows) for i in range(40)}
    columns |= {f"large_{i}": random.integers(500 + 100 * i, size=rows) for i in range(20)}
    labels = {f"task_{i}": 1 * (random.random(rows) < 0.3) for i in range(10)}
    pq.write_table(pa.table(columns | labels), folder / "impressions.parquet")
    features = {name: "number" if name.startswith("number") else "id" for name in columns}
    tasks = {name: {"label": name} for name in labels}
    _write_yaml(folder / "dataset.yaml", {"impressions": "impressions.parquet", "features": features, "tasks": tasks})


def write_experiment(folder: Path) -> None:
    """The README's log and experiment."""
    simulated.write(SimulatorConfig(), folder, "csv")
    (folder / "idea.py").write_text(_EXPERIMENT)


def write_ad_log(folder: Path, users: int) -> None:
    """The simulator's log, in which one user has half of the events. Its last tenth is kept apart, as `later`."""
    description = yaml.safe_load(simulated.write(SimulatorConfig(seed=1, users=users), folder, "parquet").read_text())

    events = pq.read_table(folder / "events.parquet")
    crowded = pc.if_else(np.arange(len(events)) < len(events) // 2, events["user_id"][0], events["user_id"])
    events = events.set_column(events.schema.get_field_index("user_id"), "user_id", crowded)
    impressions = pq.read_table(folder / "impressions.parquet")
    cut = np.quantile(impressions["time_ms"], 0.9)
    for name, table in {"events": events, "impressions": impressions}.items():
        is_later = table["time_ms"].to_numpy() > cut
        pq.write_table(table.filter(~is_later), folder / f"{name}.parquet")
        pq.write_table(table.filter(is_later), folder / f"later_{name}.parquet")

    history = description["history"] | {"events": "later_events.parquet"}
    _write_yaml(folder / "later.yaml", description | {"impressions": "later_impressions.parquet", "history": history})


def write_event_log(folder: Path, items: int) -> None:
    """Has an event for each item, and as many again that favour the first items."""
    random = np.random.default_rng(0)
    item = np.r_[np.arange(items), (items * random.random(items) ** 3).astype(int)]
    user = random.integers(len(item) // _EVENTS_OF_A_USER, size=len(item))
    time = _START + random.integers(30 * _DAY, size=len(item))
    pq.write_table(pa.table({"user": user, "time": time, "item": item}), folder / "events.parquet")
    pq.write_table(pa.table({"item": item[:items], "brand": item[:items] % 5000}), folder / "items.parquet")
    pq.write_table(pa.table({"user": np.unique(user)[:_RECOMMENDED_USERS]}), folder / "users.parquet")
    held_out = min(0.1, _MOST_HELD_OUT_EVENTS / len(item))
    description = {
        "user": "user",
        "time": "time",
        "item": "item",
        "tables": [{"path": "items.parquet", "key": "item"}],
        "features": {"brand": "id"},
        "history": {"events": "events.parquet"},
        "tasks": {"next": {"kind": "next_item"}},
        "split": {"valid": held_out, "test": held_out},
    }
    _write_yaml(folder / "dataset.yaml", description)


def write_customers(folder: Path, rows: int, noise_columns: int) -> None:
    """Has 20 amounts of money, 50 counts, 50 categories, and the noise. 24 columns matter."""
    random = np.random.default_rng(0)
    x = random.normal(size=(70, rows))
    levels = random.integers(12, size=(50, rows))
    logits = -3 + np.linspace(0.6, 0.1, 18) @ x[:18] + 0.4 * x[18] * x[19] + 0.3 * x[20] ** 2
    logits += 0.5 * (levels[:3] < 3).sum(axis=0)

    columns: dict[str, Any] = {"id": [f"C{i:06}" for i in range(rows)]}
    columns |= {f"amount_{i}": [f"${y:,.2f}" for y in 900 * np.exp(x[i])] for i in range(0, 40, 2)}
    columns |= {f"count_{i}": (30 * np.exp(x[i] / 2)).astype(int) for i in [*range(1, 40, 2), *range(40, 70)]}
    columns |= {f"kind_{i}": np.array(list("abcdefghijkl"))[codes] for i, codes in enumerate(levels)}
    columns |= {f"survey_{i}": random.normal(size=rows).round(2) for i in range(noise_columns)}
    columns["churned"] = 1 * (random.random(rows) < expit(logits))
    pyarrow.csv.write_csv(pa.table(columns), folder / "customers.csv")
    pipeline = {"table": "customers.csv", "id": "id", "targets": {"churn": {"label": "churned"}}}
    _write_yaml(folder / "pipeline.yaml", pipeline)


def write_orders(folder: Path, orders: int) -> None:
    """Two years, with ten orders for a customer on average."""
    random = np.random.default_rng(0)
    people = orders // 10
    first_day = random.uniform(0, 700, people)
    days_active = np.minimum(random.exponential(500, people), 730 - first_day)
    pace = days_active * random.lognormal(0, 0.7, people)
    person = random.choice(people, orders, p=pace / pace.sum())
    seconds = (_DAY * (first_day[person] + days_active[person] * random.random(orders))).astype(int)
    order = np.argsort(seconds)
    columns = {
        "order_id": np.arange(orders) + 10**8,
        "customer_id": pa.array([f"c{i:07}" for i in range(people)]).take(person[order]),
        "ordered_at": np.datetime64("2023-01-01T00:00:00") + seconds[order],
        "category": pa.array([f"category {i}" for i in range(20)]).take(random.zipf(1.5, orders) % 20),
        "channel": pa.array(["app", "web", "store"]).take(random.integers(3, size=orders)),
        "amount": random.lognormal(3, 0.6, orders).round(2),
    }
    pyarrow.csv.write_csv(pa.table(columns), folder / "orders.csv")
    pipeline = {"events": "orders.csv", "id": "customer_id", "time": "ordered_at", "horizon": "90d"}
    _write_yaml(folder / "pipeline.yaml", pipeline | {"targets": {"churn": {"event": "none"}}})


def write_texts(folder: Path) -> None:
    """Menus of 5 to 60 words: a hundred in one file, and 5,000 in another."""
    random = np.random.default_rng(0)
    words = ["spicy", "grilled", "chicken", "with", "rice", "and", "fresh", "salad", "lemon", "soup", "bread", "tea"]
    for name, count in {"few": 100, "many": 5000}.items():
        menus = [" ".join(random.choice(words, length)) for length in random.integers(5, 61, count)]
        pyarrow.csv.write_csv(pa.table({"store": np.arange(count), "menu": menus}), folder / f"{name}.csv")


def _write_yaml(path: Path, content: dict[str, Any]) -> None:
    path.write_text(yaml.safe_dump(content, sort_keys=False))
