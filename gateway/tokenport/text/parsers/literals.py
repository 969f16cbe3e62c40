"""The reader of JSON, Python and Gemma literals, which emits JSON while they are written."""

import json
import math
import re
from contextlib import suppress

from tokenport.formats.descriptions import ArgumentSyntax
from tokenport.text.parsers.cursor import SPACE, Cursor, Emit, Malformed, Reader, finish
from tokenport.text.parsers.patterns import pattern

MAX_DEPTH = 128

_JSON_SPACE = re.compile(r"[ \t\r\n]*")
_WORD = re.compile(r"[\w.+-]*")
_GEMMA_KEY = re.compile(r"[^:,{}\[\]<\n]*")
_GEMMA_WORD = re.compile(r"[^,{}\[\]<\n]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_UNICODE = (
    r"\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4}"
    r"|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
)
_LONGEST_ESCAPE = 12
_JSON_TEXT = re.compile(rf'(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|{_UNICODE})*+')
_PYTHON_TEXT = re.compile(r"""[^"'\\]*""")
_PYTHON_ESCAPE = re.compile(
    rf'(\\["\\/bfnrt]|{_UNICODE})|\\(x[0-9a-fA-F]{{2}}|U(?!0000[dD][89a-fA-F])00(?:0\w|10)\w{{4}})'
)
_CLOSERS = {"{": "}", "[": "]", "(": ")"}


