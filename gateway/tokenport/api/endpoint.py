"""Runs a route's handler: reads its body, ends it if the client leaves, and reports its errors."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from tokenport.api.exchange import Exchange
from tokenport.errors import ApiError, shorten
from tokenport.generation.catalog import Catalog
from tokenport.validation import Fields, suggestion

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Operation:
    path: str
    handler: Callable[..., Awaitable[None]]
    """Takes the exchange, and the validated body if there is one."""
    reply: type
    body: type[Fields] | None = None
    examples: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def method(self) -> str:
        return "POST" if self.body else "GET"


@dataclass(frozen=True, slots=True)
class Endpoint:
    catalog: Catalog
    operation: Operation

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(self.catalog, scope, receive, send)
        try:
            self._check_method(exchange)
            if self.operation.body is None:
                await self.operation.handler(exchange)
            else:
                body = await exchange.body(self.operation.body)
                await _while_connected(self.operation.handler(exchange, body), receive)
        except ClientDisconnect:
            pass
        except ApiError as error:
            if error.code in ("engine_error", "engine_timeout"):
                log.warning("request %s: %s", exchange.request_id, error.message)
            await exchange.fail(error)
        except Exception:
            log.exception("request %s failed", exchange.request_id)
            message = f"The gateway failed; its log has the cause, under {exchange.request_id}."
            await exchange.fail(ApiError(message, code="internal_error", status=500))

    def _check_method(self, exchange: Exchange) -> None:
        wanted = self.operation.method
        if exchange.request.method.replace("HEAD", "GET") != wanted:
            exchange.headers["allow"] = wanted
            raise ApiError(f"This route takes {wanted}.", code="method_not_allowed", status=405)


@dataclass(frozen=True, slots=True)
class UnknownRoute:
    catalog: Catalog
    operations: list[Operation]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        nearest = suggestion(scope["path"], [operation.path for operation in self.operations])
        message = f"There is no route '{shorten(scope['path'])}'.{nearest}"
        error = ApiError(message, code="route_not_found", status=404)
        await Exchange(self.catalog, scope, receive, send).fail(error)


async def _while_connected(work: Awaitable[None], receive: Receive) -> None:
    async def cancel_on_disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        scope.reschedule(0)

    try:
        # A timeout with no deadline yet: asyncio's way to cancel one block and not the whole task.
        async with asyncio.timeout(None) as scope:
            watcher = asyncio.create_task(cancel_on_disconnect())
            try:
                await work
            finally:
                watcher.cancel()
    except TimeoutError:
        if not scope.expired():
            raise
