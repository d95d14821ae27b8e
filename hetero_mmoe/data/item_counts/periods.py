"""Counts a whole log, a period at a time, so that memory stays bounded however long it is."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Int64

from hetero_mmoe.data.item_counts.counts import ItemCounts, Layer
from hetero_mmoe.data.item_counts.events import ItemEvents, list_item_events
from hetero_mmoe.data.item_counts.index import Entries
from hetero_mmoe.data.item_counts.settings import ItemCountSettings
from hetero_mmoe.data.store import Store

EVENTS_IN_A_PERIOD = 2**20
_kept_counts: dict[tuple[str, str], ItemCounts] = {}


def iterate_periods(settings: ItemCountSettings, events: ItemEvents, exact_from: int | None = None) -> Iterator[Layer]:
    """Yields the log a period at a time, each with a summary of the earlier ones.

    The last period has the latest `EVENTS_IN_A_PERIOD` events, and all from the time `exact_from` on.
    """
    order = np.argsort(events.time, stable=True)
    times = events.time[order]
    last_start = max(len(times) - EVENTS_IN_A_PERIOD, 0)
    if exact_from is not None:
        last_start = min(last_start, int(np.searchsorted(times, exact_from)))
    last_start = int(np.searchsorted(times, times[last_start])) if last_start else 0  # an instant is not split there

    earlier: tuple[Entries, ...] = ()
    start = 0
    while True:
        # A period is no shorter than the summary, or carrying that along would cost more than the events.
        size = max(EVENTS_IN_A_PERIOD, *(len(entries.key) for entries in earlier), 0)
        end = min(start + size, last_start) if start < last_start else len(times)
        layer = Layer(settings, events.select(order[start:end]), np.ones(end - start, np.float32), earlier)
        yield layer
        if end == len(times):
            return
        earlier = tuple(index.summarise() for index in layer.indexes)
        start = end


def count_events(settings: ItemCountSettings, events: ItemEvents, exact_from: int | None = None) -> ItemCounts:
    """Returns the counts of a log. For a time before its last period, they lack events."""
    for layer in iterate_periods(settings, events, exact_from):
        last = layer
    return ItemCounts(last)


def count_store(settings: ItemCountSettings, store: Store) -> ItemCounts:
    """Returns the counts of a store's events. The latest result is kept, since a program may score many times."""
    key = (store.manifest["fingerprint"], repr(settings))
    counts = _kept_counts.get(key)
    if counts is None:
        counts = count_events(settings, list_item_events(settings, store))
        _kept_counts.clear()
        _kept_counts[key] = counts
    return counts


def count_as_of(
    settings: ItemCountSettings, events: ItemEvents, times: Int64[np.ndarray, " times"]
) -> Iterator[tuple[ItemCounts, Int64[np.ndarray, " some"]]]:
    """Yields counts, each with the positions of the `times` for which it is exact. Every position comes once."""
    order = np.argsort(times, stable=True)
    sorted_times = times[order]
    start = 0
    counted = 0
    for layer in iterate_periods(settings, events):
        counted += len(layer.signs)
        is_last = counted == len(events.time)
        end = len(times) if is_last else int(np.searchsorted(sorted_times, layer.latest, "right"))
        yield ItemCounts(layer), order[start:end]
        if end == len(times):
            return
        start = end
