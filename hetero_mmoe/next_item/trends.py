"""What is trending, from the item counts: each item's share of the next events, and what has lately followed an item.

The share is a mixture of an item's shares at each half-life and in each channel, whose weights are fitted to the
training rows. It is linear in the counts. So the shares of all items at many times are one matrix product.

The *leaders* are the few items with a large share. Only they get features of each half-life, which are not linear in
the counts. So those cost little, however large the catalogue is.
"""

import dataclasses
import functools
import time
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Float32, Int64, UInt64

from hetero_mmoe.data import ids
from hetero_mmoe.data.batching.totals import NEVER
from hetero_mmoe.data.catalogue import LATEST, item_slot
from hetero_mmoe.data.heavy_users import find_capped_rows
from hetero_mmoe.data.item_counts.counts import ITEMS, PAIRS, ItemCounts, pair
from hetero_mmoe.data.item_counts.events import list_item_events
from hetero_mmoe.data.item_counts.features import smooth_shares
from hetero_mmoe.data.item_counts.index import compute_decay
from hetero_mmoe.data.item_counts.periods import count_as_of
from hetero_mmoe.data.item_counts.settings import HALF_LIVES, ItemCountSettings
from hetero_mmoe.data.ranges import expand_ranges, find_runs
from hetero_mmoe.data.store import Store
from hetero_mmoe.next_item.past_items import PastItems
from hetero_mmoe.next_item.top_items import ItemScores, SparseFeatures, Trend
from hetero_mmoe.tables.times import MINUTE

_PAIR_SCALES = [1, 3]  # of `HALF_LIVES`, at which an item's successors are counted
_PRIOR_SUCCESSORS = 3
_EARLIER_WEIGHTS = np.array([1, 0.5], np.float32)  # of the items before a user's latest one
_LEAST_PRIOR_EVENTS = 10  # or in a quiet log, the latest event alone would make the trend
_LEAST_LEADING_SHARE = 0.002
_SESSION_HALF_LIFE = 30 * MINUTE  # of the time since a user's latest event
_TIMES_IN_A_BLOCK = 128
_EVENTS_IN_A_SHORT_GAP = 1024
_ITEMS_AT_A_TIME = 2**16
_FITTED_ROWS = 2**15
_FITTING_ROUNDS = 50
_LEAST_FLOOR = 0.001  # the part of the events that is left for all items alike


class _Moments(NamedTuple):
    """What is the same for all users at a time. In `leaders`, a time takes the place of a history."""

    before: Int64[np.ndarray, " times"]
    log_shares: Float32[np.ndarray, "times items"]
    leaders: SparseFeatures


