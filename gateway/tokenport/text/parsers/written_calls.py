"""Finds the calls that a chat template has written into a prompt."""

import re
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from tokenport.formats.descriptions import ToolFormat, pieces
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


def written_ids(text: str, form: ToolFormat) -> list[str]:
    """Return the ids of the calls in a model's text, for a format whose results repeat them."""
    found = id_pattern(form)
    return [match[match.lastindex or 0] for match in found.finditer(text)] if found else []


@cache
def id_pattern(form: ToolFormat) -> re.Pattern[str] | None:
    """Return a regex for a call's id with the markers beside it, or None if there is no id."""
    spelling, choices = form.history_id or "{id}", []
    slots = {"id": "[a-zA-Z0-9]{9}" if form.short_ids else r"[\w-]{1,40}", "index": r"\d{1,9}"}

    def regex(part: str) -> str:
        return "".join(
            {"text": re.escape(x), "space": r"\s*", "slot": slots.get(x, r"[\w.-]{1,128}")}[kind]
            for kind, x in pieces(part)
        )

    for call in form.calls:
        before, found, after = call.partition(spelling)
        if found:
            before, after = before.rpartition("{arguments}")[2], after.partition("{arguments}")[0]
            choices.append(rf"{regex(before)}\s*({regex(found)})\s*{regex(after)}")
    return re.compile("|".join(choices), re.ASCII) if choices else None
