"""What each route does, with the model in use."""

from collections.abc import Callable
from typing import Any

from hetero_mmoe.errors import InputError
from hetero_mmoe.service import bodies
from hetero_mmoe.service.database import Database, UnavailableError
from hetero_mmoe.service.metrics import Metrics
from hetero_mmoe.service.served import Answered, Served

_PROBE_BYTES = 1024
_LEAST_ROOM_BYTES = 1 << 18
_ROOM_FOR_A_BYTE = 8  # of a request: indexes, keys and the write-ahead log or the command's buffers take the rest


class ReloadError(InputError):
    """The next model or one of its tables cannot be used."""


class Service:
    """Holds the model in use. `load` gives the next one, and `say` is told its notices."""

    def __init__(
        self, load: Callable[[], Served], database: Database, say: Callable[[str], object] = lambda _: None
    ) -> None:
        self._load = load
        self._database = database
        self._say = say
        self._room_needed = 0  # in bytes, after the database has refused events
        self.metrics = Metrics()
        self._swap_to(load())

    def score(self, body: bodies.Score) -> dict[str, Any]:
        """Scores one user's candidates, in their order."""
        served = self.served
        return self._answer(served, served.score(body))

    def rank(self, body: bodies.Rank) -> dict[str, Any]:
        """Orders one user's candidates, the best first. A `row` is a position in the request, from 0."""
        return self.score(body)

    def recommend(self, body: bodies.Recommend) -> dict[str, Any]:
        """Finds a user's best items of the whole catalogue."""
        served = self.served
        return self._answer(served, served.recommend(body))

    def events(self, body: bodies.Events) -> dict[str, Any]:
        """Adds to users' histories, all rows or none. A row that is sent again counts once."""
        try:
            counts = self.served.add(body)
        except UnavailableError:
            self._room_needed = max(_LEAST_ROOM_BYTES, _ROOM_FOR_A_BYTE * len(body.model_dump_json()))
            raise
        self.metrics.events.inc(counts["added"])
        self.metrics.count_unknown(counts["unknown_ids"])
        return counts

    def forget(self, body: bodies.Forget) -> dict[str, Any]:
        """Erases users from the database and its files. Their events so far no longer count in any model's log."""
        answer = self.served.forget(body)
        self.metrics.forgotten.inc(answer["forgotten"])
        return answer

    def reload(self, body: bodies.Reload) -> dict[str, Any]:
        """Reads --workdir and each --table again, and swaps the model in once it is compiled."""
        try:
            served = self._load()
            if not body.force:
                served.refuse_broken_tables(self.served)
            self._swap_to(served)
        except (InputError, OSError) as error:
            kind = UnavailableError if isinstance(error, UnavailableError) else ReloadError
            raise kind(f"{error} The model in use stays.") from None
        return {"model": served.model, "notices": served.notices}

    def health(self) -> dict[str, Any]:
        """Answers if the model is compiled, and the database can be read and written."""
        self._database.logged()
        self.served.check_log()
        room = self._room_needed  # a database that is all but full still takes a few bytes
        if self._database.probe(room or _PROBE_BYTES):
            self._room_needed = 0
        elif room:
            raise UnavailableError("The database has refused events, and another write is still holding it.")
        return {"status": "ready", "model": self.served.model}

    def _swap_to(self, served: Served) -> None:
        served.start()
        self.served = served
        self.metrics.model.info({"model": served.model})
        self.metrics.count_unknown(dict.fromkeys(served.counted_fields, 0))  # a rate needs the series from its start
        for notice in served.notices:
            self._say(notice)

    def _answer(self, served: Served, answered: Answered) -> dict[str, Any]:
        rows, history, unknown_ids = answered
        self.metrics.count_unknown(unknown_ids)
        self.metrics.rebuilt.inc(bool(history and history.is_rebuilt))
        events = history and history.events
        return {"model": served.model, "history": events, "unknown_ids": unknown_ids, "rows": rows.to_pylist()}
