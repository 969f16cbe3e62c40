"""Chat messages as clients send them, and as chat templates expect them."""

from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from tokenport.api.body import parse_object
from tokenport.errors import ApiError, shorten
from tokenport.text.chat import Conversation
from tokenport.validation import Fields, refusal

_ARGUMENTS_DEPTH = 64


class ContentPart(Fields):
    type: Literal["text", "refusal"]
    text: str = ""
    refusal: str = ""
    cache_control: Any = None

    @model_validator(mode="before")
    @classmethod
    def _text_only(cls, data: Any) -> Any:
        if isinstance(data, dict) and isinstance(kind := data.get("type"), str):
            if kind not in ("text", "refusal"):
                message = f"only text parts are available on this server, not '{shorten(kind)}'"
                raise refusal("type", message, "unsupported_parameter")
            if data.get(kind) is None:
                raise refusal(kind, "is required")
        return data


class FunctionCall(Fields):
    name: str
    arguments: str | dict[str, Any] = "{}"
    parsed_arguments: Any = None


class ToolCall(Fields):
    function: FunctionCall
    id: str | None = None
    type: Literal["function"] = "function"
    index: int | None = None

    def for_template(self) -> dict[str, Any]:
        """The API holds the arguments as JSON text, and templates expect an object."""
        arguments = self.function.arguments
        if isinstance(arguments, str):
            with suppress(ApiError):
                arguments = parse_object(arguments.encode(), _ARGUMENTS_DEPTH)
        call = {"type": self.type, "function": {"name": self.function.name, "arguments": arguments}}
        return call if self.id is None else {"id": self.id, **call}


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[ContentPart], Field(fail_fast=True)] | None = None
    name: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    annotations: Any = None
    parsed: Any = None

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise refusal("content", "is required")
        return self

    def for_template(self) -> dict[str, Any]:
        content = self.content or self.refusal or ""
        if isinstance(content, list):
            content = "\n".join(part.text or part.refusal for part in content)
        optional = {
            "name": self.name,
            "tool_calls": [call.for_template() for call in self.tool_calls or ()],
            "tool_call_id": self.tool_call_id,
            "reasoning_content": self.reasoning_content,
        }
        given = {name: value for name, value in optional.items() if value}
        return {"role": self.role, "content": content, **given}


Messages = Annotated[list[Message], Field(min_length=1, max_length=16_384, fail_fast=True)]


def conversation(
    messages: list[Message], variables: dict[str, Any], tools: list[dict[str, Any]] | None = None
) -> Conversation:
    return Conversation([message.for_template() for message in messages], tools or None, variables)
