"""The service's database in Redis or Valkey. Its keys, after `hetero_mmoe:`, are these.

rows:USER                a list: the journal
keys:USER                a hash: for each entry's key, its position in that list, its outcomes and its spelling
spellings                a sorted set of USER:SPELLING
revisions                a hash with the fields USER:erased_until and USER:corrections
feed                     a sorted set of users, by the number of their latest change
changes                  the number of the latest change of all
state:MODEL, log:MODEL   hashes by user
journal:USER             a sorted set: a journal of format version 1, until a model is loaded
"""

import contextlib
import itertools
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, cast, get_args

import redis

from hetero_mmoe.errors import InputError
from hetero_mmoe.service.database import (
    FORMAT_VERSION,
    MODELS_KEPT,
    OLD_JOURNALS_AT_A_TIME,
    SPELLINGS_AT_A_TIME,
    USERS_AT_A_TIME,
    Derived,
    Entries,
    FeedPosition,
    Kind,
    Move,
    Revision,
    UnavailableError,
)
from hetero_mmoe.storage import files

_PREFIX = "hetero_mmoe"
_REVISIONS = f"{_PREFIX}:revisions"
_SPELLINGS = f"{_PREFIX}:spellings"
_FEED = f"{_PREFIX}:feed"
_CHANGES = f"{_PREFIX}:changes"
_SIGNATURE = f"{_PREFIX}:signature"
_VERSION = f"{_PREFIX}:format_version"
_HAS_OLD_JOURNALS = f"{_PREFIX}:has_old_journals"
_WAIT_SECONDS = 10
_REWRITE_SECONDS = 600
_SCANNED_AT_A_TIME = 1000

# A script is atomic. A full Redis refuses it if its first write needs memory, and else lets it finish.
_NOTE_CHANGE_FUNCTION = f"""
local function note_change(user) redis.call('ZADD', '{_FEED}', redis.call('INCR', '{_CHANGES}'), user) end
"""
_APPEND_FUNCTION = f"""{_NOTE_CHANGE_FUNCTION}
local function append(user, key, outcomes, row, spelling)
    local rows, keys = '{_PREFIX}:rows:' .. user, '{_PREFIX}:keys:' .. user
    local position, before = string.match(redis.call('HGET', keys, key) or '', '(%d+):([^:]*)')
    if before == outcomes then return 0 end
    if position then
        redis.call('LSET', rows, position, row)
        redis.call('HINCRBY', '{_REVISIONS}', user .. ':corrections', 1)
    else
        position = redis.call('RPUSH', rows, row) - 1
    end
    redis.call('HSET', keys, key, position .. ':' .. outcomes .. ':' .. spelling)
    if spelling ~= '' then redis.call('ZADD', '{_SPELLINGS}', 0, user .. ':' .. spelling) end
    note_change(user)
    return 1
end
"""
_APPEND = f"""{_APPEND_FUNCTION}
local added = 0
for i = 1, #ARGV, 5 do added = added + append(unpack(ARGV, i, i + 4)) end
return added
"""
_REPLACE_OLD = f"""{_APPEND_FUNCTION}
for i = 1, #ARGV, 5 do
    if redis.call('EXISTS', '{_PREFIX}:journal:' .. ARGV[i]) == 1 then append(unpack(ARGV, i, i + 4)) end
end
for i = 1, #ARGV, 5 do redis.call('UNLINK', '{_PREFIX}:journal:' .. ARGV[i]) end
"""
_MOVE = f"""{_APPEND_FUNCTION}
for i = 1, #ARGV, 3 do
    local user, moved, owner = unpack(ARGV, i, i + 2)
    redis.call('ZREM', '{_SPELLINGS}', user .. ':' .. moved)
    local rows = redis.call('LRANGE', '{_PREFIX}:rows:' .. user, 0, -1)
    local keys = redis.call('HGETALL', '{_PREFIX}:keys:' .. user)
    redis.call('DEL', '{_PREFIX}:rows:' .. user, '{_PREFIX}:keys:' .. user)
    local entries = {{}}
    for j = 1, #keys, 2 do
        local position, outcomes, spelling = string.match(keys[j + 1], '(%d+):([^:]*):(.*)')
        entries[position + 1] = {{spelling == moved and owner or user, keys[j], outcomes, rows[position + 1], spelling}}
    end
    for _, entry in ipairs(entries) do append(unpack(entry)) end
    redis.call('HINCRBY', '{_REVISIONS}', user .. ':corrections', 1)
    note_change(user)
end
"""
_PUT = f"""
for i = 1, #ARGV, 3 do
    local user, value, erased_until = unpack(ARGV, i, i + 2)
    if (redis.call('HGET', '{_REVISIONS}', user .. ':erased_until') or '0') == erased_until then
        redis.call('HSET', KEYS[1], user, value)
    end
end
"""
_ERASE = f"""{_NOTE_CHANGE_FUNCTION}
local counts = {{}}
for i = 1, #ARGV, 2 do
    local user, time = unpack(ARGV, i, i + 1)
    local rows, old, tombstone = '{_PREFIX}:rows:' .. user, '{_PREFIX}:journal:' .. user, user .. ':erased_until'
    table.insert(counts, redis.call('LLEN', rows) + redis.call('ZCARD', old))
    redis.call('DEL', rows, old, '{_PREFIX}:keys:' .. user)
    redis.call('ZREMRANGEBYLEX', '{_SPELLINGS}', '[' .. user .. ':', '(' .. user .. ';')
    redis.call('HDEL', '{_REVISIONS}', user .. ':corrections')
    if redis.call('HINCRBY', '{_REVISIONS}', tombstone, 1) < tonumber(time) then
        redis.call('HSET', '{_REVISIONS}', tombstone, time)
    end
    note_change(user)
end
return counts
"""
_REPLACE = """
if (redis.call('GET', KEYS[1]) or '') ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[2])
return 1
"""


