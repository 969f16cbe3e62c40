"""The parser of a chat reply, which splits it into reasoning, content and tool calls."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from tokenport.formats.descriptions import ReasoningFormat, ToolFormat
from tokenport.text.json_schema import Schema
from tokenport.text.parsers.call_syntax import call_syntax
from tokenport.text.parsers.cursor import SPACE, Cursor, Found, Reader
from tokenport.text.parsers.patterns import Pattern, pattern
from tokenport.text.parsers.reasoning_parser import Phase, TrailingCalls
from tokenport.text.parsers.tool_parser import ToolCallDelta, ToolCallParser


@dataclass(frozen=True, slots=True)
class ReplyFormat:
    """What one chat reply may contain. It configures the parser and the grammar."""

    reasoning: ReasoningFormat | None = None
    phase: Phase = "answering"
    """Whether the reply starts before, inside or after its reasoning."""
    tools: ToolFormat | None = None
    functions: Mapping[str, Schema] = field(default_factory=dict)
    """The schema of each function that may be called, by its name."""
    parallel: bool = True
    streams_calls: bool = False
    is_constrained: bool = False
    """Whether a grammar holds the calls. One in a spelling that it does not hold is then text."""

    @property
    def spellings(self) -> tuple[str, ...]:
        return _spellings(self.reasoning, self.tools)


@cache
def _spellings(*forms: ReasoningFormat | ToolFormat | None) -> tuple[str, ...]:
    return tuple(spelling for form in forms if form for spelling in form.spellings)


class _Markers(NamedTuple):
    openings: tuple[Pattern, ...] = ()
    closings: tuple[Pattern, ...] = ()
    answer_openings: tuple[Pattern, ...] = ()
    answer_closings: tuple[Pattern, ...] = ()
    ignored: tuple[Pattern, ...] = ()


@cache
def _markers(form: ReasoningFormat) -> _Markers:
    ignored = tuple(filter(None, (form.message_start, *form.ignored)))
    groups = form.openings, form.closings, form.answer_openings, form.answer_closings, ignored
    return _Markers(*(tuple(map(pattern, group)) for group in groups))


class _Text:
    """Reasoning or content. Whitespace is held until text follows, since a marker may instead."""

    def __init__(self) -> None:
        self.ready: list[str] = []
        self.space: list[str] = []
        self.has_text = self.drops_space = False

    def add(self, text: str) -> None:
        if self.drops_space:
            text = text.lstrip()
        if body := text.rstrip():
            self.ready += (*self.space, body)
            self.space, self.has_text, self.drops_space = [], True, False
        if len(body) < len(text):
            self.space.append(text[len(body) :])

    def begin_part(self) -> None:
        """Go on after markup, on a new line."""
        self.space, self.drops_space = ["\n"] * self.has_text, True

    def take(self, with_space: bool = False) -> str:
        if with_space and not self.drops_space:
            self.ready, self.space = self.ready + self.space, []
        text, self.ready = "".join(self.ready), []
        return text


class ReplyParser:
    """Splits one streamed chat reply. Its result does not depend on where the text is cut."""

    def __init__(self, reply: ReplyFormat) -> None:
        self._reply, self._cursor = reply, Cursor()
        self._markers = _markers(reply.reasoning) if reply.reasoning else _Markers()
        self._calls: ToolCallParser | None = None
        if reply.tools:
            syntax = call_syntax(reply.tools, loose=not reply.is_constrained)
            self._calls = ToolCallParser(
                syntax, reply.functions, reply.parallel, reply.streams_calls
            )
        self._thought, self._content = _Text(), _Text()
        self._trailing: TrailingCalls | None = None
        self._is_thinking = self._has_just_thought = False
        self.reasoning_tokens = self._counted_tokens = 0
        self._reading = self._read()

    @property
    def exhausted(self) -> bool:
        """Whether the reply must end, because it began a second tool call where one is allowed."""
        return bool(self._calls and self._calls.exhausted)

    @property
    def ends_in_calls(self) -> bool:
        """Whether the reply has a call, and none that a stream began and could not complete."""
        return bool(self._calls and self._calls.call_count and not self._calls.has_broken_call)

    def feed(
        self, text: str, tokens: int, last: bool = False, cut: bool = False
    ) -> tuple[str, str, list[ToolCallDelta]]:
        """Return the new reasoning, content and tool calls. `tokens` counts all sampled so far.

        With `last`, `cut` says that it was not the model that ended the reply.
        """
        self._has_just_thought = self._is_thinking
        self._cursor.feed(text, last, cut)
        next(self._reading, None)
        calls, has_calls = self._calls, bool(self._calls and self._calls.call_count)
        keeps_space = not has_calls if last else not calls and self._content.has_text
        parts = self._thought.take(), self._content.take(keeps_space)
        if self._has_just_thought and not (self._trailing and self._trailing.held):
            self.reasoning_tokens += tokens - self._counted_tokens
            self._counted_tokens = tokens
        elif parts[1] or has_calls:
            self._counted_tokens = tokens
        return *parts, calls.take_deltas() if calls else []

    def _read(self) -> Reader[None]:
        cursor, markers, form = self._cursor, self._markers, self._reply.reasoning
        phase = self._reply.phase if form else "answering"
        if phase == "thinking":
            yield from self._read_reasoning()
        may_think = phase == "undecided"
        is_in_answer = phase == "answering" or bool(form and form.message_start)
        is_at_start = True
        while found := (yield from self._next_marker(is_at_start, may_think, is_in_answer)):
            if self._calls and found.pattern in self._calls.syntax.calls:
                yield from self._read_calls(self._calls, found)
                if self._calls.exhausted:
                    return
                may_think = is_at_start = False
                continue
            cursor.skip(found)
            is_at_start = found.pattern not in markers.answer_openings
            if found.pattern in markers.openings:
                yield from self._read_reasoning()
                may_think = False
            elif found.pattern in markers.answer_openings:
                may_think, is_in_answer = False, True
            self._content.begin_part()

    def _next_marker(
        self, is_at_start: bool, may_think: bool, is_in_answer: bool
    ) -> Reader[Found | None]:
        """Read content up to the next marker. Some count only where a message starts."""
        cursor, markers, form = self._cursor, self._markers, self._reply.reasoning
        syntax = self._calls.syntax if self._calls else None
        anywhere = (
            *(syntax.marked_starts if syntax else ()),
            *(markers.openings + markers.answer_openings if form and form.reopens else ()),
            *(markers.answer_closings if is_in_answer else ()),
            *markers.ignored,
        )
        if is_at_start:
            self._content.add((yield from cursor.run(SPACE)))
            # A model that skips its reasoning may write the closing marker alone.
            thinking = markers.openings + markers.closings if may_think else ()
            first = (*(syntax.starts if syntax else ()), *thinking, *markers.answer_openings)
            if found := (yield from cursor.peek((*first, *anywhere))):
                return found
        return (yield from cursor.until(anywhere, self._content.add))

    def _read_calls(self, calls: ToolCallParser, start: Found) -> Reader[None]:
        content, count = self._content, calls.call_count
        gave_back: list[str] = []

        def give_back(text: str) -> None:
            gave_back.append(text)
            content.add(text)

        yield from calls.read(self._cursor, start, give_back)
        if calls.call_count > count and not gave_back:
            content.space, content.drops_space = [], not content.has_text

    def _read_reasoning(self) -> Reader[None]:
        cursor, markers, calls = self._cursor, self._markers, self._calls
        self._is_thinking = self._has_just_thought = True
        self._thought.begin_part()
        self._content.begin_part()
        yield from cursor.run(SPACE)
        if repeated := (yield from cursor.peek(markers.openings)):
            cursor.skip(repeated)
        if calls:
            self._trailing = TrailingCalls(calls.syntax, self._reply.functions, self._thought.add)
        trailing = self._trailing
        emit = trailing.feed if trailing else self._thought.add
        if closing := (yield from cursor.until(markers.closings, emit)):
            cursor.skip(closing)
        if calls and trailing:
            trailing.feed("", is_last=True, is_cut=bool(closing) or cursor.is_cut)
            if trailing.held:
                calls.adopt(trailing.held)
        self._is_thinking = False
