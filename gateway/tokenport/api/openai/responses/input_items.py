"""The items of a Responses request's `input`."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from tokenport.api.common.agents.agent_fields import MOST_ITEMS, by_type
from tokenport.api.common.content_parts import ImageDetail
from tokenport.api.openai.responses.response_tools import OfferedTools
from tokenport.params.field_types import Ignored, TokenIds, empty
from tokenport.params.validation import Fields, refusal


class _Part(Fields):
    cache_control: Ignored = None
    prompt_cache_breakpoint: Ignored = None


class TextPart(_Part):
    type: Literal["input_text", "output_text", "text"]
    text: str
    annotations: Ignored = None
    logprobs: Ignored = None
    parsed: Ignored = None


class RefusalPart(_Part):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class ImagePart(_Part):
    hints: ClassVar[Mapping[str, str]] = {
        "file_id": "This server stores no files. Send the image as a data: URL in image_url."
    }

    type: Literal["input_image"]
    image_url: str
    """A `data:` URL, or one on a host that the config lists."""
    detail: ImageDetail = "auto"


class ThoughtPart(Fields):
    type: Literal["reasoning_text", "summary_text", "text"]
    text: str


_AnyPart = TextPart | RefusalPart | ImagePart
_PART_ADVICE = {
    "input_file": "Send a file's text as input_text, or its pages as input_image.",
    "image_url": "That is chat's shape; send the type input_image, with image_url as a string.",
}
Parts = Annotated[
    list[Annotated[_AnyPart, by_type(_AnyPart, advice=_PART_ADVICE)]], Field(fail_fast=True)
]
_Thoughts = Annotated[list[ThoughtPart], Field(fail_fast=True)]


class _Item(Fields):
    id: Ignored = None
    status: Ignored = None
    created_by: Ignored = None
    internal_chat_message_metadata_passthrough: Ignored = None


class TurnItem(_Item):
    """An item that the model can have written."""

    token_ids: TokenIds | None = None
    """The ids of the turn that ends with this item, as return_token_ids gave them."""


class MessageItem(TurnItem):
    hints: ClassVar[Mapping[str, str]] = dict.fromkeys(
        ("tool_calls", "tool_call_id"),
        "Send calls and their results as items of the types function_call and "
        "function_call_output.",
    )

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Parts
    phase: Ignored = None

    @model_validator(mode="after")
    def _suits_its_role(self) -> Self:
        if self.role != "assistant" and self.token_ids is not None:
            raise refusal("token_ids", "is only for an assistant's message")
        parts = self.content if isinstance(self.content, list) else []
        if self.role == "assistant" and any(isinstance(each, ImagePart) for each in parts):
            raise refusal("content", "cannot have an image in an assistant's message")
        return self


class ReasoningItem(TurnItem):
    type: Literal["reasoning"]
    content: _Thoughts = empty(list)
    summary: _Thoughts = empty(list)
    """Stands for the reasoning if there is no `content`."""
    encrypted_content: str = ""


class CallItem(TurnItem):
    call_id: str
    name: str
    namespace: str = ""
    caller: Ignored = None
    is_async: Ignored = Field(None, alias="async")


class FunctionCallItem(CallItem):
    type: Literal["function_call"]
    arguments: str
    parsed_arguments: Ignored = None


class CustomCallItem(CallItem):
    type: Literal["custom_tool_call"]
    input: str


class CallResultItem(_Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: str | Parts
    name: Ignored = None
    namespace: Ignored = None
    caller: Ignored = None


class AdditionalToolsItem(_Item):
    type: Literal["additional_tools"]
    tools: OfferedTools
    role: Ignored = None


AnyItem = (
    MessageItem
    | ReasoningItem
    | FunctionCallItem
    | CustomCallItem
    | CallResultItem
    | AdditionalToolsItem
)
_ITEM_ADVICE = {
    "item_reference": "This server stores no items. Send the item itself, or set store to false "
    "so that your client does.",
    "compaction": "Only its own server can read it. Send a summary as a message.",
}
Items = Annotated[
    list[Annotated[AnyItem, by_type(AnyItem, "message", _ITEM_ADVICE)]],
    Field(max_length=MOST_ITEMS, fail_fast=True),
]
