"""The aiohttp session for one remote engine, and how its failures become engine errors."""

import asyncio
import logging
import ssl
from errno import errorcode
from typing import Any, Self
from urllib.parse import quote

import aiohttp
from aiohttp.http import HttpProcessingError
from yarl import URL

from tokenport_adapters.errors import EngineUnavailable, JobNotStarted, LoadError
from tokenport_adapters.protocol import trace_headers
from tokenport_adapters.registry import ReplicaSpec, Tls
from tokenport_adapters.remote.forward_proxy import find_proxy
from tokenport_adapters.remote.get_retry import open_socket, retry_only_if_reused
from tokenport_adapters.remote.timeouts import StallTolerantTimeout

log = logging.getLogger(__name__)

_CONNECT_SECONDS = 10
# vLLM and llama-server close a connection that has been idle for 5 s. A POST that met that close
# would fail, since it is never sent again, so the gateway gives the connection up well before.
_IDLE_SECONDS = 3.0
# A burst of new connections then makes one DNS query.
_DNS_CACHE_SECONDS = 1
# aiohttp stops reading a socket once twice this much is unread.
_READ_BUFFER_BYTES = 2**15
_LOST_CHECK_SECONDS = 1.0
_BROKEN = "its connection broke, or it does not speak HTTP"
_UNREACHABLE = "it cannot be reached"


class HttpReply:
    """A reply whose headers have arrived.

    Leaving its `with` block before the body's end closes the connection, which cancels the work.
    """

    __slots__ = ("_lost_check", "_response", "status")

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response, self.status = response, response.status
        self._lost_check: asyncio.TimerHandle | None = None

    @property
    def content_type(self) -> str:
        return self._response.headers.get("content-type", "").partition(";")[0].strip().lower()

    @property
    def transport(self) -> asyncio.Transport | None:
        """The connection's transport, or None once the whole body has arrived or it is lost."""
        connection = self._response.connection
        return connection.transport if connection else None

    async def read_some(self) -> bytes:
        """Return the part of the body that has arrived, which is empty only at the body's end."""
        try:
            return await self._response.content.readany()
        # aiohttp raises RuntimeError for a read that would wait on a closed connection.
        except (aiohttp.ClientError, HttpProcessingError, RuntimeError) as error:
            raise EngineUnavailable("its connection broke") from _loggable(error)

    async def read(self) -> bytes:
        """Return the rest of the body."""
        parts = [await self.read_some()]
        while not self._response.content.at_eof():
            parts.append(await self.read_some())
        return b"".join(parts)

    def __enter__(self) -> Self:
        self._fail_if_lost()
        return self

    def __exit__(self, *_: object) -> None:
        if self._lost_check:
            self._lost_check.cancel()
        # aiohttp has already put the connection of a complete reply back in its pool.
        if self._response.connection:
            if transport := self.transport:
                # A graceful close would wait for unsent data, and for the TLS shutdown.
                transport.abort()
            self._response.close()

    def _fail_if_lost(self) -> None:
        """Wake a reader whose connection is gone. After a malformed chunk, aiohttp never does."""
        if self.transport:
            loop = asyncio.get_running_loop()
            self._lost_check = loop.call_later(_LOST_CHECK_SECONDS, self._fail_if_lost)
        elif not self._response.content.is_eof():
            self._response.close()


class _Connector(aiohttp.TCPConnector):
    """A connector whose timeout does not run out only because the gateway is short of CPU."""

    async def connect(self, *arguments: Any, **options: Any) -> aiohttp.connector.Connection:
        async with StallTolerantTimeout(_CONNECT_SECONDS):
            return await super().connect(*arguments, **options)


class _Response(aiohttp.ClientResponse):
    """A response whose connection is not used again after a 500.

    uvicorn hangs up after an unhandled exception without saying so, and the next POST would fail.
    """

    async def start(self, connection: aiohttp.connector.Connection) -> Self:
        protocol = connection.protocol
        await super().start(connection)
        if self.status == 500 and protocol is not None:
            if self.connection:
                protocol.force_close()
            else:
                # The whole reply has arrived, so the connection is back in the pool already.
                protocol.close()
        return self