@dataclass(frozen=True, eq=False)
class Trends:
    """The trends of a catalogue's items. They are exact at any time: only earlier events count."""

    counts: ItemCounts
    items: UInt64[np.ndarray, " items"]  # sorted
    # The log's sums at the time that was last asked for. Counts with more events may share them.
    kept_sums: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)

    def find(self, past: PastItems, before: Int64[np.ndarray, " histories"]) -> Trend:
        """Returns the trend that each history sees, from the events before its time."""
        return self._personalise(self._describe_moments(before), past, np.arange(len(before)))

    def find_latest(self, past: PastItems, histories: int, before: int = LATEST) -> Trend:
        """Returns the trend that all histories see. It stands still after the latest event, until there is another."""
        moment = self._present if before > self.counts.present else self._describe_moments(np.array([before]))
        return self._personalise(moment, past, np.zeros(histories, np.int64))

    def prepare(self) -> None:
        """Takes the sums of all items now, so that no request has to wait for them."""
        _ = self._present

    @functools.cached_property
    def _present(self) -> _Moments:
        """A posted event may be dated up to a day ahead. That must not age all that has really happened."""
        now = min(self.counts.present, time.time_ns() // 1000)
        return self._describe_moments(np.array([now + self.counts.settings.tick]))

    def compute_log_shares(self, before: Int64[np.ndarray, " times"]) -> ItemScores:
        """Is quickest where few events lie between the times."""
        shares = np.empty((len(before), len(self.items)), np.float32)
        order = np.argsort(before, stable=True)
        for block in np.split(order, self._cut_into_blocks(before[order])):
            shares[block] = self._compute_shares_at(before[block])
        shares += np.float32(self.counts.settings.trend_floor)
        return np.log(shares, out=shares)

    def _describe_moments(self, before: Int64[np.ndarray, " times"]) -> _Moments:
        """A leader's own features are a constant, and the log of its share at each half-life, over all channels."""
        log_shares = self.compute_log_shares(before)
        is_leader = log_shares > np.float32(np.log(_LEAST_LEADING_SHARE))
        moment, item = np.divmod(np.flatnonzero(is_leader), len(self.items))

        settings = self.counts.settings
        sums, _ = self.counts.look_up(ITEMS, self.items[item], before[moment])
        channel_weights = np.sum(settings.trend, axis=1, dtype=np.float32)
        shares = channel_weights @ _compute_shares(settings, sums, self.counts.sum_log(before)[moment])
        features = np.column_stack([np.ones(len(item), np.float32), np.log1p(shares / _LEAST_LEADING_SHARE)])
        return _Moments(before, log_shares, SparseFeatures(moment, item, features))

    def _personalise(self, moments: _Moments, past: PastItems, moment: Int64[np.ndarray, " histories"]) -> Trend:
        """Returns the trend of histories that are each at one of the moments.

        A user within a session chooses otherwise than one who returns. So each feature comes a second time, multiplied
        by a number that falls from 1 with the time since the history's latest event.
        """
        latest_time = np.full(len(moment), -np.inf)
        np.maximum.at(latest_time, past.history, past.time)
        gap = np.maximum(moments.before[moment] - latest_time, 0)
        in_session = np.exp2(-gap / _SESSION_HALF_LIFE).round(6).astype(np.float32)  # subnormal numbers are slow

        def cross(group: SparseFeatures) -> SparseFeatures:
            within_session = group.features * in_session[group.history, None]
            return group._replace(features=np.hstack([group.features, within_session]))

        latest_items = _list_latest_items(past, len(moment), 1 + len(_EARLIER_WEIGHTS))
        successors = self._find_successors(moments, moment, latest_items[:, 0])
        leaders = self._find_leaders(moments, moment, latest_items[:, 1:])
        return Trend(moments.log_shares, cross(successors), cross(leaders))

    def _find_successors(
        self, moments: _Moments, moment: Int64[np.ndarray, " histories"], latest_item: UInt64[np.ndarray, " histories"]
    ) -> SparseFeatures:
        """A successor's features say how far its share after the user's latest item exceeds its share overall."""
        history, keys = self._list_pairs(latest_item)
        sums, _ = self.counts.look_up(PAIRS, keys, moments.before[moment[history]])
        item = np.searchsorted(self.items, keys << 32).clip(max=len(self.items) - 1)
        is_listed = (self.items[item] >> 32 == keys << 32 >> 32) & (sums[:, 0, -1] > 0.5)
        lifts = _compute_log_lifts(history, sums[:, 0, _PAIR_SCALES], moments.log_shares[moment[history], item])
        return SparseFeatures(history[is_listed], item[is_listed], lifts[is_listed])

    def _find_leaders(
        self,
        moments: _Moments,
        moment: Int64[np.ndarray, " histories"],
        earlier_items: UInt64[np.ndarray, "histories earlier"],
    ) -> SparseFeatures:
        """To the leaders' own features, it adds those of a successor of the items before the user's latest.

        All fade to zero at the least leading share, so that no score jumps as an item becomes a leader.
        """
        history, entries = expand_ranges(*np.searchsorted(moments.leaders.history, [moment, moment + 1]))
        item = moments.leaders.item[entries]
        earlier = earlier_items[history].T
        place, entry = np.nonzero(earlier != ids.MISSING)
        keys = pair(earlier[place, entry], self.items[item[entry]])
        sums, _ = self.counts.look_up(PAIRS, keys, moments.before[moment[history[entry]]])
        by_place = np.zeros((*earlier.shape, len(_PAIR_SCALES)), np.float32)
        by_place[place, entry] = _EARLIER_WEIGHTS[place, None] * sums[:, 0, _PAIR_SCALES]
        counts = by_place.sum(axis=0)

        log_shares = moments.log_shares[moment[history], item]
        features = np.hstack([moments.leaders.features[entries], _compute_log_lifts(history, counts, log_shares)])
        features *= 1 - _LEAST_LEADING_SHARE / np.exp(log_shares[:, None])
        return SparseFeatures(history, item, features)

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
        self.kept_sums.clear()
        sums = np.empty((len(self.items), np.size(self.counts.settings.trend)), np.float32)
        for first in range(0, len(self.items), _ITEMS_AT_A_TIME):
            part = slice(first, first + _ITEMS_AT_A_TIME)
            of_part, _ = logged.indexes[ITEMS].look_up(self.items[part], np.array([before]))
            sums[part] = of_part.reshape(len(of_part), -1)
        self.kept_sums[before] = sums
        return before, sums

    def _list_pairs(
        self, items: UInt64[np.ndarray, " histories"]
    ) -> tuple[Int64[np.ndarray, " pairs"], UInt64[np.ndarray, " pairs"]]:
        """Returns each history with the keys of the pairs that begin with its item. None begins with a missing one."""
        histories = []
        keys = []
        for layer in self.counts.layers:
            known = layer.indexes[PAIRS].keys
            first = np.searchsorted(known, pair(items, np.zeros_like(items)))
            end = np.searchsorted(known, pair(items, ~np.zeros_like(items)), "right")
            source, numbers = expand_ranges(first, end)
            histories.append(source)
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


def _list_latest_items(past: PastItems, histories: int, count: int) -> UInt64[np.ndarray, "histories count"]:
    """Returns the latest items first, and missing ids once a history has no more. It is quicker than a sort.

    Of an instant's items, the largest counts as the latest, as in `find_previous_items`.
    """
    items = np.full((histories, count), ids.MISSING, np.uint64)
    firsts, run = find_runs(past.history)
    entries = np.arange(len(run))
    times = past.time.copy()  # an entry that has been listed gets `NEVER`
    for place in range(count):
        latest_time = np.maximum.reduceat(times, firsts)
        is_latest = times == latest_time[run]
        latest = np.maximum.reduceat(entries * is_latest, firsts)  # a history's entries are sorted by item
        latest = latest[latest_time != NEVER]
        items[past.history[latest], place] = past.item[latest]
        times[latest] = NEVER
    return items


def _compute_log_lifts(
    history: Int64[np.ndarray, " entries"],
    counts: Float32[np.ndarray, "entries scales"],
    log_shares: Float32[np.ndarray, " entries"],
) -> Float32[np.ndarray, "entries scales"]:
    """Returns log(1 + an entry's share of its history's counts / its item's share of all events)."""
    totals = np.stack([np.bincount(history, column)[history] for column in counts.T], axis=1)
    return np.log1p(counts / (totals + _PRIOR_SUCCESSORS) / np.exp(log_shares[:, None]), dtype=np.float32)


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