class RedisDatabase:
    def __init__(self, url: str) -> None:
        try:
            timeouts = {"socket_timeout": _WAIT_SECONDS, "socket_connect_timeout": _WAIT_SECONDS}
            client = redis.Redis.from_url(re.sub("^valkey", "redis", url), **timeouts)
        except ValueError:  # its text might show the password
            raise InputError("--states must be a file, or a URL such as redis://localhost:6379/0.") from None
        self._redis = cast(Any, client)  # its hints allow for text, which this client never returns
        with _reported(), contextlib.ExitStack() as unless_usable:
            unless_usable.callback(self.close)
            self._check_settings()
            self._create_or_check()
            unless_usable.pop_all()

    def upgrade(self) -> None:
        with _reported():
            if self._version() == 1:
                self._redis.mset({_HAS_OLD_JOURNALS: 1, _VERSION: FORMAT_VERSION})

    def append(self, entries: Entries) -> int:
        with _reported():
            return self._redis.eval(_APPEND, 0, *_arguments(entries))

    def rows(self, user: int, start: int) -> list[str]:
        return self.journals({user: start})[user]

    def journals(self, starts: Mapping[int, int]) -> dict[int, list[str]]:
        with _reported(), self._redis.pipeline(transaction=False) as pipeline:
            for user, start in starts.items():
                pipeline.lrange(f"{_PREFIX}:rows:{user}", start, -1)
            found = pipeline.execute()
        return {user: [row.decode() for row in rows] for user, rows in zip(starts, found, strict=True)}

    def users(self) -> Iterator[list[int]]:
        with _reported():
            names = self._scan(f"{_PREFIX}:rows:*")
            users = (int(name.rpartition(b":")[2]) for name in names)
            found = set(itertools.islice(users, USERS_AT_A_TIME))
            while found:
                yield list(found)
                found = set(itertools.islice(users, USERS_AT_A_TIME))

    def feed_position(self) -> FeedPosition:
        """A Redis that was started again, or took over from another, may lack the last writes. It has a new id."""
        with _reported(), self._redis.pipeline(transaction=False) as pipeline:
            server, number = pipeline.info("server").get(_CHANGES).execute()
        return FeedPosition(str(server.get("run_id")), int(number or 0))

    def changed_users(self, after: int) -> list[int]:
        with _reported():
            return list(map(int, self._redis.zrangebyscore(_FEED, f"({after}", "+inf")))

    def spellings(self) -> Iterator[list[tuple[int, str]]]:
        with _reported():
            found = self._redis.zrangebylex(_SPELLINGS, "-", "+", 0, SPELLINGS_AT_A_TIME)
            while found:
                pairs = (member.decode().split(":", 1) for member in found)
                yield [(int(user), spelling) for user, spelling in pairs]
                found = self._redis.zrangebylex(_SPELLINGS, b"(" + found[-1], "+", 0, SPELLINGS_AT_A_TIME)

    def move(self, moves: Sequence[Move]) -> None:
        with _reported():
            self._redis.eval(_MOVE, 0, *itertools.chain.from_iterable(moves))
            self._delete_derived([move.user for move in moves], ["state"])

    def revisions(self, users: Sequence[int]) -> list[Revision]:
        fields = [f"{user}:{field}" for user in users for field in Revision._fields]
        with _reported():
            values = [int(value or 0) for value in self._redis.hmget(_REVISIONS, fields)]
        return list(map(Revision, values[::2], values[1::2]))

    def get(self, model: str, kind: Kind, user: int) -> bytes | None:
        with _reported():
            return self._redis.hget(f"{_PREFIX}:{kind}:{model}", user)

    def put(self, model: str, kind: Kind, values: Mapping[int, Derived]) -> None:
        arguments = (argument for user, derived in values.items() for argument in (user, *derived))
        with _reported():
            self._redis.eval(_PUT, 1, f"{_PREFIX}:{kind}:{model}", *arguments)

    def erase(self, until: Mapping[int, int]) -> dict[int, int]:
        with _reported():
            counts = self._redis.eval(_ERASE, 0, *itertools.chain.from_iterable(until.items()))
            self._delete_derived(list(until), get_args(Kind))
        return dict(zip(until, counts, strict=True))

    def scrub(self) -> list[str]:
        """The append-only file has every write since it was last rewritten, and a snapshot all that was there then."""
        with _reported():
            try:
                self._rewrite("BGREWRITEAOF", "aof_last_bgrewrite_status")
                if self._redis.info().get("rdb_saves") or self._redis.config_get("save").get("save"):
                    self._rewrite("BGSAVE", "rdb_last_bgsave_status")
            except redis.ResponseError as error:  # a managed Redis withholds these commands
                return [
                    f"Redis's files may still hold the users' data, since it refused a command ({str(error)[:100]}). "
                    "Have its administrator run BGREWRITEAOF and BGSAVE."
                ]
        return []

    def use(self, model: str) -> None:
        models = f"{_PREFIX}:models"
        with _reported():
            self._redis.zadd(models, {model: self._redis.incr(f"{_PREFIX}:loads")})
            for older in map(bytes.decode, self._redis.zrange(models, 0, -MODELS_KEPT - 1)):
                self._redis.unlink(f"{_PREFIX}:log:{older}", f"{_PREFIX}:state:{older}")
                self._redis.zrem(models, older)

    def logged(self, *times: int) -> list[int]:
        with _reported():
            if times:
                self._redis.sadd(f"{_PREFIX}:logs", *times)
            return list(map(int, self._redis.smembers(f"{_PREFIX}:logs")))

    def signature(self) -> str:
        with _reported():
            return (self._redis.get(_SIGNATURE) or b"").decode()

    def replace_signature(self, old: str, new: str) -> bool:
        with _reported():
            return bool(self._redis.eval(_REPLACE, 1, _SIGNATURE, old, new))

    def old_journals(self) -> Iterator[dict[int, list[str]]]:
        with _reported():
            if self._version() > 1 and not self._redis.exists(_HAS_OLD_JOURNALS):
                return
            names = self._scan(f"{_PREFIX}:journal:*")
            while lot := list(itertools.islice(names, OLD_JOURNALS_AT_A_TIME)):
                journals = {int(name.rpartition(b":")[2]): self._redis.zrange(name, 0, -1) for name in lot}
                yield {user: [entry.decode() for entry in journal] for user, journal in journals.items()}
            if next(self._scan(f"{_PREFIX}:journal:*"), None) is None:
                self._redis.delete(_HAS_OLD_JOURNALS)

    def replace_old_journals(self, entries: Entries) -> None:
        with _reported():
            self._redis.eval(_REPLACE_OLD, 0, *_arguments(entries))

    def probe(self, size: int) -> bool:
        with _reported():
            self._check_settings()
            self._redis.set(f"{_PREFIX}:probe", bytes(size))
            self._redis.delete(f"{_PREFIX}:probe")
        return True

    def close(self) -> None:
        self._redis.close()

    def _check_settings(self) -> None:
        settings = self._redis.info()
        if settings.get("cluster_enabled"):
            raise UnavailableError(
                "That Redis is in cluster mode, where a request's events cannot be written all or none. "
                "Give --states one with `cluster-enabled no`."
            )
        if not settings.get("aof_enabled", True):
            raise UnavailableError(
                "That Redis has no append-only file, so it would lose users' events when it stops. While it runs, send "
                "it `CONFIG SET appendonly yes`, which keeps its data. Then put `appendonly yes` in its configuration."
            )
        if settings.get("maxmemory") and settings.get("maxmemory_policy", "").startswith("allkeys"):
            raise UnavailableError("That Redis would evict users' events. Give it `maxmemory-policy noeviction`.")

    def _create_or_check(self) -> None:
        if not self._version():
            self._redis.set(_VERSION, FORMAT_VERSION)
        files.check_version("--states", self._version(), FORMAT_VERSION)

    def _version(self) -> int:
        return int(self._redis.get(_VERSION) or 0)

    def _delete_derived(self, users: Sequence[int], kinds: Iterable[Kind]) -> None:
        """Not only of the models that are kept: a replica that was never reloaded still saves states."""
        for kind in kinds:
            for name in self._scan(f"{_PREFIX}:{kind}:*"):
                self._redis.hdel(name, *users)

    def _scan(self, pattern: str) -> Iterator[bytes]:
        return self._redis.scan_iter(pattern, _SCANNED_AT_A_TIME)

    def _rewrite(self, command: str, status: str) -> None:
        """Has Redis write a file anew, and waits for that. A rewrite that is under way may have begun too early."""
        deadline = time.monotonic() + _REWRITE_SECONDS
        while True:
            self._wait_until_idle(deadline)
            try:
                self._redis.execute_command(command)
                break
            except redis.ResponseError as error:
                if not re.search("in progress|child process", str(error)):  # another client was quicker
                    raise
        if self._wait_until_idle(deadline)[status] != "ok":
            raise UnavailableError(f"Redis's {command} failed. Its own log says why.")

    def _wait_until_idle(self, deadline: float) -> dict[str, Any]:
        while time.monotonic() < deadline:
            state = self._redis.info("persistence")
            if not any(map(state.get, ("aof_rewrite_in_progress", "aof_rewrite_scheduled", "rdb_bgsave_in_progress"))):
                return state
            time.sleep(0.05)
        raise UnavailableError(f"Redis has not rewritten its files in {_REWRITE_SECONDS} seconds.")


def _arguments(entries: Entries) -> list[object]:
    return [argument for user, journal in entries.items() for entry in journal for argument in (user, *entry)]


@contextlib.contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except redis.RedisError as error:
        raise UnavailableError(f"The Redis of --states cannot be used: {str(error)[:200]}") from None
