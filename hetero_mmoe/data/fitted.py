"""What a model has learned from the data before its first step: its fields, and the statistics that scale them."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float32, UInt64

from hetero_mmoe.batch import Field
from hetero_mmoe.data.description import Description
from hetero_mmoe.data.store import Log
from hetero_mmoe.tasks import Task

DERIVED = {"@hour": "hour", "@weekday": "weekday", "@engagement": "engagement"}
NEXT_ITEM_SCORES = ("@next_item_log_probability", "@next_item_lift")
ITEM_COUNTS = "@item_counts"
COMPUTED = (*NEXT_ITEM_SCORES, ITEM_COUNTS)
"""The fields that no log stores, and no request brings. A stage works them out."""
DERIVED |= {name: name[1:] for name in COMPUTED}
NUMBER_BINS = 16  # in the lifelong counts
FAR_OUT = 1000  # of a vector, in typical distances from the centre


@dataclass(frozen=True)
class Fitted:
    fields: tuple[Field, ...]
    knots: dict[str, list[float]]  # number: values that map to equally spaced points of [0, 1]
    centres: dict[str, list[float]]  # vector: the mean
    scales: dict[str, float]  # vector: the root mean square around it
    widths: dict[str, int]  # ids: the most in one cell
    vocabularies: dict[str, list[int]] = dataclasses.field(default_factory=dict)  # sorted fingerprints
    has_counts: bool = False
    capacities: dict[str, int] = dataclasses.field(default_factory=dict)  # how many values a user state counts
    means: dict[str, float] = dataclasses.field(default_factory=dict)  # of the tasks that are numbers
    training_only: dict[str, dict[str, list]] = dataclasses.field(default_factory=dict)  # see `fit_categories`
    pretraining: dict[str, Any] = dataclasses.field(default_factory=dict)  # see `read_pretraining`
    next_item_would_not_pay: bool = False  # whether that is why there is no such model
    warm_start: dict[str, Any] = dataclasses.field(default_factory=dict)  # see `WarmStart.fit`
    item_counts: dict[str, Any] = dataclasses.field(default_factory=dict)  # see `ItemCountSettings`
    keeps_tokens_read: bool = False  # whether a next-item model's state has every token that it reads in training

    def tasks(self, description: Description) -> tuple[Task, ...]:
        """The description's tasks as the model takes them."""
        return tuple(task.with_mean(self.means.get(task.name, 1)) for task in description.tasks)

    @property
    def counted(self) -> list[Field]:
        """The fields that lifelong counts may be of."""
        return [field for field in self.fields if not field.is_added]

    @property
    def shared(self) -> list[Field]:
        """Those that both events and candidates have."""
        return [field for field in self.counted if field.on_event and field.on_candidate]

    @property
    def read_fields(self) -> list[Field]:
        """The fields that come from the log: the model's own, and those of a model that was trained before it."""
        fields = [field for field in self.fields if field.name not in COMPUTED]
        if self.pretraining:
            fields += Fitted.from_json(self.pretraining["fitted"]).fields
        return fields

    @property
    def reads_next_item_scores(self) -> bool:
        return NEXT_ITEM_SCORES[0] in self.knots

    def scale(self, field: Field, values: np.ndarray) -> Float32[np.ndarray, "..."]:
        if field.kind == "vector":
            centre, scale = self._centres_and_scales[field.name]
            with np.errstate(over="ignore"):  # the experts take powers of their input, so it must be bounded
                return np.minimum(np.maximum((values - centre) / scale, -FAR_OUT), FAR_OUT)
        return scale_numbers(values, self._knots[field.name])

    def apply_vocabulary(self, field: Field, ids: UInt64[np.ndarray, "*shape"]) -> UInt64[np.ndarray, "*shape"]:
        """Returns the ids with their vocabulary rows as low halves. The high halves still tell unknown ids apart."""
        known = self._vocabularies.get(field.name)
        if known is None:
            return ids
        position = np.searchsorted(known, ids, side="right") - 1
        table_row = np.where(known[position] == ids, position, 0).astype(np.uint64)
        high_half = ids >> 32 << 32
        return high_half | table_row

    @functools.cached_property
    def _vocabularies(self) -> dict[str, UInt64[np.ndarray, " rows"]]:
        return {name: np.array([0, *known], np.uint64) for name, known in self.vocabularies.items()}

    @functools.cached_property
    def _knots(self) -> dict[str, np.ndarray]:
        return {name: np.array(knots, np.float64) for name, knots in self.knots.items()}

    @functools.cached_property
    def _centres_and_scales(self) -> dict[str, tuple[Float32[np.ndarray, " size"], np.float32]]:
        return {name: (np.array(self.centres[name], np.float32), np.float32(x)) for name, x in self.scales.items()}

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Fitted":
        fields = []
        for field in content["fields"]:
            tuples = {key: tuple(field.get(key, ())) for key in ("common", "levels")}
            fields.append(Field(**field | tuples))
        return dataclasses.replace(cls(**content), fields=tuple(fields))


@functools.cache
def _space_evenly(count: int) -> np.ndarray:
    return np.linspace(0, 1, count)


def scale_numbers(values: np.ndarray, knots: list[float] | np.ndarray) -> Float32[np.ndarray, "..."]:
    """Maps the knots to equally spaced points of [0, 1], and interpolates between them."""
    return np.interp(values, knots, _space_evenly(len(knots))).astype(np.float32)


def find_column(log: Log, field: Field) -> str:
    """Returns the name of the field's column in the log."""
    return DERIVED.get(field.name) or log.description.slot(field.name)
