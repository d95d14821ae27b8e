"""Scores and ranks one user's raw candidates, or recommends items, from raw events or from a kept state."""

import time as wall_clock
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Float

from hetero_mmoe.data import own_items
from hetero_mmoe.data.batching.counts import Held, UserCounter
from hetero_mmoe.data.fitted import NEXT_ITEM_SCORES
from hetero_mmoe.errors import InputError, check_choice
from hetero_mmoe.inference.engine import COUNTS, Cells, Engine, MemoryArrays
from hetero_mmoe.inference.requests import Featurised, Featuriser
from hetero_mmoe.inference.state import UserState, check_model, from_bytes
from hetero_mmoe.inference.top_items import check_k, top_k
from hetero_mmoe.tables.chunk import Chunk
from hetero_mmoe.tables.notation import Notation
from hetero_mmoe.tables.objects import ObjectTable, Rows
from hetero_mmoe.tables.reader import Reader, Source
from hetero_mmoe.tables.times import DAY
from hetero_mmoe.tasks import conditions, scores_of

Context = Mapping[str, Any] | None


class OutOfOrderError(InputError):
    """An event or a request is too early for a user state. The state is as it was."""


class _Kept(NamedTuple):
    """The parts of a user state. Those that a model lacks are empty."""

    ranker: MemoryArrays
    next_item: MemoryArrays
    counts: Held
    own_items: Held


