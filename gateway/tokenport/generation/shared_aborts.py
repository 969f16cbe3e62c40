"""Passes /abort_request on to the other gateways, through Redis or Valkey."""

import asyncio
import secrets
from contextlib import suppress

import msgspec
from msgspec import Struct

from tokenport.control.storage.redis_server import RedisServer
from tokenport.control.storage.state_store import StoreAway
from tokenport.generation.abort import AbortRegistry, AbortScope

_ANSWER_SECONDS = 2
_ANSWER = "redis.call('RPUSH', KEYS[1], ARGV[1]); redis.call('EXPIRE', KEYS[1], 60)"


class _Order(Struct):
    scope: AbortScope
    answer_to: str


class SharedAborts:
    def __init__(self, server: RedisServer, registry: AbortRegistry) -> None:
        self._server, self._registry, self._channel = server, registry, server.key("aborts")
        self._listener = asyncio.create_task(self._listen_forever())

    def close(self) -> None:
        self._listener.cancel()

    async def abort(self, scope: AbortScope) -> int:
        """Abort sequences on every gateway, and return how many were running."""
        server, total = self._server, self._registry.abort(scope)
        order = _Order(scope, server.key(f"aborted:{secrets.token_hex(8)}"))
        # Serving goes on while the store is away, and so does ending it here.
        with suppress(StoreAway):
            publish = server.client.publish(self._channel, msgspec.json.encode(order))
            for _ in range(await server.call(publish)):
                answer = await server.call(server.client.blpop([order.answer_to], _ANSWER_SECONDS))
                if not answer:
                    break
                total += int(answer[1])
        return total

    async def _listen_forever(self) -> None:
        from redis.exceptions import RedisError

        while True:
            with suppress(RedisError, OSError, StoreAway, msgspec.DecodeError):
                await self._listen()
            await asyncio.sleep(1)

    async def _listen(self) -> None:
        async with self._server.client.pubsub(ignore_subscribe_messages=True) as subscription:
            await self._server.call(subscription.subscribe(self._channel))
            while True:
                if message := await self._server.call(subscription.get_message(timeout=1)):
                    order = msgspec.json.decode(message["data"], type=_Order)
                    count = self._registry.abort(order.scope)
                    await self._server.run(_ANSWER, [order.answer_to], [count])
