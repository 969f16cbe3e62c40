"""Finds the calls that a chat template has written into a prompt."""

from collections.abc import Mapping
from typing import NamedTuple

from tokenport.formats.descriptions import ToolFormat
from tokenport.text.json_schema import Schema
from tokenport.text.parsers.call_syntax import call_syntax
from tokenport.text.parsers.cursor import Cursor, finish
from tokenport.text.parsers.patterns import any_of
from tokenport.text.parsers.tool_parser import ToolCallDelta, ToolCallParser

_LONGEST_HEAD = 1000


class WrittenCalls(NamedTuple):
    start: int
    end: int
    calls: list[ToolCallDelta]


def calls_around(
    text: str, position: int, form: ToolFormat, functions: Mapping[str, Schema]
) -> WrittenCalls | None:
    """Return the well-formed calls in this format, the first of which holds the position."""
    syntax, cursor = call_syntax(form, loose=False), Cursor.over(text)
    at, search = max(0, position - _LONGEST_HEAD), any_of(syntax.starts).search
    while (candidate := search(text, at)) and (at := candidate.start()) < position:
        cursor.at, parser, rejected = at, ToolCallParser(syntax, functions), list[str]()
        if found := finish(cursor.peek(syntax.starts)):
            finish(parser.read(cursor, found, rejected.append))
            if cursor.at > position and not rejected:
                return WrittenCalls(at, cursor.at, parser.take_deltas())
        at += 1
    return None
