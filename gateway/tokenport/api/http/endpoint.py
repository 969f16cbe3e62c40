"""Runs a route's handler: checks the key, reads the body, cancels, and reports errors."""

import inspect
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, get_args

from fastapi import FastAPI
from starlette.requests import ClientDisconnect, Request
from starlette.types import Send

from tokenport.api.http.body import parse_query, read_bytes, refuse_fields_in_query
from tokenport.api.http.context import RequestContext
from tokenport.api.http.disconnect import ClientConnection
from tokenport.api.http.error_bodies import ErrorBody
from tokenport.api.http.resources import Access
from tokenport.api.http.responses import RawHeaders, ResponseWriter
from tokenport.errors import ApiError, shutting_down
from tokenport.params.validation import Fields
from tokenport.state import GatewayState

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Handler:
    """A route's function, with what its signature and its route class say about it.

    The function takes a `RequestContext`, and perhaps a `request`, a `query` and path parameters.
    """

    function: Callable[..., Awaitable[object]]
    access: Access
    is_rate_limited: bool
    is_logged: bool
    body_type: type[Fields] | None
    query_type: type[Fields] | None
    path_params: tuple[str, ...]
    reply_types: tuple[Any, ...]
    error_type: type[ErrorBody]

    @classmethod
    def of(
        cls,
        function: Callable[..., Any],
        access: Access,
        is_metered: bool,
        error_type: type[ErrorBody],
    ) -> "Handler":
        signature = inspect.signature(function)
        types = {name: each.annotation for name, each in signature.parameters.items()}
        body, query = types.pop("request", None), types.pop("query", None)
        path_params = tuple(types)[1:]
        replies = get_args(signature.return_annotation) or (signature.return_annotation,)
        is_limited, is_logged = is_metered and bool(body), access != "open"
        return cls(
            function, access, is_limited, is_logged, body, query, path_params, replies, error_type
        )


class Endpoint:
    """A handler bound to one gateway."""

    def __init__(
        self, app: FastAPI, handler: Handler, route: str, methods: list[str] | None
    ) -> None:
        """`route` is the label in logs and metrics. `methods` are the path's, or None for any."""
        self.app, self.handler, self._route, self._methods = app, handler, route, methods
        self._state: GatewayState = app.state.gateway

    async def serve(self, request: Request, send: Send, more_headers: RawHeaders = ()) -> None:
        """Answer a request, whatever happens to it, and then log it."""
        state, scope = self._state, request.scope
        context = RequestContext(self.app, state, self._route, scope)
        client = ClientConnection(state, scope, request.receive, send)
        send = send if client.is_watched_by_server else client.send
        writer = ResponseWriter(context, send, more_headers, self.handler.error_type)
        try:
            try:
                await self._run(request, context, client, writer)
            except ClientDisconnect:
                await writer.write_nothing()
            except Exception as error:
                await writer.write_error(_as_api_error(error, context.record.request_id))
        except ClientDisconnect:
            pass
        finally:
            if self.handler.is_logged:
                context.record.publish(state.metrics, state.logs_requests)
            await context.resources.release()

    async def _run(
        self,
        request: Request,
        context: RequestContext,
        client: ClientConnection,
        writer: ResponseWriter,
    ) -> None:
        context.check_headers()
        if self._methods and request.method not in self._methods:
            writer.headers["allow"] = ", ".join(self._methods)
            message = f"This route takes {' or '.join(self._methods)}."
            raise ApiError(message, code="method_not_allowed", status=405)
        handler = self.handler
        # A parent app's prefix may have path parameters of its own.
        arguments: dict[str, Any] = {
            name: request.path_params[name] for name in handler.path_params
        }
        if handler.access == "open":
            await writer.write(await handler.function(context, **arguments))
            return
        await self._authorize(context)
        query, limits = request.scope["query_string"], self._state.config.limits
        async with client:
            if handler.query_type:
                is_post = request.method == "POST"
                body = await read_bytes(request, context.headers, limits) if is_post else b""
                arguments["query"] = parse_query(query, bytearray(body), handler.query_type, limits)
            elif handler.body_type:
                if query and handler.access == "admin":
                    refuse_fields_in_query(query, handler.body_type)
                arguments["request"] = await context.read_body(request, handler.body_type)
            client.watch()
            await self._state.wait_if_started_lazily()
            reply = await handler.function(context, **arguments)
            # A stream can be open for long, and needs neither.
            del arguments, context.headers
            await writer.write(reply)

    async def _authorize(self, context: RequestContext) -> None:
        """Refuse a request before its body is read, if its key or the gateway's state says so."""
        if context.is_trainer:
            context.resources.is_admin = True
        else:
            context.resources.authenticate(context.headers, self.handler.access)
        if self._state.refusing_requests:
            raise shutting_down()
        self._state.start_if_needed()
        if self.handler.is_rate_limited:
            state = self._state
            state.load_shedder.check(
                len(state.open_requests), state.config.limits.max_event_loop_lag
            )
            await context.resources.check_rate_limits()


def _as_api_error(error: Exception, request_id: str) -> ApiError:
    if isinstance(error, ApiError):
        return error
    log.error("request %s failed", request_id, exc_info=error)
    message = f"The gateway failed; its log has the cause, under {request_id}."
    return ApiError(message, code="internal_error", status=500)
