"""Turns function, custom and namespaced tools into the plain functions that a template takes."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

from tokenport.api.common.agents.agent_fields import HostedTool
from tokenport.api.common.agents.translation import (
    Translation,
    function_tool,
    hosted_tool_forced,
    named_function,
)
from tokenport.api.common.constraints import ReplyConstraints
from tokenport.api.openai.responses.response_tools import (
    CustomTool,
    OfferedTool,
    OneTool,
    OwnTool,
    ResponseToolChoice,
    ToolNamespace,
)
from tokenport.text.grammar.lark import LarkWriter
from tokenport.text.grammar.text_input import INPUT

_ONE_TEXT = {"type": "object", "properties": {INPUT: {"type": "string"}}, "required": [INPUT]}
_SYNTAXES = {"lark": "Lark grammar", "regex": "regular expression"}


class ResponseConstraints(ReplyConstraints):
    format_field: ClassVar[str] = "text.format"

    grammars: dict[str, str]

    @property
    def input_grammars(self) -> Mapping[str, str]:
        return self.grammars


class CalledTool(NamedTuple):
    name: str
    namespace: str = ""
    is_custom: bool = False


def flat_name(namespace: str, name: str) -> str:
    """Return the name under which the model sees a tool."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class ToolTable:
    def __init__(self, translation: Translation, offered: Iterable[OfferedTool]) -> None:
        self._translation = translation
        self.functions: list[dict[str, Any]] = []
        self.grammars: dict[str, str] = {}
        self.by_flat_name: dict[str, CalledTool] = {}
        self._hosted: list[HostedTool] = []
        for tool in offered:
            if isinstance(tool, HostedTool):
                self._hosted.append(tool)
            elif isinstance(tool, ToolNamespace):
                # The group's description stands once, since it can be long.
                for at, member in enumerate(tool.tools):
                    self._add(member, tool.name, "" if at else tool.description)
            else:
                self._add(tool)
        translation.leave_out(self._hosted)

    def chat_choice(self, choice: ResponseToolChoice) -> str | dict[str, Any]:
        if isinstance(choice, HostedTool):
            raise hosted_tool_forced(choice.type)
        if isinstance(choice, OneTool):
            return self._named(choice)
        if isinstance(choice, str):
            if choice == "required" and self._hosted and not self.functions:
                raise hosted_tool_forced(self._hosted[0].type)
            return choice
        if own := [self._named(each) for each in choice.tools if isinstance(each, OneTool)]:
            return {"type": "allowed_tools", "allowed_tools": {"mode": choice.mode, "tools": own}}
        if choice.mode == "required":
            raise hosted_tool_forced(choice.tools[0].type)
        return "none"

    def _named(self, choice: OneTool) -> dict[str, Any]:
        name = flat_name(choice.namespace, choice.name)
        if name not in self.by_flat_name:
            members = [flat for flat, each in self.by_flat_name.items() if each.name == name]
            name = members[0] if len(members) == 1 else name
        return named_function(name)

    def _add(self, tool: OwnTool, namespace: str = "", about_namespace: str = "") -> None:
        name, notes = flat_name(namespace, tool.name), [about_namespace, tool.description]
        self._translation.approximate(defer_loading=tool.defer_loading)
        self.by_flat_name[name] = CalledTool(tool.name, namespace, isinstance(tool, CustomTool))
        if isinstance(tool, CustomTool):
            if (form := tool.format) and form.syntax and (grammar := form.definition) is not None:
                notes.append(f"The {INPUT} must match this {_SYNTAXES[form.syntax]}:\n{grammar}")
                self.grammars[name] = self._lark(grammar) if form.syntax == "regex" else grammar
            self.functions.append(function_tool(name, _joined(notes), _ONE_TEXT))
        else:
            description = _joined(notes) if about_namespace else tool.description
            self.functions.append(function_tool(name, description, tool.parameters, tool.strict))

    def _lark(self, regex: str) -> str:
        return f"start: {LarkWriter(self._translation.model.vocabulary).regex(regex)}"


def _joined(notes: list[str | None]) -> str:
    return "\n\n".join(filter(None, notes))
