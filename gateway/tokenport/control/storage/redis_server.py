"""The connection to the Redis or Valkey server that holds states and sessions."""

import asyncio
from collections.abc import Awaitable, Sequence
from typing import Any

from tokenport.config.schema import SharedLimitsConfig
from tokenport.control.storage.state_store import StoreAway
from tokenport_adapters.errors import LoadError
from tokenport_adapters.registry import require_extra

# Scripts use the server's clock, since the gateways' clocks may differ.
LUA_NOW = "local time = redis.call('TIME'); local now = time[1] + time[2] / 1e6\n"

CALL_SECONDS = 5.0
_CONNECTIONS = 32


def connect(config: SharedLimitsConfig, **options: Any) -> Any:
    """Return a client of the server, or raise `LoadError` if the settings are wrong."""
    require_extra("redis", "redis")
    from redis.asyncio import BlockingConnectionPool, Redis

    try:
        pool = BlockingConnectionPool.from_url(
            config.url, max_connections=_CONNECTIONS, timeout=None, **options
        )
    except ValueError:
        # The library's message can quote a password.
        raise LoadError("shared_limits.url is not a valid Redis URL") from None
    return Redis.from_pool(pool)


async def cancellable(command: Awaitable[Any]) -> Any:
    """Await a command of the client, which loses a cancellation that comes as its write ends."""
    task = asyncio.current_task()
    assert task
    cancellations, result = task.cancelling(), await command
    if task.cancelling() > cancellations:
        raise asyncio.CancelledError
    return result


class RedisServer:
    def __init__(self, config: SharedLimitsConfig) -> None:
        self.config, self.client = config, connect(config)
        self._scripts: dict[str, Any] = {}

    def key(self, name: str) -> str:
        # The slash keeps these apart from the limits' keys, which have an API key's name there.
        return f"{self.config.prefix}/{name}"

    async def run(self, lua: str, keys: Sequence[str], values: Sequence[Any]) -> Any:
        if lua not in self._scripts:
            self._scripts[lua] = self.client.register_script(lua)
        return await self.call(self._scripts[lua](keys, values))

    async def call(self, command: Awaitable[Any]) -> Any:
        from redis.exceptions import RedisError

        try:
            async with asyncio.timeout(CALL_SECONDS):
                return await cancellable(command)
        except (RedisError, OSError, TypeError) as error:
            raise StoreAway(f"Redis or Valkey gave {type(error).__name__}") from error

    async def close(self) -> None:
        await self.client.aclose()
