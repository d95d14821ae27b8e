"""Made-up logs that each hold one thing for a ranker to learn. Each fills a folder and returns its description."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from jaxtyping import Float
from scipy.special import expit

_START, _HOUR = 1_700_000_000, 3600


def users_by_items(folder: Path, users: int = 2000, items: int = 1000, rows: int = 200_000) -> dict[str, Any]:
    """Who likes what: the logit is 1.5 u·v, for 4 standard normal factors of each user and of each item."""
    random = np.random.default_rng(0)
    tastes, traits = random.normal(size=(users, 4)), random.normal(size=(items, 4))
    user, item = random.integers(users, size=rows), random.integers(items, size=rows)
    chance = expit(1.5 * (tastes[user] * traits[item]).sum(axis=1))
    described = _write_impressions(folder, {"user": user, "item": item}, chance, random)
    return described | {"user": "user", "item": "item", "features": {"user": "id", "item": "id"}}


def many_ids(folder: Path, items: int = 1_000_000, rows: int = 2_000_000) -> dict[str, Any]:
    """Writes a log whose items each have a rate of 10% or 90%. At the default size, about 864,000 are drawn."""
    random = np.random.default_rng(0)
    rates, item = random.choice([0.1, 0.9], items), random.integers(items, size=rows)
    return _write_impressions(folder, {"item": item}, rates[item], random) | {"features": {"item": "id"}}


def old_repeats(folder: Path, users: int = 200, events: int = 400, rows: int = 6000) -> dict[str, Any]:
    """A user clicks 90% of the items that were among the first quarter of their purchases, and 10% of new ones."""
    random = np.random.default_rng(0)
    bought = random.integers(2**40, size=(users, events))
    buyer, turn = np.indices(bought.shape).reshape(2, -1)
    purchases = {"user": buyer, "time": _START + _HOUR * turn, "item": bought.ravel()}
    pq.write_table(pa.table(purchases), folder / "events.parquet")
    user, is_repeat = random.integers(users, size=rows), random.random(rows) < 0.5
    old, new = bought[user, random.integers(events // 4, size=rows)], random.integers(2**40, size=rows)
    shown = {"user": user, "time": _START + _HOUR * events + np.arange(rows), "item": np.where(is_repeat, old, new)}
    described = _write_impressions(folder, shown, np.where(is_repeat, 0.9, 0.1), random)
    history = {"events": "events.parquet"}
    return described | {"user": "user", "time": "time", "features": {"item": "id"}, "history": history}


def _write_impressions(
    folder: Path, columns: dict[str, np.ndarray], chance: Float[np.ndarray, " rows"], random: np.random.Generator
) -> dict[str, Any]:
    outcomes = {"clicked": random.random(len(chance)) < chance, "chance": chance}
    pq.write_table(pa.table(columns | outcomes), folder / "impressions.parquet")
    return {"impressions": "impressions.parquet", "tasks": {"click": {"label": "clicked", "truth": "chance"}}}


GENERATORS: dict[str, Callable[[Path], dict[str, Any]]] = {
    "users_by_items": users_by_items,
    "many_ids": many_ids,
    "old_repeats": old_repeats,
}
