"""The bodies that OpenAI's routes return."""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from tokenport.api.common.replies import PromptLogprobs, ScoringUsage, Usage, WithTensors
from tokenport.api.common.version_spans import VersionSpan


class Choice(WithTensors, kw_only=True):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls", "abort", "content_filter"] | None = None
    stop_reason: str | int | UnsetType | None = UNSET
    schema_error: str | UnsetType = UNSET
    """With the reason `content_filter`, how the output breaks its schema."""
    replica: str | UnsetType = UNSET
    replicas: list[str] | UnsetType = UNSET
    """The replicas that the sequence was on, in order, if there was more than one."""
    weight_version: str | UnsetType = UNSET
    weight_versions: list[VersionSpan] | UnsetType = UNSET
    """Each version's tokens, if the weights changed during a pause."""
    sampling_mask: list[list[int]] | UnsetType = UNSET
    routed_experts: bytes | UnsetType = UNSET
    score: float | UnsetType = UNSET
    token_ids: list[int] | UnsetType = UNSET


class CompletionLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Choice, kw_only=True):
    text: str
    logprobs: CompletionLogprobs | None
    prompt_token_ids: list[int] | UnsetType = UNSET
    prompt_text: str | UnsetType = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET


class Envelope(Struct, kw_only=True):
    id: str
    created: int
    model: str
    usage: Usage | UnsetType | None = UNSET


class Completion(Envelope, kw_only=True):
    """A whole reply, or one chunk of a stream."""

    object: Literal["text_completion"] = "text_completion"
    choices: list[CompletionChoice]


class ChatAlternative(Struct, gc=False):
    token: str
    logprob: float
    bytes: tuple[int, ...]


class ChatToken(ChatAlternative, gc=False):
    top_logprobs: list[ChatAlternative]


class ChatLogprobs(Struct):
    content: list[ChatToken]
    refusal: None = None


class CalledFunction(Struct, kw_only=True):
    name: str | UnsetType = UNSET
    arguments: str


class ToolCallReply(Struct, kw_only=True):
    """A call. If its arguments are streamed, only its first part has `id`, `type` and a name."""

    id: str | UnsetType = UNSET
    function: CalledFunction
    type: Literal["function"] | UnsetType = UNSET
    index: int | UnsetType = UNSET


class ChatMessage(Struct):
    content: str | None
    role: Literal["assistant"] | UnsetType = UNSET
    refusal: UnsetType | None = UNSET
    reasoning: str | UnsetType = UNSET
    reasoning_content: str | UnsetType = UNSET
    """The same as `reasoning`."""
    tool_calls: list[ToolCallReply] | UnsetType = UNSET
    token_ids: list[int] | UnsetType = UNSET
    all_token_ids: list[int] | UnsetType = UNSET
    """In a choice's last chunk, for clients that keep only the last value of a field."""


class ChatChoice(Choice, kw_only=True):
    """A choice, with `message` in a whole reply and `delta` in a stream."""

    message: ChatMessage | UnsetType = UNSET
    delta: ChatMessage | UnsetType = UNSET
    logprobs: ChatLogprobs | None = None


class ChatCompletion(Envelope, kw_only=True):
    """A whole reply, or one chunk of a stream."""

    object: Literal["chat.completion", "chat.completion.chunk"]
    choices: list[ChatChoice]
    prompt_token_ids: list[int] | UnsetType = UNSET
    prompt_text: str | UnsetType = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET


class EmbeddedInput(Struct, kw_only=True):
    object: Literal["embedding"] = "embedding"
    index: int
    embedding: list[float] | str
    replica: str
    weight_version: str


class EmbeddedInputs(Struct, kw_only=True):
    object: Literal["list"] = "list"
    model: str
    data: list[EmbeddedInput]
    usage: ScoringUsage
