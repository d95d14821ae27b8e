"""The steps of next-item training: users' timelines packed end to end, and negatives that a step's targets share."""

import functools
import math

import jax
import numpy as np
from jaxtyping import Bool, Float, Int64, UInt32

from hetero_mmoe.batch import NextItemExamples, Passes
from hetero_mmoe.config import Config
from hetero_mmoe.data import ids
from hetero_mmoe.data.batching.batches import PADDING, Batcher, padded
from hetero_mmoe.data.catalogue import Catalogue, as_known, item_columns, spans, training_events
from hetero_mmoe.data.fitted import Fitted
from hetero_mmoe.data.heavy_users import cap_events
from hetero_mmoe.data.store import Store
from hetero_mmoe.devices.placement import Placement

_POPULARITY = 0.5  # a negative is drawn in proportion to this power of its item's events
_RECALLED = 4096  # of a user's earlier items, the latest so many are no negatives


class NextItemFeed:
    """Every epoch cuts the training events into timelines at other places, and shuffles those."""

    def __init__(
        self, store: Store, fitted: Fitted, config: Config, catalogue: Catalogue, placement: Placement
    ) -> None:
        self._store, self._catalogue, self._placement, self._seed = store, catalogue, placement, config.seed
        self._batcher = Batcher(store, fitted, config, store.rows("train"))
        self._events = cap_events(store, training_events(store))
        self._slot = store.description.slot(str(store.description.item))
        self._rows = {key: store.impressions[key][store.rows("train")] for key in ("event", "start", "end", self._slot)}
        self._repeats = bool(store.description.next_item and store.description.next_item.repeats)
        self._length = min(config.data.history_length, config.train.batch_size)
        self._count = config.train.batch_size // self._length
        self._layout = placement.layout(self._count, self._length)
        self._timelines = math.ceil(len(self._events) / self._length)
        self.steps_per_epoch = math.ceil(self._timelines / self._count)
        # No later than this, or a dated table would tell training about the validation period.
        time = store.impressions["time"]
        self.latest = int(time[store.rows("valid")].min(initial=time[store.rows("train")].max()))
        self._items = item_columns(store, catalogue.items, self.latest)
        # An item with n events stands without its id in this / (n + 1) of the steps, which teaches its other fields.
        self._hidden = 1.0 if sum(field.on_candidate for field in fitted.fields) > 1 else 0.5
        self._drawable = np.flatnonzero(catalogue.events)
        self._draws = expected_draws(catalogue.events[self._drawable] ** _POPULARITY, config.train.negatives)
        self._edges, self._order = self._draws.cumsum(), functools.lru_cache(maxsize=1)(self._shuffled)

    def size(self, step: int) -> int:
        """Returns the number of events in a step."""
        return len(self._starts(step)) * self._length

    def example(self) -> Passes:
        return jax.tree.map(lambda x: x[0, 0], self.load(0)[0].batch)

    def load(self, step: int) -> list[NextItemExamples]:
        """Returns a step's examples. Arrays start with the axes (devices, micro-batches)."""
        store, random = self._store, np.random.default_rng([self._seed, step, 1])
        starts = self._placement.own(padded(self._starts(step), self._layout))
        events = self._events.take(starts[..., None] + np.arange(self._length), mode="wrap")
        cutoff, is_target = self._cutoffs(events, step)
        own = ids.positions(self._catalogue.items, store.events[self._slot][events])

        (drawn, log_draws), salt = self.negatives(random), random.integers(2**62)
        skipped, shape = self._skipped(events.ravel(), own.ravel(), drawn), (*events.shape[:2], len(drawn))
        items = np.concatenate([own.reshape(*events.shape[:2], -1), np.broadcast_to(drawn, shape)], axis=-1)

        def shows_its_id(number: Int64[np.ndarray, "*shape"]) -> np.ndarray:
            return ids.scramble(number + salt) / 2.0**64 * (self._catalogue.events[number] + 1) > self._hidden

        stored = as_known(
            {slot: column[items] for slot, column in self._items.items()}, self._slot, shows_its_id(items)
        )
        timelines = self._batcher.packed(events, ~shows_its_id(own))
        examples = NextItemExamples(
            Passes(timelines, cutoff.astype(np.int32), self._batcher.item_cells(stored)),
            (is_target & (starts != PADDING)[..., None]).astype(np.float32),
            _bits(skipped).reshape(*events.shape[:2], events[0, 0].size, -1),
            np.tile(log_draws, (*events.shape[:2], 1)),
            ids.scramble(starts + salt).astype(np.uint32),
        )
        return [examples]

    def negatives(self, random: np.random.Generator) -> tuple[Int64[np.ndarray, " S"], Float[np.ndarray, " S"]]:
        """Returns the numbers of some drawn items, and the log of how often each is expected among them.

        One draw falls in each unit of the summed expectations, which varies less than independent draws do.
        """
        count = round(self._edges[-1])
        drawn = np.searchsorted(self._edges, np.arange(count) + random.random(count)).clip(max=len(self._edges) - 1)
        return self._drawable[drawn], np.log(self._draws[drawn], dtype=np.float32)

    def _skipped(
        self, events: Int64[np.ndarray, " B"], own: Int64[np.ndarray, " B"], negatives: Int64[np.ndarray, " S"]
    ) -> Bool[np.ndarray, "B S"]:
        """Returns which negatives are an event's own item or, without repeats, one that its user had before."""
        skipped, rows = own[:, None] == negatives[None], self._rows
        if self._repeats:
            return skipped
        row = self._row_of(events)
        starts, user = np.unique(rows["start"][row], return_inverse=True)
        np.maximum.at(last := np.zeros_like(starts), user, row)
        owner, earlier = spans(np.maximum(np.searchsorted(rows["event"], starts), last - _RECALLED), last)
        distinct, column = np.unique(self._catalogue.items[negatives], return_inverse=True)
        had_at = np.full((len(starts), len(distinct) + 1), np.iinfo(np.int64).max)  # the last column: not drawn
        had_at[owner, ids.positions(distinct, rows[self._slot][earlier])] = rows["event"][earlier]
        return skipped | (had_at[:, column][user] < rows["end"][row, None])

    def _row_of(self, events: Int64[np.ndarray, "*shape"]) -> Int64[np.ndarray, "*shape"]:
        """Returns the training row of each event that is a target, and a later row for any other."""
        return np.searchsorted(self._rows["event"], events).clip(max=len(self._rows["event"]) - 1)

    def _cutoffs(self, events: Int64[np.ndarray, "... N"], step: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns how many events of its timeline each one sees, and which are targets that can be trained there."""
        rows, row = self._rows, self._row_of(events)
        # A user's first target sometimes goes without its history, or a user with no event might have nothing to go by.
        opens = (row == 0) | (rows["start"][row] != rows["start"][row - 1])
        is_first = (rows["end"][row] == rows["start"][row]) | (opens & (ids.scramble(events + (step << 32)) % 4 == 0))
        cutoff = np.where(is_first, 0, np.arange(self._length) - (events - rows["end"][row]))
        return cutoff.clip(0, self._length), (rows["event"][row] == events) & (is_first | (cutoff > 0))

    def _starts(self, step: int) -> Int64[np.ndarray, " timelines"]:
        epoch, hand = divmod(step, self.steps_per_epoch)
        return self._order(epoch)[hand :: self.steps_per_epoch]

    def _shuffled(self, epoch: int) -> Int64[np.ndarray, " timelines"]:
        random = np.random.default_rng([self._seed, epoch])
        return random.permutation(self._timelines) * self._length + random.integers(self._length)


def _bits(flags: Bool[np.ndarray, "B S"]) -> UInt32[np.ndarray, "B words"]:
    packed = np.packbits(flags, axis=1, bitorder="little")
    return np.pad(packed, ((0, 0), (0, -packed.shape[1] % 4))).view("<u4")


def expected_draws(weights: Float[np.ndarray, " items"], count: int) -> Float[np.ndarray, " items"]:
    """Returns how often each item is among `count` negatives: in proportion to its weight, but at most once."""
    if count >= len(weights):
        return np.ones(len(weights))
    largest = np.sort(weights)[::-1]
    scales = (count - np.arange(count)) / largest[::-1].cumsum()[::-1][:count]
    return np.minimum(weights * scales[(scales * largest[:count] <= 1).argmax()], 1)
