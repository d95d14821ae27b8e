"""What is trending, from the item counts: each item's share of the next events, and what has lately followed an item.

The share is a mixture of an item's shares at each half-life and in each channel, whose weights are fitted to the
training rows. It is linear in the counts. So the shares of all items at many times are one matrix product.
"""

import dataclasses
import functools
import time
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Float32, Int64, UInt64

from hetero_mmoe.data import ids
from hetero_mmoe.data.catalogue import LATEST, item_slot
from hetero_mmoe.data.heavy_users import find_capped_rows
from hetero_mmoe.data.item_counts.counts import ITEMS, PAIRS, ItemCounts, pair
from hetero_mmoe.data.item_counts.events import list_item_events
from hetero_mmoe.data.item_counts.features import smooth_shares
from hetero_mmoe.data.item_counts.index import compute_decay
from hetero_mmoe.data.item_counts.periods import count_as_of
from hetero_mmoe.data.item_counts.settings import HALF_LIVES, ItemCountSettings
from hetero_mmoe.data.ranges import expand_ranges
from hetero_mmoe.data.store import Store
from hetero_mmoe.next_item.past_items import PastItems
from hetero_mmoe.next_item.top_items import ItemScores, SparseFeatures, Trend

_PAIR_SCALES = [1, 3]  # of `HALF_LIVES`, at which an item's successors are counted
_PRIOR_SUCCESSORS = 3
_LEAST_PRIOR_EVENTS = 10  # or in a quiet log, the latest event alone would make the trend
_TIMES_IN_A_BLOCK = 128
_EVENTS_IN_A_SHORT_GAP = 1024
_FITTED_ROWS = 2**15
_FITTING_ROUNDS = 50
_LEAST_FLOOR = 0.001  # the part of the events that is left for all items alike


