"""One model's states in the database. They are written behind, so that no request waits for a write."""

import contextlib
import threading

from hetero_mmoe.service.database import Database, Derived, UnavailableError

_MOST_WAITING = 256  # states. Beyond that they are dropped, and built again when they are needed


class StateCache:
    def __init__(self, database: Database, model: str) -> None:
        self._database = database
        self._model = model
        self._waiting: dict[int, Derived] = {}
        self._lock = threading.Lock()

    def get(self, user: int) -> bytes | None:
        waiting = self._waiting.get(user)
        return waiting.value if waiting else self._database.get(self._model, "state", user)

    def put(self, user: int, state: Derived) -> None:
        with self._lock:
            if not self._waiting:  # a thread runs exactly as long as states are waiting
                threading.Thread(target=self._write_all, name="states", daemon=True).start()
            if user in self._waiting or len(self._waiting) < _MOST_WAITING:
                self._waiting[user] = state

    def _write_all(self) -> None:
        written: dict[int, Derived] = {}
        while True:
            with self._lock:
                self._waiting = {user: x for user, x in self._waiting.items() if x is not written.get(user)}
                written = dict(self._waiting)
            if not written:
                return
            with contextlib.suppress(UnavailableError):  # a full disk need not stop the scoring
                self._database.put(self._model, "state", written)
