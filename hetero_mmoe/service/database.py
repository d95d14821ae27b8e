"""Where the service keeps its users: SQLite for one machine, and Redis or Valkey for several.

A user's journal has the rows that were posted. It serves every model, and so does the tombstone of a user who was
erased. All else is derived, and belongs to one model: a "state" for each user and, for an export, which has no log,
the user's events of the "log".

The feed tells replicas whose journals have changed. Changes are numbered, and it keeps only each user's latest, so it
grows with the users and not with their posts. It adds nothing to the format version: an earlier release ignores it,
and a replica begins by reading every journal.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

from hetero_mmoe.errors import InputError, needing_extra
from hetero_mmoe.storage import files

FORMAT_VERSION = 2
MODELS_KEPT = 3  # the one in use, the next one, and one to go back to
OLD_JOURNALS_AT_A_TIME = 128
SPELLINGS_AT_A_TIME = 4096
USERS_AT_A_TIME = 1024
Kind = Literal["state", "log"]


class UnavailableError(InputError):
    """The database does not answer, or lacks what the model needs. The request itself may be sound."""


class Entry(NamedTuple):
    key: str  # a hash that all posts of one event share
    outcomes: str  # a hash of an impression's outcomes, which a later post may correct
    row: str  # JSON: the table's name and the cells
    spelling: str = ""  # the user's id as it was posted. Empty if no model could read it


class Move(NamedTuple):
    """The entries of `user` that have this `spelling` belong to `owner`."""

    user: int
    spelling: str
    owner: int


class Revision(NamedTuple):
    """Changes whenever a user's history changes in any other way than by growing."""

    erased_until: int  # the tombstone: logged events up to this time are not the user's any more. 0 if there is none
    corrections: int  # how often an entry of the journal was replaced, or moved away


class Derived(NamedTuple):
    value: bytes
    erased_until: int  # the user's tombstone when the value was computed


class FeedPosition(NamedTuple):
    epoch: str  # another one whenever the database may have lost writes, whose numbers it would then use again
    number: int  # of the latest change, or 0


Entries = Mapping[int, Sequence[Entry]]


class Database(Protocol):
    """Users are fingerprints. Threads may share it, and processes what it opens. No read waits for a write."""

    def upgrade(self) -> None:
        """Raises the format version, which shuts out earlier releases. Until then, the database is only for reading."""

    def append(self, entries: Entries) -> int:
        """Adds entries to users' journals, all or none, and returns how many changed a journal.

        An entry whose key the journal has replaces the earlier one if its outcomes differ, and is ignored otherwise.
        """

    def rows(self, user: int, start: int) -> list[str]:
        """Returns the rows of a journal, without the first `start`."""

    def journals(self, starts: Mapping[int, int]) -> dict[int, list[str]]:
        """Returns the `rows` of many users, in one round trip."""

    def users(self) -> Iterator[list[int]]:
        """Yields the users who have a journal, some at a time. One may come again in a later list."""

    def feed_position(self) -> FeedPosition: ...

    def changed_users(self, after: int) -> list[int]:
        """Returns the users whose journal or revision has had a change with a higher number."""

    def spellings(self) -> Iterator[list[tuple[int, str]]]:
        """Yields each user with each spelling in that user's journal, some at a time."""

    def move(self, moves: Sequence[Move]) -> None:
        """Appends entries to their owners' journals. The users who lose them get a new revision, and no state."""

    def revisions(self, users: Sequence[int]) -> list[Revision]: ...

    def get(self, model: str, kind: Kind, user: int) -> bytes | None: ...

    def put(self, model: str, kind: Kind, values: Mapping[int, Derived]) -> None:
        """Leaves out the users who were erased since their values were computed."""

    def erase(self, until: Mapping[int, int]) -> dict[int, int]:
        """Replaces all that users have by tombstones with these times. Returns how many entries each one had."""

    def scrub(self) -> list[str]:
        """Rewrites the database's files, where deleted data lingers. Returns notices of what it may not do."""

    def use(self, model: str) -> None:
        """Makes a model the latest, and deletes what belongs to all but the latest `MODELS_KEPT`."""

    def logged(self, *times: int) -> list[int]:
        """Notes the times at which a log begins and ends, and returns all that were ever noted."""

    def signature(self) -> str:
        """Returns what the database knows of its log, which is empty until a model has used it."""

    def replace_signature(self, old: str, new: str) -> bool:
        """Returns False, and changes nothing, unless the signature is still `old`."""

    def old_journals(self) -> Iterator[dict[int, list[str]]]:
        """Yields the journals of format version 1, some users at a time. The caller converts each lot."""

    def replace_old_journals(self, entries: Entries) -> None:
        """Replaces journals of format version 1, unless another replica has replaced or erased them."""

    def probe(self, size: int) -> bool:
        """Raises unless `size` bytes can be written. Returns False, without trying, if another write is under way."""

    def close(self) -> None: ...


def open_database(location: str) -> Database:
    if "://" not in location:
        from hetero_mmoe.service.sqlite_database import SqliteDatabase

        return SqliteDatabase(files.expand_path(location))
    with needing_extra("serve"):
        from hetero_mmoe.service.redis_database import RedisDatabase

    return RedisDatabase(location)
