"""The body of an error: OpenAI's, unless a route's dialect has its own."""

from typing import ClassVar, Protocol, Self

from msgspec import Struct

from tokenport.errors import ApiError

_TYPES = {429: "rate_limit_error", **dict.fromkeys((500, 502, 503, 504), "server_error")}


class ErrorBody(Protocol):
    request_id_headers: ClassVar[tuple[str, ...]]
    """The headers from which the dialect's clients read a request's id."""

    @classmethod
    def of(cls, error: ApiError, request_id: str) -> Self: ...


class ErrorDetail(Struct):
    message: str
    type: str
    param: str | None
    code: str


class ErrorReply(Struct):
    request_id_headers: ClassVar[tuple[str, ...]] = ("x-request-id",)

    error: ErrorDetail

    @classmethod
    def of(cls, error: ApiError, request_id: str = "") -> Self:
        kind = _TYPES.get(error.status, "invalid_request_error")
        return cls(ErrorDetail(error.message, kind, error.param, error.code))
