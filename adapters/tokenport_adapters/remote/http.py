"""The HTTP client of the remote engines: JSON calls, event streams and error statuses."""

import logging
from collections.abc import AsyncGenerator, Callable
from typing import TYPE_CHECKING, TypeVar

import msgspec

from tokenport_adapters.errors import EngineError, EngineUnavailable, JobNotStarted, LoadError
from tokenport_adapters.registry import ReplicaSpec
from tokenport_adapters.remote.pacing import PACER

if TYPE_CHECKING:
    from tokenport_adapters.remote.http_session import HttpReply

log = logging.getLogger(__name__)

T = TypeVar("T")
_encode = msgspec.json.Encoder().encode
_MAX_DETAIL_BYTES = 1000
# A comment, and the fields of a server-sent event other than its data.
_WITHOUT_DATA = (b":", b"event:", b"id:", b"retry:")


class StatusError(EngineError):
    """A reply with an error status. Its message holds none of the server's own text."""

    def __init__(self, status: int, detail: str) -> None:
        cause = (
            "needs an api_key, or another one" if status in (401, 403) else "answered with an error"
        )
        super().__init__(f"it {cause} (status {status}); the gateway's log has its words")
        self.status, self.is_engines_fault = status, status not in (400, 413, 422)
        self.detail = detail
        """The start of the server's own error text. It is for the operator, never a client."""


class NotReady(EngineUnavailable):
    """A reply with status 429, 502, 503 or 504, from a server or its proxy. It may soon pass."""


class Overloaded(NotReady, JobNotStarted):
    """A reply with status 429."""


class HttpClient:
    """The client for one engine. It sets no timeout on replies: the gateway has the deadlines."""

    def __init__(self, spec: ReplicaSpec, use_proxy: bool = True) -> None:
        # A local llama.cpp worker imports this module too, and should not pay for aiohttp.
        from tokenport_adapters.remote.http_session import HttpSession

        self._name, self._session = spec.name, HttpSession(spec, use_proxy)
        self._last_logged = ("", "")

    async def close(self) -> None:
        await self._session.close()

    async def call(self, path: str, kind: type[T], body: object = None) -> T:
        """Send a GET, or with a body a POST, and decode the JSON reply as `kind`."""
        return self.decode(await self.fetch(path, body), kind)

    async def fetch(self, path: str, body: object = None, is_optional: bool = False) -> bytes:
        """Send a GET, or with a body a POST, and return the reply's body."""
        with await self.open(path, body, is_optional) as reply:
            return await reply.read()

    async def post(self, path: str, body: object) -> None:
        """Send an operator's request. An error status raises `LoadError` with the server's text."""
        try:
            await self.fetch(path, body)
        except StatusError as error:
            raise LoadError(f"it answered {path} with {error.status}: {error.detail}") from error

    async def get_if_offered(self, path: str, kind: type[T]) -> T | None:
        """GET and decode an optional route, or return None if the server does not offer it."""
        try:
            return self.decode(await self.fetch(path, is_optional=True), kind)
        except StatusError as error:
            if error.status < 500:
                return None
            raise

    async def events(
        self, path: str, body: object, max_delay: Callable[[], float] = lambda: 0.0
    ) -> AsyncGenerator[list[bytes], None]:
        """POST a body, and yield the data of server-sent events in batches as they arrive.

        `max_delay` says, after each batch, for how long the next may be held back under load.
        """
        with await self.open(path, body) as reply:
            del body
            if reply.content_type != "text/event-stream":
                raise self.malformed(await reply.read())
            pending = []
            while chunk := await reply.read_some():
                pending.append(chunk)
                if b"\n" not in chunk:
                    continue
                chunk, _, rest = b"".join(pending).rpartition(b"\n")
                pending = [rest] if rest else []
                if events := self._data_of(chunk):
                    yield events
                    PACER.hold(reply.transport, len(events), max_delay())
            if events := self._data_of(b"".join(pending)):
                yield events

    def _data_of(self, lines: bytes) -> list[bytes]:
        """Return the data of an event stream's lines. A stray line raises: it may hold a token."""
        events = []
        for line in lines.split(b"\n"):
            if line[:5] == b"data:":
                events.append(line[5:].strip())
            elif line.strip() and not line.startswith(_WITHOUT_DATA):
                raise self.malformed(line)
        return events

    def decode(self, data: bytes, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(data, type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise self.malformed(data) from error

    def malformed(self, data: bytes) -> EngineError:
        """Log an unusable reply, and return an error about it that a client may see."""
        self._log("an unusable reply", data)
        if b'"error"' in data[:64]:
            return EngineError("it reported an error; the gateway's log has its words")
        return EngineError("its reply is malformed, or holds NaN; the gateway's log shows it")

    async def open(self, path: str, body: object, is_optional: bool = False) -> "HttpReply":
        """Send a request and return its reply, to be read in a `with` block.

        Any status but 200 raises, and is logged unless the route `is_optional`.
        """
        reply = await self._session.send(path, None if body is None else _encode(body))
        if (status := reply.status) == 200:
            return reply
        with reply:
            data = await reply.read_some()
        if not is_optional:
            self._log(f"status {status} from {path}", data)
        if status in (429, 502, 503, 504):
            kind = Overloaded if status == 429 else NotReady
            doubt = ", or its proxy cannot reach it" if self._session.has_proxy else ""
            raise kind(f"it is not ready (status {status}){doubt}")
        raise StatusError(status, self._redact(data))

    def _redact(self, data: bytes) -> str:
        # Redact before truncating, or the start of a secret could be left.
        for secret in self._session.secrets:
            data = data.replace(secret.encode(), b"***")
        return data[:_MAX_DETAIL_BYTES].decode(errors="replace")

    def _log(self, what: str, data: bytes) -> None:
        detail = self._redact(data)
        # A server that stays down would otherwise fill the log at every health check.
        if (what, detail) != self._last_logged:
            self._last_logged = what, detail
            log.warning("%s: %s: %r", self._name, what, detail)
