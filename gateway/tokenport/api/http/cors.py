"""CORS: lets web pages of the configured origins call the gateway."""

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenport.state import GatewayState

_METHODS = ["GET", "HEAD", "POST", "DELETE"]
READABLE_HEADERS = [
    *("x-request-id", "request-id", "x-tokenport-approximated", "retry-after", "x-should-retry"),
    *(
        f"x-ratelimit-{figure}-{what}"
        for figure in ("limit", "remaining", "reset")
        for what in ("requests", "tokens")
    ),
]


class ConfiguredCorsMiddleware:
    """Starlette's CORS middleware, with the origins of the config that is in force."""

    def __init__(self, app: ASGIApp, state: GatewayState) -> None:
        self._app, self._state = app, state

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if origins := self._state.config.cors_origins:
            app = CORSMiddleware(app, origins, _METHODS, ["*"], expose_headers=READABLE_HEADERS)
        await app(scope, receive, send)
