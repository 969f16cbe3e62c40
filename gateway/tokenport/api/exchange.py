"""One HTTP request and its reply: what every route does alike."""

import asyncio
import re
import secrets
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from typing import Any, TypeVar, cast

import msgspec
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from tokenport.api.body import Body, parse_body, read_body
from tokenport.api.replies import ErrorDetail, ErrorReply
from tokenport.errors import ApiError
from tokenport.generation.catalog import Catalog, Target
from tokenport.routing.lease import Lease
from tokenport_adapters.protocol import Job

T = TypeVar("T")
encode = msgspec.json.Encoder().encode

_REQUEST_ID = re.compile(r"[\w.:/=+-]{1,128}", re.ASCII)
# Work on less than this is quicker than handing it to a thread.
_SMALL_BODY_BYTES = 4096
_FEW_LOGPROBS = 2048
_ERROR_TYPES = {429: "rate_limit_error", **dict.fromkeys((500, 502, 503, 504), "server_error")}


class Exchange:
    def __init__(self, catalog: Catalog, scope: Scope, receive: Receive, send: Send) -> None:
        self.catalog = catalog
        self.request = Request(scope, receive)
        given = self.request.headers.get("x-request-id", "")
        self.request_id = given if _REQUEST_ID.fullmatch(given) else secrets.token_hex(16)
        self.headers = {"x-request-id": self.request_id}
        self._send = send
        self._large = self._streaming = False

    async def body(self, kind: type[Body]) -> Body:
        config = self.catalog.config
        data = await read_body(self.request, config.limits.max_body_bytes)
        self._large = len(data) > _SMALL_BODY_BYTES
        return await _call(lambda: parse_body(data, kind, config), self._large)

    async def prepare(self, target: Target, work: Callable[[], T], sequences: int = 1) -> T:
        """Does text work for this request, in a thread if it could hold up the others."""
        slow = self._large or sequences > 16 or target.model.text.tokenizer.blocks
        return await _call(work, slow)

    def admit(self, target: Target, jobs: list[Job]) -> Lease:
        lease = target.model.pool.admit(jobs, target.label)
        if lease.approximated:
            self.headers["x-tokenport-approximated"] = ", ".join(lease.approximated)
        return lease

    async def reply(self, content: object, status: int = 200) -> None:
        body = encode(content)
        headers = {"content-type": "application/json", "content-length": str(len(body))}
        await self._start(status, headers)
        await self._write(body, more=False)

    async def stream(self, batches: AsyncGenerator[list[Any], None]) -> None:
        """Sends server-sent events, each batch of them in one write."""
        self._streaming = True
        headers = {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}
        async with aclosing(batches):
            await self._start(200, {**headers, "x-accel-buffering": "no"})
            async for events in batches:
                if events:
                    await self._write(b"".join(map(_event, events)), more=True)
        await self._write(b"data: [DONE]\n\n", more=False)

    async def fail(self, error: ApiError) -> None:
        kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
        content = ErrorReply(ErrorDetail(error.message, kind, error.param, error.code))
        if self._streaming:
            # No [DONE] follows, so that no client takes half an answer for a whole one.
            await self._write(_event(content), more=False)
            return
        if error.retry_after:
            self.headers["retry-after"] = str(error.retry_after)
        elif error.status >= 500:
            self.headers["x-should-retry"] = "false"
        await self.reply(content, error.status)

    async def _start(self, status: int, headers: dict[str, str]) -> None:
        pairs = [(key.encode(), value.encode()) for key, value in (headers | self.headers).items()]
        await self._send({"type": "http.response.start", "status": status, "headers": pairs})

    async def _write(self, body: bytes, more: bool) -> None:
        await self._send({"type": "http.response.body", "body": body, "more_body": more})


async def render_all(parts: Iterable[T], logprobs: int) -> list[T]:
    """Draws a reply's parts from a lazy iterable. A large reply becomes JSON part by part, in a
    thread, so that it neither stalls other requests nor stands in memory as objects all at once."""
    if logprobs <= _FEW_LOGPROBS:
        return list(parts)
    return await asyncio.to_thread(lambda: [cast(T, msgspec.Raw(encode(part))) for part in parts])


def _event(content: object) -> bytes:
    return b"data: %b\n\n" % encode(content)


async def _call(work: Callable[[], T], in_thread: bool) -> T:
    return await asyncio.to_thread(work) if in_thread else work()
