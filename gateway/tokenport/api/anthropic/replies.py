"""The shapes of a message, of the events that stream one, and of an error."""

from typing import Any, ClassVar, Literal, Self

from msgspec import UNSET, Struct, UnsetType, field

from tokenport.api.common.agents.agent_responder import ExactFields
from tokenport.errors import ApiError, PromptTooLong

StopReason = Literal[
    "end_turn",
    "tool_use",
    "max_tokens",
    "stop_sequence",
    "pause_turn",
    "refusal",
    "model_context_window_exceeded",
]

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class TextContent(Struct, tag_field="type", tag="text"):
    text: str


class ThinkingContent(Struct, tag_field="type", tag="thinking"):
    thinking: str
    signature: str
    """The turn's ids. It is opaque, but proves nothing."""


class ToolUseContent(Struct, tag_field="type", tag="tool_use"):
    id: str
    name: str
    input: Any
    """An object."""


ReplyBlock = TextContent | ThinkingContent | ToolUseContent


class ThinkingTokens(Struct):
    thinking_tokens: int


class MessageUsage(Struct):
    input_tokens: int
    """The prompt's tokens, less those that were read from the cache."""
    output_tokens: int = 0
    cache_read_input_tokens: int = 0
    cache_creation_input_tokens: int = 0
    output_tokens_details: ThinkingTokens | None = None


class MessageEnd(ExactFields, kw_only=True):
    stop_reason: StopReason | None = None
    stop_sequence: str | None = None


class MessageReply(MessageEnd, kw_only=True):
    id: str
    type: Literal["message"] = "message"
    role: Literal["assistant"] = "assistant"
    model: str
    content: list[ReplyBlock] = field(default_factory=list)
    usage: MessageUsage


class MessageTokenCount(Struct):
    input_tokens: int


class MessageEvent(Struct, gc=False):
    """Any event. Each type has only some of these fields."""

    type: str
    index: int | UnsetType = UNSET
    delta: dict[str, str] | MessageEnd | UnsetType = UNSET
    content_block: ReplyBlock | UnsetType = UNSET
    message: MessageReply | UnsetType = UNSET
    usage: MessageUsage | UnsetType = UNSET


class MessageErrorDetail(Struct):
    type: str
    message: str
    param: str | None
    code: str
    details: dict[str, str] | UnsetType = UNSET


class MessageErrorReply(Struct, kw_only=True):
    request_id_headers: ClassVar[tuple[str, ...]] = ("x-request-id", "request-id")

    type: Literal["error"] = "error"
    error: MessageErrorDetail
    request_id: str

    @classmethod
    def of(cls, error: ApiError, request_id: str) -> Self:
        other = "api_error" if error.status >= 500 else "invalid_request_error"
        message = error.message
        if isinstance(error, PromptTooLong):
            # Agents read these words and numbers, and then shorten their history.
            message = f"prompt is too long: {error.tokens} tokens > {error.limit} maximum"
        kind = _ERROR_TYPES.get(error.status, other)
        detail = MessageErrorDetail(kind, message, error.param, error.code)
        if error.param == "thread":
            # The SDK's tool runner asks for a thread, and on this code goes on without one.
            detail.details = {"error_code": "thread_unsupported_request"}
        return cls(error=detail, request_id=request_id)
