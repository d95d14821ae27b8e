"""Scores and ranks one user's raw candidates, or recommends items.

Every request takes three steps: read the raw rows, find the user's state, and run the networks on both. The state is
the caller's, or is built from the events that came with the request, or from those in the model's log.
"""

import copy
import dataclasses
import functools
import time as wall_clock
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Int64

from hetero_mmoe.activity import doing
from hetero_mmoe.data import ids
from hetero_mmoe.data.catalogue import LATEST
from hetero_mmoe.data.fitted import ITEM_COUNTS
from hetero_mmoe.data.item_counts.counts import ItemCounts
from hetero_mmoe.data.item_counts.features import compute_features
from hetero_mmoe.data.store import LIST_STEP
from hetero_mmoe.errors import InputError
from hetero_mmoe.next_item.similar_items import SimilarItems
from hetero_mmoe.next_item.top_items import check_k
from hetero_mmoe.serving import results
from hetero_mmoe.serving.cells import COUNTED_IDS, COUNTS
from hetero_mmoe.serving.featuriser import Featurised, Featuriser, ListedHistory
from hetero_mmoe.serving.recommender import retrieval
from hetero_mmoe.serving.recommender.catalogue import ServedCatalogue
from hetero_mmoe.serving.recommender.item_sets import ItemSet, RawItems, read_item_filter, read_item_set, read_query
from hetero_mmoe.serving.recommender.served import ServedRecommender
from hetero_mmoe.serving.runtime import Runtime
from hetero_mmoe.serving.state import UserState, check_same_model, read_state
from hetero_mmoe.serving.user_counter import UserCounter
from hetero_mmoe.tables.objects import ObjectTable, RawRows
from hetero_mmoe.tables.times import DAY
from hetero_mmoe.tasks import compute_scores

Context = Mapping[str, Any] | None


class OutOfOrderError(InputError):
    """An event or a request is too early for a user state. The state is as it was."""


class Request(NamedTuple):
    """One user's candidates, after `Server.read_request`."""

    table: ObjectTable  # as they were given
    candidates: Featurised | None  # None if there are none. The request then has no user and no time
    user: int = ids.MISSING
    visible_before: int = 0  # it may see the events before this time, which is its own less `delay`
    listed: Sequence[ListedHistory] = ()  # with `history.lists`


