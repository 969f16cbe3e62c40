"""The bodies that OpenAI's routes accept."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from tokenport.api.common.constraints import ReplyConstraints
from tokenport.api.common.messages import Messages
from tokenport.api.common.request_fields import (
    EngineRequest,
    Prompts,
    ReasoningEffort,
    StreamOptions,
    TemplateFields,
)
from tokenport.api.common.structured_outputs import StructureFields
from tokenport.api.common.trainer_fields import TrainerFields
from tokenport.config.schema import ModelDefaults
from tokenport.generation.plan import OutputOptions
from tokenport.params.field_types import (
    Count,
    Ignored,
    Priority,
    Unavailable,
    Unhonoured,
)
from tokenport.params.sampling_fields import GenerationFields
from tokenport.params.validation import refusal

# OpenAI's fields for what the gateway does not do, each with the values that ask for nothing.
_HARMLESS: dict[str, list[Any]] = {
    "suffix": [""],
    "functions": [[]],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "audio": [],
    "verbosity": [],
    "web_search_options": [],
}


class GenerationRequest(EngineRequest, GenerationFields, StructureFields, TrainerFields):
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    prompt_logprobs: Count | None = None
    """Scores the prompt too, with this many alternatives, in vLLM's shape."""
    return_token_ids: bool = False
    return_prompt_text: bool = False
    """Adds `prompt_text`: for a chat, what the template made of it."""
    return_tokens_as_token_ids: bool = False
    """Spells every token in logprobs as `token_id:N`."""
    user: Ignored = None
    metadata: Ignored = None
    store: Ignored = None
    service_tier: Ignored = None
    safety_identifier: Ignored = None
    prompt_cache_key: Ignored = None
    prompt_cache_retention: Ignored = None
    prompt_cache_options: Ignored = None

    def take_defaults(self, defaults: ModelDefaults) -> None:
        """Fill in the fields that shape the reply, from the model's defaults."""
        if defaults.return_token_ids and "return_token_ids" not in self.model_fields_set:
            self.return_token_ids = True
        if (count := defaults.alternatives) is not None and "logprobs" not in self.model_fields_set:
            self._ask_for_logprobs(count)

    def _ask_for_logprobs(self, alternatives: int) -> None:
        raise NotImplementedError

    def output_options(
        self,
        defaults: ModelDefaults,
        logprobs: int | None,
        echo: bool = False,
        offsets: bool = False,
    ) -> OutputOptions:
        counts = (logprobs if echo else None, self.prompt_logprobs)
        output = OutputOptions(
            logprobs=logprobs,
            prompt_logprobs=max((count for count in counts if count is not None), default=None),
            prompt_text=echo or offsets or self.return_prompt_text,
            echo=echo,
            ranks=self.prompt_logprobs is not None,
            ids=self.return_token_ids,
            stream=self.stream,
        )
        return self.added_to(output, defaults)

    @model_validator(mode="after")
    def _refuse_what_cannot_be_honoured(self) -> Self:
        for name in self.model_fields_set & _HARMLESS.keys():
            if getattr(self, name) not in _HARMLESS[name]:
                message = "is not available on this server; remove it"
                raise refusal(name, message, "unsupported_parameter")
        if self.stream and self.keeps_the_best:
            raise refusal("best_of", "cannot be streamed, since the best is known only at the end")
        return self


class CompletionRequest(GenerationRequest):
    prompt: Prompts
    """A string, token ids, or a list of either."""
    echo: bool = False
    logprobs: Count | None = None
    """How many alternatives to give with each token's logprob."""
    add_special_tokens: bool = True
    suffix: Unavailable = None

    def _ask_for_logprobs(self, alternatives: int) -> None:
        self.logprobs = alternatives


class ChatRequest(GenerationRequest, TemplateFields, ReplyConstraints):
    messages: Messages
    logprobs: bool = False
    top_logprobs: Count = 0
    add_special_tokens: bool = False
    stream_tool_calls: bool | None = None
    """Streams a call's arguments as they are written. Default: the model's, else false."""
    functions: Unavailable = None
    function_call: Unavailable = None
    modalities: Unavailable = None
    audio: Unavailable = None
    reasoning_effort: ReasoningEffort | None = None
    """How much the model should think, for a chat template that reads it."""
    verbosity: Unavailable = None
    web_search_options: Unavailable = None
    prediction: Ignored = None
    moderation: Unhonoured = None

    def _ask_for_logprobs(self, alternatives: int) -> None:
        self.logprobs = True
        if "top_logprobs" not in self.model_fields_set:
            self.top_logprobs = alternatives

    @model_validator(mode="after")
    def _alternatives_need_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise refusal("top_logprobs", "needs logprobs to be true")
        return self


class EmbeddingRequest(EngineRequest):
    input: Prompts
    """A string or a list of them; token ids only if the model sets accept_token_ids."""
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: PositiveInt | None = None
    """Keeps only this many leading values, before normalising."""
    truncate_prompt_tokens: Annotated[Count, Field(gt=0)] | Literal[-1] | None = None
    """Keeps only this many of an input's first tokens; -1 keeps as many as fit."""
    prompt_name: str | None = None
    """The name of one of the model's prompts, such as `query`, to put before each input."""
    prompt: str | None = Field(None, max_length=2**14)
    """A text to put before each input, in place of the model's default prompt."""
    priority: Priority = 0
    user: Ignored = None
