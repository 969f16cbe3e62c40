"""`tools` and the fields that go with it."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    PrivateAttr,
    ValidatorFunctionWrapHandler,
    model_validator,
)

from tokenport.errors import shorten
from tokenport.params.field_types import empty
from tokenport.params.validation import Fields, refusal, suggestion

_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


def _takes_an_object(schema: dict[str, Any]) -> dict[str, Any]:
    if schema.get("type", "object") != "object":
        raise ValueError("should be a schema of the type object")
    return schema


ToolName = Annotated[str, Field(pattern=r"^[a-zA-Z0-9_.-]{1,128}$")]
ObjectSchema = Annotated[dict[str, Any], AfterValidator(_takes_an_object)]


class Function(Fields):
    name: ToolName
    description: str | None = None
    parameters: ObjectSchema | None = None
    """A JSON schema of an object."""
    strict: bool = False
    """Enforces the schema under `tool_choice: auto` too."""

    @property
    def schema_(self) -> dict[str, Any]:
        return {"type": "object", **(self.parameters or _NO_PARAMETERS)}


class Tool(Fields):
    type: Literal["function"]
    function: Function
    _as_sent: dict[str, Any] = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _keep_as_sent(cls, data: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        tool = handler(data)
        tool._as_sent = data
        return tool

    def for_template(self) -> dict[str, Any]:
        """Return the tool as sent, in the caller's key order, as transformers would pass it."""
        return self._as_sent


class FunctionName(Fields):
    name: str = Field(min_length=1)


class NamedChoice(Fields):
    type: Literal["function"]
    function: FunctionName


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedChoice], Field(min_length=1, max_length=512, fail_fast=True)]


class SomeTools(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ToolFields(Fields):
    tools: Annotated[list[Tool], Field(max_length=512, fail_fast=True)] = empty(list)
    tool_choice: Literal["auto", "none", "required"] | NamedChoice | SomeTools = "auto"
    parallel_tool_calls: bool = True

    @property
    def input_grammars(self) -> Mapping[str, str]:
        """The Lark grammar of each tool whose one argument, `input`, must follow one."""
        return {}

    @property
    def callable(self) -> list[Function]:
        if not self.tools or self.tool_choice == "none":
            return []
        named = self._named
        return [tool.function for tool in self.tools if not named or tool.function.name in named]

    @property
    def must_call(self) -> bool:
        if isinstance(choice := self.tool_choice, SomeTools):
            return choice.allowed_tools.mode == "required"
        return choice not in ("auto", "none")

    @property
    def _named(self) -> set[str]:
        if isinstance(choice := self.tool_choice, SomeTools):
            return {each.function.name for each in choice.allowed_tools.tools}
        return {choice.function.name} if isinstance(choice, NamedChoice) else set()

    @model_validator(mode="after")
    def _choice_fits_the_tools(self) -> Self:
        if not self.tools and self.tool_choice == "auto":
            return self
        names = [tool.function.name for tool in self.tools]
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise refusal("tools", f"has two functions named '{twice}'")
        if self.must_call and not names:
            raise refusal("tool_choice", "asks for a call, but there are no tools")
        if name := min(self._named - set(names), default=None):
            message = f"names '{shorten(name)}', which is not among the tools."
            raise refusal("tool_choice", message + suggestion(name, names))
        return self
