"""One exchange with the gateway, and what its outcome means for the job."""

import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import aiohttp
import msgspec
from yarl import URL

from tokenport.batch.requests import ROUTES, Request
from tokenport.batch.results import Failure, Output, output_of
from tokenport.batch.rows import encode
from tokenport.batch.settings import BatchError

_CONNECT_SECONDS = 10
_GREETING_SECONDS = 30
_QUIET_SECONDS = 60
_NOT_OURS = (msgspec.DecodeError, ValueError, LookupError, TypeError, AttributeError)
_NEEDS_KEY = "the gateway needs a valid key: set TOKENPORT_API_KEY or --api-key"


@dataclass(frozen=True, slots=True)
class Address:
    url: str
    key: str | None
    check_alive: Callable[[], None] = lambda: None
    """Raises `BatchError` if the gateway is known to be gone for good."""


class Kind(Enum):
    BUSY = auto()
    """It will take the request later."""
    DOWN = auto()
    """It takes no request now."""
    FAULT = auto()
    """It failed under the request, which may or may not be the cause."""
    REFUSED = auto()
    """It will never take the request, because of the row or of the settings."""


@dataclass(frozen=True, slots=True)
class Setback:
    kind: Kind
    failure: Failure
    retry_after: float = 0


class _ErrorReply(msgspec.Struct):
    error: Failure


class Connection:
    def __init__(self, session: aiohttp.ClientSession, address: Address) -> None:
        self._session, self._address = session, address
        self._base = address.url.rstrip("/").removesuffix("/v1")

    async def greet(self) -> None:
        """At the start a silent address is a mistake, though later it is an outage."""
        url, timeout = self._address.url, aiohttp.ClientTimeout(_GREETING_SECONDS)
        try:
            route = f"{self._base}/v1/models"
            async with self._session.get(route, timeout=timeout, allow_redirects=False) as response:
                status, body = response.status, await response.read()
        except (aiohttp.ClientError, OSError) as error:
            raise BatchError(f"no gateway answers at {url}: {_describe(error)}") from None
        if status == 401:
            raise BatchError(_NEEDS_KEY)
        try:
            is_ours = all("replicas" in card for card in msgspec.json.decode(body)["data"])
        except _NOT_OURS:
            is_ours = status == 503 and _failure(body) is not None
        if not is_ours:
            raise BatchError(f"{url} is not a Tokenport gateway: /v1/models gave HTTP {status}")

    async def send(self, request: Request) -> Output | Setback:
        """Raises `BatchError` for an answer that every row would get."""
        url, data = self._base + ROUTES[request.task], encode(request.body)
        try:
            async with self._session.post(url, data=data, allow_redirects=False) as response:
                body = await response.read()
        except (aiohttp.ClientError, OSError) as error:
            self._address.check_alive()
            return Setback(Kind.DOWN, Failure("no_answer", f"no answer: {_describe(error)}"))
        if response.status != 200:
            return _setback(response, body)
        try:
            return output_of(request, msgspec.json.decode(body))
        except _NOT_OURS:
            return Setback(Kind.DOWN, Failure("bad_reply", "the reply is not a gateway's"))


def _setback(response: aiohttp.ClientResponse, body: bytes) -> Setback:
    status, own = response.status, _failure(body)
    failure = own or Failure(f"http_{status}", f"HTTP {status} from a proxy or another server.")
    if status == 401:
        raise BatchError(_NEEDS_KEY)
    if failure.code == "wrong_task":
        raise BatchError(f"{failure.message} Choose another --task or --model.")
    if own and status in (403, 404, 405, 409) and own.code != "weight_version_unavailable":
        raise BatchError(own.message)
    if failure.code == "internal_error":
        # Its own message has the request's id, which differs between runs.
        failure = Failure(failure.code, "The gateway failed; its log has the cause.")
    wait = response.headers.get("retry-after", "")
    kind = _kind(status, own, will_pass=response.headers.get("x-should-retry") != "false")
    return Setback(kind, failure, float(wait) if wait.isdecimal() else 0)


def _kind(status: int, own: Failure | None, will_pass: bool) -> Kind:
    if status == 429:
        return Kind.BUSY if will_pass else Kind.REFUSED
    if own is None:
        # A proxy also answers 504 for one row that takes too long.
        return {413: Kind.REFUSED, 504: Kind.FAULT}.get(status, Kind.DOWN)
    if status == 503 and own.code != "prompt_quarantined":
        return Kind.DOWN
    return Kind.FAULT if status >= 500 else Kind.REFUSED


def _failure(body: bytes) -> Failure | None:
    try:
        return msgspec.json.decode(body, type=_ErrorReply).error
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def _describe(error: Exception) -> str:
    return str(error) or type(error).__name__


def _watched_socket(info: Any) -> socket.socket:
    """A reply may take any time, so only probes can show that the gateway's machine is gone."""
    created = socket.socket(*info[:3])
    created.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_KEEPIDLE"):
        created.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _QUIET_SECONDS)
    return created


def _check_url(text: str) -> None:
    try:
        url = URL(text)
        is_plain = url.scheme in ("http", "https") and url.host and url.port and not url.user
    except ValueError:
        is_plain = False
    if not is_plain:
        raise BatchError("--url should be like http://127.0.0.1:8000")


@asynccontextmanager
async def connect(address: Address) -> AsyncIterator[Connection]:
    _check_url(address.url)
    headers = {"content-type": "application/json"}
    if key := (address.key or "").strip():
        if not (key.isascii() and key.isprintable()):
            raise BatchError("the API key goes in a header, and so must be printable ASCII")
        headers["authorization"] = f"Bearer {key}"
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, socket_factory=_watched_socket),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
        headers=headers,
    ) as session:
        connection = Connection(session, address)
        await connection.greet()
        yield connection
