"""A batch job's HTTP requests to the gateway, and the classification of their failures."""

import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import aiohttp
import msgspec
from yarl import URL

from tokenport.batch.input.request_builder import RowRequest
from tokenport.batch.input.rows import encode
from tokenport.batch.output.results import Output, RowError, output_of
from tokenport.batch.settings import BatchError

_CONNECT_SECONDS = 10
_CHECK_SECONDS = 30
_KEEPALIVE_IDLE_SECONDS = 60
_MALFORMED_REPLY = (msgspec.DecodeError, ValueError, LookupError, TypeError, AttributeError)
_NEEDS_KEY = "the gateway needs a valid key: set TOKENPORT_API_KEY or --api-key"


@dataclass(frozen=True, slots=True)
class GatewayAddress:
    """A running gateway's URL and API key."""

    url: str
    key: str | None
    check_alive: Callable[[], None] = lambda: None
    """A function that raises `BatchError` if the gateway is known to be gone for good."""


class SendFailureKind(Enum):
    """Why a request failed, which decides whether it is retried."""

    BUSY = auto()
    """The gateway will take the request later."""
    DOWN = auto()
    """The gateway takes no requests now."""
    FAULT = auto()
    """The gateway or an engine failed during the request, which may or may not be the cause."""
    REFUSED = auto()
    """The gateway will never take the request, because of the row or the settings."""


@dataclass(frozen=True, slots=True)
class SendFailure:
    """One failed attempt to send a request."""

    kind: SendFailureKind
    error: RowError
    retry_after: float = 0


class _ErrorBody(msgspec.Struct):
    error: RowError


class BatchHttpClient:
    """Sends a batch job's requests to the gateway, one attempt per call."""

    def __init__(self, session: aiohttp.ClientSession, address: GatewayAddress) -> None:
        self._session, self._address = session, address
        self._base = address.url.rstrip("/").removesuffix("/v1")
        self.models: list[str] = []
        """The base models that `check_gateway` found."""

    async def check_gateway(self) -> None:
        """Raise `BatchError` unless a Tokenport gateway answers and accepts the key.

        No answer at the start means a wrong address, whereas later it means an outage.
        """
        url, timeout = self._address.url, aiohttp.ClientTimeout(_CHECK_SECONDS)
        try:
            route = f"{self._base}/v1/models"
            async with self._session.get(route, timeout=timeout, allow_redirects=False) as response:
                status, body = response.status, await response.read()
        except (aiohttp.ClientError, OSError) as error:
            raise BatchError(f"no gateway answers at {url}: {_describe(error)}") from None
        if status == 401:
            raise BatchError(_NEEDS_KEY)
        try:
            cards = msgspec.json.decode(body)["data"]
            is_ours = all("replicas" in card for card in cards)
            self.models = [card["id"] for card in cards if not card.get("parent")]
        except _MALFORMED_REPLY:
            is_ours = status == 503 and _parse_error(body) is not None
        if not is_ours:
            raise BatchError(f"{url} is not a Tokenport gateway: /v1/models gave HTTP {status}")

    async def send(self, request: RowRequest) -> Output | SendFailure:
        """Send the request once. Raise `BatchError` for an error that every row would get."""
        url, data = self._base + request.endpoint.path, encode(request.body)
        try:
            async with self._session.post(url, data=data, allow_redirects=False) as response:
                body = await response.read()
        except (aiohttp.ClientError, OSError) as error:
            self._address.check_alive()
            return SendFailure(
                SendFailureKind.DOWN, RowError("no_answer", f"no answer: {_describe(error)}")
            )
        if response.status != 200:
            return _send_failure(response, body)
        try:
            return output_of(request, msgspec.json.decode(body))
        except _MALFORMED_REPLY:
            return SendFailure(
                SendFailureKind.DOWN, RowError("bad_reply", "the reply is not a gateway's")
            )


def _send_failure(response: aiohttp.ClientResponse, body: bytes) -> SendFailure:
    status, gateway_error = response.status, _parse_error(body)
    failure = gateway_error or RowError(
        f"http_{status}", f"HTTP {status} from a proxy or another server."
    )
    if status == 401:
        raise BatchError(_NEEDS_KEY)
    if failure.code == "wrong_task":
        raise BatchError(f"{failure.message} Choose another --task or --model.")
    if (
        gateway_error
        and status in (403, 404, 405, 409)
        and gateway_error.code != "weight_version_unavailable"
    ):
        raise BatchError(gateway_error.message)
    if failure.code == "internal_error":
        # The gateway's message has the request's id, which differs between runs.
        failure = RowError(failure.code, "The gateway failed; its log has the cause.")
    wait = response.headers.get("retry-after", "")
    kind = _classify(
        status, gateway_error, should_retry=response.headers.get("x-should-retry") != "false"
    )
    return SendFailure(kind, failure, float(wait) if wait.isdecimal() else 0)


def _classify(status: int, gateway_error: RowError | None, should_retry: bool) -> SendFailureKind:
    if status == 429:
        return SendFailureKind.BUSY if should_retry else SendFailureKind.REFUSED
    if gateway_error is None:
        # A proxy also answers 504 for one row that takes too long.
        return {413: SendFailureKind.REFUSED, 504: SendFailureKind.FAULT}.get(
            status, SendFailureKind.DOWN
        )
    if status == 503 and gateway_error.code != "prompt_quarantined":
        return SendFailureKind.DOWN
    return SendFailureKind.FAULT if status >= 500 else SendFailureKind.REFUSED


def _parse_error(body: bytes) -> RowError | None:
    try:
        return msgspec.json.decode(body, type=_ErrorBody).error
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def _describe(error: Exception) -> str:
    return str(error) or type(error).__name__


def _keepalive_socket(info: Any) -> socket.socket:
    """Return a socket with TCP keepalive.

    A reply may take any time, so only keepalive probes can show that the gateway's machine is gone.
    """
    created = socket.socket(*info[:3])
    created.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_KEEPIDLE"):
        created.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_IDLE_SECONDS)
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
async def connect(address: GatewayAddress) -> AsyncIterator[BatchHttpClient]:
    """Yield a client for the gateway, after checking that it answers."""
    _check_url(address.url)
    headers = {"content-type": "application/json"}
    if key := (address.key or "").strip():
        if not (key.isascii() and key.isprintable()):
            raise BatchError("the API key goes in a header, and so must be printable ASCII")
        headers["authorization"] = f"Bearer {key}"
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, socket_factory=_keepalive_socket),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
        headers=headers,
    ) as session:
        client = BatchHttpClient(session, address)
        await client.check_gateway()
        yield client
