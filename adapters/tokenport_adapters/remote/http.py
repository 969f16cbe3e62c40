"""HTTP to an engine, and the one place where its failures become errors that a client may see."""

import logging
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import asynccontextmanager
from time import monotonic
from typing import Any, TypeVar
from urllib.parse import urlsplit

import aiohttp
import msgspec

from tokenport_adapters.errors import EngineError, EngineUnavailable, JobNotStarted, LoadError
from tokenport_adapters.protocol import trace_headers
from tokenport_adapters.registry import ReplicaSpec, Tls
from tokenport_adapters.remote.pacing import PACER, leave_unread

log = logging.getLogger(__name__)

T = TypeVar("T")
_encode = msgspec.json.Encoder().encode
# How long a reply may take is the gateway's to say, with its deadlines.
_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=10)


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
    def __init__(self, spec: ReplicaSpec) -> None:
        assert spec.url
        self._name, self._key = spec.name, spec.api_key
        self._base = spec.target.geturl().rstrip("/").removesuffix("/v1")
        self._tls = _tls_context(spec.tls) if spec.url.startswith("https") else True
        self._headers = {"content-type": "application/json"}
        self._tls_name: str | None = None
        if spec.address:
            named = urlsplit(spec.url)
            self._headers["host"] = named.netloc
            self._tls_name = named.hostname if named.scheme == "https" else None
        if spec.api_key:
            self._headers["authorization"] = f"Bearer {spec.api_key}"
        self._last_logged = ("", "")
        self._session: aiohttp.ClientSession | None = None

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def call(self, path: str, kind: type[T], body: object = None) -> T:
        """A GET, or with a body a POST, whose reply must have that shape."""
        async with self.open(path, body) as response:
            return self.decode(await response.read(), kind)

    async def post(self, path: str, body: object) -> None:
        """An operator's request, whose failure is a `LoadError` with the server's own words."""
        try:
            async with self.open(path, body) as response:
                await response.read()
        except StatusError as error:
            raise LoadError(f"it answered {path} with {error.status}: {error.words}") from error

    async def get_if_offered(self, path: str, kind: type[T]) -> T | None:
        try:
            async with self.open(path, None, may_lack=True) as response:
                return self.decode(await response.read(), kind)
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
        async with self.open(path, body) as response:
            if response.content_type != "text/event-stream":
                raise self.malformed(await response.read())
            read, pending = response.content.readany, []
            while chunk := await read():
                pending.append(chunk)
                if b"\n" not in chunk:
                    continue
                *lines, pending[0] = b"".join(pending).split(b"\n")
                del pending[1:]
                yield (events := [line[5:].strip() for line in lines if line[:5] == b"data:"])
                pause = PACER.pause_after(len(events), max_delay(), monotonic())
                if pause and events and response.connection and response.connection.transport:
                    await leave_unread(response.connection.transport, pause)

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

    @asynccontextmanager
    async def open(
        self, path: str, body: object, may_lack: bool = False
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Leaving this before the reply's end closes the connection, which cancels the work."""
        try:
            async with await self._send(path, body) as response:
                if response.status != 200:
                    data = await response.content.read(1000)
                    if not may_lack:
                        self._log(f"status {response.status} from {path}", data)
                    if response.status in (429, 502, 503, 504):
                        kind = JobNotStarted if response.status == 429 else EngineUnavailable
                        raise kind(f"it is not ready (status {response.status})")
                    raise StatusError(response.status, self._words(data))
                yield response
        except aiohttp.ClientSSLError as error:
            raise JobNotStarted("the TLS handshake with it failed") from error
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise JobNotStarted("it cannot be reached") from error
        except (aiohttp.ClientError, OSError) as error:
            raise EngineUnavailable("its connection broke, or it does not speak HTTP") from error

    async def _send(self, path: str, body: object) -> aiohttp.ClientResponse:
        if self._session is None:
            # Without limit=0, aiohttp would hold back all but 100 requests.
            connector = aiohttp.TCPConnector(limit=0, ssl=self._tls)
            self._session = aiohttp.ClientSession(
                connector=connector, headers=self._headers, timeout=_TIMEOUT
            )
        method, data = ("GET", None) if body is None else ("POST", _encode(body))
        request: dict[str, Any] = {"data": data, "allow_redirects": False}
        request |= {"headers": trace_headers.get(), "server_hostname": self._tls_name}
        try:
            return await self._session.request(method, self._base + path, **request)
        except aiohttp.ClientConnectorError:
            raise
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError) as error:
            # A server may close an idle connection just as it is used again.
            try:
                return await self._session.request(method, self._base + path, **request)
            except aiohttp.ClientConnectorError:
                # It had the request when it went away.
                raise error from None

    def _words(self, data: bytes) -> str:
        return data[:1000].decode(errors="replace").replace(self._key or "\0", "***")

    def _log(self, what: str, data: bytes) -> None:
        words = self._words(data)
        # A server that stays down would otherwise fill the log at every health check.
        if (what, words) != self._last_logged:
            self._last_logged = what, words
            log.warning("%s: %s: %r", self._name, what, words)


def _tls_context(tls: Tls) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=tls.ca)
        if tls.cert:
            context.load_cert_chain(tls.cert, tls.key)
    except OSError as error:
        raise LoadError(f"the files under tls cannot be used: {error}") from error
    return context
