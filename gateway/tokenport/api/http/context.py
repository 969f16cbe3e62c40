"""What a route's handler is given beside its body and path parameters."""

import asyncio
from collections.abc import Callable
from itertools import chain
from typing import TypeVar
from urllib.parse import quote

from fastapi import FastAPI
from starlette.requests import Request
from starlette.types import Scope

from tokenport.api.http.body import Body, parse_body, read_bytes
from tokenport.api.http.form import FormFields, check_upload_size, parse_form
from tokenport.api.http.origins import check_origin, check_trainer_origin
from tokenport.api.http.request_log import RequestRecord
from tokenport.api.http.resources import RequestResources
from tokenport.api.http.tracing import read_trace, trace_id
from tokenport.errors import headers_too_large
from tokenport.models.model import Model
from tokenport.params.sampling_fields import SamplingFields
from tokenport.state import GatewayState
from tokenport.text.budget import PreprocessBudget
from tokenport_adapters.protocol import trace_headers

T = TypeVar("T")
SESSION_PARAM = "tokenport_session"
"""A path parameter whose name no parent app has."""
# Work on less than this is quicker than handing it to a thread.
_SMALL_BODY_BYTES = 4096


class RequestContext:
    """One HTTP request: the gateway's state, the request's log record, and what it holds."""

    def __init__(self, app: FastAPI, state: GatewayState, route: str, scope: Scope) -> None:
        self.app, self.state, self.scope = app, state, scope
        # Reversed, so that of two headers with one name the first counts.
        self.headers = {k.decode(): v.decode("latin-1") for k, v in reversed(scope["headers"])}
        trace = read_trace(self.headers)
        trace_headers.set(tuple(trace.items()))
        self.record = RequestRecord(trace["x-request-id"], route, trace_id(trace))
        self.resources = RequestResources(state, self.record)
        self._has_large_body = False

    def check_headers(self) -> None:
        """Refuse a request whose headers are too large, or show a web page that may not call."""
        scope, config = self.scope, self.state.config
        size = len(scope["path"]) + len(scope.get("query_string", b""))
        size += sum(map(len, chain.from_iterable(scope["headers"])))
        if size > config.limits.max_header_bytes:
            raise headers_too_large(size, config.limits.max_header_bytes)
        if self.is_trainer:
            check_trainer_origin(self.headers, scope)
        else:
            check_origin(self.headers, scope, config)

    @property
    def is_trainer(self) -> bool:
        """Whether the request came to the trainer's port, which needs no key."""
        port = self.state.trainer_port
        return port is not None and self.scope["server"][1] == port

    def own_url(self, route: str) -> str:
        """Return the gateway's URL as the client knows it, given this request's own route."""
        url = Request(self.scope).url
        if (scheme := self.headers.get("x-forwarded-proto")) in ("http", "https"):
            url = url.replace(scheme=scheme)
        return str(url.replace(path=quote(self.scope["path"].removesuffix(route)), query=""))

    async def join_session(self, *fields: SamplingFields) -> None:
        """Make this a call of the session that its path or header names, if one does."""
        in_path = self.scope["path_params"].get(SESSION_PARAM)
        if name := in_path or self.headers.get("x-session-id"):
            await self.resources.join_session(name, must_exist=bool(in_path))
        if session := self.resources.session:
            for each in fields:
                session.override(each)

    async def read_body(self, request: Request, kind: type[Body]) -> Body:
        """Read the request's body, and parse and validate it, in a thread if it is large."""
        if is_form := issubclass(kind, FormFields):
            check_upload_size(self.headers, self.state.config.limits)
        data = await read_bytes(request, self.headers, self.state.config.limits)
        self._has_large_body = len(data) > _SMALL_BODY_BYTES
        if is_form:
            return await asyncio.to_thread(parse_form, data, self.headers, kind, self.state.config)
        if self._has_large_body:
            return await asyncio.to_thread(parse_body, data, kind, self.state.config)
        return parse_body(data, kind, self.state.config)

    async def preprocess(
        self, model: Model, work: Callable[[], T], sequences: int = 1, blocks: bool = False
    ) -> T:
        """Run templating and tokenising, in a thread if it could stall the event loop."""
        budget = PreprocessBudget(model.limits)
        if blocks or self._has_large_body or sequences > 16 or model.tokenizer.is_blocking:
            try:
                return await asyncio.to_thread(budget.run, work)
            finally:
                budget.cancel()
        # Requests that came together then take each stage together, with the CPU's caches warm.
        await asyncio.sleep(0)
        result = budget.run(work)
        await asyncio.sleep(0)
        return result
