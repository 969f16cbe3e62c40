"""The request fields that routes of several dialects have."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from tokenport.generation.inputs.conversations import Ending
from tokenport.params.field_types import (
    Ignored,
    SomeTokenIds,
    TokenIds,
    WeightVersion,
    empty,
)
from tokenport.params.validation import Fields, refusal

NonEmpty = Field(min_length=1, fail_fast=True)
Prompts = str | SomeTokenIds | Annotated[list[str], NonEmpty] | Annotated[list[TokenIds], NonEmpty]
Tools = Annotated[list[dict[str, Any]], Field(fail_fast=True)]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class ModelRequest(Fields):
    model: str | None = None
    """A name, perhaps with `:lora`, and then `@replica` or `@tag`. Default: the config's first."""


class EngineRequest(ModelRequest):
    weight_version: WeightVersion | None = None
    """Keeps the request to replicas with this version of the weights; 409 if none has it."""


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    """Puts the usage so far in every chunk."""
    include_obfuscation: Ignored = None


class TemplateFields(Fields):
    chat_template_kwargs: dict[str, Any] = empty(dict)
    """Further variables for the chat template."""
    add_generation_prompt: bool | None = None
    """Default: true, unless continue_final_message is."""
    continue_final_message: bool = False

    @property
    def ending(self) -> Ending:
        if self.continue_final_message:
            return "open"
        return "closed" if self.add_generation_prompt is False else "prompt"

    @model_validator(mode="after")
    def _one_ending(self) -> Self:
        if self.continue_final_message and self.add_generation_prompt:
            raise refusal("continue_final_message", "cannot be true with add_generation_prompt")
        return self


class PromptOrMessages(ModelRequest):
    prompt: Any = None
    messages: Any = None
    tools: Tools | None = None
    """The tools that the chat template is given."""
    add_special_tokens: bool | None = None
    """Default: true for a text prompt, false for messages."""

    @property
    def adds_special_tokens(self) -> bool:
        return self.messages is None if self.add_special_tokens is None else self.add_special_tokens

    @model_validator(mode="after")
    def _has_one_input(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise refusal("prompt", "send either prompt or messages")
        for name in ("tools", "chat_template_kwargs", "continue_final_message"):
            if self.messages is None and getattr(self, name, None):
                raise refusal(name, "needs messages, not a prompt")
        return self
