"""The item counts of a model's log, and of the events that were added later.

Decayed sums add up. So the counts are kept in *layers*, of which a look-up takes the sum. New events make a new layer,
and layers of like size are merged, as in a log-structured merge tree. An event is removed by adding its negative.
"""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float32, Int, Int64, UInt64

from hetero_mmoe.data.arrays import ArrayFolder
from hetero_mmoe.data.batching.totals import NEVER
from hetero_mmoe.data.ids import MISSING
from hetero_mmoe.data.item_counts.events import ItemEvents
from hetero_mmoe.data.item_counts.index import Entries, Index
from hetero_mmoe.data.item_counts.repeats import LoggedEvents
from hetero_mmoe.data.item_counts.settings import ItemCountSettings

# A layer's indexes. Those of the other fields follow the item's.
ALL_EVENTS = 0
ITEMS = 1
PAIRS = -1

_SIZE_RATIO = 8  # a layer of added events is at least so many times as large as the next
_ONE_KEY = np.ones(1, np.uint64)
_STORED_COLUMNS = ("time", "engagement", "ids", "previous")


class Sums(NamedTuple):
    """The counts of some candidates. The fields are those of the settings."""

    of_fields: Float32[np.ndarray, "rows fields channels scales"]
    ages: Int64[np.ndarray, "rows fields"]  # since the first event, and negative if there is none
    of_log: Float32[np.ndarray, "#rows channels scales"]
    log_age: Int64[np.ndarray, " #rows"]


@dataclass(frozen=True, eq=False)
class Layer:
    """Some events, and for a log also a summary of all before them, with a table of entries for each index.

    The events of a log are in time order.
    """

    settings: ItemCountSettings
    events: ItemEvents
    signs: Float32[np.ndarray, " events"]
    earlier: tuple[Entries, ...] = ()

    @functools.cached_property
    def indexes(self) -> list[Index]:
        events = self.events
        channels = self.settings.compute_channels(events.engagement) * self.signs[:, None]
        has_item = events.ids[:, 0] != MISSING
        keys = [has_item.astype(np.uint64), *events.ids.T]
        if self.settings.counts_pairs:
            keys.append(np.where(has_item & (events.previous != MISSING), pair(events.previous, events.ids[:, 0]), 0))
        tables = [Entries.of_events(key, events.time, channels) for key in keys]
        return [Index(*self.earlier[number : number + 1], table) for number, table in enumerate(tables)]

    def build(self) -> None:
        """Builds the indexes now, so that no request has to wait for them."""
        _ = self.indexes

    @functools.cached_property
    def horizon(self) -> int:
        """Look-ups are exact after this time, which is that of the latest event in the summary."""
        return int(self.earlier[ALL_EVENTS].time.max(initial=NEVER)) if self.earlier else NEVER

    @functools.cached_property
    def latest(self) -> int:
        return int(self.events.time.max(initial=0))

    @functools.cached_property
    def present(self) -> int:
        """The time of the latest event but for late outcomes, which may be dated ahead, at the end of a window."""
        is_outcome = np.isin(self.events.engagement, self.settings.list_late_outcomes())
        return int(self.events.time[~is_outcome].max(initial=0))

    @functools.cached_property
    def as_logged(self) -> LoggedEvents:
        return LoggedEvents(self.events, self.settings.outcomes)


class _Repeats(NamedTuple):
    """The added events that are like a logged one, and their keys among the `LoggedEvents`."""

    events: ItemEvents
    keys: UInt64[np.ndarray, " events"]


