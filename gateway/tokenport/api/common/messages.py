"""Chat messages as clients send them, and as chat templates expect them."""

import secrets
from contextlib import suppress
from hashlib import sha256
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from tokenport.api.common.content_parts import ContentPart
from tokenport.api.http.json_reader import parse_object
from tokenport.errors import ApiError, over_limit
from tokenport.media.kinds import MediaSource
from tokenport.models.model import Model
from tokenport.params.field_types import Ignored, TokenIds
from tokenport.params.validation import Fields, refusal
from tokenport.text.budget import charge_budget
from tokenport.text.chat.renderer import ChatInput

_MOVED = ("token_ids", "all_token_ids", "reasoning_content", "reasoning")


class FunctionCall(Fields):
    name: str
    arguments: str | dict[str, Any] = "{}"
    parsed_arguments: Any = None


class ToolCall(Fields):
    function: FunctionCall
    id: str | None = None
    type: Literal["function"] = "function"
    index: int | None = None
    provider_specific_fields: Ignored = None

    def for_template(self, short_ids: bool) -> dict[str, Any]:
        """Return the call with its arguments as an object, as templates expect, not as text."""
        arguments = self.function.arguments
        if isinstance(arguments, str) and arguments.strip() in ("", "null"):
            arguments = {}
        elif isinstance(arguments, str):
            with suppress(ApiError):
                arguments = parse_object(arguments.encode())
        call = {"type": self.type, "function": {"name": self.function.name, "arguments": arguments}}
        return call if self.id is None else {"id": _call_id(self.id, short_ids), **call}


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[ContentPart], Field(fail_fast=True)] | None = None
    name: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    """Another name for reasoning_content."""
    token_ids: TokenIds | None = None
    """An assistant message's ids, as return_token_ids gave them. They are used as they are."""
    refusal: str | None = None
    annotations: Any = None
    parsed: Any = None
    all_token_ids: TokenIds | None = None
    """From a stream's last chunk. It completes `token_ids` that are only that chunk's."""
    provider_specific_fields: dict[str, Any] | None = None
    """Where LiteLLM keeps the fields that it does not know, such as `token_ids`."""
    weight: Literal[0, 1] = 1
    """0 leaves an assistant's message out of the mask of /v1/logprobs."""

    @model_validator(mode="before")
    @classmethod
    def _lift_providers_fields(cls, data: Any) -> Any:
        inner = data.get("provider_specific_fields") if isinstance(data, dict) else None
        if isinstance(inner, dict):
            return data | {name: inner.get(name) for name in _MOVED if data.get(name) is None}
        return data

    @model_validator(mode="after")
    def _complete_a_streams_ids(self) -> Self:
        part, whole = self.token_ids, self.all_token_ids
        if whole and part is not None and part != whole and whole[len(whole) - len(part) :] == part:
            # Such a client has kept only the last piece of the reasoning too.
            self.token_ids, self.reasoning, self.reasoning_content = whole, None, None
        return self

    @model_validator(mode="after")
    def _suits_its_role(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise refusal("content", "is required")
        if self.token_ids is not None and self.role != "assistant":
            raise refusal("token_ids", "is only for an assistant's message")
        return self

    def characters(self) -> int:
        """Return the length of all the text that a chat template would be given."""
        texts = (
            self.name,
            self.tool_call_id,
            self.refusal,
            self.reasoning_content or self.reasoning,
        )
        size = sum(map(len, filter(None, texts)))
        if isinstance(self.content, str):
            size += len(self.content)
        elif self.content:
            size += sum(len(part.text or part.refusal) for part in self.content)
        for call in self.tool_calls or ():
            size += count_characters([call.id, call.function.name, call.function.arguments])
        return size

    def for_template(self, short_ids: bool) -> dict[str, Any]:
        content: Any = self.content or self.refusal or ""
        if isinstance(content, list):
            content = [part.for_template() for part in content]
            if all(part["type"] == "text" for part in content):
                content = "\n".join(part["text"] for part in content)
        optional = {
            "name": self.name,
            "tool_calls": [call.for_template(short_ids) for call in self.tool_calls or ()],
            "tool_call_id": self.tool_call_id and _call_id(self.tool_call_id, short_ids),
            "reasoning_content": self.reasoning_content or self.reasoning,
        }
        given = {name: value for name, value in optional.items() if value}
        return {"role": self.role, "content": content, **given}


Messages = Annotated[list[Message], Field(min_length=1, max_length=16_384, fail_fast=True)]


def media_sources(messages: list[Message], param: str = "messages") -> list[MediaSource]:
    """Return the messages' images, sounds and videos, in order."""
    return [
        source
        for index, message in enumerate(messages)
        if isinstance(message.content, list)
        for at, part in enumerate(message.content)
        if (source := part.media_source(f"{param}[{index}].content[{at}]"))
    ]


def conversation(
    model: Model,
    messages: list[Message],
    variables: dict[str, Any],
    tools: list[dict[str, Any]] | None,
    param: str = "messages",
) -> ChatInput:
    charge_budget()
    variables = model.defaults.chat_template_kwargs | variables
    size = count_characters([variables, tools]) + sum(each.characters() for each in messages)
    if size > (limit := model.limits.max_text_chars):
        what = f"{param} has {size} characters, with any tools and variables"
        raise over_limit(what, "max_text_chars", limit, param)
    written = [message.for_template(_has_short_ids(model)) for message in messages]
    sampled = {at: each.token_ids for at, each in enumerate(messages) if each.token_ids is not None}
    unweighted = frozenset(at for at, each in enumerate(messages) if not each.weight)
    return ChatInput(written, tools or None, variables, sampled, unweighted=unweighted)


def count_characters(value: Any) -> int:
    """Return the fewest characters that JSON-like data takes to write."""
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict):
        return sum(map(len, value)) + sum(map(count_characters, value.values()))
    if isinstance(value, list):
        return sum(map(count_characters, value))
    # A digit holds less than four bits.
    return 1 + value.bit_length() // 4 if isinstance(value, int) else int(value is not None)


def new_call_id(model: Model) -> str:
    return _call_id(f"call_{secrets.token_hex(12)}", _has_short_ids(model))


def _has_short_ids(model: Model) -> bool:
    return bool(model.text.tool_format and model.text.tool_format.short_ids)


def _call_id(given: str, short: bool) -> str:
    """Return the id, hashed to nine characters if the model's template takes no other."""
    fits = not short or (len(given) == 9 and given.isalnum())
    return given if fits else sha256(given.encode()).hexdigest()[:9]
