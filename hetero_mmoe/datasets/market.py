"""The simulator's stores and users: their traits, both those that a log shows and those that it hides."""

import uuid

import numpy as np
import pyarrow as pa
from jaxtyping import Float, Int

from hetero_mmoe.config import SimulatorConfig

CUISINES = ("pizza", "burger", "taco", "wok", "sushi", "curry", "thai", "korean", "salad", "bakery", "grill", "greek")
MEAL_HOURS = (7, 11, 17, 21)  # each is the start of two hours
_TAGS = ("vegan", "halal", "family", "late_night", "deals", "organic")
_PLANS = ("none", "member")
_TASTES = 8
_CITY_KM, _ZONES_ACROSS = 12, 4
_DAYS_PER_OFFER = 28  # the mean time from the start of a store's offer to that of its next
_SHORTEST_OFFER, _LONGEST_OFFER = 2, 10  # days
_WEAKEST_OFFER, _STRONGEST_OFFER = 1.0, 2.0  # what it first adds to a click's logit
_OFFER_HALF_LIFE = 4  # days


class Market:
    def __init__(self, config: SimulatorConfig, random: np.random.Generator) -> None:
        count = config.stores
        self.ids = pa.array([str(uuid.UUID(bytes=random.bytes(16), version=4)) for _ in range(count)])
        self.cuisine = random.integers(len(CUISINES), size=count)
        vector = random.normal(size=(len(CUISINES), _TASTES))[self.cuisine] + 0.4 * random.normal(size=(count, _TASTES))
        self.vector = vector / np.linalg.norm(vector, axis=1, keepdims=True)
        self.price = (
            18 * random.lognormal(0, 0.2, len(CUISINES))[self.cuisine] * random.lognormal(0, 0.3, count)
        ).round(2)
        self.place = random.uniform(0, _CITY_KM, (count, 2))
        self.quality, self.service = random.normal(0, 0.4, (2, count))
        self.rating = np.clip(4.2 + 0.6 * self.quality + random.normal(0, 0.2, count), 1, 5).round(1)
        self.tags = random.random((count, len(_TAGS))) < 0.2
        self.popularity = random.permutation(1 / np.arange(5, count + 5))
        self.opens = np.where(np.arange(count) % 4 == 3, random.integers(config.days, size=count), 0)
        self.meal_fit = random.normal(0, 0.35, (len(CUISINES), len(MEAL_HOURS)))
        self.offers = Offers(config, random)

    def cross(
        self, plan: Int[np.ndarray, "visits 1"], stores: Int[np.ndarray, "visits stores"], meal: int
    ) -> Float[np.ndarray, "visits stores"]:
        """A product of three signs, so that no two of plan, price and meal say anything about it."""
        return (2.0 * plan - 1) * np.sign(self.price[stores] - np.median(self.price)) * (1 if meal in (0, 2) else -1)

    def table(self) -> pa.RecordBatch:
        return pa.record_batch(
            {
                "store_id": self.ids,
                "cuisine": pa.array(CUISINES).take(self.cuisine),
                "tags": pa.array([np.array(_TAGS)[row].tolist() for row in self.tags], pa.list_(pa.string())),
                "price": self.price,
                "rating": pa.array(self.rating, mask=self.opens > 0),  # a new store has none yet
                "store_zone": _zones(self.place),
                "menu_vector": pa.array(self.vector.round(4).tolist()),
            }
        )


class Offers:
    """The stores' discounts. No column shows them, and they begin by a Poisson process, so no calendar does either."""

    def __init__(self, config: SimulatorConfig, random: np.random.Generator) -> None:
        self._store_count = config.stores
        # Some begin before the log does, so that its first days have as many as any others.
        count = random.poisson(config.stores * (_LONGEST_OFFER + config.days) / _DAYS_PER_OFFER)
        self._start = np.sort(random.uniform(-_LONGEST_OFFER, config.days, count))
        self._store = random.integers(config.stores, size=count)
        self._length = random.uniform(_SHORTEST_OFFER, _LONGEST_OFFER, count)
        self._strength = random.uniform(_WEAKEST_OFFER, _STRONGEST_OFFER, count)

    def compute_appeal(self, day: float) -> Float[np.ndarray, " stores"]:
        """Returns what each store's offer adds to a click's logit. Of two at once, the better one counts."""
        recent = slice(*np.searchsorted(self._start, [day - _LONGEST_OFFER, day]))
        age = day - self._start[recent]
        faded = self._strength[recent] * 0.5 ** (age / _OFFER_HALF_LIFE)
        is_running = age < self._length[recent]
        appeal = np.zeros(self._store_count)
        np.maximum.at(appeal, self._store[recent][is_running], faded[is_running])
        return appeal


class Users:
    def __init__(self, first: int, count: int, random: np.random.Generator) -> None:
        self.ids = pa.array(np.arange(first + 1, first + count + 1))
        self.home = random.uniform(0, _CITY_KM, (count, 2))
        self.plan = random.integers(len(_PLANS), size=count)
        self.activity = random.lognormal(-1.7, 1.0, count)  # visits a day
        self.curiosity, self.resolve = random.normal(0, 0.3, (2, count))
        self.taste = random.normal(size=(count, _TASTES))
        self.ritual_day = random.integers(7, size=count)
        self.ritual_cuisine = random.integers(len(CUISINES), size=count)

    def drift(self, random: np.random.Generator) -> None:
        """Moves tastes on by a day. Their correlation with today's halves in 70 days."""
        self.taste = 0.99 * self.taste + np.sqrt(1 - 0.99**2) * random.normal(size=self.taste.shape)

    def table(self) -> pa.RecordBatch:
        plans = pa.array(_PLANS).take(self.plan)
        return pa.record_batch({"user_id": self.ids, "plan": plans, "user_zone": _zones(self.home)})


def _zones(places: Float[np.ndarray, "count 2"]) -> pa.Array:
    names = [f"{column}{row + 1}" for column in "ABCD" for row in range(_ZONES_ACROSS)]
    return pa.array(names).take((places * _ZONES_ACROSS / _CITY_KM).astype(int) @ [_ZONES_ACROSS, 1])
