"""Lifelong counts: how often, and how long ago, the user met each of the candidate's values.

A group is the events that share the candidate's value in one field; group 0 is all the user's events.
A channel is one kind of outcome, such as an order; channel 0 is any event. For each group and channel
there is a decayed sum for each half-life, and then the seconds since the latest event, or -1.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float32, Int64, UInt64

from hetero_mmoe.batch import HALF_LIVES, Field
from hetero_mmoe.data import ids
from hetero_mmoe.data.batching.totals import NEVER, NO_KEY, Totals, latest_keys, totals_before
from hetero_mmoe.data.fitted import NUMBER_BINS, Fitted

Cells = dict[str, np.ndarray]
Counts = Float32[np.ndarray, "rows groups channels scales_and_age"]
Held = tuple[np.ndarray, ...]
"""What is kept of one user: for each group, its keys and their `Totals`, the one met longest ago first."""


def keys_of(field: Field, cells: np.ndarray) -> UInt64[np.ndarray, "rows K"]:
    """Returns the keys that cells are counted under: one for each bin of a number, and none for a missing value."""
    match field.kind:
        case "id" | "ids":
            return np.ascontiguousarray(cells).view("<u8").reshape(len(cells), cells[:1].size // 2 or 1)
        case "index":
            keys = cells + 1
        case "number":
            keys = np.nan_to_num(np.rint(cells * (NUMBER_BINS - 1)) + 1)
        case "vector":
            mixed = ids.scramble(ids.scramble(cells) + np.arange(field.size, dtype=np.uint64)[None]).sum(axis=1)
            keys = np.where(np.isnan(cells[:, 0]), np.uint64(NO_KEY), mixed)
    return keys.astype(np.uint64)[:, None]


def outcomes_of(fields: Sequence[Field], events: Cells, count: int) -> Float32[np.ndarray, "events channels"]:
    """Returns the events' channels: one for each common value of an id, and x and 1 - x for a number."""
    channels = [np.ones(count)]
    for field in (field for field in fields if not field.on_candidate):
        if field.kind == "number":
            channels += [np.nan_to_num(events[field.name]), np.nan_to_num(1 - events[field.name])]
        channels += [keys_of(field, events[field.name])[:, 0] == np.uint64(value) for value in field.common]
    return np.stack(channels, axis=1, dtype=np.float32)


def as_of(totals: Totals, asked: UInt64[np.ndarray, "rows K"], time: Int64[np.ndarray, " rows"]) -> np.ndarray:
    """Returns one group's counts at each row's time. A cell of several ids gets their mean sums and least age."""
    ages = (time[:, None, None] - totals.latest) / 1e6
    sums = totals.sums * np.exp2(-ages[:, :, :1, None] / np.reshape(HALF_LIVES, (1, 1, 1, -1)))
    means = sums.sum(axis=1) / np.count_nonzero(asked, axis=1).clip(min=1)[:, None, None]
    age = np.where((totals.latest != NEVER).any(axis=1), ages.min(axis=1), -1)
    return np.concatenate([means, age[..., None]], axis=-1, dtype=np.float32)


class UserCounter:
    """Counts for one user's requests. With the capacities of a streaming model, what it holds has a fixed size."""

    def __init__(self, fitted: Fitted) -> None:
        self._fields, self._shared = fitted.counted, fitted.shared
        self._capacities = [1, *(fitted.capacities.get(field.name, 0) for field in self._shared)]
        self._channels = 1 + sum(2 * (f.kind == "number") + len(f.common) for f in fitted.counted if not f.on_candidate)
        self.shape = len(self._capacities), self._channels, len(HALF_LIVES) + 1  # of one candidate's counts
        self.blank: Held = tuple(x for size in self._capacities for x in self._unused(size))

    def updated(self, held: Held, events: Cells, times: Int64[np.ndarray, " events"]) -> Held:
        """Returns the counts after `events`, which are in time order and later than all that `held` has counted."""
        new, groups = Totals.of_events(times, outcomes_of(self._fields, events, len(times))), list[np.ndarray]()
        for (old_keys, old), new_keys, capacity in zip(
            _groups(held), self._keys(events, len(times)), self._capacities, strict=True
        ):
            if len(times) == 1 and capacity:
                groups += _with_one_event(old_keys, old, new_keys[0], new)
                continue
            used = old_keys != NO_KEY
            widened = np.zeros((used.sum(), new_keys.shape[1]), np.uint64)
            widened[:, 0] = old_keys[used]
            keys = np.concatenate([widened, new_keys])
            # A key's totals so far stand for all its earlier events.
            both = Totals(*(np.concatenate([before[used], after]) for before, after in zip(old, new, strict=True)))
            kept = latest_keys(keys, capacity or keys.size)
            totals = totals_before(both, keys, kept[:, None], np.full(len(kept), len(keys)), capacity)
            filled = kept, totals.latest[:, 0], totals.sums[:, 0]
            groups += map(np.concatenate, zip(self._unused(max(capacity - len(kept), 0)), filled, strict=True))
        return tuple(groups)

    def counts(self, held: Held, candidates: Cells, time: Int64[np.ndarray, " rows"]) -> Counts:
        found, asked = [], self._keys(candidates, len(time))
        for (keys, totals), own in zip(_groups(held), asked, strict=True):
            order = np.argsort(keys)
            at = order.take(np.searchsorted(keys[order], own), mode="clip") if len(keys) else np.zeros(own.shape, int)
            found.append(totals.take(at, (own != NO_KEY) & (keys[at] == own if len(keys) else False)))
        counts = np.empty((len(time), *self.shape), np.float32)
        for width in {own.shape[1] for own in asked}:  # most groups have one key for each row, and go together
            alike = [i for i, own in enumerate(asked) if own.shape[1] == width]
            totals = Totals(*map(np.concatenate, zip(*(found[i] for i in alike), strict=True)))
            together = as_of(totals, np.concatenate([asked[i] for i in alike]), np.tile(time, len(alike)))
            counts[:, alike] = together.reshape(len(alike), len(time), *self.shape[1:]).swapaxes(0, 1)
        return counts

    def _keys(self, cells: Cells, count: int) -> list[UInt64[np.ndarray, "rows K"]]:
        return [np.ones((count, 1), np.uint64), *(keys_of(field, cells[field.name]) for field in self._shared)]

    def _unused(self, count: int) -> Held:
        return np.full(count, NO_KEY, np.uint64), *Totals.blank(count, self._channels)


def _groups(held: Held) -> list[tuple[UInt64[np.ndarray, " keys"], Totals]]:
    return [(keys, Totals(latest, sums)) for keys, latest, sums in zip(held[::3], held[1::3], held[2::3], strict=True)]


def _with_one_event(
    keys: UInt64[np.ndarray, " keys"], old: Totals, met: UInt64[np.ndarray, " K"], event: Totals
) -> Held:
    """Returns a group of fixed size after one event. Each of its keys moves to the end, or replaces the first."""
    held = keys.copy(), old.latest.copy(), old.sums.copy()
    for key in met[met != NO_KEY]:
        at, latest, sums = int((held[0] == key).argmax()), event.latest[0], event.sums[0]
        if held[0][at] == key:
            decay = np.exp2((held[1][at, 0] - latest[0]) / 1e6 / np.array([HALF_LIVES]))
            latest, sums = np.maximum(latest, held[1][at]), sums + held[2][at] * decay
        for array, last in zip(held, (key, latest, sums), strict=True):
            array[at:-1], array[-1] = array[at + 1 :], last
    return held
