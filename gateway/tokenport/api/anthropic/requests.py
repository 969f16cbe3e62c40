"""The bodies that the Messages routes accept."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from tokenport.api.anthropic.blocks import BlockMessage, TextBlocks
from tokenport.api.common.agents.agent_fields import (
    MOST_ITEMS,
    MOST_TOOLS,
    AgentRequest,
    HostedTool,
    by_type,
)
from tokenport.api.common.request_fields import ReasoningEffort
from tokenport.api.common.tools import ObjectSchema, ToolName
from tokenport.params.field_types import Count, Ignored, Unavailable, Unhonoured, empty
from tokenport.params.sampling_fields import StopStrings
from tokenport.params.validation import Fields, refusal


class ClientTool(Fields):
    hints: ClassVar[Mapping[str, str]] = dict.fromkeys(
        ("function", "parameters"), "That is OpenAI's shape. Send name and input_schema."
    )

    type: Literal["custom", "function"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: ObjectSchema
    strict: bool = False
    """Enforces the schema under the tool_choice auto too."""
    input_examples: Unhonoured = None
    defer_loading: Unhonoured = None
    allowed_callers: Ignored = None
    cache_control: Ignored = None
    eager_input_streaming: Ignored = None


class ToolUseChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = Field(None, min_length=1)
    disable_parallel_tool_use: bool = False

    @model_validator(mode="before")
    @classmethod
    def _is_not_in_openais_shape(cls, data: Any) -> Any:
        if isinstance(data, str):
            raise ValueError('should be an object, such as {"type": "auto"} or {"type": "any"}')
        return data

    @model_validator(mode="after")
    def _name_goes_with_its_type(self) -> Self:
        if (self.type == "tool") != bool(self.name):
            raise refusal("name", "goes with the type tool, which needs it")
        return self


class ThinkingOptions(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Count | None = None
    """Not honoured, and named in x-tokenport-approximated."""
    display: Literal["summarized", "updates", "titles", "omitted"] = "summarized"
    """The reasoning is given in full, or if omitted, only in the signature."""
    block_binding: Ignored = None


class OutputFormat(Fields):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Fields):
    effort: ReasoningEffort | None = None
    format: OutputFormat | None = None
    task_budget: Unhonoured = None


_Offered = ClientTool | HostedTool


class CountTokensRequest(AgentRequest):
    hints: ClassVar[Mapping[str, str]] = {
        **AgentRequest.hints,
        "response_format": "This API calls it output_config.format.",
        "reasoning_effort": "This API calls it output_config.effort.",
        "logprobs": "This API has none; /v1/chat/completions and /v1/responses have.",
    }
    needs_state: ClassVar[Mapping[str, str]] = {
        "container": "Remove it.",
        "thread": "Remove it, and send the whole conversation in messages.",
    }

    messages: Annotated[
        list[BlockMessage], Field(min_length=1, max_length=MOST_ITEMS, fail_fast=True)
    ]
    """If the last is the assistant's, the reply continues it."""
    system: str | TextBlocks = ""
    tools: Annotated[
        list[Annotated[_Offered, by_type(_Offered, "custom", hosted=True)]],
        Field(max_length=MOST_TOOLS, fail_fast=True),
    ] = empty(list)
    tool_choice: ToolUseChoice = Field(default_factory=ToolUseChoice)
    thinking: ThinkingOptions | None = None
    """Default: what the model's chat template does."""
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None
    """An older name for output_config.format."""
    stop_sequences: StopStrings | None = None
    """Another name for stop."""
    context_management: Unhonoured = None
    compaction: Unhonoured = None
    mcp_servers: Unhonoured = None
    resumption: Unhonoured = None
    container: Unavailable = None
    thread: Unavailable = None
    billing_policy: Ignored = None
    cache_control: Ignored = None
    diagnostics: Ignored = None
    fallback_credit_token: Ignored = None
    fallbacks: Ignored = None
    inference_geo: Ignored = None
    metadata: Ignored = None
    server_timeout_minutes: Ignored = None
    service_tier: Ignored = None
    speed: Ignored = None
    user_profile_id: Ignored = None
    workspace_id: Ignored = None

    @model_validator(mode="after")
    def _apply_own_aliases(self) -> Self:
        self._alias("stop_sequences", "stop")
        if self.output_format:
            if self.output_config.format not in (None, self.output_format):
                message = "is another name for output_config.format, and they differ"
                raise refusal("output_format", message)
            self.output_config.format = self.output_format
        return self


class MessagesRequest(CountTokensRequest):
    max_tokens: Count
    """The most tokens to write. What is left of the context is a further bound."""
