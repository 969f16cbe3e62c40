"""The models' states in Redis or Valkey."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from tokenport.control.storage.redis_server import LUA_NOW, RedisServer
from tokenport.control.storage.state_store import StoreAway

# A gateway that has been silent for this long counts as dead.
_ALIVE_SECONDS = 5

_SWAP = """
if (redis.call('GET', KEYS[1]) or '') ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[2])
return 1
"""
_HOLD = f"""
if (redis.call('GET', KEYS[1]) or ARGV[1]) ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[1], 'EX', {_ALIVE_SECONDS})
return 1
"""
_RELEASE = "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end"
_ANNOUNCE = f"""{LUA_NOW}
redis.call('HSET', KEYS[1], ARGV[1], math.ceil(now) .. ' ' .. ARGV[2])
redis.call('EXPIRE', KEYS[1], {2 * _ALIVE_SECONDS})
"""
_ANNOUNCED = f"""{LUA_NOW}
local all, revisions = redis.call('HGETALL', KEYS[1]), {{}}
for at = 1, #all, 2 do
  local seen, revision = string.match(all[at + 1], '(%d+) (%d+)')
  if seen + {_ALIVE_SECONDS} < now then redis.call('HDEL', KEYS[1], all[at])
  elseif all[at] ~= ARGV[1] then table.insert(revisions, revision) end
end
return revisions
"""


class RedisStore:
    def __init__(self, server: RedisServer) -> None:
        self._server, self._id = server, secrets.token_hex(8)

    async def read(self, name: str) -> bytes | None:
        server = self._server
        data: bytes | None = await server.call(server.client.get(server.key(f"state:{name}")))
        return data

    async def swap(self, name: str, old: bytes | None, new: bytes) -> bool:
        return bool(await self._run(_SWAP, f"state:{name}", old or b"", new))

    @asynccontextmanager
    async def try_lock(self, name: str) -> AsyncIterator[bool]:
        key, holder = f"update:{name}", secrets.token_hex(8)
        if not await self._run(_HOLD, key, holder):
            yield False
            return
        renewal = asyncio.create_task(self._renew(key, holder))
        try:
            yield True
        finally:
            renewal.cancel()
            with suppress(StoreAway):
                await self._run(_RELEASE, key, holder)

    async def announce(self, name: str, revision: int) -> None:
        await self._run(_ANNOUNCE, f"gateways:{name}", self._id, revision)

    async def announced(self, name: str) -> list[int]:
        return list(map(int, await self._run(_ANNOUNCED, f"gateways:{name}", self._id)))

    async def withdraw(self, name: str) -> None:
        server = self._server
        await server.call(server.client.hdel(server.key(f"gateways:{name}"), self._id))

    async def _renew(self, key: str, holder: str) -> None:
        while True:
            await asyncio.sleep(_ALIVE_SECONDS / 5)
            with suppress(StoreAway):
                await self._run(_HOLD, key, holder)

    async def _run(self, lua: str, key: str, *values: object) -> Any:
        return await self._server.run(lua, [self._server.key(key)], values)