class HttpSession:
    """Sends requests to one engine over a pool of connections, through its proxy if it has one.

    A GET is sent again if a reused connection breaks before the reply. A POST never is.
    """

    def __init__(self, spec: ReplicaSpec, use_proxy: bool) -> None:
        url = URL(spec.url or "")
        self._origin = (url.with_host(spec.address) if spec.address else url).origin()
        self._base_path = url.raw_path.rstrip("/").removesuffix("/v1")
        self._query = url.raw_query_string
        self._urls: dict[str, URL] = {}
        # These are not the session's default headers, which aiohttp would send to a proxy too.
        self._headers = {
            "host": url.host_port_subcomponent or "",
            "user-agent": "tokenport",
            "accept-encoding": "identity",
            "content-type": "application/json",
        }
        if spec.api_key:
            self._headers["authorization"] = f"Bearer {spec.api_key}"
        self._options: dict[str, Any] = {"allow_redirects": False}
        is_https = url.scheme == "https"
        self._tls = _tls_context(spec.tls) if is_https else None
        if is_https:
            self._options["server_hostname"] = (url.raw_host or "").rstrip(".")
        # A proxy would look the host up by itself, and so miss a discovered replica's address.
        self._proxy = find_proxy(url) if use_proxy and not spec.address else None
        secrets = [spec.api_key or "", *self._query.split("&"), *url.query_string.split("&")]
        if proxy := self._proxy:
            log.info("%s: connecting through the proxy at %s", spec.name, proxy.url)
            self._options["proxy"] = proxy.url
            secrets += proxy.secrets
            if is_https:
                self._options["proxy_headers"] = proxy.headers
            else:
                self._headers |= proxy.headers
        self.secrets = sorted(filter(None, secrets), key=len, reverse=True)
        """The credentials and query values to redact, should a server's error text quote them."""
        self._session: aiohttp.ClientSession | None = None
        self._is_closed = False

    @property
    def has_proxy(self) -> bool:
        return self._proxy is not None

    async def send(self, path: str, data: bytes | None) -> HttpReply:
        """Send a GET, or with data a POST, and return once the reply's headers have arrived."""
        if self._is_closed:
            raise JobNotStarted(_UNREACHABLE)
        session, url = self._session or self._open(), self._urls.get(path) or self._add_url(path)
        headers = self._headers.copy()
        headers.update(trace_headers.get())
        if data is None:
            request = session.get(
                url, headers=headers, middlewares=(retry_only_if_reused,), **self._options
            )
        else:
            headers["content-length"] = str(len(data))
            request = session.post(url, data=data, headers=headers, **self._options)
        try:
            response = await request
        except (aiohttp.ClientError, OSError) as error:
            raise self._engine_error(error) from _loggable(error)
        if response.status < 200:
            response.close()
            raise EngineUnavailable(_BROKEN)
        if response.status == 407 and self._proxy:
            response.close()
            raise _proxy_refusal(407)
        return HttpReply(response)

    async def close(self) -> None:
        self._is_closed = True
        if self._session:
            await self._session.close()

    def _open(self) -> aiohttp.ClientSession:
        """Create the session on first use, since aiohttp needs a running event loop for it."""
        self._session = aiohttp.ClientSession(
            connector=_Connector(
                limit=0,
                ssl=self._tls or True,
                keepalive_timeout=_IDLE_SECONDS,
                ttl_dns_cache=_DNS_CACHE_SECONDS,
                socket_factory=open_socket,
            ),
            response_class=_Response,
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            read_bufsize=_READ_BUFFER_BYTES,
        )
        return self._session

    def _add_url(self, path: str) -> URL:
        """Build and cache the URL of a path, with the replica's query before the path's own."""
        route, _, own_query = quote(self._base_path + path, safe="/%?=&+:@").partition("?")
        query = "&".join(filter(None, (self._query, own_query)))
        url = self._urls[path] = URL(f"{self._origin}{route}?{query}".rstrip("?"), encoded=True)
        return url

    def _engine_error(self, error: Exception) -> EngineUnavailable:
        """Translate a request's failure. It is `JobNotStarted` only if nothing was sent."""
        if isinstance(error, aiohttp.ClientHttpProxyError):
            return _proxy_refusal(error.status)
        if isinstance(error, aiohttp.ClientSSLError):
            return JobNotStarted("the TLS handshake with it failed")
        first_hop = aiohttp.ClientProxyConnectionError, aiohttp.ClientConnectorDNSError
        if self._proxy and isinstance(error, first_hop):
            return JobNotStarted("its proxy cannot be reached")
        if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
            return JobNotStarted(_UNREACHABLE)
        return EngineUnavailable(_BROKEN)


def _proxy_refusal(status: int) -> JobNotStarted:
    cause = "needs credentials, or other ones" if status == 407 else "would not connect to it"
    return JobNotStarted(f"its proxy {cause} (status {status})")


def _loggable(error: Exception) -> Exception:
    """Return a cause that is safe to log. Most of aiohttp's errors quote the URL and its query."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return error.certificate_error
    if isinstance(error, aiohttp.ClientConnectorError):
        return error.os_error
    if isinstance(error, OSError) and error.errno:
        return ConnectionError(errorcode.get(error.errno, error.errno))
    return ConnectionError(type(error).__name__)


def _tls_context(tls: Tls) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=tls.ca)
        if tls.cert:
            context.load_cert_chain(tls.cert, tls.key)
    except OSError as error:
        raise LoadError(f"the files under tls cannot be used: {error}") from error
    return context
