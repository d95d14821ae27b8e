"""Scores and ranks one user's raw candidates, or recommends items, from raw events or from a kept state."""

import time as wall_clock
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from jaxtyping import Float

from hetero_mmoe.data import own_items
from hetero_mmoe.data.batching.counts import Held, UserCounter
from hetero_mmoe.errors import InputError, check_choice
from hetero_mmoe.inference.engine import COUNTS, Engine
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


class Server:
    """Get one from `load`. It changes nothing of its own, so threads may share it.

    `events` are rows like those of `history.events`, and `impressions` are earlier ones with their labels.
    `context` has the cells that all candidates share, such as the user and the time.
    """

    def __init__(self, engine: Engine, featuriser: Featuriser) -> None:
        self._engine, self._featuriser, self._description = engine, featuriser, featuriser.description
        self._tasks = featuriser.fitted.tasks(self._description)
        self.tasks = tuple(task.name for task in self._description.tasks)
        self._counter: Any = UserCounter(featuriser.fitted) if featuriser.fitted.has_counts else None
        if engine.items:
            self._counter = own_items.OwnCounter(*featuriser.fitted.capacities.values())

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

    def recommend(self, k: int = 10, *, events: Rows | None = None, state: UserState | None = None) -> pa.Table:
        """Returns one user's `k` best items of the whole catalogue, as `rank`, `item` and `score`.

        The score is the probability that the item is the next. With no events, the items are those for a new user.
        """
        check_k(k)
        engine = self._engine
        if not (engine.items and engine.item_names):
            raise InputError("The model has no `next_item` task, so it cannot recommend. Use `score` or `rank`.")
        if state is not None and events is not None:
            raise InputError("Pass a state or events, not both. `update` adds events to a state.")
        self._check(state := self.new_state() if state is None else state)
        memory, own = state.memory, own_items.held_items(state.counts)
        if found := self._featuriser.events(events, None):
            if np.ptp(found.user):
                raise InputError(f"The events have several of {self._description.user!r}. Pass one user's.")
            memory = engine.advanced(memory, found.fields, found.time)
            own = own_items.after(state.counts, found.fields, found.time)
        _, rank, item, score = top_k(engine.items.scores(np.asarray(engine.score(engine.params, memory))[None], own), k)
        return pa.table({"rank": rank, "item": engine.item_names.take(item), "score": score})

    def new_state(self) -> UserState:
        """Returns the state of a user with no events."""
        if not self._engine.blank:
            raise InputError("Only a model with model.encoder=streaming and a history has states. Pass `events`.")
        return UserState(self._engine.identity, 0, 0, 0, self._engine.blank, self._counted(None))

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
        taken = _where(found, ~is_late if before is None else ~is_late & (found.time < self._time(before)))
        if not len(taken.time):
            return state
        memory = self._engine.advanced(state.memory, taken.fields, taken.time)
        time, events_seen = int(taken.time[-1]), state.events + len(taken.time)
        return UserState(state.model, user, time, events_seen, memory, self._counted(taken, state.counts))

    def _scores(
        self, table: ObjectTable, events: Rows | None, impressions: Rows | None, state: UserState | None
    ) -> Float[np.ndarray, "candidates tasks"]:
        if self._engine.items:
            raise InputError("The model has a `next_item` task, and scores no candidates. Use `recommend`.")
        if state is not None:
            self._check(state)
            if events is not None or impressions is not None:
                raise InputError("Pass a state or events, not both. `update` adds events to a state.")
        history = self._description.history
        if history and history.events and history.from_impressions and (events is None) != (impressions is None):
            raise InputError("The model's histories have both `events` and `impressions`. Pass [] if one has none.")
        if not table.length:
            return np.zeros((0, len(self.tasks)))
        request = self._featuriser.candidates(table)
        if history and (np.ptp(request.user) or np.ptp(request.time)):
            raise InputError("The candidates of a request have one user and one time. `predict` scores a whole log.")
        user, time = request.user[0], int(request.time[0])
        cutoff = time - (history.delay if history else 0)
        if state is None:
            found = self._featuriser.events(events, impressions)
            visible = _where(found, (found.user == user) & (found.time < cutoff)) if found else None
            past, held = self._past(visible), self._counted(visible)
        else:
            past, held = self._memory(state, user, cutoff), state.counts
        counts = {COUNTS: self._counter.counts(held, request.fields, request.time)} if self._counter else {}
        return scores_of(self._tasks, self._engine.logits(past, request.fields | counts, time))

    def _counted(self, events: Featurised | None, held: Held = ()) -> Held:
        if self._counter is None:
            return ()
        held = held or self._counter.blank
        return self._counter.updated(held, events.fields, events.time) if events and len(events.time) else held

    def _past(self, visible: Featurised | None) -> Any:
        engine = self._engine
        if visible:
            _, time, fields = visible
        else:  # cells of `ids` get the width of training, which is compiled anyway
            widths, time = self._featuriser.fitted.widths, np.zeros(0, np.int64)
            fields = {name: x[:0, : widths[name]] if name in widths else x[:0] for name, x in engine.no_events.items()}
        if engine.blank:
            return engine.advanced(engine.blank, fields, time)
        return engine.timeline(fields, time) if engine.history_length else ()

    def _memory(self, state: UserState, user: np.uint64, cutoff: int) -> tuple[np.ndarray, ...]:
        if state.events and state.user != int(user):
            raise InputError(f"The state is that of another {self._description.user!r} than the candidates'.")
        if state.events and state.time >= cutoff:
            raise OutOfOrderError(
                f"The request may see only events before {self._shown(cutoff)}, its time less `delay`, and the state "
                f"has one at {self._shown(state.time)}. Use an earlier state, or pass the events. An impression's "
                "outcomes are dated when they become known: `update(..., before=TIME)` leaves those for later."
            )
        return state.memory

    def _check(self, state: UserState) -> None:
        if not isinstance(state, UserState):
            raise InputError(f"`state` cannot be a {type(state).__name__}. Get one from `new_state` or `load_state`.")
        check_model(state.model, self._engine.identity)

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


def _where(rows: Featurised, chosen: np.ndarray) -> Featurised:
    return Featurised(rows.user[chosen], rows.time[chosen], {name: x[chosen] for name, x in rows.fields.items()})


def _column(table: ObjectTable, name: str, notation: Notation) -> Chunk:
    (chunk,) = Reader(Source(table.name, notation=notation, table=table)).read([name])
    return chunk


def _bids(table: ObjectTable, column: str, notation: Notation) -> Float[np.ndarray, " candidates"]:
    bids = (chunk := _column(table, column, notation)).numbers(column)
    if not (fits := np.isfinite(bids) & (bids >= 0)).all():
        raise chunk.refuse(column, int(fits.argmin()), "is not a bid. It must be finite and at least 0.")
    return bids
