"""What the data path and the model agree on: the fields, the tasks and the one batch shape.

A batch holds T timelines of N events, and B impressions that each name a timeline and a cut-off
in it. The arrays are NumPy's on the host and JAX's on the device. By kind, a field's cell is:

    id        uint32[2]      the halves of a 64-bit fingerprint; zero is a missing id
                             with a vocabulary, the low half of a large field is the id's row instead
    ids       uint32[K, 2]   the same, padded with zeros
    index     int32[]        one of `size` values, such as the hour
    number    float32[]      scaled to [0, 1]; NaN is missing
    vector    float32[size]  centred and scaled; NaN is missing
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from hetero_mmoe.tasks import NumberTask, Task

if TYPE_CHECKING:
    from typing import Any as Array

    from jaxtyping import Bool, Float, Int, Shaped, UInt32

__all__ = ["Batch", "Field", "Impressions", "NumberTask", "Targets", "Task", "Timelines"]

FieldKind = Literal["id", "ids", "index", "number", "vector"]

FEW_IDS = 256
HALF_LIVES = (3600.0, 86400.0, 14 * 86400.0, math.inf)
"""The time scales of the lifelong counts, in seconds."""
TIME_SHIFT = 30
"""Devices have no int64, so a time in microseconds travels as (t >> 30, t % 2**30)."""


@dataclass(frozen=True)
class Field:
    """One input of the model.

    Attributes:
        name: That of its feature. The names of built-in fields, such as the hour, start with "@".
        kind: What a cell holds.
        size: The number of distinct ids or indices, or a vector's width.
        on_candidate: Whether the candidates have it.
        on_event: Whether the events have it.
        common: For an id that only events have, such as the kind of engagement, its commonest values. Each gets
            lifelong counts of its own, so that a user's orders are counted apart from the user's clicks.
        levels: For a number, the exact values, after scaling, that have an embedding of their own.
        buckets: For a large field, its table's rows. 0 leaves them to the config.
        columns: That table's columns. 0 is the model's width.
        restarts: Whether that table is zeroed at the start of every epoch. A rare id's row would otherwise learn
            its few labels by heart.
        is_added: Whether a warm start added the field to a trained model, whose layers must keep their shapes. So its
            vector is summed into another field's, and it has no counts or match flag.
    """

    name: str
    kind: FieldKind
    size: int = 1
    on_candidate: bool = True
    on_event: bool = False
    common: tuple[int, ...] = ()
    levels: tuple[float, ...] = ()
    buckets: int = 0
    columns: int = 0
    restarts: bool = False
    is_added: bool = False

    @property
    def is_large(self) -> bool:
        """Whether it has so many ids that its table gets sparse updates."""
        return self.kind in ("id", "ids") and self.size > FEW_IDS


class Timelines(NamedTuple):
    """Events from oldest to newest, then padding, which may hold anything."""

    fields: dict[str, Shaped[Array, "T N ..."]]
    time: Int[Array, "T N 2"]


class Impressions(NamedTuple):
    """Candidates. Each sees the first `cutoff` events of its timeline.

    With `positions`, each has a timeline of its own, which is the events at those positions of the one that it names.
    So rows can each read their latest L events, and still share the work of embedding them.
    """

    fields: dict[str, Shaped[Array, "B ..."]]
    time: Int[Array, "B 2"]
    timeline: Int[Array, " B"]
    cutoff: Int[Array, " B"]
    counts: Float[Array, "B groups channels scales_and_age"] | None = None  # see `data.batching.counts`
    positions: Int[Array, "B L"] | None = None


class Batch(NamedTuple):
    timelines: Timelines
    impressions: Impressions


class Targets(NamedTuple):
    """The outcomes of a batch. A padding row has weight zero.

    Only a loss that reads requests gets `request`: for each row, the position of the first row that it was ranked
    together with. So rows are of one request if their numbers are equal, and every number is below B.
    """

    labels: Float[Array, "B tasks"]  # 0 or 1, or an amount
    final: Bool[Array, "B tasks"]  # false where the label's window has not closed
    weight: Float[Array, " B"]
    request: Int[Array, " B"] | None = None


class Examples(NamedTuple):
    """What a training step takes."""

    batch: Batch
    targets: Targets
    seeds: UInt32[Array, " B"]  # for dropout
    categories: Int[Array, "B features"] | None = None  # of the `training_only` features
