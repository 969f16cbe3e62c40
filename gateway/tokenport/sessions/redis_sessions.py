"""Sessions in Redis or Valkey, where any gateway can go on with them.

A session's traces are a list that only grows. So a gateway keeps a copy, and fetches only the end.
A server that restarts from a snapshot has a shorter list, so each script first checks the copy.
"""

import logging
from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from hashlib import sha1, sha256
from time import monotonic

import msgspec

from tokenport.config.schema import Limits
from tokenport.control.storage.redis_server import CALL_SECONDS, LUA_NOW, RedisServer
from tokenport.control.storage.state_store import StoreAway
from tokenport.errors import ApiError
from tokenport.sessions.records import SESSION_FORMAT, SessionSettings, Trace
from tokenport.sessions.session_log import SessionLog
from tokenport.sessions.session_store import (
    Owner,
    session_ended,
    session_exists,
    too_many_sessions,
)

log = logging.getLogger(__name__)

# So long after its end, a session is still known to have ended, and a long call can revive it.
_GRACE_SECONDS = 3600

# The keys are the session's hash, its list of traces, and the index of all sessions.
_COMMON = f"""{LUA_NOW}
local nonce, ttl, expires = unpack(redis.call('HMGET', KEYS[1], 'nonce', 'ttl', 'expires'))
local function renew()
  redis.call('HSET', KEYS[1], 'expires', now + ttl)
  redis.call('ZADD', KEYS[3], now + ttl, KEYS[1])
  for at = 1, 2 do redis.call('EXPIRE', KEYS[at], math.ceil(ttl) + {_GRACE_SECONDS}) end
end
local function has_copy()
  if ARGV[2] == '0' then return true end
  return redis.sha1hex(redis.call('LINDEX', KEYS[2], ARGV[2] - 1) or '') == ARGV[3]
end
"""
_CREATE = f"""{_COMMON}
if nonce and tonumber(expires) > now then return 'exists' end
redis.call('ZREMRANGEBYSCORE', KEYS[3], '-inf', now)
if redis.call('ZCARD', KEYS[3]) >= tonumber(ARGV[4]) then return 'full' end
redis.call('DEL', KEYS[2])
redis.call('HSET', KEYS[1], 'nonce', ARGV[1], 'ttl', ARGV[2], 'settings', ARGV[3])
ttl = ARGV[2]
renew()
return 'created'
"""
_FIND = f"""{_COMMON}
if not expires then return false end
if not nonce or tonumber(expires) <= now then return {{}} end
renew()
local settings, start = '', ARGV[2]
if nonce ~= ARGV[1] or not has_copy() then
  settings, start = redis.call('HGET', KEYS[1], 'settings'), 0
end
return {{settings, redis.call('LRANGE', KEYS[2], start, -1), tostring(now)}}
"""
_APPEND = f"""{_COMMON}
if not expires then return 'ended' end
if nonce == ARGV[1] then
  if now > tonumber(ARGV[4]) then return 'late' end
  if not has_copy() then return 'lost' end
  for at = 5, #ARGV do redis.call('RPUSH', KEYS[2], ARGV[at]) end
  renew()
end
return 'done'
"""
_DELETE = f"""
redis.call('HDEL', KEYS[1], 'nonce', 'settings')
redis.call('EXPIRE', KEYS[1], {_GRACE_SECONDS})
redis.call('DEL', KEYS[2])
redis.call('ZREM', KEYS[3], KEYS[1])
"""
_NAMES = f"{LUA_NOW} return redis.call('ZRANGEBYSCORE', KEYS[1], now, '+inf')"
_TRACES = msgspec.msgpack.Decoder(Trace)
_FAILURES = {b"late": "answered too late", b"lost": "has lost traces that this call builds on"}


