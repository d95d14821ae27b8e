"""What each route does: it fetches the user's state from the database, and then calls the `Server`."""

import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa

from hetero_mmoe.data.catalogue import LATEST
from hetero_mmoe.data.prepare.newer_tables import TableFiles, table_number
from hetero_mmoe.data.prepare.table_losses import Contents, count_contents, describe_losses
from hetero_mmoe.errors import InputError
from hetero_mmoe.service import bodies, posted
from hetero_mmoe.service.database import Database, UnavailableError
from hetero_mmoe.service.histories import UserHistories
from hetero_mmoe.service.live_counts import LiveCounts
from hetero_mmoe.service.metrics import Metrics
from hetero_mmoe.service.spellings import keys_by_person, regroup_journals
from hetero_mmoe.serving.featuriser import Featuriser
from hetero_mmoe.serving.loading import open_server
from hetero_mmoe.serving.server import Request
from hetero_mmoe.serving.state import UserState
from hetero_mmoe.tables.objects import ObjectTable
from hetero_mmoe.tables.reader import column_of

_PROBE_BYTES = 1024
_LEAST_ROOM_BYTES = 1 << 18
_ROOM_FOR_A_BYTE = 8  # of a request: indexes, keys and the write-ahead log or the command's buffers take the rest


class ReloadError(InputError):
    """The next model or one of its tables cannot be used."""


