"""Opens connections to one engine, and keeps the idle ones for the next requests."""

import asyncio
import socket
import ssl
from collections import deque
from time import monotonic
from typing import Any

from aiohappyeyeballs import start_connection
from yarl import URL

from tokenport_adapters.errors import EngineUnavailable, JobNotStarted, LoadError
from tokenport_adapters.registry import ReplicaSpec, Tls
from tokenport_adapters.remote.connection import Connection

_CONNECT_SECONDS = 10
# A firewall may forget an idle connection and tell neither end.
_IDLE_SECONDS = 15
# So that a burst of new connections makes one DNS query.
_LOOKUP_SECONDS = 1
_NEXT_ADDRESS_SECONDS = 0.25


class Dialer:
    def __init__(self, spec: ReplicaSpec) -> None:
        url = URL(spec.url or "")
        self._host, self._port = spec.address or url.raw_host, url.port
        self._tls: dict[str, Any] = {}
        if url.scheme == "https":
            name = (url.raw_host or "").rstrip(".")
            self._tls = {"ssl": _tls_context(spec.tls), "server_hostname": name}
        self._idle: deque[tuple[float, Connection]] = deque()
        self._lookup: asyncio.Future[Any] | None = None
        self._looked_up_at = 0.0
        self._is_closed = False

    async def ask(self, request: bytes) -> Connection:
        """The connection that it went on, with the reply's headers read."""
        if not (connection := self._take_idle()):
            return await (await self._connect()).ask(request)
        try:
            return await connection.ask(request)
        except EngineUnavailable as error:
            if connection.has_heard:
                raise
            # A server may close an idle connection just as it is used again.
            try:
                connection = await self._connect()
            except JobNotStarted:
                # It had the request when it went away.
                raise error from error.__cause__
        return await connection.ask(request)

    def close(self) -> None:
        self._is_closed = True
        while self._idle:
            self._idle.pop()[1].transport.abort()

    def _keep(self, connection: Connection) -> None:
        self._idle.append((monotonic(), connection))
        if self._is_closed:
            self.close()

    def _take_idle(self) -> Connection | None:
        """The latest, so that those left over from a burst grow old and are closed."""
        oldest = monotonic() - _IDLE_SECONDS
        while self._idle and self._idle[0][0] < oldest:
            self._idle.popleft()[1].transport.abort()
        while self._idle:
            if not (connection := self._idle.pop()[1]).transport.is_closing():
                return connection
        return None

    async def _connect(self) -> Connection:
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                addresses = await asyncio.shield(self._addresses())
                sock = await start_connection(addresses, happy_eyeballs_delay=_NEXT_ADDRESS_SECONDS)
                _, connection = await asyncio.get_running_loop().create_connection(
                    lambda: Connection(self._keep), sock=sock, **self._tls
                )
        except ssl.SSLError as error:
            raise JobNotStarted("the TLS handshake with it failed") from error
        except OSError as error:
            raise JobNotStarted("it cannot be reached") from error
        return connection

    def _addresses(self) -> asyncio.Future[Any]:
        is_stale = monotonic() - self._looked_up_at > _LOOKUP_SECONDS
        if not self._lookup or (is_stale and self._lookup.done()):
            loop = asyncio.get_running_loop()
            query = loop.getaddrinfo(self._host, self._port, type=socket.SOCK_STREAM)
            self._lookup, self._looked_up_at = asyncio.ensure_future(query), monotonic()
        return self._lookup


def _tls_context(tls: Tls) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=tls.ca)
        if tls.cert:
            context.load_cert_chain(tls.cert, tls.key)
    except OSError as error:
        raise LoadError(f"the files under tls cannot be used: {error}") from error
    return context
