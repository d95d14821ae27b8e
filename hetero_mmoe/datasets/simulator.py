"""A food-delivery market, simulated meal by meal for many users at once. docs/datasets.md explains it."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from jaxtyping import Float, Int
from scipy.special import expit

from hetero_mmoe.config import SimulatorConfig
from hetero_mmoe.datasets.market import MEAL_HOURS, Market, Users
from hetero_mmoe.tables.times import SECOND, as_times

TIMEZONE = "America/Chicago"
_FIRST_MONDAY = np.datetime64("2024-01-08", "us").astype(np.int64)
_MINUTE, _HOUR, _DAY = 60 * SECOND, 3600 * SECOND, 86400 * SECOND
_MEAL_SHARES = (0.12, 0.30, 0.46, 0.12)
_ADS, _BROWSED, _REMEMBERED = 4, 12, 8
_USERS_AT_A_TIME = 10_000
_ACTIONS = ("click", "add_to_cart", "order")

Stores = Int[np.ndarray, "visits stores"]
Logits = Float[np.ndarray, "visits stores"]


def simulate(config: SimulatorConfig) -> Iterator[tuple[str, pa.RecordBatch]]:
    """Yields parts of the tables "stores", "users", "impressions" and "events"."""
    market = Market(config, np.random.default_rng([config.seed, 0]))
    yield "stores", market.table()
    for first in range(0, config.users, _USERS_AT_A_TIME):
        random = np.random.default_rng([config.seed, 1, first])
        users = Users(first, min(_USERS_AT_A_TIME, config.users - first), random)
        yield "users", users.table()
        life = _Life(config, market, users, random)
        for day in range(config.days):
            for meal in range(len(MEAL_HOURS)):
                life.live(day, meal)
            if day % 28 == 27 or day == config.days - 1:
                yield from life.drain()


class _Life:
    """What some users do, and the little that they remember of it."""

    def __init__(self, config: SimulatorConfig, market: Market, users: Users, random: np.random.Generator) -> None:
        self._config, self._market, self._users, self._random = config, market, users, random
        count = len(users.ids)
        self._last_cuisine = np.full((2, count), -1)  # of the last click, and of the last order
        self._last_time = np.zeros((2, count), np.int64)
        self._ordered = np.full((count, _REMEMBERED), -1)  # the latest stores, newest first
        self._parts: dict[str, list[pa.RecordBatch]] = {"impressions": [], "events": []}

    def drain(self) -> Iterator[tuple[str, pa.RecordBatch]]:
        for name, parts in self._parts.items():
            if parts:
                yield name, pa.concat_batches(parts)
                parts.clear()

    def live(self, day: int, meal: int) -> None:
        """Some users open the app. They see ads, all at one instant, and then browse by themselves."""
        random, users = self._random, self._users
        if meal == 0:
            users.drift(random)
        ritual = self._config.habit & (users.ritual_day == day % 7) & (meal == 2)
        who = np.flatnonzero(random.random(len(ritual)) < users.activity * _MEAL_SHARES[meal] + 0.4 * ritual)
        if not len(who):
            return
        local = _FIRST_MONDAY + day * _DAY + MEAL_HOURS[meal] * _HOUR + random.integers(7200, size=len(who)) * SECOND
        now = as_times(pa.array(local, pa.timestamp("us")), TIMEZONE, None).earliest

        ads = self._draw_stores(who, day, _ADS)
        browsed = self._draw_stores(who, day, _BROWSED)
        logits = self._logits(who, np.hstack([ads, browsed]), now, day, meal)
        p_click, p_order = (expit(task[:, :_ADS]) for task in logits)
        clicked = random.random(ads.shape) < p_click
        ordered = clicked & (random.random(ads.shape) < p_order)
        if day >= self._config.days // 2:  # the first half only builds up histories
            self._log_ads(who, ads, now, {"clicked": clicked, "ordered": ordered}, p_click, p_order)
        for slot in range(_ADS):
            at = clicked[:, slot]
            self._engage(who[at], ads[at, slot], now[at] + (1 + 4 * slot) * _MINUTE, ordered[at, slot])

        liking = 1.5 * logits[0][:, _ADS:] + random.gumbel(size=browsed.shape)
        second, first = np.take_along_axis(browsed, np.argsort(liking, axis=1)[:, -2:], axis=1).T
        at = random.random(len(who)) < 0.6
        self._engage(who[at], second[at], now[at] + 20 * _MINUTE, np.zeros(at.sum(), bool))
        hungry = ~ordered.any(axis=1) & (random.random(len(who)) < 0.45)
        self._engage(who, first, now + 25 * _MINUTE, hungry)

    def _draw_stores(self, who: Int[np.ndarray, " visits"], day: int, count: int) -> Stores:
        """Open stores by popularity, and now and then one that the user has ordered from."""
        random, shape = self._random, (len(who), count)
        popularity = self._market.popularity * (self._market.opens <= day)
        stores = random.choice(len(popularity), shape, p=popularity / popularity.sum())
        known = self._ordered[who[:, None], random.integers(_REMEMBERED, size=shape)]
        return np.where((known >= 0) & (random.random(shape) < 0.15), known, stores)

    def _logits(
        self, who: Int[np.ndarray, " visits"], stores: Stores, now: Int[np.ndarray, " visits"], day: int, meal: int
    ) -> tuple[Logits, Logits]:
        """Returns the logits of a click, and of an order given a click."""
        config, market, users, user = self._config, self._market, self._users, who[:, None]
        cuisine = market.cuisine[stores]
        appeal = market.quality[stores] + market.meal_fit[cuisine, meal] - 0.08 * self._distance(who, stores)
        if config.lasting_taste:
            appeal += 0.9 * (users.taste[user] * market.vector[stores]).sum(axis=-1)
        if config.recency:  # a click whets the appetite for a cuisine, and a later order stills it
            fresh = np.exp((self._last_time[:, user] - now[None, :, None]) / (5 * _DAY))
            craving, sated = (self._last_cuisine[:, user] == cuisine) * fresh
            appeal += np.where(sated > 0, -0.8 * sated, 1.6 * craving)
        if config.reordering:
            appeal += 1.2 * (self._ordered[user] == stores[..., None]).any(axis=-1)
        if config.habit:
            appeal += 2.0 * ((users.ritual_day[user] == day % 7) & (users.ritual_cuisine[user] == cuisine))
        if config.crosses:
            appeal += 0.5 * market.cross(users.plan[user], stores, meal)
        if config.offers:
            appeal += market.offers.compute_appeal(day + MEAL_HOURS[meal] / 24)[stores]
        curiosity, resolve = (config.temperament * trait[user] for trait in (users.curiosity, users.resolve))
        order = -1.7 + market.service[stores] + resolve - 0.5 * np.log(market.price[stores] / 18)
        return -2.85 + curiosity + appeal, order + (0.5 * appeal - 0.35 if config.task_correlation else 0)

    def _distance(self, who: Int[np.ndarray, " visits"], stores: Stores) -> Float[np.ndarray, "visits stores"]:
        return np.linalg.norm(self._users.home[who[:, None]] - self._market.place[stores], axis=-1).round(1)

    def _engage(self, who: np.ndarray, stores: np.ndarray, time: np.ndarray, orders: np.ndarray) -> None:
        """Adds the events of users who each click a store, and may fill a cart and order, a minute apart."""
        carts = orders | (self._random.random(len(who)) < 0.12)
        for action, at in enumerate([np.ones(len(who), bool), carts, orders]):
            columns = self._keys(who[at], stores[at], time[at] + action * _MINUTE)
            self._parts["events"].append(pa.record_batch(columns | {"action": pa.repeat(_ACTIONS[action], at.sum())}))
        for memory, at in enumerate([np.ones(len(who), bool), orders]):
            self._last_cuisine[memory, who[at]] = self._market.cuisine[stores[at]]
            self._last_time[memory, who[at]] = time[at]
        self._ordered[who[orders]] = np.column_stack([stores[orders], self._ordered[who[orders], :-1]])

    def _log_ads(
        self, who: np.ndarray, ads: Stores, now: np.ndarray, labels: dict[str, np.ndarray], *truths: Logits
    ) -> None:
        cells = {"distance_km": self._distance(who, ads)} | {name: x.astype(np.int8) for name, x in labels.items()}
        cells |= {"true_pctr": truths[0].astype(np.float32), "true_pcto": truths[1].astype(np.float32)}
        columns = self._keys(who.repeat(_ADS), ads.ravel(), now.repeat(_ADS))
        self._parts["impressions"].append(pa.record_batch(columns | {name: x.ravel() for name, x in cells.items()}))

    def _keys(self, who: np.ndarray, stores: np.ndarray, time: np.ndarray) -> dict[str, pa.Array]:
        return {
            "user_id": self._users.ids.take(who),
            "time_ms": time // 1000,
            "store_id": self._market.ids.take(stores),
        }
