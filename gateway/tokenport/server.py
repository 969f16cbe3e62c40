"""The server behind `tokenport serve`: uvicorn, with graceful shutdown and signal handling."""

import asyncio
import ctypes
import logging
import math
import os
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from time import monotonic

import uvicorn
from fastapi import FastAPI

from tokenport.api.http.uvicorn_internals import (
    GatewayProtocol,
    close_overdue_connections,
    is_busy,
    unsent_bytes,
)
from tokenport.config.schema import Config
from tokenport.state import GatewayState
from tokenport.workers.worker_role import WorkerRole

log = logging.getLogger(__name__)

# Longer than clients keep an idle connection, so that it never closes under their next request.
_KEEP_ALIVE_SECONDS = 75
_ERROR_DELIVERY_SECONDS = 1.0
_TICKS_A_SECOND = 10


class GatewayServer(uvicorn.Server):
    """A uvicorn server that answers probes while the app's models load, and while it stops."""

    def __init__(self, app: FastAPI) -> None:
        settings = uvicorn.Config(
            app,
            http=GatewayProtocol,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=4096,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=5,
        )
        super().__init__(settings)
        _skip_default_middleware(app)
        self._app = app
        self._state: GatewayState = app.state.gateway
        self._state.shuts_down_gracefully = True
        self._skips_grace = self._has_reported = False
        self._loaded = asyncio.Event()
        self._stalled: dict[asyncio.WriteTransport, tuple[int, float]] = {}

    async def serve_on(self, listener: socket.socket, url: str, *others: socket.socket) -> None:
        """Serve until stopped, and run the lifespan alongside. A bad model raises `LoadError`."""
        loaded, stopped, worker = self._loaded, asyncio.Event(), self._state.worker

        async def run_lifespan() -> None:
            try:
                async with self._app.router.lifespan_context(self._app):
                    _return_free_memory()
                    loaded.set()
                    if not worker:
                        log_ready(url, self._state.config)
                    await stopped.wait()
            finally:
                self.should_exit = True

        lifespan = asyncio.create_task(run_lifespan())
        try:
            if worker:
                _stop_with_supervisor(worker)
            # Other workers can answer meanwhile, and this one would only refuse.
            if worker and (worker.index or worker.have_all_started):
                await _wait_while(lambda: not (loaded.is_set() or lifespan.done()), math.inf)
            if not lifespan.done():
                await self.serve([listener, *others])
        finally:
            stopped.set()
            if not loaded.is_set() and lifespan.cancel():
                log.info("stopped before the models had loaded")
            with suppress(asyncio.CancelledError):
                await lifespan

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        # uvicorn's own raises the signal again when it stops, before the workers are ended.
        loop = asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, self.stop, number == signal.SIGINT)
        loop.add_signal_handler(signal.SIGHUP, self._state.reload)
        yield

    def stop(self, impatient: bool = False) -> None:
        """Begin a graceful shutdown. If one has begun, `impatient` ends its delay and its grace."""
        self._skips_grace |= impatient and self.should_exit
        self.should_exit = self._state.stopping = True

    async def on_tick(self, counter: int) -> bool:
        if self._loaded.is_set() and not self._has_reported:
            self._has_reported = True
            self._state.report_config()
        if counter % _TICKS_A_SECOND == 0:
            self._drop_stalled_clients()
            close_overdue_connections(self)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Drain the open requests. Keep listening, so that probes and scrapes get answers."""
        state, settings = self._state, self._state.config.shutdown
        delay = 0 if state.refusing_requests or not state.stopping else settings.delay
        await _wait_while(lambda: not self._skips_grace, delay)
        state.refusing_requests = True
        if count := len(state.open_requests):
            log.info("stopping: %d open requests get %g s, or until Ctrl-C", count, settings.grace)
        await _wait_while(lambda: is_busy(self) and not self._skips_grace, settings.grace)
        await self._cancel_open_requests()
        await super().shutdown(sockets)

    async def _cancel_open_requests(self) -> None:
        """End each open request with an error, and drop the clients that do not read it."""
        for scope in self._state.open_requests:
            if not scope.expired():
                scope.reschedule(0)
        await _wait_while(lambda: is_busy(self), _ERROR_DELIVERY_SECONDS)
        for transport in unsent_bytes(self):
            transport.abort()

    def _drop_stalled_clients(self) -> None:
        earlier, self._stalled, now = self._stalled, {}, monotonic()
        for transport, size in unsent_bytes(self).items():
            known_size, since = earlier.get(transport, (0, now))
            self._stalled[transport] = size, (since := since if size == known_size else now)
            if now - since >= self._state.config.limits.stalled_client_timeout:
                transport.abort()


def log_ready(url: str, config: Config) -> None:
    log.info("ready at %s/v1, serving %s", url, ", ".join(config.models))
    log.info("the inspector is at %s/, and the API docs at %s/docs", url, url)


def _skip_default_middleware(app: FastAPI) -> None:
    """Leave out FastAPI's six layers, which every open stream would hold and write through.

    They serve dependencies and errors. Here no route has the one, or lets the other out.
    """
    app.middleware_stack = app.router
    for kind, arguments, options in reversed(app.user_middleware):
        app.middleware_stack = kind(app.middleware_stack, *arguments, **options)


def _return_free_memory() -> None:
    """Have glibc give back what reading the tokenizers took. Other C libraries do so unasked."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _stop_with_supervisor(worker: WorkerRole) -> None:
    loop, link = asyncio.get_running_loop(), worker.supervisor.fileno()

    def stop() -> None:
        loop.remove_reader(link)
        os.kill(os.getpid(), signal.SIGTERM)

    # The supervisor sends nothing, so the link becomes readable only when it has died.
    loop.add_reader(link, stop)


async def _wait_while(condition: Callable[[], bool], seconds: float) -> None:
    deadline = monotonic() + seconds
    while condition() and monotonic() < deadline:
        await asyncio.sleep(0.05)