@dataclass(frozen=True, eq=False)
class Trends:
    """The trends of a catalogue's items. They are exact at any time: only earlier events count."""

    counts: ItemCounts
    items: UInt64[np.ndarray, " items"]  # sorted
    # The log's sums at the time that was last asked for. Counts with more events may share them.
    kept_sums: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)

    def find(self, past: PastItems, before: Int64[np.ndarray, " histories"]) -> Trend:
        """Returns the trend that each history sees, from the events before its time."""
        return self._add_successors(self.compute_log_shares(before), past, before)

    def find_latest(self, past: PastItems, before: int = LATEST) -> Trend:
        """Returns the trend that all histories see. It stands still after the latest event, until there is another."""
        if before > self.counts.present:
            log_shares, times = self._latest_log_shares
        else:
            times = np.array([before])
            log_shares = self.compute_log_shares(times)
        return self._add_successors(log_shares, past, times)

    def prepare(self) -> None:
        """Takes the sums of all items now, so that no request has to wait for them."""
        _ = self._latest_log_shares

    @functools.cached_property
    def _latest_log_shares(self) -> tuple[ItemScores, Int64[np.ndarray, " 1"]]:
        """A posted event may be dated up to a day ahead. That must not age all that has really happened."""
        times = np.array([min(self.counts.present, time.time_ns() // 1000) + self.counts.settings.tick])
        return self.compute_log_shares(times), times

    def compute_log_shares(self, before: Int64[np.ndarray, " times"]) -> ItemScores:
        """Is quickest where few events lie between the times."""
        shares = np.empty((len(before), len(self.items)), np.float32)
        order = np.argsort(before, stable=True)
        for block in np.split(order, self._cut_into_blocks(before[order])):
            shares[block] = self._compute_shares_at(before[block])
        shares += np.float32(self.counts.settings.trend_floor)
        return np.log(shares, out=shares)

    def _add_successors(self, log_shares: ItemScores, past: PastItems, before: Int64[np.ndarray, " #times"]) -> Trend:
        """A successor's features say how far its share after the user's latest item exceeds its share overall.

        One row of shares, and one time, may serve all histories.
        """
        history, keys = self._list_pairs(past)
        row = history.clip(max=len(before) - 1)
        sums, _ = self.counts.look_up(PAIRS, keys, before[row])
        counts = sums[:, 0, _PAIR_SCALES]
        totals = np.stack([np.bincount(history, column)[history] for column in counts.T], axis=1)

        item = np.searchsorted(self.items, keys << 32).clip(max=len(self.items) - 1)
        is_listed = (self.items[item] >> 32 == keys << 32 >> 32) & (sums[:, 0, -1] > 0.5)
        lifts = counts / (totals + _PRIOR_SUCCESSORS) / np.exp(log_shares[row, item, None])
        features = np.log1p(lifts[is_listed], dtype=np.float32)
        return Trend(log_shares, SparseFeatures(history[is_listed], item[is_listed], features))

    def _cut_into_blocks(self, ascending: Int64[np.ndarray, " times"]) -> Int64[np.ndarray, " cuts"]:
        """A block has few times, and few events between them."""
        events_before = np.searchsorted(self.counts.logged.events.time, ascending)
        has_long_gap = np.diff(events_before) > len(self.items) // _TIMES_IN_A_BLOCK + _EVENTS_IN_A_SHORT_GAP
        return np.union1d(
            np.flatnonzero(has_long_gap) + 1, np.arange(_TIMES_IN_A_BLOCK, len(ascending), _TIMES_IN_A_BLOCK)
        )

    def _compute_shares_at(self, before: Int64[np.ndarray, " times"]) -> ItemScores:
        """Most items have no event between the times, and their sums only decay. The others are looked up."""
        counts = self.counts
        weights = _weigh_sums(counts.settings, counts.sum_log(before))
        logged = counts.logged
        start, sums = self._find_earlier_sums(min(int(before.min()), logged.latest + 1))
        decayed_weights = weights * compute_decay(before - start)[:, None]
        shares = decayed_weights.reshape(len(before), -1) @ sums.T

        first, end = np.searchsorted(logged.events.time, [start, before.max()])
        changed = [logged.events.ids[first:end, 0], *(layer.indexes[ITEMS].keys for layer in counts.added)]
        numbers = ids.positions(self.items, np.unique(np.concatenate(changed)))
        numbers = numbers[numbers >= 0]
        exact_sums, _ = counts.look_up(ITEMS, self.items[None, numbers], before[:, None])
        shares[:, numbers] = np.einsum("tics,tcs->ti", exact_sums, weights)
        return shares

    def _find_earlier_sums(self, before: int) -> tuple[int, Float32[np.ndarray, "items sums"]]:
        """Returns a time shortly before that one, or that one, and the sums of all items in the log as of then."""
        logged = self.counts.logged
        for start, sums in list(self.kept_sums.items()):
            first, end = np.searchsorted(logged.events.time, [start, before])
            if start <= before and (end - first) * _TIMES_IN_A_BLOCK <= len(self.items):
                return start, sums
        sums, _ = logged.indexes[ITEMS].look_up(self.items, np.array([before]))
        sums = sums.reshape(len(self.items), -1)
        self.kept_sums.clear()
        self.kept_sums[before] = sums
        return before, sums

    def _list_pairs(self, past: PastItems) -> tuple[Int64[np.ndarray, " pairs"], UInt64[np.ndarray, " pairs"]]:
        """Returns each history with the keys of the pairs that begin with its latest item."""
        # An instant's item is its largest, as in `find_previous_items`.
        starts = np.flatnonzero(np.diff(past.history, prepend=-1))
        latest_time = np.maximum.reduceat(past.time, starts).repeat(np.diff(starts, append=len(past.time)))
        latest = np.flatnonzero(past.time == latest_time)
        latest = latest[np.diff(past.history[latest], append=-1) != 0]  # a history's entries are sorted by item
        items = past.item[latest]

        histories = []
        keys = []
        for layer in self.counts.layers:
            known = layer.indexes[PAIRS].keys
            first = np.searchsorted(known, pair(items, np.zeros_like(items)))
            end = np.searchsorted(known, pair(items, ~np.zeros_like(items)), "right")
            source, numbers = expand_ranges(first, end)
            histories.append(past.history[latest[source]])
            keys.append(known[numbers])
        if not self.counts.added:
            return histories[0], keys[0]
        history = np.concatenate(histories)
        key = np.concatenate(keys)
        _, distinct = np.unique(history.astype(np.uint64) << 32 | key << 32 >> 32, return_index=True)
        return history[distinct], key[distinct]


def fit_trend(settings: ItemCountSettings, store: Store) -> ItemCountSettings:
    """Returns the settings with the mixture under which the training rows' items are likeliest, by EM."""
    assert store.description.history is not None
    rows = find_capped_rows(store, "train")
    rows = rows[:: len(rows) // _FITTED_ROWS + 1]
    items = store.impressions[item_slot(store.description)][rows]
    before = store.impressions["time"][rows] - store.description.history.delay
    shares = np.empty((len(rows), len(settings.channels) + 1, len(HALF_LIVES)))
    for counts, some in count_as_of(settings, list_item_events(settings, store), before):
        sums, _ = counts.look_up(ITEMS, items[some], before[some])
        shares[some] = _compute_shares(settings, sums, counts.sum_log(before[some]))

    uniform = 1 / len(store.training_items)
    likelihoods = np.column_stack([shares.reshape(len(rows), -1), np.full(len(rows), uniform)])
    weights = np.full(likelihoods.shape[1], 1 / likelihoods.shape[1])
    for _ in range(_FITTING_ROUNDS):
        weights *= (1 / (likelihoods @ weights)) @ likelihoods / len(rows)
    return dataclasses.replace(
        settings,
        trend=weights[:-1].reshape(shares.shape[1:]).round(5).tolist(),
        trend_floor=float(np.float32(max(weights[-1], _LEAST_FLOOR) * uniform)),
    )


def _weigh_sums(
    settings: ItemCountSettings, of_log: Float[np.ndarray, "times channels scales"]
) -> Float32[np.ndarray, "times channels scales"]:
    """Returns what each of an item's sums adds to its share. That is the share of an item whose only sum is 1."""
    unit_sums = np.eye(len(HALF_LIVES))[None, :, None]
    shares = _compute_shares(settings, unit_sums, of_log[:, None])
    return np.einsum("tucs,cs->tcu", shares, np.array(settings.trend)).astype(np.float32)


def _compute_shares(settings: ItemCountSettings, sums: np.ndarray, of_log: np.ndarray) -> np.ndarray:
    """The arrays end in the axes of channels and scales. A rare channel is scaled up, to be smoothed like the first."""
    lifelong = of_log[..., -1:] + 1
    scale = lifelong[..., :1, :] / lifelong
    return smooth_shares(settings, sums * scale, of_log * scale, _LEAST_PRIOR_EVENTS)
