"""HTTP to an engine, and how its refusals become errors that a client may see.

It stands on httptools' parser alone: aiohttp's client was a sixth of what a request cost.
"""

import logging
from collections.abc import AsyncGenerator, Callable
from functools import cache
from typing import TypeVar
from urllib.parse import quote

import msgspec
from yarl import URL

from tokenport_adapters.errors import EngineError, EngineUnavailable, JobNotStarted, LoadError
from tokenport_adapters.protocol import trace_headers
from tokenport_adapters.registry import ReplicaSpec
from tokenport_adapters.remote.connection import Connection
from tokenport_adapters.remote.dialer import Dialer
from tokenport_adapters.remote.pacing import PACER

log = logging.getLogger(__name__)

T = TypeVar("T")
_encode = msgspec.json.Encoder().encode
_MOST_WORDS_BYTES = 1000


class StatusError(EngineError):
    def __init__(self, status: int, words: str) -> None:
        cause = (
            "needs an api_key, or another one" if status in (401, 403) else "answered with an error"
        )
        super().__init__(f"it {cause} (status {status}); the gateway's log has its words")
        self.status, self.is_engines_fault = status, status not in (400, 413, 422)
        self.words = words
        """For the operator only."""


class HttpClient:
    """How long a reply may take is the gateway's to say, with its deadlines."""

    def __init__(self, spec: ReplicaSpec) -> None:
        self._name, self._key, self._dialer = spec.name, spec.api_key, Dialer(spec)
        url = URL(spec.url or "")
        self._base = url.raw_path.rstrip("/").removesuffix("/v1")
        self._headers = (
            f"host: {url.host_port_subcomponent}\r\nuser-agent: tokenport\r\n"
            "accept-encoding: identity\r\ncontent-type: application/json\r\n"
        )
        if spec.api_key:
            self._headers += f"authorization: Bearer {spec.api_key}\r\n"
        self._last_logged = ("", "")

    async def close(self) -> None:
        self._dialer.close()

    async def call(self, path: str, kind: type[T], body: object = None) -> T:
        """A GET, or with a body a POST, whose reply must have that shape."""
        return self.decode(await self.fetch(path, body), kind)

    async def fetch(self, path: str, body: object = None, may_lack: bool = False) -> bytes:
        with await self.open(path, body, may_lack) as reply:
            return await reply.read()

    async def post(self, path: str, body: object) -> None:
        """An operator's request, whose failure is a `LoadError` with the server's own words."""
        try:
            await self.fetch(path, body)
        except StatusError as error:
            raise LoadError(f"it answered {path} with {error.status}: {error.words}") from error

    async def get_if_offered(self, path: str, kind: type[T]) -> T | None:
        try:
            return self.decode(await self.fetch(path, may_lack=True), kind)
        except StatusError as error:
            if error.status < 500:
                return None
            raise

    async def events(
        self, path: str, body: object, max_delay: Callable[[], float] = lambda: 0.0
    ) -> AsyncGenerator[list[bytes], None]:
        """The data of server-sent events, as many at a time as have arrived.

        `max_delay` says, after each batch, for how long the next may be held under load.
        """
        with await self.open(path, body) as reply:
            if reply.content_type != b"text/event-stream":
                raise self.malformed(await reply.read())
            pending = []
            while chunk := await reply.read_some():
                pending.append(chunk)
                if b"\n" not in chunk:
                    continue
                *lines, pending[0] = b"".join(pending).split(b"\n")
                del pending[1:]
                if events := [line[5:].strip() for line in lines if line[:5] == b"data:"]:
                    yield events
                    PACER.hold(reply, len(events), max_delay())

    def decode(self, data: bytes, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(data, type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise self.malformed(data) from error

    def malformed(self, data: bytes) -> EngineError:
        self._log("an unusable reply", data)
        if b'"error"' in data[:64]:
            return EngineError("it reported an error; the gateway's log has its words")
        return EngineError("its reply is malformed, or holds NaN; the gateway's log shows it")

    async def open(self, path: str, body: object, may_lack: bool = False) -> Connection:
        """A reply with the status 200, to be read in a `with` block."""
        reply = await self._dialer.ask(self._request(path, body))
        if (status := reply.status) == 200:
            return reply
        with reply:
            data = await reply.read_some()
        if not may_lack:
            self._log(f"status {status} from {path}", data)
        if status in (429, 502, 503, 504):
            kind = JobNotStarted if status == 429 else EngineUnavailable
            raise kind(f"it is not ready (status {status})")
        raise StatusError(status, self._words(data))

    def _request(self, path: str, body: object) -> bytes:
        head = f"{_target(self._base + path)} HTTP/1.1\r\n{self._headers}"
        for name, value in trace_headers.get():
            head += f"{name}: {value}\r\n"
        if body is None:
            return f"GET {head}\r\n".encode()
        data = _encode(body)
        return f"POST {head}content-length: {len(data)}\r\n\r\n".encode() + data

    def _words(self, data: bytes) -> str:
        words = data[:_MOST_WORDS_BYTES].decode(errors="replace")
        return words.replace(self._key or "\0", "***")

    def _log(self, what: str, data: bytes) -> None:
        words = self._words(data)
        # A server that stays down would otherwise fill the log at every health check.
        if (what, words) != self._last_logged:
            self._last_logged = what, words
            log.warning("%s: %s: %r", self._name, what, words)


@cache
def _target(path: str) -> str:
    return quote(path, safe="/%?=&+:@")
