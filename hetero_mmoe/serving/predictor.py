"""Answers one user's request from what is kept of their events, for `Server` and for the HTTP service."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Float

from hetero_mmoe.activity import doing
from hetero_mmoe.data import ids, own_items
from hetero_mmoe.data.batching.counts import Held, UserCounter
from hetero_mmoe.data.fitted import NEXT_ITEM_SCORES
from hetero_mmoe.data.unknown_ids import count_unknown
from hetero_mmoe.errors import InputError, check_choice
from hetero_mmoe.next_item.top_items import check_k, top_k
from hetero_mmoe.serving.engine import COUNTS, Cells, Engine, MemoryArrays
from hetero_mmoe.serving.requests import Featurised, Featuriser, blank_candidates
from hetero_mmoe.tables.objects import ObjectTable, Rows
from hetero_mmoe.tables.reader import column_of
from hetero_mmoe.tasks import conditions, scores_of


class Kept(NamedTuple):
    """All that a model needs of a user's events. The parts that it has no use for are empty."""

    ranker: MemoryArrays
    next_item: MemoryArrays
    counts: Held
    own_items: Held


History = Callable[[int, int], Kept]
"""Gives what is kept of a user's events before a time."""
UnknownIds = Counter[str] | None
"""If given, it gains each column's number of ids that training never met."""


