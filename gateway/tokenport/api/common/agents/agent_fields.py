"""The request fields of both APIs, and the way to read a list whose entries have a `type`."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, ClassVar, Self, get_args

from pydantic import Field, PlainValidator, ValidationInfo, model_validator

from tokenport.api.common.request_fields import EngineRequest
from tokenport.api.common.structured_outputs import StructuredOutputs
from tokenport.config.schema import ModelDefaults
from tokenport.errors import shorten
from tokenport.params.field_types import empty
from tokenport.params.sampling_fields import GenerationFields
from tokenport.params.validation import Fields, refusal

MOST_ITEMS, MOST_TOOLS = 16_384, 512


class AgentRequest(EngineRequest, GenerationFields):
    fits_max_tokens: ClassVar[bool] = True
    needs_state: ClassVar[Mapping[str, str]] = {}
    """The fields that need stored state, each with what to send instead."""

    stream: bool = False
    chat_template_kwargs: dict[str, Any] = empty(dict)
    """Further variables for the chat template."""
    structured_outputs: StructuredOutputs | None = None
    return_token_ids: bool = False
    stop_in_reasoning: bool = False
    """Whether stop strings end the reasoning too, and not only the answer."""

    def take_defaults(self, defaults: ModelDefaults) -> None:
        """Fill in the fields that shape the reply, from the model's defaults."""
        if defaults.return_token_ids and "return_token_ids" not in self.model_fields_set:
            self.return_token_ids = True

    # Before all else, since such a request has only the end of its conversation.
    @model_validator(mode="before")
    @classmethod
    def _needs_no_stored_state(cls, data: Any) -> Any:
        for name, advice in cls.needs_state.items() if isinstance(data, dict) else ():
            if data.get(name):
                message = f"needs stored state, and this server stores none. {advice}"
                raise refusal(name, message, "unsupported_parameter")
        return data

    @model_validator(mode="after")
    def _has_one_reply(self) -> Self:
        if self.n > 1:
            message = "should be 1, since this API has no choices; /v1/chat/completions has"
            raise refusal("n", message, "unsupported_parameter")
        if self.stream and self.keeps_the_best:
            raise refusal("best_of", "cannot be streamed, since the best is known only at the end")
        return self


class HostedTool(Fields):
    """A tool that the API's own vendor defines, such as web_search. It is left out."""

    type: str = Field(pattern=r"^[a-z0-9_]{1,64}$")
    name: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_refuse_unknown(cls, data: Any) -> Any:
        return data


def by_type(
    union: Any, default: str = "", advice: Mapping[str, str] = {}, hosted: bool = False
) -> PlainValidator:
    """Return a validator that picks the member of `union` by its `type`.

    `advice` says what to do about particular other types. With `hosted`, any other is a hosted
    tool, unless it looks like a slip of the pen.
    """
    members = [each for each in get_args(union) or [union] if each is not HostedTool]
    kinds = {name: x for x in members for name in get_args(x.model_fields["type"].annotation)}

    def validate(data: Any, info: ValidationInfo) -> Any:
        if not isinstance(data, dict):
            raise ValueError("should be an object with named fields")
        if not (name := data.get("type") or default):
            raise refusal("type", "is required", "missing_parameter")
        if not isinstance(name, str):
            raise refusal("type", "should be a string")
        if name in kinds:
            return kinds[name].model_validate(data, context=info.context)
        if hosted and not get_close_matches(name[:64].lower(), kinds, cutoff=0.8):
            return HostedTool.model_validate(data)
        remedy = advice.get(name, f"Here it can be {', '.join(kinds)}.")
        message = f"'{shorten(name)}' is not available. {remedy}"
        raise refusal("type", message, "unsupported_parameter")

    return PlainValidator(validate, json_schema_input_type=union)