@dataclass(frozen=True, eq=False)
class ItemCounts:
    """It is immutable, so threads may share it. The order in which events are added does not matter.

    Attributes:
        logged: The layer of the model's log.
        added: Those of later events, the largest first.
        texts: The ids, as they were written, of the added events' items. Only a recommender has any.
        repeats: Those of the added events that the log may have. Each counts only if it is one more than those.
    """

    logged: Layer
    added: tuple[Layer, ...] = ()
    texts: Mapping[int, str] = dataclasses.field(default_factory=dict)
    repeats: _Repeats | None = None

    @property
    def settings(self) -> ItemCountSettings:
        return self.logged.settings

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self.logged, *self.added

    @property
    def present(self) -> int:
        return max(layer.present for layer in self.layers)

    def add(self, events: ItemEvents) -> "ItemCounts":
        """Returns the counts with more events. Those that the log has count once."""
        return self.replace(events.select(slice(0)), events)

    def replace(self, removed: ItemEvents, added: ItemEvents) -> "ItemCounts":
        """Returns the counts without some events that were added before, and with others."""
        counts = self
        has_text = np.not_equal(added.text, np.array(None))
        texts = dict(zip(added.ids[has_text, 0].tolist(), added.text[has_text], strict=True))
        if not texts.keys() <= self.texts.keys():
            counts = dataclasses.replace(counts, texts=texts | dict(self.texts))

        removed, removed_repeats = self._set_repeats_apart(removed)
        added, added_repeats = self._set_repeats_apart(added)
        if len(removed_repeats.keys) or len(added_repeats.keys):
            repeats, counted_before, counted_now = self._replace_repeats(removed_repeats, added_repeats)
            counts = dataclasses.replace(counts, repeats=repeats)
            removed = ItemEvents.concatenate([removed, counted_before.without(counted_now)])
            added = ItemEvents.concatenate([added, counted_now.without(counted_before)])
        return counts._change(removed, added)

    def look_up(
        self, index: int, keys: UInt64[np.ndarray, "*#shape"], before: Int[np.ndarray, "*#shape"]
    ) -> tuple[Float32[np.ndarray, "*shape channels scales"], Int64[np.ndarray, "*shape"]]:
        """As `Index.look_up`, over all layers."""
        sums, first = self.logged.indexes[index].look_up(keys, before)
        for layer in self.added:
            more_sums, other_first = layer.indexes[index].look_up(keys, before)
            sums += more_sums
            first = np.minimum(first, other_first)
        return np.maximum(sums, 0) if self.added else sums, first  # a removed event can leave a rounding error

    def sum_log(self, before: Int[np.ndarray, " rows"]) -> Float32[np.ndarray, "rows channels scales"]:
        return self.look_up(ALL_EVENTS, _ONE_KEY, before)[0]

    def sum_fields(self, ids: UInt64[np.ndarray, "rows fields"], before: Int[np.ndarray, " #rows"]) -> Sums:
        of_log, start = self.look_up(ALL_EVENTS, _ONE_KEY, before)
        sums = np.empty((*ids.shape, *of_log.shape[1:]), np.float32)
        first = np.empty(ids.shape, np.int64)
        for number in range(ids.shape[1]):
            sums[:, number], first[:, number] = self.look_up(ITEMS + number, ids[:, number], before)
        has_events = sums[:, :, 0, -1] > 0.5
        return Sums(sums, np.where(has_events, before[:, None] - first, -1), of_log, before - start)

    def write(self, folder: ArrayFolder) -> None:
        """Writes the counts of the log, without its users."""
        folder.append("item_events", {name: getattr(self.logged.events, name) for name in _STORED_COLUMNS})
        for number, entries in enumerate(self.logged.earlier):
            folder.append(f"item_summary{number}", entries._asdict())

    @classmethod
    def read(cls, folder: ArrayFolder, settings: ItemCountSettings) -> "ItemCounts":
        columns = folder.read("item_events")
        events = ItemEvents(np.zeros_like(columns["previous"]), **columns, text=np.full(len(columns["time"]), None))
        tables = sum(name.startswith("item_summary") for name in folder.index)
        earlier = tuple(Entries(**folder.read(f"item_summary{number}")) for number in range(tables))
        return cls(Layer(settings, events, np.ones(len(events.time), np.float32), earlier))

    def _change(self, removed: ItemEvents, added: ItemEvents) -> "ItemCounts":
        """Changes the sums by exactly these events."""
        events = ItemEvents.concatenate([removed, added])
        if not len(events.time):
            return self
        signs = np.repeat(np.array([-1, 1], np.float32), [len(removed.time), len(added.time)])
        layers = list(self.added)
        while layers and len(layers[-1].signs) < _SIZE_RATIO * len(signs):
            smallest = layers.pop()
            events = ItemEvents.concatenate([smallest.events, events])
            signs = np.concatenate([smallest.signs, signs])
        layer = Layer(self.settings, events, signs)
        layer.build()
        return dataclasses.replace(self, added=(*layers, layer))

    def _set_repeats_apart(self, events: ItemEvents) -> tuple[ItemEvents, _Repeats]:
        """Returns the events that are surely not in the log, and those that may be. It has any before the horizon."""
        is_new = events.time > self.logged.horizon
        rows = np.flatnonzero(is_new & (events.time <= self.logged.latest))
        keys = np.zeros(0, np.uint64)
        if len(rows):
            keys = self.logged.as_logged.compute_keys(events.select(rows))
            is_alike = self.logged.as_logged.has_alike(keys)
            rows = rows[is_alike]
            keys = keys[is_alike]
            is_new[rows] = False
        return events.select(is_new), _Repeats(events.select(rows), keys)

    def _replace_repeats(self, removed: _Repeats, added: _Repeats) -> tuple[_Repeats, ItemEvents, ItemEvents]:
        """Returns the new `repeats`, and which of those that the change touches counted before it and count after."""
        old = self.repeats or _Repeats(added.events.select(slice(0)), added.keys[:0])
        is_touched = np.isin(old.keys, np.concatenate([removed.keys, added.keys]))
        before = old.events.select(is_touched)
        after = ItemEvents.concatenate([before.without(removed.events), added.events])
        logged = self.logged.as_logged
        events = ItemEvents.concatenate([old.events.select(~is_touched), after])
        keys = np.concatenate([old.keys[~is_touched], logged.compute_keys(after)])
        return _Repeats(events, keys), logged.leave_out(before), logged.leave_out(after)


def pair(previous: UInt64[np.ndarray, "*#shape"], item: UInt64[np.ndarray, "*#shape"]) -> UInt64[np.ndarray, "*shape"]:
    """Returns a pair's key: the high halves of the two ids. So the pairs that begin with an item lie together."""
    return (previous >> 32 << 32) | (item >> 32)