class Predictor:
    """It changes nothing of its own, so threads may share it."""

    def __init__(self, engine: Engine, featuriser: Featuriser) -> None:
        self.identity, self.featuriser, self.description = engine.identity, featuriser, featuriser.description
        self.ranker = None if self.description.next_item else engine
        self._next_item = engine.next_item if self.ranker else engine
        self._tasks = featuriser.fitted.tasks(self.description)
        self._counter = UserCounter(featuriser.fitted) if featuriser.fitted.has_counts else None
        self._own_counter = None
        if self.description.recommends and featuriser.next_item:
            self._own_counter = own_items.OwnCounter(*featuriser.next_item.capacities.values())
        memories = (own.no_past if own else () for own in (self.ranker, self._next_item))
        self.blank = Kept(*memories, *(own.blank if own else () for own in (self._counter, self._own_counter)))

    @doing("Compiling every shape of request")
    def compile(self) -> None:
        """Compiles every shape that a request can have."""
        self.featuriser.user_fingerprints(pa.array([], pa.string()))  # which gathers the known ids
        fitted, next_item = self.featuriser.fitted, self.featuriser.next_item
        if self.ranker:
            self.ranker.compile(blank_candidates(fitted))
        if self._next_item and next_item:
            self._next_item.compile(blank_candidates(next_item) if fitted.reads_next_item_scores else None)

    def after(self, kept: Kept, events: Featurised | None, fixed_size: bool = False) -> Kept:
        """Returns what is kept after some later events. With a `fixed_size`, the own items met longest ago make way."""
        if not (events and len(events.time)):
            return kept
        if self.ranker and kept.ranker:
            kept = kept._replace(ranker=self.ranker.advanced(kept.ranker, events.fields, events.time))
        if self._next_item:
            memory = self._next_item.advanced(kept.next_item, events.next_item_fields, events.time)
            kept = kept._replace(next_item=memory)
        if self._counter:
            kept = kept._replace(counts=self._counter.updated(kept.counts, events.fields, events.time))
        if self._own_counter:
            own = self._own_counter.updated(kept.own_items, events.next_item_fields, events.time, fixed_size)
            kept = kept._replace(own_items=own)
        return kept

    def from_rows(self, events: Rows | None, impressions: Rows | None, unknown_ids: UnknownIds = None) -> History:
        """Returns the history that a request brings along."""
        self._check_both(events, impressions)

        def kept(user: int, cutoff: int) -> Kept:
            found = self.featuriser.events(events, impressions, unknown=unknown_ids)
            return self.after(
                self.blank, found and found.where((found.user == np.uint64(user)) & (found.time < cutoff))
            )

        return kept

    def from_log(self, user: int, cutoff: int) -> Kept:
        """The `History` of a request that brings none: that in the model's own log, which `predict` reads too."""
        if user == ids.MISSING or not any(self.blank):
            return self.blank
        if self.featuriser.log is None:
            arguments = "`events` and `impressions`" if self._has_two_sources else "`events`"
            empty = "events=[], impressions=[]" if self._has_two_sources else "events=[]"
            raise InputError(
                f"An export has no log, so it does not know this user's history. Pass {arguments}, "
                f"or `{empty}` for a user who has none."
            )
        logged = self.featuriser.logged_events(user)
        return self.after(self.blank, logged and logged.where(logged.time < cutoff))

    def of_one_user(self, events: Rows | None, impressions: Rows | None, unknown_ids: UnknownIds = None) -> Kept:
        self._check_both(events, impressions)
        found = self.featuriser.events(events, impressions, unknown=unknown_ids)
        if found and np.ptp(found.user):
            raise InputError(f"The events have several of {self.description.user!r}. Pass one user's.")
        return self.after(self.blank, found)

    def user_key(self, user: object, unknown_ids: UnknownIds = None) -> int:
        """Returns the fingerprint of a user's id, which is read like a cell of the log."""
        chunk = column_of(ObjectTable([{"user": user}], "the request"), "user", self.description.notation)
        keys = self.featuriser.user_fingerprints(chunk.ids("user", is_user=True))
        if unknown_ids is not None:
            unknown_ids.update(count_unknown(self.description, self.featuriser.known_ids, {"user": keys}, {}))
        return int(keys[0])

    def scored(self, candidates: ObjectTable, history: History, unknown_ids: UnknownIds = None) -> pa.Table:
        return self._table(self._scores(candidates, history, unknown_ids))

    def ranked(
        self, candidates: ObjectTable, history: History, by: str | None, bid: str | None, unknown_ids: UnknownIds = None
    ) -> pa.Table:
        names = [task.name for task in self._tasks]
        last = ([task.name for task in self._tasks if task.is_binary] or names)[-1]
        by = (last if bid else names[0]) if by is None else check_choice("`by`", by, names)
        scores = self._scores(candidates, history, unknown_ids)
        value = scores[:, names.index(by)]
        if bid and candidates.length:
            given = scores[:, conditions(self.description.tasks, by)].prod(axis=1)
            value = value * self._bids(candidates, bid) * given
        order = np.argsort(-value, kind="stable")
        return self._table(scores[order], row=order, value=value[order])

    def recommended(self, k: int, kept: Callable[[], Kept]) -> pa.Table:
        check_k(k)
        engine = self._next_item
        if not (engine and engine.user_vector and engine.items and engine.item_names):
            raise InputError("The model has no `next_item` task, so it cannot recommend. Use `score` or `rank`.")
        user = np.asarray(engine.user_vector(engine.params, (own := kept()).next_item))
        _, rank, item, score = top_k(engine.items.scores(user, own_items.held_items(own.own_items)), k)
        return pa.table({"rank": rank, "item": engine.item_names.take(item), "score": score})

    def _scores(
        self, table: ObjectTable, history: History, unknown_ids: UnknownIds
    ) -> Float[np.ndarray, "candidates tasks"]:
        if not self.ranker:
            raise InputError("The model has a `next_item` task, and scores no candidates. Use `recommend`.")
        if not table.length:
            return np.zeros((0, len(self._tasks)))
        request = self.featuriser.candidates(table, unknown_ids)
        rules = self.description.history
        if rules and (np.ptp(request.user) or np.ptp(request.time)):
            raise InputError("The candidates of a request have one user and one time. `predict` scores a whole log.")
        time = int(request.time[0])
        kept = history(int(request.user[0]), time - (rules.delay if rules else 0))
        fields = request.fields | self._next_item_scores(kept, request)
        if self._counter:
            fields[COUNTS] = self._counter.counts(kept.counts, request.fields, request.time)
        return scores_of(self._tasks, self.ranker.logits(kept.ranker, fields, time))

    def _next_item_scores(self, kept: Kept, request: Featurised) -> Cells:
        fitted, pretraining, time = self.featuriser.fitted, self.featuriser.pretraining, int(request.time[0])
        if not (self._next_item and pretraining and fitted.reads_next_item_scores):
            return {}
        scores = self._next_item.logits(kept.next_item, request.next_item_fields, time)
        columns = dict(zip(NEXT_ITEM_SCORES, np.where(time >= pretraining.until, scores, np.nan).T, strict=True))
        return {x.name: fitted.scale(x, columns[x.name]) for x in fitted.fields if x.name in columns}

    @property
    def _has_two_sources(self) -> bool:
        history = self.description.history
        return bool(history and history.events and history.from_impressions)

    def _check_both(self, events: Rows | None, impressions: Rows | None) -> None:
        if self._has_two_sources and (events is None) != (impressions is None):
            raise InputError("The model's histories have both `events` and `impressions`. Pass [] if one has none.")

    def _table(self, scores: Float[np.ndarray, "candidates tasks"], **first: np.ndarray) -> pa.Table:
        names = [f"expected_{task.column}" if task.column in first else task.column for task in self._tasks]
        return pa.table(first | dict(zip(names, scores.T, strict=True)))

    def _bids(self, table: ObjectTable, column: str) -> Float[np.ndarray, " candidates"]:
        bids = (chunk := column_of(table, column, self.description.notation)).numbers(column)
        if not (fits := np.isfinite(bids) & (bids >= 0)).all():
            raise chunk.refuse(column, int(fits.argmin()), "is not a bid. It must be finite and at least 0.")
        return bids
