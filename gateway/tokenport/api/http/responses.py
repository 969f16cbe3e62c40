"""Writes what a handler returns: JSON, a stream of server-sent events, text, or an error."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing
from typing import Any

from msgspec import Struct
from starlette.types import Send

from tokenport.api.http.context import RequestContext
from tokenport.api.http.error_bodies import ErrorBody
from tokenport.api.http.json_writer import PLACEHOLDER, JsonWriter
from tokenport.api.http.keep_alive import KeepAlive
from tokenport.api.http.request_log import CLIENT_LEFT
from tokenport.errors import ApiError, shorten

RawHeaders = Sequence[tuple[bytes, bytes]]

_BODY, _EVENT = "http.response.body", b"data: %b\n\n"
_TYPED_EVENT = b"event: %b\n" + _EVENT
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


class EventStream(Struct, frozen=True):
    """A reply of server-sent events. Each batch's events go out in one write."""

    batches: AsyncGenerator[Any, None]
    render: Callable[[Any], Sequence[object]]
    """A function that turns a batch into its events."""
    final_events: Callable[[], Awaitable[Sequence[object]]] | None = None
    first_events: Sequence[object] = ()
    error_events: Callable[[ApiError], Sequence[object]] | None = None
    """A function that gives the last events of a stream that fails. Default: the error's body."""
    is_typed: bool = False
    """Whether each event is named after its `type`, and no `[DONE]` ends the stream."""
    ping: bytes = b": keep-alive\n\n"
    """What is sent after a silence."""


class TextReply(Struct, frozen=True):
    """A reply that is not JSON."""

    body: bytes
    content_type: str
    headers: Mapping[str, str] = {}


class ResponseWriter:
    """The one response to a request. It frees the request's resources before the last byte."""

    def __init__(
        self, context: RequestContext, send: Send, more_headers: RawHeaders, errors: type[ErrorBody]
    ) -> None:
        self._context, self._send, self._more_headers = context, send, more_headers
        self.headers = dict.fromkeys(errors.request_id_headers, context.record.request_id)
        self._errors, self._json, self._has_started = errors, JsonWriter(), False
        self._stream: EventStream | None = None

    async def write(self, reply: object, status: int = 200) -> None:
        if isinstance(reply, EventStream):
            await self._write_stream(reply)
        elif isinstance(reply, TextReply):
            self.headers |= reply.headers
            await self._write_whole(deque([reply.body]), reply.content_type, status)
        else:
            parts = await self._json.fill(self._json.outline(reply))
            await self._write_whole(parts, "application/json", status)

    async def write_error(self, error: ApiError) -> None:
        content = self._errors.of(error, self._context.record.request_id)
        self._context.record.error = error.code
        if error.status == 404:
            self._context.record.path = shorten(self._context.scope["path"], 200)
        if stream := self._stream:
            # No [DONE] follows, so that no client takes half an answer for a whole one.
            events = stream.error_events(error) if stream.error_events else [content]
            await self._end_stream(self._outline(events), error.status)
        elif not self._has_started:
            if error.status == 401:
                self.headers["www-authenticate"] = "Bearer"
            elif error.status == 408:
                self.headers["connection"] = "close"
            elif error.retry_after:
                self.headers["retry-after"] = str(error.retry_after)
            elif error.status >= 429 or error.status == 409:
                self.headers["x-should-retry"] = "false"
            await self.write(content, error.status)

    async def write_nothing(self) -> None:
        """Answer a client that has left, since some middleware takes no response for a fault."""
        if not self._has_started:
            await self._write_whole(deque([b""]), "text/plain", CLIENT_LEFT)

    async def _write_whole(self, parts: deque[bytes], content_type: str, status: int) -> None:
        await self._context.resources.release()
        length = str(sum(map(len, parts)))
        await self._start(status, {"content-type": content_type, "content-length": length})
        last = parts.pop()
        await self._send_parts(parts)
        await self._end(last, status)

    async def _write_stream(self, stream: EventStream) -> None:
        async with aclosing(stream.batches) as batches:
            await self._start(200, dict(_STREAM_HEADERS))
            self._stream = stream
            if stream.first_events:
                await self._send_parts(await self._json.fill(self._outline(stream.first_events)))
            async with KeepAlive(self._send_ping) as keep_alive:
                async for batch in batches:
                    if not (body := self._outline(stream.render(batch))):
                        continue
                    if comment := keep_alive.pause():
                        await comment
                    if PLACEHOLDER in body:
                        await self._send_parts(await self._json.fill(body))
                    else:
                        await self._send({"type": _BODY, "body": body, "more_body": True})
                    keep_alive.resume()
        body = self._outline(await stream.final_events()) if stream.final_events else b""
        await self._end_stream(body if stream.is_typed else body + _EVENT % b"[DONE]", 200)

    def _outline(self, events: Sequence[Any]) -> bytes:
        outline = self._json.outline
        if self._stream and self._stream.is_typed:
            return b"".join([_TYPED_EVENT % (x.type.encode(), outline(x)) for x in events])
        return b"".join([_EVENT % outline(event) for event in events])

    async def _send_ping(self) -> None:
        assert self._stream
        await self._send({"type": _BODY, "body": self._stream.ping, "more_body": True})

    async def _end_stream(self, outline: bytes, status: int) -> None:
        parts = await self._json.fill(outline)
        last = parts.pop()
        await self._send_parts(parts)
        await self._end(last, status)

    async def _send_parts(self, parts: deque[bytes]) -> None:
        while parts:
            await self._send({"type": _BODY, "body": parts.popleft(), "more_body": True})
            await asyncio.sleep(0)

    async def _start(self, status: int, headers: dict[str, str]) -> None:
        if self._context.state.stopping:
            # The client's next request should reach another gateway.
            headers["connection"] = "close"
        headers |= self.headers | self._context.resources.response_headers()
        pairs = [(key.encode(), value.encode()) for key, value in headers.items()]
        pairs += self._more_headers
        self._has_started = True
        await self._send({"type": "http.response.start", "status": status, "headers": pairs})

    async def _end(self, body: bytes, status: int) -> None:
        await self._context.resources.release()
        self._context.record.status = status
        await self._send({"type": _BODY, "body": body})
