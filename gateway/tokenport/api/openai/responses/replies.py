"""The shapes of a response, and of the events that stream one."""

from typing import Any, Literal, Self

from msgspec import UNSET, Struct, UnsetType, field

from tokenport.api.common.agents.agent_responder import ExactFields
from tokenport.api.http.error_bodies import ErrorReply
from tokenport.api.openai.replies import ChatToken
from tokenport.errors import ApiError

ItemStatus = Literal["in_progress", "completed", "incomplete"]


class OutputText(Struct, tag_field="type", tag="output_text"):
    text: str
    logprobs: list[ChatToken]
    annotations: list[Any] = field(default_factory=list)


class ReasoningText(Struct, tag_field="type", tag="reasoning_text"):
    text: str


class _Output(Struct, tag_field="type", kw_only=True):
    id: str
    status: ItemStatus
    token_ids: list[int] | UnsetType = UNSET
    """With return_token_ids, the whole turn's ids, on its last item."""


class MessageOutput(_Output, tag="message", kw_only=True):
    role: Literal["assistant"] = "assistant"
    content: list[OutputText]


class ReasoningOutput(_Output, tag="reasoning", kw_only=True):
    summary: list[Any] = field(default_factory=list)
    content: list[ReasoningText]
    encrypted_content: str | UnsetType = UNSET
    """The turn's ids. It is opaque, but not encrypted."""


class _CallOutput(_Output, kw_only=True):
    call_id: str
    name: str
    namespace: str | UnsetType = UNSET


class FunctionCallOutput(_CallOutput, tag="function_call", kw_only=True):
    arguments: str


class CustomCallOutput(_CallOutput, tag="custom_tool_call", kw_only=True):
    input: str


OutputItem = MessageOutput | ReasoningOutput | FunctionCallOutput | CustomCallOutput


class InputTokensDetails(Struct):
    cached_tokens: int
    cache_write_tokens: int = 0


class OutputTokensDetails(Struct):
    reasoning_tokens: int


class ResponseUsage(Struct):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int


class IncompleteDetails(Struct):
    reason: Literal["max_output_tokens", "content_filter"] | None = "max_output_tokens"
    """None for a response that a pause has aborted."""


class ResponseFailure(Struct):
    code: Literal["server_error", "rate_limit_exceeded", "invalid_prompt"]
    message: str

    @classmethod
    def of(cls, error: ApiError) -> Self:
        if error.status == 429:
            return cls("rate_limit_exceeded", error.message)
        return cls("server_error" if error.status >= 500 else "invalid_prompt", error.message)


class ResponseObject(ExactFields, kw_only=True):
    id: str
    object: Literal["response"] = "response"
    created_at: int
    completed_at: int | None = None
    status: Literal["in_progress", "completed", "incomplete", "failed"] = "in_progress"
    model: str
    output: list[OutputItem] = field(default_factory=list)
    usage: ResponseUsage | None = None
    incomplete_details: IncompleteDetails | None = None
    error: ResponseFailure | None = None
    store: bool = False
    background: bool = False
    previous_response_id: None = None
    truncation: Literal["disabled"] = "disabled"
    instructions: str | None
    max_output_tokens: int | None
    metadata: dict[str, str]
    parallel_tool_calls: bool
    reasoning: dict[str, str | None]
    temperature: float
    text: dict[str, Any]
    tool_choice: str | dict[str, Any]
    tools: list[dict[str, Any]]
    top_logprobs: int
    top_p: float


class InputTokenCount(Struct):
    input_tokens: int
    object: Literal["response.input_tokens"] = "response.input_tokens"


class ResponseEvent(Struct, gc=False):
    """Any event but a delta. Each type has only some of these fields."""

    type: str
    sequence_number: int
    response: ResponseObject | UnsetType = UNSET
    item_id: str | UnsetType = UNSET
    output_index: int | UnsetType = UNSET
    content_index: int | UnsetType = UNSET
    item: OutputItem | UnsetType = UNSET
    part: OutputText | ReasoningText | UnsetType = UNSET
    text: str | UnsetType = UNSET
    logprobs: list[ChatToken] | UnsetType = UNSET
    name: str | UnsetType = UNSET
    arguments: str | UnsetType = UNSET
    input: str | UnsetType = UNSET


class ResponseDeltaEvent(Struct, gc=False):
    type: str
    sequence_number: int
    item_id: str
    output_index: int
    delta: str
    content_index: int | UnsetType = UNSET
    logprobs: list[ChatToken] | UnsetType = UNSET


class ResponsesErrorReply(ErrorReply):
    @classmethod
    def of(cls, error: ApiError, request_id: str = "") -> Self:
        reply = super().of(error, request_id)
        if error.code == "context_length_exceeded":
            # Some agents look for these words before they shorten their history.
            reply.error.message = f"The input exceeds the context window: {error.message}"
        return reply
