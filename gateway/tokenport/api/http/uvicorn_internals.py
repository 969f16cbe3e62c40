"""All that the gateway uses of uvicorn's private parts, for which pyproject.toml caps its version.

Only `tokenport serve` needs them. Under any other server the app keeps to ASGI.
"""

import asyncio
from http import HTTPStatus
from time import monotonic
from typing import cast

import msgspec
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tokenport.api.http.body import ARRIVED_KEY
from tokenport.api.http.disconnect import CLOSED_KEY
from tokenport.api.http.error_bodies import ErrorReply
from tokenport.api.http.write_batching import BatchingTransport
from tokenport.errors import ApiError, headers_too_large, request_timeout
from tokenport.state import GatewayState

# uvicorn reads on after each reply, so its queue of a client's requests could grow for ever.
_MOST_PIPELINED = 256


class GatewayProtocol(HttpToolsProtocol):
    """A connection that bounds the size of its requests' headers, and their time to arrive.

    It also gives its requests a future for its end, which spares each one a task.
    """

    __slots__ = ("_gateway", "_header_bytes", "_is_refused", "_waiting_since")

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.transport = cast(asyncio.Transport, BatchingTransport(transport))
        self.app_state = {CLOSED_KEY: self.loop.create_future()}
        self._gateway: GatewayState = self.config.app.state.gateway  # type: ignore[union-attr]
        self._waiting_since: float | None = monotonic()
        """When the wait began for the request that is not whole yet, if there is one."""
        self._header_bytes = 0
        self._is_refused = False

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.app_state[CLOSED_KEY].set_result(None)

    def data_received(self, data: bytes) -> None:
        if self._is_refused:
            return
        self._waiting_since = self._waiting_since or monotonic()
        # The parser keeps a header to itself until it is whole, so count what it makes nothing of.
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > (limit := self._gateway.config.limits.max_header_bytes):
            self._refuse(headers_too_large(self._header_bytes, limit))
        elif len(self.pipeline) > _MOST_PIPELINED:
            self.transport.close()

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        # uvicorn has no keep-alive timer for a request that ends after its reply.
        self._waiting_since = monotonic() if self.cycle.response_complete else None
        self._header_bytes, self.scope["state"][ARRIVED_KEY] = 0, True
        super().on_message_complete()
        # A large body pauses reading, and only reading shows that the client has left.
        if not self.pipeline:
            self.flow.resume_reading()

    def close_if_overdue(self, now: float) -> None:
        """Close the connection if its client is late with a request that the app does not have."""
        seconds = self._gateway.config.limits.request_read_timeout
        if self._waiting_since and now - self._waiting_since > seconds and not self._is_answering:
            if self._header_bytes and not self._is_refused:
                self._refuse(request_timeout("The request's headers", seconds))
            self.transport.close()

    @property
    def _is_answering(self) -> bool:
        return bool(self.cycle and not self.cycle.response_complete)

    def _refuse(self, error: ApiError) -> None:
        """Answer with an error, and ignore whatever else the client sends."""
        self._is_refused = True
        if self._is_answering or self.transport.is_closing():
            self.transport.close()
            return
        body = msgspec.json.encode(ErrorReply.of(error))
        head = (
            f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\nconnection: close\r\n"
            f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
        )
        self.transport.write(head.encode() + body)
        # Closing while the client still sends would reset the connection, and lose the reply.
        self.transport.write_eof()


def close_overdue_connections(server: uvicorn.Server) -> None:
    now = monotonic()
    for connection in list(server.server_state.connections):
        cast(GatewayProtocol, connection).close_if_overdue(now)


def unsent_bytes(server: uvicorn.Server) -> dict[asyncio.WriteTransport, int]:
    """Return the connections whose client is behind, each with the bytes that wait for it."""
    transports = (connection.transport for connection in server.server_state.connections)
    return {each: size for each in transports if (size := each.get_write_buffer_size())}


def is_busy(server: uvicorn.Server) -> bool:
    """Tell whether any request is still running, or any reply is still being sent."""
    return bool(server.server_state.tasks or unsent_bytes(server))
