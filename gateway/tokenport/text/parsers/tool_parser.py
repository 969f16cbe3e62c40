"""The tool parser, which reads the calls of a reply in any `ToolFormat`."""

import json
from collections.abc import Mapping

from msgspec import Struct

from tokenport.text.json_schema import Schema
from tokenport.text.parsers.bare_values import ValueSchema
from tokenport.text.parsers.call_syntax import CallSpelling, CallSyntax
from tokenport.text.parsers.cursor import SPACE, Cursor, Emit, Found, Malformed, Reader
from tokenport.text.parsers.elements import ElementReader
from tokenport.text.parsers.literals import LiteralReader
from tokenport.text.parsers.patterns import pattern


class ToolCallDelta(Struct):
    """A whole tool call, or a part of one whose arguments are streamed."""

    index: int
    name: str
    """The function's name, which is in a call's first part only."""
    arguments: str
    """A JSON object, or a part of one. A format that writes JSON gives the model's own text."""
    id: str = ""
    """The call's id, if that was chosen before the reply is written."""


class ToolCallParser:
    """Reads one reply's calls. What turns out to be no valid call is given back as text.

    If it `streams`, a call's parts go out as they are read. The closing brace comes only once the
    call is known to be valid, so the arguments of a broken call are never valid JSON.
    """

    def __init__(
        self,
        syntax: CallSyntax,
        functions: Mapping[str, Schema],
        parallel: bool = True,
        streams: bool = False,
    ) -> None:
        self.syntax, self._functions, self._streams = syntax, functions, streams
        self._parallel = parallel and syntax.form.parallel
        self.call_count = 0
        self.has_broken_call = False
        """Whether a call was begun in the stream and never completed."""
        self.exhausted = False
        """Whether a second call has begun where only one is allowed, which ends the reply."""
        self._ready: list[tuple[int, str, list[str]]] = []
        self._schemas: dict[str, ValueSchema] = {}
        self._index = 0
        self._name, self._held, self._is_sent = "", list[str](), False

    def take_deltas(self) -> list[ToolCallDelta]:
        ready, self._ready = self._ready, []
        return [ToolCallDelta(index, name, "".join(parts)) for index, name, parts in ready]

    def adopt(self, other: "ToolCallParser") -> None:
        """Take over the whole calls that another parser has read."""
        for call in other.take_deltas()[: None if self._parallel else 1 - self.call_count]:
            self._ready.append((self._index, call.name, [call.arguments]))
            self._index, self.call_count = self._index + 1, self.call_count + 1

    def read(self, cursor: Cursor, start: Found, give_back: Emit) -> Reader[None]:
        """Read the calls that follow each other from `start`, and the marker that closes them."""
        found: Found | None = start
        count_before = self.call_count
        while found:
            if self.call_count and not self._parallel:
                self.exhausted = True
                return
            if not (yield from self._read_or_give_back(cursor, found, give_back)):
                return
            found = yield from cursor.peek(self.syntax.following)
        if self.call_count > count_before and self.syntax.form.closing:
            if closing := (yield from cursor.peek((self.syntax.closing,))):
                cursor.skip(closing)
            elif cursor.ends_inside(self.syntax.closing):
                cursor.take_rest()

    def _read_or_give_back(self, cursor: Cursor, head: Found, give_back: Emit) -> Reader[bool]:
        """Read one call, and return whether it was well formed, whichever function it named."""
        recording, is_well_formed = cursor.record(), True
        self._name, self._held, self._is_sent = "", [], False
        cursor.skip(head)
        try:
            yield from self._call(cursor, head)
        except Malformed:
            is_well_formed = False
        if is_well_formed and self._name in self._functions:
            cursor.stop(recording)
            self._held.append("}")
            self._send()
            self.call_count += 1
        elif self._is_sent and cursor.is_cut:
            # The stream has had this text already, as arguments.
            cursor.take_rest()
            cursor.stop(recording)
            self.has_broken_call = True
        else:
            give_back(cursor.stop(recording))
            self.has_broken_call |= self._is_sent
        self._index += self._is_sent
        return is_well_formed

    def _call(self, cursor: Cursor, head: Found) -> Reader[None]:
        form, spelling = self.syntax.form, self.syntax.calls[head.pattern]
        self._name = name = head.match.groupdict().get("name", "")
        if form.syntax == "elements":
            if name not in self._schemas:
                self._schemas[name] = ValueSchema(self._functions.get(name, {}))
            reader = ElementReader(cursor, self._add, self.syntax, spelling.tail, self._functions)
            return (yield from reader.arguments(self._schemas[name]))
        if spelling.keys:
            yield from self._object(cursor, spelling.keys)
        else:
            yield from LiteralReader(cursor, self._add, form.syntax, form.quote).arguments()
        return (yield from self._tail(cursor, spelling))

    def _object(self, cursor: Cursor, keys: dict[str, str]) -> Reader[None]:
        """Read a JSON object that holds the name and the arguments."""
        seen: set[str] = set()
        yield from cursor.run(SPACE)
        before = "{"
        while (yield from cursor.take(before)):
            slot = keys.get((yield from _json_string(cursor)))
            yield from cursor.run(SPACE)
            if not slot or slot in seen or not (yield from cursor.take(":")):
                raise Malformed
            if slot == "arguments":
                yield from LiteralReader(cursor, self._add, "json").arguments()
            elif slot == "name":
                name = yield from _json_string(cursor)
                if self._name not in ("", name) or not name:
                    raise Malformed
                self._name = name
            else:
                yield from LiteralReader(cursor, len, "json").value()
            seen |= {slot} & {"name", "arguments"}
            yield from cursor.run(SPACE)
            before = ","
        if "name" not in seen or not (yield from cursor.take("}")):
            raise Malformed
        if "arguments" not in seen:
            self._add("{")

    def _tail(self, cursor: Cursor, spelling: CallSpelling) -> Reader[None]:
        if not spelling.tail.strip():
            return
        tail = pattern(spelling.tail, gap=True)
        if found := (yield from cursor.peek((tail,))):
            cursor.skip(found)
            self._name = self._name or found.match.groupdict().get("name", "")
        elif cursor.ends_inside(tail):
            # A model may end its turn without the closing marker.
            cursor.take_rest()
        else:
            raise Malformed

    def _add(self, part: str) -> None:
        self._held.append(part)
        if self._streams and self._name in self._functions:
            self._send()

    def _send(self) -> None:
        if self._ready and self._ready[-1][0] == self._index:
            self._ready[-1][2].extend(self._held)
        else:
            self._ready.append((self._index, "" if self._is_sent else self._name, self._held))
        self._held, self._is_sent = [], True


def _json_string(cursor: Cursor) -> Reader[str]:
    parts: list[str] = []
    yield from cursor.run(SPACE)
    if not (yield from cursor.take('"')):
        raise Malformed
    yield from LiteralReader(cursor, len, "json").json_text(parts.append)
    return str(json.loads(f'"{"".join(parts)}"'))
