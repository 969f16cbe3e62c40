"""The settings `tool_parser` and `reasoning_parser`: a format's name, or its description."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, Field, model_validator

from tokenport.config.value_types import Text
from tokenport.formats.descriptions import SLOT, ArgumentSyntax, ReasoningFormat, ToolFormat
from tokenport.formats.reasoning_formats import REASONING_FORMATS
from tokenport.formats.spelling_checks import argument_problem, call_problem, slip_in
from tokenport.formats.tool_formats import TOOL_FORMATS
from tokenport.params.validation import Fields, refusal, suggestion

_ADVICE = {
    "auto": "Leave the key out, and the format is found from the chat template.",
    "minimax_m2_append_think": "To leave the reasoning in the content, use none.",
}


class ToolFormatConfig(Fields):
    """A description of how a model writes tool calls."""

    call: Text
    """One call, with `{name}` and `{arguments}` in their places."""
    syntax: ArgumentSyntax = "json"
    """How the arguments are written. With `argument`, it is `elements`."""
    argument: Text | None = None
    """One argument whose value is bare text, with `{key}` and `{value}` in their places."""
    quote: Text | None = None
    """The marker around a string in the syntax `gemma`."""
    opening: str = ""
    """What comes once, before the first call."""
    separator: str = "\n"
    closing: str = ""
    """What comes once, after the last call."""
    parallel: bool = True

    @model_validator(mode="after")
    def _can_be_read(self) -> Self:
        if self.argument and "syntax" not in self.model_fields_set:
            self.syntax = "elements"
        for key, syntax in (("argument", "elements"), ("quote", "gemma")):
            if self.syntax == syntax and not getattr(self, key):
                raise refusal(key, f"is required with the syntax {syntax}")
            if self.syntax != syntax and getattr(self, key):
                raise refusal(key, f"is only for the syntax {syntax}; remove it or change syntax")
        for key in ("call", "argument", "opening", "separator", "closing"):
            if slip := slip_in(getattr(self, key) or "", self.syntax):
                raise refusal(key, slip)
        if problem := call_problem(self.call, self.syntax):
            raise refusal("call", problem)
        if self.argument and (problem := argument_problem(self.argument)):
            raise refusal("argument", problem)
        _refuse_slots(self, "quote", "opening", "separator", "closing")
        return self

    def as_format(self) -> ToolFormat:
        return ToolFormat(
            *(("custom",), (self.call,), self.opening, self.separator, self.closing, self.syntax),
            arguments=(self.argument,) if self.argument else (),
            quote=self.quote or "",
            parallel=self.parallel,
        )


class ReasoningFormatConfig(Fields):
    """The markers around a model's reasoning, and around its answer if it has such."""

    hints: ClassVar[Mapping[str, str]] = dict.fromkeys(
        ("start", "end", "open", "close"), "The markers are called opening and closing."
    )

    opening: str
    closing: str
    answer_opening: str | None = None
    answer_closing: str | None = None

    @model_validator(mode="after")
    def _can_be_read(self) -> Self:
        for key in sorted(self.model_fields_set):
            if not getattr(self, key).strip():
                raise refusal(key, "should be a marker, not only whitespace")
        _refuse_slots(self, *self.model_fields_set)
        return self

    def as_format(self) -> ReasoningFormat:
        given = self.opening, self.closing, self.answer_opening, self.answer_closing
        opening, closing, before, after = ((each.strip(),) if each else () for each in given)
        return ReasoningFormat(("custom",), opening, closing, before, after)


def _refuse_slots(description: Fields, *keys: str) -> None:
    for key in keys:
        if slot := SLOT.search(getattr(description, key) or ""):
            raise refusal(key, f"cannot hold {slot[0]}")


def _one_of(formats: Iterable[ToolFormat | ReasoningFormat]) -> tuple[Any, Any]:
    """Return the annotations of a format's name, whose error gives the nearest and not all."""
    names = sorted({"none", "hf", *(name for form in formats for name in form.names)})

    def check(name: str) -> str:
        if name not in names:
            advice = (
                _ADVICE.get(name) or f"docs/tool-formats.md lists them.{suggestion(name, names)}"
            )
            raise ValueError(f"is not the name of a known format. {advice}")
        return name

    return AfterValidator(check), Field(json_schema_extra={"enum": list(names)})


_check_tool_name, _tool_names = _one_of(TOOL_FORMATS)
_check_reasoning_name, _reasoning_names = _one_of(REASONING_FORMATS)
ToolParser = Annotated[str, _check_tool_name, _tool_names] | ToolFormatConfig
ReasoningParser = Annotated[str, _check_reasoning_name, _reasoning_names] | ReasoningFormatConfig
