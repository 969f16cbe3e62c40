"""The reader of arguments that are written as elements: a key, and a value in bare text."""

from collections.abc import Container

from tokenport.formats.descriptions import first_word
from tokenport.text.parsers.bare_values import BareValue, ValueSchema, hinted_types
from tokenport.text.parsers.call_syntax import ArgumentSpelling, CallSyntax
from tokenport.text.parsers.cursor import SPACE, Cursor, Emit, Found, Malformed, Reader
from tokenport.text.parsers.literals import MAX_DEPTH, LiteralReader, escaped
from tokenport.text.parsers.patterns import Pattern, pattern


class ElementReader:
    """Reads one call's elements and its tail, and emits the JSON less its closing brace."""

    def __init__(
        self, cursor: Cursor, emit: Emit, syntax: CallSyntax, tail: str, names: Container[str]
    ) -> None:
        self._cursor, self._emit, self._syntax, self._names = cursor, emit, syntax, names
        self._tail_text, self._tail = tail, pattern(tail, gap=True)
        self._heads = tuple(syntax.arguments)
        self._has_read_tail = False

    def arguments(self, schema: ValueSchema) -> Reader[None]:
        cursor, comma = self._cursor, ""
        self._emit("{")
        while not self._has_read_tail:
            if not (found := (yield from cursor.peek((self._tail, *self._heads)))):
                return self._end_without_tail()
            if found.pattern is self._tail:
                cursor.skip(found)
                break
            key = found.match["key"].strip()
            self._emit(f'{comma}"{escaped(key)}": ')
            yield from self._element(found, schema[key], 1)
            comma = ", "
        return None

    def _end_without_tail(self) -> None:
        """Accept a call that lacks its closing markers, unless more arguments may have been cut."""
        cursor = self._cursor
        if not cursor.ends_inside(self._tail):
            raise Malformed
        rest = cursor.take_rest().lstrip()
        if cursor.is_cut and not rest.startswith(first_word(self._tail_text)):
            raise Malformed

    def _element(self, head: Found, schema: ValueSchema, depth: int) -> Reader[None]:
        cursor, spelling = self._cursor, self._syntax.arguments[head.pattern]
        cursor.skip(head)
        types = hinted_types(schema.types, head.match.groupdict())
        if self._syntax.form.nested:
            if first := (yield from cursor.peek(self._heads)):
                return (yield from self._nested(first, schema, depth + 1))
        elif "string" not in types and spelling.tail:
            yield from cursor.run(SPACE)
            if (yield from cursor.look()) in ("{", "["):
                yield from LiteralReader(cursor, self._emit, "python").value(depth)
                if end := (yield from cursor.peek((pattern(spelling.tail, gap=True),))):
                    cursor.skip(end)
                return None
        yield from cursor.take(spelling.pad_before)
        value = BareValue(types, self._emit)
        yield from self._text(spelling, value.add)
        return value.close()

    def _nested(self, first: Found, schema: ValueSchema, depth: int) -> Reader[None]:
        if depth > MAX_DEPTH:
            raise Malformed
        cursor, end = self._cursor, pattern(self._syntax.arguments[first.pattern].tail, gap=True)
        is_array = first.match["key"] == "item" and "array" in schema.types
        found: Found | None = first
        self._emit("[" if is_array else "{")
        count = 0
        while found and found.pattern is not end:
            key = found.match["key"]
            self._emit((", " if count else "") + ("" if is_array else f'"{escaped(key)}": '))
            yield from self._element(found, schema[count if is_array else key], depth)
            found, count = (yield from cursor.peek((end, *self._heads))), count + 1
        if not found:
            raise Malformed
        cursor.skip(found)
        self._emit("]" if is_array else "}")

    def _text(self, spelling: ArgumentSpelling, emit: Emit) -> Reader[None]:
        """Read a bare value. A marker ends it only if what follows could follow a value."""
        cursor, pad, is_nested = self._cursor, spelling.pad_after, self._syntax.form.nested
        closers = _padded(spelling.tail, pad)
        tails = _padded(self._tail_text, pad) if self._syntax.loose and not is_nested else ()
        while found := (yield from cursor.until((*closers, *tails), emit)):
            text = cursor.skip(found)
            if found.pattern in closers:
                following = (self._tail, *self._heads)
                if is_nested or (yield from cursor.peek(following)) or self._is_near_the_end():
                    return
            elif not spelling.tail or (yield from self._is_after_a_call()):
                # Models leave out the last value's closing marker.
                self._has_read_tail = True
                return
            emit(text)
        raise Malformed

    def _is_near_the_end(self) -> bool:
        return any(map(self._cursor.ends_inside, (self._tail, *self._heads)))

    def _is_after_a_call(self) -> Reader[bool]:
        cursor = self._cursor
        if found := (yield from cursor.peek(self._syntax.following)):
            return found.match.groupdict().get("name") in self._names
        yield from cursor.peek((_before_the_end(self._syntax.form.closing),))
        return not cursor.is_cut and cursor.ends_inside(_before_the_end(self._syntax.form.closing))


def _padded(tail: str, pad: str) -> tuple[Pattern, ...]:
    leads = (pad, "") if pad and tail.strip() else (pad,)
    return tuple(pattern(tail, lead=lead) for lead in leads)


def _before_the_end(closing: str) -> Pattern:
    """Return a pattern that never matches, and is possible while only the closing has come."""
    return pattern(closing, before="\0", gap=True)
