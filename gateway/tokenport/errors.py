"""The errors that a client can see."""

from typing import Literal

ErrorCode = Literal[
    "chat_template_error",
    "context_length_exceeded",
    "engine_error",
    "engine_timeout",
    "gateway_overloaded",
    "internal_error",
    "invalid_api_key",
    "invalid_audio",
    "invalid_config",
    "invalid_grammar",
    "invalid_image",
    "invalid_json",
    "invalid_value",
    "invalid_video",
    "invalid_weights",
    "limit_exceeded",
    "limits_unavailable",
    "lora_not_found",
    "method_not_allowed",
    "missing_parameter",
    "model_not_allowed",
    "model_not_found",
    "model_unavailable",
    "origin_not_allowed",
    "prompt_quarantined",
    "queue_full",
    "rate_limit_exceeded",
    "replica_not_found",
    "request_timeout",
    "route_not_found",
    "session_exists",
    "session_not_found",
    "shutting_down",
    "store_unavailable",
    "token_ids_mismatch",
    "unknown_parameter",
    "unsupported_parameter",
    "update_failed",
    "version_in_use",
    "weight_version_unavailable",
    "wrong_task",
]


class ApiError(Exception):
    """Becomes OpenAI's error body. `param` is the request field at fault, if there is one."""

    def __init__(
        self,
        message: str,
        param: str | None = None,
        *,
        code: ErrorCode = "invalid_value",
        status: int = 400,
        retry_after: int | None = None,
    ) -> None:
        super().__init__(message)
        self.message, self.param, self.code, self.status = message, param, code, status
        self.retry_after = retry_after


class PromptTooLong(ApiError):
    """A prompt that does not fit the context. Each dialect words that as its clients expect."""

    def __init__(self, message: str, param: str, tokens: int, limit: int) -> None:
        super().__init__(message, param, code="context_length_exceeded")
        self.tokens, self.limit = tokens, limit


def over_limit(
    what: str, limit_name: str, limit: float, param: str | None = None, status: int = 400
) -> ApiError:
    message = f"{what}, but the limit is {limit} (limits.{limit_name} in the server's config)."
    return ApiError(message, param, code="limit_exceeded", status=status)


def headers_too_large(size: int, limit: int) -> ApiError:
    what = f"The URL and headers have {size} bytes or more"
    return over_limit(what, "max_header_bytes", limit, status=431)


def request_timeout(what: str, seconds: float) -> ApiError:
    source = "limits.request_read_timeout in the server's config"
    message = f"{what} did not arrive within {seconds:g} seconds ({source})."
    return ApiError(message, code="request_timeout", status=408)


def shutting_down() -> ApiError:
    return ApiError("The gateway is stopping.", code="shutting_down", status=503, retry_after=1)


def shorten(text: str, length: int = 80) -> str:
    """Keeps an error that quotes the caller's input short."""
    return text if len(text) <= length else text[: length - 3] + "..."
