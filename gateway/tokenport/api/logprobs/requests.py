"""The body of /v1/logprobs."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from tokenport.api.common.messages import Messages
from tokenport.api.common.request_fields import (
    EngineRequest,
    NonEmpty,
    PromptOrMessages,
    Prompts,
)
from tokenport.api.common.trainer_fields import ChosenIds
from tokenport.params.field_types import (
    Count,
    Ignored,
    TokenIds,
    empty,
)
from tokenport.params.sampling_fields import SchedulingFields
from tokenport.params.tensor_fields import TensorFields
from tokenport.params.validation import refusal

_Rows = Annotated[list[ChosenIds | None], NonEmpty]


class LogprobsRequest(PromptOrMessages, EngineRequest, SchedulingFields, TensorFields):
    prompt: Prompts | None = None
    """A string, token ids, or a list of either."""
    messages: Messages | Annotated[list[Messages], NonEmpty] | None = None
    """In place of prompt: one conversation, or a list of them."""
    continuations: Annotated[list[str | TokenIds], NonEmpty] | None = None
    """Each follows the one prompt, or its own in a list of prompts."""
    start: Count | Annotated[list[Count], NonEmpty] | None = None
    """The first position to score: one number, or one for each result."""
    top_logprobs: Count = 0
    logprob_token_ids: ChosenIds | _Rows | Annotated[list[_Rows], NonEmpty] | None = None
    """Further ids to score: one list for all positions, a list for each position, or such lists
    for each result."""
    temperature: float = Field(1.0, ge=0)
    """Divides the logits first. 0 means the same as 1."""
    next: int = Field(0, ge=-1, le=2**31 - 1)
    """How many of the likeliest next tokens to return; -1 is the whole vocabulary."""
    chat_template_kwargs: dict[str, Any] = empty(dict)
    return_tokens_as_token_ids: bool = False
    user: Ignored = None
    metadata: Ignored = None

    @model_validator(mode="after")
    def _temperature_fits_float32(self) -> Self:
        if 0 < self.temperature < 1e-6:
            raise refusal("temperature", "should be 0, or at least 1e-6")
        return self
