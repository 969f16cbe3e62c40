"""Reads a request's body as JSON, whatever its content type says, within the limits."""

import asyncio
import codecs
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import ValidationError
from starlette.datastructures import QueryParams
from starlette.requests import Request

from tokenport.api.http.json_reader import parse_object
from tokenport.config.schema import Config, Limits
from tokenport.errors import ApiError, ErrorCode, over_limit, request_timeout, shorten
from tokenport.params.validation import BodyRules, Fields, first_problem

Body = TypeVar("Body", bound=Fields)

ARRIVED_KEY = "tokenport.arrived"
"""The key in a scope's state by which `tokenport serve` says that a body needs no timer."""

_CODES: dict[str, ErrorCode] = {
    "limit_exceeded": "limit_exceeded",
    "missing": "missing_parameter",
    "missing_parameter": "missing_parameter",
    "unknown_parameter": "unknown_parameter",
    "unsupported_parameter": "unsupported_parameter",
}
# The time starts anew after this much, so a slow link can send a large body but cannot idle.
_BYTES_A_TIMEOUT = 2**20


async def read_bytes(request: Request, headers: Mapping[str, str], limits: Limits) -> bytearray:
    """Read a body, and refuse it as soon as it is known to be too large or too slow."""
    if headers.get("content-encoding", "identity").lower() != "identity":
        raise ApiError("Send the body without a Content-Encoding.", code="invalid_json", status=415)
    _check_size(int(headers.get("content-length", 0)), limits)
    if request.scope.get("state", {}).get(ARRIVED_KEY):
        # Not `request.body()`, which would keep a copy for as long as the request lasts.
        body = bytearray().join([chunk async for chunk in request.stream()])
        _check_size(len(body), limits)
    else:
        body = await _read_in_time(request, limits)
    if body.startswith(codecs.BOM_UTF8):
        del body[: len(codecs.BOM_UTF8)]
    return body


def parse_body(body: bytearray, kind: type[Body], config: Config) -> Body:
    limits = config.limits
    data = parse_object(body, limits) if body or not kind.may_be_empty else {}
    rules = BodyRules(
        config.unknown_fields == "ignore", limits.max_sequences, limits.max_json_objects
    )
    return validate_body(data, kind, rules)


def parse_query(query: bytes, body: bytearray, kind: type[Body], limits: Limits) -> Body:
    """Read a URL's query, whose values are all text, and any of its fields that are in a body."""
    fields, in_body = dict(QueryParams(query)), parse_object(body, limits) if body else {}
    if twice := min(fields.keys() & in_body.keys(), default=None):
        raise ApiError(f"{shorten(twice)}: is in both the URL and the body.", shorten(twice))
    return validate_body(fields | in_body, kind, strict=False)


def refuse_fields_in_query(query: bytes, kind: type[Body]) -> None:
    """Refuse a field of the body that is in the URL, where it would be ignored."""
    if name := min(kind.model_fields.keys() & QueryParams(query).keys(), default=None):
        raise ApiError(f"{name}: goes in the JSON body of this route, not in its URL.", name)


def validate_body(
    data: dict[str, Any],
    kind: type[Body],
    rules: BodyRules | None = None,
    strict: bool | None = None,
) -> Body:
    try:
        return kind.model_validate(data, context=rules, strict=strict)
    except ValidationError as error:
        problem = first_problem(error, data)
    code = _CODES.get(problem.kind, "invalid_value")
    raise ApiError(f"{problem.where}: {problem.message}", problem.where, code=code)


async def _read_in_time(request: Request, limits: Limits) -> bytearray:
    body, seconds, renewal = bytearray(), limits.request_read_timeout, _BYTES_A_TIMEOUT
    try:
        async with asyncio.timeout(seconds) as deadline:
            async for chunk in request.stream():
                body += chunk
                _check_size(len(body), limits)
                if len(body) >= renewal and not deadline.expired():
                    renewal = len(body) + _BYTES_A_TIMEOUT
                    deadline.reschedule(asyncio.get_running_loop().time() + seconds)
    except TimeoutError:
        raise request_timeout(
            f"The body, or its next MiB after {len(body)} bytes,", seconds
        ) from None
    return body


def _check_size(size: int, limits: Limits) -> None:
    if size > (limit := limits.max_body_bytes):
        raise over_limit(f"The body has {size} bytes or more", "max_body_bytes", limit, status=413)
