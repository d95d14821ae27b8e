"""The service's database in Redis or Valkey. A journal is a sorted set, whose scores number its entries."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import redis

from hetero_mmoe import files
from hetero_mmoe.errors import InputError
from hetero_mmoe.service.database import FORMAT_VERSION, MODELS_KEPT, Kind, UnavailableError

_PREFIX, _SECONDS = "hetero_mmoe", 10
_APPEND = """
local added = 0
for i, journal in ipairs(KEYS) do
    added = added + redis.call('ZADD', journal, 'NX', redis.call('ZCARD', journal), ARGV[i])
end
return added
"""


class RedisDatabase:
    def __init__(self, url: str) -> None:
        try:
            timeouts = {"socket_timeout": _SECONDS, "socket_connect_timeout": _SECONDS}
            client = redis.Redis.from_url(re.sub("^valkey", "redis", url), **timeouts)
        except ValueError:  # its text might show the password
            raise InputError("--states must be a file, or a URL such as redis://localhost:6379/0.") from None
        self._redis = cast(Any, client)  # its hints allow for text, which this client never returns
        with _reported():
            self._redis.set(key := f"{_PREFIX}:format_version", FORMAT_VERSION, nx=True)
            files.check_version("--states", int(self._redis.get(key)), FORMAT_VERSION)
            settings = self._redis.info()
        self.notices = list[str]()
        if not settings.get("aof_enabled", True):
            self.notices.append("If Redis itself is killed, it loses the latest events. Give it `appendonly yes`.")
        if settings.get("maxmemory") and settings.get("maxmemory_policy", "").startswith("allkeys"):
            raise InputError("That Redis would evict users' events. Give it `maxmemory-policy noeviction`.")

    def append(self, entries: Mapping[int, Sequence[str]]) -> int:
        journals = [_journal(user) for user, own in entries.items() for _ in own]
        with _reported():
            return self._redis.eval(_APPEND, len(journals), *journals, *(x for own in entries.values() for x in own))

    def entries(self, user: int, start: int) -> list[str]:
        with _reported():
            return [entry.decode() for entry in self._redis.zrange(_journal(user), start, -1)]

    def get(self, model: str, kind: Kind, user: int) -> bytes | None:
        with _reported():
            return self._redis.hget(f"{_PREFIX}:{kind}:{model}", user)

    def put(self, model: str, kind: Kind, values: Mapping[int, bytes]) -> None:
        with _reported():
            self._redis.hset(f"{_PREFIX}:{kind}:{model}", mapping=values)

    def use(self, model: str) -> None:
        with _reported():
            self._redis.zadd(models := f"{_PREFIX}:models", {model: self._redis.incr(f"{_PREFIX}:loads")})
            for older in map(bytes.decode, self._redis.zrange(models, 0, -MODELS_KEPT - 1)):
                self._redis.unlink(f"{_PREFIX}:log:{older}", f"{_PREFIX}:state:{older}")
                self._redis.zrem(models, older)

    def logged(self, *times: int) -> list[int]:
        with _reported():
            if times:
                self._redis.sadd(f"{_PREFIX}:logs", *times)
            return list(map(int, self._redis.smembers(f"{_PREFIX}:logs")))

    def close(self) -> None:
        self._redis.close()


def _journal(user: int) -> str:
    return f"{_PREFIX}:journal:{user}"


@contextlib.contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except redis.RedisError as error:
        raise UnavailableError(f"The Redis of --states cannot be used: {str(error)[:200]}") from None
