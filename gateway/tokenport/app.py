"""Wires the routes to the models, and runs the server."""

import asyncio
import logging
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import uvicorn
from starlette.routing import Route, Router
from starlette.types import ASGIApp

from tokenport.api.endpoint import Endpoint, Operation, UnknownRoute
from tokenport.api.openapi import serve_document
from tokenport.api.routes import OPERATIONS
from tokenport.config import Config
from tokenport.generation.catalog import Catalog

log = logging.getLogger(__name__)

_GRACE_SECONDS = 30
# Longer than clients keep an idle connection, so that it never closes under their next request.
_KEEP_ALIVE_SECONDS = 75


def create_app(catalog: Catalog) -> ASGIApp:
    operations = [*OPERATIONS, Operation("/openapi.json", serve_document, dict)]
    routes = [Route(operation.path, Endpoint(catalog, operation)) for operation in operations]
    return Router(routes, redirect_slashes=False, default=UnknownRoute(catalog, operations))


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        # uvicorn's own raises the signal again when it stops, before the workers are ended.
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self.handle_exit, number, None)
        yield

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if count := len(self.server_state.tasks):
            log.info("stopping: %d open requests get %d s, or until Ctrl-C", count, _GRACE_SECONDS)
        await super().shutdown(sockets)


def create_server(catalog: Catalog) -> uvicorn.Server:
    settings = uvicorn.Config(
        create_app(catalog),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=4096,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    return _Server(settings)


async def serve(config: Config, listener: socket.socket, url: str) -> None:
    """Answers from the start, and until a signal comes. Raises `LoadError` if a load fails."""
    catalog = Catalog(config)
    server = create_server(catalog)

    async def load() -> None:
        try:
            await catalog.load()
        except Exception:
            server.should_exit = True
            raise
        log.info("ready at %s/v1, serving %s", url, ", ".join(catalog.models))

    loading = asyncio.create_task(load())
    try:
        await server.serve([listener])
        loading.cancel()
        with suppress(asyncio.CancelledError):
            await loading
    finally:
        await catalog.close()
