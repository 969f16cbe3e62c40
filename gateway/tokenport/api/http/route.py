"""The FastAPI route classes of the gateway, which parse bodies and write replies themselves.

FastAPI's own parsing and serialising would be a fifth of a request's cost, and would give other
errors than OpenAI's. FastAPI still routes, runs any dependencies, and writes the OpenAPI paths.
"""

import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import product
from typing import Any, ClassVar

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.routing import APIRoute
from starlette.types import Receive, Scope, Send

from tokenport.api.http.context import SESSION_PARAM, RequestContext
from tokenport.api.http.endpoint import Endpoint, Handler
from tokenport.api.http.error_bodies import ErrorBody, ErrorReply
from tokenport.api.http.resources import Access
from tokenport.errors import ApiError, shorten
from tokenport.params.validation import suggestion

_ERROR_RESPONSES = {
    "4XX": {"description": "The request is at fault."},
    "5XX": {"description": "No engine could answer."},
}
_STATEFUL = ("/v1/conversations", "/v1/files", "/v1/responses/resp_", "/v1/responses/compact")
# Anthropic's clients put a /v1 of their own after a session's base_url.
_SESSION_PREFIXES = (f"/sessions/{{{SESSION_PARAM}}}", f"/sessions/{{{SESSION_PARAM}}}/v1")
_UNDER_A_SESSION = re.compile("^/sessions/[^/]+(/v1)?(?=/v1/)")
_SESSION_WITHOUT_V1 = re.compile("(/sessions/[^/]+)/(.+)")
_NO_STATE = " It needs stored state, and this server stores none. Send the whole conversation."


class GatewayRoute(APIRoute):
    """A route that needs an API key, if the config has any. One with a body is rate limited."""

    access: ClassVar[Access] = "key"
    is_metered: ClassVar[bool] = True
    error_type: ClassVar[type[ErrorBody]] = ErrorReply
    endpoint: "_FastApiEndpoint"
    methods: set[str]

    def __init__(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        if not isinstance(endpoint, _FastApiEndpoint):
            options["name"] = options["operation_id"] = endpoint.__name__
            options["summary"] = inspect.getdoc(endpoint)
            options["responses"] = _ERROR_RESPONSES
            handler = Handler.of(endpoint, self.access, self.is_metered, self.error_type)
            endpoint = _FastApiEndpoint(handler)
        super().__init__(path, endpoint, **options)

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] == "HEAD":
            # The server leaves the body out.
            scope = {**scope, "method": "GET"}
        bound = self.endpoint.bound
        assert bound
        # Dependencies can also come from an app that has included this route's router.
        may_have_dependencies = self.dependant.dependencies or scope["app"] is not bound.app
        if may_have_dependencies and scope["method"] in self.methods:
            await super().handle(scope, receive, send)
        else:
            await bound.serve(Request(scope, receive), send)


class UnmeteredRoute(GatewayRoute):
    """A route that needs an API key, but does not count against the key's limits."""

    is_metered = False


class KeyOrAdminRoute(UnmeteredRoute):
    """A route that acts for one API key, or with the admin key for all."""

    access = "key or admin"


class AdminRoute(GatewayRoute):
    """A route that needs the admin key."""

    access = "admin"


class OpenRoute(GatewayRoute):
    """A route that needs no key, is not logged or counted, and answers during a shutdown."""

    access = "open"


def examples(**bodies: dict[str, Any]) -> dict[str, Any]:
    """Return a route's `openapi_extra` for these example request bodies."""
    named = {name: {"value": body} for name, body in bodies.items()}
    return {"requestBody": {"content": {"application/json": {"examples": named}}}}


def include_routers(app: FastAPI, routers: Iterable[APIRouter]) -> None:
    """Add the routers' routes to the app, each bound to `app.state.gateway`.

    Unlike a route that looks at `request.app`, a bound one also works in another app's router.
    """
    routes = [
        each for router in routers for each in router.routes if isinstance(each, GatewayRoute)
    ]
    methods: dict[str, list[str]] = defaultdict(list)
    for route in routes:
        methods[route.path] += route.methods
    in_sessions = [
        each for each in routes if each.path.startswith("/v1/") and each.access != "admin"
    ]
    for prefix, route in [*product([""], routes), *product(_SESSION_PREFIXES, in_sessions)]:
        handler = route.endpoint.handler
        bound = Endpoint(app, handler, route.path_format, methods[route.path])
        names = ("methods", "name", "operation_id", "summary", "tags", "responses")
        options = {name: getattr(route, name) for name in (*names, "openapi_extra")}
        app.router.add_api_route(
            prefix + route.path,
            _FastApiEndpoint(handler, bound),
            include_in_schema=route.include_in_schema and not prefix,
            route_class_override=type(route),
            **options,
        )
    _refuse_unknown_paths(app, {route.path_format: route.error_type for route in routes})


def _refuse_unknown_paths(app: FastAPI, known: dict[str, type[ErrorBody]]) -> None:
    """Answer with a 404, in the dialect of the route that the path is under."""

    async def refuse(context: RequestContext) -> None:
        path = _path_of(context.scope)
        advice = _NO_STATE if path.startswith(_STATEFUL) else suggestion(path, known)
        if (match := _SESSION_WITHOUT_V1.fullmatch(path)) and f"/v1/{match[2]}" in known:
            # The route without the session would record nothing.
            advice = f" Did you mean '{shorten(match[1])}/v1/{match[2]}'?"
        message = f"There is no route '{shorten(path)}'.{advice}"
        raise ApiError(message, code="route_not_found", status=404)

    handler = replace(Handler.of(refuse, "open", False, ErrorReply), is_logged=True)

    async def not_found(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            path = _path_of(scope)
            above = (kind for each, kind in known.items() if path.startswith(f"{each}/"))
            own = replace(handler, error_type=next(above, ErrorReply))
            await Endpoint(app, own, "unknown", None).serve(Request(scope, receive), send)
        else:
            await app.router.not_found(scope, receive, send)

    app.router.default = not_found


def _path_of(scope: Scope) -> str:
    return _UNDER_A_SESSION.sub("", scope["path"].removeprefix(scope.get("root_path", "")))


class _FastApiEndpoint:
    """The callable that FastAPI sees. Its signature has the path parameters, but not the body."""

    def __init__(self, handler: Handler, bound: Endpoint | None = None) -> None:
        self.handler, self.bound = handler, bound
        self.__name__, self.__doc__ = handler.function.__name__, None
        types = {"request": Request, "response": Response} | dict.fromkeys(handler.path_params, str)
        keyword = inspect.Parameter.KEYWORD_ONLY
        self.__signature__ = inspect.Signature(
            [inspect.Parameter(name, keyword, annotation=kind) for name, kind in types.items()]
        )

    async def __call__(self, request: Request, response: Response, **_: str) -> Response:
        assert self.bound
        return _DeferredResponse(self.bound, request, response)


class _DeferredResponse(Response):
    """A response that runs the handler as it is sent, after FastAPI has run the dependencies."""

    def __init__(self, endpoint: Endpoint, request: Request, from_dependencies: Response) -> None:
        super().__init__()
        self._endpoint, self._request = endpoint, request
        self.raw_headers = from_dependencies.raw_headers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._endpoint.serve(self._request, send, self.raw_headers)
        if self.background:
            await self.background()