class Service:
    """Serves the workdir or export at `path`. `say` is told what it loads, and its notices.

    Attributes:
        histories: The model in use, with its users' states. A reload replaces it, so a route reads it just once:
            a request then finishes with the model that it began with.
    """

    def __init__(
        self,
        path: Path,
        tables: TableFiles,
        database: Database,
        without_log: bool = False,
        say: Callable[[str], object] = lambda _: None,
    ) -> None:
        self._path = path
        self._tables = tables
        self._database = database
        self._without_log = without_log
        self._say = say
        self._room_needed = 0  # in bytes, after the database has refused events
        self.metrics = Metrics()
        self._live_counts: LiveCounts | None = None
        self._load_model(compares_tables=False)

    def close(self) -> None:
        """Stops following the database, which stays open."""
        if self._live_counts:
            self._live_counts.close()

    def score(self, body: bodies.Score) -> dict[str, Any]:
        """Scores one user's candidates, in their order."""
        histories = self._wait_for_posts()
        unknown_ids = Counter[str]()
        request, state = self._read_request(histories, body, unknown_ids)
        rows = histories.server.score(
            request, state=state, events=body.events, impressions=body.impressions, unknown_ids=unknown_ids
        )
        return self._answer(histories, rows, state, unknown_ids)

    def rank(self, body: bodies.Rank) -> dict[str, Any]:
        """Orders one user's candidates, the best first. A `row` is a position in the request, from 0.

        With no `candidates`, a model that also has a `next_item` task retrieves them, and the rows name their `item`.
        """
        histories = self._wait_for_posts()
        unknown_ids = Counter[str]()
        request, state = self._read_request(histories, body, unknown_ids)
        rows = histories.server.rank(
            request,
            body.context,
            state=state,
            events=body.events,
            impressions=body.impressions,
            by=body.by,
            bid=body.bid,
            retrieve=body.retrieve,
            among=body.among,
            exclude=body.exclude,
            unknown_ids=unknown_ids,
        )
        return self._answer(histories, rows, state, unknown_ids)

    def recommend(self, body: bodies.Recommend) -> dict[str, Any]:
        """Finds a user's best items, of the whole catalogue or of those that are allowed."""
        histories = self._wait_for_posts()
        server = histories.server
        server.get_recommender()  # a model that has none is refused before any state is built
        unknown_ids = Counter[str]()
        state = None
        if not body.brings_history:
            user = server.featuriser.read_user(body.user, unknown_ids)
            state = self._fetch_state(histories, user, LATEST)
        rows = server.recommend(
            body.k,
            among=body.among,
            exclude=body.exclude,
            state=state,
            events=body.events,
            impressions=body.impressions,
            unknown_ids=unknown_ids,
        )
        return self._answer(histories, rows, state, unknown_ids)

    def similar(self, body: bodies.Similar) -> dict[str, Any]:
        """Finds the items most like an item. One that the catalogue lacks gets no rows, and counts in `unknown_ids`."""
        histories = self._wait_for_posts()
        unknown_ids = Counter[str]()
        rows = histories.server.similar(
            body.item, body.k, among=body.among, exclude=body.exclude, unknown_ids=unknown_ids
        )
        return self._answer(histories, rows, None, unknown_ids)

    def events(self, body: bodies.Events) -> dict[str, Any]:
        """Adds to users' histories, all rows or none. A row that is sent again counts once."""
        featuriser = self.histories.server.featuriser
        unknown_ids = Counter[str]()
        entries = posted.as_entries(featuriser, body.events or [], body.impressions or [], unknown_ids)
        try:
            added = self._database.append(entries) if entries else 0
        except UnavailableError:
            self._room_needed = max(_LEAST_ROOM_BYTES, _ROOM_FOR_A_BYTE * len(body.model_dump_json()))
            raise
        rows = sum(map(len, entries.values()))
        if self._live_counts:
            self._live_counts.note_post(rows)  # also a retry, since another replica may have taken the first try
        self.metrics.events.inc(added)
        self.metrics.count_unknown(unknown_ids)
        return {"added": added, "repeated": rows - added, "unknown_ids": unknown_ids}

    def forget(self, body: bodies.Forget) -> dict[str, Any]:
        """Erases users from the database and its files. Their events so far no longer count in any model's log."""
        histories = self.histories
        featuriser = histories.server.featuriser
        chunk = column_of(ObjectTable({"user": body.users}, "users"), "user", featuriser.description.notation)
        texts = chunk.ids("user", is_user=True).to_pylist()
        if None in texts:
            raise InputError(f"users, row {texts.index(None) + 1} is no user. Fill it, or leave it out.")

        regroup_journals(featuriser, self._database)  # a replica with another model may have posted meanwhile
        people = keys_by_person(featuriser, self._database, texts)
        had_history = histories.erase(set().union(*people))
        if self._live_counts:
            self._live_counts.catch_up()
        notices = self._database.scrub()
        forgotten = sum(not keys.isdisjoint(had_history) for keys in people)
        self.metrics.forgotten.inc(forgotten)
        return {"forgotten": forgotten, "not_found": len(people) - forgotten, "notices": notices}

    def reload(self, body: bodies.Reload) -> dict[str, Any]:
        """Reads --workdir and each --table again, and swaps the model in once it is compiled."""
        try:
            notices = self._load_model(compares_tables=not body.force)
        except UnavailableError as error:
            raise UnavailableError(f"{error} The model in use stays.") from None
        except (InputError, OSError) as error:
            raise ReloadError(f"{error} The model in use stays.") from None
        return {"model": self.histories.model, "notices": notices}

    def health(self) -> dict[str, Any]:
        """Answers if the model is compiled, and the database can be read and written."""
        histories = self.histories
        self._database.logged()
        histories.has_log()  # which raises if an export has lost its log
        room = self._room_needed  # a database that is all but full still takes a few bytes
        if self._database.probe(room or _PROBE_BYTES):
            self._room_needed = 0
        elif room:
            raise UnavailableError("The database has refused events, and another write is still holding it.")
        return {"status": "ready", "model": histories.model}

    def _load_model(self, compares_tables: bool) -> list[str]:
        """Loads and compiles the model, puts it in use, and returns its notices."""
        path = Path(os.path.realpath(self._path))  # a link may be pointed elsewhere while the files are read
        self._say(f"Loading and compiling {path}.")
        notices: list[str] = []
        server = open_server(path, self._tables, notices.append)
        if compares_tables:
            self._refuse_broken_tables(server.featuriser)
        histories = UserHistories(server, self._database)
        notices += histories.join_database(self._without_log)
        server.compile()
        live_counts = LiveCounts(histories, self._database, self.metrics)
        regroup_journals(server.featuriser, self._database)  # last, since the model in use may group them otherwise

        live_counts.start()
        outdated_counts = self._live_counts
        self._live_counts = live_counts
        self.histories = histories
        if outdated_counts:
            outdated_counts.close()
        self.metrics.counts_age.set_function(live_counts.measure_age)
        self.metrics.model.info({"model": histories.model})
        counted_columns = [name for name, known in server.featuriser.known_ids.items() if known.ids is not None]
        self.metrics.count_unknown(dict.fromkeys(counted_columns, 0))  # a rate needs the series from its start
        for notice in notices:
            self._say(notice)
        return notices

    def _wait_for_posts(self) -> UserHistories:
        """Returns the model in use, once its item counts have every post that was answered."""
        if self._live_counts:
            self._live_counts.wait_for_posts()
        return self.histories

    def _refuse_broken_tables(self, featuriser: Featuriser) -> None:
        """A file that is half written is still a valid table, so each is compared with the one in use."""
        in_use = self.histories.server.featuriser
        for name, path in self._tables.items():
            losses = describe_losses(_count_table(in_use, name), _count_table(featuriser, name))
            if losses:
                raise InputError(
                    f"Beside the {name} in use, {path} {'; and '.join(losses)}. If it is broken or still being "
                    'written, reload once it is whole. If it is right, POST /reload with {"force": true}.'
                )

    def _read_request(
        self, histories: UserHistories, body: bodies.Score | bodies.Rank, unknown_ids: Counter[str]
    ) -> tuple[Request | None, UserState | None]:
        """Returns the candidates, unless they are to be retrieved, and the stored state, if the request needs it."""
        server = histories.server
        if body.candidates is None:
            request = None
            user, visible_before = server.read_context(body.context)
        else:
            request = server.read_request(body.candidates, body.context, unknown_ids)
            user = request.user
            visible_before = request.visible_before
        if body.brings_history or server.description.lists or body.candidates == []:
            return request, None
        return request, self._fetch_state(histories, user, visible_before)

    def _fetch_state(self, histories: UserHistories, user: int, cutoff: int) -> UserState:
        state, was_rebuilt = histories.fetch_state(user, cutoff)
        if was_rebuilt:
            self.metrics.rebuilt.inc()
        return state

    def _answer(
        self, histories: UserHistories, rows: pa.Table, stored_state: UserState | None, unknown_ids: Counter[str]
    ) -> dict[str, Any]:
        self.metrics.count_unknown(unknown_ids)
        return {
            "model": histories.model,
            "history": stored_state.events if stored_state else None,
            "unknown_ids": unknown_ids,
            "rows": rows.to_pylist(),
        }


def _count_table(featuriser: Featuriser, name: str) -> Contents:
    number = table_number(featuriser.description, name)
    return count_contents(featuriser.description, number, featuriser.sides[number])