def escaped(text: str) -> str:
    """Return text as it stands between the quotes of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def literal_as_json(text: str) -> str | None:
    """Return the JSON of a text that is one JSON or Python literal, or else None."""
    cursor, parts = Cursor.over(text), list[str]()
    try:
        finish(LiteralReader(cursor, parts.append, "python").value())
    except Malformed:
        return None
    return None if cursor.take_rest().strip() else "".join(parts)


class LiteralReader:
    """Reads one syntax. JSON is emitted as it was written, and the other syntaxes accept it too."""

    def __init__(self, cursor: Cursor, emit: Emit, syntax: ArgumentSyntax, quote: str = "") -> None:
        self._cursor, self._emit, self._syntax, self._quote = cursor, emit, syntax, quote
        self._is_json = syntax == "json"

    def arguments(self) -> Reader[None]:
        """Read a call's arguments, and emit all but their closing brace."""
        cursor, is_python = self._cursor, self._syntax == "python"
        yield from cursor.run(SPACE)
        if (yield from cursor.take("(" if is_python else "{")):
            self._emit("{")
            yield from self._items(")" if is_python else "}", "=" if is_python else ":", 1)
        elif self._is_json and (yield from cursor.take('"')):
            yield from self._arguments_in_a_string()
        elif self._is_json and (yield from cursor.take("null")):
            self._emit("{")
        else:
            raise Malformed

    def value(self, depth: int = 0) -> Reader[None]:
        cursor = self._cursor
        yield from self._space()
        first = yield from cursor.look()
        if first in ("{", "[") or (first == "(" and self._syntax == "python"):
            cursor.at += 1
            self._emit("{" if first == "{" else "[")
            yield from self._items(_CLOSERS[first], ":" if first == "{" else "", depth + 1)
            self._emit("}" if first == "{" else "]")
        elif not (yield from self._string()):
            self._emit(self._scalar((yield from cursor.run(_GEMMA_WORD if self._quote else _WORD))))

    def _items(self, closer: str, colon: str, depth: int) -> Reader[None]:
        """Read an array's items or, given the `colon` after a key, an object's members."""
        cursor, comma = self._cursor, ""
        if depth > MAX_DEPTH:
            raise Malformed
        while True:
            yield from self._space()
            if not (comma and self._is_json) and (yield from cursor.take(closer)):
                return
            if not self._is_json:
                self._emit(comma)
            if colon:
                yield from self._key(colon)
            yield from self.value(depth)
            yield from self._space()
            if (yield from cursor.take(closer)):
                return
            if not (yield from cursor.take(",")):
                raise Malformed
            comma = ", "
            if self._is_json:
                self._emit(",")

    def _key(self, colon: str) -> Reader[None]:
        cursor = self._cursor
        if not (yield from self._string()):
            key = (
                ""
                if self._is_json
                else (yield from cursor.run(_GEMMA_KEY if self._quote else _WORD))
            )
            if not key.strip():
                raise Malformed
            self._emit(f'"{escaped(key.strip())}"')
        yield from self._space()
        if not (yield from cursor.take(colon)):
            raise Malformed
        self._emit(":" if self._is_json else ": ")

    def _space(self) -> Reader[None]:
        space = yield from self._cursor.run(_JSON_SPACE)
        if space and self._is_json:
            self._emit(space)

    def _scalar(self, word: str) -> str:
        word = word.strip()
        if word in _PYTHON_CONSTANTS.values() or _NUMBER.fullmatch(word):
            return word
        if word and not self._is_json:
            if word in _PYTHON_CONSTANTS:
                return _PYTHON_CONSTANTS[word]
            if self._quote:
                return f'"{escaped(word)}"'
            with suppress(ValueError):
                if math.isfinite(number := float(word)):
                    return str(int(word)) if word.lstrip("+-").isdigit() else repr(number)
        raise Malformed

    def _string(self) -> Reader[bool]:
        """Read a string if one comes next, and return whether one did."""
        cursor, emit = self._cursor, self._emit
        first = yield from cursor.look()
        if self._quote and (yield from cursor.take(self._quote)):
            emit('"')
            yield from self._raw_text()
        elif first == '"' and self._syntax != "python":
            cursor.at += 1
            emit('"')
            yield from self.json_text(emit)
        elif first in ('"', "'") and not self._is_json:
            quote = first * 3 if (yield from cursor.look(3)) == first * 3 else first
            cursor.at += len(quote)
            emit('"')
            yield from self._python_text(quote)
        else:
            return False
        emit('"')
        return True

    def json_text(self, emit: Emit) -> Reader[None]:
        """Read from after a JSON string's opening quote, and never emit half of an escape."""
        cursor = self._cursor
        while True:
            if (valid := _JSON_TEXT.match(cursor.text, cursor.at)) and valid[0]:
                cursor.at = valid.end()
                emit(valid[0])
            following = cursor.text[cursor.at : cursor.at + _LONGEST_ESCAPE]
            if following[:1] not in ("", "\\"):
                cursor.at += 1
                if following[0] == '"':
                    return
                # Models often leave the newlines and tabs of code unescaped.
                emit(escaped(following[0]))
            elif cursor.is_last or len(following) == _LONGEST_ESCAPE:
                raise Malformed
            else:
                yield

    def _python_text(self, quote: str) -> Reader[None]:
        cursor = self._cursor
        while True:
            if (plain := _PYTHON_TEXT.match(cursor.text, cursor.at)) and plain[0]:
                cursor.at = plain.end()
                self._emit(escaped(plain[0]))
            elif not (first := (yield from cursor.look())):
                raise Malformed
            elif first == "\\":
                self._emit((yield from self._python_escape()))
            elif (yield from cursor.take(quote)):
                # Some templates escape no quote, so one ends the string only before punctuation.
                space = yield from cursor.run(SPACE)
                if (yield from cursor.look()) in ("", ",", ":", ")", "]", "}"):
                    return
                self._emit(escaped(quote + space))
            elif first in "\"'":
                cursor.at += 1
                self._emit(escaped(first))

    def _python_escape(self) -> Reader[str]:
        cursor = self._cursor
        is_long = (yield from cursor.look(2))[1:] in ("u", "U", "x")
        text = yield from cursor.look(_LONGEST_ESCAPE if is_long else 2)
        with suppress(ValueError):
            if known := _PYTHON_ESCAPE.match(text):
                written = known[1] or escaped(chr(int(known[2][1:], 16)))
                cursor.at += known.end()
                return written
        cursor.at += 2 if text[1:2] == "'" else 1
        return "'" if text[1:2] == "'" else "\\\\"

    def _raw_text(self) -> Reader[None]:
        cursor, end = self._cursor, (pattern(self._quote),)
        while found := (yield from cursor.until(end, lambda text: self._emit(escaped(text)))):
            quote = cursor.skip(found) + (yield from cursor.run(SPACE))
            if (yield from cursor.look()) in ("", ",", ":", "]", "}"):
                return
            self._emit(escaped(quote))
        raise Malformed

    def _arguments_in_a_string(self) -> Reader[None]:
        """Read arguments that were encoded twice, with a second reader over the string's text."""
        inner = Cursor()
        reading = LiteralReader(inner, self._emit, "json")._all_arguments()
        is_malformed = False

        def feed(text: str, is_last: bool = False) -> None:
            nonlocal is_malformed
            inner.feed(json.loads(f'"{text}"'), is_last)
            try:
                next(reading, None)
            except Malformed:
                is_malformed = True

        yield from self.json_text(feed)
        feed("", is_last=True)
        if is_malformed:
            raise Malformed

    def _all_arguments(self) -> Reader[None]:
        cursor = self._cursor
        yield from cursor.run(SPACE)
        if not (yield from cursor.look()):
            self._emit("{")
            return
        if not (yield from cursor.take("{")):
            raise Malformed
        self._emit("{")
        yield from self._items("}", ":", 1)
        yield from cursor.run(SPACE)
        if (yield from cursor.look()):
            raise Malformed
