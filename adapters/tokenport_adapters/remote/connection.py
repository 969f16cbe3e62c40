"""One HTTP/1.1 connection to an engine, which carries one request and its reply at a time."""

import asyncio
from collections.abc import Callable
from typing import Self, cast

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

from tokenport_adapters.errors import EngineUnavailable

_MOST_UNREAD_BYTES = 2**16


class Connection(asyncio.Protocol):
    """Leaving its `with` block before the reply's end closes it, which cancels the work."""

    transport: asyncio.Transport

    def __init__(self, keep: Callable[["Connection"], None]) -> None:
        """`keep` takes it whenever it is fit for another request."""
        self.status, self.content_type = 0, b""
        self.is_whole = True
        """Whether the reply has come to its end, read or not."""
        self.has_heard = self._has_length = self._stays_open = False
        self._keep = keep
        self._parser: HttpResponseParser | None = HttpResponseParser(self)
        self._parts: list[bytes] = []
        self._unread = 0
        self._news: asyncio.Future[None] | None = None
        self._cause: Exception | None = None

    async def ask(self, request: bytes) -> Self:
        """Returns once the reply's headers are there."""
        self.status, self.content_type = 0, b""
        self.is_whole = self.has_heard = self._has_length = False
        try:
            if not self.transport.is_closing():
                self.transport.write(request)
            while not self.status:
                await self._next_news()
        except BaseException:
            self.transport.abort()
            raise
        return self

    async def read_some(self) -> bytes:
        """What has come of the body, which is nothing only at its end."""
        while not (self._parts or self.is_whole):
            await self._next_news()
        if self._unread > _MOST_UNREAD_BYTES:
            self.resume()
        data, self._parts, self._unread = b"".join(self._parts), [], 0
        return data

    async def read(self) -> bytes:
        parts = []
        while part := await self.read_some():
            parts.append(part)
        return b"".join(parts)

    def pause(self) -> None:
        if not self.transport.is_closing():
            self.transport.pause_reading()

    def resume(self) -> None:
        if not self.transport.is_closing():
            self.transport.resume_reading()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        is_clean = self.is_whole and self._stays_open and not self._parts
        # A server may answer before it has read the whole request.
        if is_clean and self._parser and not self.transport.get_write_buffer_size():
            self._keep(self)
        else:
            self.transport.abort()

    def _next_news(self) -> asyncio.Future[None]:
        if not self._parser:
            reason = "its connection broke, or it does not speak HTTP"
            raise EngineUnavailable(reason) from self._cause
        self._news = asyncio.get_running_loop().create_future()
        return self._news

    def _tell(self) -> None:
        if self._news and not self._news.done():
            self._news.set_result(None)

    # The event loop calls these.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self.has_heard = True
        try:
            if self._parser:
                self._parser.feed_data(data)
        except (HttpParserError, HttpParserUpgrade) as error:
            self.connection_lost(error)
            self.transport.abort()
        if self._unread > _MOST_UNREAD_BYTES:
            self.pause()
        self._tell()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._parser:
            self._parser, self._cause = None, exc
            # Without a length or chunks, it is the connection's end that ends the body.
            self.is_whole |= bool(self.status) and not (exc or self._has_length)
            self._tell()

    # The parser calls these.

    def on_message_begin(self) -> None:
        if self.is_whole:
            raise ValueError("a reply to no request, which must not pass for the next one's")

    def on_header(self, name: bytes, value: bytes) -> None:
        if (name := name.lower()) == b"content-type":
            self.content_type = value.partition(b";")[0].strip().lower()
        elif name in (b"content-length", b"transfer-encoding"):
            self._has_length = True

    def on_headers_complete(self) -> None:
        assert self._parser
        # The real reply follows one such as 100 Continue.
        if (status := self._parser.get_status_code()) >= 200:
            self.status, self._stays_open = status, self._parser.should_keep_alive()

    def on_body(self, body: bytes) -> None:
        self._parts.append(body)
        self._unread += len(body)

    def on_message_complete(self) -> None:
        self.is_whole = bool(self.status)
