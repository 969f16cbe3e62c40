"""The tools of a Responses request, and its `tool_choice`."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from tokenport.api.common.agents.agent_fields import MOST_TOOLS, HostedTool, by_type
from tokenport.api.common.tools import ObjectSchema, ToolName
from tokenport.params.field_types import Ignored, Unhonoured
from tokenport.params.validation import Fields, refusal

_CHAT_SHAPE = {"function": "That is chat's shape. Here its fields stand beside the type."}


class _OwnTool(Fields):
    hints: ClassVar[Mapping[str, str]] = _CHAT_SHAPE

    name: ToolName
    description: str | None = None
    defer_loading: Unhonoured = None
    allowed_callers: Ignored = None


class FunctionTool(_OwnTool):
    type: Literal["function"]
    parameters: ObjectSchema | None = None
    """A JSON schema of an object."""
    strict: bool = False
    """Enforces the schema under `tool_choice: auto` too."""
    output_schema: Ignored = None


class InputFormat(Fields):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None

    @model_validator(mode="after")
    def _grammar_goes_with_its_type(self) -> Self:
        for name in ("syntax", "definition"):
            if (self.type == "grammar") != (getattr(self, name) is not None):
                raise refusal(name, "goes with the type grammar, which needs it")
        return self


class CustomTool(_OwnTool):
    """A tool that takes free text, or text in a grammar."""

    type: Literal["custom"]
    format: InputFormat | None = None


OwnTool = FunctionTool | CustomTool


class ToolNamespace(Fields):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Annotated[
        list[Annotated[OwnTool, by_type(OwnTool)]], Field(max_length=MOST_TOOLS, fail_fast=True)
    ]


OfferedTool = OwnTool | ToolNamespace | HostedTool
OfferedTools = Annotated[
    list[Annotated[OfferedTool, by_type(OfferedTool, hosted=True)]],
    Field(max_length=MOST_TOOLS, fail_fast=True),
]


class OneTool(Fields):
    hints: ClassVar[Mapping[str, str]] = _CHAT_SHAPE

    type: Literal["function", "custom"]
    name: str = Field(min_length=1)
    namespace: str = ""


class ToolSubset(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[
        list[Annotated[OneTool | HostedTool, by_type(OneTool | HostedTool, hosted=True)]],
        Field(min_length=1, max_length=MOST_TOOLS, fail_fast=True),
    ]


_Chosen = OneTool | ToolSubset | HostedTool
ResponseToolChoice = (
    Literal["auto", "none", "required"] | Annotated[_Chosen, by_type(_Chosen, hosted=True)]
)
