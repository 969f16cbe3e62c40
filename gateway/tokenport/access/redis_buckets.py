"""The token buckets in Redis or Valkey, through which several gateways share rate limits."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from redis.exceptions import RedisError

from tokenport.access.token_buckets import RateLimitCharge, RateLimitUsage
from tokenport.config.schema import KeyConfig, SharedLimitsConfig
from tokenport.control.storage.redis_server import LUA_NOW, cancellable, connect

log = logging.getLogger(__name__)

_CALL_SECONDS = 1.0
_HEARTBEAT_SECONDS = 2.0
# A permit expires unless it is renewed, so that a killed gateway's permits are released.
_PERMIT_SECONDS = 15

_APPLY = f"""{LUA_NOW}
local rpm, tpm, most = tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])
local more_requests, more_tokens = tonumber(ARGV[4]), tonumber(ARGV[5])
local acquires, releases, forced = ARGV[6], ARGV[7], ARGV[8] == '1'
local account = redis.call('HMGET', KEYS[1], 'requests', 'tokens', 'at')
local minutes = math.max(0, now - (account[3] or now)) / 60
local requests = rpm > 0 and math.max(0, (account[1] or 0) - rpm * minutes) or 0
local tokens = tpm > 0 and math.max(0, (account[2] or 0) - tpm * minutes) or 0
redis.call('ZREMRANGEBYSCORE', KEYS[2], '-inf', now - {_PERMIT_SECONDS})
local exceeded = ''
if forced then
elseif rpm > 0 and more_requests > 0 and requests + more_requests > rpm then
  exceeded = 'requests_per_minute'
elseif tpm > 0 and tokens + math.max(more_tokens, 1) > tpm then
  exceeded = 'tokens_per_minute'
elseif acquires ~= '' and redis.call('ZCARD', KEYS[2]) >= most then
  exceeded = 'max_concurrency'
end
if exceeded == '' then
  requests, tokens = requests + more_requests, math.max(0, tokens + more_tokens)
  redis.call('HSET', KEYS[1], 'requests', requests, 'tokens', tokens, 'at', now)
  redis.call('EXPIRE', KEYS[1], 60 + (tpm > 0 and math.ceil(60 * tokens / tpm) or 0))
  if releases ~= '' then redis.call('ZREM', KEYS[2], releases) end
  if acquires ~= '' then
    redis.call('ZADD', KEYS[2], now, acquires)
    redis.call('EXPIRE', KEYS[2], {_PERMIT_SECONDS})
  end
end
return {{tostring(requests), tostring(tokens), exceeded}}
"""
_RENEW = f"""{LUA_NOW}
for _, permit in ipairs(ARGV) do redis.call('ZADD', KEYS[1], 'XX', now, permit) end
redis.call('EXPIRE', KEYS[1], {_PERMIT_SECONDS})
"""


class RedisTokenBuckets:
    """Every key's token buckets and concurrency permits, in Redis or Valkey."""

    def __init__(
        self, config: SharedLimitsConfig, held_permits: Callable[[], dict[str, set[str]]]
    ) -> None:
        self.config, self.down = config, False
        self._redis = connect(config, decode_responses=True)
        self._apply, self._renew = map(self._redis.register_script, (_APPLY, _RENEW))
        self._held_permits = held_permits
        self._heartbeat_task: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._heartbeat_task = asyncio.create_task(self._heartbeat())

    async def close(self) -> None:
        if self._heartbeat_task:
            self._heartbeat_task.cancel()
        await self._redis.aclose()

    async def apply(self, key: KeyConfig, charge: RateLimitCharge) -> RateLimitUsage | None:
        """Apply a charge atomically.

        Return None, without waiting, while Redis is known to be down.
        """
        if self.down:
            return None
        limits = (key.requests_per_minute, key.tokens_per_minute, key.max_concurrency)
        values: list[int | str] = [*(limit or 0 for limit in limits), charge.requests]
        values += [charge.tokens, charge.acquires, charge.releases, int(charge.forced)]
        names = [self._name(key.name, "used"), self._name(key.name, "open")]
        reply = await self._call(self._apply(names, values))
        return RateLimitUsage(float(reply[0]), float(reply[1]), reply[2] or None) if reply else None

    async def _heartbeat(self) -> None:
        """Check Redis's health and renew this gateway's permits, until cancelled."""
        # The health check is a write, since a server that is read-only or full still answers a
        # ping.
        probe = f"{self.config.prefix}:probe"
        while True:
            if await self._call(self._redis.set(probe, 1, ex=_PERMIT_SECONDS)):
                if self.down:
                    log.info("shared_limits: the server is back")
                self.down = False
                for name, permits in self._held_permits().items():
                    await self._call(self._renew([self._name(name, "open")], list(permits)))
            await asyncio.sleep(_HEARTBEAT_SECONDS)

    async def _call(self, call: Awaitable[Any]) -> Any:
        """Await a Redis call. If it fails or times out, mark Redis as down and return None."""
        try:
            async with asyncio.timeout(_CALL_SECONDS):
                return await cancellable(call)
        except (RedisError, OSError, TypeError) as error:
            if not self.down:
                cause = f"{type(error).__name__}: {error}".removesuffix(": ")
                log.error("shared_limits is down (%s); when_down: %s", cause, self.config.when_down)
            self.down = True
            return None

    def _name(self, key_name: str, what: str) -> str:
        return f"{self.config.prefix}:{key_name}:{what}"
