"""Where a reply stands in its reasoning, and the calls in reasoning that is never closed."""

from collections.abc import Mapping
from typing import Literal

from tokenport.formats.descriptions import ReasoningFormat
from tokenport.text.json_schema import Schema
from tokenport.text.parsers.call_syntax import CallSyntax
from tokenport.text.parsers.cursor import SPACE, Cursor, Emit, Reader
from tokenport.text.parsers.tool_parser import ToolCallParser

Phase = Literal["undecided", "thinking", "answering"]


def phase_after(prompt: str, last_content: str | None, form: ReasoningFormat) -> Phase:
    """Return whether a reply to this prompt starts before, inside or after its reasoning.

    `last_content` is the content of the message that the reply continues, if any.
    """
    end = prompt.rstrip()
    if end.endswith(form.openings):
        return "thinking"
    if last_content and last_content.strip():
        opened, closed = (max(map(last_content.rfind, x)) for x in (form.openings, form.closings))
        return "thinking" if opened > closed else "answering"
    # In a series of messages, the closing marker ends anyone's.
    closings = () if form.message_start else form.closings
    return "answering" if end.endswith(closings + form.answer_openings) else "undecided"


class TrailingCalls:
    """Finds the calls with which a model ends its turn without having closed its reasoning.

    Models also draft calls while they reason. So a call is held until it is known what follows it.
    """

    def __init__(self, syntax: CallSyntax, functions: Mapping[str, Schema], emit: Emit) -> None:
        self._syntax, self._functions, self._emit = syntax, functions, emit
        self._cursor, self._reading = Cursor(), self._read()
        self.held: ToolCallParser | None = None
        """The parser of the calls that are held, or at the end of those that were found."""

    def feed(self, text: str, is_last: bool = False, is_cut: bool = False) -> None:
        self._cursor.feed(text, is_last, is_cut)
        next(self._reading, None)

    def _read(self) -> Reader[None]:
        cursor, starts = self._cursor, self._syntax.marked_starts
        while found := (yield from cursor.until(starts, self._emit)):
            recording, rejected = cursor.record(), list[str]()
            self.held = ToolCallParser(self._syntax, self._functions)
            while found and not rejected:
                yield from self.held.read(cursor, found, rejected.append)
                yield from cursor.run(SPACE)
                found = yield from cursor.peek(starts)
            if not (rejected or (yield from cursor.look()) or cursor.is_cut):
                return
            self.held = None
            self._emit(cursor.stop(recording))
