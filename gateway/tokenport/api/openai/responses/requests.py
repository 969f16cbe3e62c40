"""The body that the Responses routes accept."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from tokenport.api.common.agents.agent_fields import AgentRequest
from tokenport.api.common.request_fields import ReasoningEffort
from tokenport.api.openai.responses.input_items import Items
from tokenport.api.openai.responses.response_tools import OfferedTools, ResponseToolChoice
from tokenport.config.schema import ModelDefaults
from tokenport.params.field_types import Count, Ignored, Unavailable, Unhonoured, empty
from tokenport.params.validation import Fields, refusal

_SEND_HISTORY = "Send the whole conversation in input, with each earlier response's output items."


# Those about hosted tools and input images add nothing here.
_Includable = Literal[
    "file_search_call.results",
    "web_search_call.results",
    "web_search_call.action.sources",
    "message.input_image.image_url",
    "computer_call_output.output.image_url",
    "code_interpreter_call.outputs",
    "reasoning.encrypted_content",
    "message.output_text.logprobs",
]


class TextFormat(Fields):
    hints: ClassVar[Mapping[str, str]] = {
        "json_schema": "That is chat's shape. Here name and schema stand beside the type."
    }

    type: Literal["text", "json_object", "json_schema"] = "text"
    schema_: dict[str, Any] | None = Field(None, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    """The schema is enforced either way."""

    @model_validator(mode="after")
    def _schema_goes_with_its_type(self) -> Self:
        if (self.type == "json_schema") != (self.schema_ is not None):
            raise refusal("schema", "goes with the type json_schema, which needs it")
        return self


class TextOptions(Fields):
    format: TextFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = None
    """Not honoured. Any but medium is named in x-tokenport-approximated."""


class ReasoningOptions(Fields):
    effort: ReasoningEffort | None = None
    summary: Ignored = None
    generate_summary: Ignored = None
    context: Unhonoured = None
    mode: Unhonoured = None
    experimental: Unhonoured = None


class ResponsesRequest(AgentRequest):
    hints: ClassVar[Mapping[str, str]] = {
        **AgentRequest.hints,
        "messages": "This API calls it input.",
        "response_format": "This API calls it text.format.",
        "reasoning_effort": "This API calls it reasoning.effort.",
        "logprobs": 'Send include: ["message.output_text.logprobs"].',
    }
    needs_state: ClassVar[Mapping[str, str]] = {
        "previous_response_id": _SEND_HISTORY,
        "conversation": _SEND_HISTORY,
        "background": "Remove it, and send stream: true to keep a long reply's connection open.",
        "prompt": "Send the prompt's text as instructions.",
    }

    input: str | Items = empty(list)
    instructions: str | None = None
    tools: OfferedTools = empty(list)
    tool_choice: ResponseToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = Field(default_factory=TextOptions)
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    max_output_tokens: Count | None = None
    """Another name for max_tokens. What is left of the context is a further bound."""
    include: Annotated[list[_Includable], Field(max_length=64, fail_fast=True)] = empty(list)
    top_logprobs: Count = 0
    return_tokens_as_token_ids: bool = False
    """Spells every token in logprobs as `token_id:N`."""
    metadata: Annotated[dict[str, str], Field(fail_fast=True)] = empty(dict)
    truncation: Literal["auto", "disabled"] = "disabled"
    """Nothing is dropped either way: a prompt that does not fit is refused."""
    context_management: Unhonoured = None
    image: Unhonoured = None
    personality: Unhonoured = None
    previous_response_id: Unavailable = None
    conversation: Unavailable = None
    background: Unavailable = None
    prompt: Unavailable = None
    store: Ignored = None
    user: Ignored = None
    access_programs: Ignored = None
    background_options: Ignored = None
    client_metadata: Ignored = None
    max_tool_calls: Ignored = None
    moderation: Unhonoured = None
    prompt_cache_key: Ignored = None
    prompt_cache_options: Ignored = None
    prompt_cache_retention: Ignored = None
    safety_identifier: Ignored = None
    service_tier: Ignored = None
    storage_routing: Ignored = None
    stream_options: Ignored = None

    def take_defaults(self, defaults: ModelDefaults) -> None:
        super().take_defaults(defaults)
        if (count := defaults.alternatives) is not None and self.logprobs is None:
            self.include = [*self.include, "message.output_text.logprobs"]
            self.top_logprobs = 0 if "top_logprobs" in self.model_fields_set else count

    @property
    def logprobs(self) -> int | None:
        """The number of alternatives for each token, or None for no logprobs."""
        is_asked = self.top_logprobs or "message.output_text.logprobs" in self.include
        return self.top_logprobs if is_asked else None

    @model_validator(mode="after")
    def _apply_own_alias(self) -> Self:
        self._alias("max_output_tokens", "max_tokens")
        self._check_token_counts()
        return self
