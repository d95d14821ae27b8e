"""The service's database in an SQLite file."""

import contextlib
import itertools
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from hetero_mmoe.errors import InputError
from hetero_mmoe.service.database import (
    FORMAT_VERSION,
    MODELS_KEPT,
    OLD_JOURNALS_AT_A_TIME,
    SPELLINGS_AT_A_TIME,
    USERS_AT_A_TIME,
    Derived,
    Entries,
    Entry,
    FeedPosition,
    Kind,
    Move,
    Revision,
    UnavailableError,
)
from hetero_mmoe.storage import files

_APPLICATION = int.from_bytes(b"HMUS")
_WAIT_SECONDS = 30  # for another process's write
_DELETED_AT_A_TIME = 256
_SCHEMA = {  # the statements that each format version adds
    1: (
        # Only a file that began as version 1 has rows in `journal`, and only until a model is loaded.
        """CREATE TABLE journal (
            user BLOB, number INTEGER, digest BLOB, entry TEXT, PRIMARY KEY (user, number), UNIQUE (user, digest)
        )""",
        "CREATE TABLE derived (model TEXT, kind TEXT, user BLOB, value BLOB, PRIMARY KEY (model, kind, user))",
        "CREATE TABLE models (number INTEGER PRIMARY KEY, model TEXT UNIQUE)",
        "CREATE TABLE logs (time INTEGER PRIMARY KEY)",
        f"PRAGMA application_id = {_APPLICATION}",
    ),
    2: (
        # A service of version 1 that is still running then fails, and does not answer with empty histories.
        "ALTER TABLE journal RENAME TO old_journals",
        """CREATE TABLE entries (
            user BLOB, number INTEGER, key TEXT, outcomes TEXT, row TEXT, spelling TEXT,
            PRIMARY KEY (user, number), UNIQUE (user, key)
        )""",
        "CREATE TABLE spellings (user BLOB, spelling TEXT, PRIMARY KEY (user, spelling)) WITHOUT ROWID",
        "CREATE TABLE revisions (user BLOB PRIMARY KEY, erased_until INTEGER, corrections INTEGER)",
        """CREATE TRIGGER count_corrections AFTER UPDATE ON entries BEGIN
            INSERT INTO revisions VALUES (new.user, 0, 1)
            ON CONFLICT (user) DO UPDATE SET corrections = corrections + 1;
        END""",
        "CREATE TABLE signature AS SELECT '' AS value",
        "CREATE TABLE probe (value BLOB)",
    ),
}
_CREATE_FEED = "CREATE TABLE IF NOT EXISTS feed (number INTEGER PRIMARY KEY AUTOINCREMENT, user BLOB UNIQUE)"
_APPEND = """INSERT INTO entries
    SELECT :user, coalesce(max(number) + 1, 0), :key, :outcomes, :row, :spelling FROM entries WHERE user = :user
    ON CONFLICT (user, key) DO UPDATE SET outcomes = :outcomes, row = :row, spelling = :spelling
    WHERE outcomes != :outcomes"""
_NOTE_SPELLING = "INSERT OR IGNORE INTO spellings SELECT :user, :spelling WHERE :spelling != ''"
_REVISE = "INSERT INTO revisions VALUES (?, 0, 1) ON CONFLICT (user) DO UPDATE SET corrections = corrections + 1"
_PUT = """INSERT OR REPLACE INTO derived SELECT :model, :kind, :user, :value
    WHERE :erased_until = coalesce((SELECT erased_until FROM revisions WHERE user = :user), 0)"""
_TOMBSTONE = """INSERT INTO revisions VALUES (:user, :until, 0)
    ON CONFLICT (user) DO UPDATE SET erased_until = max(erased_until + 1, :until), corrections = 0"""