class Server:
    """Get one from `load`. It changes nothing of its own, so threads may share it.

    `events` are rows like those of `history.events`, and `impressions` are earlier ones with their labels.
    `context` has the cells that all candidates share, such as the user and the time.
    """

    def __init__(self, engine: Engine, featuriser: Featuriser) -> None:
        self._identity, self._featuriser, self._description = engine.identity, featuriser, featuriser.description
        self._ranker = None if self._description.next_item else engine
        self._next_item = engine.next_item if self._ranker else engine
        self._tasks = featuriser.fitted.tasks(self._description)
        self.tasks = tuple(task.name for task in self._description.tasks)
        self._counter = UserCounter(featuriser.fitted) if featuriser.fitted.has_counts else None
        self._own_counter = None
        if self._description.recommends and featuriser.next_item:
            self._own_counter = own_items.OwnCounter(*featuriser.next_item.capacities.values())
        memories = (own.blank if own else () for own in (self._ranker, self._next_item))
        self._blank = _Kept(*memories, *(own.blank if own else () for own in (self._counter, self._own_counter)))

    def score(
        self,
        candidates: Rows,
        context: Context = None,
        *,
        events: Rows | None = None,
        impressions: Rows | None = None,
        state: UserState | None = None,
    ) -> pa.Table:
        """Returns what `predict` writes: a column of scores for each task, in the candidates' order."""
        table = ObjectTable(candidates, "candidates", context)
        return self._table(self._scores(table, events, impressions, state))

    def rank(
        self,
        candidates: Rows,
        context: Context = None,
        *,
        events: Rows | None = None,
        impressions: Rows | None = None,
        state: UserState | None = None,
        by: str | None = None,
        bid: str | None = None,
    ) -> pa.Table:
        """The best first: each candidate's `row` in the input, its `value`, and its scores. Ties keep their order.

        The value is the score of the task `by`, by default the first. With `bid`, a column of the candidates,
        it is the bid times the scores of `by` and of all that `by` is given; `by` then defaults to the last
        binary task.
        """
        last = ([task.name for task in self._tasks if task.is_binary] or self.tasks)[-1]
        by = (last if bid else self.tasks[0]) if by is None else check_choice("`by`", by, self.tasks)
        table = ObjectTable(candidates, "candidates", context)
        scores = self._scores(table, events, impressions, state)
        value = scores[:, self.tasks.index(by)]
        if bid and table.length:
            given = scores[:, conditions(self._description.tasks, by)].prod(axis=1)
            value = value * _bids(table, bid, self._description.notation) * given
        order = np.argsort(-value, kind="stable")
        return self._table(scores[order], row=order, value=value[order])

    def recommend(
        self,
        k: int = 10,
        *,
        events: Rows | None = None,
        impressions: Rows | None = None,
        state: UserState | None = None,
    ) -> pa.Table:
        """Returns one user's `k` best items of the whole catalogue, as `rank`, `item` and `score`.

        The score is the probability that the item is the next. With no events, the items are those for a new user.
        """
        check_k(k)
        engine = self._next_item
        if not (engine and engine.user_vector and engine.items and engine.item_names):
            raise InputError("The model has no `next_item` task, so it cannot recommend. Use `score` or `rank`.")
        self._check_history(events, impressions, state)
        kept = self._blank if state is None else self._kept(state)
        memory, own = kept.next_item, own_items.held_items(kept.own_items)
        if found := self._featuriser.events(events, impressions):
            if np.ptp(found.user):
                raise InputError(f"The events have several of {self._description.user!r}. Pass one user's.")
            memory = engine.advanced(memory, found.next_item_fields, found.time)
            own = own_items.after(kept.own_items, found.next_item_fields, found.time)
        _, rank, item, score = top_k(engine.items.scores(np.asarray(engine.user_vector(engine.params, memory)), own), k)
        return pa.table({"rank": rank, "item": engine.item_names.take(item), "score": score})

    def new_state(self) -> UserState:
        """Returns the state of a user with no events."""
        if self._ranker and not self._ranker.blank:
            raise InputError("Only a model with model.encoder=streaming and a history has states. Pass `events`.")
        return self._state(0, 0, 0, self._blank)

    def load_state(self, data: bytes) -> UserState:
        """Returns the state that `UserState.to_bytes` wrote."""
        return from_bytes(data, self.new_state())

    def update(
        self,
        state: UserState,
        events: Rows | None = None,
        *,
        impressions: Rows | None = None,
        before: Any = None,
        late: Literal["refuse", "skip"] = "refuse",
    ) -> UserState:
        """The state after more of its user's events, in any order. Give all the events of an instant at once.

        An event that is not later than the state's latest raises `OutOfOrderError`, or with `late="skip"`
        is left out. So are those from the time `before` on, if one is given. Without it, an event that is dated
        more than a day from now is refused: no real event could follow it.
        """
        self._check(state)
        if late not in ("refuse", "skip"):
            raise InputError(f"`late` cannot be {late!r}. It takes 'refuse' or 'skip'.")
        latest = wall_clock.time_ns() // 1000 + DAY if before is None else None
        if (found := self._featuriser.events(events, impressions, latest)) is None:
            return state
        user = state.user if state.events else int(found.user[0])
        if (found.user != np.uint64(user)).any():
            raise InputError(f"A state is one user's, and an event has another {self._description.user!r}.")
        is_late = found.time <= state.time if state.events else np.zeros(len(found.time), bool)
        if is_late.any() and late == "refuse":
            raise OutOfOrderError(
                f"An event at {self._shown(found.time[0])} is not later than the state's latest, at "
                f"{self._shown(state.time)}. Build the state again with it, or pass late='skip'."
            )
        taken = found.where(~is_late if before is None else ~is_late & (found.time < self._time(before)))
        if not len(taken.time):
            return state
        kept = self._after(self._kept(state), taken)
        if self._own_counter:
            kept = kept._replace(
                own_items=self._own_counter.updated(kept.own_items, taken.next_item_fields, taken.time)
            )
        return self._state(user, int(taken.time[-1]), state.events + len(taken.time), kept)

    def _scores(
        self, table: ObjectTable, events: Rows | None, impressions: Rows | None, state: UserState | None
    ) -> Float[np.ndarray, "candidates tasks"]:
        if not (ranker := self._ranker):
            raise InputError("The model has a `next_item` task, and scores no candidates. Use `recommend`.")
        self._check_history(events, impressions, state)
        if not table.length:
            return np.zeros((0, len(self.tasks)))
        request, history = self._featuriser.candidates(table), self._description.history
        if history and (np.ptp(request.user) or np.ptp(request.time)):
            raise InputError("The candidates of a request have one user and one time. `predict` scores a whole log.")
        user, time = request.user[0], int(request.time[0])
        cutoff, visible = time - (history.delay if history else 0), None
        if state is None:
            if found := self._featuriser.events(events, impressions):
                visible = found.where((found.user == user) & (found.time < cutoff))
            kept = self._after(self._blank, visible)
        else:
            self._check_moment(state, user, cutoff)
            kept = self._kept(state)
        fields = request.fields | self._next_item_scores(kept, request)
        if self._counter:
            fields[COUNTS] = self._counter.counts(kept.counts, request.fields, request.time)
        past = self._timeline(ranker, visible) if ranker.history_length else kept.ranker
        return scores_of(self._tasks, ranker.logits(past, fields, time))

    def _next_item_scores(self, kept: _Kept, request: Featurised) -> Cells:
        fitted, pretraining, time = self._featuriser.fitted, self._featuriser.pretraining, int(request.time[0])
        if not (self._next_item and pretraining and fitted.reads_next_item_scores):
            return {}
        scores = self._next_item.logits(kept.next_item, request.next_item_fields, time)
        columns = dict(zip(NEXT_ITEM_SCORES, np.where(time >= pretraining.until, scores, np.nan).T, strict=True))
        return {x.name: fitted.scale(x, columns[x.name]) for x in fitted.fields if x.name in columns}

    def _after(self, kept: _Kept, events: Featurised | None) -> _Kept:
        """Returns what scoring needs of a user after some later events."""
        if not (events and len(events.time)):
            return kept
        if self._ranker and kept.ranker:
            kept = kept._replace(ranker=self._ranker.advanced(kept.ranker, events.fields, events.time))
        if self._next_item:
            memory = self._next_item.advanced(kept.next_item, events.next_item_fields, events.time)
            kept = kept._replace(next_item=memory)
        if self._counter:
            kept = kept._replace(counts=self._counter.updated(kept.counts, events.fields, events.time))
        return kept

    def _timeline(self, ranker: Engine, visible: Featurised | None) -> Any:
        if visible:
            return ranker.timeline(visible.fields, visible.time)
        widths = self._featuriser.fitted.widths  # cells of `ids` get the width of training, which is compiled anyway
        fields = {name: x[:0, : widths[name]] if name in widths else x[:0] for name, x in ranker.no_events.items()}
        return ranker.timeline(fields, np.zeros(0, np.int64))

    def _state(self, user: int, time: int, events: int, kept: _Kept) -> UserState:
        return UserState(self._identity, user, time, events, kept.ranker + kept.next_item, kept.counts + kept.own_items)

    def _kept(self, state: UserState) -> _Kept:
        memories, counts = len(self._blank.ranker), len(self._blank.counts)
        return _Kept(state.memory[:memories], state.memory[memories:], state.counts[:counts], state.counts[counts:])

    def _check_history(self, events: Rows | None, impressions: Rows | None, state: UserState | None) -> None:
        if state is not None:
            self._check(state)
            if events is not None or impressions is not None:
                raise InputError("Pass a state or events, not both. `update` adds events to a state.")
        history = self._description.history
        if history and history.events and history.from_impressions and (events is None) != (impressions is None):
            raise InputError("The model's histories have both `events` and `impressions`. Pass [] if one has none.")

    def _check_moment(self, state: UserState, user: np.uint64, cutoff: int) -> None:
        if state.events and state.user != int(user):
            raise InputError(f"The state is that of another {self._description.user!r} than the candidates'.")
        if state.events and state.time >= cutoff:
            raise OutOfOrderError(
                f"The request may see only events before {self._shown(cutoff)}, its time less `delay`, and the state "
                f"has one at {self._shown(state.time)}. Use an earlier state, or pass the events. An impression's "
                "outcomes are dated when they become known: `update(..., before=TIME)` leaves those for later."
            )

    def _check(self, state: UserState) -> None:
        if not isinstance(state, UserState):
            raise InputError(f"`state` cannot be a {type(state).__name__}. Get one from `new_state` or `load_state`.")
        check_model(state.model, self._identity)

    def _table(self, scores: Float[np.ndarray, "candidates tasks"], **first: np.ndarray) -> pa.Table:
        names = [f"expected_{task.column}" if task.column in first else task.column for task in self._tasks]
        return pa.table(first | dict(zip(names, scores.T, strict=True)))

    def _time(self, cell: Any) -> int:
        chunk = _column(ObjectTable([{"before": cell}], "update"), "before", self._description.notation)
        try:
            return int(chunk.times("before").earliest[0])
        except InputError:
            return int(chunk.times("before", time_format="auto").earliest[0])

    def _shown(self, time: Any) -> str:
        return f"{np.datetime64(int(time), 'us')}Z"


def _column(table: ObjectTable, name: str, notation: Notation) -> Chunk:
    (chunk,) = Reader(Source(table.name, notation=notation, table=table)).read([name])
    return chunk


def _bids(table: ObjectTable, column: str, notation: Notation) -> Float[np.ndarray, " candidates"]:
    bids = (chunk := _column(table, column, notation)).numbers(column)
    if not (fits := np.isfinite(bids) & (bids >= 0)).all():
        raise chunk.refuse(column, int(fits.argmin()), "is not a bid. It must be finite and at least 0.")
    return bids
