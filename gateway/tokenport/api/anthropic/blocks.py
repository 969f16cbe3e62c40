"""The messages of a Messages request, and the blocks of their content."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from tokenport.api.common.agents.agent_fields import by_type
from tokenport.params.field_types import Ignored, TokenIds, Unhonoured, empty
from tokenport.params.validation import Fields, refusal

_NO_FILES = "This server stores no files. Send the content itself."
_ONLY_TEXT = "Send a document's text, or its pages as images."


class _Block(Fields):
    cache_control: Ignored = None


class TextBlock(_Block):
    type: Literal["text"]
    text: str
    citations: Ignored = None
    parsed_output: Ignored = None


TextBlocks = Annotated[list[Annotated[TextBlock, by_type(TextBlock)]], Field(fail_fast=True)]


class Base64Source(Fields):
    type: Literal["base64"]
    media_type: str = Field(pattern=r"^image/[\w.+-]{1,64}$")
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class UrlSource(Fields):
    type: Literal["url"]
    url: str
    """On a host that the config lists."""


_ImageSource = Base64Source | UrlSource


class ImageBlock(_Block):
    type: Literal["image"]
    source: Annotated[_ImageSource, by_type(_ImageSource, advice={"file": _NO_FILES})]


class PlainSource(Fields):
    type: Literal["text"]
    media_type: Literal["text/plain"] = "text/plain"
    content: str = Field(alias="data")


class BlocksSource(Fields):
    type: Literal["content"]
    content: str | TextBlocks


_TextSource = PlainSource | BlocksSource
_SOURCE_ADVICE = {"file": _NO_FILES, "base64": _ONLY_TEXT, "url": _ONLY_TEXT}


class DocumentBlock(_Block):
    type: Literal["document"]
    source: Annotated[_TextSource, by_type(_TextSource, advice=_SOURCE_ADVICE)]
    title: str = ""
    context: str = ""
    citations: Unhonoured = None

    @property
    def text(self) -> str:
        return "\n".join(filter(None, [self.title, self.context, *texts_of(self.source.content)]))


class SearchResultBlock(_Block):
    type: Literal["search_result"]
    source: str
    title: str
    content: TextBlocks
    citations: Unhonoured = None

    @property
    def text(self) -> str:
        return "\n".join([self.title, self.source, *texts_of(self.content)])


class ToolReferenceBlock(_Block):
    type: Literal["tool_reference"]
    text: str = Field(alias="tool_name")


MaterialBlock = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock
"""A block that is given to the model to read."""
_Material = Annotated[list[Annotated[MaterialBlock, by_type(MaterialBlock)]], Field(fail_fast=True)]


class ToolResultBlock(_Block):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | _Material = ""
    is_error: bool = False
    """Puts "Error: " before the content."""
    status: Ignored = None
    toolset_name: Ignored = None


class ToolUseBlock(_Block):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] = empty(dict)
    caller: Ignored = None
    toolset_name: Ignored = None


class ThinkingBlock(_Block):
    type: Literal["thinking"]
    thinking: str
    signature: str = ""


class RedactedThinkingBlock(_Block):
    """Another server's reasoning, which no model here can read."""

    type: Literal["redacted_thinking"]
    data: Ignored = None


AnyBlock = MaterialBlock | ToolResultBlock | ToolUseBlock | ThinkingBlock | RedactedThinkingBlock
_ASSISTANTS = ("tool_use", "thinking", "redacted_thinking")


class BlockMessage(Fields):
    hints: ClassVar[Mapping[str, str]] = dict.fromkeys(
        ("id", "type", "model", "usage", "stop_reason"), "Of a reply, send only role and content."
    )

    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[Annotated[AnyBlock, by_type(AnyBlock)]], Field(fail_fast=True)]
    token_ids: TokenIds | None = None
    """An assistant message's ids, as return_token_ids gave them. They are used as they are."""
    cache_control: Ignored = None

    @property
    def blocks(self) -> list[AnyBlock]:
        content = self.content
        return [TextBlock(type="text", text=content)] if isinstance(content, str) else content

    @model_validator(mode="after")
    def _suits_its_role(self) -> Self:
        is_assistant = self.role == "assistant"
        if self.token_ids is not None and not is_assistant:
            raise refusal("token_ids", "is only for an assistant's message")
        for block in self.content if isinstance(self.content, list) else ():
            if block.type != "text" and (block.type in _ASSISTANTS) != is_assistant:
                message = f"cannot have a block of the type {block.type} in the role {self.role}"
                raise refusal("content", message)
        return self


def texts_of(content: str | list[TextBlock]) -> list[str]:
    return [content] if isinstance(content, str) else [block.text for block in content]