class SqliteDatabase:
    """Reads have a connection of their own, so that they never wait for a write to reach the disk."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._reading = threading.Lock()
        self._writing = threading.Lock()
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(mode=0o600)
        self._inode = path.stat().st_ino
        with self._reported(), contextlib.ExitStack() as unless_usable:
            self._reader, self._writer = (
                sqlite3.connect(path, timeout=_WAIT_SECONDS, isolation_level=None, check_same_thread=False)
                for _ in range(2)
            )
            unless_usable.callback(self.close)
            self._create_or_check()
            self._writer.execute("PRAGMA journal_mode = WAL")
            unless_usable.pop_all()

    def upgrade(self) -> None:
        with self._transaction() as writer:
            _migrate(writer)

    def append(self, entries: Entries) -> int:
        with self._transaction() as writer:
            return _append(writer, entries)

    def rows(self, user: int, start: int) -> list[str]:
        return self._column("SELECT row FROM entries WHERE user = ? AND number >= ? ORDER BY number", _key(user), start)

    def journals(self, starts: Mapping[int, int]) -> dict[int, list[str]]:
        return {user: self.rows(user, start) for user, start in starts.items()}

    def users(self) -> Iterator[list[int]]:
        query = "SELECT DISTINCT user FROM entries WHERE user > ? ORDER BY user LIMIT ?"
        found = self._column(query, b"", USERS_AT_A_TIME)
        while found:
            yield [int.from_bytes(user) for user in found]
            found = self._column(query, found[-1], USERS_AT_A_TIME)

    def feed_position(self) -> FeedPosition:
        """There is one epoch, since a change is on the disk before a reader sees it."""
        (number,) = self._column("SELECT coalesce(max(number), 0) FROM feed")
        return FeedPosition("", number)

    def changed_users(self, after: int) -> list[int]:
        return [int.from_bytes(user) for user in self._column("SELECT user FROM feed WHERE number > ?", after)]

    def spellings(self) -> Iterator[list[tuple[int, str]]]:
        query = "SELECT user, spelling FROM spellings WHERE (user, spelling) > (?, ?) ORDER BY user, spelling LIMIT ?"
        found = self._read(query, b"", "", SPELLINGS_AT_A_TIME)
        while found:
            yield [(int.from_bytes(user), spelling) for user, spelling in found]
            found = self._read(query, *found[-1], SPELLINGS_AT_A_TIME)

    def move(self, moves: Sequence[Move]) -> None:
        query = "SELECT key, outcomes, row, spelling FROM entries WHERE user = ? ORDER BY number"
        with self._transaction() as writer:
            for user, spelling, owner in moves:
                journal = [Entry(*found) for found in writer.execute(query, [_key(user)])]
                _delete_journal(writer, user)
                _append(writer, {user: [entry for entry in journal if entry.spelling != spelling]})
                _append(writer, {owner: [entry for entry in journal if entry.spelling == spelling]})
                writer.execute(_REVISE, [_key(user)])
                _note_changes(writer, [user])
            _delete_derived(writer, [move.user for move in moves], ["state"])

    def revisions(self, users: Sequence[int]) -> list[Revision]:
        query = "SELECT erased_until, corrections FROM revisions WHERE user = ?"
        found = (self._read(query, _key(user)) for user in users)
        return [Revision(*rows[0]) if rows else Revision(0, 0) for rows in found]

    def get(self, model: str, kind: Kind, user: int) -> bytes | None:
        query = "SELECT value FROM derived WHERE model = ? AND kind = ? AND user = ?"
        return next(iter(self._column(query, model, kind, _key(user))), None)

    def put(self, model: str, kind: Kind, values: Mapping[int, Derived]) -> None:
        rows = ({"model": model, "kind": kind, "user": _key(user), **x._asdict()} for user, x in values.items())
        with self._transaction(durable=kind != "state") as writer:
            writer.executemany(_PUT, rows)

    def erase(self, until: Mapping[int, int]) -> dict[int, int]:
        counts = {}
        with self._transaction() as writer:
            for user, time in until.items():
                writer.execute(_TOMBSTONE, {"user": _key(user), "until": time})
                counts[user] = _delete_journal(writer, user)
                counts[user] += writer.execute("DELETE FROM old_journals WHERE user = ?", [_key(user)]).rowcount
            _delete_derived(writer, list(until), ["state", "log"])
            _note_changes(writer, until)
        return counts

    def scrub(self) -> list[str]:
        """`secure_delete` would miss the copies that a row left behind when it moved between pages."""
        with self._reported(), self._writing:
            self._writer.execute("PRAGMA synchronous = FULL")
            self._writer.execute("VACUUM")
            is_blocked, _, _ = self._writer.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
        if is_blocked:
            raise UnavailableError(f"Another program is reading {self._path}, so its -wal file cannot be emptied.")
        return []

    def use(self, model: str) -> None:
        with self._transaction() as writer:
            writer.execute("INSERT OR REPLACE INTO models (model) VALUES (?)", [model])
        for older in self._column("SELECT model FROM models ORDER BY number DESC LIMIT -1 OFFSET ?", MODELS_KEPT):
            self._drop(older)

    def logged(self, *times: int) -> list[int]:
        if times:
            with self._transaction() as writer:
                writer.executemany("INSERT OR IGNORE INTO logs VALUES (?)", [[time] for time in times])
        return self._column("SELECT * FROM logs")

    def signature(self) -> str:
        return "" if self._is_version_1() else self._column("SELECT value FROM signature")[0]

    def replace_signature(self, old: str, new: str) -> bool:
        with self._transaction() as writer:
            return writer.execute("UPDATE signature SET value = ? WHERE value = ?", [new, old]).rowcount == 1

    def old_journals(self) -> Iterator[dict[int, list[str]]]:
        table = "journal" if self._is_version_1() else "old_journals"
        query = f"SELECT entry FROM {table} WHERE user = ? ORDER BY number"
        while users := self._column(f"SELECT DISTINCT user FROM {table} LIMIT ?", OLD_JOURNALS_AT_A_TIME):
            yield {int.from_bytes(user): self._column(query, user) for user in users}

    def replace_old_journals(self, entries: Entries) -> None:
        with self._transaction() as writer:
            for user, journal in entries.items():
                if writer.execute("DELETE FROM old_journals WHERE user = ?", [_key(user)]).rowcount:
                    _append(writer, {user: journal})

    def probe(self, size: int) -> bool:
        self._check_in_place()
        if not self._writing.acquire(blocking=False):
            return False
        try:
            with self._reported():
                return self._write_without_waiting(size)
        finally:
            self._writing.release()

    def close(self) -> None:
        with self._reading, self._writing:
            self._reader.close()
            self._writer.close()

    def _create_or_check(self) -> None:
        with self._transaction() as writer:
            query = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
            application, version, tables = writer.execute(query).fetchone()
            if tables and application != _APPLICATION:
                raise InputError(f"{self._path} is another program's database. Give --states a new file.")
            files.check_version(str(self._path), version, FORMAT_VERSION)
            if not tables:
                writer.execute("PRAGMA user_version = 0")
                _migrate(writer)

    def _is_version_1(self) -> bool:
        return self._column("PRAGMA user_version") == [1]

    def _drop(self, model: str) -> None:
        """Deletes in short transactions, so that posted events get their turn in between."""
        statement = "DELETE FROM derived WHERE rowid IN (SELECT rowid FROM derived WHERE model = ? LIMIT ?)"
        while True:
            with self._transaction(durable=False) as writer:
                # The index has "log" before "state", and first of all the mark that says that the log is whole.
                if not writer.execute(statement, [model, _DELETED_AT_A_TIME]).rowcount:
                    writer.execute("DELETE FROM models WHERE model = ?", [model])
                    return

    def _write_without_waiting(self, size: int) -> bool:
        self._writer.execute("PRAGMA busy_timeout = 0")
        self._writer.execute("PRAGMA synchronous = NORMAL")
        try:
            self._writer.execute("INSERT INTO probe VALUES (randomblob(?))", [size])
            self._writer.execute("DELETE FROM probe")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorname.startswith("SQLITE_BUSY"):
                return False
            raise
        finally:
            self._writer.execute(f"PRAGMA busy_timeout = {_WAIT_SECONDS * 1000}")
        return True

    def _check_in_place(self) -> None:
        """SQLite would go on writing to a file that was deleted, and all that would be lost at the next start."""
        if not self._path.exists() or self._path.stat().st_ino != self._inode:
            raise UnavailableError(f"--states={self._path} was deleted or replaced. Start the service again.")

    def _read(self, query: str, *values: object) -> list[tuple]:
        with self._reported(), self._reading:
            return self._reader.execute(query, values).fetchall()

    def _column(self, query: str, *values: object) -> list:
        return [cell for (cell,) in self._read(query, *values)]

    @contextlib.contextmanager
    def _transaction(self, durable: bool = True) -> Iterator[sqlite3.Connection]:
        """One that is `durable` is on the disk when the block ends."""
        self._check_in_place()
        with self._reported(), self._writing, self._writer as writer:
            writer.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            writer.execute("BEGIN IMMEDIATE")
            yield writer

    @contextlib.contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise UnavailableError(f"--states={self._path} cannot be used: {error}.") from None


def _migrate(writer: sqlite3.Connection) -> None:
    (version,) = writer.execute("PRAGMA user_version").fetchone()
    for later in range(version + 1, FORMAT_VERSION + 1):
        for statement in _SCHEMA[later]:
            writer.execute(statement)
        writer.execute(f"PRAGMA user_version = {later}")
    writer.execute(_CREATE_FEED)


def _append(writer: sqlite3.Connection, entries: Entries) -> int:
    rows = [{"user": _key(user), **entry._asdict()} for user, journal in entries.items() for entry in journal]
    writer.executemany(_NOTE_SPELLING, rows)
    changed = writer.executemany(_APPEND, rows).rowcount
    if changed:
        _note_changes(writer, [user for user, journal in entries.items() if journal])
    return changed


def _note_changes(writer: sqlite3.Connection, users: Iterable[int]) -> None:
    writer.executemany("INSERT OR REPLACE INTO feed (user) VALUES (?)", [[_key(user)] for user in users])


def _delete_journal(writer: sqlite3.Connection, user: int) -> int:
    writer.execute("DELETE FROM spellings WHERE user = ?", [_key(user)])
    return writer.execute("DELETE FROM entries WHERE user = ?", [_key(user)]).rowcount


def _delete_derived(writer: sqlite3.Connection, users: Sequence[int], kinds: Sequence[Kind]) -> None:
    """Of every model, even one that is no longer kept: a replica that was never reloaded still saves states."""
    models = [model for (model,) in writer.execute("SELECT DISTINCT model FROM derived")]
    rows = itertools.product(models, kinds, map(_key, users))
    writer.executemany("DELETE FROM derived WHERE model = ? AND kind = ? AND user = ?", rows)


def _key(user: int) -> bytes:
    return user.to_bytes(8)