class Server:
    """Get one from `load`. It changes nothing of its own, so threads may share it.

    `events` are rows like those of `history.events`, and `impressions` are earlier ones with their labels.
    With neither of those and no `state`, a workdir reads the user's history from its own log, as `predict` does.
    An export has no log and refuses that: `events=[]` says that a user has no history.
    `context` has the cells that all candidates share, such as the user and the time.
    With `history.lists`, the history is among those cells, or in each candidate's own, and comes in no other way.
    A `collections.Counter` that is passed as `unknown_ids` gains each column's number of ids that training never met.
    `among` and `exclude` say which items are allowed. Each takes ids, rows with the item's column, or an `ItemSet`.

    Attributes:
        identity: A hash of the weights and of what they were fitted to. A workdir and its exports share it.
        ranker: The network that scores candidates, unless the model only recommends.
        recommender: The next-item model, if there is one. A ranker may have one just to read its scores.
        item_counts: What has happened to each item among all users, if the model reads that. See `count_items`.
        initial_state: The state of a user with no events.
    """

    def __init__(
        self,
        identity: bytes,
        featuriser: Featuriser,
        ranker: Runtime | None,
        recommender: ServedRecommender | None,
        item_counts: ItemCounts | None = None,
    ) -> None:
        self.identity = identity
        self.featuriser = featuriser
        self.ranker = ranker
        self.recommender = recommender.with_item_counts(item_counts, featuriser) if recommender else None
        self.item_counts = item_counts
        self.description = featuriser.description
        self.tasks = tuple(task.name for task in self.description.tasks)
        self._fitted_tasks = featuriser.fitted.tasks(self.description)
        self._counter = UserCounter(featuriser.fitted) if featuriser.fitted.has_counts else None
        if item_counts:
            from hetero_mmoe.serving.count_loops import describe_rows  # which imports Numba

            self._describe_rows = describe_rows
        self.initial_state = self._make_initial_state()

    @property
    def runtimes(self) -> list[Runtime]:
        """The model's networks, with the ranker first."""
        runtimes = []
        if self.ranker:
            runtimes.append(self.ranker)
        if self.recommender:
            runtimes.append(self.recommender.runtime)
        return runtimes

    @functools.cached_property
    def similar_items(self) -> SimilarItems:
        return SimilarItems(self.get_catalogue().items, self.featuriser)

    @doing("Compiling every shape of request")
    def compile(self) -> None:
        """Compiles every shape that a request can have, so that none has to wait for that."""
        self.featuriser.fingerprint_users(pa.array([], pa.string()))  # the first call gathers the known ids
        for runtime in self.runtimes:
            runtime.compile()
        if self.item_counts:
            self.item_counts.logged.build()
        if self.recommender and self.recommender.trends:
            self.recommender.trends.prepare()
        if self.description.recommends:
            _ = self.similar_items  # the first use takes the norms of all items

    def score(
        self,
        candidates: RawRows | Request,
        context: Context = None,
        *,
        events: RawRows | None = None,
        impressions: RawRows | None = None,
        state: UserState | None = None,
        unknown_ids: Counter[str] | None = None,
    ) -> pa.Table:
        """Returns what `predict` writes: a column of scores for each task, in the candidates' order."""
        self._check_history(state, events, impressions)
        request = self.read_request(candidates, context, unknown_ids)
        scores = self._score_request(request, state, events, impressions, unknown_ids)
        return results.tabulate_scores(self._fitted_tasks, scores)

    def rank(
        self,
        candidates: RawRows | Request | None = None,
        context: Context = None,
        *,
        events: RawRows | None = None,
        impressions: RawRows | None = None,
        state: UserState | None = None,
        by: str | None = None,
        bid: str | None = None,
        retrieve: int | None = None,
        among: RawItems | None = None,
        exclude: RawItems | None = None,
        unknown_ids: Counter[str] | None = None,
    ) -> pa.Table:
        """Returns each candidate's `row` in the input, its `value` and its scores, the best first.

        The value is the score of the task `by`, by default the first. With `bid`, a column of the candidates,
        it is the bid times the scores of `by` and of all that `by` is given; `by` then defaults to the last
        binary task. Ties keep their order.

        With no `candidates`, a model that also has a `next_item` task ranks the `retrieve` items, by default 100, that
        it would recommend to the user of `context` at its time. The rows then name their `item`.
        """
        self._check_history(state, events, impressions)
        if candidates is None:
            user, visible_before = self.read_context(context)
            state = self._find_state(user, visible_before, state, events, impressions, unknown_ids)
            items, candidates = retrieval.retrieve_candidates(
                self.featuriser, self.get_recommender(), state, visible_before, retrieve, among, exclude, unknown_ids
            )
            retrieval.check_features(self.featuriser, candidates, context)
            ranking = self.rank(candidates, context, state=state, by=by, bid=bid, unknown_ids=unknown_ids)
            return retrieval.name_items(ranking, items)
        if any(argument is not None for argument in (retrieve, among, exclude)):
            raise InputError("`retrieve`, `among` and `exclude` choose the candidates. Pass those or `candidates`.")

        request = self.read_request(candidates, context, unknown_ids)
        by = results.choose_ranking_task(self._fitted_tasks, by, has_bids=bool(bid))
        scores = self._score_request(request, state, events, impressions, unknown_ids)
        bids = None
        if bid and request.candidates:
            bids = results.read_bids(request.table, bid, self.description.notation)
        return results.tabulate_ranking(self._fitted_tasks, scores, by, bids)

    def recommend(
        self,
        k: int = 10,
        *,
        user: Any = None,
        among: RawItems | None = None,
        exclude: RawItems | None = None,
        events: RawRows | None = None,
        impressions: RawRows | None = None,
        state: UserState | None = None,
        unknown_ids: Counter[str] | None = None,
    ) -> pa.Table:
        """Returns one user's `k` best items of those that are allowed, as `rank`, `item` and `score`.

        The score is the probability that the item is the next of the whole catalogue, whatever is allowed. `user` is
        an id, as in the log. Without a user or events, the items are those for a new user.
        """
        self._check_history(state, events, impressions)
        catalogue = self.get_catalogue()
        check_k(k)
        item_filter = read_item_filter(self.featuriser, catalogue, among, exclude, unknown_ids)
        if user is not None:
            fingerprint = self.featuriser.read_user(user, unknown_ids)
            state = self._find_state(fingerprint, LATEST, state, events, impressions, unknown_ids)
        elif state is None:
            history = self.featuriser.read_events(events, impressions, unknown_ids=unknown_ids)
            if history and _has_several(history.user):
                raise InputError(f"The events have several of {self.description.user!r}. Pass one user's.")
            state = self.update_state(self.initial_state, history)
        return catalogue.tabulate(self.get_recommender().find_top_items(state, k, item_filter))

    def similar(
        self,
        item: Any,
        k: int = 10,
        *,
        among: RawItems | None = None,
        exclude: RawItems | None = None,
        unknown_ids: Counter[str] | None = None,
    ) -> pa.Table:
        """Returns the `k` other items that are most like `item`, as `rank`, `item` and `score`, which is a cosine.

        An item with no event in training counts in `unknown_ids`. It is compared by what the side tables say of it,
        and gets no rows if they say nothing.
        """
        catalogue = self.get_catalogue()
        check_k(k)
        query = read_query(self.featuriser, catalogue, item, unknown_ids)
        item_filter = read_item_filter(self.featuriser, catalogue, among, exclude, unknown_ids)
        return catalogue.tabulate(self.similar_items.find(query, k, item_filter))

    def read_items(self, items: RawItems) -> ItemSet:
        """Looks up a long `among` or `exclude` once, for any number of this server's requests."""
        return read_item_set(self.featuriser, self.get_catalogue(), items, "items")

    def count_items(self, events: RawRows | None = None, *, impressions: RawRows | None = None) -> "Server":
        """Returns a server whose item counts also have these events, which may be of any users and in any order.

        Give each event once. Those that the model's log has are left out. A recommender learns which item follows
        which only from the events of one call. User states suit both servers.
        """
        if self.item_counts is None:
            return self
        item_events = self.featuriser.read_item_events(events, impressions, latest=_find_tomorrow())
        if item_events is None:
            return self
        return self.with_item_counts(self.item_counts.add(item_events))

    def with_item_counts(self, counts: ItemCounts) -> "Server":
        """Returns a server with other counts, which shares all else with this one."""
        server = copy.copy(self)
        server.item_counts = counts
        if self.recommender:
            server.recommender = self.recommender.with_item_counts(counts, self.featuriser)
            if server.recommender.catalogue is not self.recommender.catalogue:
                vars(server).pop("similar_items", None)
        return server

    def new_state(self) -> UserState:
        """Returns the state of a user with no events."""
        if self.description.lists:
            raise InputError(f"{self.description.explain_no_events()}, so it has no states.")
        if not all(runtime.keeps_state for runtime in self.runtimes):
            raise InputError(
                "Only a model with a history, and an encoder that keeps a state as model.encoder=streaming does, "
                "has states. Pass `events`."
            )
        return self.initial_state

    def load_state(self, data: bytes) -> UserState:
        """Returns the state that `UserState.to_bytes` wrote."""
        return read_state(data, self.new_state())

    def update(
        self,
        state: UserState,
        events: RawRows | None = None,
        *,
        impressions: RawRows | None = None,
        before: Any = None,
        late: Literal["refuse", "skip"] = "refuse",
        unknown_ids: Counter[str] | None = None,
    ) -> UserState:
        """Returns the state after more of its user's events, in any order. Give all the events of an instant at once.

        An event that is not later than the state's latest raises `OutOfOrderError`, or with `late="skip"`
        is left out. So are those from the time `before` on, if one is given. Without it, an event that is dated
        more than a day from now is refused: no real event could follow it.
        """
        self._check_state(state)
        if late not in ("refuse", "skip"):
            raise InputError(f"`late` cannot be {late!r}. It takes 'refuse' or 'skip'.")
        latest = _find_tomorrow() if before is None else None
        new_events = self.featuriser.read_events(events, impressions, latest, unknown_ids)
        if new_events is None:
            return state

        user = state.user if state.events else int(new_events.user[0])
        if np.count_nonzero(new_events.user != np.uint64(user)):
            raise InputError(f"A state is one user's, and an event has another {self.description.user!r}.")
        if state.events and new_events.time[0] <= state.time:
            if late == "refuse":
                raise OutOfOrderError(
                    f"An event at {_format_utc(new_events.time[0])} is not later than the state's latest, at "
                    f"{_format_utc(state.time)}. Build the state again with it, or pass late='skip'."
                )
            new_events = new_events.select(new_events.time > state.time)
        if before is not None:
            new_events = new_events.select(new_events.time < self.featuriser.read_time(before, "before", "update"))
        return self.update_state(state, new_events, keep_shapes=True)

    # A caller that keeps the states, as the HTTP service does, takes a request in steps, with the methods below.

    def read_request(
        self, candidates: RawRows | Request, context: Context = None, unknown_ids: Counter[str] | None = None
    ) -> Request:
        """Reads raw candidates, to learn whose state they need. `score` and `rank` take the result for them."""
        if isinstance(candidates, Request):
            return candidates
        table = ObjectTable(candidates, "candidates", context)
        self._check_has_ranker()
        if not table.length:
            return Request(table, None)

        featurised, listed = self.featuriser.read_candidates(table, unknown_ids)
        visible_before = int(featurised.time[0])
        if self.description.history:
            if _has_several(featurised.user) or _has_several(featurised.time):
                raise InputError(
                    "The candidates of a request have one user and one time. `predict` scores a whole log."
                )
            visible_before -= self.description.history.delay
        return Request(table, featurised, int(featurised.user[0]), visible_before, listed)

    def read_context(self, context: Context) -> tuple[int, int]:
        """For `rank` with no candidates: returns the `user` and `visible_before` that their `Request` will have."""
        self._check_has_ranker()
        history = self.description.history
        if not (history and self.description.recommends):
            raise InputError("The model has no `next_item` task, so it cannot retrieve items. Pass `candidates`.")
        user, time = retrieval.read_user_and_time(self.featuriser, context)
        return user, time - history.delay

    def get_catalogue(self) -> ServedCatalogue:
        """Raises unless the model can recommend."""
        catalogue = self.get_recommender().catalogue
        assert catalogue is not None
        return catalogue

    def get_recommender(self) -> ServedRecommender:
        """Raises unless the model can recommend."""
        if not (self.recommender and self.recommender.catalogue):
            raise InputError("The model has no `next_item` task, so it cannot recommend. Use `score` or `rank`.")
        return self.recommender

    def update_state(self, state: UserState, events: Featurised | None, keep_shapes: bool = False) -> UserState:
        """Returns the state after events that are its user's, in time order, and later than its own. `update` checks.

        A state that is to be stored by `to_bytes` must `keep_shapes`, which may evict the items met longest ago.
        """
        if events is None or not len(events.time):
            return state
        parts: dict[str, Any] = {}
        if self.ranker:
            parts["ranker_state"] = self.ranker.update_state(state.ranker_state, events.fields, events.time)
        if self._counter:
            parts["counts"] = self._counter.update(state.counts, events.fields, events.time)
        if self.recommender:
            state = self.recommender.update_state(state, events, keep_shapes)
        return dataclasses.replace(
            state, user=int(events.user[-1]), time=int(events.time[-1]), events=state.events + len(events.time), **parts
        )

    def _make_initial_state(self) -> UserState:
        state = UserState(self.identity)
        if self.ranker:
            state = dataclasses.replace(state, ranker_state=self.ranker.initial_state)
        if self._counter:
            state = dataclasses.replace(state, counts=self._counter.initial_state)
        if self.recommender:
            state = self.recommender.add_initial_parts(state)
        return state

    def _score_request(
        self,
        request: Request,
        state: UserState | None,
        events: RawRows | None,
        impressions: RawRows | None,
        unknown_ids: Counter[str] | None,
    ) -> results.CandidateScores:
        candidates = request.candidates
        if candidates is None:
            return np.zeros((0, len(self.tasks)))
        if not self.description.lists:
            state = self._find_state(request.user, request.visible_before, state, events, impressions, unknown_ids)
            return self._score_candidates(candidates, state, candidates.time)
        scores = np.zeros((len(candidates.time), len(self.tasks)))
        for rows, history in request.listed:
            state = self.update_state(self.initial_state, history)
            timeline_times = np.full(len(rows), len(history.time) * LIST_STEP)
            scores[rows] = self._score_candidates(candidates.select(rows), state, timeline_times)
        return scores

    def _score_candidates(
        self, candidates: Featurised, state: UserState, timeline_times: Int64[np.ndarray, " rows"]
    ) -> results.CandidateScores:
        """`timeline_times` are the candidates' times on the clock of their events."""
        assert self.ranker is not None
        cells = dict(candidates.fields)
        if self.recommender:
            cells |= self.recommender.score_for_ranker(state, candidates, self.featuriser)
        if self._counter:
            cells[COUNTS] = self._counter.compute_counts(state.counts, candidates.fields, timeline_times)
        if self.item_counts:
            times = candidates.time if _has_several(candidates.time) else candidates.time[:1]  # only with no history
            sums = self.item_counts.sum_fields(cells.pop(COUNTED_IDS), times - self.description.delay)
            # Their centre is 0 and their scale 1, and they are logs, so `Fitted.scale` would leave them as they are.
            cells[ITEM_COUNTS] = compute_features(self.item_counts.settings, sums, self._describe_rows)
        logits = self.ranker.score(state.ranker_state, cells, int(timeline_times[0]))
        return compute_scores(self._fitted_tasks, logits)

    def _find_state(
        self,
        user: int,
        visible_before: int,
        state: UserState | None,
        events: RawRows | None,
        impressions: RawRows | None,
        unknown_ids: Counter[str] | None,
    ) -> UserState:
        """Returns the state of a user's events before `visible_before`, from whichever source the request has."""
        if state is not None:
            self._check_state_fits_request(state, user, visible_before)
            return state
        if events is None and impressions is None:
            history = self._read_logged_events(user)
        else:
            history = self.featuriser.read_events(events, impressions, unknown_ids=unknown_ids)
        if history is None:
            return self.initial_state
        is_visible = (history.user == np.uint64(user)) & (history.time < visible_before)
        return self.update_state(self.initial_state, history.select(is_visible))

    def _read_logged_events(self, user: int) -> Featurised | None:
        reads_events = any(self.initial_state.parts)
        if user == ids.MISSING or not reads_events:
            return None
        if self.featuriser.log is not None:
            return self.featuriser.read_logged_events(user)
        if self._has_two_sources:
            remedy = "Pass `events` and `impressions`, or `events=[], impressions=[]`"
        else:
            remedy = "Pass `events`, or `events=[]`"
        raise InputError(
            f"An export has no log, so it does not know this user's history. {remedy} for a user who has none."
        )

    @property
    def _has_two_sources(self) -> bool:
        """Whether the model's histories have both `events` and `impressions`."""
        history = self.description.history
        return bool(history and history.events and history.from_impressions)

    def _check_has_ranker(self) -> None:
        if not self.ranker:
            raise InputError("The model has a `next_item` task, and scores no candidates. Use `recommend`.")

    def _check_history(self, state: UserState | None, events: RawRows | None, impressions: RawRows | None) -> None:
        """Refuses a request that gives its history in two ways, or gives half of it."""
        if self.description.lists and any(given is not None for given in (state, events, impressions)):
            raise InputError(f"{self.description.explain_no_events()}. Pass no `events`, `impressions` or `state`.")
        if state is not None:
            self._check_state(state)
            if events is not None or impressions is not None:
                raise InputError("Pass a state or events, not both. `update` adds events to a state.")
        if self._has_two_sources and (events is None) != (impressions is None):
            raise InputError("The model's histories have both `events` and `impressions`. Pass [] if one has none.")

    def _check_state(self, state: UserState) -> None:
        if not isinstance(state, UserState):
            raise InputError(f"`state` cannot be a {type(state).__name__}. Get one from `new_state` or `load_state`.")
        check_same_model(state.model, self.identity)

    def _check_state_fits_request(self, state: UserState, user: int, visible_before: int) -> None:
        if not state.events:
            return
        if state.user != user:
            raise InputError(f"The state is that of another {self.description.user!r} than the request's.")
        if state.time >= visible_before:
            raise OutOfOrderError(
                f"The request may see only events before {_format_utc(visible_before)}, its time less `delay`, and "
                f"the state has one at {_format_utc(state.time)}. Use an earlier state, or pass the events. An "
                "impression's outcomes are dated when they become known: `update(..., before=TIME)` leaves those for "
                "later."
            )


def _has_several(values: np.ndarray) -> bool:
    return len(values) > 1 and bool((values != values[0]).any())


def _find_tomorrow() -> int:
    return wall_clock.time_ns() // 1000 + DAY


def _format_utc(microseconds: int) -> str:
    return f"{np.datetime64(int(microseconds), 'us')}Z"