class _SessionCopy(SessionLog):
    last_hash = ""
    """The SHA-1 of the last trace as it is stored, the only hash that a script can compute."""

    @property
    def identity(self) -> list[str | int]:
        return [self.settings.nonce, len(self.traces), self.last_hash]

    def add_stored(self, stored: list[bytes]) -> None:
        if stored:
            self.add(map(_TRACES.decode, stored))
            self.last_hash = sha1(stored[-1], usedforsecurity=False).hexdigest()


class RedisSessions:
    def __init__(self, server: RedisServer, limits: Callable[[], Limits]) -> None:
        self._server, self._limits = server, limits
        self._copies: OrderedDict[str, _SessionCopy] = OrderedDict()
        self._size = 0
        self._clock_offset = 0.0
        """What makes the server's time of `monotonic`, or a little more."""

    async def create(self, owner: Owner, settings: SessionSettings) -> None:
        limit, keys = self._limits().max_sessions, self._keys(owner, settings.id)
        values = [settings.nonce, settings.ttl, msgspec.json.encode(settings), limit]
        result = await self._server.run(_CREATE, keys, values)
        if result != b"created":
            raise session_exists(settings.id) if result == b"exists" else too_many_sessions(limit)

    async def find(self, owner: Owner, name: str) -> SessionLog | None:
        keys = self._keys(owner, name)
        copy = self._copies.get(keys[0])
        known, asked_at = copy.identity if copy else ["", 0, ""], monotonic()
        found = await self._server.run(_FIND, keys, known)
        if copy and copy.identity != known:
            # Another request has added to the copy meanwhile.
            return await self.find(owner, name)
        self._forget(keys[0])
        if found is None:
            return None
        if not found:
            raise session_ended(name)
        if found[0] or not copy:
            copy = _SessionCopy(owner, _settings(found[0]))
            if copy.settings.nonce == known[0]:
                log.warning("the store has lost some traces of the session '%s'", name)
        copy.add_stored(found[1])
        self._clock_offset = float(found[2]) - asked_at
        self._copies[keys[0]] = copy
        self._size += copy.size
        limits = self._limits()
        while self._size > limits.max_recorded_tokens or len(self._copies) > limits.max_sessions:
            self._forget(next(iter(self._copies)))
        return copy

    async def names(self, owner: Owner) -> list[str]:
        start, _, index = self._keys(owner, "")
        keys = map(bytes.decode, await self._server.run(_NAMES, [index], []))
        return [key.removeprefix(start) for key in keys if key.startswith(start)]

    def in_use(self, session: SessionLog) -> AbstractContextManager[object]:
        return nullcontext()

    def check_room(self, tokens: int) -> None:
        """Leave the total to the server's own maxmemory."""

    async def append(self, session: SessionLog, traces: list[Trace]) -> None:
        assert isinstance(session, _SessionCopy)
        # A server that was frozen must not record a call that has failed meanwhile.
        name, deadline = session.settings.id, monotonic() + self._clock_offset + CALL_SECONDS
        values = [*session.identity, deadline, *map(msgspec.msgpack.encode, traces)]
        result = await self._server.run(_APPEND, self._keys(session.owner, name), values)
        if result == b"ended":
            raise session_ended(name)
        if result in _FAILURES:
            raise StoreAway(f"Redis or Valkey {_FAILURES[result]}")

    async def delete(self, session: SessionLog) -> None:
        keys = self._keys(session.owner, session.settings.id)
        await self._server.run(_DELETE, keys, [])
        self._forget(keys[0])

    def _forget(self, key: str) -> None:
        if copy := self._copies.pop(key, None):
            self._size -= copy.size

    def _keys(self, owner: Owner, name: str) -> list[str]:
        own = f"{sha256(repr(owner).encode()).hexdigest()[:16]}:{name}"
        return [self._server.key(each) for each in (f"session:{own}", f"traces:{own}", "sessions")]


def _settings(data: bytes) -> SessionSettings:
    if (found := msgspec.json.decode(data)["format"]) > SESSION_FORMAT:
        message = f"This session has the format {found}, which only a later release can read."
        raise ApiError(message, code="store_unavailable", status=503)
    return msgspec.json.decode(data, type=SessionSettings)
