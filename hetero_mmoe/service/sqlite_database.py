"""The service's database in an SQLite file."""

import contextlib
import sqlite3
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import xxhash

from hetero_mmoe import files
from hetero_mmoe.errors import InputError
from hetero_mmoe.service.database import FORMAT_VERSION, MODELS_KEPT, Kind, UnavailableError

_APPLICATION = int.from_bytes(b"HMUS")
_SCHEMA = (
    """CREATE TABLE journal (
        user BLOB, number INTEGER, digest BLOB, entry TEXT, PRIMARY KEY (user, number), UNIQUE (user, digest)
    )""",
    "CREATE TABLE derived (model TEXT, kind TEXT, user BLOB, value BLOB, PRIMARY KEY (model, kind, user))",
    "CREATE TABLE models (number INTEGER PRIMARY KEY, model TEXT UNIQUE)",
    "CREATE TABLE logs (time INTEGER PRIMARY KEY)",
    f"PRAGMA application_id = {_APPLICATION}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)
_APPEND = """INSERT OR IGNORE INTO journal
    SELECT :user, coalesce(max(number) + 1, 0), :digest, :entry FROM journal WHERE user = :user"""


class SqliteDatabase:
    """Reads have a connection of their own, so that they never wait for a write to reach the disk."""

    def __init__(self, path: Path) -> None:
        self._path, self.notices = path, list[str]()
        self._reading, self._writing = threading.Lock(), threading.Lock()
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(mode=0o600)
        with self._reported(), contextlib.ExitStack() as unless_usable:
            self._reader, self._writer = (
                sqlite3.connect(path, timeout=30, isolation_level=None, check_same_thread=False) for _ in range(2)
            )
            unless_usable.callback(self.close)
            self._create_or_check()
            self._writer.execute("PRAGMA journal_mode = WAL")
            unless_usable.pop_all()

    def append(self, entries: Mapping[int, Sequence[str]]) -> int:
        rows = (
            {"user": _key(user), "digest": xxhash.xxh3_128_digest(entry.encode()), "entry": entry}
            for user, own in entries.items()
            for entry in own
        )
        with self._transaction() as writer:
            return writer.executemany(_APPEND, rows).rowcount

    def entries(self, user: int, start: int) -> list[str]:
        return self._column(
            "SELECT entry FROM journal WHERE user = ? AND number >= ? ORDER BY number", _key(user), start
        )

    def get(self, model: str, kind: Kind, user: int) -> bytes | None:
        query = "SELECT value FROM derived WHERE model = ? AND kind = ? AND user = ?"
        return next(iter(self._column(query, model, kind, _key(user))), None)

    def put(self, model: str, kind: Kind, values: Mapping[int, bytes]) -> None:
        rows = ((model, kind, _key(user), value) for user, value in values.items())
        with self._transaction(durable=kind != "state") as writer:
            writer.executemany("INSERT OR REPLACE INTO derived VALUES (?, ?, ?, ?)", rows)

    def use(self, model: str) -> None:
        with self._transaction() as writer:
            writer.execute("INSERT OR REPLACE INTO models (model) VALUES (?)", [model])
            query = "SELECT model FROM models ORDER BY number DESC LIMIT -1 OFFSET ?"
            older = writer.execute(query, [MODELS_KEPT]).fetchall()
            writer.executemany("DELETE FROM derived WHERE model = ?", older)
            writer.executemany("DELETE FROM models WHERE model = ?", older)

    def logged(self, *times: int) -> list[int]:
        if times:
            with self._transaction() as writer:
                writer.executemany("INSERT OR IGNORE INTO logs VALUES (?)", [[time] for time in times])
        return self._column("SELECT * FROM logs")

    def close(self) -> None:
        self._reader.close()
        self._writer.close()

    def _create_or_check(self) -> None:
        with self._transaction() as writer:
            query = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
            application, version, tables = writer.execute(query).fetchone()
            if tables and application != _APPLICATION:
                raise InputError(f"{self._path} is another program's database. Give --states a new file.")
            files.check_version(str(self._path), version, FORMAT_VERSION)
            for statement in () if tables else _SCHEMA:
                writer.execute(statement)

    def _column(self, query: str, *values: object) -> list:
        with self._reported(), self._reading:
            return [cell for (cell,) in self._reader.execute(query, values)]

    @contextlib.contextmanager
    def _transaction(self, durable: bool = True) -> Iterator[sqlite3.Connection]:
        """One that is `durable` is on the disk when the block ends."""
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


def _key(user: int) -> bytes:
    return user.to_bytes(8)
