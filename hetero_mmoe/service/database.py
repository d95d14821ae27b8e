"""Where the service keeps its users: SQLite for one machine, and Redis or Valkey for several.

A user's journal has the rows that were posted, and only ever grows. It serves every model. All else is derived, and
belongs to one model: a "state" for each user and, for an export, which has no log, the user's events of the "log".
"""

from collections.abc import Mapping, Sequence
from typing import Literal, Protocol

from hetero_mmoe import files
from hetero_mmoe.errors import InputError, needing_extra

FORMAT_VERSION = 1
MODELS_KEPT = 3  # the one in use, the next one, and one to go back to
Kind = Literal["state", "log"]


class UnavailableError(InputError):
    """The database does not answer, or lacks what the model needs. The request itself may be sound."""


class Database(Protocol):
    """Users are fingerprints. Threads may share it, and processes may share what it opens."""

    notices: list[str]

    def append(self, entries: Mapping[int, Sequence[str]]) -> int:
        """Adds to users' journals the entries that they lack, all or none, and returns how many those were."""

    def entries(self, user: int, start: int) -> list[str]:
        """Returns a journal without its first `start` entries."""

    def get(self, model: str, kind: Kind, user: int) -> bytes | None: ...

    def put(self, model: str, kind: Kind, values: Mapping[int, bytes]) -> None: ...

    def use(self, model: str) -> None:
        """Makes a model the latest, and deletes what belongs to all but the latest `MODELS_KEPT`."""

    def logged(self, *times: int) -> list[int]:
        """Notes the times at which a log begins and ends, and returns all that were ever noted."""

    def close(self) -> None: ...


def open_database(location: str) -> Database:
    if "://" not in location:
        from hetero_mmoe.service.sqlite_database import SqliteDatabase

        return SqliteDatabase(files.expanded(location))
    with needing_extra("serve"):
        from hetero_mmoe.service.redis_database import RedisDatabase

    return RedisDatabase(location)
