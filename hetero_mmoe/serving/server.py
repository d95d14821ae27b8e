"""Scores and ranks one user's raw candidates, or recommends items, from raw events or from a kept state."""

import time as wall_clock
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from hetero_mmoe.data.catalogue import LATEST
from hetero_mmoe.errors import InputError
from hetero_mmoe.serving.engine import Engine
from hetero_mmoe.serving.predictor import History, Kept, Predictor, UnknownIds
from hetero_mmoe.serving.requests import Featuriser
from hetero_mmoe.serving.state import UserState, check_model, from_bytes
from hetero_mmoe.tables.objects import ObjectTable, Rows
from hetero_mmoe.tables.reader import column_of
from hetero_mmoe.tables.times import DAY

Context = Mapping[str, Any] | None


class OutOfOrderError(InputError):
    """An event or a request is too early for a user state. The state is as it was."""


class Server:
    """Get one from `load`. It changes nothing of its own, so threads may share it.

    `events` are rows like those of `history.events`, and `impressions` are earlier ones with their labels.
    With neither of those and no `state`, a workdir reads the user's history from its own log, as `predict` does.
    An export has no log and refuses that: `events=[]` says that a user has no history.
    `context` has the cells that all candidates share, such as the user and the time.
    A `collections.Counter` that is passed as `unknown_ids` gains each column's number of ids that training never met.
    """

    def __init__(self, engine: Engine, featuriser: Featuriser) -> None:
        self._predictor, self._description = Predictor(engine, featuriser), featuriser.description
        self.tasks = tuple(task.name for task in self._description.tasks)

    def compile(self) -> None:
        """Compiles every shape that a request can have, so that none has to wait for that."""
        self._predictor.compile()

    def score(
        self,
        candidates: Rows,
        context: Context = None,
        *,
        events: Rows | None = None,
        impressions: Rows | None = None,
        state: UserState | None = None,
        unknown_ids: UnknownIds = None,
    ) -> pa.Table:
        """Returns what `predict` writes: a column of scores for each task, in the candidates' order."""
        table = ObjectTable(candidates, "candidates", context)
        return self._predictor.scored(table, self._history(events, impressions, state, unknown_ids), unknown_ids)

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
        unknown_ids: UnknownIds = None,
    ) -> pa.Table:
        """The best first: each candidate's `row` in the input, its `value`, and its scores. Ties keep their order.

        The value is the score of the task `by`, by default the first. With `bid`, a column of the candidates,
        it is the bid times the scores of `by` and of all that `by` is given; `by` then defaults to the last
        binary task.
        """
        table = ObjectTable(candidates, "candidates", context)
        history = self._history(events, impressions, state, unknown_ids)
        return self._predictor.ranked(table, history, by, bid, unknown_ids)

    def recommend(
        self,
        k: int = 10,
        *,
        user: Any = None,
        events: Rows | None = None,
        impressions: Rows | None = None,
        state: UserState | None = None,
        unknown_ids: UnknownIds = None,
    ) -> pa.Table:
        """Returns one user's `k` best items of the whole catalogue, as `rank`, `item` and `score`.

        The score is the probability that the item is the next. `user` is an id, as in the log. Without a user or
        events, the items are those for a new user.
        """
        if user is not None:
            history = self._history(events, impressions, state, unknown_ids)
            return self._predictor.recommended(k, lambda: history(self._predictor.user_key(user, unknown_ids), LATEST))
        if state is None:
            return self._predictor.recommended(k, lambda: self._predictor.of_one_user(events, impressions, unknown_ids))
        self._check(state, events, impressions)
        return self._predictor.recommended(k, lambda: self._kept(state))

    def new_state(self) -> UserState:
        """Returns the state of a user with no events."""
        if (ranker := self._predictor.ranker) and not ranker.blank:
            raise InputError("Only a model with model.encoder=streaming and a history has states. Pass `events`.")
        return self._state(0, 0, 0, self._predictor.blank)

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
        unknown_ids: UnknownIds = None,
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
        found = self._predictor.featuriser.events(events, impressions, latest, unknown_ids)
        if found is None:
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
        kept = self._predictor.after(self._kept(state), taken, fixed_size=True)
        return self._state(user, int(taken.time[-1]), state.events + len(taken.time), kept)

    def _history(
        self, events: Rows | None, impressions: Rows | None, state: UserState | None, unknown_ids: UnknownIds
    ) -> History:
        if state is None and events is None and impressions is None:
            return self._predictor.from_log
        if state is None:
            return self._predictor.from_rows(events, impressions, unknown_ids)
        self._check(state, events, impressions)

        def kept(user: int, cutoff: int) -> Kept:
            self._check_moment(state, user, cutoff)
            return self._kept(state)

        return kept

    def _state(self, user: int, time: int, events: int, kept: Kept) -> UserState:
        arrays = kept.ranker + kept.next_item, kept.counts + kept.own_items
        return UserState(self._predictor.identity, user, time, events, *arrays)

    def _kept(self, state: UserState) -> Kept:
        memories, counts = len(self._predictor.blank.ranker), len(self._predictor.blank.counts)
        return Kept(state.memory[:memories], state.memory[memories:], state.counts[:counts], state.counts[counts:])

    def _check_moment(self, state: UserState, user: int, cutoff: int) -> None:
        if state.events and state.user != user:
            raise InputError(f"The state is that of another {self._description.user!r} than the request's.")
        if state.events and state.time >= cutoff:
            raise OutOfOrderError(
                f"The request may see only events before {self._shown(cutoff)}, its time less `delay`, and the state "
                f"has one at {self._shown(state.time)}. Use an earlier state, or pass the events. An impression's "
                "outcomes are dated when they become known: `update(..., before=TIME)` leaves those for later."
            )

    def _check(self, state: UserState, events: Rows | None = None, impressions: Rows | None = None) -> None:
        if not isinstance(state, UserState):
            raise InputError(f"`state` cannot be a {type(state).__name__}. Get one from `new_state` or `load_state`.")
        check_model(state.model, self._predictor.identity)
        if events is not None or impressions is not None:
            raise InputError("Pass a state or events, not both. `update` adds events to a state.")

    def _time(self, cell: Any) -> int:
        chunk = column_of(ObjectTable([{"before": cell}], "update"), "before", self._description.notation)
        try:
            return int(chunk.times("before").earliest[0])
        except InputError:
            return int(chunk.times("before", time_format="auto").earliest[0])

    def _shown(self, time: Any) -> str:
        return f"{np.datetime64(int(time), 'us')}Z"
