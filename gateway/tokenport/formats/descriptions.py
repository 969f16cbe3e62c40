"""The types that describe a format. One description drives both the parser and the grammar.

A format is made of spellings: text as the model writes it, with slots such as `{name}`.
Whitespace in a spelling may be any whitespace or none, except beside `{value}`.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

ArgumentSyntax = Literal["json", "python", "gemma", "elements"]

SLOT = re.compile(r"\{(name|arguments|id|index|key|value|type|is_string|any)\}")
"""The slots. `{any}` stands for stray text, and so only in spellings that no grammar uses."""


@dataclass(frozen=True, slots=True)
class ToolFormat:
    """How a model family writes tool calls."""

    names: tuple[str, ...]
    """Its `tool_parser` names, which are vLLM's where it has one. The first is reported."""
    calls: tuple[str, ...]
    """The spellings of one call, the usual one first."""
    opening: str = ""
    """What comes before the first call. With no marker here or in the call, it opens a message."""
    separator: str = "\n"
    closing: str = ""
    syntax: ArgumentSyntax = "json"
    arguments: tuple[str, ...] = ()
    """The spellings of one argument in the syntax `elements`, whose values are bare text."""
    nested: bool = False
    """Whether objects and arrays are elements too, with the key `item` for an array's."""
    python_values: bool = False
    """Whether the template writes objects and arrays in elements as Python prints them."""
    quote: str = ""
    """The marker around a string in the syntax `gemma`."""
    loose_calls: tuple[str, ...] = ()
    """Spellings that models slip into. They are read, but a grammar does not allow them."""
    parallel: bool = True
    short_ids: bool = False
    """Whether the format's templates accept only call ids of nine letters and digits."""
    history_id: str = ""
    """The spelling of a call's id in a history, for a model that reads the name from it."""
    end_tokens: tuple[str, ...] = ()
    """The tokens with which the model ends a turn that has calls."""
    next_turn_tokens: tuple[str, ...] = ()
    """The tokens that open the next turn, which the model writes in place of ending its own."""
    template_markers: tuple[str, ...] = ()
    """Text that gives the format away in a template that lists tools but writes no calls."""

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def spellings(self) -> tuple[str, ...]:
        around = self.opening, self.separator, self.closing, self.quote
        return *self.calls, *self.loose_calls, *self.arguments, *around


@dataclass(frozen=True, slots=True)
class ReasoningFormat:
    """The markers around a model's reasoning, and around its answer if it has such."""

    names: tuple[str, ...]
    """Its `reasoning_parser` names, which are vLLM's where it has one. The first is reported."""
    openings: tuple[str, ...]
    closings: tuple[str, ...]
    answer_openings: tuple[str, ...] = ()
    answer_closings: tuple[str, ...] = ()
    """The markers that follow the answer, in their order."""
    message_start: str = ""
    """What begins each message, in a format whose reply is a series of messages."""
    ignored: tuple[str, ...] = ()
    """Further markup that is no content."""
    reopens: bool = False
    """Whether reasoning may also come after content."""
    template_marker: str = ""
    """Text that gives the format away in a template, if the closing marker does not."""

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def spellings(self) -> tuple[str, ...]:
        answer = *self.answer_openings, *self.answer_closings
        return *self.openings, *self.closings, *answer, self.message_start, *self.ignored

    def past_answer_closings(self, text: str, at: int) -> int:
        """Return the position after the markers that close an answer, if they stand at `at`."""
        for closing in self.answer_closings:
            if found := re.compile(rf"\s*{re.escape(closing)}").match(text, at):
                at = found.end()
        return at


def pieces(spelling: str) -> Iterator[tuple[Literal["text", "space", "slot"], str]]:
    """Split a spelling into its words, its runs of whitespace and the names of its slots."""
    for at, part in enumerate(SLOT.split(spelling)):
        if at % 2:
            yield "slot", part
        else:
            for run in re.findall(r"\s+|\S+", part):
                yield "space" if run.isspace() else "text", run


def first_word(spelling: str) -> str:
    return next((text for kind, text in pieces(spelling) if kind == "text"), "")


def fill(spelling: str, **values: str) -> str:
    """Return the spelling with the named slots filled in, and the others left as they are."""
    return SLOT.sub(lambda slot: values.get(slot[1], slot[0]), spelling)
